"""The result of `rlscale fit`."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field

from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.diagnosis import TESTED_REACH, Diagnosed, Kind, check_reach
from rlscale.components.scaling.estimate import Estimate
from rlscale.components.scaling.forecast import Target
from rlscale.components.scaling.sigmoid import Sigmoid


class LevelAt(Estimate):
    compute: float


class Point(BaseModel):
    compute: float
    score: float


class Fit(BaseModel):
    format: str = ""
    x: str = "compute"
    y: str = "score"
    points: int
    first: Point
    last: Point
    seeds: int
    sigmoid: Sigmoid | None
    """The least-squares fit, for comparison with ScaleRL. None unless the run rose."""
    ceiling: Estimate | None
    """None unless it is identified."""
    forecast: list[LevelAt]
    target: Target | None
    diagnoses: list[Kind]
    warnings: list[str]
    plot: str | None = None
    sketch: str = Field(default="", exclude=True, repr=False)
    """The curve drawn in characters."""


def summarise_fit(curve: Curve, diagnosed: Diagnosed, at: Sequence[float], target: float | None) -> Fit:
    forecaster, diagnoses = diagnosed.forecaster, diagnosed.diagnoses
    forecast, reached = [], None
    if forecaster:
        computes = np.array(at or [2 * curve.compute[-1], TESTED_REACH * curve.compute[-1]], dtype=float)
        levels = forecaster.predict(computes)
        forecast = [LevelAt(compute=compute, **dict(level)) for compute, level in zip(computes, levels, strict=True)]
        reached = None if target is None else forecaster.target(target)
        diagnoses = diagnoses | check_reach(curve, max(*computes, (reached and reached.compute.value) or 0))
    return Fit(
        points=len(curve),
        first=Point(compute=curve.compute[0], score=curve.score[0]),
        last=Point(compute=curve.compute[-1], score=curve.score[-1]),
        seeds=curve.seeds,
        sigmoid=diagnosed.sigmoid,
        ceiling=diagnosed.ceiling,
        forecast=forecast,
        target=reached,
        diagnoses=list(diagnoses),
        warnings=list(diagnoses.values()),
    )
