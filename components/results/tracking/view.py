"""Bringing MLflow up to date with the store. Every call can be repeated, and catches up on missed ones."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rlscale.components.core.arm import Arm
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.schema import Study
from rlscale.components.drivers.log.driver import LOGS_STORE, LogDriver
from rlscale.components.drivers.registry import arms_by_id, driver_of
from rlscale.components.results.reading import analyse_arm
from rlscale.components.results.study_result import ArmResult, StudyResult
from rlscale.components.results.tracking.best_model import BestModel
from rlscale.components.results.tracking.connection import (
    OVERLAY_KEY,
    VIEW_KEY,
    VIEW_TAG,
    VIEW_TAG_PREFIX,
    every_page,
    experiment_name,
    link_to_view,
    overlay_url,
    runs_url,
    with_newest_run,
)
from rlscale.components.results.tracking.experiment import KEY_TAG, NOTE_TAG, SYNCED_TAG, Experiment
from rlscale.components.results.tracking.runs import COMPUTE_TAG, describe_arm, describe_log, describe_study
from rlscale.components.results.tracking.saved_view import CURRENT_TAG, run_colour, save_view
from rlscale.components.storage.manifest import Manifest, stored_arms
from rlscale.components.storage.store import Store
from rlscale.components.storage.study_file import as_yaml

_LONGEST_NOTE = 4000
_NO_MODEL = (
    "MLflow has the results, but did not take the best checkpoint as a model ({}). That needs a server with "
    "MLflow 3's logged models. `rlscale export --step best` writes it to a folder."
)
_NO_WEIGHTS = (
    "The best checkpoint's weights could not be copied to MLflow ({}), so its logged model loads only where the "
    "store can be read. `rlscale sync` tries again."
)


class MlflowView:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self._experiment = Experiment(manifest.study.name)
        self._client, self.url = self._experiment.client, runs_url(self._experiment.id)
        self._parent = self._experiment.open_run(content_id(store.address), manifest.study.name, {})
        self._parent_id = self._parent.info.run_id
        self._places = {arm.id: place for place, arm in enumerate(manifest.arms)}

    def sync_arm(self, arm: Arm, study: Study, result: ArmResult, *, is_best: bool = False) -> str | None:
        """Bring an arm's run up to date, and return its id. An arm that has not begun has no run."""
        driver = driver_of(self._store, study, arm)
        line = driver.history.checkpoints()
        if not line:
            return None
        # The first checkpoint's id is unique, so a study trained again from nothing gets new runs.
        tags = {"mlflow.parentRunId": self._parent_id, CURRENT_TAG: "yes", **run_colour(self._places.get(arm.id, -1))}
        found = self._experiment.open_run(f"{arm.id}-{line[0].id}-{self._parent_id}", arm.name, tags)
        state = content_id([result.model_dump(mode="json"), is_best])
        if found.data.tags.get(SYNCED_TAG) != state:
            self._experiment.write(found, describe_arm(driver, line, result, is_best=is_best), state)
        return str(found.info.run_id)

    def sync_running_arm(self, arm: Arm) -> None:
        """Bring one arm up to date while a study runs, and see that the link has a view to open."""
        study, experiment = self._manifest.study, self._experiment
        self.sync_arm(arm, study, analyse_arm(self._store, arm, study))
        if '"LINE"' not in self._client.get_experiment(experiment.id).tags.get(VIEW_TAG, ""):
            save_view(experiment, VIEW_KEY, [experiment.id])

    def sync_earlier_arms(self) -> None:
        current = {arm.id for arm in self._manifest.arms}
        for arm_id, entry in stored_arms(self._store).items():
            if arm_id not in current:
                [arm], study = entry.manifest.arms, entry.manifest.study
                self.sync_arm(arm, study, analyse_arm(self._store, arm, study))

    def sync_study(self, result: StudyResult, report: Path, flow_run_url: str | None = None) -> list[str]:
        """Bring the study's run and its arms' up to date, and return notes for the user."""
        experiment, study, arms = self._experiment, self._manifest.study, arms_by_id(self._store, self._manifest)
        run_ids = {
            arm.id: self.sync_arm(arms[arm.id], study, arm, is_best=arm is result.best_arm) for arm in result.arms
        }
        # The runs of earlier settings stay out of the saved view.
        current = set(filter(None, run_ids.values()))
        for run_id in current ^ {run.info.run_id for run in experiment.search(f"tags.`{CURRENT_TAG}` = 'yes'")}:
            self._client.set_tag(run_id, CURRENT_TAG, "yes" if run_id in current else "no")
        save_view(experiment, VIEW_KEY, [experiment.id])
        answer = "\n\n".join([*result.alarms[:3], result.answer, result.next_step])[:_LONGEST_NOTE]
        self._client.set_experiment_tag(experiment.id, NOTE_TAG, _description(result, link_to_view(experiment.id)))

        notes, model = self._link_to_logs(), None
        if (winner := result.best_arm) and (best := result.best_checkpoint):
            driver = driver_of(self._store, study, arms[winner.id])
            try:
                model = BestModel(self._client, driver, str(run_ids[winner.id]), best)
                answer += f"\n\nThe best checkpoint, {best}, is the logged model `{model.uri}`."
            except Exception as error:
                notes.append(_NO_MODEL.format(type(error).__name__))
        tags = {
            NOTE_TAG: answer,
            "rlscale.store": self._store.address,
            "rlscale.best_model": model.uri if model else "",
        }
        self._write_study(result, report, tags, flow_run_url)
        try:
            # Last, since it can take many minutes.
            if model:
                model.copy_weights()
        except Exception as error:
            notes.append(_NO_WEIGHTS.format(type(error).__name__))
        return notes

    def _link_to_logs(self) -> list[str]:
        logs = self._client.get_experiment_by_name(experiment_name(LOGS_STORE))
        if logs is None or logs.lifecycle_stage == "deleted":
            return []
        url = _save_overlay(self._experiment, self._experiment.id, logs.experiment_id)
        return [f"MLflow shows these arms beside the imported logs at {url}"] if url else []

    def _write_study(self, result: StudyResult, report: Path, tags: dict[str, str], flow_run_url: str | None) -> None:
        settings = as_yaml(self._manifest.study.model_dump(exclude_none=True))
        state = content_id([settings, tags, result.model_dump(mode="json", include={"arms", "analyses", "decisions"})])
        found = self._client.get_run(self._parent_id)
        if found.data.tags.get(SYNCED_TAG) == state:
            return
        if flow_run_url:
            tags["rlscale.prefect_url"] = flow_run_url
            tags[NOTE_TAG] += f"\n\n[The last flow run that changed this]({flow_run_url})"
        files = {"report.html": report.read_bytes(), "study.yaml": settings.encode()}
        self._experiment.write(found, describe_study(result, tags, files), state)

    def mark_interrupted(self, arm: Arm) -> None:
        running = self._experiment.search(f"params.arm_id = '{arm.id}' and attributes.status = 'RUNNING'")
        for found in [self._parent, *running]:
            self._client.set_terminated(found.info.run_id, "KILLED")
            self._client.set_tag(found.info.run_id, SYNCED_TAG, "")


def _description(result: StudyResult, link: str) -> str:
    """Describe an experiment. MLflow shows only one line until asked, and the table below it names the best arm."""
    gist = result.next_step
    if best := result.best_arm:
        ahead = f", and {best.forecast} at 10x" if best.forecast else ""
        gist = f"Best {best.curve[-1].score:.3f}{ahead}. {gist}"
    return "\n\n".join(filter(None, [*result.alarms[:3], gist, link, result.answer]))[:_LONGEST_NOTE]


def sync_logs(logs: Sequence[LogDriver], stored: Iterable[LogDriver]) -> tuple[dict[str, str], str, str | None]:
    """Bring logs up to date. Return their runs' ids by their own, their link, and one with the newest study's arms."""
    experiment, run_ids = Experiment(LOGS_STORE), {}
    # A run that an earlier release made, or whose sync was cut short, is in no view until it is written again.
    unseen = {run.data.tags.get(KEY_TAG) for run in experiment.search("") if CURRENT_TAG not in run.data.tags}
    for driver in [*logs, *(each for each in stored if each.id in unseen)]:
        log = driver.run
        # The table cuts a long name, and the runs of one file differ only after the file's name.
        file, _, run = log.name.partition(": ")
        tags = {"rlscale.source": log.source, "rlscale.format": log.format, **run_colour(int(log.id[:4], 16))}
        found = experiment.open_run(log.id, f"{run} ({file})" if run else file, tags)
        run_ids[log.id] = str(found.info.run_id)
        charted_to = float(found.data.tags.get(COMPUTE_TAG, -1))
        if charted_to != log.last_compute and len(driver.curve()):
            experiment.write(found, describe_log(driver, charted_to), state=repr(log.last_compute))
    save_view(experiment, VIEW_KEY, [experiment.id])

    viewed = every_page(experiment.client.search_experiments, filter_string=f"tags.`{VIEW_TAG}` LIKE '%'")
    studies = {each.experiment_id: each.tags for each in viewed if each.experiment_id != experiment.id}
    newest = with_newest_run(experiment.client, list(studies))
    # Links that were printed earlier must not go on drawing the logs' old forecasts.
    linked = [study for study, tags in studies.items() if study == newest or VIEW_TAG_PREFIX + OVERLAY_KEY in tags]
    links = {study: _save_overlay(experiment, study, experiment.id) for study in linked}
    return run_ids, runs_url(experiment.id), links.get(newest)


def _save_overlay(writer: Experiment, study_id: str, logs_id: str) -> str | None:
    """Save the view of a study's arms beside the imported logs, and return its link."""
    save_view(writer, OVERLAY_KEY, [study_id, logs_id])
    return overlay_url([study_id, logs_id])
