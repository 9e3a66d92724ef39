"""Laying related runs over a run, at several speeds: how well each matches so far, and what it went on to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np

from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.level import Smoothed, find_outliers, has_collapsed

LEAST_LEAD = 1.2
"""A related run must have gone this many times as far."""
_FEWEST_POINTS = 3
LOG_SPEEDS = np.log(2) * np.array([-1, -0.5, 0, 0.5, 1])
"""The run may be from half to twice as fast as a related one."""
SAME_SPEED = 2
_COMPARED_AT = np.linspace(0.05, 1, 20)
# Recent points say more about what comes next.
_COMPARISON_WEIGHTS = np.linspace(0.5, 1.5, 20) / 20


@dataclass(frozen=True)
class RelatedRun:
    name: str
    curve: Curve
    """Its compute is in the unit of the run that is forecast."""

    @cached_property
    def smoothed(self) -> Smoothed:
        return Smoothed(self.curve.without(find_outliers(self.curve)))

    @cached_property
    def fingerprint(self) -> bytes:
        """Identify the measurements, in whatever unit of compute."""
        curve = self.curve
        errors = np.zeros(0) if curve.sampling_error is None else curve.sampling_error
        return sha256(np.r_[curve.in_own_units(curve.compute), curve.score, errors].tobytes()).digest()

    def scaled(self, factor: float) -> "RelatedRun":
        """Return this run in another unit of compute, of which `factor` make one of its own."""
        return RelatedRun(self.name, self.curve.scaled(factor))

    def can_inform(self, curve: Curve) -> bool:
        """Say whether this run overlaps a curve and goes on beyond it."""
        compute = self.curve.compute
        return len(compute) >= _FEWEST_POINTS and bool(compute[0] < curve.compute[-1] < compute[-1] / LEAST_LEAD)


@dataclass(frozen=True)
class Matches:
    """Each array is [compute that is forecast, related run, speed]."""

    counts: Floats
    """1 for a related run; 0 pads the array where forecasts with fewer runs are stacked."""
    start_gap: Floats
    """The run's first level less the related run's."""
    mismatch: Floats
    """The root mean square of the gap between the two so far."""
    level: Floats
    """The related run's level where the run now is."""
    gain: Floats
    """What it went on to gain, as far as it went."""
    covered: Floats
    """The share of the forecast's reach, in log compute, that it went."""
    collapsed: Floats
    """1 if it had collapsed by then, and otherwise 0."""


def match_runs(own: Smoothed, span: tuple[float, float], related: Sequence[RelatedRun], compute: Floats) -> Matches:
    """Compare related runs with a run's level over the span of compute that it has been measured on."""
    first, end = span
    past, speeds = np.maximum(_COMPARED_AT * end, first), np.exp(LOG_SPEEDS)
    ahead = np.maximum(compute, end)[:, None]
    columns = np.zeros((7, len(compute), len(related), len(speeds)))
    for index, run in enumerate(related):
        theirs = run.smoothed
        level, later = theirs.at(end * speeds), theirs.at(ahead * speeds)
        best = np.interp(ahead * speeds, theirs.compute, np.maximum.accumulate(theirs.level))
        lead = np.log(np.maximum(run.curve.compute[-1] / speeds / end, 1))
        columns[:, :, index] = np.broadcast_arrays(
            1.0,
            own.at(np.array(first)) - theirs.at(np.array(first)),
            np.sqrt((own.at(past) - theirs.at(np.outer(speeds, past))) ** 2 @ _COMPARISON_WEIGHTS),
            level,
            later - level,
            np.minimum(lead / np.maximum(np.log(ahead / end), 1e-9), 1),
            has_collapsed(later, best),
        )
    return Matches(*columns)
