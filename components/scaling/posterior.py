"""The posterior over score = start + (ceiling - start) * rise(compute) + drift + noise.

For one shape and one noise hypothesis the rest is Gaussian and has a closed form. Shapes are summed over on a
grid that is refined where the mass is, so there is no chain to converge and the result is deterministic.
"""

from dataclasses import dataclass
from hashlib import sha256
from itertools import product
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray
from scipy.special import expit, ndtr, ndtri
from threadpoolctl import ThreadpoolController

from rlscale.components.scaling.curve import Bins, Curve, bin_curve
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.level import Smoothed, bends

# The families of shapes, in order: sigmoid, power law and log-linear.
FAMILY_ODDS = np.array([1.0, 0.3, 0.1])

# Log-normal priors, as (median, standard deviation of the logarithm).
_SCALES = np.array([(0.45, 2.0), (0.24, 2.0), (0.06, 2.0)])
_FORMS = np.array([(1.3, 0.7), (0.6, 0.8), (3.0, 0.6)])

DRAWS = 4000
_THREAD_POOLS = ThreadpoolController()
_MOST_BINS = 48
_MOST_POSTERIORS_KEPT = 32
_GRID = (20, 8)
_REFINEMENTS = 3
_CELLS_REFINED = 30
_START_DEVIATION = 0.2
# The prior mean of the gain, as a share of what separates the first score from the top.
_HEADROOM_SHARE = 0.5

# Drift is a random walk in log compute; these are its standard deviations over a factor of e.
_DRIFTS = np.array([0.001, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128, 0.256])
_DRIFT_PRIOR = np.array([0.12, 0.12, 0.2, 0.22, 0.17, 0.1, 0.05, 0.02])
_WALK_OFFSET = 0.03
# Wobble is noise that neighbouring checkpoints share, as a multiple of the independent noise.
_WOBBLES = (0.0, 0.4, 1.0)
_WOBBLE_LENGTH = 0.05
_LEAST_NOISE = 1e-3


@dataclass(frozen=True)
class Shapes:
    """Points of the prior: a family, and a quantile of each of its two parameters."""

    family: NDArray[np.intp]
    quantiles: Floats
    """[shape, 2]"""

    def __getitem__(self, index: NDArray[np.intp]) -> "Shapes":
        return Shapes(self.family[index], self.quantiles[index])

    def __add__(self, other: "Shapes") -> "Shapes":
        return Shapes(np.r_[self.family, other.family], np.r_[self.quantiles, other.quantiles])

    def rise(self, x: Floats) -> Floats:
        """Return the share of its gain that each shape has made at each compute, as [shape, x]."""
        scale, form = (
            (prior[self.family, 0] * np.exp(prior[self.family, 1] * ndtri(self.quantiles[:, column])))[:, None]
            for column, prior in enumerate((_SCALES, _FORMS))
        )
        grown = np.log1p(x / scale)
        with np.errstate(divide="ignore"):
            sigmoid = expit(form * np.log(x / scale))
        power_law = -np.expm1(-form * grown)
        # No score is log-linear for ever: this one ends at exp(form) times the last measured compute.
        log_linear = np.minimum(grown / np.log1p(np.exp(form) / scale), 1.0)
        return np.asarray(np.choose(self.family[:, None], [sigmoid, power_law, log_linear]))


@dataclass(frozen=True)
class Posterior:
    """Equally likely draws; each array's first index is the draw, but for the shapes'."""

    shapes: Shapes
    """Those that were drawn, each once."""
    shape_of_draw: NDArray[np.intp]
    start: Floats
    end: Floats
    """Where the trend ends, drift aside."""
    bin_x: Floats
    drift_path: Floats
    """[draw, bin]"""
    drift: Floats
    noise: Floats

    def level(self, x: Floats) -> Floats:
        """Return the trend, plus the drift up to the last measurement, as [draw, x]."""
        time = _walk_time(self.bin_x)
        weights = np.array([np.interp(_walk_time(x), time, row) for row in np.eye(len(time))])
        trend = self.start[:, None] + (self.end - self.start)[:, None] * self.shapes.rise(x)[self.shape_of_draw]
        return np.asarray(trend + self.drift_path @ weights)


@dataclass(frozen=True)
class _NoiseGrid:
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


def _walk_time(x: Floats) -> Floats:
    return np.asarray(np.log1p(x / _WALK_OFFSET))


def _noise_grid(curve: Curve, bins: Bins) -> _NoiseGrid:
    variance, multiples = _independent_noise(curve, bins)
    independent = np.diag(variance / bins.count)
    shared = np.sqrt(np.outer(variance, variance)) * np.exp(-abs(bins.x[:, None] - bins.x) / _WOBBLE_LENGTH)
    rows = np.array(list(product(multiples, _WOBBLES, range(len(_DRIFTS)))))
    multiple, wobble, drift = rows[:, 0], rows[:, 1], rows[:, 2].astype(int)
    time = _walk_time(bins.x) - _walk_time(bins.x)[0]
    return _NoiseGrid(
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


class _Regression:
    """Solves the Gaussian part of the model for every noise hypothesis at once."""

    def __init__(self, bins: Bins, noise: _NoiseGrid, top: float) -> None:
        self._x, self._top = bins.x, top
        # Priors as (mean, deviation). A run that starts low has more to gain.
        self._first_score = float(np.average(bins.score[:2], weights=bins.count[:2]))
        headroom = max(top - self._first_score, 0)
        self._gain_prior = (_HEADROOM_SHARE * headroom, 0.1 + 0.25 * headroom)
        factor = np.linalg.cholesky(noise.covariance)
        self.whiten = np.linalg.inv(factor)
        self._ones = self.whiten.sum(axis=2)
        self._score = self.whiten @ (bins.score - self._first_score)
        self._constant = noise.log_prior - np.log(np.diagonal(factor, axis1=1, axis2=2)).sum(axis=1)

    def solve(self, shapes: Shapes) -> Floats:
        """Return [6, hypothesis, shape]: log evidence, the end's mean and deviation, and the start given the end."""
        rise = self.whiten @ shapes.rise(self._x).T
        ones, score = self._ones[:, :, None], self._score[:, :, None]
        gain_precision = self._gain_prior[1] ** -2
        # The normal equations of (start, gain), with their priors.
        a = (ones**2).sum(axis=1) + _START_DEVIATION**-2
        b = np.einsum("hb,hbs->hs", self._ones, rise)
        c = np.einsum("hbs,hbs->hs", rise, rise) + gain_precision
        p = (ones * score).sum(axis=1)
        q = np.einsum("hb,hbs->hs", self._score, rise) + self._gain_prior[0] * gain_precision
        determinant = a * c - b * b
        start, gain = (c * p - b * q) / determinant, (a * q - b * p) / determinant
        misfit = (score**2).sum(axis=1) - start * p - gain * q
        start += self._first_score
        end, deviation = start + gain, np.sqrt((a + c - 2 * b) / determinant)
        possible = np.maximum(ndtr((self._top - end) / deviation) - ndtr(-end / deviation), 1e-300)
        evidence = self._constant[:, None] - (misfit + np.log(determinant)) / 2 + np.log(possible)
        return np.array([evidence, end, deviation, start, (c - b) / (a + c - 2 * b), (a + c - 2 * b) ** -0.5])


def _contents(curve: Curve) -> tuple[bytes | float, ...]:
    errors = b"" if curve.sampling_error is None else curve.sampling_error.tobytes()
    return sha256(curve.compute.tobytes() + curve.score.tobytes() + errors).digest(), len(curve), curve.top


# A study's forecast, its decisions and its results each ask about the same curves.
@cached(LRUCache(_MOST_POSTERIORS_KEPT), key=_contents, lock=Lock())
def infer(curve: Curve) -> Posterior:
    """Draw curves from the posterior that a measured curve gives."""
    # On matrices this small, threads gain nothing, and beside a busy trainer they make a fit many times slower.
    with _THREAD_POOLS.limit(limits=1, user_api="blas"):
        return _infer(curve)


def _infer(curve: Curve) -> Posterior:
    bins = bin_curve(curve, _MOST_BINS)
    noise = _noise_grid(curve, bins)
    regression = _Regression(bins, noise, curve.top)
    shapes, solved, mass = _refined_grid(regression)

    rng = np.random.default_rng(0)
    picks = np.searchsorted(np.cumsum(mass.ravel()), rng.permutation(DRAWS) / DRAWS + 0.5 / DRAWS)
    hypothesis, cell = np.unravel_index(picks, mass.shape)
    _, mean, deviation, start_mean, slope, start_deviation = solved[:, hypothesis, cell]
    low, high = ndtr(-mean / deviation), ndtr((curve.top - mean) / deviation)
    end = np.clip(mean + deviation * ndtri(low + rng.random(DRAWS) * (high - low)), 0, curve.top)
    start = start_mean + slope * (end - mean) + start_deviation * rng.standard_normal(DRAWS)
    residuals = bins.score - start[:, None] - (end - start)[:, None] * shapes.rise(bins.x)[cell]
    path = _drift_paths(noise, regression.whiten, hypothesis, residuals, rng)
    drawn, shape_of_draw = np.unique(cell, return_inverse=True)
    drift, last_noise = noise.drift[hypothesis], noise.last_noise[hypothesis]
    return Posterior(shapes[drawn], shape_of_draw, start, end, bins.x, path, drift, last_noise)


def _refined_grid(regression: _Regression) -> tuple[Shapes, Floats, Floats]:
    """Split the cells with the most mass, and return all shapes, their solutions and the mass [hypothesis, cell]."""
    cells = np.array(list(product(range(len(FAMILY_ODDS)), *map(range, _GRID))))
    shapes = Shapes(cells[:, 0], (cells[:, 1:] + 0.5) / _GRID)
    side = np.ones(len(cells))
    solved = regression.solve(shapes)
    thirds = np.array(list(product((-1, 0, 1), repeat=2))) / 3 / _GRID

    def mass() -> Floats:
        weight = np.exp(solved[0] - solved[0].max()) * side**2 * FAMILY_ODDS[shapes.family]
        return np.asarray(weight / weight.sum())

    for _ in range(_REFINEMENTS):
        order = np.argsort(-mass().sum(axis=0).astype(np.float32), kind="stable")
        split, kept = order[:_CELLS_REFINED], order[_CELLS_REFINED:]
        quantiles = shapes.quantiles[split, None] + side[split, None, None] * thirds
        finer = Shapes(np.repeat(shapes.family[split], 9), quantiles.reshape(-1, 2))
        shapes = shapes[kept] + finer
        side = np.r_[side[kept], np.repeat(side[split] / 3, 9)]
        solved = np.concatenate([solved[:, :, kept], regression.solve(finer)], axis=2)
    return shapes, solved, mass()


def _drift_paths(
    noise: _NoiseGrid, whiten: Floats, hypothesis: NDArray[np.intp], residuals: Floats, rng: np.random.Generator
) -> Floats:
    """Draw paths from the prior, and move each to agree with its residuals (Matheron's rule)."""
    steps = np.sqrt(np.diff(np.diagonal(noise.walk), prepend=0))
    paths = noise.drift[hypothesis, None] * np.cumsum(steps * rng.standard_normal(residuals.shape), axis=1)
    shocks = rng.standard_normal(residuals.shape)
    for index in np.unique(hypothesis):
        rows = hypothesis == index
        unexplained = residuals[rows] - paths[rows] - shocks[rows] @ np.linalg.cholesky(noise.passing[index]).T
        paths[rows] += unexplained @ whiten[index].T @ whiten[index] @ noise.walk * noise.drift[index] ** 2
    return np.asarray(paths)
