"""What is sure enough to act on in a run that is still going.

A live run is judged again and again, so advice that is right nine times in ten would soon stop a healthy one.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Literal

from rlscale.components.core.units import compact
from rlscale.components.scaling.advice import Advice, advise
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.diagnosis import Diagnosed, diagnose
from rlscale.components.scaling.falls import has_surely_collapsed
from rlscale.components.scaling.forecast import TESTED_REACH
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.target import approach

AlertKind = Literal["collapse", "plateau", "target_out_of_reach", "target_reached"]
_SHARES_JUDGED = (1.0, 0.75, 0.5)
_FEWEST_POINTS = 20
# Many runs are flat through their warm-up, so one that has not yet gained is given longer.
_FEWEST_POINTS_WITH_NO_GAIN = 200


def alerts_for(
    curve: Curve, related: Sequence[RelatedRun] = (), target: float | None = None, horizon: float | None = None
) -> dict[AlertKind, str]:
    """Return a sentence for each alert that holds now. A target must be reached by the compute `horizon`."""
    end = curve.compute[-1]

    @cache
    def diagnosed_at(share: float) -> Diagnosed:
        return diagnose(curve.up_to(share * end), related)

    def advice_over_a_doubling(score: float | None) -> Iterator[Advice]:
        for diagnosed in map(diagnosed_at, _SHARES_JUDGED):
            course = approach(diagnosed, score) if diagnosed.forecaster and score is not None else None
            yield advise(diagnosed, course, horizon or TESTED_REACH * end)

    diagnoses = diagnosed_at(1.0).diagnoses
    if has_surely_collapsed(curve):
        return {"collapse": diagnoses["collapsed"]}
    alerts: dict[AlertKind, str] = {}
    is_long_enough = len(curve) >= (_FEWEST_POINTS_WITH_NO_GAIN if "no_gain" in diagnoses else _FEWEST_POINTS)
    if is_long_enough and all(each.action == "stop" for each in advice_over_a_doubling(None)):
        alerts["plateau"] = f"The run has shown no gain worth its compute from {compact(end / 2)} to {compact(end)}."
    if target is not None:
        opinions = advice_over_a_doubling(target)
        if (now := next(opinions)).has_reached_target:
            alerts["target_reached"] = now.reason
        elif is_long_enough and all(map(_is_out_of_reach, (now, *opinions))):
            alerts["target_out_of_reach"] = f"The target of {curve.units.of(target):g} is out of reach. {now.reason}"
    return alerts


def _is_out_of_reach(advice: Advice) -> bool:
    return advice.action == "stop" and not advice.has_reached_target


def firm_advice(advice: Advice, alerts: Collection[AlertKind]) -> Advice:
    """Hold back the advice to stop until an alert bears it out."""
    if advice.action == "continue" or alerts:
        return advice
    reason = f"There are grounds to stop, but they have not lasted long enough to act on. {advice.reason}"
    return advice.model_copy(update={"action": "continue", "reason": reason})
