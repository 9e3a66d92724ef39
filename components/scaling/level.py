"""A curve's smooth level, the lone points that stray from it, and where it fell and whether it has climbed back."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rlscale.components.scaling.curve import MIN_POINTS, Bins, Curve, bin_curve
from rlscale.components.scaling.estimate import Floats

_MOST_BINS = 48
# The variance that the level gains from one bin to the next, over that of a bin's noise.
_ROUGHNESS = np.geomspace(1e-4, 10, 12)
_CLIFFS = (30, 1000)
# Checkpoints differ by more than sampling explains, so a known sampling error is multiplied by this.
_WOBBLE = 1.5

_MOST_OUTLIERS = 3
_NEIGHBOURS = 8
_LEAST_DISTANCE = 0.02
# In standard deviations of the noise. Any of many inner points may be unlucky, but there is only one last point.
_FAR_INSIDE, _FAR_AT_THE_END = 6, 4

_COLLAPSE_SHARE = 0.3
_LEAST_COLLAPSE = 0.05
_DRAWS = 2000
_SURE = 0.98
_LEAST_FALL = 0.015
_LEAST_FALL_SHARE = 0.15
_REGAINED_AFTER_A_DIP = 1 / 3


class Smoothed:
    """Treats a curve as a random walk seen through noise, and averages over how rough the walk may be."""

    def __init__(self, curve: Curve) -> None:
        bins = bin_curve(curve, _MOST_BINS)
        self.compute = bins.x * curve.compute[-1]
        steps, prior = _walks(bins)
        difference = np.diff(np.eye(len(bins.x)), axis=0)
        precision = np.diag(bins.count) + difference.T / steps[:, None] @ difference
        self._covariance = np.linalg.inv(precision)
        self._means = self._covariance @ (bins.count * bins.score)
        self._freedom = len(bins.x) - 1
        self._misfit = np.maximum((bins.score - self._means) @ (bins.count * bins.score), 1e-12)
        self._known = None if curve.sampling_error is None else np.mean((_WOBBLE * curve.sampling_error) ** 2) + 1e-12
        surprise = self._misfit / self._known if self._known else self._freedom * np.log(self._misfit)
        surprise = surprise + np.linalg.slogdet(precision)[1] + np.log(steps).sum(axis=1)
        self._weights = prior * np.exp((surprise.min() - surprise) / 2)
        self._weights /= self._weights.sum()
        self.level: Floats = self._weights @ self._means

    def at(self, compute: Floats) -> Floats:
        """Return the level, which stays flat outside the measurements."""
        return np.asarray(np.interp(compute, self.compute, self.level))

    def draws(self, count: int) -> Floats:
        """Draw the level as [draw, bin]."""
        rng = np.random.default_rng(0)
        walk = np.searchsorted(np.cumsum(self._weights), (np.arange(count) + 0.5) / count)
        variance = self._known or self._misfit[walk] / rng.chisquare(self._freedom, count)
        shocks = np.sqrt(variance).reshape(-1, 1) * rng.standard_normal((count, len(self.level)))
        for each in np.unique(walk):
            shocks[walk == each] @= np.linalg.cholesky(self._covariance[each]).T
        return np.asarray(self._means[walk] + shocks)


def _walks(bins: Bins) -> tuple[Floats, Floats]:
    """Return the variances of each walk's steps as [walk, step], and the walks' prior odds."""
    gaps = np.maximum(np.diff(np.sqrt(bins.x)), 1e-6)
    even = np.outer(_ROUGHNESS, gaps / gaps.mean() / bins.count.mean())
    # A sudden collapse would pass for noise, so some walks have a cliff at the steepest drop. One point makes no cliff.
    before = np.cumsum(bins.count)[:-1]
    drops = -np.diff(bins.score) * (before > 1) * (before < bins.count.sum() - 1)
    cliff = (np.arange(len(drops)) == drops.argmax()) & (drops > 0)
    steps = np.vstack([even, *(even + size * cliff * (even + 1 / bins.count[1:]) for size in _CLIFFS)])
    return steps, np.where(np.arange(len(steps)) < len(even), 1, 1 / len(gaps))


def bends(curve: Curve) -> Floats:
    """Measure each point's distance from the line through its neighbours, scaled to the noise of one point."""
    x, y = np.sqrt(curve.in_own_units(curve.compute)), curve.score
    left = (x[2:] - x[1:-1] + 1e-12) / (x[2:] - x[:-2] + 2e-12)
    return np.asarray((left * y[:-2] + (1 - left) * y[2:] - y[1:-1]) / np.sqrt(1 + left**2 + (1 - left) ** 2))


def find_outliers(curve: Curve) -> NDArray[np.intp]:
    """Return the positions of up to three lone points that jump away from their neighbours by far more than noise."""
    step = np.diff(curve.score)
    turns = step[:-1] * step[1:] < 0
    # A leap at the very start or end may be learning, so of the two ends only a drop at the last is doubted,
    # and only as far as the run was not falling already.
    distance = np.r_[0, np.minimum(abs(step[:-1]), abs(step[1:])) * turns, min(step[-2], 0) - step[-1]]
    suspects: list[int] = []
    for index in np.argsort(-distance, kind="stable")[: 3 * _MOST_OUTLIERS]:
        if distance[index] > _LEAST_DISTANCE and all(abs(index - other) > 1 for other in suspects):
            suspects.append(int(index))
    # Outliers hide each other in the noise, so the largest set that stands out as a whole is taken.
    for count in range(min(len(suspects), _MOST_OUTLIERS, len(curve) // 6), 0, -1):
        chosen = np.sort(suspects[:count])
        rest = curve.without(chosen)
        # A score from few samples moves in coarse steps, and few points give a poor measure of the noise.
        coarseness = 0.7 * np.diff(np.unique(curve.score)).min()
        noise = np.maximum([_noise_near(rest, index) for index in chosen], coarseness) * (1 + 3 / len(rest))
        if np.all(distance[chosen] > np.where(chosen == len(curve) - 1, _FAR_AT_THE_END, _FAR_INSIDE) * noise):
            return chosen
    return np.empty(0, dtype=np.intp)


def _noise_near(curve: Curve, index: int) -> float:
    sizes = abs(bends(curve))
    first = max(0, min(index - _NEIGHBOURS // 2, len(sizes) - _NEIGHBOURS))
    known = 0.0 if curve.sampling_error is None else curve.sampling_error.max()
    # The median size of Gaussian noise is 0.674 of its standard deviation.
    return float(max(np.sqrt(np.mean(sizes[first : first + _NEIGHBOURS] ** 2)), np.median(sizes) / 0.674, known))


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
        is_climbing = level[last] - level[(bottom + last) // 2] > _LEAST_FALL
        if regained > 1 or (regained > _REGAINED_AFTER_A_DIP and is_climbing):
            return dip
    return fall_between(0, last)
