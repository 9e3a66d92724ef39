"""What a curve can and cannot tell, in words."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.estimate import Estimate
from rlscale.components.scaling.forecast import Forecaster
from rlscale.components.scaling.sigmoid import Sigmoid, fit_sigmoid

TESTED_REACH = 10
_SURE = 0.95
_LEAST_GAIN = 0.005
_COLLAPSE_SHARE = 0.3
_LATE_START = 0.2

Kind = Literal[
    "too_few_points", "no_gain", "peaked", "collapsed", "ceiling_not_identified", "start_missing", "untested_reach"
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
    def sigmoid(self) -> Sigmoid | None:
        return fit_sigmoid(self.forecaster.curve) if self.forecaster and self.rose else None

    @property
    def ceiling(self) -> Estimate | None:
        identified = self.forecaster and self.rose and self.forecaster.ceiling_is_identified
        return self.forecaster.ceiling if self.forecaster and identified else None


def diagnose(curve: Curve) -> Diagnosed:
    """Fit a curve, and say what it does not allow, such as a ceiling."""
    if len(curve) < MIN_POINTS:
        message = f"Too few points: a forecast needs {MIN_POINTS}, and this curve has {count_of(len(curve), 'point')}."
        return Diagnosed(None, {"too_few_points": message})
    forecaster = Forecaster(curve)
    diagnoses = _course(forecaster)
    if curve.compute[0] > _LATE_START * curve.compute[-1]:
        diagnoses["start_missing"] = (
            f"The start is missing: the first point is {curve.compute[0] / curve.compute[-1]:.0%} of the way "
            "through the run, so the starting score and the midpoint are guesses."
        )
    return Diagnosed(forecaster, diagnoses)


def check_reach(curve: Curve, compute: float) -> dict[Kind, str]:
    reach = compute / curve.compute[-1]
    if reach <= TESTED_REACH * 1.001:
        return {}
    return {
        "untested_reach": f"The reach is beyond what has been tested: {compact(compute)} is {compact(reach)} times "
        f"the compute so far, and forecasts have been checked up to {TESTED_REACH} times."
    }


def _course(forecaster: Forecaster) -> dict[Kind, str]:
    if fall := forecaster.fall:
        span = f"from {fall.peak:.3f} near {compact(fall.peak_compute)} to {fall.last:.3f}"
        if fall.last < (1 - _COLLAPSE_SHARE) * fall.peak:
            return {"collapsed": f"The run has collapsed, {span}. It has no ceiling, and no recovery is forecast."}
        return {"peaked": f"The run has peaked: its level fell {span}. More of the same training may do harm."}
    if np.mean(forecaster.past[:, -1] - forecaster.past[:, 0] > _LEAST_GAIN) < _SURE:
        return {"no_gain": "No gain stands out from the noise, so there is no curve to fit and no ceiling to give."}
    if not forecaster.ceiling_is_identified:
        return {
            "ceiling_not_identified": "The ceiling is not identified yet: the points allow anything from "
            f"{forecaster.ceiling.low:.2f} to {forecaster.ceiling.high:.2f}."
        }
    return {}
