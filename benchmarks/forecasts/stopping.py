"""Choosing the rule that stops runs, and replaying each family's sweeps with a rule chosen without them."""

from collections.abc import Sequence

import numpy as np

from rlscale.components.scaling.backtest import DECISION_SHARES, HALVING, Sweep, forecasts_at, replay, skill_of
from rlscale.components.scaling.curve import last_tenth
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.forecast import ForecastSettings, forecast_mixture
from rlscale.components.scaling.ranking import (
    RankingSettings,
    chance_of_highest,
    draw_levels,
    levels_by_luck,
    worth_continuing,
)

CORRELATIONS = (0.0, 0.3, 0.5, 0.7, 0.85)
LEAST_WORTHS = (0.004, 0.006, 0.008, 0.01, 0.015, 0.02)
MOST_COMPUTE = 0.57


class Replay:
    """Holds one sweep's fits at each decision, so that other settings need no new fit."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.tables, end = sweep, {}, np.array([sweep.end])
        self._evidence = {
            (share, run): (forecaster.trend.signs(end), forecaster.matches(end))
            for share in DECISION_SHARES
            for run, forecaster in forecasts_at(sweep, list(range(len(sweep.curves))), share).items()
        }

    def forecast_with(self, settings: ForecastSettings) -> None:
        self.tables = {key: levels_by_luck(forecast_mixture(*each, settings)) for key, each in self._evidence.items()}

    def levels(self, going: Sequence[int], share: float, settings: RankingSettings) -> tuple[list[int], Floats]:
        runs = [run for run in going if (share, run) in self.tables]
        tables = [self.tables[share, run] for run in runs]
        return runs, draw_levels(tables, settings) if runs else np.empty(0)

    def outcome(self, settings: RankingSettings) -> tuple[float, float]:
        def rule(_: Sweep, going: list[int], share: float) -> list[int]:
            runs, levels = self.levels(going, share, settings)
            collapsed = [bool(self._evidence[share, run][0].collapsed[0]) for run in runs]
            goes_on = dict(zip(runs, worth_continuing(levels, collapsed, settings) if runs else [], strict=True))
            return [run for run in going if goes_on.get(run, True)]

        return replay(self.sweep, rule)

    def chances(self, settings: RankingSettings) -> list[tuple[float, bool]]:
        """Pair each chance of being the best, at each decision, with whether that run then was."""
        final, pairs = np.array([last_tenth(curve)[1] for curve in self.sweep.curves]), []
        for share in DECISION_SHARES:
            runs, levels = self.levels(range(len(final)), share, settings)
            if len(runs) > 1:
                pairs += zip(chance_of_highest(levels), np.arange(len(runs)) == final[runs].argmax(), strict=True)
        return pairs


def choose(replays: Sequence[Replay]) -> RankingSettings:
    """Take the correlation that best foretells the winners, then the threshold of least regret within the budget."""

    def surprise(correlation: float) -> float:
        pairs = [pair for each in replays for pair in each.chances(RankingSettings(correlation))]
        return -sum(np.log(chance + 0.005) for chance, won in pairs if won)

    def cost(settings: RankingSettings) -> tuple[float, float]:
        regret, compute = np.mean([each.outcome(settings) for each in replays], axis=0)
        return max(compute - MOST_COMPUTE, 0), regret

    correlation = min(CORRELATIONS, key=surprise)
    return min((RankingSettings(correlation, worth) for worth in LEAST_WORTHS), key=cost)


def show_sweeps(sweeps: Sequence[Sweep], left_out: dict[str, ForecastSettings]) -> None:
    replays, outcomes, chances = list(map(Replay, sweeps)), [], []
    for family in [*sorted({sweep.family for sweep in sweeps}), None]:
        for each in replays:
            each.forecast_with(left_out.get(family or "", ForecastSettings()))
        chosen = choose([each for each in replays if each.sweep.family != family])
        outcomes += [each.outcome(chosen) for each in replays if each.sweep.family == family]
        chances += [pair for each in replays if each.sweep.family == family for pair in each.chances(chosen)]
    print(f"{len(sweeps)} sweeps. Best on all families: {chosen}")
    halvings = (skill_of(name, [replay(sweep, rule) for sweep in sweeps]) for name, rule in HALVING.items())
    for skill in (skill_of("rlscale", outcomes), *halvings):
        print(
            f"  {skill.method:20} regret {skill.regret:.4f}, at worst {skill.worst_regret:.3f}, for {skill.compute:.1%}"
        )
    given, won = np.transpose(chances)
    for low, high in [(0, 0.05), (0.05, 0.2), (0.2, 0.5), (0.5, 1.01)]:
        if (rows := (given >= low) & (given < high)).any():
            shares = f"{rows.sum()} given {given[rows].mean():.1%}, and {won[rows].mean():.1%} were"
            print(f"  Chance of being best from {low:.0%}: {shares}")
