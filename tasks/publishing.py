"""The tasks that publish a study's results: as a report, in MLflow, and as Prefect's artifacts."""

import os
import re
from contextlib import suppress
from pathlib import Path

from prefect import task
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run

from rlscale.components.core.units import compact
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.html import write_report
from rlscale.components.results.sentences import headline
from rlscale.components.results.study_result import StudyResult
from rlscale.components.results.tracking.background import MlflowUpdater
from rlscale.components.results.tracking.connection import without_credentials
from rlscale.components.study.runner import StudyRun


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


def publish_artifacts(result: StudyResult) -> None:
    """Show the answer in Prefect's UI. It is only a view, so a failure does not fail the run."""
    key = "rlscale-" + re.sub(r"[^a-z0-9]", "-", result.study.lower())
    with suppress(Exception):
        create_markdown_artifact(markdown_summary(result), key, "The study's answer and forecasts")
        if result.mlflow_url:
            create_link_artifact(result.mlflow_url, "The runs in MLflow", f"{key}-mlflow")


def markdown_summary(result: StudyResult) -> str:
    """Write the results as Markdown for Prefect's UI, with none of the data's or the model's text."""
    lines = [f"# {result.study}", ""]
    if result.mlflow_url:
        lines += [f"[Curves and the report in MLflow]({result.mlflow_url})", ""]
    for paragraph in headline(result):
        lines += [f"**{paragraph}**", ""]
    for arm in result.arms:
        lines += [f"## {arm.name}: {arm.status}", "", " ".join(filter(None, [arm.answer, arm.reason])), ""]
        lines += [f"| Tier ({arm.tier_unit}) | FLOPs | Forecast (90%) | Score on {arm.suite} |", "|---|---|---|---|"]
        for tier in arm.tiers:
            score = "" if tier.score is None else f"{tier.score:.3f}"
            cells = [compact(tier.budget), compact(tier.flops) if tier.flops else "", str(tier.forecast or ""), score]
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)
