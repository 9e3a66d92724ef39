"""The curve shapes that the forecaster weighs, and its few settings, which benchmarks/forecasts.py chooses."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtri

from rlscale.components.scaling.estimate import Floats

SIGMOID, POWER_LAW, LOG_LINEAR = range(3)

# Log-normal priors, as (median, standard deviation of the logarithm).
_SCALES = np.array([(0.15, 2.0), (0.08, 2.0), (0.02, 2.0)])
_FORMS = np.array([(1.3, 0.7), (0.6, 0.8), (3.0, 0.6)])


@dataclass(frozen=True)
class Shapes:
    """Points of the prior: a family, and a quantile of each of its two parameters."""

    family: NDArray[np.intp]
    quantiles: Floats
    """[shape, 2]"""
    lateness: float

    def __getitem__(self, index: NDArray[np.intp]) -> "Shapes":
        return Shapes(self.family[index], self.quantiles[index], self.lateness)

    def __add__(self, other: "Shapes") -> "Shapes":
        return Shapes(np.r_[self.family, other.family], np.r_[self.quantiles, other.quantiles], self.lateness)

    def rise(self, x: Floats) -> Floats:
        """Return the share of its gain that each shape has made at each compute, as [shape, x]."""
        scale, form = (
            (prior[self.family, 0] * np.exp(prior[self.family, 1] * ndtri(self.quantiles[:, column])))[:, None]
            for column, prior in enumerate((_SCALES, _FORMS))
        )
        scale = scale * self.lateness
        grown = np.log1p(x / scale)
        with np.errstate(divide="ignore"):
            sigmoid = expit(form * np.log(x / scale))
        power_law = -np.expm1(-form * grown)
        # No score is log-linear for ever: this one ends at exp(form) times the last measured compute.
        log_linear = np.minimum(grown / np.log1p(np.exp(form) / scale), 1.0)
        return np.asarray(np.choose(self.family[:, None], [sigmoid, power_law, log_linear]))


@dataclass(frozen=True)
class CurvePrior:
    family_weights: tuple[float, float, float] = (1.0, 0.3, 0.1)
    """Prior odds of the sigmoid, the saturating power law and the log-linear curve."""
    lateness: float = 3.0
    """Multiplies the prior median of the compute at which a curve bends."""
    headroom_share: float = 0.5
    """The prior mean of the gain, as a share of what separates the first score from 1."""


@dataclass(frozen=True)
class FutureDrift:
    """How far a run may stray from its trend. The first three are standard deviations for a factor of e in compute."""

    least: float = 0.035
    share_of_past_drift: float = 1.0
    share_of_noise: float = 0.2
    share_of_gain: float = 0.3
    """A standard deviation, as a share of the gain that is extrapolated."""


DEFAULT_PRIOR = CurvePrior()
DEFAULT_DRIFT = FutureDrift()
