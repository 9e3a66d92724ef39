"""Forecasts made before the training that they predict. None is ever rewritten or filled in afterwards."""

import time
from collections.abc import Sequence

import numpy as np

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.records import Record
from rlscale.components.core.settings.fields import optional
from rlscale.components.evaluation.measurements import curve_of, measurements, sampling_error, score_id
from rlscale.components.scaling.curve import MIN_POINTS
from rlscale.components.scaling.estimate import Estimate, interpolate
from rlscale.components.scaling.forecast import METHOD, Forecaster
from rlscale.components.scaling.trend import Trend
from rlscale.components.storage.history import ArmHistory, Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.study.forecasting.related import StoredRuns

_REACHES = np.geomspace(1, 1e6, 6 * 24 + 1)


class RelatedInput(Record):
    """A related run as a forecast saw it, lined up with the arm's own FLOPs."""

    name: str
    flops: list[float]
    scores: list[float]


class StoredForecast(Record):
    time: float
    method: str
    from_step: int
    input_flops: list[float]
    input_scores: list[float]
    input_errors: list[float]
    flops: list[float]
    scores: list[Estimate]
    """The suite's measured score at each of `flops`. Those are steps for an arm that has no FLOPs."""
    related: list[RelatedInput] = optional([])

    def at(self, flops: float) -> Estimate | None:
        return interpolate(flops, self.flops, self.scores)


def forecast_key(arm: Arm, suite: SuiteProblems, checkpoint: Checkpoint) -> str:
    return f"arms/{arm.id}/forecasts/{checkpoint.lasting_id}-{score_id(suite, arm)}.json"


def store_forecast(store: Store, arm: Arm, suite: SuiteProblems) -> None:
    """Forecast a suite's score from the arm's newest checkpoint, so that nothing later than its inputs exists yet."""
    line = ArmHistory(store, arm.id).checkpoints()
    points = measurements(store, arm, suite, line)
    if len(points) < MIN_POINTS:
        return
    curve = curve_of(points, arm.recipe)
    ahead = curve.compute[-1] * _REACHES
    forecaster = Forecaster(Trend(curve), StoredRuns(store).related_to([arm], suite.name, [points]))
    forecast = StoredForecast(
        time=time.time(),
        method=METHOD,
        from_step=points[-1][0].step,
        input_flops=curve.compute.tolist(),
        input_scores=curve.score.tolist(),
        input_errors=[sampling_error(evaluation) for _, evaluation in points],
        flops=ahead.tolist(),
        scores=forecaster.predict(ahead),
        related=[
            RelatedInput(name=run.name, flops=run.curve.compute.tolist(), scores=run.curve.score.tolist())
            for run in forecaster.related
        ],
    )
    store.create(forecast_key(arm, suite, line[-1]), forecast)


def stored_forecasts(store: Store, arm: Arm, suite: SuiteProblems, line: Sequence[Checkpoint]) -> list[StoredForecast]:
    """Return the forecasts that were made from any of these checkpoints, oldest first."""
    return [found for each in line if (found := store.find(forecast_key(arm, suite, each), StoredForecast))]
