"""What longer thinking and more turns add to a score, and how much of RL's gain is only that.

The split follows Toby Ord, "How Well Does RL Scale?", 2025.
"""

from dataclasses import dataclass

import numpy as np

from rlscale.components.core.units import compact
from rlscale.components.results.analyses.section import (
    Cell,
    Plot,
    Section,
    Table,
    estimate,
    exact,
    line,
    resample,
    signed,
    slope,
    surely_positive,
    table_of,
    verdict_on,
)
from rlscale.components.scaling.estimate import Estimate, Floats
from rlscale.components.scaling.forecast import TESTED_REACH, is_within_reach

_FROM, _TO = 0.2, 0.8
_MOST_DECADES = 30
_NEGLIGIBLE_SHARE = 0.2


@dataclass(frozen=True)
class Budgets:
    """Stage 0 is the base model, and the last budget is no limit."""

    stages: list[str]
    flops: Floats
    """[stage]: the RL compute."""
    limits: list[int]
    scores: Floats
    """[seed, stage, budget, problem]"""
    tokens: Floats
    """[stage, budget]: the mean length of a response, its answer included."""


def thinking(budgets: Budgets) -> Section:
    draws = resample(budgets.scores)
    lines = [line(*each) for each in zip(budgets.stages, budgets.tokens, draws, strict=True)]
    plot = Plot(x_label="Tokens a response", y_label="Score", lines=lines, ordered=True)
    span = f"When thinking is unlimited instead of cut off at {budgets.limits[0]} tokens"
    return _does_more_help(span, draws, plot, table_of("Score by thinking budget", plot))


def more_turns(by_limit: Budgets, most_turns: int) -> Section:
    """Compare the scores at each of some limits on turns, of which the last is the suite's own, `most_turns`."""
    draws, limits = resample(by_limit.scores), [*by_limit.limits, most_turns]
    lines = [line(stage, limits, each) for stage, each in zip(by_limit.stages, draws, strict=True)]
    rows: list[list[Cell]] = [
        [each.name, limit, tokens, score.score, score.low, score.high]
        for each, lengths in zip(lines, by_limit.tokens, strict=True)
        for limit, tokens, score in zip(limits, lengths, each.y, strict=True)
    ]
    plot = Plot(x_label="Turns allowed", y_label="Score", lines=lines, ordered=True, log_x=False)
    headings = ["", "Turns allowed", "Tokens an episode", "Score", "Low", "High"]
    table = Table(name="Score by turns allowed", headings=headings, rows=rows)
    return _does_more_help(f"With {most_turns} turns in place of {limits[0]}", draws, plot, table)


def _does_more_help(span: str, draws: Floats, plot: Plot, table: Table) -> Section:
    """Judge the change from the lowest limit to the highest, in scores that are [stage, limit, draw]."""
    gains = draws[:, -1] - draws[:, 0]
    base, trained = estimate(gains[0]), estimate(gains[-1])
    answer = f"{span}, the trained model's score changes by {signed(trained)}, and the base model's by {signed(base)}."
    section = Section(answer=answer, figures={"gain": trained, "base_gain": base}, plot=plot, tables=[table])
    return section.concluding(verdict_on(gains[-1]))


@dataclass(frozen=True)
class Climb:
    """The rising part of a curve, as a line in log compute."""

    per_tenfold: Floats
    compute: tuple[float, float]
    scores: tuple[float, float]
    reached: tuple[float, float]
    """The lowest and highest score on the whole curve."""
    end: float
    """The most compute that was measured."""

    @property
    def arrives_within_reach(self) -> bool:
        """Say whether the line comes to 80% no further ahead than forecasts have been tested."""
        factor = _power_of_ten((_TO - self.scores[1]) / self.per_tenfold[:1])
        return is_within_reach(self.compute[1] * factor[0], self.end)

    def factor(self) -> Estimate:
        """Estimate the multiple of compute that takes the score from 20% to 80%."""
        return estimate(_power_of_ten((_TO - _FROM) / np.maximum(self.per_tenfold, 1e-9)))


def _power_of_ten(decades: Floats) -> Floats:
    return np.asarray(10 ** np.clip(decades, -_MOST_DECADES, _MOST_DECADES))


def find_climb(compute: Floats, draws: Floats) -> Climb | None:
    """Fit a line to the part of a curve that makes the middle 80% of its gain, if the curve surely rises."""
    level = draws[:, 0]
    if len(level) < 2 or not surely_positive(draws[-1] - draws[0]):
        return None
    share = (level - level[0]) / (level[-1] - level[0])
    last = int(np.argmax(share >= 0.9))
    first = int(np.flatnonzero(share[:last] <= 0.1)[-1])
    if compute[last] <= compute[first]:
        return None
    per_tenfold = slope(np.log10(compute[first : last + 1]), draws[first : last + 1])
    span, scores = (compute[first], compute[last]), (level[first], level[last])
    climb = Climb(per_tenfold, span, scores, reached=(level.min(), level.max()), end=compute.max())
    return climb if surely_positive(per_tenfold) else None


def at_tokens(tokens: Floats, draws: Floats, wanted: float) -> Floats:
    """Interpolate the score at a length, in log tokens. Beyond the measured budgets, take the nearest."""
    order = np.argsort(tokens, kind="stable")
    weights = [np.interp(np.log(wanted), np.log(tokens[order]), row) for row in np.eye(len(order))]
    return np.asarray(np.array(weights) @ draws[order])


def split_gain(
    budgets: Budgets, compute: Floats, scores: Floats, ceiling: Estimate | None, unit: str = "FLOPs"
) -> Section:
    """Split the gain between RL and longer thinking. `scores` [seed, checkpoint, problem] omits the base model."""
    draws, curve = resample(budgets.scores), resample(scores)
    base, final = draws[0, -1], draws[-1, -1]
    matched = at_tokens(budgets.tokens[-1], draws[-1], budgets.tokens[0, -1])
    multiplier = float(budgets.tokens[-1, -1] / budgets.tokens[0, -1])
    figures = {
        "total_gain": estimate(final - base),
        "from_rl": estimate(matched - base),
        "from_thinking": estimate(final - matched),
        "token_multiplier": exact(multiplier),
    }
    plot = Plot(
        x_label="Compute, as a multiple of the least measured",
        y_label="Score",
        lines=[
            line("More RL", compute / compute[0], curve),
            line("More tokens, after RL", budgets.tokens[-1] / budgets.tokens[-1].min(), draws[-1]),
        ],
    )
    change, held = figures["total_gain"], signed(figures["from_rl"])
    section = Section(answer=f"The change is {signed(change)}.", figures=figures, plot=plot)
    if not surely_positive(final - base):
        return section.concluding("cannot tell", "Cannot tell: there is no gain to split that is 99% sure.")
    section.answer = (
        f"The score gained {change.score:.3f}. Held to the base model's length, the trained model gains {held}, which "
        f"is RL's part. Thinking {multiplier:.2f} times as long adds the other {signed(figures['from_thinking'])}."
    )
    headings = ["", "Gain a tenfold", "Low", "High", "Measured over", "20% to 80%", ""]
    section.tables = [Table(name="Slopes", headings=headings, rows=[])]
    rl, inference = find_climb(compute, curve), find_climb(budgets.tokens[-1], draws[-1])
    _add_climb(section, "RL", rl, unit, top=ceiling.high if ceiling else 1)
    # The last budget is no limit, so no more tokens are to be had from this model.
    _add_climb(section, "inference", inference, "tokens", top=max(estimate(each).high for each in draws[-1]))
    if rl and inference:
        rate = estimate(_power_of_ten(rl.per_tenfold / np.maximum(inference.per_tenfold, 1e-9)))
        section.figures["exchange_rate"] = rate
        section.answer += f" So ten times the RL gains as much as {_times(rate)} the tokens at inference."
    if surely_positive(matched - base):
        return section.concluding("yes")
    if surely_positive(_NEGLIGIBLE_SHARE * (final - base) - (matched - base)):
        return section.concluding("no", "No, nearly all of it is from thinking longer.")
    return section.concluding("cannot tell")


def _add_climb(section: Section, name: str, climb: Climb | None, unit: str, top: float) -> None:
    """Add what more of one kind of compute gains, given the `top` score that it could bring."""
    if climb is None:
        section.answer += f" No sure gain is seen from more {name}."
        return
    rise, factor = estimate(climb.per_tenfold), climb.factor()
    span = f"{compact(climb.compute[0])} to {compact(climb.compute[1])} {unit}"
    if top < _TO:
        status, needs = "unreachable", "A score of 80% is unreachable that way"
    elif climb.reached[0] <= _FROM and climb.reached[1] >= _TO:
        status, needs = "measured", f"Going from 20% to 80% takes {_times(factor)} as much"
    elif climb.arrives_within_reach:
        status, needs = "extrapolation", f"Going from 20% to 80% takes {_times(factor)} as much, by extrapolation"
    else:
        status = "unknown"
        needs = f"What 80% takes is unknown: at that rate it lies past {TESTED_REACH} times the most that was measured"
    section.answer += f" From {span}, each tenfold of {name} adds {rise} to the score. {needs}."
    section.figures[f"{name.lower()}_per_tenfold"] = rise
    label, multiple = name[0].upper() + name[1:], None
    if status in ("measured", "extrapolation"):
        section.figures[f"{name.lower()}_20_to_80"], multiple = factor, factor.score
    section.tables[0].rows.append([label, rise.score, rise.low, rise.high, span, multiple, status])


def _times(factor: Estimate) -> str:
    return f"{compact(factor.score)}x ({compact(factor.low)} to {compact(factor.high)})"
