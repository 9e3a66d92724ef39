"""A measured curve, its reduction to a size that the forecaster can afford, and the mean of several seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.estimate import FRACTIONS, Floats, ScoreRange

MIN_POINTS = 6

# Fitted together with DEFAULT_SEED_SPREAD. It is this low because the spread differs so much between tasks.
_FREEDOM_OF_THE_USUAL_SPREAD = 1.25


@dataclass(frozen=True)
class Miss:
    """How a forecast from one compute did at a later one."""

    start: float
    due: float
    size: float
    """1 is at the end of the interval that the forecast would have had with no misses to learn from."""


@dataclass(frozen=True)
class Curve:
    compute: Floats
    """It rises, and is not negative."""
    score: Floats
    """Each is between 0 and 1."""
    sampling_error: Floats | None = None
    """Known when there are results for each problem."""
    suite_error: float = 0.0
    """How far the whole curve would move on other problems of the same kind."""
    seeds: int = 1
    seed_spread: float = 0.0
    """The measured standard deviation between the seeds' late scores."""
    units: ScoreRange = FRACTIONS
    """What a score of 0 and of 1 are in the log, for showing scores to people."""
    stages: tuple[float, ...] = ()
    """The compute at which each change of the run's settings came, or is to come."""
    ceiling: float | None = None
    """A level that the run is known not to pass, such as the share of the problems that can be solved."""
    misses: tuple[Miss, ...] = ()
    """Those of the run's stored forecasts that have come due."""

    def __len__(self) -> int:
        return len(self.compute)

    @property
    def top(self) -> float:
        return 1.0 if self.ceiling is None else self.ceiling

    def in_own_units(self, compute: Floats) -> Floats:
        """Express compute as a share of the curve's last, rounded so that its unit leaves no trace."""
        mantissa, exponent = np.frexp(compute / self.compute[-1])
        return np.asarray(np.ldexp(np.round(mantissa * 2**32) / 2**32, exponent))

    def contains(self, other: "Curve") -> bool:
        return np.array_equal(self.score[np.isin(self.compute, other.compute)], other.score)

    def up_to(self, compute: float) -> "Curve":
        misses = tuple(miss for miss in self.misses if miss.due <= compute)
        return replace(self.without(np.flatnonzero(self.compute > compute)), misses=misses)

    def scaled(self, factor: float) -> "Curve":
        """Return this curve in another unit of compute, of which `factor` make one of its own."""
        stages = tuple(factor * at for at in self.stages)
        misses = tuple(Miss(factor * miss.start, factor * miss.due, miss.size) for miss in self.misses)
        return replace(self, compute=factor * self.compute, stages=stages, misses=misses)

    def without(self, points: NDArray[np.intp]) -> "Curve":
        compute, score = np.delete(self.compute, points), np.delete(self.score, points)
        error = None if self.sampling_error is None else np.delete(self.sampling_error, points)
        return replace(self, compute=compute, score=score, sampling_error=error)


@dataclass(frozen=True)
class Bins:
    x: Floats
    score: Floats
    count: Floats
    of_point: NDArray[np.intp]

    def mean(self, values: Floats) -> Floats:
        return np.asarray(np.bincount(self.of_point, values) / self.count)


def bin_curve(curve: Curve, most: int) -> Bins:
    """Average a curve in bins that are even in the square root of compute, so that the early rise keeps its shape."""
    x = curve.in_own_units(curve.compute)
    of_point = np.arange(len(x))
    if len(x) > most:
        root = np.sqrt(x)
        of_point = np.unique(np.ceil((root - root[0]) / (1 - root[0]) * (most - 1)), return_inverse=True)[1]
    count = np.bincount(of_point).astype(float)
    return Bins(np.bincount(of_point, x) / count, np.bincount(of_point, curve.score) / count, count, of_point)


def last_tenth(curve: Curve) -> tuple[float, float]:
    """Return the mean compute and the mean score of a curve's last tenth."""
    late = curve.compute >= 0.9 * curve.compute[-1]
    return float(curve.compute[late].mean()), float(curve.score[late].mean())


def mean_of_seeds(curves: Sequence[Curve]) -> Curve:
    """Average the seeds of one recipe into one curve, over the compute that all of them cover."""
    if len(curves) == 1:
        return curves[0]
    shortest = min(curves, key=lambda curve: curve.compute[-1])
    compute = shortest.compute[shortest.compute >= max(curve.compute[0] for curve in curves)]
    if len(compute) == 0:
        raise UserError("The seeds cover no compute in common. Check that they use the same unit.")
    scores = np.array([np.interp(compute, curve.compute, curve.score) for curve in curves])
    errors = [np.interp(compute, c.compute, c.sampling_error) for c in curves if c.sampling_error is not None]
    late = scores[:, -max(1, len(compute) // 3) :].mean(axis=1)
    return Curve(
        compute,
        scores.mean(axis=0),
        np.sqrt(np.sum(np.square(errors), axis=0)) / len(curves) if len(errors) == len(curves) else None,
        suite_error=max(curve.suite_error for curve in curves),
        seeds=len(curves),
        seed_spread=float(late.std(ddof=1)),
        units=curves[0].units,
        stages=shortest.stages,
        ceiling=curves[0].ceiling,
        misses=tuple(miss for curve in curves for miss in curve.misses if miss.start < compute[-1]),
    )


@dataclass(frozen=True)
class SeedError:
    """The error follows Student's t, since the spread between seeds is itself uncertain."""

    scale: float
    freedom: float

    @classmethod
    def of(cls, curve: Curve, usual_spread: float) -> "SeedError":
        """Join the usual spread with the one that the curve's own seeds show."""
        return cls.pooled([curve], usual_spread, 0, 0)

    @classmethod
    def pooled(cls, curves: Sequence[Curve], usual_spread: float, squares: float, freedom: float) -> "SeedError":
        """Join the usual spread with that of several curves' seeds, and with other squares of the same errors."""
        seeds = np.array([curve.seeds for curve in curves])
        own = np.array([curve.seed_spread for curve in curves]) ** 2 @ ((seeds - 1) / seeds)
        usual = _FREEDOM_OF_THE_USUAL_SPREAD * usual_spread**2 * np.mean(1 / seeds)
        freedom += _FREEDOM_OF_THE_USUAL_SPREAD + float(np.sum(seeds - 1))
        return cls(float(np.sqrt((usual + own + squares) / freedom)), freedom)

    def draws(self, normal: Floats) -> Floats:
        """Turn standard normal draws into errors. In any one draw, a task's recipes all vary much or all little."""
        return self.scale * normal * _spread_factors(self.freedom, len(normal))


@cache
def _spread_factors(freedom: float, count: int) -> Floats:
    return np.asarray(np.sqrt(freedom / chdtri(freedom, (np.arange(count) + 0.5) / count)))
