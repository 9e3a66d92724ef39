"""What a curve can and cannot tell, in words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.estimate import Estimate, ScoreRange
from rlscale.components.scaling.forecast import UNTESTED, Forecaster, is_within_reach
from rlscale.components.scaling.level import Fall, has_surely_collapsed
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.sigmoid import Sigmoid, fit_sigmoid
from rlscale.components.scaling.trend import Trend

_LATE_START = 0.2

Kind = Literal[
    "too_few_points",
    "no_gain",
    "peaked",
    "collapsed",
    "dipped",
    "outlier",
    "ceiling_not_identified",
    "start_missing",
    "untested_reach",
    "staged",
]


@dataclass(frozen=True)
class Diagnosed:
    """A curve's fits, with the numbers that its diagnoses rule out left as None."""

    forecaster: Forecaster | None
    diagnoses: dict[Kind, str]

    @property
    def rose(self) -> bool:
        return not self.diagnoses.keys() & {"too_few_points", "no_gain", "peaked", "collapsed"}

    @property
    def is_down(self) -> bool:
        """Whether the run has collapsed or may be collapsing, so that no forecast or chance of it is fit to act on."""
        trend = self.forecaster.trend if self.forecaster else None
        return bool(trend and (trend.has_fallen_deep or trend.has_just_dropped))

    @property
    def sigmoid(self) -> Sigmoid | None:
        return fit_sigmoid(self.forecaster.trend.fitted) if self.forecaster and self.rose else None

    @property
    def ceiling(self) -> Estimate | None:
        if self.forecaster and self.rose and self.forecaster.trend.ceiling_is_identified:
            return self.forecaster.trend.ceiling
        return None


def diagnose(curve: Curve, related: Sequence[RelatedRun] = ()) -> Diagnosed:
    """Fit a curve, and say what it does not allow, such as a ceiling."""
    if len(curve) < MIN_POINTS:
        message = f"Too few points: a forecast needs {MIN_POINTS}, and this curve has {count_of(len(curve), 'point')}."
        return Diagnosed(None, {"too_few_points": message})
    trend = Trend(curve)
    diagnoses = _course(trend)
    outliers = trend.outliers[:-1] if trend.has_just_dropped else trend.outliers
    if len(outliers):
        points = ", ".join(f"{curve.units.of(curve.score[i]):.3f} at {compact(curve.compute[i])}" for i in outliers)
        doubt = " If the next is as low, the run has fallen." if outliers[-1] == len(curve) - 1 else ""
        diagnoses["outlier"] = f"Left out as an outlier: {points}. A failed evaluation can cause that.{doubt}"
    if curve.compute[0] > _LATE_START * curve.compute[-1]:
        diagnoses["start_missing"] = (
            f"The start is missing: the first point is {curve.compute[0] / curve.compute[-1]:.0%} of the way "
            "through the run, so the starting score and the midpoint are guesses."
        )
    if trend.unseen_stages:
        diagnoses["staged"] = (
            f"The settings change at {', '.join(map(compact, trend.unseen_stages))}, and too few points show what "
            "follows, so forecasts past that are wider."
        )
    return Diagnosed(Forecaster(trend, related), diagnoses)


def check_reach(curve: Curve, compute: float) -> dict[Kind, str]:
    if is_within_reach(compute, curve.compute[-1]):
        return {}
    return {"untested_reach": f"The score at {compact(compute)} is unknown, since {UNTESTED}."}


def _course(trend: Trend) -> dict[Kind, str]:
    if fallen := _fall_in_words(trend):
        return fallen
    diagnoses: dict[Kind, str] = {}
    if dip := trend.dip:
        span = _span(dip, trend.curve.units)
        diagnoses["dipped"] = f"The run dipped, {span} near {compact(dip.low_compute)}, and has been climbing since."
    elif trend.never_scored:
        return {"no_gain": "The run has never scored, so its own points give no ground for a ceiling or a target."}
    elif not trend.has_gained:
        return {"no_gain": "No gain stands out from the noise, so there is no curve to fit and no ceiling to give."}
    if not trend.ceiling_is_identified:
        diagnoses["ceiling_not_identified"] = f"The ceiling is not identified yet: {_why_no_ceiling(trend)}."
    return diagnoses


def _fall_in_words(trend: Trend) -> dict[Kind, str]:
    units, too_soon = trend.curve.units, "It is too soon to call that a collapse."
    if fall := trend.fall:
        span = _span(fall, units)
        if has_surely_collapsed(trend.curve):
            when = compact(fall.halfway_compute)
            return {"collapsed": f"The run collapsed near {when}, {span}. It has no ceiling."}
        outlook = too_soon if trend.has_fallen_deep else "More of the same training may do harm."
        return {"peaked": f"The run has peaked: its level fell {span}. {outlook}"}
    if trend.has_just_dropped:
        before, last = (units.of(score) for score in trend.curve.score[-2:])
        return {"peaked": f"The score fell from {before:.3f} to {last:.3f} at the last checkpoint. {too_soon}"}
    return {}


def _span(fall: Fall, units: ScoreRange) -> str:
    return f"from {units.of(fall.peak):.3f} near {compact(fall.peak_compute)} to {units.of(fall.low):.3f}"


def _why_no_ceiling(trend: Trend) -> str:
    if trend.unseen_stages:
        return "a stage may yet move it"
    if trend.has_bent:
        return "the run has slowed, but not for long enough to rule out a further climb"
    return "no levelling off stands out from the noise"
