"""The tasks that publish a study's results: as a report, in MLflow, and as Prefect's artifacts."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from prefect import task
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.runtime import deployment, flow_run

from rlscale.components.core.hashing import content_id
from rlscale.components.core.records import Record
from rlscale.components.core.units import compact
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.html import REPORT_KEY, write_report
from rlscale.components.results.study_result import StudyResult
from rlscale.components.results.tracking.background import MlflowUpdater
from rlscale.components.results.tracking.connection import tracking_uri, without_credentials
from rlscale.components.study.scheduling.runner import StudyRun

_PUBLISHED_KEY = "published.json"


class Published(Record):
    """What was last published in full, so that a scheduled run can tell that it has nothing to add."""

    state: str
    mlflow_url: str


def publish(run: StudyRun, mlflow: MlflowUpdater, overrides: Sequence[str]) -> StudyResult:
    """Fit the curves and publish them. A deployed run that has nothing new only says so."""
    last = run.store.find(_PUBLISHED_KEY, Published) if deployment.id and not run.has_begun_work else None
    result = analyse_study(run.store, run.manifest) if last else fit_curves(run)
    state = content_id([result.model_dump(mode="json"), run.study.model_dump(mode="json"), tracking_uri()])
    if last and last.state == state and REPORT_KEY in run.store.backend.children(""):
        run.display.say(f"Nothing to do: {_why_idle(result)}, and the results are published already.")
        result.report, result.mlflow_url = run.store.backend.address(REPORT_KEY), last.mlflow_url
    else:
        result.report = publish_report(run, mlflow, result)
        result.mlflow_url = url = track_study(run, mlflow, result, result.report)
        publish_artifacts(result, overrides)
        if url:
            run.store.update(_PUBLISHED_KEY, Published, lambda _: Published(state=state, mlflow_url=url))
    result.steps_trained, result.notes = run.steps_trained, run.display.notes
    return result


def _why_idle(result: StudyResult) -> str:
    statuses = Counter(arm.status for arm in result.arms)
    return "of the study's arms, " + " and ".join(
        f"{count:,} {'is' if count == 1 else 'are'} {status}" for status, count in statuses.items()
    )


@task(name="Fit curves", task_run_name="Fit curves", cache_policy=NO_CACHE)
def fit_curves(run: StudyRun) -> StudyResult:
    run.display.begin("Fitting curves")
    return analyse_study(run.store, run.manifest)


@task(name="Write report", task_run_name="Write report", cache_policy=NO_CACHE)
def publish_report(run: StudyRun, mlflow: MlflowUpdater, result: StudyResult) -> str:
    run.display.begin("Writing the report")
    with mlflow.lock:
        return write_report(run.store, run.manifest, result)


@task(name="Track study", task_run_name="Publish to MLflow", cache_policy=NO_CACHE)
def track_study(run: StudyRun, mlflow: MlflowUpdater, result: StudyResult, report: str) -> str | None:
    run.display.begin("Updating MLflow")
    # The temporary server of `rlscale run` has no UI to link to.
    link = flow_run.ui_url if os.environ.get("PREFECT_API_URL") else None
    return mlflow.update_study(result, Path(report), without_credentials(link) if link else None)


def artifact_key(study: str) -> str:
    return "rlscale-" + re.sub(r"[^a-z0-9]", "-", study.lower())


def publish_artifacts(result: StudyResult, overrides: Sequence[str]) -> None:
    """Show the answer in Prefect's UI. It is only a view, so a failure does not fail the run."""
    key = artifact_key(result.study)
    with suppress(Exception):
        create_markdown_artifact(markdown_summary(result, overrides), key, "The study's answer and forecasts")
        if result.mlflow_url:
            create_link_artifact(result.mlflow_url, "The runs in MLflow", f"{key}-mlflow")


def markdown_summary(result: StudyResult, overrides: Sequence[str] = ()) -> str:
    """Write the results as Markdown for Prefect's UI, with none of the data's or the model's text."""
    lines = [f"# {result.study}", ""]
    if overrides:
        lines += ["This run changed the study by:", "", *(f"    {each}" for each in overrides), ""]
    if result.mlflow_url:
        lines += [f"[Curves and the report in MLflow]({result.mlflow_url})", ""]
    for paragraph in [*result.alarms, f"**{result.answer}**", result.next_step, result.spending.answer]:
        lines += [paragraph, ""]
    arms = result.best_first()
    lines += ["## The arms, best first", ""]
    lines += ["| Arm | Status | Step | Score | Forecast at 10x | Why it stopped |", "|---" * 6 + "|"]
    for arm in arms:
        step, score = (str(arm.curve[-1].step), f"{arm.curve[-1].score:.3f}") if arm.curve else ("", "")
        lines.append(_row(arm.name, arm.label, step, score, arm.forecast_in_words, arm.status_in_words))
    lines += ["", f"## The tiers of {arms[0].name}", ""]
    lines += [f"| Tier ({arms[0].tier_unit}) | FLOPs | Forecast (90%) | Score on {arms[0].suite} |", "|---" * 4 + "|"]
    for tier in arms[0].tiers:
        flops, score = compact(tier.flops) if tier.flops else "", "" if tier.score is None else f"{tier.score:.3f}"
        lines.append(_row(compact(tier.budget), flops, str(tier.forecast or ""), score))
    return "\n".join(lines)


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"
