"""How far to take each run with what is left of a budget. `compare --budget` advises by this, and studies obey it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from rlscale.components.scaling.curve import SeedError
from rlscale.components.scaling.forecast import Forecaster, Mixture, in_quadrature
from rlscale.components.scaling.ranking import RankingSettings, levels_by_luck, margins_over, rank_runs

LEAST_CHANCE = 0.05
"""Runs are given up with money to spare only if their chances of ending above the leader add up to less than this."""
LOOKS = 2.0 ** (-np.arange(20, -1, -1) / 2)
"""The shares of its end at which a run is looked at again, two to a doubling."""
_LEAST_STEP = 1.1
_HALVINGS = 50
# Less than this share of a budget is no remainder to speak of.
_ROUNDING = 1e-9
# Each side of the 90% interval of a run with no forecast, as a share of the room on that side of its score.
_DOUBT_WITH_NO_FORECAST = 0.5

LeftOver = Literal["nothing left to buy", "unlikely to change the result", "too little for any step"]


@dataclass(frozen=True)
class Prospect:
    """A run that money could be spent on."""

    forecaster: Forecaster | None
    """None if the run has too few points."""
    seed_error: SeedError
    now: float
    end: float
    """The compute at which the run is judged."""
    cost: Callable[[float], float]
    """What it costs to get from `now` to a compute beyond it."""
    level: float = 0.0
    """The present score, which is all that a run with no forecaster is judged by."""
    stops: Sequence[float] = ()
    """The only computes, rising to `end`, at which the run can be looked at again. By default, those of LOOKS."""
    is_kept: bool = False
    """Whether the run goes on whatever its promise. Only the leader is paid for before it."""

    @cached_property
    def ahead(self) -> list[float]:
        """The stops that are still to come."""
        if self.stops:
            return [stop for stop in self.stops if stop > self.now]
        early = [float(stop) for stop in self.end * LOOKS[:-1] if stop > _LEAST_STEP * self.now]
        return [*early, self.end] if self.end > self.now else []

    def price(self, compute: float) -> float:
        return self.cost(compute) if compute > self.now else 0.0

    def furthest(self, budget: float) -> float:
        """Return how far a budget could take this run, if it had all of it."""
        low, high = self.now, max(self.end, self.now)
        if self.price(high) <= budget:
            return high
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (middle, high) if self.price(middle) <= budget else (low, middle)
        return low


@dataclass(frozen=True)
class Allocation:
    """Each list has an item for each run."""

    until: list[float]
    """The whole plan as things stand. It is `now` for a run that stops."""
    look_again: list[float]
    """Where a run that goes on should be when the rule is next asked. It is at most `until`."""
    planned: float
    """What the plan costs, which is at most the budget."""
    leader: int
    """The run that should score best, as far as the budget can take it."""
    is_hopeful: list[bool]
    """Whether a rival may yet end above the leader, as far as the budget could take it."""
    left_over: LeftOver | None
    """Why the plan leaves some of the budget unspent, if it does."""


def spend(prospects: Sequence[Prospect], budget: float, settings: RankingSettings | None = None) -> Allocation:
    """Take the leader as far as the budget goes, and spend the rest on finding out whether a rival is better.

    Each run is judged where the whole budget could take it. So one that cannot reach its end may still lead.
    """
    budget = max(budget, 0.0)
    furthest = [each.furthest(budget) for each in prospects]
    tables = [levels_by_luck(_forecast(each, at)) for each, at in zip(prospects, furthest, strict=True)]
    leader = int(np.median(tables, axis=1).argmax())
    chances, gains = {}, {}
    for run, margins in enumerate(margins_over(tables[leader], tables, settings or RankingSettings())):
        if run != leader:
            chances[run], gains[run] = float(np.mean(margins > 0)), float(np.maximum(margins, 0).mean())
    gains = {run: gains[run] for run in _may_win(prospects, chances)}

    until, spare = [each.now for each in prospects], budget
    for run in dict.fromkeys([leader, *(run for run, each in enumerate(prospects) if each.is_kept)]):
        until[run] = prospects[run].furthest(spare)
        spare -= prospects[run].price(until[run])
    for run, stop in _steps_in_order(prospects, furthest, gains, rounds=max(len(prospects[leader].ahead), 1)):
        extra = prospects[run].price(stop) - prospects[run].price(until[run])
        if stop > until[run] and extra <= spare:
            until[run], spare = stop, spare - extra

    short = {run for run, each in enumerate(prospects) if until[run] < each.end}
    return Allocation(
        until=until,
        look_again=[min([last, *each.ahead]) for each, last in zip(prospects, until, strict=True)],
        planned=min(sum(each.price(last) for each, last in zip(prospects, until, strict=True)), budget),
        leader=leader,
        is_hopeful=[run in gains for run in range(len(prospects))],
        left_over=_why_left(short, {leader, *gains}) if spare > _ROUNDING * budget or math.isinf(budget) else None,
    )


def _forecast(run: Prospect, compute: float) -> Mixture:
    if run.forecaster:
        return run.forecaster.mixture(np.array([min(compute, run.end)]))
    doubt = _DOUBT_WITH_NO_FORECAST if compute > run.now else 0.0
    below, above = in_quadrature(doubt * run.level), in_quadrature(doubt * (1 - run.level))
    return Mixture(*np.reshape([1.0, run.level, below, above], (4, 1, 1)))


def _may_win(prospects: Sequence[Prospect], chances: Mapping[int, float]) -> list[int]:
    """List the rivals that are worth any money. One with too few points to judge by is, and one that fell deep is not.

    Many small chances add up, so the least hopeful are given up only for as long as theirs stay small together.
    """
    hopeful, given_up = [], 0.0
    for run in sorted(chances, key=chances.__getitem__):
        forecaster = prospects[run].forecaster
        if forecaster is None:
            hopeful.append(run)
        elif not forecaster.trend.has_fallen_deep:
            given_up += chances[run]
            if given_up >= LEAST_CHANCE:
                hopeful.append(run)
    return sorted(hopeful)


def _steps_in_order(
    prospects: Sequence[Prospect], furthest: Sequence[float], gains: Mapping[int, float], rounds: int
) -> list[tuple[int, float]]:
    """List the rivals' steps as (run, stop), so that any first few spend about as much on each round.

    The rounds are the leader's stops. Later ones are dearer, so they hold fewer rivals: those that add most to the
    expected result for their price. A rival that is behind has to catch up in the first.
    """
    stops = {}
    for run in gains:
        each = prospects[run]
        last = max((stop for stop in each.ahead if stop <= furthest[run]), default=each.now)
        if last > each.now:
            stops[run] = np.minimum([*[each.now] * rounds, *each.ahead][-rounds:], last).tolist()

    def price_of_a_gain(run: int) -> float:
        return prospects[run].price(stops[run][-1]) / (gains[run] + _ROUNDING)

    steps, spent_on_rounds = [], np.zeros(rounds)
    for run in sorted(stops, key=price_of_a_gain):
        prices = np.diff([0.0, *map(prospects[run].price, stops[run])])
        # A step waits for the run's earlier ones, and counts half of its own price, which rounds to the nearest.
        turns = np.maximum.accumulate(spent_on_rounds + prices / 2)
        steps += [(turn, run, stop) for turn, stop in zip(turns, stops[run], strict=True)]
        spent_on_rounds += prices
    return [(run, stop) for _, run, stop in sorted(steps)]


def _why_left(short: set[int], hopeful: set[int]) -> LeftOver:
    """Say why money is left, from the runs that the plan does not take to their ends and those that may win."""
    if not short:
        return "nothing left to buy"
    return "too little for any step" if short & hopeful else "unlikely to change the result"


def chances_at_ends(prospects: Sequence[Prospect]) -> dict[int, float]:
    """Return the chance that each run with a forecaster is the best of those at its end, by the run's place."""
    fitted = {run: each.forecaster for run, each in enumerate(prospects) if each.forecaster}
    if not fitted:
        return {}
    seed_errors, ends = [prospects[run].seed_error for run in fitted], [prospects[run].end for run in fitted]
    return dict(zip(fitted, rank_runs(list(fitted.values()), seed_errors, ends)[0].tolist(), strict=True))
