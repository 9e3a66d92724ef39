"""A value with its 90% interval."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rlscale.components.core.units import compact

Floats = NDArray[np.float64]
TAILS = (0.05, 0.95)


class Estimate(BaseModel):
    score: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.score:.3f} ({self.low:.3f} to {self.high:.3f})"


class Amount(BaseModel):
    """An amount or a ratio of compute, with its interval. None lies beyond the horizon that was searched."""

    value: float | None
    low: float | None
    high: float | None

    def __str__(self) -> str:
        value, low, high = ("never" if each is None else compact(each) for each in (self.value, self.low, self.high))
        return f"{value} ({low} to {high})"


def summarise(draws: Floats) -> Estimate:
    score, low, high = np.quantile(draws, [0.5, *TAILS])
    return Estimate(score=score, low=low, high=high)


def summarise_amount(draws: Floats) -> Amount:
    value, low, high = (float(q) if np.isfinite(q) else None for q in np.quantile(draws, [0.5, *TAILS], method="lower"))
    return Amount(value=value, low=low, high=high)
