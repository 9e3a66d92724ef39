"""The report, MLflow and Prefect's artifacts. All are views, so their servers' failures never stop a run."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from prefect import task
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run

from rlscale.components.report.html import write_report
from rlscale.components.report.summary import markdown_summary
from rlscale.components.study.analysis import analyse_arm, analyse_study
from rlscale.components.study.results import StudyResult
from rlscale.components.tracking.location import without_credentials
from rlscale.components.tracking.view import MlflowView
from rlscale.tasks.session import session

_SECONDS_TO_WAIT_WHEN_INTERRUPTED = 10


def _in_mlflow(action: Callable[[MlflowView], None]) -> str | None:
    run = session()
    try:
        view = MlflowView(run.store, run.manifest)
        action(view)
        return view.url
    except Exception as error:
        # Only the type: the text of a connection error can hold a password.
        run.note(
            f"MLflow could not be updated ({type(error).__name__}); check MLFLOW_TRACKING_URI and the server. "
            "Nothing is lost: the next run, or `rlscale sync`, brings it up to date from the store."
        )
        return None


def track_arm(arm_id: str) -> None:
    """In the background, and only now and then."""
    run = session()
    arm = run.manifest.arm(arm_id)

    def sync(view: MlflowView) -> None:
        view.sync_arm(arm, analyse_arm(run.store, arm, run.manifest.study.tiers))

    if run.tracking.is_due:
        run.tracking.start(lambda: _in_mlflow(sync))


def track_interruption(arm_id: str) -> None:
    """Not a task: Prefect starts none while a flow is going down."""
    lock = session().tracking.lock
    if lock.acquire(timeout=_SECONDS_TO_WAIT_WHEN_INTERRUPTED):
        try:
            _in_mlflow(lambda view: view.mark_interrupted(session().manifest.arm(arm_id)))
        finally:
            lock.release()


@task(name="Fit curves", task_run_name="Fit curves", cache_policy=NO_CACHE)
def fit_curves() -> StudyResult:
    session().display.begin("Fitting curves")
    return analyse_study(session().store, session().manifest)


@task(name="Write report", task_run_name="Write report", cache_policy=NO_CACHE)
def publish_report(result: StudyResult) -> str:
    session().display.begin("Writing the report")
    with session().tracking.lock:
        return write_report(session().store, session().manifest, result)


@task(name="Track study", task_run_name="Publish to MLflow", cache_policy=NO_CACHE)
def track_study(result: StudyResult, report: str) -> str | None:
    session().display.begin("Updating MLflow")
    with session().tracking.lock:
        return _in_mlflow(lambda view: view.sync_study(result, Path(report), _flow_run_url()))


def _flow_run_url() -> str | None:
    """None on the temporary server, which has no UI."""
    address = flow_run.ui_url if os.environ.get("PREFECT_API_URL") else None
    return without_credentials(address) if address else None


def publish_artifacts(result: StudyResult) -> None:
    key = "rlscale-" + re.sub(r"[^a-z0-9]", "-", result.study.lower())
    with suppress(Exception):
        create_markdown_artifact(markdown_summary(result), key, "The study's answer and forecasts")
        if result.mlflow_url:
            create_link_artifact(result.mlflow_url, "The runs in MLflow", f"{key}-mlflow")
