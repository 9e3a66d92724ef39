"""Imported logs as MLflow runs."""

from collections.abc import Iterator

import numpy as np
from mlflow.entities import Metric

from rlscale.components.core.units import compact
from rlscale.components.drivers.log.driver import LogDriver
from rlscale.components.results.tracking.experiment import NOTE_TAG, Experiment, synced_state
from rlscale.components.results.tracking.metrics import metrics_at, thinned
from rlscale.components.results.tracking.saved_view import VIEW_TAG, imported_view
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.fit import Fit, summarise_fit
from rlscale.components.scaling.health import changes_in, health_warnings

_LARGEST_STEP = 2**53


def sync_imported(experiment: Experiment, log: LogDriver) -> str:
    """Bring one run up to date, and return its id in MLflow."""
    run = log.run
    experiment.set_tag(VIEW_TAG, imported_view())
    found = experiment.open_run(run.id, run.name, {"rlscale.source": run.source, "rlscale.format": run.format})
    run_id, state = str(found.info.run_id), repr(run.last_compute)
    if synced_state(found) == state or not len(log.curve()):
        return run_id
    experiment.log_settings(found, log.describe().settings)
    curve, signals = log.curve(), log.signals()
    # MLflow's steps are whole numbers, so any other compute is a metric beside each point's position.
    is_whole = curve.compute[-1] < _LARGEST_STEP and bool((curve.compute % 1 == 0).all())
    columns = {"score": (curve.compute, curve.score)} | (
        {} if is_whole else {"compute": (curve.compute, curve.compute)}
    )
    columns |= {f"train/{name}": (each.compute, each.values) for name, each in signals.items()}
    before, metrics = float(synced_state(found) or -1), list[Metric]()
    for name, (compute, values) in columns.items():
        steps = compute if is_whole else (np.searchsorted(curve.compute, compute) + 1).astype(float)
        metrics += thinned(name, steps, values, run.time, skip=int(np.sum(compute <= before)))
    fit = summarise_fit(curve, diagnose(curve), (), None)
    experiment.log(run_id, [*_fit_metrics(fit, int(curve.compute[-1]) if is_whole else len(curve), run.time), *metrics])
    note = [f"'{run.y}' against '{run.x}', to {compact(run.last_compute)}.", fit.advice.reason, *fit.warnings]
    experiment.finish(run_id, "FINISHED", {NOTE_TAG: " ".join(note + health_warnings(changes_in(signals)))}, state)
    return run_id


def _fit_metrics(fit: Fit, step: int, time: float) -> Iterator[Metric]:
    levels = dict(zip(("score_at_2x", "score_at_10x"), fit.forecast, strict=False)) | {"ceiling": fit.ceiling}
    values = {} if fit.collapse_risk is None else {"fit/collapse_risk_at_10x": fit.collapse_risk}
    for name, level in levels.items():
        if level:
            values |= {f"fit/{name}": level.score, f"fit/{name}_low": level.low, f"fit/{name}_high": level.high}
    return metrics_at(values, step, time)
