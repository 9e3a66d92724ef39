"""An MLflow run's metrics as a table."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from rlscale.components.core.errors import UserError, suggest
from rlscale.components.scaling.logs.costs import tells_cost
from rlscale.components.scaling.logs.names import compute_rank, may_be_a_suite, score_rank
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.logs.signals import measure_of
from rlscale.components.scaling.logs.table import WALL_TIME, Table, table_of_records
from rlscale.components.system.home import quiet_libraries


def read_run(run_id: str, selection: Selection) -> Table:
    quiet_libraries()
    from rlscale.components.results.tracking.connection import open_client

    steps: dict[int, dict[str, Any]] = defaultdict(dict)
    try:
        client = open_client()
        logged = client.get_run(run_id).data
        names = list(logged.metrics)
        for name in _worth_fetching(names, selection):
            # In order of time, so that a step logged again after a restart keeps its later value.
            for point in sorted(client.get_metric_history(run_id, name), key=lambda point: point.timestamp):
                values = steps[point.step]
                values[name], values[WALL_TIME] = point.value, max(values.get(WALL_TIME, 0), point.timestamp / 1000)
    except Exception as error:
        raise UserError(
            f"Cannot read the run '{run_id}' from MLflow ({getattr(error, 'error_code', type(error).__name__)}). "
            "Check its id and MLFLOW_TRACKING_URI."
        ) from error
    if selection.y and selection.y not in names:
        raise UserError(f"The run '{run_id}' has no metric '{selection.y}'. {suggest(selection.y, names)}")
    records = ((0, {"step": step, **values}) for step, values in sorted(steps.items()))
    return replace(table_of_records(f"the MLflow run {run_id}", "MLflow run", records), settings=logged.params)


def _worth_fetching(names: list[str], selection: Selection) -> list[str]:
    """Pick the metrics that could be the compute, the score, a cost or a sign of health. Each takes a request."""
    if not (selection.y or any(score_rank(name) is not None for name in names)):
        return names
    return [
        name
        for name in names
        if name in (selection.x, selection.y)
        or compute_rank(name) is not None
        or measure_of(name)
        or tells_cost(name)
        or (not selection.y and (score_rank(name) is not None or may_be_a_suite(name)))
        or any(condition.startswith(name) for condition in selection.where)
    ]
