"""Whether one run should go on, and when it will reach a target. `fit`, `watch`, the callback and a study all ask here.

A run is judged again and again, so advice that is right nine times in ten would soon stop a healthy one. Grounds to
stop therefore become an alert only once they have lasted, and the advice is to stop exactly when an alert holds.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.units import compact
from rlscale.components.scaling.curve import MIN_POINTS
from rlscale.components.scaling.diagnosis import Diagnosed, diagnose
from rlscale.components.scaling.estimate import Amount, Floats, first_crossing, percent, summarise_amount
from rlscale.components.scaling.forecast import TESTED_REACH, UNTESTED, Forecaster, is_within_reach

LEAST_GAIN_OF_A_DOUBLING = 0.01
_LEAST_CHANCE_OF_A_TARGET = 0.1
_REACHED = 0.9
_EARLIER_SHARES_JUDGED = (0.75, 0.5)
_FEWEST_POINTS = 20
# Many runs are flat through their warm-up, so one that has not yet gained is given longer.
_FEWEST_POINTS_WITH_NO_GAIN = 200

Action = Literal["continue", "stop"]
AlertKind = Literal["collapse", "plateau", "target_out_of_reach", "target_reached"]


class Target(BaseModel):
    score: float
    probability: float
    """The chance of reaching the score by the compute `within`."""
    within: float
    """The end of the tested reach."""
    compute: Amount
    """What is None is unknown: it comes after `within`, if ever."""
    money: Amount | None = None
    """What one seed has cost by then, from its start, if there is a price."""
    has_ground: bool
    """False for a run that has never scored and follows no related run. Its probability of 0 is then no estimate."""


@dataclass(frozen=True)
class Approach:
    """The chance that a run has reached a score, at each compute of a rising grid."""

    score: float
    grid: Floats
    chance: Floats
    has_ground: bool

    def chance_by(self, compute: float) -> float:
        return float(np.interp(compute, self.grid, self.chance))

    def compute_needed(self, ranks: Floats) -> Floats:
        """Return quantiles of the compute that the score takes, with infinity for beyond the grid."""
        return first_crossing(self.grid, self.chance - ranks[:, None])

    def summary(self) -> Target:
        needed = summarise_amount(self.compute_needed(np.linspace(0, 1, 1001)))
        return Target(
            score=self.score,
            probability=round(self.chance[-1], 3),
            within=self.grid[-1],
            compute=needed,
            has_ground=self.has_ground,
        )


def approach(diagnosed: Diagnosed, score: float, reach: float = TESTED_REACH) -> Approach:
    """Follow a run's chance of reaching a score, up to `reach` times its compute."""
    assert diagnosed.forecaster
    forecaster, trend = diagnosed.forecaster, diagnosed.forecaster.trend
    grid = trend.grid(reach)
    if score <= 0 or score > trend.curve.top:
        return Approach(score, grid, np.full(len(grid), float(score <= 0)), has_ground=True)
    chance = 1 - forecaster.mixture(grid).chance_below(np.full((len(grid), 1), score))[:, 0]
    # The forecast of a run that has never scored is the prior alone, so only what related runs showed counts.
    ground = forecaster.borrowed_share(grid[-1]) if trend.never_scored else 1
    return Approach(score, grid, np.maximum.accumulate(ground * chance), has_ground=ground > 0)


class Advice(BaseModel):
    action: Action
    reason: str
    alerts: dict[AlertKind, str] = {}
    """A sentence for each thing that is sure enough to stop the run for."""
    has_grounds_to_stop: bool = False
    """Whether the latest fit speaks against going on, even if that has not lasted."""
    doubling_gain: float | None = None
    """The forecast at twice the compute, less the level now."""
    target_probability: float | None = None
    """The chance of reaching the target by the horizon. None if that is past the tested reach."""
    has_reached_target: bool = False


@dataclass(frozen=True)
class _Opinion:
    """What one fit says of a run, with no regard to what was said before."""

    reason: str
    grounds: set[AlertKind]
    doubling_gain: float | None = None
    target_probability: float | None = None


def advise(diagnosed: Diagnosed, target: float | None = None, horizon: float | None = None) -> Advice:
    """Judge a fitted curve by what a doubling gains, or by its chance of reaching a target by the compute `horizon`."""
    if (forecaster := diagnosed.forecaster) is None:
        return Advice(action="continue", reason=f"It is too early to say: advice needs {MIN_POINTS} points.")
    curve = forecaster.trend.curve
    end = curve.compute[-1]
    horizon = TESTED_REACH * end if horizon is None else max(horizon, end)
    now = _opinion(diagnosed, target, horizon, end)
    fewest = _FEWEST_POINTS_WITH_NO_GAIN if "no_gain" in diagnosed.diagnoses else _FEWEST_POINTS

    @cache
    def grounds_at(share: float) -> set[AlertKind]:
        # An earlier opinion is never shown and can only hold an alert back, so it may look as far as this one.
        earlier = diagnose(curve.up_to(share * end), forecaster.related)
        return _opinion(earlier, target, horizon, end).grounds

    def has_lasted(kind: AlertKind) -> bool:
        if kind not in now.grounds or len(curve) < fewest:
            return False
        return all(kind in grounds_at(share) for share in _EARLIER_SHARES_JUDGED)

    # A run that may still reach its target goes on, however little a doubling gains.
    has_grounds = bool(now.grounds if target is None else now.grounds - {"plateau"})
    alerts: dict[AlertKind, str] = {}
    if "collapsed" in diagnosed.diagnoses:
        alerts["collapse"] = diagnosed.diagnoses["collapsed"]
    elif has_grounds:
        if has_lasted("plateau"):
            span = f"from {compact(end / 2)} to {compact(end)}"
            alerts["plateau"] = f"The run has shown no gain worth its compute {span}."
        if "target_reached" in now.grounds:
            alerts["target_reached"] = now.reason
        elif target is not None and has_lasted("target_out_of_reach"):
            alerts["target_out_of_reach"] = f"The target of {curve.units.of(target):g} is out of reach. {now.reason}"

    reason = now.reason
    if has_grounds and not alerts:
        doubt = f"acting on them takes {fewest} points" if len(curve) < fewest else "they have not lasted long enough"
        reason = f"There are grounds to stop, but {doubt}. {reason}"
    return Advice(
        action="stop" if alerts else "continue",
        reason=reason,
        alerts=alerts,
        has_grounds_to_stop=has_grounds,
        doubling_gain=now.doubling_gain,
        target_probability=now.target_probability,
        has_reached_target="target_reached" in now.grounds,
    )


def _opinion(diagnosed: Diagnosed, target: float | None, horizon: float, so_far: float) -> _Opinion:
    """Judge the fit of a run that has come `so_far`, or the fit of its beginning."""
    if (forecaster := diagnosed.forecaster) is None:
        return _Opinion("There are too few points.", set())
    end, units = forecaster.trend.curve.compute[-1], forecaster.trend.curve.units
    level, doubled = forecaster.band(np.array([forecaster.trend.end, 2 * end]))[0]
    gain, setback = doubled - level, _setback(diagnosed, forecaster)
    grounds: set[AlertKind] = {"plateau"} if setback or gain < LEAST_GAIN_OF_A_DOUBLING else set()
    if target is None:
        reason = f"Doubling the compute to {compact(2 * end)} should change the score by {gain * units.width:+.3f}"
        if grounds:
            least = LEAST_GAIN_OF_A_DOUBLING * units.width
            reason += f", which is less than the {least:+g} that would make it worthwhile"
        return _Opinion(setback or f"{reason}.", grounds, gain)

    course, score = approach(diagnosed, target, TESTED_REACH * so_far / end), f"{units.of(target):g}"
    chance = course.chance_by(horizon)
    if course.chance_by(end) >= _REACHED:
        reason = f"The run has already reached {score}. {setback}".strip()
        return _Opinion(reason, grounds | {"target_reached"}, gain, chance)
    if target > (top := forecaster.trend.curve.top):
        reason = f"{score} is above the ceiling of {units.of(top):g}."
        return _Opinion(reason, grounds | {"target_out_of_reach"}, gain, chance)
    is_tested = is_within_reach(horizon, so_far)
    if setback or (is_tested and chance < _LEAST_CHANCE_OF_A_TARGET):
        grounds.add("target_out_of_reach")
    reason = f"The chance of reaching {score} by {compact(min(horizon, course.grid[-1]))} is {percent(chance)}."
    if not is_tested:
        reason += f" By {compact(horizon)} it is unknown, since {UNTESTED}."
    return _Opinion(setback or reason, grounds, gain, chance if is_tested else None)


def _setback(diagnosed: Diagnosed, forecaster: Forecaster) -> str:
    """Name what makes more of the same training pointless, if anything does."""
    trend = forecaster.trend
    if trend.fall:
        what = "collapsed" if "collapsed" in diagnosed.diagnoses else "peaked"
        return f"The run has {what}. Go back to a checkpoint near {compact(trend.fall.peak_compute)}."
    if trend.never_scored and forecaster.borrowed_share(2 * trend.end) < 0.5:
        return "The run has never scored, so it has nothing to learn from. Check the reward, or use easier problems."
    return ""
