"""Forecasts from the posterior. docs/forecasts.md describes the model and how well it does."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from pydantic import BaseModel
from scipy.special import stdtrit

from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.estimate import TAILS, Amount, Estimate, Floats, summarise, summarise_amount
from rlscale.components.scaling.families import DEFAULT_DRIFT, DEFAULT_PRIOR, CurvePrior, FutureDrift
from rlscale.components.scaling.posterior import DRAWS, infer

METHOD = "posterior-1"
TARGET_HORIZON = 1000
WIDEST_IDENTIFIED_CEILING = 0.1
# Real runs creep on after their trend has ended, so the ceiling allows for this much log compute of drift.
_CREEP = 0.3
_LEAST_FALL = 0.015
_LEAST_FALL_SHARE = 0.15


class Target(BaseModel):
    score: float
    probability: float
    """The chance of reaching the score within TARGET_HORIZON times the compute so far."""
    compute: Amount


@dataclass(frozen=True)
class Fall:
    peak_compute: float
    peak: float
    last: float


def _find_fall(levels: Floats, compute: Floats) -> Fall | None:
    level = np.median(levels, axis=0)
    peak = int(level.argmax())
    # A dip that is small beside the climb is a plateau's ordinary wobble.
    matters = level[peak] - level[-1] > max(_LEAST_FALL, _LEAST_FALL_SHARE * (level[peak] - level[0]))
    sure = np.mean(levels[:, peak] > levels[:, -1]) > TAILS[1]
    return Fall(compute[peak], level[peak], level[-1]) if matters and sure else None


@cache
def shocks(stream: int, freedom: float = 1e6) -> Floats:
    """Return even quantiles of Student's t in a fixed random order. Each stream is independent of the others."""
    return np.random.default_rng([1, stream]).permutation(stdtrit(freedom, (np.arange(DRAWS) + 0.5) / DRAWS))


class Forecaster:
    def __init__(self, curve: Curve, prior: CurvePrior = DEFAULT_PRIOR) -> None:
        self.curve = curve
        self.posterior = infer(curve, prior)
        self.past = np.clip(self.posterior.level(self.posterior.bin_x), 0, 1)
        """[draw, bin]: the level while it was measured."""
        self.fall = _find_fall(self.past, self.posterior.bin_x * curve.compute[-1])

    def trend(self, compute: Floats) -> Floats:
        """Draw the fitted level as [draw, compute], with no allowance for what may yet happen."""
        x = self.curve.in_own_units(compute)
        # No family can turn over, so after a fall their further rise is not believed.
        return self.posterior.level(np.minimum(x, 1) if self.fall else x)

    def draws(self, compute: Floats, *, measured: bool = False, drift: FutureDrift = DEFAULT_DRIFT) -> Floats:
        """Draw the run's level as [draw, compute], or with `measured` what one evaluation of it would give."""
        past, level = self.posterior, self.trend(compute)
        reach = np.log(np.maximum(self.curve.in_own_units(compute), 1))
        rate = self._drift_variance(drift)
        gain = np.median(level - self.trend(self.curve.compute[-1:]), axis=0) * (reach > 0)
        # Heavy tails, because real runs sometimes take off or collapse with no warning.
        level += shocks(0, 4)[:, None] * np.sqrt(rate[:, None] * reach + (drift.share_of_gain * gain) ** 2)
        level += (shocks(1) * (past.noise if measured else self.curve.suite_error))[:, None]
        return np.asarray(np.clip(level, 0, 1))

    def _drift_variance(self, drift: FutureDrift) -> Floats:
        """Return each draw's variance of drift over a factor of e in compute."""
        noise = drift.share_of_noise * np.median(self.posterior.noise)
        return np.asarray(drift.least**2 + (drift.share_of_past_drift * self.posterior.drift) ** 2 + noise**2)

    def predict(self, compute: Floats, *, measured: bool = False) -> list[Estimate]:
        return [summarise(column) for column in self.draws(compute, measured=measured).T]

    @property
    def ceiling_draws(self) -> Floats:
        """Draw the ceiling. For a run that has fallen, that is the best it has been."""
        return self.past.max(axis=1) if self.fall else self.posterior.ceiling

    @cached_property
    def ceiling(self) -> Estimate:
        """Estimate where the run levels off. This means little unless `ceiling_is_identified`."""
        creep = shocks(0, 4) * np.sqrt(_CREEP * self._drift_variance(DEFAULT_DRIFT))
        return summarise(np.clip(self.ceiling_draws + creep + shocks(1) * self.curve.suite_error, 0, 1))

    @cached_property
    def ceiling_width(self) -> float:
        """Measure the ceiling's interval without drift, which is the doubt that more training can remove."""
        ceiling = summarise(self.ceiling_draws)
        return ceiling.high - ceiling.low

    @property
    def ceiling_is_identified(self) -> bool:
        return self.ceiling_width <= WIDEST_IDENTIFIED_CEILING

    def grid(self, reach: float, points: int = 160) -> Floats:
        """Space compute evenly in its logarithm, from the first positive measurement to `reach` times the last."""
        compute = self.curve.compute
        return np.geomspace(compute[compute > 0][0], reach * compute[-1], points)

    def target(self, score: float) -> Target:
        grid = self.grid(TARGET_HORIZON)
        needed = first_crossing(grid, self.draws(grid) - score)
        return Target(score=score, probability=float(np.isfinite(needed).mean()), compute=summarise_amount(needed))


def first_crossing(grid: Floats, excess: Floats) -> Floats:
    """Find the compute at which each row first reaches 0, or infinity if it never does."""
    after = (excess >= 0).argmax(axis=1)
    before, rows = np.maximum(after - 1, 0), np.arange(len(excess))
    share = -excess[rows, before] / np.maximum(excess[rows, after] - excess[rows, before], 1e-300)
    compute = grid[before] * (grid[after] / grid[before]) ** np.clip(share, 0, 1)
    return np.where((excess >= 0).any(axis=1), compute, np.inf)
