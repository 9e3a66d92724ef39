"""Replaying finished sweeps under a budget: by the rule that spends one, and by successive halving."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from scipy.optimize import brentq

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.allocation import LOOKS, Prospect, spend
from rlscale.components.scaling.backtest import NEARLY_AS_FAR, OURS, Run, Sweeps, SweepSkill, difference, present_level
from rlscale.components.scaling.chart import COLOURS, Chart, Group, Series
from rlscale.components.scaling.curve import MIN_POINTS, Curve, SeedError, last_tenth
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.forecast import Forecaster
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD
from rlscale.components.scaling.ranking import RankingSettings, rank_runs
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.trend import Trend

BUDGETS = (0.35, 0.5, 0.7)
"""Shares of the compute that running everything takes."""
DECISION_SHARES = (1 / 8, 1 / 4, 1 / 2)
"""Where runs are judged when there is no budget."""
WITH_NO_BUDGET = f"{OURS}, with no budget"
_FEWEST_RUNS = 4

Outcome = tuple[float, float]
"""A method's regret on one sweep, and the share of the compute that it spent."""


@dataclass(frozen=True)
class Sweep:
    family: str
    end: float
    curves: list[Curve]
    """Each is cut at `end`, where the shortest stops."""

    def shown(self, run: int, compute: float) -> Curve:
        """Return a run as far as a compute. Its first point is always known."""
        curve = self.curves[run]
        return curve.up_to(max(compute, curve.compute[0]))

    def outcome(self, reached: Sequence[float]) -> Outcome:
        """Judge where the runs stopped. Only those that went furthest count, at the level that they had there."""
        best, furthest = max(last_tenth(curve)[1] for curve in self.curves), max(reached)
        found = max(last_tenth(self.shown(run, at))[1] for run, at in enumerate(reached) if at == furthest)
        return max(best - found, 0.0), float(np.mean(reached) / self.end)


def sweeps_of(runs: Sequence[Run]) -> list[Sweep]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.group].append(run)
    sweeps = []
    for group in groups.values():
        usual_end = np.median([run.curve.compute[-1] for run in group])
        curves = [run.curve for run in group if run.curve.compute[-1] >= NEARLY_AS_FAR * usual_end]
        end = min(curve.compute[-1] for curve in curves)
        if len(curves := [curve.up_to(end) for curve in curves if curve.compute[0] <= end]) >= _FEWEST_RUNS:
            sweeps.append(Sweep(group[0].family, end, curves))
    return sweeps


@dataclass(frozen=True)
class Halving:
    """Keeps the runs that now score best, at cuts that come as late as the budget allows."""

    one_in: float
    """Each cut keeps one run in so many."""
    growth: float
    """Each cut comes at so many times the compute of the one before."""

    def __str__(self) -> str:
        if math.isinf(self.one_in):
            return "halving: one cut, to one run"
        return f"halving: keep 1 in {self.one_in:g}, at each {self.growth:g}x"

    def outcome(self, sweep: Sweep, budget: float) -> Outcome:
        counts = [len(sweep.curves)]
        while counts[-1] > 1:
            counts.append(max(math.ceil(counts[-1] / self.one_in), 1))

        def cuts(first: float) -> Floats:
            return np.asarray(np.minimum(first * self.growth ** np.arange(len(counts) - 1), 1))

        first = brentq(lambda share: float(1 - np.diff(counts) @ cuts(share)) / counts[0] - budget, 0, 1)
        going, reached = list(range(counts[0])), np.full(counts[0], sweep.end, dtype=float)
        for compute, count in zip(sweep.end * cuts(first), counts[1:], strict=True):
            levels = {run: present_level(sweep.shown(run, compute)) for run in going}
            going.sort(key=levels.__getitem__, reverse=True)
            reached[going[count:]], going = compute, going[:count]
        return sweep.outcome(reached.tolist())


HALVINGS = [*(Halving(*each) for each in product((2, 3, 4), (1.5, 2, 3, 4))), Halving(math.inf, 1)]


class Replay:
    """Follows our advice through one sweep. It keeps its fits, so that other budgets need few new ones."""

    def __init__(self, sweep: Sweep, forecaster: Callable[[Trend, list[RelatedRun]], Forecaster] = Forecaster) -> None:
        self.sweep, self._forecaster = sweep, forecaster
        self._trends: dict[tuple[int, int], Trend] = {}

    def prospects(self, reached: Sequence[float]) -> list[Prospect]:
        """Describe the runs as `compare` would, if each had come so far."""
        shown = [self.sweep.shown(run, compute) for run, compute in enumerate(reached)]
        related = [RelatedRun(str(run), curve) for run, curve in enumerate(shown)]
        for run, curve in enumerate(shown):
            if len(curve) >= MIN_POINTS and (run, len(curve)) not in self._trends:
                self._trends[run, len(curve)] = Trend(curve)
        trends = [self._trends.get((run, len(curve))) for run, curve in enumerate(shown)]
        return [
            Prospect(
                forecaster=self._forecaster(trend, related) if trend else None,
                seed_error=SeedError.of(curve, DEFAULT_SEED_SPREAD),
                now=now,
                end=self.sweep.end,
                cost=partial(np.add, -now),
                level=present_level(curve),
            )
            for curve, trend, now in zip(shown, trends, reached, strict=True)
        ]

    def with_budget(self, budget: float, settings: RankingSettings | None = None) -> Outcome:
        """Start all runs on up to half of what one whole run leaves, and then do as `compare --budget` says."""
        runs, end = len(self.sweep.curves), self.sweep.end
        first = LOOKS[(runs - 1) * LOOKS <= (budget * runs - 1) / 2][-1]
        reached = [float(first * end)] * runs
        while True:
            further = spend(self.prospects(reached), budget * runs * end - sum(reached), settings).look_again
            if np.allclose(further, reached, rtol=1e-9, atol=0):
                return self.sweep.outcome(reached)
            reached = further

    def forecasters(self, share: float) -> dict[int, Forecaster]:
        """Fit every run at a share of the way, leaving out those with too few points so far."""
        prospects = self.prospects([share * self.sweep.end] * len(self.sweep.curves))
        return {run: each.forecaster for run, each in enumerate(prospects) if each.forecaster}

    def told_to_stop(self, going: Sequence[int], share: float) -> list[int]:
        """Return the runs that `compare --at` the sweep's end would stop."""
        if not (fitted := {run: each for run, each in self.forecasters(share).items() if run in going}):
            return []
        seed_errors = [SeedError.of(each.trend.curve, DEFAULT_SEED_SPREAD) for each in fitted.values()]
        _, verdicts = rank_runs(list(fitted.values()), seed_errors, self.sweep.end)
        return [run for run, goes_on in zip(fitted, verdicts, strict=True) if not goes_on]


def with_no_budget(sweep: Sweep, told_to_stop: Callable[[Sequence[int], float], list[int]]) -> Outcome:
    """Judge the runs that are still going at each of DECISION_SHARES. One that is stopped stays so."""
    reached = np.full(len(sweep.curves), sweep.end, dtype=float)
    for share in DECISION_SHARES:
        reached[told_to_stop(np.flatnonzero(reached == sweep.end).tolist(), share)] = share * sweep.end
    return sweep.outcome(reached.tolist())


def skill_of(method: str, budget: float | None, outcomes: Sequence[Outcome]) -> SweepSkill:
    regret, compute = np.transpose(outcomes)
    return SweepSkill(
        method=method, budget=budget, regret=regret.mean(), worst_regret=regret.max(), compute=compute.mean()
    )


def beside_best_halving(sweeps: Sequence[Sweep], budget: float, ours: Sequence[Outcome]) -> list[SweepSkill]:
    """Return our skill on a budget, and that of the schedule of halving which turns out best on these sweeps."""
    outcomes = {halving: [halving.outcome(sweep, budget) for sweep in sweeps] for halving in HALVINGS}
    best = min(HALVINGS, key=lambda halving: sum(regret for regret, _ in outcomes[halving]))
    theirs = skill_of(str(best), budget, outcomes[best])
    gaps = np.subtract(ours, outcomes[best])[:, 0]
    theirs.regret_difference = difference(gaps, [sweep.family for sweep in sweeps], np.full(len(gaps), 1 / len(gaps)))
    return [skill_of(OURS, budget, ours), theirs]


def backtest_sweeps(runs: Sequence[Run]) -> Sweeps:
    if not (sweeps := sweeps_of(runs)):
        raise UserError(
            f"No group has {_FEWEST_RUNS} runs of about the same length. "
            "Give the runs of one sweep the same `group` in INDEX.csv, or leave out --sweeps."
        )
    budgeted, unbudgeted = [], []
    for replay in map(Replay, sweeps):
        budgeted.append([replay.with_budget(budget) for budget in BUDGETS])
        unbudgeted.append(with_no_budget(replay.sweep, replay.told_to_stop))
    methods = []
    for budget, ours in zip(BUDGETS, zip(*budgeted, strict=True), strict=True):
        methods += beside_best_halving(sweeps, budget, ours)
    methods.append(skill_of(WITH_NO_BUDGET, None, unbudgeted))
    return Sweeps(sweeps=len(sweeps), runs=sum(len(sweep.curves) for sweep in sweeps), methods=methods)


def regret_chart(result: Sweeps) -> Chart:
    """Draw mean regret against the compute spent, for our rule and for the best schedule of halving."""
    lines = defaultdict(list)
    for skill in result.methods:
        lines["halving, by its best schedule for each budget" if skill.regret_difference else skill.method].append(
            skill
        )
    groups = []
    for (name, skills), colour in zip(lines.items(), COLOURS, strict=False):
        series = Series(role="solid", x=[100 * each.compute for each in skills], y=[each.regret for each in skills])
        groups.append(Group(name=name, colour=colour, series=[series]))
    return Chart(x_label="Compute spent (% of running everything)", y_label="Mean regret", groups=groups, log_x=False)
