"""A value with its 90% interval, and the units that a score is shown in."""

from collections.abc import Sequence
from dataclasses import dataclass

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

    def spelt_out(self, sign: str = "") -> str:
        """Write it so that a reader who has seen no other figure knows what the range is. A change takes `sign` +."""
        return f"{self.score:{sign}.3f} (90% interval {self.low:{sign}.3f} to {self.high:{sign}.3f})"


@dataclass(frozen=True)
class ScoreRange:
    """The lowest and highest possible score in a log. Inside rlscale, scores are fractions of this range."""

    low: float
    high: float

    @property
    def width(self) -> float:
        return self.high - self.low

    def of(self, fraction: float) -> float:
        return float(self.low + self.width * fraction)

    def estimate(self, fractions: Estimate) -> Estimate:
        return Estimate(**{name: self.of(getattr(fractions, name)) for name in Estimate.model_fields})


FRACTIONS = ScoreRange(0, 1)


class Amount(BaseModel):
    """An amount or a ratio of compute, with its interval. None lies beyond the horizon that was searched."""

    value: float | None
    low: float | None
    high: float | None

    def __str__(self) -> str:
        value, low, high = ("unknown" if each is None else compact(each) for each in (self.value, self.low, self.high))
        return f"{value} ({low} to {high})"


def summarise(draws: Floats) -> Estimate:
    score, low, high = np.quantile(draws, [0.5, *TAILS])
    return Estimate(score=score, low=low, high=high)


def summarise_amount(draws: Floats) -> Amount:
    value, low, high = (float(q) if np.isfinite(q) else None for q in np.quantile(draws, [0.5, *TAILS], method="lower"))
    return Amount(value=value, low=low, high=high)


def first_crossing(grid: Floats, excess: Floats) -> Floats:
    """Find the compute at which each row first reaches 0, or infinity if it never does."""
    after = (excess >= 0).argmax(axis=1)
    before, rows = np.maximum(after - 1, 0), np.arange(len(excess))
    share = -excess[rows, before] / np.maximum(excess[rows, after] - excess[rows, before], 1e-300)
    compute = grid[before] * (grid[after] / grid[before]) ** np.clip(share, 0, 1)
    return np.where((excess >= 0).any(axis=1), compute, np.inf)


def percent(chance: float) -> str:
    """Write a chance, without ever claiming certainty."""
    if chance < 0.01:
        return "under 1%"
    return "over 99%" if chance > 0.99 else f"{chance:.0%}"


def interpolate(at: float, compute: Sequence[float], estimates: Sequence[Estimate]) -> Estimate | None:
    """Read a stored forecast between its points, in log compute. Outside them there is none."""
    if not compute[0] <= at <= compute[-1]:
        return None
    columns = {name: [getattr(each, name) for each in estimates] for name in Estimate.model_fields}
    return Estimate(**{name: float(np.interp(np.log(at), np.log(compute), each)) for name, each in columns.items()})
