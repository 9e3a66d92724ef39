"""Bringing MLflow up to date with the store. Every call can be repeated, and catches up on missed ones."""

import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric

from rlscale.components.core.arm import Arm
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.schema import Study
from rlscale.components.core.settings.study_file import as_yaml
from rlscale.components.drivers.registry import arms_by_id, driver_of
from rlscale.components.results.reading import analyse_arm
from rlscale.components.results.study_result import ArmResult, StudyResult
from rlscale.components.results.summary import alarms
from rlscale.components.results.tracking import scaling_chart
from rlscale.components.results.tracking.artifacts import Artifacts, arm_artifacts, study_artifacts
from rlscale.components.results.tracking.best_model import copy_weights, log_checkpoint
from rlscale.components.results.tracking.experiment import NOTE_TAG, Experiment, param_name, synced_state
from rlscale.components.results.tracking.metrics import (
    LAST_STEP_METRIC,
    analysis_metrics,
    external_metrics,
    result_metrics,
    training_metrics,
)
from rlscale.components.results.tracking.saved_view import CURRENT_TAG, VIEW_TAG, arms_view
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.manifest import Manifest, stored_arms
from rlscale.components.storage.store import Store

_FORECAST_TAG, _MODEL_TAG = "rlscale.forecast", "rlscale.best_model"
_LONGEST_NOTE = 4000
_STATUS = {
    "finished": "FINISHED",
    "stopped": "FAILED",
    "running": "RUNNING",
    "paused": "SCHEDULED",
    "waiting": "SCHEDULED",
    "parked": "SCHEDULED",
}


class MlflowView:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        self._experiment = Experiment(manifest.study.name)
        self._client = self._experiment.client
        self._checkpoints: dict[str, list[Checkpoint]] = {}
        self._parent = self._experiment.open_run(content_id(store.address), manifest.study.name, {}).info.run_id

    @property
    def url(self) -> str:
        return self._experiment.url

    def sync_arm(self, arm: Arm, study: Study, result: ArmResult, *, is_best: bool = False) -> str | None:
        """Bring an arm's run up to date, and return its id. An arm that has not begun has no run."""
        driver = driver_of(self._store, study, arm)
        line = driver.history.checkpoints()
        if not line:
            return None
        # Reading them again would take a second for a long run, and the steps' records are not needed again.
        self._checkpoints[arm.id] = [each.model_copy(update={"steps": []}) for each in line]
        if VIEW_TAG not in self._experiment.tags:
            self._save_view(self._manifest.arms, scaling_chart.chart(result.compute_unit, 0))
        # The first checkpoint's id is unique, so a study trained again from nothing gets new runs.
        tags = {"mlflow.parentRunId": self._parent, CURRENT_TAG: "yes"}
        run = self._experiment.open_run(f"{arm.id}-{line[0].id}-{self._parent}", arm.name, tags)
        run_id = str(run.info.run_id)
        state = content_id([result.model_dump(mode="json"), is_best])
        if synced_state(run) == state:
            return run_id
        after_step = int(run.data.metrics.get(LAST_STEP_METRIC, 0))
        if log := driver.describe().log:
            metrics = external_metrics(log, line, after_step)
        else:
            metrics = training_metrics(line, after_step)
        self._experiment.log_settings(run, self._settings(arm, study) | {"arm_id": arm.id})
        if not run.inputs or not run.inputs.dataset_inputs:
            self._client.log_inputs(run_id, list(self._datasets(arm, driver.knows_recipe)))
        self._experiment.log(run_id, metrics)
        on_chart = scaling_chart.measured_points(result, result.compute_unit, line[-1].time)
        self._experiment.log_new(run, [*result_metrics(result, line), *on_chart])
        tags = {
            "mlflow.runName": arm.name,
            "rlscale.status": result.status,
            **_columns(result, is_best=is_best),
            **{f"checkpoint/step{c.step}": place for c in line if c.evaluated and (place := driver.weights_address(c))},
            "rlscale.compute_unit": result.compute_unit,
            **self._upload(run_id, arm_artifacts(self._store, arm, result, line)),
            NOTE_TAG: " ".join(filter(None, [result.answer, result.reason, *result.warnings])),
        }
        self._experiment.finish(run_id, _STATUS["finished" if result.collapsed else result.status], tags, state)
        return run_id

    def sync_earlier_arms(self) -> None:
        current = {arm.id for arm in self._manifest.arms}
        for arm_id, entry in stored_arms(self._store).items():
            if arm_id not in current:
                [arm], study = entry.manifest.arms, entry.manifest.study
                self.sync_arm(arm, study, analyse_arm(self._store, arm, study))

    def sync_study(self, result: StudyResult, report: Path, flow_run_url: str | None = None) -> list[str]:
        """Bring the study's run and its arms' up to date. Returns a note if the best model alone has failed."""
        arms, study = arms_by_id(self._store, self._manifest), self._manifest.study
        run_ids = {
            each.id: run_id
            for each in result.arms
            if (run_id := self.sync_arm(arms[each.id], study, each, is_best=each.name == result.best))
        }
        self._mark_current(set(run_ids.values()))
        run = self._client.get_run(self._parent)
        version = self._log_forecasts(run, result, run_ids)
        self._save_view([arms[each.id] for each in result.arms], scaling_chart.chart(result.compute_unit, version))
        note = "\n\n".join([*alarms(result)[:3], result.answer, result.next_step])[:_LONGEST_NOTE]
        self._experiment.set_tag(NOTE_TAG, note)
        if not (best := result.best_arm):
            self._finish_study(run, result, report, note, "", flow_run_url)
            return []
        [checkpoint] = [each for each in self._checkpoints[best.id] if each.step == best.best_step]
        driver = driver_of(self._store, study, arms[best.id])
        note += f"\n\nThe best checkpoint is step {best.best_step}."
        try:
            model = log_checkpoint(self._experiment, run_ids[best.id], self._store, arms[best.id], checkpoint)
        except Exception as error:
            self._finish_study(run, result, report, note, "", flow_run_url)
            return [
                f"MLflow has the results, but did not take the best checkpoint as a model ({type(error).__name__}). "
                "That needs a server with MLflow 3's logged models. `rlscale export --step best` writes it to a folder."
            ]
        self._finish_study(run, result, report, f"{note} It is the logged model `{model}`.", model, flow_run_url)
        try:
            copy_weights(self._experiment, model, driver, checkpoint)
        except Exception as error:
            return [
                f"The best checkpoint's weights could not be copied to MLflow ({type(error).__name__}), so its logged "
                "model loads only where the store can be read. `rlscale sync` tries again."
            ]
        return []

    def _finish_study(
        self, run: Any, result: StudyResult, report: Path, note: str, model: str, flow_run_url: str | None
    ) -> None:
        tags = {"rlscale.store": self._store.address}
        if model or _MODEL_TAG in run.data.tags:
            tags[_MODEL_TAG] = model
        settings = as_yaml(self._manifest.study.model_dump(exclude_none=True))
        state = content_id([settings, note, result.model_dump(mode="json", include={"arms", "analyses", "decisions"})])
        if synced_state(run) == state:
            return
        tags |= self._upload(self._parent, study_artifacts(result, report, settings))
        # No view shows these metrics. They are for programs, which have always found them on the study's run.
        curves = [
            Metric(f"score/{arm.name}/{arm.id[:6]}", metric.value, metric.timestamp, metric.step)
            for arm in result.arms
            for metric in result_metrics(arm, self._checkpoints.get(arm.id, []))
            if metric.key == "score"
        ]
        self._experiment.log_new(run, [*curves, *analysis_metrics(result)])
        # Parking an arm, or stopping one that has collapsed, is the study working as it should.
        statuses = {"finished" if arm.status == "parked" or arm.collapsed else arm.status for arm in result.arms}
        status = next(each for each in ("running", "stopped", "paused", "waiting", "finished") if each in statuses)
        if flow_run_url:
            tags["rlscale.prefect_url"] = flow_run_url
            note += f"\n\n[The last flow run that changed this]({flow_run_url})"
        self._experiment.finish(self._parent, _STATUS[status], tags | {NOTE_TAG: note}, state)

    def _mark_current(self, run_ids: set[str]) -> None:
        """Keep the runs of earlier settings out of the saved view."""
        marked = {run.info.run_id for run in self._experiment.search(f"tags.`{CURRENT_TAG}` = 'yes'")}
        for run_id in marked ^ run_ids:
            self._client.set_tag(run_id, CURRENT_TAG, "yes" if run_id in run_ids else "no")

    def _log_forecasts(self, parent: Any, result: StudyResult, run_ids: dict[str, str]) -> int:
        """Log the arms' forecasts under a new version if they have changed, and return that version, or 0 for none."""
        forecasts = {
            arm.id: [arm.status == "parked", *(each.model_dump() for each in arm.outlook)] for arm in result.arms
        }
        content = content_id([forecasts, run_ids, result.compute_unit])
        version, logged, progress = json.loads(parent.data.tags.get(_FORECAST_TAG, '[0, "", ""]'))
        has_any = any(arm.outlook for arm in result.arms)
        if (logged, progress) != (content, "done"):
            version += has_any and logged != content
            # Claimed first, so that a sync which is cut short never leaves two forecasts under one name.
            self._client.set_tag(self._parent, _FORECAST_TAG, json.dumps([version, content, "begun"]))
            for arm in (each for each in result.arms if each.id in run_ids):
                points = [
                    *scaling_chart.forecast_points(arm, result.compute_unit, version, time.time()),
                    *scaling_chart.measured_points(arm, result.compute_unit, time.time()),
                ]
                self._experiment.log_new(self._client.get_run(run_ids[arm.id]), points)
            self._client.set_tag(self._parent, _FORECAST_TAG, json.dumps([version, content, "done"]))
        return int(version) if has_any else 0

    def _save_view(self, arms: Sequence[Arm], chart: dict[str, Any]) -> None:
        # Another trainer's settings have other names than ours, and would all seem to differ.
        alike = [arm for arm in arms if driver_of(self._store, self._manifest.study, arm).knows_recipe] or arms
        settings = [self._settings(arm, self._manifest.study) for arm in alike]
        names = dict.fromkeys(name for each in settings for name in each if name not in ("external", "models.revision"))
        differing = [name for name in names if len({str(each.get(name)) for each in settings}) > 1]
        self._experiment.set_tag(VIEW_TAG, arms_view(list(map(param_name, differing)), chart))

    def _settings(self, arm: Arm, study: Study) -> dict[str, Any]:
        settings = driver_of(self._store, study, arm).describe().settings
        return settings | {"seed": arm.seed, "models.revision": arm.model.revision}

    def mark_interrupted(self, arm: Arm) -> None:
        query = f"params.arm_id = '{arm.id}' and attributes.status = 'RUNNING'"
        for run_id in [self._parent, *(run.info.run_id for run in self._experiment.search(query))]:
            self._experiment.finish(run_id, "KILLED", {}, state="")

    def _datasets(self, arm: Arm, knows_recipe: bool) -> Iterator[DatasetInput]:
        for context, sets in (("training", arm.environments if knows_recipe else []), ("evaluation", arm.suites)):
            for each in sets:
                uri = self._store.backend.address(each.problems.files.prefix)
                source = "s3" if "://" in uri else "local", json.dumps({"uri": uri})
                dataset = Dataset(each.name, each.problems.fingerprint, *source)
                yield DatasetInput(dataset, [InputTag("mlflow.data.context", context)])

    def _upload(self, run_id: str, artifacts: Artifacts) -> dict[str, str]:
        """Upload a run's files, and return the tags that go with them."""
        with self._store.staging() as folder:
            for name, content in artifacts.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            self._client.log_artifacts(run_id, str(folder))
        return artifacts.tags


def _columns(result: ArmResult, *, is_best: bool) -> dict[str, str]:
    """Return the cells of the saved view. They are tags, since a metric would outlive its forecast."""
    status = "collapsed" if result.collapsed else result.status
    return {
        "status": f"best, {status}" if is_best else status,
        "forecast at 10x": str(result.outlook[-1]) if result.outlook else _why_no_forecast(result),
        "ceiling": str(result.ceiling or "not identified"),
    }


def _why_no_forecast(result: ArmResult) -> str:
    if "too_few_points" in result.diagnoses:
        return "too few checkpoints"
    return "none: it has fallen" if {"peaked", "collapsed"} & set(result.diagnoses) else "none: no gain seen"
