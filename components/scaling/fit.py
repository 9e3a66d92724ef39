"""The result of `rlscale fit`."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field

from rlscale.components.scaling.advice import Advice, Target, advise, approach
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.diagnosis import Diagnosed, Kind, check_reach
from rlscale.components.scaling.estimate import Estimate, ScoreRange
from rlscale.components.scaling.forecast import TESTED_REACH, LeanedOn
from rlscale.components.scaling.health import Change
from rlscale.components.scaling.sigmoid import Sigmoid


class LevelAt(Estimate):
    compute: float
    collapse_risk: float


class Point(BaseModel):
    compute: float
    score: float


class FitInLogUnits(BaseModel):
    """A fit's scores as the log has them. They equal the fractions unless a range was stated."""

    first: float
    last: float
    ceiling: Estimate | None
    forecast: list[Estimate]
    target: float | None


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
    advice: Advice
    collapse_risk: float | None
    """The chance that the run is collapsed at the farthest compute that is forecast."""
    leaned_on: list[LeanedOn]
    """The related runs that matter at that compute."""
    score_range: ScoreRange
    """Scores outside `in_log_units` are fractions of this."""
    in_log_units: FitInLogUnits
    diagnoses: list[Kind]
    warnings: list[str]
    health: list[dict[str, Change]] = []
    """For each seed, how its entropy, KL and lengths have changed, as far as the log has them."""
    plot: str | None = None
    sketch: str = Field(default="", exclude=True, repr=False)
    """The curve drawn in characters."""


def summarise_fit(
    curve: Curve, diagnosed: Diagnosed, at: Sequence[float], target: float | None, horizon: float | None = None
) -> Fit:
    """Forecast a curve at some computes. A target must be reached by `horizon`, which by default is the largest."""
    forecaster, diagnoses, units = diagnosed.forecaster, diagnosed.diagnoses, curve.units
    computes = np.array(at or [2 * curve.compute[-1], TESTED_REACH * curve.compute[-1]], dtype=float)
    forecast, reached = [], None
    if forecaster:
        columns = zip(computes, forecaster.predict(computes), forecaster.collapse_risk(computes), strict=True)
        forecast = [LevelAt(compute=compute, collapse_risk=risk, **dict(level)) for compute, level, risk in columns]
        reached = None if target is None else approach(diagnosed, target).summary()
        needed = reached.compute.value if reached else None
        diagnoses = diagnoses | check_reach(curve, max(*computes, needed or 0))
    return Fit(
        points=len(curve),
        first=Point(compute=curve.compute[0], score=curve.score[0]),
        last=Point(compute=curve.compute[-1], score=curve.score[-1]),
        seeds=curve.seeds,
        sigmoid=diagnosed.sigmoid,
        ceiling=diagnosed.ceiling,
        forecast=forecast,
        target=reached,
        advice=advise(diagnosed, target, horizon or computes.max()),
        collapse_risk=forecast[computes.argmax()].collapse_risk if forecast else None,
        leaned_on=forecaster.leaned_on(computes.max()) if forecaster else [],
        score_range=units,
        in_log_units=FitInLogUnits(
            first=units.of(curve.score[0]),
            last=units.of(curve.score[-1]),
            ceiling=units.estimate(diagnosed.ceiling) if diagnosed.ceiling else None,
            forecast=list(map(units.estimate, forecast)),
            target=None if target is None else units.of(target),
        ),
        diagnoses=list(diagnoses),
        warnings=list(diagnoses.values()),
    )
