"""How far to take each run with what is left of a budget. `compare --budget` advises by this, and studies obey it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlscale.components.scaling.curve import SeedError
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.forecast import Forecaster, Mixture
from rlscale.components.scaling.ranking import RankingSettings, draw_levels, levels_by_luck, rank_runs

LEAST_CHANCE = 0.05
"""A run is worth money only if it has this chance of ending above the leader."""
LOOKS = 2.0 ** (-np.arange(40, -1, -1) / 2)
"""The shares of its end at which a run is looked at again, two to a doubling."""
_LEAST_STEP = 1.1
_HALVINGS = 50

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
    """Whether the run takes its next step whatever its promise."""

    @property
    def ahead(self) -> list[float]:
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
    """What the plan costs. Only runs that are kept can take it past the budget."""
    leader: int
    """The run that should score best, as far as the budget can take it."""
    is_hopeful: list[bool]
    """Whether a run has LEAST_CHANCE of ending above the leader, as far as the budget could take it."""
    chances: list[float | None]
    """Of being the best at its end, among the runs that have a forecaster."""
    left_over: LeftOver | None
    """Why the plan leaves some of the budget unspent, if it does."""


def spend(prospects: Sequence[Prospect], budget: float, settings: RankingSettings | None = None) -> Allocation:
    """Take the leader as far as the budget goes, and spend the rest on finding out whether another run is better."""
    settings, budget = settings or RankingSettings(), max(budget, 0.0)
    furthest = [each.furthest(budget) for each in prospects]
    forecasts = [_forecast(each, min(at, each.end)) for each, at in zip(prospects, furthest, strict=True)]
    levels = draw_levels(list(map(levels_by_luck, forecasts)), settings)
    leader = int(np.median(levels, axis=1).argmax())
    is_hopeful = ((levels > levels[leader]).mean(axis=1) >= LEAST_CHANCE).tolist()
    until = [each.ahead[0] if each.is_kept and each.ahead else each.now for each in prospects]
    until[leader] = furthest[leader]
    while step := _best_step(prospects, until, levels, is_hopeful, leader, budget):
        until[step[0]] = step[1]
    planned = _cost_of(prospects, until)
    return Allocation(
        until=until,
        look_again=[min([last, *each.ahead]) for each, last in zip(prospects, until, strict=True)],
        planned=planned,
        leader=leader,
        is_hopeful=is_hopeful,
        chances=_chances(prospects),
        left_over=_why_left(prospects, until, is_hopeful) if planned < budget * (1 - 1e-9) else None,
    )


def _forecast(run: Prospect, compute: float) -> Mixture:
    if run.forecaster:
        return run.forecaster.mixture(np.array([compute]))
    parts = [1, run.level, 0.01 + run.level / 2, 0.01 + (1 - run.level) / 2]
    return Mixture(*np.reshape(parts, (4, 1, 1)))


def _cost_of(prospects: Sequence[Prospect], until: Sequence[float]) -> float:
    return float(sum(each.price(last) for each, last in zip(prospects, until, strict=True)))


def _best_step(
    prospects: Sequence[Prospect],
    until: Sequence[float],
    levels: Floats,
    is_hopeful: Sequence[bool],
    leader: int,
    budget: float,
) -> tuple[int, float] | None:
    spare, means = budget - _cost_of(prospects, until), levels.mean(axis=1)

    def expected(run: int, compute: float) -> Floats:
        each = prospects[run]
        start = max(each.now, each.end * LOOKS[0])
        seen = (
            1.0 if run == leader or compute >= each.end else np.log(max(compute / start, 1)) / np.log(each.end / start)
        )
        return np.asarray(means[run] + np.sqrt(seen) * (levels[run] - means[run]))

    best = np.max([expected(run, last) for run, last in enumerate(until)], axis=0)
    steps = [
        (np.maximum(expected(run, stop) - best, 0).mean() / max(extra, 1e-300), run, stop)
        for run, each in enumerate(prospects)
        for stop in each.ahead
        if is_hopeful[run] and stop > until[run] and (extra := each.price(stop) - each.price(until[run])) <= spare
    ]
    return max(steps)[1:] if steps else None


def _chances(prospects: Sequence[Prospect]) -> list[float | None]:
    fitted = {run: each.forecaster for run, each in enumerate(prospects) if each.forecaster}
    if not fitted:
        return [None] * len(prospects)
    seed_errors, ends = [prospects[run].seed_error for run in fitted], [prospects[run].end for run in fitted]
    chances = dict(zip(fitted, rank_runs(list(fitted.values()), seed_errors, ends)[0].tolist(), strict=True))
    return [chances.get(run) for run in range(len(prospects))]


def _why_left(prospects: Sequence[Prospect], until: Sequence[float], is_hopeful: Sequence[bool]) -> LeftOver:
    short = [run for run, each in enumerate(prospects) if until[run] < each.end]
    if not short:
        return "nothing left to buy"
    return "too little for any step" if any(is_hopeful[run] for run in short) else "unlikely to change the result"
