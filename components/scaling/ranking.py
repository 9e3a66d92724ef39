"""Which of several runs will be the best, and which are worth more compute where no budget says how many go on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from rlscale.components.scaling.curve import SeedError
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.forecast import Forecaster, Mixture

_DRAWS = 8000
# A run's last scores stray this far from its level. The settings below were chosen with it.
_LAST_DOUBT = 0.015
DEVIATIONS = np.linspace(-3.5, 3.5, 57)


@dataclass(frozen=True)
class RankingSettings:
    correlation: float = 0.5
    """Between the luck of two runs, since runs on one task tend to take off or stall together. Real sweeps' winners
    are foretold equally well by any from 0.3 to 0.85."""
    least_worth: float = 0.006
    """With no budget, a run goes on if it adds this much to the best final score that is expected.
    benchmarks/forecasts chooses it on real sweeps."""


def draw_luck(runs: int, settings: RankingSettings) -> Floats:
    """Draw each run's luck as [run, draw], in standard deviations."""
    common, *own = np.random.default_rng(0).standard_normal((runs + 1, _DRAWS))
    return np.asarray(np.sqrt(settings.correlation) * common + np.sqrt(1 - settings.correlation) * np.array(own))


def quantiles_of(forecasts: Mixture) -> Floats:
    """Tabulate each forecast, from very bad luck to very good."""
    return forecasts.quantiles(ndtr(DEVIATIONS))


def levels_by_luck(forecast: Mixture) -> Floats:
    return np.asarray(quantiles_of(forecast)[0])


def levels_at(luck: Floats, tables: Sequence[Floats] | Floats) -> Floats:
    """Read each run's table at its draws of luck, as [run, draw]."""
    return np.array([np.interp(own, DEVIATIONS, table) for own, table in zip(luck, tables, strict=True)])


def draw_levels(tables: Sequence[Floats], settings: RankingSettings) -> Floats:
    """Draw the runs' levels together as [run, draw], from what `levels_by_luck` gave."""
    levels = levels_at(draw_luck(len(tables), settings), tables)
    return np.asarray(levels + np.random.default_rng(1).normal(0, _LAST_DOUBT, levels.shape))


def margins_over(leader: Floats, tables: Sequence[Floats], settings: RankingSettings) -> Iterator[Floats]:
    """Draw how far each run ends above a leader. All get the same luck, so that no draw tells like runs apart."""
    for table in tables:
        theirs, own = draw_levels([leader, table], settings)
        yield own - theirs


def chance_of_highest(values: Floats) -> Floats:
    """Return the share of draws in which each row is the highest. Ties are split, and minus infinity never wins."""
    highest = (values == values.max(axis=0)) & (values > -np.inf)
    return np.asarray((highest / np.maximum(highest.sum(axis=0), 1)).mean(axis=1))


def worth_continuing(levels: Floats, fallen: Sequence[bool], settings: RankingSettings) -> NDArray[np.bool_]:
    """Keep the most promising run, then add the one that most raises the expected best, for as long as one does enough.

    So a slow starter with a wide forecast can outlast a run that is ahead of it but only repeats the leader. A run that
    has fallen deep goes on only if it is still the most promising.
    """
    kept = np.arange(len(levels)) == np.median(levels, axis=1).argmax()
    while True:
        worth = np.maximum(levels - levels[kept].max(axis=0), 0).mean(axis=1) * np.logical_not(fallen)
        if worth.max() < settings.least_worth:
            return np.asarray(kept)
        kept[worth.argmax()] = True


def chance_of_being_best(levels: Floats, seed_errors: Sequence[SeedError]) -> Floats:
    """Return each recipe's chance of being the best, from draws of its run's level and of the luck of its seeds."""
    rng = np.random.default_rng(2)
    return chance_of_highest(levels + np.array([error.draws(rng.standard_normal(_DRAWS)) for error in seed_errors]))


def rank_runs(
    runs: Sequence[Forecaster], seed_errors: Sequence[SeedError], compute: float | Sequence[float]
) -> tuple[Floats, NDArray[np.bool_]]:
    """Return each recipe's chance of being the best at a compute, or each at its own, and whether its run should go on.

    Only the chance allows for the luck of seeds. A run that goes on keeps the seed that it has.
    """
    computes = np.broadcast_to(np.array(compute, dtype=float), len(runs))
    tables = [levels_by_luck(run.mixture(np.array([at]))) for run, at in zip(runs, computes, strict=True)]
    levels, fallen = draw_levels(tables, RankingSettings()), [run.trend.has_fallen_deep for run in runs]
    return chance_of_being_best(levels, seed_errors), worth_continuing(levels, fallen, RankingSettings())
