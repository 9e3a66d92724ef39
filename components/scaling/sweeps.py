"""Replaying finished sweeps, to see what stopping runs early would have lost and saved."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.backtest import NEARLY_AS_FAR, OURS, Run, last_tenth, present_level
from rlscale.components.scaling.curve import MIN_POINTS, Curve, SeedError
from rlscale.components.scaling.forecast import Forecaster
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD
from rlscale.components.scaling.ranking import rank_runs
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.trend import Trend

DECISION_SHARES = (1 / 8, 1 / 4, 1 / 2)
_FEWEST_RUNS = 4


@dataclass(frozen=True)
class Sweep:
    family: str
    end: float
    curves: list[Curve]
    """Each is cut at `end`, where the shortest stops."""


Rule = Callable[[Sweep, list[int], float], list[int]]
"""Takes the runs that are still going at a share of the way, and returns those that go on."""


class SweepSkill(BaseModel):
    method: str
    regret: float
    """The best final level less that of the best run left, as a mean over sweeps."""
    worst_regret: float
    compute: float
    """The share of the compute that running everything takes."""


class Sweeps(BaseModel):
    sweeps: int
    runs: int
    methods: list[SweepSkill]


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


def replay(sweep: Sweep, rule: Rule) -> tuple[float, float]:
    """Return a rule's regret on a sweep, and the share of the compute that it spends."""
    going, spent = list(range(len(sweep.curves))), np.ones(len(sweep.curves))
    for share in DECISION_SHARES:
        kept = rule(sweep, going, share) if len(going) > 1 else going
        spent[[run for run in going if run not in kept]] = share
        going = kept
    final = np.array([last_tenth(curve)[1] for curve in sweep.curves])
    return float(final.max() - final[going].max()), float(spent.mean())


def halving(first_share: float, sweep: Sweep, going: list[int], share: float) -> list[int]:
    """Keep the half that now scores best, from a share of the way on."""
    if share < first_share:
        return going
    shown = {run: sweep.curves[run].up_to(max(share * sweep.end, sweep.curves[run].compute[0])) for run in going}
    return sorted(going, key=lambda run: -present_level(shown[run]))[: math.ceil(len(going) / 2)]


def forecasts_at(sweep: Sweep, going: list[int], share: float) -> dict[int, Forecaster]:
    """Fit the runs that are still going, leaving out those with too few points so far."""
    shown = {run: sweep.curves[run].up_to(share * sweep.end) for run in going}
    related = [RelatedRun(str(run), curve) for run, curve in shown.items()]
    return {run: Forecaster(Trend(curve), related) for run, curve in shown.items() if len(curve) >= MIN_POINTS}


def as_compare_advises(sweep: Sweep, going: list[int], share: float) -> list[int]:
    """Keep the runs that `compare --at` the sweep's end would not stop."""
    if not (fitted := forecasts_at(sweep, going, share)):
        return going
    seed_errors = [SeedError.of(sweep.curves[run], DEFAULT_SEED_SPREAD) for run in fitted]
    _, verdicts = rank_runs(list(fitted.values()), seed_errors, sweep.end)
    goes_on = dict(zip(fitted, verdicts, strict=True))
    return [run for run in going if goes_on.get(run, True)]


HALVING: dict[str, Rule] = {
    f"halving from {share:.1%}".replace(".0", ""): partial(halving, share) for share in DECISION_SHARES
}


def skill_of(method: str, outcomes: Sequence[tuple[float, float]]) -> SweepSkill:
    regret, compute = np.transpose(outcomes)
    return SweepSkill(method=method, regret=regret.mean(), worst_regret=regret.max(), compute=compute.mean())


def backtest_sweeps(runs: Sequence[Run]) -> Sweeps:
    if not (sweeps := sweeps_of(runs)):
        raise UserError(
            f"No group has {_FEWEST_RUNS} runs of about the same length. "
            "Give the runs of one sweep the same `group` in INDEX.csv, or leave out --sweeps."
        )
    rules = {OURS: as_compare_advises, **HALVING}
    return Sweeps(
        sweeps=len(sweeps),
        runs=sum(len(sweep.curves) for sweep in sweeps),
        methods=[skill_of(name, [replay(sweep, rule) for sweep in sweeps]) for name, rule in rules.items()],
    )
