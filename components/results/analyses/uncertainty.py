"""Intervals over problems and seeds, by resampling."""

from functools import lru_cache

import numpy as np

from rlscale.components.scaling.estimate import TAILS, Estimate, Floats

_DRAWS = 600
# A verdict needs more than the 90% interval that is shown, since a report makes many.
_SURE = 0.99


@lru_cache(maxsize=4)
def _problem_weights(problems: int) -> Floats:
    weights = np.random.default_rng(0).dirichlet(np.ones(problems), _DRAWS + 1)
    weights[0] = 1 / problems
    return weights.T


def resample(values: Floats) -> Floats:
    """Resample values [seed, ..., problem] into means [..., draw], of which draw 0 is the plain mean.

    Every array is resampled alike, so the difference of two results is a paired one.
    """
    seeds, problems = len(values), values.shape[-1]
    rng = np.random.default_rng(1)
    # Half a problem's worth of doubt, so that scores of all 0 or all 1 are not taken for certain.
    doubt = rng.normal(0, 0.5 / problems, (*values.shape[1:-1], _DRAWS + 1))
    if seeds > 1:
        rng = np.random.default_rng(2)
        students = rng.standard_normal((seeds, _DRAWS + 1)) / np.sqrt(
            rng.chisquare(seeds - 1, _DRAWS + 1) / (seeds - 1)
        )
        means = values.mean(axis=-1)
        doubt += np.tensordot(means - means.mean(axis=0), students, (0, 0)) / np.sqrt(seeds * (seeds - 1))
    doubt[..., 0] = 0
    return np.asarray(values.mean(axis=0) @ _problem_weights(problems) + doubt)


def estimate(draws: Floats) -> Estimate:
    low, high = np.quantile(draws[1:], TAILS)
    return Estimate(score=draws[0], low=min(low, draws[0]), high=max(high, draws[0]))


def surely_positive(draws: Floats) -> bool:
    return bool(np.mean(draws[1:] > 0) >= _SURE)


def slope(x: Floats, draws: Floats) -> Floats:
    """Return the slope of the least-squares line through each draw of [x, draw]."""
    centred = x - x.mean()
    return np.asarray(centred @ draws / (centred @ centred))
