"""The flows that can be deployed: a whole study, and its parts alone, and the scoring of other trainers' checkpoints.

Deployments name these functions by their path, so they must keep their names and stay in this module.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from rlscale.components.core.arm import Arm
from rlscale.components.core.settings.schema import Study
from rlscale.components.drivers.checkpoints import Work
from rlscale.components.drivers.folder.start import register_run
from rlscale.components.drivers.registry import driver_of, with_all_arms
from rlscale.components.results.study_result import StudyResult
from rlscale.components.results.tracking.background import MlflowUpdater
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import Manifest, load_manifest
from rlscale.components.storage.store import DamagedStore, Store, open_store
from rlscale.components.storage.trainer_folder import folder_address
from rlscale.components.study.preparing.origins import StudyFile, claim_store
from rlscale.components.study.preparing.prepare import remake_prepared_file
from rlscale.components.study.scheduling.following import follow_folder
from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.system.display import Display
from rlscale.components.system.home import quiet_libraries
from rlscale.flows.study_flow import StudyOrText, overridden_study, overrides_in, study_flow
from rlscale.tasks.data import build_arms, pin_model, split_problems
from rlscale.tasks.events import Announcer
from rlscale.tasks.progress import showing_progress
from rlscale.tasks.publishing import publish
from rlscale.tasks.run_log import log_to_prefect
from rlscale.tasks.work import do_as_task


class _PrefectRun(StudyRun):
    """A run with a task for each piece of work, which keeps MLflow and Prefect told."""

    def __init__(self, store: Store, manifest: Manifest, display: Display, max_device_hours: float | None) -> None:
        super().__init__(store, manifest, display, max_device_hours)
        self._mlflow, self._events = MlflowUpdater(self), Announcer(self)

    def around_arm(self, arm: Arm, take_turn: Callable[[], None]) -> None:
        try:
            take_turn()
        except BaseException:
            with suppress(Exception):
                step = ArmHistory(self.store, arm.id).ledger().steps
                log_to_prefect(f"{arm.name} was stopped. It is stored up to step {step}, and will go on from there.")
            # Not a task, since Prefect starts none while a flow is going down.
            self._mlflow.mark_interrupted(arm)
            raise

    def around_work(self, arm: Arm, work: Work, do: Callable[[], None]) -> None:
        do_as_task(arm, work, do, trains=driver_of(self.store, self.study, arm).trains)
        if work.kind in ("evaluate", "regrade") and not arm.parent:
            self._events.announce_arm_soon(arm)
            self._mlflow.update_arm_if_due(arm)

    def after_decision(self) -> None:
        self._events.announce_parkings()

    def publish(self, overrides: Sequence[str] = ()) -> StudyResult:
        self._events.announce_parkings()
        for arm in with_all_arms(self.store, self.manifest).arms:
            self._events.announce_arm(arm)
        return publish(self, self._mlflow, overrides)


@study_flow("rlscale-study", "{study.name}")
def run_study(
    study: StudyOrText,
    max_tiers: PositiveInt | None = None,
    max_device_hours: PositiveFloat | None = None,
    stop_if_changed: bool = False,
    overrides: str | None = "",
    origin: StudyFile | None = None,
) -> StudyResult:
    """Train the arms through their tiers, as far as any budget goes, doing only the work that the store lacks.

    Args:
        study: The text of a study file, or its keys as JSON.
        max_tiers: Stop once every arm is this many tiers past the one that is furthest behind. With a budget,
            stop once the arms that go on have each had this many more.
        max_device_hours: Pause after about this much device time.
        stop_if_changed: Fail, instead of starting a new arm, if a setting or the data has changed.
        overrides: Changes for this run, as in recipes.lr=3e-4. Press Enter to add another.
        origin: The file that was deployed, which tells it from another study of the same name.
    """
    if changes := overrides_in(overrides):
        changed = overridden_study(changes)
        log_to_prefect(f"For this run, the study is changed by {' and '.join(changes)}.")
        if stop_if_changed:
            # Whoever wrote the overrides wants the change that they make, but no other.
            prepare_data(study, stop_if_changed=True, origin=origin)
        study, stop_if_changed = changed, False
    with _start_run(study, *prepare_data(study, stop_if_changed, origin), max_device_hours) as run:
        with showing_progress(run, max_tiers):
            run.train(max_tiers=max_tiers)
        result = run.publish(changes)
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
    with _start_run(study, *prepare_data(study, stop_if_changed=True, origin=origin)) as run:
        run.score()
        return run.publish()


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
        study: The text of a study file, or its keys as JSON.
        folder: The trainer's output folder on the worker, or an s3:// prefix.
        name: The run's name in the study. By default it is the folder's.
        model: Which of the study's models the run started from.
        seed: Runs with one name and different seeds are repeats.
        log: The trainer's log, if the checkpoints hold none.
        stop_if_changed: Fail if a setting or the data has changed.
        origin: The file that was deployed, which tells it from another study of the same name.
    """
    address = folder_address(folder)
    with _start_run(study, *prepare_data(study, stop_if_changed, origin)) as run:
        follow_folder(run, register_run(run.store, run.manifest, address, name, model, seed), log)
        return run.publish()


@study_flow("rlscale-report", "Report on {study.name}")
def report_study(study: StudyOrText) -> StudyResult:
    """Fit the curves again from the store, and publish. No model is loaded."""
    quiet_libraries()
    with _start_run(study, load_manifest(open_store(study.store, study.name, writable=True)), []) as run:
        return run.publish()


@contextmanager
def _start_run(
    study: Study, manifest: Manifest, notes: list[str], max_device_hours: float | None = None
) -> Iterator[_PrefectRun]:
    with Display(log_to_prefect) as display:
        display.notes += notes
        yield _PrefectRun(open_store(study.store, study.name), manifest, display, max_device_hours)
