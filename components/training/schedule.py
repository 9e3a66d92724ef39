"""What happens at which step. Nothing here depends on the tiers, so a short run is a prefix of a long one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rlscale.components.core.hashing import seed_for
from rlscale.components.core.ledger import Budget
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.schema import Checkpoints


@dataclass(frozen=True)
class Limit(Budget):
    """Training saves a checkpoint, and returns, at the first step whose ledger reaches this."""

    is_scored: bool = True
    """False if training only pauses there, so that the checkpoint is not evaluated."""


def learning_rate(recipe: Recipe, step: int) -> float:
    """Return the learning rate of a step, counted from 1, given the recipe as it stands in that step's stage."""
    rate = recipe.lr * min(1.0, step / max(recipe.warmup_steps, 1))
    if recipe.stages and (last := recipe.stages[-1]).decay_steps:
        # The shape that did best in Hagele et al., arXiv 2405.18392.
        return rate * (1 - math.sqrt((step - last.at) / (last.decay_steps + 1)))
    return rate


def next_grid_step(grid: Checkpoints, after: int) -> int:
    """Return the first step past `after` that is evaluated, on a grid that is even in log steps."""
    index = max(0, math.floor(grid.per_doubling * math.log2(max(after, 1) / grid.first_step)))
    while (step := round(grid.first_step * 2 ** (index / grid.per_doubling))) <= after:
        index += 1
    return step


def draw_problems(
    seed: int,
    sizes: Sequence[int],
    weights: Sequence[float],
    drawn: Sequence[int],
    count: int,
    before: Sequence[int] = (),
) -> tuple[list[tuple[int, int]], list[int]]:
    """Return the next (environment, row) pairs, and how many each environment has then given.

    Each draw goes to the environment that is furthest behind its weight. Each pass over one has its own shuffle.
    `before` is what each had given when these weights began to hold.
    """
    totals, before = list(drawn), before or [0] * len(sizes)
    in_use = [index for index, weight in enumerate(weights) if weight]
    picks = []
    for _ in range(count):
        index = min(in_use, key=lambda i: (totals[i] - before[i] + 0.5) / weights[i])
        epoch, position = divmod(totals[index], sizes[index])
        picks.append((index, int(_shuffle(seed, index, epoch, sizes[index])[position])))
        totals[index] += 1
    return picks, totals


@lru_cache(maxsize=64)
def _shuffle(seed: int, environment: int, epoch: int, size: int) -> NDArray[np.intp]:
    # Raw bits, because NumPy keeps only the bit generators' streams fixed between versions.
    bits = np.random.PCG64(seed_for("order", seed, environment, epoch)).random_raw(size)
    return np.argsort(bits, kind="stable")
