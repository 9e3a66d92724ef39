"""One law in model size and training, after Tan et al. (arXiv 2509.25300). docs/sizes.md explains it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from pydantic import BaseModel
from scipy.optimize import least_squares
from scipy.special import stdtrit

from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.curve import MIN_POINTS, Curve, bin_curve
from rlscale.components.scaling.estimate import TAILS, Estimate, Floats
from rlscale.components.scaling.forecast import UNTESTED, is_within_reach
from rlscale.components.scaling.level import has_surely_collapsed
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD

FEWEST_SIZES = 3
_MOST_POINTS = 30
_LATE = 0.5
_USABLE_ERROR = 0.1
# For a factor of e in training beyond the longest run; about what one run's own forecast allows.
_WIDTH_PER_REACH = 0.1
_BOUNDS = ([-10, -3, -8, -8, -12, -8], [1, 3, 4, 8, 4, 8])


@dataclass(frozen=True)
class ModelSize:
    name: str
    parameters: float
    cost: float
    """The compute of one unit of training, such as the FLOPs of a token."""
    curve: Curve | None = None
    """Against training in a unit that does not grow with size, such as tokens. None for a size that is untrained."""


class SizeForecast(BaseModel):
    name: str
    parameters: float
    trained: bool
    forecast: Estimate | None
    """After the law's `training`. This and the next are None past the tested reach."""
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
    """The root mean square error on each size, when the law is fitted without it."""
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


class _Fit:
    """Fits log(limit - score) = start + slope * log(size) - k(size) * progress, with a progress that levels off."""

    def __init__(self, runs: Sequence[ModelSize]) -> None:
        self._size = float(np.exp(np.mean(np.log([run.parameters for run in runs]))))
        self._training = max(run.curve.compute[-1] for run in runs if run.curve)
        columns = []
        for run in runs:
            assert run.curve
            bins, every = bin_curve(run.curve, _MOST_POINTS), np.ones(1)
            parts = (run.parameters * every, bins.x * run.curve.compute[-1], bins.score, every / np.sqrt(len(bins.x)))
            columns.append(np.broadcast_arrays(*parts))
        size, training, score, weight = np.concatenate(columns, axis=1)
        # A few sizes cannot show where a task ends, which may be anywhere from the best score so far to 1.
        self._limit = (1 + float(score.max())) / 2

        def misfit(values: Floats) -> Floats:
            return np.asarray(weight * (self._law(values, size, training) - score))

        start = np.log(max(self._limit - score.min(), 0.01))
        guesses = ([start, 0, -1, half, onset, 1] for half, onset in product((-2, 1), (-5, -2)))
        self._values = min((least_squares(misfit, each, bounds=_BOUNDS) for each in guesses), key=lambda f: f.cost).x

    def _law(self, values: Floats, size: Floats | float, training: Floats) -> Floats:
        (start, slope), (most, half_size, onset, end) = values[:2], np.exp(values[2:])
        size, training = size / self._size, training / self._training
        progress = np.log1p(training / onset) - np.log1p(training / (onset + end))
        return np.asarray(self._limit - np.exp(start + slope * np.log(size) - most / (1 + half_size / size) * progress))

    def level(self, size: float, training: Floats) -> Floats:
        return self._law(self._values, size, training).clip(0, 1)


class SizeLaw:
    """Its interval comes from how far the law misses each size when it is fitted without that one."""

    def __init__(self, runs: Sequence[ModelSize]) -> None:
        self._fit, self._log_sizes = _Fit(runs), np.log(sorted({run.parameters for run in runs}))
        self.longest = max(float(run.curve.compute[-1]) for run in runs if run.curve)
        misses = []
        for run in runs:
            assert run.curve
            without = _Fit([each for each in runs if each.parameters != run.parameters])
            late = run.curve.compute >= _LATE * run.curve.compute[-1]
            misses.append(np.mean(without.level(run.parameters, run.curve.compute[late]) - run.curve.score[late]))
        self.left_out_error = float(np.sqrt(np.mean(np.square(misses))))

    def predict(self, size: float, training: Floats, measured: Curve | None = None) -> list[Estimate]:
        """Forecast a size after some amounts of training. As far as it has been `measured`, that is its level."""
        sizes, levels = self._log_sizes, self._fit.level(size, training)
        if measured is not None:
            is_covered = (measured.compute[0] <= training) & (training <= 1.001 * measured.compute[-1])
            levels = np.where(is_covered, np.interp(training, measured.compute, measured.score), levels)
        gaps_outside = max(sizes[0] - np.log(size), np.log(size) - sizes[-1]) / np.diff(sizes).mean()
        in_size = stdtrit(len(sizes), TAILS[1]) * max(self.left_out_error, DEFAULT_SEED_SPREAD)
        in_training = _WIDTH_PER_REACH * np.sqrt(np.log(np.maximum(training / self.longest, 1)))
        widths = np.hypot(in_size * max(gaps_outside, 1), in_training)
        return [
            Estimate(score=level, low=max(level - width, 0), high=min(level + width, 1))
            for level, width in zip(levels, widths, strict=True)
        ]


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
        amounts = np.array([training, budget / each.cost])
        levels = zip(amounts, law.predict(each.parameters, amounts, each.curve), strict=True)
        forecast, at_budget = (level if is_within_reach(amount, law.longest) else None for amount, level in levels)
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
        return None, f"the best size is unknown, since {UNTESTED}."
    (name, level), *others = sorted(known, key=lambda each: -each[1].score)
    choice = f"the best size is {name}, which should score {level}."
    if others and others[0][1].score > level.low:
        choice += f" That is too close to {others[0][0]} to be sure."
    if unknown := [each.name for each in forecasts if not each.at_budget]:
        choice += f" That leaves out {', '.join(unknown)}, for which the score is unknown, since {UNTESTED}."
    return name, choice
