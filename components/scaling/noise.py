"""How a curve's measurements stray from a smooth level: the level, the hypotheses about noise, and the outliers."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from rlscale.components.scaling.curve import Bins, Curve, bin_curve
from rlscale.components.scaling.estimate import Floats

_MOST_BINS = 48
# The variance that the level gains from one bin to the next, over that of a bin's noise.
_ROUGHNESS = np.geomspace(1e-4, 10, 12)
_CLIFFS = (30, 1000)
# Checkpoints differ by more than sampling explains, so a known sampling error is multiplied by this.
_WOBBLE = 1.5

# Drift is a random walk in log compute; these are its standard deviations over a factor of e.
_DRIFTS = np.array([0.001, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128, 0.256])
_DRIFT_PRIOR = np.array([0.12, 0.12, 0.2, 0.22, 0.17, 0.1, 0.05, 0.02])
_WALK_OFFSET = 0.03
# Wobble is noise that neighbouring checkpoints share, as a multiple of the independent noise.
_WOBBLES = (0.0, 0.4, 1.0)
_WOBBLE_LENGTH = 0.05
_LEAST_NOISE = 1e-3

_MOST_OUTLIERS = 3
_NEIGHBOURS = 8
_LEAST_DISTANCE = 0.02
# In standard deviations of the noise. Any of many inner points may be unlucky, but there is only one last point.
_FAR_INSIDE, _FAR_AT_THE_END = 6, 4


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


@dataclass(frozen=True)
class NoiseGrid:
    """Each array's first index is the hypothesis."""

    log_prior: Floats
    drift: Floats
    passing: Floats
    """[hypothesis, bin, bin]: the covariance of the noise that does not last."""
    last_noise: Floats
    """The standard deviation of one measurement at the end of the curve."""
    walk: Floats
    """[bin, bin]: the covariance of a drift of size 1."""

    @property
    def covariance(self) -> Floats:
        return np.asarray(self.passing + self.drift[:, None, None] ** 2 * self.walk)


def walk_time(x: Floats) -> Floats:
    return np.asarray(np.log1p(x / _WALK_OFFSET))


def noise_grid(curve: Curve, bins: Bins) -> NoiseGrid:
    variance, multiples = _independent_noise(curve, bins)
    independent = np.diag(variance / bins.count)
    shared = np.sqrt(np.outer(variance, variance)) * np.exp(-abs(bins.x[:, None] - bins.x) / _WOBBLE_LENGTH)
    rows = np.array(list(product(multiples, _WOBBLES, range(len(_DRIFTS)))))
    multiple, wobble, drift = rows[:, 0], rows[:, 1], rows[:, 2].astype(int)
    time = walk_time(bins.x) - walk_time(bins.x)[0]
    return NoiseGrid(
        log_prior=np.log(_DRIFT_PRIOR[drift]),
        drift=_DRIFTS[drift],
        passing=multiple[:, None, None] ** 2 * (independent + wobble[:, None, None] ** 2 * shared),
        last_noise=multiple * np.sqrt(variance[-1] * (1 + wobble**2)),
        walk=np.minimum.outer(time, time),
    )


def _independent_noise(curve: Curve, bins: Bins) -> tuple[Floats, Floats]:
    """Return one measurement's variance in each bin, and the multiples of its deviation that are worth trying."""
    if curve.sampling_error is not None:
        return bins.mean(np.maximum(curve.sampling_error, _LEAST_NOISE) ** 2), np.array([1.0, 1.3, 1.8])
    # As for a share of correct answers, noise shrinks near 0 and 1.
    level = Smoothed(curve).at(bins.x * curve.compute[-1])
    shape = level * (1 - level) + 0.02
    roughness = np.mean(bends(curve) ** 2 / shape[bins.of_point][1:-1])
    variance = np.maximum(roughness * shape, _LEAST_NOISE**2)
    # With few points the trend's own bend passes for noise, so the estimate can be far too large.
    few = len(curve) == len(bins.x)
    return variance, 2.0 ** (np.array([-3, -2, -1.3, -0.7, -0.3, 0.1, 0.6]) if few else np.array([-0.2, 0, 0.3]))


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
