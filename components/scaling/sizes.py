"""Forecasting a size of model from the next smaller one that has trained. docs/forecasts.md explains it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import BaseModel
from scipy.special import stdtrit

from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.diagnosis import Diagnosed, diagnose
from rlscale.components.scaling.estimate import TAILS, Estimate, Floats
from rlscale.components.scaling.forecast import UNTESTED, is_within_reach
from rlscale.components.scaling.level import has_surely_collapsed
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD

FEWEST_SIZES = 3
_LATE_SHARES = np.array([0.5, 0.75, 1.0])
_USABLE_ERROR = 0.1
_LEAST_ROOM = 1e-3
_WHY_UNKNOWN = f"{UNTESTED}, and only for sizes above the smallest that has trained"


@dataclass(frozen=True)
class ModelSize:
    name: str
    parameters: float
    cost: float
    """The compute of one unit of training, such as the FLOPs of a token."""
    curve: Curve | None = None
    """Against training in a unit that does not grow with size, such as tokens. None for a size that is untrained."""

    @cached_property
    def _diagnosed(self) -> Diagnosed:
        assert self.curve
        return diagnose(self.curve)

    def levels(self, training: Floats) -> list[Estimate | None]:
        """Return the measured score after each amount, then the run's own forecast, and None where it has neither."""
        assert self.curve
        compute, found = self.curve.compute, list[Estimate | None]()
        for amount, score in zip(training, np.interp(training, compute, self.curve.score), strict=True):
            is_measured = compute[0] <= amount <= 1.001 * compute[-1]
            found.append(Estimate(score=score, low=score, high=score) if is_measured else None)
        is_ahead = [amount > compute[-1] and is_within_reach(amount, compute[-1]) for amount in training]
        ahead = [row for row in np.flatnonzero(is_ahead) if found[row] is None]
        if ahead and self._diagnosed.forecaster and not self._diagnosed.is_down:
            for row, forecast in zip(ahead, self._diagnosed.forecaster.predict(training[ahead]), strict=True):
                found[row] = forecast
        return found


class SizeForecast(BaseModel):
    name: str
    parameters: float
    trained: bool
    forecast: Estimate | None
    """After the law's `training`. This and the next are None where there is no tested forecast."""
    at_budget: Estimate | None


class SizeCheck(BaseModel):
    """A forecast that was stored before an arm trained, from the other sizes alone."""

    arm: str
    tokens: int
    forecast: Estimate
    score: float
    held: bool


class Sizes(BaseModel):
    """With too few sizes, or a law that is not fit to use, there are no `sizes`, and `answer` says why."""

    recipe: str = ""
    answer: str
    training: float | None = None
    """In tokens for a study, and otherwise in the logs' unit."""
    budget: float | None = None
    best: str | None = None
    left_out_error: float | None = None
    """The root mean square error on each size but the smallest, when it is forecast from the others."""
    sizes: list[SizeForecast] = []
    checks: list[SizeCheck] = []

    def sentences(self) -> list[str]:
        is_of_one_recipe = self.recipe and self.left_out_error is not None
        checks = (
            f"Before it trained, {check.arm} was forecast from the other sizes at {check.forecast}. It scores "
            f"{check.score:.3f}, {'inside' if check.held else 'outside'} that interval."
            for check in self.checks
        )
        return [f"This is for the recipe {self.recipe}. {self.answer}" if is_of_one_recipe else self.answer, *checks]


def score_of_size(size: float, sizes: Sequence[float], scores: Sequence[float]) -> float:
    """Forecast a size from the scores of others, in rising order of size, after the same training.

    Past the largest, the gap to the task's limit goes on shrinking as a power of the size, from where that one is.
    """
    if size <= sizes[-1]:
        return float(np.interp(np.log(size), np.log(sizes), scores))
    # A few sizes cannot show where a task ends, which may be anywhere from the best score so far to 1.
    limit = (1 + max(scores)) / 2
    x, y = np.log(sizes), np.log(np.maximum(limit - np.array(scores), _LEAST_ROOM))
    # Gains from size tend to dwindle, so the last step counts where it is less steep than the rest.
    overall, last = np.polyfit(x, y, 1)[0], (y[-1] - y[-2]) / (x[-1] - x[-2])
    power = min(max(overall, last), 0)
    return float(scores[-1] + (limit - scores[-1]) * (1 - (size / sizes[-1]) ** power))


def half_width(size: float, sizes: Sequence[float], left_out_error: float) -> float:
    """Scale the miss on trained sizes to one side of a 90% interval, which grows beyond one of their gaps."""
    gaps_outside = np.log(size / sizes[-1]) / np.diff(np.log(sizes)).mean()
    return float(stdtrit(len(sizes), TAILS[1]) * max(left_out_error, DEFAULT_SEED_SPREAD) * max(gaps_outside, 1))


def misses_when_left_out(sizes: Sequence[float], scores: Sequence[float]) -> list[float]:
    """Forecast each size but the smallest from the others."""
    return [
        score_of_size(sizes[own], np.delete(sizes, own).tolist(), np.delete(scores, own).tolist()) - scores[own]
        for own in range(1, len(sizes))
    ]


class SizeLaw:
    """Its interval comes from how far it misses each trained size, late in training, when that one is left out."""

    def __init__(self, runs: Sequence[ModelSize]) -> None:
        ends = {run.name: float(run.curve.compute[-1]) for run in runs if run.curve}
        self._runs, self.longest = runs, max(ends.values())
        # As far as enough sizes have been measured.
        by_size = {run.parameters: ends[run.name] for run in sorted(runs, key=lambda run: ends[run.name])}
        shared = sorted(by_size.values())[-FEWEST_SIZES]
        late = [known for known in self._known(shared * _LATE_SHARES) if len(known) >= FEWEST_SIZES]
        misses = [miss for known in late for miss in misses_when_left_out(list(known), _scores(known))]
        self.left_out_error = float(np.sqrt(np.mean(np.square(misses)))) if misses else 1.0

    def predict(self, size: ModelSize, training: Floats) -> list[Estimate | None]:
        """Forecast a size after some amounts of training. It is None where too few sizes can be forecast so far."""
        if any(run is size for run in self._runs):
            return [level and _widened(level, self._half_width_of_a_seed) for level in size.levels(training)]
        return [self._from_others(size.parameters, known) for known in self._known(training)]

    @property
    def _half_width_of_a_seed(self) -> float:
        return float(stdtrit(len(self._runs), TAILS[1]) * DEFAULT_SEED_SPREAD)

    def _known(self, training: Floats) -> list[dict[float, Estimate]]:
        """List, for each amount, the levels of the sizes that have one, from the smallest size up."""
        runs = sorted(self._runs, key=lambda run: run.parameters)
        return [
            {run.parameters: level for run, level in zip(runs, levels, strict=True) if level}
            for levels in zip(*(run.levels(training) for run in runs), strict=True)
        ]

    def _from_others(self, size: float, known: dict[float, Estimate]) -> Estimate | None:
        if len(known) < FEWEST_SIZES or size < min(known):
            return None
        score, anchor = score_of_size(size, list(known), _scores(known)), known[max(n for n in known if n <= size)]
        shifted = Estimate(**{name: value + score - anchor.score for name, value in anchor})
        return _widened(shifted, half_width(size, list(known), self.left_out_error))


def _scores(known: dict[float, Estimate]) -> list[float]:
    return [level.score for level in known.values()]


def _widened(level: Estimate, width: float) -> Estimate:
    below, above = np.hypot([level.score - level.low, level.high - level.score], width)
    return Estimate(score=level.score, low=max(level.score - below, 0), high=min(level.score + above, 1))


def fit_law(sizes: Sequence[ModelSize]) -> SizeLaw | None:
    runs = _usable(sizes)
    return SizeLaw(runs) if len({run.parameters for run in runs}) >= FEWEST_SIZES else None


def _usable(sizes: Sequence[ModelSize]) -> list[ModelSize]:
    return [
        each for each in sizes if each.curve and len(each.curve) >= MIN_POINTS and not has_surely_collapsed(each.curve)
    ]


def untrained_sizes(known: Sequence[ModelSize], parameters: Sequence[float]) -> list[ModelSize]:
    """Describe sizes that exist only as a number. Their cost is in proportion to that of the nearest known size."""
    nearest = [min(known, key=lambda each: abs(np.log(each.parameters / count))) for count in parameters]
    return [
        ModelSize(f"{compact(count)} parameters", count, near.cost * count / near.parameters)
        for count, near in zip(parameters, nearest, strict=True)
    ]


def across_sizes(sizes: Sequence[ModelSize], unit: str, training: float | None, budget: float | None) -> Sizes:
    """Forecast each size after some training, and name the best for a budget.

    By default the training is the longest run's, and the budget is what the largest trained size pays for that.
    """
    runs = _usable(sizes)
    if (law := fit_law(sizes)) is None:
        found = count_of(len({run.parameters for run in runs}), "size")
        needs = f"A law across sizes needs {FEWEST_SIZES} sizes, each with {MIN_POINTS} points and no collapse"
        return Sizes(answer=f"{needs}; there is no law from {found}.")
    miss = f"When a trained size is left out and forecast from the others, the law misses by {law.left_out_error:.3f}."
    if law.left_out_error > _USABLE_ERROR:
        remedy = f"Choosing a size takes a miss under {_USABLE_ERROR}, which more sizes or longer runs may give."
        return Sizes(answer=f"No law across sizes fits these runs. {miss} {remedy}", left_out_error=law.left_out_error)
    training, largest = training or law.longest, max(runs, key=lambda run: run.parameters)
    matched = "" if budget else f" (what {largest.name} spends on {compact(training)} {unit})"
    budget = budget or training * largest.cost
    forecasts = []
    for each in sorted(sizes, key=lambda size: size.parameters):
        forecast, at_budget = law.predict(each, np.array([training, budget / each.cost]))
        is_trained = any(run is each for run in runs)
        forecasts.append(
            SizeForecast(
                name=each.name, parameters=each.parameters, trained=is_trained, forecast=forecast, at_budget=at_budget
            )
        )
    new = [f"{each.name} is forecast at {each.forecast}" for each in forecasts if each.forecast and not each.trained]
    outlook = f"After {compact(training)} {unit}, {', and '.join(new)}. " if new else ""
    best, choice = _best_size(forecasts)
    return Sizes(
        answer=f"{outlook}For a budget of {compact(budget)}{matched}, {choice} {miss}",
        training=training,
        budget=budget,
        best=best,
        left_out_error=law.left_out_error,
        sizes=forecasts,
    )


def _best_size(forecasts: Sequence[SizeForecast]) -> tuple[str | None, str]:
    """Choose among the sizes that the budget leaves within the tested reach, and say so in the end of a sentence."""
    known = [(each.name, each.at_budget) for each in forecasts if each.at_budget]
    if not known:
        return None, f"the best size is unknown, since {_WHY_UNKNOWN}."
    (name, level), *others = sorted(known, key=lambda each: -each[1].score)
    choice = f"the best size is {name}, which should score {level}."
    if others and others[0][1].score > level.low:
        choice += f" That is too close to {others[0][0]} to be sure."
    if unknown := [each.name for each in forecasts if not each.at_budget]:
        choice += f" That leaves out {', '.join(unknown)}, for which the score is unknown, since {_WHY_UNKNOWN}."
    return name, choice
