"""Finding where a run's level fell, and whether it has climbed back."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.noise import Smoothed, find_outliers

_COLLAPSE_SHARE = 0.3
_LEAST_COLLAPSE = 0.05
_DRAWS = 2000
_SURE = 0.98
_LEAST_FALL = 0.015
_LEAST_FALL_SHARE = 0.15
_REGAINED_AFTER_A_DIP = 1 / 3


@dataclass(frozen=True)
class Fall:
    peak_compute: float
    peak: float
    halfway_compute: float
    """Where half of the fall had happened."""
    low_compute: float
    low: float
    is_dip: bool
    """The run has since climbed well out of it, and has not fallen again."""

    @property
    def is_collapse(self) -> bool:
        return not self.is_dip and bool(has_collapsed(self.low, self.peak))


def has_collapsed(level: Floats | float, best: Floats | float) -> NDArray[np.bool_]:
    """Say whether a run has lost 30% of its best level, and 0.05 at least, or else nearly all of a small one."""
    least_loss = np.clip(0.9 * best, _LEAST_FALL, np.maximum(_COLLAPSE_SHARE * best, _LEAST_COLLAPSE))
    return np.asarray(best - level > least_loss)


def find_fall(curve: Curve) -> Fall | None:
    """Find a dip, or else a fall that lasts to the end. The last point alone makes no fall."""
    fall = _fall_in(Smoothed(curve))
    if fall and not fall.is_dip and curve.score[-1] < curve.score[-2]:
        without_last = _fall_in(Smoothed(replace(curve, score=np.r_[curve.score[:-1], curve.score[-2]])))
        return fall if without_last and not without_last.is_dip else without_last
    return fall


def has_surely_collapsed(curve: Curve) -> bool:
    """Say whether a run has collapsed. This is what the word means in every status, event, alert and decision.

    The fall must be deep, and must have been so at the checkpoint before too, so that a short dip does not count.
    """
    if len(curve) < MIN_POINTS or not has_collapsed(curve.score[-2:], curve.score.max()).all():
        return False
    shown = (curve, curve.up_to(curve.compute[-2]))
    return all((fall := find_fall(each.without(find_outliers(each)))) and fall.is_collapse for each in shown)


def _fall_in(smoothed: Smoothed) -> Fall | None:
    levels, compute = smoothed.draws(_DRAWS), smoothed.compute
    level, last = smoothed.level, len(compute) - 1

    def surely_above(higher: int, lower: int) -> bool:
        return bool(np.mean(levels[:, higher] > levels[:, lower]) > _SURE)

    def fall_between(first: int, low: int) -> Fall | None:
        peak = first + int(level[first : low + 1].argmax())
        # A fall that is small beside the climb is a plateau's ordinary wobble.
        least = max(_LEAST_FALL, _LEAST_FALL_SHARE * (level[peak] - level[first]))
        if level[peak] - level[low] <= least or not surely_above(peak, low):
            return None
        halfway = np.flatnonzero(level[:low] >= (level[peak] + level[low]) / 2)[-1] + 1
        return Fall(compute[peak], level[peak], compute[halfway], compute[low], level[low], is_dip=low < last)

    bottom = int((np.maximum.accumulate(level) - level).argmax())
    if (dip := fall_between(0, bottom)) and surely_above(last, bottom) and not fall_between(bottom, last):
        regained = (level[last] - dip.low) / (dip.peak - dip.low)
        # A run that has settled below its peak is not on its way back.
        if regained > 1 or (
            regained > _REGAINED_AFTER_A_DIP and level[last] - level[(bottom + last) // 2] > _LEAST_FALL
        ):
            return dip
    return fall_between(0, last)
