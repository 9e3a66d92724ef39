"""Choosing the settings that rank runs, and replaying each family's sweeps with settings chosen without them."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from scipy.stats import binom

from rlscale.components.scaling.curve import SeedError, last_tenth
from rlscale.components.scaling.estimate import TAILS, Floats
from rlscale.components.scaling.forecast import Forecaster, ForecastSettings, Mixture, forecast_mixture, stretched
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD
from rlscale.components.scaling.ranking import (
    RankingSettings,
    chance_of_being_best,
    draw_levels,
    levels_by_luck,
    worth_continuing,
)
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.sweeps import (
    BUDGETS,
    DECISION_SHARES,
    HALVINGS,
    WITH_NO_BUDGET,
    Outcome,
    Replay,
    Sweep,
    beside_best_halving,
    skill_of,
    with_no_budget,
)
from rlscale.components.scaling.trend import Trend

LEAST_WORTHS = (0.004, 0.006, 0.008, 0.01, 0.015, 0.02)
MOST_COMPUTE = 0.57
BANDS = (0, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 1.01)


class ForecasterWith(Forecaster):
    def __init__(self, settings: ForecastSettings, trend: Trend, related: Sequence[RelatedRun]) -> None:
        super().__init__(trend, related)
        self._settings = settings

    def mixture(self, compute: Floats) -> Mixture:
        own = self.trend.signs(compute)
        usual = forecast_mixture(own, self.matches(compute), self._settings)
        return usual if self.width.factor == 1 else stretched(usual, own, np.array([self.width.factor]))


class Evidence:
    """Holds what one sweep's fits say at each decision, so that other settings need no new fit."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.tables, end = sweep, {}, np.array([sweep.end])
        self._evidence = {
            (share, run): (forecaster.trend.signs(end), forecaster.matches(end))
            for share in DECISION_SHARES
            for run, forecaster in Replay(sweep).forecasters(share).items()
        }

    def forecast_with(self, settings: ForecastSettings) -> None:
        self.tables = {key: levels_by_luck(forecast_mixture(*each, settings)) for key, each in self._evidence.items()}

    def levels(self, going: Sequence[int], share: float, settings: RankingSettings) -> tuple[list[int], Floats]:
        runs = [run for run in going if (share, run) in self.tables]
        tables = [self.tables[share, run] for run in runs]
        return runs, draw_levels(tables, settings) if runs else np.empty(0)

    def outcome(self, settings: RankingSettings) -> Outcome:
        def told_to_stop(going: Sequence[int], share: float) -> list[int]:
            runs, levels = self.levels(going, share, settings)
            collapsed = [bool(self._evidence[share, run][0].collapsed[0]) for run in runs]
            verdicts = worth_continuing(levels, collapsed, settings) if runs else []
            return [run for run, goes_on in zip(runs, verdicts, strict=True) if not goes_on]

        return with_no_budget(self.sweep, told_to_stop)

    def chances(self, settings: RankingSettings) -> list[tuple[float, bool]]:
        """Pair each chance of being the best, as users see it at each decision, with whether that run then was."""
        final, pairs = np.array([last_tenth(curve)[1] for curve in self.sweep.curves]), []
        for share in DECISION_SHARES:
            runs, levels = self.levels(range(len(final)), share, settings)
            if len(runs) > 1:
                seed_errors = [SeedError.of(self.sweep.curves[run], DEFAULT_SEED_SPREAD) for run in runs]
                won = np.arange(len(runs)) == final[runs].argmax()
                pairs += zip(chance_of_being_best(levels, seed_errors), won, strict=True)
        return pairs


def choose(sweeps: Sequence[Evidence]) -> RankingSettings:
    """Take the threshold of least regret for its compute."""

    def cost(settings: RankingSettings) -> tuple[float, float]:
        regret, compute = np.mean([each.outcome(settings) for each in sweeps], axis=0)
        return max(compute - MOST_COMPUTE, 0), regret

    return min((RankingSettings(least_worth=worth) for worth in LEAST_WORTHS), key=cost)


def show_sweeps(sweeps: Sequence[Sweep], left_out: dict[str, ForecastSettings]) -> None:
    sweeps = sorted(sweeps, key=lambda sweep: sweep.family)
    evidence, budgeted, unbudgeted, chances = list(map(Evidence, sweeps)), [], [], []
    for family in [*sorted({sweep.family for sweep in sweeps}), None]:
        settings = left_out.get(family or "", ForecastSettings())
        for each in evidence:
            each.forecast_with(settings)
        chosen = choose([each for each in evidence if each.sweep.family != family])
        for each in (each for each in evidence if each.sweep.family == family):
            replay = Replay(each.sweep, partial(ForecasterWith, settings))
            budgeted.append([replay.with_budget(budget, chosen) for budget in BUDGETS])
            unbudgeted.append(each.outcome(chosen))
            chances += each.chances(chosen)
    print(f"{len(sweeps)} sweeps. Best on all families: {chosen}")
    for budget, ours in zip(BUDGETS, zip(*budgeted, strict=True), strict=True):
        show_budget(sweeps, budget, ours)
    print(" ", skill_of(WITH_NO_BUDGET, None, unbudgeted))
    show_chances(*np.transpose(chances))


def show_budget(sweeps: Sequence[Sweep], budget: float, ours: Sequence[Outcome]) -> None:
    """Print our regret beside halving's: with the schedule that turned out best, and one chosen as our settings are."""
    for skill in beside_best_halving(sweeps, budget, ours):
        print(" ", skill)
    regrets = np.array([[halving.outcome(sweep, budget)[0] for halving in HALVINGS] for sweep in sweeps])
    families, means = np.array([sweep.family for sweep in sweeps]), regrets.mean(axis=0)
    chosen = [own[regrets[families != name].sum(axis=0).argmin()] for own, name in zip(regrets, families, strict=True)]
    print(
        f"  Halving chosen without each family: {np.mean(chosen):.4f}. Its middle schedule: {np.median(means):.4f}, "
        f"and its worst: {means.max():.4f}. The most that we spent: {max(spent for _, spent in ours):.1%}"
    )


def show_chances(given: Floats, won: Floats) -> None:
    for low, high in pairwise(BANDS):
        if cases := (rows := (given >= low) & (given < high)).sum():
            fewest, most = binom.ppf(TAILS, cases, given[rows].mean())
            print(
                f"  Chance of being best from {low:.0%}: {cases} given {given[rows].mean():.1%}, "
                f"and {won[rows].sum():.0f} were ({fewest:.0f} to {most:.0f} expected)"
            )
