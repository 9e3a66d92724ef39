"""Forecasts for one run, as they are made, and as they are stored to be checked once they have come due.

A run follows its own trend, collapses, or does what a related run did. benchmarks/forecasts chooses the settings on
real curves, and docs/forecasts.md explains the model and how well it does.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.records import Record
from rlscale.components.core.units import first_few
from rlscale.components.scaling.curve import MIN_POINTS, Curve, bin_curve, last_tenth
from rlscale.components.scaling.estimate import TAILS, Estimate, Floats, interpolate
from rlscale.components.scaling.misses import T_TAIL, LearnedWidth, factor_for, size_of_miss
from rlscale.components.scaling.related import LOG_SPEEDS, SAME_SPEED, Matches, RelatedRun, match_runs
from rlscale.components.scaling.trend import SMALL_SCORE, OwnSigns, Trend

_HALVINGS = 22

# After a collapse, a run keeps this share of its level, give or take the second.
_KEPT, _KEPT_WIDTH = 0.4, 0.45
# A last point that was left out as an outlier may be where a collapse starts, so part of its drop counts as lost.
_DOUBTED_DROP_COUNTS = 1 / 3
_CLEAR_CLIMB = 0.05
# The last problems are the hardest, so without a related run to show it, no run is expected to gain all that is left.
_MOST_OF_THE_HEADROOM = 0.9
_HIGHEST_MIDDLE = 0.998

# A related run with no stored forecast is forecast from one of these shares of it. Each takes a fit.
_SHARES_SHOWN = (0.5, 0.25, 0.1)
_MOST_RUNS_FITTED = 24
_MOST_OWN_MISSES = 3
_MISSES_BY_RUN_AND_SHARE: dict[tuple[bytes, float], float] = {}

METHOD = "mixture-2"
_METHODS_WITH_THESE_WIDTHS = ("mixture-1", METHOD)
TESTED_REACH = 10
# A tier ends on a whole step, and many logs count their steps from 0.
_ROUNDING_OF_STEPS = 1.05
UNTESTED = f"forecasts have been tested only up to {TESTED_REACH} times the compute so far"
_LEAST_WEIGHT_NAMED = 0.05
_MOST_NAMED_IN_WORDS = 5

# Eight to a doubling, up to a million times the compute.
_REACHES = 2 ** (np.arange(8 * 20 + 1) / 8)
_MOST_POINTS_OF_AN_INPUT = 500


def is_within_reach(compute: float, so_far: float) -> bool:
    """Say whether forecasts have been tested as far ahead as this. Further on, nothing is shown."""
    return bool(compute <= _ROUNDING_OF_STEPS * TESTED_REACH * so_far)


@dataclass(frozen=True)
class Mixture:
    """Holds one forecast in each row, as arrays [row, part]. Mass below 0 or above `top` counts as lying there.

    Each part follows Student's t with 4 degrees of freedom.
    """

    weight: Floats
    centre: Floats
    below: Floats
    """How far a part's 5th percentile lies below its centre."""
    above: Floats
    top: Floats | float = 1.0
    """[row, 1]"""

    def chance_below(self, scores: Floats) -> Floats:
        """Evaluate the distribution function at scores given as [row, score]."""
        distance = scores[:, :, None] - self.centre[:, None]
        t = T_TAIL * distance / np.where(distance < 0, self.below[:, None], self.above[:, None])
        square = t * t + 4
        return np.asarray(0.5 + np.einsum("rsp,rp->rs", t * (square + 2) / (square * np.sqrt(square)), self.weight) / 2)

    def quantiles(self, chances: Sequence[float] | Floats) -> Floats:
        """Return the scores [row, chance] that the forecasts fall below with these chances."""
        return np.asarray(np.clip(self.unbounded_quantiles(chances), 0, self.top))

    def unbounded_quantiles(self, chances: Sequence[float] | Floats) -> Floats:
        scores, step = np.full((len(self.weight), len(chances)), 0.5), 2.0
        for _ in range(_HALVINGS):
            step /= 2
            scores += np.where(self.chance_below(scores) < chances, step, -step)
        return scores

    def sizes_of_misses(self, scores: Sequence[float] | Floats) -> list[float]:
        bands = self.unbounded_quantiles([0.5, *TAILS])
        forecasts = (Estimate(score=median, low=low, high=high) for median, low, high in bands)
        return list(map(size_of_miss, forecasts, scores))


def in_quadrature(*widths: Floats | float) -> Floats:
    """Combine independent widths. The result is never quite 0, so that it can divide."""
    return np.asarray(np.sqrt(sum(np.square(width) for width in widths) + 1e-8))


@dataclass(frozen=True)
class CollapseSettings:
    odds: float = 0.08
    """Of a collapse, for a run that is at its best."""
    per_share_lost: float = 6.26
    """What the log odds gain with the share of its best level that a run has lost."""
    runs_worth: float = 3.9
    """The run's own signs count as much as this many related runs."""
    usual_share: float = 0.052
    """Related runs raise the odds if more than this share of them collapsed, and otherwise lower them."""


@dataclass(frozen=True)
class OwnSettings:
    """Each width is that of one side of a 90% interval. The first four are for a factor of e in compute."""

    below_per_level: float = 0.08
    above_per_headroom: float = 0.202
    per_drift: float = 1.15
    per_fall: float = 0.55
    below_per_gain: float = 1.08
    above_per_trend_doubt: float = 2.33
    optimism: float = 0.104
    """The share of the trend's upward doubt that joins the gain, since real runs slow down later than sigmoids."""
    collapse_weight: float = 0.49
    """The share of the collapse risk that is a sudden fall, beyond what the widths allow for."""


@dataclass(frozen=True)
class RelatedSettings:
    least_tolerance: float = 0.0084
    """A mismatch matters beyond this, the doubt in the run's level, and a share of its climb."""
    tolerance_per_climb: float = 0.09
    sharpness: float = 4.5
    """How fast a related run's weight falls with its mismatch."""
    speed_precision: float = 4.6
    """How fast it falls with the square of its log speed."""
    start_tolerance: float = 0.074
    """Runs that start much further apart than this are not the same kind of run."""
    odds: float = 50.0
    """Of following related runs rather than the run's own trend, for one perfect match."""
    match_power: float = 0.43
    """The odds go as this power of the runs' summed match."""
    kinship_power: float = 4.8
    """And as this power of how alike the runs are as a set."""
    closing: float = 0.47
    """The rate, in log compute, at which the gap to a related run closes."""
    width: float = 0.035
    """One side of the interval around a related run's course, for a factor of e in compute."""
    width_per_gain: float = 0.189


@dataclass(frozen=True)
class ForecastSettings:
    collapse: CollapseSettings = CollapseSettings()
    own: OwnSettings = OwnSettings()
    related: RelatedSettings = RelatedSettings()
    spread_between_labs: float = 0.8
    """The standard deviation of the logarithm of how far a lab's forecasts miss."""


def collapse_risk(own: OwnSigns, matches: Matches | None, settings: ForecastSettings) -> Floats:
    """Return the chance that the run is collapsed at each compute."""
    lost = np.maximum(own.lost, _DOUBTED_DROP_COUNTS * own.doubted_drop / (own.level + SMALL_SCORE))
    odds = settings.collapse.odds * np.exp(settings.collapse.per_share_lost * lost)
    if matches:
        seen = _kinship(own, matches, settings.related)[:, 0] * matches.covered[:, :, SAME_SPEED]
        worth, collapses = settings.collapse.runs_worth, (seen * matches.collapsed[:, :, SAME_SPEED]).sum(axis=1)
        odds = odds * (worth + collapses / settings.collapse.usual_share) / (worth + seen.sum(axis=1))
    else:
        odds = odds * own.scored
    # On real curves the risk is no higher at ten times the compute than at twice, so it grows only until then.
    arrived = np.minimum(own.reach / np.log(1.9), 1)
    return np.asarray(arrived * odds / (1 + odds) + (1 - arrived) * own.collapsed)


def forecast_mixture(own: OwnSigns, matches: Matches | None, settings: ForecastSettings) -> Mixture:
    """Combine the parts: first the run's own trend, then its collapse, then each related run at each speed."""
    parts = _own_parts(own, settings)
    if matches:
        parts = np.concatenate([parts, _borrowed_parts(own, matches, settings.related)], axis=2)
    weight, centre, below, above = parts
    centre = np.minimum(centre, (own.top * np.where(own.reach > 0, _HIGHEST_MIDDLE, 1))[:, None])
    noise = np.hypot(own.measurement, own.stage_doubt)[:, None]
    weight = weight / weight.sum(axis=1, keepdims=True)
    return Mixture(weight, centre, np.hypot(below, noise), np.hypot(above, noise), own.top[:, None])


def allowed_factor(own: OwnSigns, factor: Floats | float) -> Floats:
    """Keep a run that has fallen or dipped from narrower intervals, since the calm of others says nothing of it."""
    return np.where((own.fall > 0) | (own.doubted_drop > 0), np.maximum(factor, 1), factor)


def stretched(mixture: Mixture, own: OwnSigns, factor: Floats) -> Mixture:
    """Stretch each forecast about its median. The doubt in the present level, in an evaluation and in a stage stays."""
    factor, median = factor[:, None], mixture.unbounded_quantiles([0.5])

    def side(width: Floats, level_doubt: Floats) -> Floats:
        stays = level_doubt**2 + own.measurement**2 + own.stage_doubt**2
        stretches = np.maximum(width**2 - stays[:, None], 0)
        return np.asarray(np.sqrt(width**2 + (factor**2 - 1) * stretches))

    below, above = side(mixture.below, own.level_below), side(mixture.above, own.level_above)
    result = replace(mixture, centre=median + factor * (mixture.centre - median), below=below, above=above)
    return replace(result, centre=result.centre + median - result.unbounded_quantiles([0.5]))


def _own_parts(own: OwnSigns, settings: ForecastSettings) -> Floats:
    """Return [(weight, centre, below, above), row, part] for the trend and for a collapse."""
    s, root = settings.own, np.sqrt(own.reach)
    unrest = root * in_quadrature(s.per_drift * own.drift, s.per_fall * own.fall)
    gain = own.scored * (own.gain + s.optimism * own.gain_above)
    # A doubted point widens the interval, and must not move the forecast itself.
    undoubted = replace(own, doubted_drop=0 * own.doubted_drop)
    doubted = own.doubted_drop * np.minimum(root, 1)
    below = in_quadrature(
        own.level_below, s.below_per_gain * gain, root * s.below_per_level * own.level, unrest, doubted
    )
    headroom = own.top - own.level
    above = in_quadrature(
        own.level_above, s.above_per_trend_doubt * own.gain_above, root * s.above_per_headroom * headroom, unrest
    )
    sudden = min(s.collapse_weight, 1) * collapse_risk(undoubted, None, settings) * (1 - own.collapsed)
    kept_width = in_quadrature(_KEPT_WIDTH * own.level, 0.01)
    trend = [1 - sudden, own.level + _levelled_off(gain, _MOST_OF_THE_HEADROOM * headroom), below, above]
    return np.stack([trend, [sudden, _KEPT * own.level, kept_width, kept_width]], axis=2)


def _levelled_off(gain: Floats, most: Floats) -> Floats:
    """Leave a small gain as it is, and bend a large one so that it stays under the most."""
    return np.asarray(gain / (1 + (np.maximum(gain, 0) / (most + 1e-9)) ** 4) ** 0.25)


def _borrowed_parts(own: OwnSigns, matches: Matches, s: RelatedSettings) -> Floats:
    """Return [(weight, centre, below, above), row, part], with weights as odds against the run's own parts."""
    level, doubt, reach, gain, drift, climb = (
        each[:, None, None]
        for each in (own.level, own.level_above, own.reach, own.scored * own.gain, own.drift, own.climb)
    )
    gap = level - matches.level
    tolerance = in_quadrature(s.least_tolerance, doubt, s.tolerance_per_climb * climb)
    fit = (1 + (matches.mismatch**2 + gap**2 / 2) / tolerance**2) ** -s.sharpness
    speed_prior = np.exp(-s.speed_precision * LOG_SPEEDS**2)
    weight = speed_prior / speed_prior.sum() * matches.covered * fit * (reach > 0)
    total = weight.sum(axis=(1, 2), keepdims=True) + 1e-300
    # One run that matches a clear climb closely is no accident, however many others do not match.
    clear_climb = climb**2 / (climb**2 + _CLEAR_CLIMB**2 + (4 * doubt) ** 2)
    best_fit = (matches.counts * fit).max(axis=(1, 2), keepdims=True)
    kinship = 1 - (1 - _kinship(own, matches, s)) * (1 - clear_climb * best_fit)
    weight = weight / total * s.odds * total**s.match_power * kinship**s.kinship_power
    # Where a related run ended short of the compute, the run's own trend supplies the rest.
    closed = -np.expm1(-s.closing * kinship**2 * reach * matches.covered)
    centre = level + matches.gain - closed * gap + (1 - matches.covered) * gain
    highest = level + _MOST_OF_THE_HEADROOM * (own.top[:, None, None] - level)
    centre = np.minimum(centre, np.maximum(highest, matches.level + matches.gain))
    uncovered = (1 - matches.covered) * in_quadrature(own.gain_above[:, None, None], gain, 0.1 * np.sqrt(reach))
    width = in_quadrature(
        doubt,
        np.sqrt(reach) * in_quadrature(s.width, 0.7 * drift),
        s.width_per_gain * matches.gain,
        matches.mismatch * np.minimum(reach / np.log(1.5), 1),
        uncovered,
    )
    return np.stack([weight, centre, width, width]).reshape(4, len(level), -1)


def _kinship(own: OwnSigns, matches: Matches, s: RelatedSettings) -> Floats:
    """Judge from 0 to 1 whether the runs as a set are related at all, since among many one will match by luck."""
    tolerance = in_quadrature(s.start_tolerance, own.level_above[:, None, None])
    alike = matches.counts / (1 + (matches.start_gap**2 + matches.mismatch**2 / 10) / tolerance**2)
    return np.asarray(alike.sum(axis=(1, 2), keepdims=True) / (matches.counts.sum(axis=(1, 2), keepdims=True) + 1e-9))


def cuts_to_check(related: Sequence[RelatedRun], so_far: float) -> list[tuple[RelatedRun, float]]:
    """Pair related runs with the share of each to forecast its end from, which is about as far as this run has come."""
    cuts = []
    for run in related:
        compute, end = run.curve.compute, run.curve.compute[-1]
        shares = np.array([share for share in _SHARES_SHOWN if np.sum(compute <= share * end) >= MIN_POINTS])
        if len(shares):
            cuts.append((run, float(shares[abs(np.log(shares * end / so_far)).argmin()])))
    return cuts[:_MOST_RUNS_FITTED]


def _miss_from(run: RelatedRun, share: float) -> float:
    if (key := (run.fingerprint, share)) not in _MISSES_BY_RUN_AND_SHARE:
        curve = Curve(run.curve.compute, run.curve.score, run.curve.sampling_error)
        compute, truth = last_tenth(curve)
        own = Trend(curve.up_to(share * curve.compute[-1])).signs(np.array([compute]))
        [_MISSES_BY_RUN_AND_SHARE[key]] = forecast_mixture(own, None, ForecastSettings()).sizes_of_misses([truth])
    return _MISSES_BY_RUN_AND_SHARE[key]


class LeanedOn(BaseModel):
    name: str
    weight: float
    """The share of the forecast that follows this related run."""
    speed: float
    """How many times as fast as that run this one seems to be."""


class Forecaster:
    def __init__(self, trend: Trend, related: Sequence[RelatedRun] = ()) -> None:
        self.trend = trend
        self.related = [run for run in related if run.can_inform(trend.curve)]
        self._with_misses = [run.curve for run in related if run.curve.misses]

    @cached_property
    def width(self) -> LearnedWidth:
        """Learn from the run's latest forecasts that came due, and from each other run's most like this one."""
        curve = self.trend.curve
        end = curve.compute[-1]
        latest = sorted(curve.misses, key=lambda miss: miss.due)[-_MOST_OWN_MISSES * curve.seeds :]
        nearest = [min(other.misses, key=lambda miss: abs(np.log(miss.start / end))) for other in self._with_misses]
        sizes = [miss.size for miss in latest + nearest]
        unchecked = [run for run in self.related if not run.curve.misses]
        sizes += [_miss_from(*cut) for cut in cuts_to_check(unchecked, end)]
        if not sizes:
            return LearnedWidth()
        factor = factor_for(sizes, ForecastSettings().spread_between_labs)
        [factor] = allowed_factor(self.trend.signs(np.array([end])), factor)
        return LearnedWidth(factor=round(factor, 2), cases=len(sizes))

    def matches(self, compute: Floats) -> Matches | None:
        span = (float(self.trend.kept.compute[0]), self.trend.end)
        return match_runs(self.trend.smoothed, span, self.related, compute) if self.related else None

    def mixture(self, compute: Floats) -> Mixture:
        own = self.trend.signs(compute)
        usual = forecast_mixture(own, self.matches(compute), ForecastSettings())
        return usual if self.width.factor == 1 else stretched(usual, own, np.array([self.width.factor]))

    def band(self, compute: Floats) -> Floats:
        """Return the forecast as [(median, low, high), compute]."""
        return self.mixture(compute).quantiles([0.5, *TAILS]).T

    def predict(self, compute: Floats) -> list[Estimate]:
        return [Estimate(score=score, low=low, high=high) for score, low, high in self.band(compute).T]

    def collapse_risk(self, compute: Floats) -> Floats:
        return collapse_risk(self.trend.signs(compute), self.matches(compute), ForecastSettings())

    def leaned_on(self, compute: float) -> list[LeanedOn]:
        """List the related runs that matter to the forecast at a compute, the weightiest first."""
        if not self.related:
            return []
        parts = len(self.related) * len(LOG_SPEEDS)
        weights = self.mixture(np.array([compute])).weight[0, -parts:].reshape(len(self.related), -1)
        # Many runs may share the weight, so each is judged beside the weightiest.
        shares = weights.sum(axis=1)
        named = [
            LeanedOn(name=run.name, weight=share, speed=np.exp(np.average(LOG_SPEEDS, weights=weight)))
            for run, share, weight in zip(self.related, shares, weights, strict=True)
            if shares.sum() >= _LEAST_WEIGHT_NAMED and share >= _LEAST_WEIGHT_NAMED * shares.max()
        ]
        return sorted(named, key=lambda each: -each.weight)

    def borrowed_share(self, compute: float) -> float:
        """Return the share of the forecast at a compute that follows the runs that it leans on."""
        return sum(each.weight for each in self.leaned_on(compute))


def describe_leaning(leaned_on: Sequence[LeanedOn]) -> str:
    shares = first_few([f"{each.name} ({each.weight:.0%})" for each in leaned_on], _MOST_NAMED_IN_WORDS)
    return f"The forecast leans on these related runs, each with its weight: {shares}."


class InputCurve(Record):
    """A curve as a forecast saw it. A long one is averaged in bins."""

    name: str = ""
    compute: list[float] = []
    scores: list[float] = []
    errors: list[float] = []
    """The scores' sampling errors, where they are known."""


class CheckedForecast(BaseModel):
    from_compute: float
    compute: float
    forecast: Estimate
    score: float | None
    """What was measured at `compute`, once it has come due."""
    forecast_held: bool | None


class StoredForecast(Record):
    """It is stored before what it predicts, and is never rewritten."""

    time: float
    method: str
    from_step: int
    """The step of the last point. A log's points are counted in its place."""
    own: InputCurve
    related: list[InputCurve]
    """These are lined up with the run's own compute."""
    compute: list[float]
    scores: list[Estimate]
    """The score that should be measured at each of `compute`."""
    width: LearnedWidth = LearnedWidth()

    def at(self, compute: float) -> Estimate | None:
        return interpolate(compute, self.compute, self.scores)

    def check(self, compute: float, score: float | None) -> CheckedForecast | None:
        """Set the forecast at a compute beside the score there, if any. Beyond the forecast's reach there is none."""
        if (level := self.at(compute)) is None:
            return None
        held = None if score is None else level.low <= score <= level.high
        return CheckedForecast(
            from_compute=self.compute[0], compute=compute, forecast=level, score=score, forecast_held=held
        )

    def size_of_miss(self, compute: float, score: float) -> float | None:
        """Measure a miss against the usual interval. It is None if it says nothing of today's forecasts."""
        is_alike = self.method in _METHODS_WITH_THESE_WIDTHS and is_within_reach(compute, self.compute[0])
        level = self.at(compute) if is_alike else None
        return self.width.factor * size_of_miss(level, score) if level else None


def make_forecast(curve: Curve, related: Sequence[RelatedRun], from_step: int) -> StoredForecast:
    """Forecast a curve from its last point on."""
    forecaster = Forecaster(Trend(curve), related)
    ahead = curve.compute[-1] * _REACHES
    return StoredForecast(
        time=time.time(),
        method=METHOD,
        from_step=from_step,
        own=_as_input(curve),
        related=[_as_input(run.curve, run.name) for run in forecaster.related],
        compute=ahead.tolist(),
        scores=forecaster.predict(ahead),
        width=forecaster.width,
    )


def _as_input(curve: Curve, name: str = "") -> InputCurve:
    bins = bin_curve(curve, _MOST_POINTS_OF_AN_INPUT)
    errors = [] if curve.sampling_error is None else bins.mean(curve.sampling_error).tolist()
    return InputCurve(name=name, compute=bins.mean(curve.compute).tolist(), scores=bins.score.tolist(), errors=errors)
