"""The flows that can be deployed: a whole study, and its parts alone, and the scoring of other trainers' checkpoints.

Deployments name these functions by their path, so they must keep their names and stay in this module.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from prefect import flow
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from rlscale.components.core.arm import Arm
from rlscale.components.core.settings.schema import Study
from rlscale.components.core.settings.study_file import with_overrides
from rlscale.components.drivers.builtin.branching import lanes_of_work
from rlscale.components.drivers.folder.records import with_external
from rlscale.components.drivers.folder.scoring import ExternalSource, score_external
from rlscale.components.results.study_result import StudyResult
from rlscale.components.results.tracking.background import MlflowUpdater
from rlscale.components.runtime.worker import Worker
from rlscale.components.storage.damage import DamagedStore
from rlscale.components.storage.manifest import Manifest, load_manifest
from rlscale.components.storage.store import open_store
from rlscale.components.storage.trainer_folder import folder_address
from rlscale.components.study.ladder import Work
from rlscale.components.study.preparing.origins import StudyFile, claim_store
from rlscale.components.study.preparing.prepare import remake_prepared_file
from rlscale.components.study.scheduling.runner import ArmRunner, StudyRun
from rlscale.components.study.scheduling.scheduler import run_rounds
from rlscale.components.system.display import Display
from rlscale.components.system.home import quiet_libraries
from rlscale.flows.study_flow import StudyOrText, study_flow
from rlscale.tasks.data import build_arms, pin_model, split_problems
from rlscale.tasks.events import Announcer
from rlscale.tasks.prefect_client import log_to_prefect
from rlscale.tasks.progress import showing_progress
from rlscale.tasks.publishing import publish
from rlscale.tasks.work import do_as_task


@dataclass(frozen=True)
class Views:
    """What keeps MLflow and Prefect up to date while a run works."""

    mlflow: MlflowUpdater
    events: Announcer


@study_flow("rlscale-study", "{study.name}")
def run_study(
    study: StudyOrText,
    max_tiers: PositiveInt | None = None,
    max_device_hours: PositiveFloat | None = None,
    stop_if_changed: bool = False,
    overrides: str | None = None,
    study_file: str | None = None,
    origin: StudyFile | None = None,
) -> StudyResult:
    """Train the arms through their tiers, as far as any budget goes, doing only the work that the store lacks.

    Args:
        study: The study, as in a study file.
        max_tiers: Stop once every arm is this many tiers past the one that is furthest behind. With a budget,
            stop once the arms that go on have each had this many more.
        max_device_hours: Pause after about this much device time.
        stop_if_changed: Fail, instead of starting a new arm, if a setting or the data has changed.
        overrides: Changes for this run, one a line, each as for --set.
        study_file: The text that the study was read from, which is what overrides change.
        origin: The file that was deployed, which tells it from another study of the same name.
    """
    if changes := [line.strip() for line in (overrides or "").splitlines() if line.strip()]:
        changed = with_overrides(study, study_file, changes)
        if stop_if_changed:
            # Whoever wrote the overrides wants the change that they make, but no other.
            prepare_data(study, stop_if_changed=True, origin=origin)
        study, stop_if_changed = changed, False
    with _start_run(study, *prepare_data(study, stop_if_changed, origin), max_device_hours) as (run, views):
        with closing(Worker()) as worker, showing_progress(run, max_tiers):
            run_rounds(run, partial(_advance_arms, run, views, worker), max_tiers)
        result = _publish(run, views)
        if run.blocked_by:
            raise next(iter(run.blocked_by.values()))
        return result


@study_flow("rlscale-prepare-data", "Prepare data")
def prepare_data(
    study: StudyOrText, stop_if_changed: bool = False, origin: StudyFile | None = None
) -> tuple[Manifest, list[str]]:
    """Read, clean, split and tokenise a study's problems, and lock them in its store. Returns its arms, and notes."""
    quiet_libraries()
    store = open_store(study.store, study.name, writable=True)
    if origin:
        claim_store(store, study, Path(origin.path), is_named=origin.is_named)
    with Display(log_to_prefect) as display:
        while True:
            try:
                pools = split_problems(store, display, study)
                for model in study.models:
                    pin_model(store, display, model)
                return build_arms(store, display, study, pools, stop_if_changed), display.notes
            except DamagedStore as damage:
                if not remake_prepared_file(store, study, damage):
                    raise
                display.note(str(damage))


@study_flow("rlscale-evaluate", "Evaluate {study.name}")
def evaluate_study(study: StudyOrText, origin: StudyFile | None = None) -> StudyResult:
    """Score the stored checkpoints on any suite that they lack, and publish. Nothing trains."""
    with _start_run(study, *prepare_data(study, stop_if_changed=True, origin=origin)) as (run, views):
        with closing(Worker()) as worker:
            _advance_arms(run, views, worker, run.manifest.arms, last_tier=0)
        return _publish(run, views)


@study_flow("rlscale-evaluate-checkpoints", "Evaluate checkpoints for {study.name}")
def evaluate_checkpoints(
    study: StudyOrText,
    folder: str,
    name: str | None = None,
    model: str | None = None,
    seed: NonNegativeInt = 0,
    log: str | None = None,
    stop_if_changed: bool = False,
    origin: StudyFile | None = None,
) -> StudyResult:
    """Score the checkpoints that another trainer has saved since the last run, and publish. Nothing trains.

    Args:
        study: The study, as in a study file.
        folder: The trainer's output folder on the worker, or an s3:// prefix.
        name: The run's name in the study. By default it is the folder's.
        model: Which of the study's models the run started from.
        seed: Runs with one name and different seeds are repeats.
        log: The trainer's log, if the checkpoints hold none.
        stop_if_changed: Fail if a setting or the data has changed.
        origin: The file that was deployed, which tells it from another study of the same name.
    """
    source = ExternalSource(folder_address(folder), name, model, seed, log)
    with _start_run(study, *prepare_data(study, stop_if_changed, origin)) as (run, views):
        with closing(Worker()) as worker:
            score_external(run, source, partial(_advance_arm, run, views, worker, last_tier=0))
        return _publish(run, views)


@study_flow("rlscale-report", "Report on {study.name}")
def report_study(study: StudyOrText) -> StudyResult:
    """Fit the curves again from the store, and publish. No model is loaded."""
    quiet_libraries()
    with _start_run(study, load_manifest(open_store(study.store, study.name, writable=True)), []) as (run, views):
        return _publish(run, views)


@contextmanager
def _start_run(
    study: Study, manifest: Manifest, notes: list[str], max_device_hours: float | None = None
) -> Iterator[tuple[StudyRun, Views]]:
    with Display(log_to_prefect) as display:
        display.notes += notes
        run = StudyRun(open_store(study.store, study.name), manifest, display, max_device_hours)
        yield run, Views(MlflowUpdater(run), Announcer(run))


def _advance_arms(run: StudyRun, views: Views, worker: Worker, arms: list[Arm], last_tier: int) -> None:
    """Advance arms one after another on the worker, or side by side on workers of their own."""
    views.events.announce_parkings()
    groups = lanes_of_work(run.store, arms) if run.study.hardware.parallel_arms > 1 else [arms]
    lanes = min(run.study.hardware.parallel_arms, len(groups))
    if run.guard:
        run.guard.lanes = lanes
    if lanes <= 1:
        for arm in arms:
            _advance_arm(run, views, worker, arm, last_tier)
        return
    # It may still hold the GPUs of an earlier round, which the lanes would wait for.
    worker.close()
    waiting: SimpleQueue[list[Arm]] = SimpleQueue()
    for group in groups:
        waiting.put(group)

    def lane(own: Worker) -> None:
        # Closed as soon as no arm is left, since another lane may be waiting for its GPUs.
        with closing(own), suppress(Empty):
            while not own.cancelled:
                for arm in waiting.get_nowait():
                    _advance_arm(run, views, own, arm, last_tier)
        run.display.end()

    workers = [Worker() for _ in range(lanes)]
    with ThreadPoolExecutor(lanes) as threads:
        try:
            for future in as_completed([threads.submit(copy_context().run, lane, each) for each in workers]):
                future.result()
        except BaseException:
            # A signal reaches only this thread.
            for each in workers:
                each.cancelled = True
            raise


def _advance_arm(run: StudyRun, views: Views, worker: Worker, arm: Arm, last_tier: int) -> None:
    """Take an arm up the ladder in a subflow of its own. An arm with nothing to do starts none."""
    runner = ArmRunner(run, arm, worker)

    def perform(work: Work) -> None:
        do_as_task(runner, work)
        if work.kind in ("evaluate", "regrade") and not arm.branch_tiers:
            views.events.announce_arm(arm)
            views.mlflow.update_arm_if_due(arm)

    @flow(name="rlscale-arm", flow_run_name=arm.name)
    def climb_tiers(tiers: int) -> None:
        runner.advance(tiers, perform)

    try:
        if runner.has_work(last_tier):
            climb_tiers(last_tier)
    except BaseException:
        worker.close()
        # Not a task, since Prefect starts none while a flow is going down.
        views.mlflow.mark_interrupted(arm)
        raise


def _publish(run: StudyRun, views: Views) -> StudyResult:
    views.events.announce_parkings()
    for arm in with_external(run.store, run.manifest).arms:
        views.events.announce_arm(arm)
    return publish(run, views.mlflow)
