"""Is one recipe's ceiling higher, or is it only faster?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from rlscale.components.scaling.curve import Curve, SeedError
from rlscale.components.scaling.diagnosis import Diagnosed
from rlscale.components.scaling.estimate import (
    Amount,
    Estimate,
    Floats,
    ScoreRange,
    first_crossing,
    percent,
    summarise,
    summarise_amount,
)
from rlscale.components.scaling.forecast import TESTED_REACH
from rlscale.components.scaling.measure import COMPUTE, IN_OWN_UNIT, Cost, Measure
from rlscale.components.scaling.posterior import DRAWS
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.trend import shocks

# benchmarks/seeds.py fits this to public runs that differ only in their seeds.
DEFAULT_SEED_SPREAD = 0.05
# Real seeds also differ in speed: this many times the spread, as a standard deviation of log compute.
_SPEED_SPREAD_FACTOR = 5
_SURE = 0.975
# Two curves' ceilings are alike if the whole 90% interval of their difference lies within this.
_ALIKE = 0.05
_CLEAR_LEAD = 0.015


@dataclass(frozen=True)
class Entry:
    name: str
    curve: Curve
    problem_scores: Floats | None = None
    """The last score on each problem, if known; entries that have them must share their problems."""
    related: Sequence[RelatedRun] = ()
    cost: Cost | None = None

    def scale(self, measure: Measure) -> Cost:
        """Return what turns this entry's compute into the measure that entries are compared in."""
        return self.cost if self.cost and measure.is_money else IN_OWN_UNIT

    def cost_to(self, compute: float) -> float:
        """Return what it takes to bring all seeds on to a compute: money if there is a price, and otherwise compute."""
        cost, now = self.cost or IN_OWN_UNIT, self.curve.compute[-1]
        return self.curve.seeds * float(cost.of(max(compute, now)) - cost.of(now))


class Contender:
    """Draws the ceiling, speed and level of an entry's curve from its posterior, and the luck of its seeds."""

    def __init__(
        self, entry: Entry, diagnosed: Diagnosed, number: int, seed_spread: float, measure: Measure = COMPUTE
    ) -> None:
        assert diagnosed.forecaster
        self.measure, self.scale = measure, entry.scale(measure)
        self.entry, self.name, self.diagnosed = entry, entry.name, diagnosed
        self.forecaster, self.trend = diagnosed.forecaster, diagnosed.forecaster.trend
        # Every posterior is drawn with the same random numbers, which would tie contenders' draws together.
        self._order = np.random.default_rng([2, number]).permutation(DRAWS)
        self.seed_error = SeedError.of(entry.curve, seed_spread)
        self.seed_luck = self.seed_error.draws(shocks(2)[self._order])
        self.first_level, self.last_level = np.median(self.trend.draws(self.trend.kept.compute[[0, -1]]), axis=0)

    def ceiling(self) -> Floats:
        return np.asarray(self.trend.ceiling_draws[self._order])

    def slowness(self) -> Floats:
        """Draw a factor on the compute that the recipe needs for any score."""
        return np.asarray(np.exp(_SPEED_SPREAD_FACTOR * self.seed_error.scale * shocks(3))[self._order])

    def levels(self, amounts: Floats) -> Floats:
        """Draw the curve's trend as [draw, amount]. Amounts here are in the measure of the comparison."""
        return np.asarray(self.trend.draws(self.scale.buys(amounts))[self._order])

    def with_seed_luck(self, levels: Floats) -> Floats:
        """Turn the curve's levels into the recipe's. Seeds start level, and part as the gain arrives."""
        gain = self.last_level - self.first_level
        arrived = np.clip((np.median(levels, axis=0) - self.first_level) / max(gain, 1e-9), 0, 1)
        return np.asarray(levels + np.outer(self.seed_luck, arrived))

    @property
    def first_checkpoint(self) -> float:
        # A clock that starts at the first point gives it no cost, and a logarithmic grid cannot start at 0.
        return max(float(self.scale.of(self.trend.grid(1)[0])), 1e-9 * self.tested_reach)

    @property
    def tested_reach(self) -> float:
        return float(self.scale.of(TESTED_REACH * self.entry.curve.compute[-1]))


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


def compare_pair(a: Contender, b: Contender) -> Pair:
    other_problems = _problem_error(a.entry, b.entry) * shocks(4)
    between_curves = a.ceiling() - b.ceiling()
    difference = between_curves + other_problems + a.seed_luck - b.seed_luck
    # The grid starts before the first checkpoints, so that a score which was passed by then is seen to be.
    grid = np.geomspace(min(a.first_checkpoint, b.first_checkpoint) / 2, max(a.tested_reach, b.tested_reach), 160)
    levels_a, levels_b = a.levels(grid) + other_problems[:, None], b.levels(grid)
    score = ratio = crossing = None
    notes = [_fall_of(each) for each in (a, b) if each.trend.fall]
    start, end = max(a.first_level, b.first_level), min(a.last_level, b.last_level)
    if a.diagnosed.rose and b.diagnosed.rose and start < end:
        # Speed is compared in the middle of the scores that both have risen through.
        middle = float(start + end) / 2
        needs_a, needs_b = (np.minimum(first_crossing(grid, each - middle), grid[-1]) for each in (levels_a, levels_b))
        for each, needs in ((a, needs_a), (b, needs_b)):
            if np.median(needs) < each.first_checkpoint:
                notes.append(
                    f"The checkpoints are too far apart to compare speeds: {each.name} had passed "
                    f"{each.entry.curve.units.of(middle):.3f} by its first, "
                    f"at {each.measure.place(each.first_checkpoint)}."
                )
        if not notes:
            score, ratio = middle, needs_b * b.slowness() / (needs_a * a.slowness())
            lead_of_a = a.with_seed_luck(levels_a) - b.with_seed_luck(levels_b)
            later = (grid >= np.median(np.minimum(needs_a, needs_b))) & (grid <= min(a.tested_reach, b.tested_reach))
            crossing = _crossing(grid[later], lead_of_a[:, later], ratio)
    high, low = (a, b) if np.mean(difference > 0) > 0.5 else (b, a)
    doubt = _doubt_of_order(high, low)
    verdict: Verdict = "cannot tell yet"
    winner = None if doubt else _surely_ahead(a, b, difference)
    if winner:
        verdict = "higher ceiling"
    elif ratio is not None and _end_alike(a, b, between_curves) and (winner := _surely_ahead(a, b, ratio - 1)):
        verdict, doubt = "only faster", None
    elif not doubt and _surely_ahead(a, b, between_curves + other_problems) == high.name:
        notes.append(f"Of these runs {high.name} should end higher, but seeds can differ by as much. Run more seeds.")
    pair = Pair(
        a=a.name,
        b=b.name,
        verdict=verdict,
        winner=winner,
        answer="",
        probability_a_higher=float(np.mean(difference > 0)),
        ceiling_difference=summarise(difference.clip(-1, 1)),
        multiplier=None if ratio is None else summarise_amount(ratio),
        multiplier_score=score,
        crossing=crossing,
    )
    pair.answer = " ".join([_answer(pair, doubt, a.entry.curve.units, a.measure), *notes])
    return pair


def _fall_of(contender: Contender) -> str:
    fall, units = contender.trend.fall, contender.entry.curve.units
    assert fall
    verb = "collapsed" if "collapsed" in contender.diagnosed.diagnoses else "fell"
    return (
        f"{contender.name} {verb} from a peak of {units.of(fall.peak):.3f}, "
        f"so its present level, {units.of(fall.low):.3f}, stands for its ceiling."
    )


def _problem_error(a: Entry, b: Entry) -> float:
    """Estimate how far the difference between two entries would move on other problems."""
    if a.problem_scores is None or b.problem_scores is None or len(a.problem_scores) < 2:
        return float(np.hypot(a.curve.suite_error, b.curve.suite_error))
    return float(np.std(a.problem_scores - b.problem_scores, ddof=1) / np.sqrt(len(a.problem_scores)))


def _crossing(grid: Floats, lead_of_a: Floats, ratio: Floats) -> Amount | None:
    a_faster = float(np.mean(ratio > 1))
    if 1 - _SURE < a_faster < _SURE or not len(grid):
        return None
    lead_of_slower = -lead_of_a if a_faster > 0.5 else lead_of_a
    # Curves with equal ceilings cross somewhere half the time by luck, so the overtaking must be likely.
    if np.mean(lead_of_slower[:, -1] > 0) < 0.8:
        return None
    return summarise_amount(first_crossing(grid, lead_of_slower))


def _doubt_of_order(high: Contender, low: Contender) -> str | None:
    """Say why the order of two trends' ends, however sure, is no ground for naming the higher ceiling."""
    for each in (high, low):
        if each.trend.has_just_dropped and not each.trend.fall:
            return f"The last score of {each.name} has dropped, and only more training can show whether that lasts."
    if high.trend.has_fallen_deep:
        return f"{high.name} has fallen, and may fall further."
    # A run that has shown no gain may only be slow to start.
    if not (low.diagnosed.ceiling or low.trend.fall):
        return f"The ceiling of {low.name} is not identified, so it may yet climb higher."
    # The trend of a run that is bending tends to overshoot, so such a run must have passed the other already.
    if high.trend.has_bent and high.last_level <= np.median(low.ceiling()) + _CLEAR_LEAD:
        return f"{high.name} is slowing, and has not clearly passed the ceiling of {low.name}."
    return None


def _surely_ahead(a: Contender, b: Contender, lead_of_a: Floats) -> str | None:
    return next((each.name for each, lead in ((a, lead_of_a), (b, -lead_of_a)) if np.mean(lead > 0) > _SURE), None)


def _end_alike(a: Contender, b: Contender, difference: Floats) -> bool:
    """Say whether two curves show that their ceilings are alike, which takes more than showing no difference."""
    interval = summarise(difference)
    return bool(a.diagnosed.ceiling and b.diagnosed.ceiling and max(-interval.low, interval.high) < _ALIKE)


def _answer(pair: Pair, doubt: str | None, units: ScoreRange, measure: Measure) -> str:
    low, high = (units.width * each for each in (pair.ceiling_difference.low, pair.ceiling_difference.high))
    opening = {
        "higher ceiling": f"{pair.winner} has the higher ceiling.",
        "only faster": f"{pair.winner} is only faster: both have levelled off, at about the same score.",
        "cannot tell yet": f"Cannot tell yet whether {pair.a} or {pair.b} ends higher.",
    }[pair.verdict]
    odds = (
        f"The chance that {pair.a} has the higher ceiling is {percent(pair.probability_a_higher)}, "
        f"and its lead over {pair.b} there is between {low:+.3f} and {high:+.3f}."
    )
    sentences = [opening, doubt or odds]
    if pair.verdict == "cannot tell yet" and not doubt:
        sentences.append(f"A verdict must be {_SURE:.1%} sure.")
    if (ratio := pair.multiplier) and ratio.value and ratio.low and ratio.high and pair.multiplier_score is not None:
        sentences.append(
            f"To reach {units.of(pair.multiplier_score):.3f}, {pair.b} needs {ratio.value:.2f} times "
            f"the {measure.noun} ({ratio.low:.2f} to {ratio.high:.2f})."
        )
    if pair.crossing and pair.crossing.value:
        sentences.append(f"The curves cross at {measure.span(pair.crossing)}.")
    return " ".join(sentences)
