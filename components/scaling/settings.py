"""The forecaster's few free settings. benchmarks/forecasts.py chooses them and checks the choice."""

from dataclasses import dataclass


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
    """What the past cannot show. The first three are standard deviations for each factor of e in compute."""

    least: float = 0.035
    share_of_past_drift: float = 1.0
    share_of_noise: float = 0.2
    share_of_gain: float = 0.3
    """Of the gain that is extrapolated."""


DEFAULT_PRIOR = CurvePrior()
DEFAULT_DRIFT = FutureDrift()
