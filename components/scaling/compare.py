"""Is one recipe's ceiling higher, or is it only faster?"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, groupby
from typing import Literal

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.errors import UserError
from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.diagnosis import TESTED_REACH, diagnose
from rlscale.components.scaling.estimate import Amount, Estimate, Floats, summarise, summarise_amount
from rlscale.components.scaling.forecast import first_crossing, shocks
from rlscale.components.scaling.posterior import DRAWS

# The top of what ScaleRL (3 runs within 0.015) and Tan et al. (0.006 to 0.015) report.
DEFAULT_SEED_SPREAD = 0.015
# Seeds also differ in speed: this many times the spread, as a standard deviation of log compute.
_SPEED_SPREAD_FACTOR = 10
_SEEDS_THE_ASSUMPTION_IS_WORTH = 2
_SURE = 0.975
_WIDEST_CEILING_OF_THE_SLOWER = 0.25
_CROSSING_HORIZON = 100
_MOST_FOR_ALL_PAIRS = 5


@dataclass(frozen=True)
class Entry:
    name: str
    curve: Curve
    problem_scores: Floats | None = None
    """The last score on each problem, if known; entries that have them must share their problems."""


class Contender:
    """Draws an entry's ceiling, speed and level from its posterior, widened by the spread between seeds."""

    def __init__(self, entry: Entry, number: int, seed_spread: float) -> None:
        self.entry = entry
        self.name = entry.name
        self.diagnosed = diagnose(entry.curve)
        if self.diagnosed.forecaster is None:
            raise UserError(f"{entry.name}: {self.diagnosed.diagnoses['too_few_points']} Train or log it further.")
        self.forecaster = self.diagnosed.forecaster
        # Every posterior is drawn with the same random numbers, which would tie contenders' draws together.
        self._order = np.random.default_rng([2, number]).permutation(DRAWS)
        seeds, assumed = entry.curve.seeds, _SEEDS_THE_ASSUMPTION_IS_WORTH
        variance = (assumed * seed_spread**2 + (seeds - 1) * entry.curve.seed_spread**2) / (assumed + seeds - 1)
        self._seed_error = float(np.sqrt(variance / seeds))
        self.first_level, self.last_level = np.median(self.forecaster.trend(entry.curve.compute[[0, -1]]), axis=0)

    def ceiling(self) -> Floats:
        return np.asarray((self.forecaster.ceiling_draws + self._seed_error * shocks(2))[self._order])

    def slowness(self) -> Floats:
        """Draw a factor on the compute that the recipe needs for any score."""
        return np.asarray(np.exp(_SPEED_SPREAD_FACTOR * self._seed_error * shocks(3))[self._order])

    def levels(self, compute: Floats, *, with_future_drift: bool) -> Floats:
        """Draw the recipe's level as [draw, compute]. Seeds start level, and part as the gain arrives."""
        levels = self.forecaster.draws(compute) if with_future_drift else self.forecaster.trend(compute)
        arrived = np.clip((np.median(levels, axis=0) - self.first_level) / max(self.gain, 1e-9), 0, 1)
        return np.asarray((levels + self._seed_error * np.outer(shocks(2), arrived))[self._order])

    @property
    def gain(self) -> float:
        return float(self.last_level - self.first_level)


Verdict = Literal["higher ceiling", "only faster", "cannot tell yet"]


class Pair(BaseModel):
    a: str
    b: str
    verdict: Verdict
    winner: str | None
    answer: str
    probability_a_higher: float
    ceiling_difference: Estimate
    """A's ceiling less B's."""
    multiplier: Amount | None
    """B's compute over A's at `multiplier_score`; None if there is no score that both rose through."""
    multiplier_score: float | None
    crossing: Amount | None
    """Where the one that is behind overtakes; None unless that is more likely than not."""


class Standing(BaseModel):
    name: str
    seeds: int
    ceiling: Estimate | None
    next_tier: Estimate
    probability_best: float
    """The chance of being the best at the next tier's compute."""
    warnings: list[str]


class BudgetRange(BaseModel):
    name: str
    start: float
    end: float


class Comparison(BaseModel):
    seed_spread: float
    next_tier_compute: float
    advice: str
    entries: list[Standing]
    pairs: list[Pair]
    frontier: list[BudgetRange]
    """Which is expected to score best at each compute, up to ten times the largest so far."""
    warnings: list[str] = []
    plot: str | None = None


def compare_entries(
    entries: Sequence[Entry], seed_spread: float = DEFAULT_SEED_SPREAD, next_tier_factor: float = 2.0
) -> Comparison:
    contenders = [Contender(entry, number, seed_spread) for number, entry in enumerate(entries)]
    compute = next_tier_factor * max(entry.curve.compute[-1] for entry in entries)
    standings = _standings(contenders, compute)
    leader = max(standings, key=lambda standing: standing.next_tier.score)
    pairs = [
        compare_pair(a, b)
        for a, b in combinations(contenders, 2)
        if len(entries) <= _MOST_FOR_ALL_PAIRS or leader.name in (a.name, b.name)
    ]
    return Comparison(
        seed_spread=seed_spread,
        next_tier_compute=compute,
        advice=_advice(leader, compute, contenders),
        entries=standings,
        pairs=pairs,
        frontier=_frontier(contenders),
    )


def compare_pair(a: Contender, b: Contender) -> Pair:
    other_problems = _problem_error(a.entry, b.entry) * shocks(4)
    difference = a.ceiling() - b.ceiling() + other_problems
    higher = float(np.mean(difference > 0))
    grid = np.geomspace(
        min(each.forecaster.grid(1)[0] for each in (a, b)),
        _CROSSING_HORIZON * max(each.entry.curve.compute[-1] for each in (a, b)),
        160,
    )
    levels_a = a.levels(grid, with_future_drift=False) + other_problems[:, None]
    levels_b = b.levels(grid, with_future_drift=False)
    score = ratio = crossing = None
    low, high = max(a.first_level, b.first_level), min(a.last_level, b.last_level)
    if a.diagnosed.rose and b.diagnosed.rose and low < high:
        # Speed is compared in the middle of the scores that both have risen through.
        score = float(low + high) / 2
        needs_a, needs_b = (np.minimum(first_crossing(grid, each - score), grid[-1]) for each in (levels_a, levels_b))
        ratio = needs_b * b.slowness() / (needs_a * a.slowness())
        crossing = _crossing(grid, levels_a - levels_b, float(np.median(np.minimum(needs_a, needs_b))), ratio)
    verdict, winner = _verdict(a, b, higher, ratio)
    pair = Pair(
        a=a.name,
        b=b.name,
        verdict=verdict,
        winner=winner,
        answer="",
        probability_a_higher=higher,
        ceiling_difference=summarise(difference),
        multiplier=None if ratio is None else summarise_amount(ratio),
        multiplier_score=score,
        crossing=crossing,
    )
    return pair.model_copy(update={"answer": _answer(pair)})


def _problem_error(a: Entry, b: Entry) -> float:
    """Estimate how far the difference between two entries would move on other problems."""
    if a.problem_scores is None or b.problem_scores is None or len(a.problem_scores) < 2:
        return float(np.hypot(a.curve.suite_error, b.curve.suite_error))
    return float(np.std(a.problem_scores - b.problem_scores, ddof=1) / np.sqrt(len(a.problem_scores)))


def _crossing(grid: Floats, lead_of_a: Floats, from_compute: float, ratio: Floats) -> Amount | None:
    a_faster = float(np.mean(ratio > 1))
    if 1 - _SURE < a_faster < _SURE:
        return None
    later = grid >= from_compute
    lead_of_slower = -lead_of_a[:, later] if a_faster > 0.5 else lead_of_a[:, later]
    # Curves with equal ceilings cross somewhere half the time by luck, so the overtaking must be likely.
    if np.mean(lead_of_slower[:, -1] > 0) < 0.8:
        return None
    return summarise_amount(first_crossing(grid[later], lead_of_slower))


def _verdict(a: Contender, b: Contender, a_higher: float, ratio: Floats | None) -> tuple[Verdict, str | None]:
    if max(a_higher, 1 - a_higher) > _SURE:
        high, low = (a, b) if a_higher > 0.5 else (b, a)
        # A run that has shown no gain may only be slow to start.
        settled = low.diagnosed.ceiling or low.diagnosed.diagnoses.keys() & {"peaked", "collapsed"}
        return ("higher ceiling", high.name) if settled else ("cannot tell yet", None)
    if ratio is not None:
        for fast, slow, chance in ((a, b, np.mean(ratio > 1)), (b, a, np.mean(ratio < 1))):
            near_its_end = slow.forecaster.ceiling_width <= _WIDEST_CEILING_OF_THE_SLOWER
            if chance > _SURE and fast.diagnosed.ceiling and near_its_end:
                return "only faster", fast.name
    return "cannot tell yet", None


def _answer(pair: Pair) -> str:
    gap = pair.ceiling_difference
    opening = {
        "higher ceiling": f"{pair.winner} has the higher ceiling.",
        "only faster": f"{pair.winner} is only faster: no difference in ceiling is seen.",
        "cannot tell yet": f"Cannot tell yet whether {pair.a} or {pair.b} ends higher.",
    }[pair.verdict]
    sentences = [
        opening,
        f"The ceiling of {pair.a} less that of {pair.b} is between {gap.low:+.3f} and {gap.high:+.3f} "
        f"({min(max(pair.probability_a_higher, 0.01), 0.99):.0%} that it is higher).",
    ]
    if (ratio := pair.multiplier) and ratio.value and ratio.low and ratio.high:
        sentences.append(
            f"To reach {pair.multiplier_score:.3f}, {pair.b} needs {ratio.value:.2f} times the compute "
            f"({ratio.low:.2f} to {ratio.high:.2f})."
        )
    if pair.crossing and pair.crossing.value:
        sentences.append(f"The curves cross at {pair.crossing}.")
    return " ".join(sentences)


def _standings(contenders: Sequence[Contender], compute: float) -> list[Standing]:
    levels = np.array([each.levels(np.array([compute]), with_future_drift=True)[:, 0] for each in contenders])
    return [
        Standing(
            name=each.name,
            seeds=each.entry.curve.seeds,
            ceiling=each.diagnosed.ceiling,
            next_tier=summarise(np.clip(levels[index], 0, 1)),
            probability_best=float(np.mean(levels.argmax(axis=0) == index)),
            warnings=list(each.diagnosed.diagnoses.values()),
        )
        for index, each in enumerate(contenders)
    ]


def _advice(leader: Standing, compute: float, contenders: Sequence[Contender]) -> str:
    if len(contenders) == 1:
        seeds = count_of(leader.seeds, "seed")
        return f"Over {seeds}, {leader.name} is forecast to score {leader.next_tier} at {compact(compute)}."
    contender = next(each for each in contenders if each.name == leader.name)
    outlook = (
        f"at {compact(compute)} it is forecast at {leader.next_tier}, "
        f"with a {min(leader.probability_best, 0.99):.0%} chance of being the best"
    )
    if not contender.diagnosed.rose:
        return f"None has earned the next tier. {leader.name} leads but is not rising: {outlook}."
    if leader.probability_best < 2 / 3:
        return f"It is too close to drop any leader yet. If only one can have the next tier, {leader.name}: {outlook}."
    return f"Give the next tier to {leader.name}: {outlook}."


def _frontier(contenders: Sequence[Contender]) -> list[BudgetRange]:
    grids = [each.forecaster.grid(TESTED_REACH) for each in contenders]
    grid = np.geomspace(min(each[0] for each in grids), max(each[-1] for each in grids), 60)
    levels = [
        np.where(grid <= own[-1] * 1.001, np.median(each.forecaster.trend(grid), axis=0), -np.inf)
        for each, own in zip(contenders, grids, strict=True)
    ]
    best = [0] * len(grid)
    for index, column in enumerate(np.transpose(levels)):
        # The lead changes hands only by a margin, or level curves would trade it at every point.
        holder = best[index - 1] if index else int(column.argmax())
        best[index] = holder if column[holder] > column.max() - 0.002 else int(column.argmax())
    spans = [(number, [index for index, _ in run]) for number, run in groupby(enumerate(best), lambda p: p[1])]
    return [
        BudgetRange(name=contenders[number].name, start=grid[run[0]], end=grid[min(run[-1] + 1, len(grid) - 1)])
        for number, run in spans
    ]
