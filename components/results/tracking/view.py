"""Bringing MLflow up to date with the store. Every call can be repeated, and catches up on missed ones."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric

from rlscale.components.core.arm import Arm
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.schema import Study
from rlscale.components.results.reading import analyse_arm
from rlscale.components.results.report.csv_tables import SAMPLE_FIELDS, sample_rows
from rlscale.components.results.report.html import study_as_yaml
from rlscale.components.results.report.plots import MOST_GROUPS_PLOTTED, render, scaling_plot, section_plot
from rlscale.components.results.sentences import headline
from rlscale.components.results.study_result import ArmResult, StudyResult
from rlscale.components.results.tracking.experiment import NOTE_TAG, Experiment, synced_state
from rlscale.components.results.tracking.metrics import (
    LAST_STEP_METRIC,
    analysis_metrics,
    external_metrics,
    result_metrics,
    training_metrics,
)
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import Store
from rlscale.components.study.external import arms_by_id, trainer_log
from rlscale.components.study.manifest import Manifest, flatten, stored_arms, training_settings

_SAMPLES_FILE = "samples.json"
_SAMPLE_PROBLEMS = 32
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
        self._parent = self._experiment.open_run(content_id(store.address), manifest.study.name, {}).info.run_id

    @property
    def url(self) -> str:
        return self._experiment.url

    def sync_arm(self, arm: Arm, study: Study, result: ArmResult) -> None:
        line = ArmHistory(self._store, arm.id).checkpoints()
        if not line:
            return
        # The first checkpoint's id is unique, so a study trained again from nothing gets new runs.
        run = self._experiment.open_run(
            f"{arm.id}-{line[0].id}-{self._parent}", arm.name, {"mlflow.parentRunId": self._parent}
        )
        run_id = run.info.run_id
        state = content_id(result.model_dump(mode="json"))
        if synced_state(run) == state:
            return
        after_step = int(run.data.metrics.get(LAST_STEP_METRIC, 0))
        if arm.external:
            log = trainer_log(self._store, arm)
            settings, metrics = flatten({"trainer": log.settings}), external_metrics(log, line, after_step)
            settings |= {"external": arm.external, "models.source": arm.model.source}
        else:
            settings, metrics = flatten(training_settings(study, arm)), training_metrics(line, after_step)
        known = {"seed": arm.seed, "models.revision": arm.model.revision, "arm_id": arm.id}
        self._experiment.log_settings(run, settings | known)
        if not run.inputs or not run.inputs.dataset_inputs:
            self._client.log_inputs(run_id, list(self._datasets(arm)))
        self._experiment.log(run_id, metrics)
        self._log_new(run, list(result_metrics(result, line)))
        rows = sample_rows(self._store, arm, _SAMPLE_PROBLEMS)
        table = {"columns": SAMPLE_FIELDS, "data": [list(row.values()) for row in rows]}
        files = {"result.json": result.model_dump_json(indent=1).encode(), _SAMPLES_FILE: json.dumps(table).encode()}
        self._upload(run_id, files | {"scaling.png": render(scaling_plot([(arm.name, result)]), "png")})
        tags = {
            "mlflow.runName": arm.name,
            "rlscale.status": result.status,
            **{
                f"checkpoint/step{each.step}": self._store.backend.address(each.weights.prefix)
                for each in line
                if each.weights and each.evaluated
            },
            **{f"checkpoint/step{c.step}": f"{arm.external}/{c.external.place}" for c in line if c.external},
            "rlscale.compute_unit": result.compute_unit,
            "mlflow.loggedArtifacts": json.dumps([{"path": _SAMPLES_FILE, "type": "table"}]),
            NOTE_TAG: " ".join(filter(None, [result.answer, result.reason, *result.warnings])),
        }
        self._experiment.finish(run_id, _STATUS["finished" if result.collapsed else result.status], tags, state)

    def sync_earlier_arms(self) -> None:
        current = {arm.id for arm in self._manifest.arms}
        for arm_id, entry in stored_arms(self._store).items():
            if arm_id not in current:
                [arm], study = entry.manifest.arms, entry.manifest.study
                self.sync_arm(arm, study, analyse_arm(self._store, arm, study))

    def sync_study(self, result: StudyResult, report: Path, flow_run_url: str | None = None) -> None:
        arms = arms_by_id(self._store, self._manifest)
        for arm_result in result.arms:
            self.sync_arm(arms[arm_result.id], self._manifest.study, arm_result)
        run = self._client.get_run(self._parent)
        settings = study_as_yaml(self._manifest)
        state = content_id([settings, result.model_dump(mode="json", include={"arms", "analyses", "decisions"})])
        if synced_state(run) == state:
            return
        files = {"report.html": report.read_bytes(), "study.yaml": settings.encode()}
        files["scaling.png"] = render(scaling_plot([(arm.name, arm) for arm in result.arms]), "png")
        for number, group in enumerate(result.analyses):
            files[f"analyses/{group.name}/answers.json"] = group.model_dump_json(indent=1).encode()
            for key, section in group.sections.items():
                if section.plot and number < MOST_GROUPS_PLOTTED:
                    files[f"analyses/{group.name}/{key}.png"] = render(section_plot(section.plot), "png")
        self._upload(self._parent, files)
        # MLflow shows children folded away, so the parent carries each arm's curve too.
        curves = [
            Metric(f"score/{arm.name}/{arm.id[:6]}", metric.value, metric.timestamp, metric.step)
            for arm in result.arms
            for metric in result_metrics(arm, ArmHistory(self._store, arm.id).checkpoints())
            if metric.key == "score"
        ]
        self._log_new(run, curves + list(analysis_metrics(result)))
        # Parking an arm, or stopping one that has collapsed, is the study working as it should.
        statuses = {"finished" if arm.status == "parked" or arm.collapsed else arm.status for arm in result.arms}
        status = next(each for each in ("running", "stopped", "paused", "waiting", "finished") if each in statuses)
        note = "\n\n".join(f"**{arm.name}**: {arm.answer}" for arm in result.arms[:10])
        if flow_run_url:
            self._client.set_tag(self._parent, "rlscale.prefect_url", flow_run_url)
            note = f"{note}\n\n[The last flow run that changed this]({flow_run_url})"
        note = "\n\n".join([*headline(result), note])
        self._experiment.finish(
            self._parent, _STATUS[status], {NOTE_TAG: note, "rlscale.store": self._store.address}, state
        )

    def mark_interrupted(self, arm: Arm) -> None:
        query = f"params.arm_id = '{arm.id}' and attributes.status = 'RUNNING'"
        for run_id in [self._parent, *(r.info.run_id for r in self._client.search_runs([self._experiment.id], query))]:
            self._experiment.finish(run_id, "KILLED", {}, state="")

    def _datasets(self, arm: Arm) -> Iterator[DatasetInput]:
        for context, sets in (("training", [] if arm.external else arm.environments), ("evaluation", arm.suites)):
            for each in sets:
                uri = self._store.backend.address(each.problems.files.prefix)
                source = "s3" if "://" in uri else "local", json.dumps({"uri": uri})
                dataset = Dataset(each.name, each.problems.fingerprint, *source)
                yield DatasetInput(dataset, [InputTag("mlflow.data.context", context)])

    def _log_new(self, run: Any, metrics: list[Metric]) -> None:
        logged = {
            (key, point.step)
            for key in {metric.key for metric in metrics} & set(run.data.metrics)
            for point in self._client.get_metric_history(run.info.run_id, key)
        }
        unique = {(metric.key, metric.step): metric for metric in metrics}
        self._experiment.log(run.info.run_id, (metric for key, metric in unique.items() if key not in logged))

    def _upload(self, run_id: str, files: dict[str, bytes]) -> None:
        with self._store.staging() as folder:
            for name, content in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            self._client.log_artifacts(run_id, str(folder))
