"""The report and MLflow. Both are views, so MLflow's failures never stop a run."""

import time
from collections.abc import Callable
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from rlscale.components.report.html import write_report
from rlscale.components.study.analysis import analyse_arm, analyse_study
from rlscale.components.study.results import StudyResult
from rlscale.components.tracking.view import MlflowView
from rlscale.tasks.session import session

_LEAST_SECONDS_BETWEEN_SYNCS = 30.0
_WORK_PER_SYNC = 50


def _in_mlflow(action: Callable[[MlflowView], None]) -> str | None:
    run, started = session(), time.monotonic()
    try:
        view = MlflowView(run.store, run.manifest)
        action(view)
        return view.url
    except Exception as error:
        # Only the type: the text of a connection error can hold a password.
        run.note(
            f"MLflow could not be updated ({type(error).__name__}); check MLFLOW_TRACKING_URI and the server. "
            "Nothing is lost: the next run brings it up to date from the store."
        )
        return None
    finally:
        now = time.monotonic()
        run.next_tracking = now + max(_LEAST_SECONDS_BETWEEN_SYNCS, min(600, _WORK_PER_SYNC * (now - started)))


def tracking_is_due() -> bool:
    return time.monotonic() >= session().next_tracking


@task(name="Track arm", task_run_name="Update MLflow", cache_policy=NO_CACHE)
def track_arm(arm_id: str) -> None:
    run = session()
    run.display.begin("Updating MLflow")
    arm = run.manifest.arm(arm_id)
    _in_mlflow(lambda view: view.sync_arm(arm, analyse_arm(run.store, arm, run.manifest.study.tiers)))


def track_interruption(arm_id: str) -> None:
    """Not a task: Prefect starts none while a flow is going down."""
    _in_mlflow(lambda view: view.mark_interrupted(session().manifest.arm(arm_id)))


@task(name="Fit curves", task_run_name="Fit curves", cache_policy=NO_CACHE)
def fit_curves() -> StudyResult:
    session().display.begin("Fitting curves")
    return analyse_study(session().store, session().manifest)


@task(name="Write report", task_run_name="Write report", cache_policy=NO_CACHE)
def publish_report(result: StudyResult) -> str:
    session().display.begin("Writing the report")
    return write_report(session().store, session().manifest, result)


@task(name="Track study", task_run_name="Publish to MLflow", cache_policy=NO_CACHE)
def track_study(result: StudyResult, report: str) -> str | None:
    session().display.begin("Updating MLflow")
    return _in_mlflow(lambda view: view.sync_study(result, Path(report)))
