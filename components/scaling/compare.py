"""The result of `rlscale compare`: where each entry stands, which should go on, and the best for each budget."""

from collections.abc import Sequence
from itertools import combinations, groupby

import numpy as np
from pydantic import BaseModel
from scipy.special import ndtr

from rlscale.components.core.errors import UserError
from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.advice import Action, Target, approach
from rlscale.components.scaling.diagnosis import check_reach, diagnose
from rlscale.components.scaling.estimate import Estimate, ScoreRange, percent
from rlscale.components.scaling.forecast import TESTED_REACH, LeanedOn
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD, Contender, Entry, Pair, compare_pair
from rlscale.components.scaling.ranking import RankingSettings, chance_of_highest, draw_luck, rank_runs
from rlscale.components.scaling.sizes import Sizes

_MOST_FOR_ALL_PAIRS = 5
# The lead changes hands only by this margin, or level curves would trade it at every point.
_FRONTIER_MARGIN = 0.005


class StandingInLogUnits(BaseModel):
    ceiling: Estimate | None
    next_tier: Estimate | None
    forecast: Estimate | None


class Standing(BaseModel):
    """All that needs a fit is None for an entry that has collapsed or may be collapsing, or has too few points."""

    name: str
    seeds: int
    ceiling: Estimate | None = None
    next_tier: Estimate | None = None
    forecast: Estimate | None = None
    """At the comparison's `at`, as are the next four."""
    probability_best: float | None = None
    collapse_risk: float | None = None
    leaned_on: list[LeanedOn] = []
    action: Action | None = None
    """None unless `at` was asked for."""
    target: Target | None = None
    probability_first: float | None = None
    """The chance of reaching the target with the least compute."""
    in_log_units: StandingInLogUnits | None = None
    warnings: list[str]


class BudgetRange(BaseModel):
    name: str
    start: float
    end: float


class Comparison(BaseModel):
    seed_spread: float
    next_tier_compute: float
    at: float
    """The compute that was asked for, or else the next tier's."""
    advice: str
    first_to_target: str | None
    """None if no target was given, or probably no entry reaches it."""
    entries: list[Standing]
    pairs: list[Pair]
    frontier: list[BudgetRange]
    """Which is expected to score best at each compute, up to ten times the largest so far."""
    score_range: ScoreRange
    """Scores outside `in_log_units` are fractions of this."""
    unit: str = "compute"
    """What every amount of compute is counted in: a study's unit, or the logs' column. `rlscale compare` sets it."""
    sizes: list[Sizes] = []
    """Filled in by `rlscale compare`, where the entries' model sizes are known."""
    warnings: list[str] = []
    plot: str | None = None


def compare_entries(
    entries: Sequence[Entry],
    seed_spread: float = DEFAULT_SEED_SPREAD,
    next_tier_factor: float = 2.0,
    *,
    at: float | None = None,
    target: float | None = None,
) -> Comparison:
    """Compare entries at the compute `at`, or else at the next tier's, and on the way to a target if there is one."""
    fits = [(entry, diagnose(entry.curve, entry.related)) for entry in entries]
    contenders = [Contender(*fit, number, seed_spread) for number, fit in enumerate(fits) if fit[1].forecaster]
    short = [(entry, fit.diagnoses["too_few_points"]) for entry, fit in fits if not fit.forecaster]
    if short and (not contenders or (at is None and target is None)):
        raise UserError(f"{short[0][0].name}: {short[0][1]} Train or log it further.")
    next_tier = next_tier_factor * max(entry.curve.compute[-1] for entry in entries)
    compute, units = next_tier if at is None else at, entries[0].curve.units
    standings = _standings(contenders, next_tier, at)
    leader = max(standings, key=lambda standing: standing.forecast.score if standing.forecast else -1)
    first, race = (None, "") if target is None else _race(contenders, standings, target)
    if not leader.forecast:
        advice = "None is forecast, since each has fallen."
    elif at is None:
        advice = _next_tier_advice(leader, compute, contenders)
    else:
        stopped = ", ".join(each.name for each in standings if each.action == "stop")
        verdict = f"Stop {stopped}, which will probably not beat the rest." if stopped else "Stop none yet."
        advice = f"{verdict} {leader.name} leads. {_outlook(leader, at)}."
    by_name = {standing.name: standing for standing in standings}
    for entry, why in short:
        action: Action | None = None if at is None else "continue"
        by_name[entry.name] = Standing(name=entry.name, seeds=entry.curve.seeds, action=action, warnings=[why])
    return Comparison(
        seed_spread=seed_spread,
        next_tier_compute=next_tier,
        at=compute,
        advice=race if race and at is None else f"{advice} {race}".strip(),
        first_to_target=first,
        entries=[by_name[entry.name] for entry in entries],
        pairs=[
            compare_pair(a, b)
            for a, b in combinations(contenders, 2)
            if len(contenders) <= _MOST_FOR_ALL_PAIRS or leader.name in (a.name, b.name)
        ],
        frontier=_frontier(contenders),
        score_range=units,
    )


def _standings(contenders: Sequence[Contender], next_tier: float, at: float | None) -> list[Standing]:
    computes = np.array([next_tier, next_tier if at is None else at])
    runs, seed_errors = [each.forecaster for each in contenders], [each.seed_error for each in contenders]
    chances, going_on = rank_runs(runs, seed_errors, computes[1])
    standings = []
    for each, chance, goes_on in zip(contenders, chances, going_on, strict=True):
        curve, ceiling = each.entry.curve, each.diagnosed.ceiling
        warnings = each.diagnosed.diagnoses | check_reach(curve, at or 0)
        standing = Standing(name=each.name, seeds=curve.seeds, warnings=list(warnings.values()))
        standings.append(standing)
        if at is not None:
            standing.action = "continue" if goes_on else "stop"
        if each.diagnosed.is_down:
            continue
        standing.ceiling, standing.probability_best = ceiling, float(chance)
        standing.next_tier, standing.forecast = each.forecaster.predict(computes)
        standing.collapse_risk = float(each.forecaster.collapse_risk(computes[1:])[0])
        standing.leaned_on = each.forecaster.leaned_on(computes[1])
        standing.in_log_units = StandingInLogUnits(
            ceiling=curve.units.estimate(ceiling) if ceiling else None,
            next_tier=curve.units.estimate(standing.next_tier),
            forecast=curve.units.estimate(standing.forecast),
        )
    return standings


def _race(contenders: Sequence[Contender], standings: Sequence[Standing], score: float) -> tuple[str | None, str]:
    """Add each entry's way to a target to its standing. Return who probably gets there first, and that in words."""
    courses = [approach(each.diagnosed, score) for each in contenders]
    ranks = ndtr(draw_luck(len(courses), RankingSettings()))
    chances = chance_of_highest(-np.array([c.compute_needed(r) for c, r in zip(courses, ranks, strict=True)]))
    for standing, course, chance in zip(standings, courses, chances, strict=True):
        standing.target, standing.probability_first = course.summary(), float(chance)
    first, goal = standings[int(chances.argmax())], f"{contenders[0].entry.curve.units.of(score):g}"
    if not first.target or first.target.compute.value is None:
        return None, f"No one entry is likely to reach {goal}; the chance that any does is {percent(chances.sum())}."
    return first.name, (
        f"{first.name} should reach {goal} first, at {first.target.compute}; "
        f"the chance that it is first is {percent(chances.max())}."
    )


def _outlook(leader: Standing, compute: float) -> str:
    assert leader.in_log_units and leader.probability_best is not None
    return (
        f"At a compute of {compact(compute)} it should score {leader.in_log_units.forecast}, "
        f"and its chance of being the best is {percent(leader.probability_best)}"
    )


def _next_tier_advice(leader: Standing, compute: float, contenders: Sequence[Contender]) -> str:
    if len(contenders) == 1:
        seeds = count_of(leader.seeds, "seed")
        return f"Over {seeds}, {leader.name} is forecast to score {leader.next_tier} at {compact(compute)}."
    outlook = _outlook(leader, compute)
    if not next(each for each in contenders if each.name == leader.name).diagnosed.rose:
        return f"None has earned the next tier. {leader.name} leads but is not rising. {outlook}."
    if (leader.probability_best or 0) < 2 / 3:
        return (
            f"It is too close to choose yet. If only one can have the next tier, give it to {leader.name}. {outlook}."
        )
    return f"Give the next tier to {leader.name}. {outlook}."


def _frontier(contenders: Sequence[Contender]) -> list[BudgetRange]:
    curves = [each.entry.curve for each in contenders]
    # No entry can be had for less than its first checkpoint.
    start = max(each.first_checkpoint for each in contenders)
    grid = np.geomspace(start, TESTED_REACH * max(curve.compute[-1] for curve in curves), 60)
    # Past its tested reach an entry stays in the contest, at the level that it had there.
    levels = np.array(
        [each.forecaster.band(np.minimum(grid, TESTED_REACH * each.entry.curve.compute[-1]))[0] for each in contenders]
    )
    # Going backwards lets the final leader keep the level start, where any entry could be named.
    best = [int(levels[:, -1].argmax())]
    for column in levels.T[-2::-1]:
        best.append(best[-1] if column[best[-1]] > column.max() - _FRONTIER_MARGIN else int(column.argmax()))
    spans = [(number, [index for index, _ in run]) for number, run in groupby(enumerate(best[::-1]), lambda p: p[1])]
    return [
        BudgetRange(name=contenders[number].name, start=grid[run[0]], end=grid[min(run[-1] + 1, len(grid) - 1)])
        for number, run in spans
    ]
