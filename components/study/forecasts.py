"""Forecasts made before the training that they predict. None is ever rewritten or filled in afterwards."""

import time

import numpy as np

from rlscale.components.scaling.curve import MIN_POINTS
from rlscale.components.scaling.estimate import Estimate
from rlscale.components.scaling.forecast import METHOD, Forecaster
from rlscale.components.storage.arms import ArmHistory, Checkpoint
from rlscale.components.storage.store import Record
from rlscale.components.study.arm import Arm, SuiteProblems, suite_id
from rlscale.components.study.curves import Measured, curve_of, measurements, sampling_error

_REACHES = np.geomspace(1, 1e6, 6 * 24 + 1)


class StoredForecast(Record):
    time: float
    method: str
    from_step: int
    input_flops: list[float]
    input_scores: list[float]
    input_errors: list[float]
    flops: list[float]
    scores: list[Estimate]
    """The suite's measured score at each of `flops`."""

    def at(self, flops: float) -> Estimate | None:
        if not self.flops[0] <= flops <= self.flops[-1]:
            return None
        columns = {name: [getattr(each, name) for each in self.scores] for name in Estimate.model_fields}
        return Estimate(**{n: float(np.interp(np.log(flops), np.log(self.flops), c)) for n, c in columns.items()})


def forecasts_due(history: ArmHistory, arm: Arm) -> dict[str, list[Measured]]:
    """The key and inputs of each forecast that the arm's head allows and the store lacks."""
    line = history.checkpoints()
    inputs = {_key(history, arm, s, line[-1]): measurements(history.store, arm, s, line) for s in arm.suites}
    return {
        key: points
        for key, points in inputs.items()
        if len(points) >= MIN_POINTS and not history.store.find(key, StoredForecast)
    }


def store_forecasts(history: ArmHistory, arm: Arm) -> None:
    """Only ever from the arm's head, so nothing later than a forecast's inputs exists yet."""
    for key, points in forecasts_due(history, arm).items():
        curve = curve_of(points)
        ahead = curve.compute[-1] * _REACHES
        forecast = StoredForecast(
            time=time.time(),
            method=METHOD,
            from_step=points[-1][0].step,
            input_flops=curve.compute.tolist(),
            input_scores=curve.score.tolist(),
            input_errors=[sampling_error(evaluation) for _, evaluation in points],
            flops=ahead.tolist(),
            scores=Forecaster(curve).predict(ahead, measured=True),
        )
        history.store.create(key, forecast)


def stored_forecasts(history: ArmHistory, arm: Arm, suite: SuiteProblems) -> list[StoredForecast]:
    """Those made along the head's ancestry, oldest first."""
    keys = (_key(history, arm, suite, checkpoint) for checkpoint in history.checkpoints())
    return [forecast for key in keys if (forecast := history.store.find(key, StoredForecast))]


def _key(history: ArmHistory, arm: Arm, suite: SuiteProblems, checkpoint: Checkpoint) -> str:
    return f"{history.prefix}/forecasts/{checkpoint.id}-{suite_id(suite, arm)}.json"
