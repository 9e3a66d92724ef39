"""The least-squares fit of ScaleRL's curve (Khatri et al. 2025, equation 1)."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.optimize import least_squares
from scipy.special import expit

Floats = NDArray[np.float64]

_EXPONENTS = (0.1, 10.0)
_MIDPOINT_MARGIN = np.log(1000.0)


class Sigmoid(BaseModel):
    """R(C) = start + (ceiling - start) / (1 + (midpoint / C) ** exponent)."""

    start: float
    ceiling: float
    midpoint: float
    exponent: float

    def __call__(self, compute: Floats) -> Floats:
        rise = expit(self.exponent * _log(compute / self.midpoint))
        return np.asarray(self.start + (self.ceiling - self.start) * rise)


def fit_sigmoid(compute: Floats, score: Floats) -> Sigmoid:
    # In units of the largest compute, so that FLOPs and hours give the same fit.
    scale = float(compute.max())
    x = _log(compute / scale)
    earliest = float(x[compute > 0].min())

    def residuals(p: Floats) -> Floats:
        return np.asarray(p[0] + (p[1] - p[0]) * expit(np.exp(p[3]) * (x - p[2])) - score)

    bounds = (
        [0, 0, earliest - _MIDPOINT_MARGIN, np.log(_EXPONENTS[0])],
        [1, 1, _MIDPOINT_MARGIN, np.log(_EXPONENTS[1])],
    )
    start, ceiling, midpoint, exponent = least_squares(residuals, _first_guess(x, score, earliest), bounds=bounds).x
    return Sigmoid(start=start, ceiling=ceiling, midpoint=scale * np.exp(midpoint), exponent=np.exp(exponent))


def _first_guess(x: Floats, score: Floats, earliest: float) -> Floats:
    """The best of a grid; for a given midpoint and exponent the rest is a straight-line fit."""
    midpoints, exponents = (
        grid.reshape(-1, 1) for grid in np.meshgrid(np.linspace(earliest - 1, 3, 32), np.geomspace(0.3, 8, 10))
    )
    rise = expit(exponents * (x - midpoints))
    centred = rise - rise.mean(axis=1, keepdims=True)
    slope = (centred @ score / ((centred**2).sum(axis=1) + 1e-12))[:, None]
    start = np.clip(score.mean() - slope * rise.mean(axis=1, keepdims=True), 0, 1)
    ceiling = np.clip(start + slope, 0, 1)
    best = int(np.argmin(((start + (ceiling - start) * rise - score) ** 2).sum(axis=1)))
    return np.array([start[best, 0], ceiling[best, 0], midpoints[best, 0], np.log(exponents[best, 0])])


def _log(values: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(values)
