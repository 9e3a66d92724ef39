"""A recipe in a comparison: its seeds' mean curve, and the doubt that so few seeds leave."""

from dataclasses import dataclass

import numpy as np

from rlscale.components.errors import UserError
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.forecast import shocks
from rlscale.components.scaling.posterior import DRAWS

# The top of what ScaleRL (3 runs within 0.015) and Tan et al. (0.006 to 0.015) report.
DEFAULT_SEED_SPREAD = 0.015
# Seeds also differ in speed: this many times the spread, as a standard deviation of log compute.
_SPEED_SPREAD_FACTOR = 10
_SEEDS_THE_ASSUMPTION_IS_WORTH = 2


@dataclass(frozen=True)
class Entry:
    name: str
    curve: Curve
    problem_scores: Floats | None = None
    """The last score on each problem, if known; entries that have them must share their problems."""


class Contender:
    def __init__(self, entry: Entry, number: int, seed_spread: float) -> None:
        self.entry = entry
        self.name = entry.name
        self.diagnosed = diagnose(entry.curve)
        if self.diagnosed.forecaster is None:
            raise UserError(f"{entry.name}: {self.diagnosed.diagnoses['too_few_points']} Train or log it further.")
        self.forecaster = self.diagnosed.forecaster
        # Every posterior is drawn with the same random numbers, which would tie contenders' draws together.
        self._order = np.random.default_rng([2, number]).permutation(DRAWS)
        seeds, assumed = entry.curve.seeds, _SEEDS_THE_ASSUMPTION_IS_WORTH
        variance = (assumed * seed_spread**2 + (seeds - 1) * entry.curve.seed_spread**2) / (assumed + seeds - 1)
        self._seed_error = float(np.sqrt(variance / seeds))
        self.first_level, self.last_level = np.median(self.forecaster.trend(entry.curve.compute[[0, -1]]), axis=0)

    def ceiling(self) -> Floats:
        return np.asarray((self.forecaster.ceiling_draws + self._seed_error * shocks(2))[self._order])

    def slowness(self) -> Floats:
        """A factor on the compute that the recipe needs for any score."""
        return np.asarray(np.exp(_SPEED_SPREAD_FACTOR * self._seed_error * shocks(3))[self._order])

    def levels(self, compute: Floats, *, with_future_drift: bool) -> Floats:
        """[draw, compute]. Seeds start level, and part as the gain arrives."""
        levels = self.forecaster.draws(compute) if with_future_drift else self.forecaster.trend(compute)
        arrived = np.clip((np.median(levels, axis=0) - self.first_level) / max(self.gain, 1e-9), 0, 1)
        return np.asarray((levels + self._seed_error * np.outer(shocks(2), arrived))[self._order])

    @property
    def gain(self) -> float:
        return float(self.last_level - self.first_level)
