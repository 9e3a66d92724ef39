"""The least-squares fit of ScaleRL's curve (Khatri et al. 2025, equation 1)."""

import numpy as np
from pydantic import BaseModel
from scipy.optimize import least_squares
from scipy.special import expit

from rlscale.components.scaling.curve import Bins, Curve, bin_curve
from rlscale.components.scaling.estimate import Floats

_MOST_POINTS = 2000
_REFITS = 300
_LOG_EXPONENTS = (np.log(0.1), np.log(10.0))
_MIDPOINT_MARGIN = np.log(1000.0)


class Sigmoid(BaseModel):
    """R(C) = start + (ceiling - start) / (1 + (midpoint / C) ** exponent)."""

    start: float
    ceiling: float
    midpoint: float
    exponent: float

    def __call__(self, compute: Floats) -> Floats:
        return _score(np.array([self.start, self.ceiling, 0, np.log(self.exponent)]), compute / self.midpoint)


def fit_sigmoid(curve: Curve) -> Sigmoid:
    bins = bin_curve(curve, _MOST_POINTS)
    start, ceiling, midpoint, exponent = _fit(bins, curve.top)
    return Sigmoid(
        start=start, ceiling=ceiling, midpoint=curve.compute[-1] * np.exp(midpoint), exponent=np.exp(exponent)
    )


def bootstrap_sigmoid(curve: Curve, compute: float) -> Floats:
    """Refit to reshuffled residuals, and return each fit's value at a compute. This usual interval is a baseline."""
    bins = bin_curve(curve, _MOST_POINTS)
    fitted = _score(_fit(bins, curve.top), bins.x)
    repeats = fitted + np.random.default_rng(0).choice(bins.score - fitted, (_REFITS, len(fitted)))
    return _score(_best_on_grid(bins, repeats, (120, 40)), curve.in_own_units(np.array(compute)))


def _score(parameters: Floats, x: Floats) -> Floats:
    """Evaluate the sigmoid, given its start, its ceiling, and the logarithms of its midpoint and exponent."""
    start, ceiling, midpoint, exponent = parameters
    with np.errstate(divide="ignore"):
        return np.asarray(start + (ceiling - start) * expit(np.exp(exponent) * (np.log(x) - midpoint)))


def _fit(bins: Bins, top: float) -> Floats:
    lowest = [0, 0, np.log(bins.x[bins.x > 0][0]) - _MIDPOINT_MARGIN, _LOG_EXPONENTS[0]]
    highest = [top, top, _MIDPOINT_MARGIN, _LOG_EXPONENTS[1]]
    guess = np.minimum(_best_on_grid(bins, bins.score[None], (32, 10))[:, 0], highest)

    def residuals(parameters: Floats) -> Floats:
        return np.asarray((_score(parameters, bins.x) - bins.score) * np.sqrt(bins.count))

    return least_squares(residuals, guess, bounds=(lowest, highest)).x


def _best_on_grid(bins: Bins, scores: Floats, size: tuple[int, int]) -> Floats:
    """Return the best parameters [4, row of scores] on a grid of midpoints and exponents; the rest is a linear fit."""
    midpoints = np.linspace(np.log(bins.x[bins.x > 0][0]) - 2, 4, size[0])
    midpoint, exponent = (grid.reshape(-1, 1) for grid in np.meshgrid(midpoints, np.linspace(-1.5, 2.2, size[1])))
    rise = _score(np.array([0 * midpoint, 0 * midpoint + 1, midpoint, exponent]), bins.x)
    weight = bins.count / bins.count.sum()
    mean_rise, mean_square = (rise @ weight)[:, None], (rise**2 @ weight)[:, None]
    mean_score, mean_product = scores @ weight, (rise * weight) @ scores.T
    gain = (mean_product - mean_rise * mean_score) / (mean_square - mean_rise**2 + 1e-12)
    start = np.clip(mean_score - gain * mean_rise, 0, 1)
    gain = np.clip((mean_product - start * mean_rise) / (mean_square + 1e-12), -start, 1 - start)
    misfit = start * (start - 2 * mean_score) + gain * (gain * mean_square + 2 * start * mean_rise - 2 * mean_product)
    best, row = misfit.argmin(axis=0), np.arange(len(scores))
    ceiling = np.clip(start + gain, 0, 1)
    return np.array([start[best, row], ceiling[best, row], midpoint[best, 0], exponent[best, 0]])
