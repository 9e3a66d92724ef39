"""An arm's forecasts, which are made before the training that they predict and never filled in afterwards."""

from collections.abc import Sequence

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.evaluation.measurements import curve_of, measurements, score_id
from rlscale.components.scaling.curve import MIN_POINTS
from rlscale.components.scaling.stored_forecast import StoredForecast, make_forecast
from rlscale.components.storage.history import ArmHistory, Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.study.forecasting.related import StoredRuns


def forecast_key(arm: Arm, suite: SuiteProblems, checkpoint: Checkpoint) -> str:
    return f"arms/{arm.id}/forecasts/{checkpoint.lasting_id}-{score_id(suite, arm)}.json"


def store_forecast(store: Store, arm: Arm, suite: SuiteProblems) -> None:
    """Forecast a suite's score from the arm's newest checkpoint, so that nothing later than its inputs exists yet."""
    line = ArmHistory(store, arm.id).checkpoints()
    points = measurements(store, arm, suite, line)
    if len(points) < MIN_POINTS:
        return
    related = StoredRuns(store).related_to([arm], suite.name, [points])
    forecast = make_forecast(curve_of(points, arm.recipe), related, from_step=points[-1][0].step)
    store.create(forecast_key(arm, suite, line[-1]), forecast)


def stored_forecasts(store: Store, arm: Arm, suite: SuiteProblems, line: Sequence[Checkpoint]) -> list[StoredForecast]:
    """Return the forecasts that were made from any of these checkpoints, oldest first."""
    return [found for each in line if (found := store.find(forecast_key(arm, suite, each), StoredForecast))]
