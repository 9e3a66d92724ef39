"""Comparing runs: where each stands, which should go on and how far, and the best for each budget."""

from collections.abc import Sequence
from itertools import combinations, groupby

import numpy as np
from scipy.special import ndtr

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.advice import approach
from rlscale.components.scaling.allocation import Prospect, spend
from rlscale.components.scaling.comparison import BudgetRange, Comparison, Standing, StandingInLogUnits
from rlscale.components.scaling.comparison_brief import brief_of
from rlscale.components.scaling.curve import SeedError
from rlscale.components.scaling.diagnosis import Diagnosed, check_reach, diagnose
from rlscale.components.scaling.forecast import TESTED_REACH, is_within_reach
from rlscale.components.scaling.measure import MONEY, Measure
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD, Contender, Entry, compare_pair
from rlscale.components.scaling.ranking import RankingSettings, chance_of_highest, draw_luck, rank_runs

_MOST_FOR_ALL_PAIRS = 5
# The lead changes hands only by this margin, or level curves would trade it at every point.
_FRONTIER_MARGIN = 0.005


def usual_horizon(entries: Sequence[Entry], measure: Measure, budget: float | None) -> float:
    """Choose where to compare runs: at twice the furthest, or as far as half of a budget takes one of them."""
    ends = [float(entry.scale(measure).of(entry.curve.compute[-1])) for entry in entries]
    if budget is None:
        return 2 * max(ends)
    affordable = max(end + budget / 2 / entry.curve.seeds for end, entry in zip(ends, entries, strict=True))
    tested = min(float(entry.scale(measure).of(TESTED_REACH * entry.curve.compute[-1])) for entry in entries)
    return min(affordable, max(tested, 2 * max(ends)))


def compare_entries(
    entries: Sequence[Entry],
    seed_spread: float = DEFAULT_SEED_SPREAD,
    next_tier_factor: float = 2.0,
    *,
    at: float | None = None,
    target: float | None = None,
    budget: float | None = None,
    unit: str = "compute",
    score_name: str = "score",
    at_equal_cost: bool = False,
) -> Comparison:
    """Compare entries at `at`, and say which to stop. Without it, compare them at the next tier and stop none."""
    measure = MONEY if at_equal_cost else Measure(unit)
    fits = list(map(_diagnose, entries))
    contenders = [
        Contender(entry, fit, number, seed_spread, measure)
        for number, (entry, fit) in enumerate(zip(entries, fits, strict=True))
        if fit.forecaster
    ]
    if not contenders:
        raise UserError(f"{entries[0].name}: {fits[0].diagnoses['too_few_points']} Train or log it further.")
    next_tier = next_tier_factor * max(float(entry.scale(measure).of(entry.curve.compute[-1])) for entry in entries)
    horizon = next_tier if at is None else at
    result = Comparison(
        seed_spread=seed_spread,
        unit=unit,
        at_equal_cost=at_equal_cost,
        next_tier_compute=next_tier,
        at=horizon,
        budget=budget,
        entries=[_standing(*each, measure, next_tier, horizon) for each in zip(entries, fits, strict=True)],
        frontier=_frontier(contenders),
        score_range=entries[0].curve.units,
    )
    unlikely = _rank(result, contenders)
    if budget is not None:
        _spend(result, entries, fits, budget)
    elif at is not None and any(is_within_reach(each.at, each.compute) for each in result.entries):
        ends = [each.compute if each.name in unlikely else max(each.at, each.compute) for each in result.entries]
        _plan(result, entries, ends, unlikely)
    if target is not None:
        _race(result, contenders, target)
    result.pairs = [
        compare_pair(a, b)
        for a, b in combinations(contenders, 2)
        if len(contenders) <= _MOST_FOR_ALL_PAIRS or result.leader in (a.name, b.name)
    ]
    result.brief = brief_of(result, entries, fits, score_name, is_for_next_tier=at is None)
    result.advice = result.brief.paragraph
    return result


def _diagnose(entry: Entry) -> Diagnosed:
    try:
        return diagnose(entry.curve, entry.related)
    except UserError as error:
        raise UserError(f"{entry.name}: {error}") from None


def _standing(entry: Entry, fit: Diagnosed, measure: Measure, next_tier: float, horizon: float) -> Standing:
    curve, now = entry.curve, float(entry.curve.compute[-1])
    computes = entry.scale(measure).buys(np.array([next_tier, horizon]))
    diagnoses = fit.diagnoses | (check_reach(curve, computes[1]) if fit.forecaster else {})
    standing = Standing(
        name=entry.name,
        seeds=curve.seeds,
        compute=now,
        score=curve.score[-1],
        money=curve.seeds * float(entry.cost.of(now)) if entry.cost else None,
        at=computes[1],
        diagnoses=list(diagnoses),
        warnings=list(diagnoses.values()),
    )
    if fit.forecaster is None or fit.is_down:
        return standing
    present, at_next_tier, at_horizon = fit.forecaster.predict(np.array([now, *computes]))
    standing.score, standing.ceiling = present.score, fit.ceiling
    if is_within_reach(computes[0], now):
        standing.next_tier = at_next_tier
    if is_within_reach(computes[1], now):
        standing.forecast = at_horizon
        standing.collapse_risk = float(fit.forecaster.collapse_risk(computes[1:])[0])
        standing.leaned_on = fit.forecaster.leaned_on(computes[1])
    levels = {name: getattr(standing, name) for name in StandingInLogUnits.model_fields}
    standing.in_log_units = StandingInLogUnits(
        **{name: curve.units.estimate(level) if level else None for name, level in levels.items()}
    )
    return standing


def _rank(result: Comparison, contenders: Sequence[Contender]) -> set[str]:
    """Name the leader, and give each entry its chance of being the best. Return those that are not worth more."""
    standings = {each.name: each for each in result.entries}
    ranked = [each for each in contenders if standings[each.name].forecast or each.diagnosed.is_down]
    forecasts = {each.name: each.forecast.score for each in result.entries if each.forecast}
    if not forecasts:
        return {each.name for each in ranked}
    result.leader = max(forecasts, key=forecasts.__getitem__)
    computes = [standings[each.name].at for each in ranked]
    chances, going_on = rank_runs([each.forecaster for each in ranked], [each.seed_error for each in ranked], computes)
    for each, chance in zip(ranked, chances, strict=True):
        if each.name in forecasts:
            standings[each.name].probability_best = float(chance)
    unlikely = {each.name for each, goes_on in zip(ranked, going_on, strict=True) if not goes_on}
    return unlikely - {result.leader}


def _spend(result: Comparison, entries: Sequence[Entry], fits: Sequence[Diagnosed], budget: float) -> None:
    prospects = [
        Prospect(
            forecaster=fit.forecaster,
            seed_error=SeedError.of(entry.curve, result.seed_spread),
            now=standing.compute,
            end=standing.at,
            cost=entry.cost_to,
            level=standing.score,
        )
        for entry, fit, standing in zip(entries, fits, result.entries, strict=True)
    ]
    allocation = spend(prospects, budget)
    result.leader, result.left_over = entries[allocation.leader].name, allocation.left_over
    ends = list(allocation.until)
    for number, standing in enumerate(result.entries):
        if Measure(result.unit).is_steps:
            # Down, so that the plan stays within the budget.
            ends[number] = max(float(np.floor(ends[number] + 1e-9)), standing.compute)
        if ends[number] > standing.compute:
            standing.look_again = min(allocation.look_again[number], ends[number])
    _plan(result, entries, ends, {each.name for each in result.entries if not each.look_again} - {result.leader})


def _plan(result: Comparison, entries: Sequence[Entry], ends: Sequence[float], stopped: set[str]) -> None:
    """Write down how far each entry goes, and what that costs and saves."""
    result.planned = result.saved = 0.0
    for entry, standing, end in zip(entries, result.entries, ends, strict=True):
        standing.action = "stop" if entry.name in stopped else "continue"
        standing.until, standing.planned = end, entry.cost_to(end)
        result.planned += standing.planned
        result.saved += entry.cost_to(standing.at) - standing.planned


def _race(result: Comparison, contenders: Sequence[Contender], score: float) -> None:
    """Add each entry's way to a target to its standing, and name the one that probably gets there first."""
    courses = [approach(each.diagnosed, score) for each in contenders]
    ranks = ndtr(draw_luck(len(courses), RankingSettings()))
    needed = [
        each.scale.of(course.compute_needed(rank))
        for each, course, rank in zip(contenders, courses, ranks, strict=True)
    ]
    chances = chance_of_highest(-np.array(needed))
    standings = {each.name: each for each in result.entries}
    for each, course, chance in zip(contenders, courses, chances, strict=True):
        target = course.summary()
        target.money = each.entry.cost.of_amount(target.compute) if each.entry.cost else None
        standings[each.name].target, standings[each.name].probability_first = target, float(chance)
    first = standings[contenders[int(chances.argmax())].name]
    if first.target and first.target.compute.value is not None:
        result.first_to_target = first.name


def _frontier(contenders: Sequence[Contender]) -> list[BudgetRange]:
    # No entry can be had for less than its first checkpoint.
    start = max(each.first_checkpoint for each in contenders)
    end = min(each.tested_reach for each in contenders)
    if start >= end:
        return []
    grid = np.geomspace(start, end, 60)
    levels = np.array([each.forecaster.band(each.scale.buys(grid))[0] for each in contenders])
    # Going backwards lets the final leader keep the level start, where any entry could be named.
    best = [int(levels[:, -1].argmax())]
    for column in levels.T[-2::-1]:
        best.append(best[-1] if column[best[-1]] > column.max() - _FRONTIER_MARGIN else int(column.argmax()))
    spans = [(number, [index for index, _ in run]) for number, run in groupby(enumerate(best[::-1]), lambda p: p[1])]
    return [
        BudgetRange(name=contenders[number].name, start=grid[run[0]], end=grid[min(run[-1] + 1, len(grid) - 1)])
        for number, run in spans
    ]
