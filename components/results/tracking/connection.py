"""Finding, opening and serving MLflow."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, urlsplit

from filelock import FileLock

from rlscale.components.core.errors import UserError, suggest
from rlscale.components.runtime.services import local_mlflow_uri, mlflow_server, require_free
from rlscale.components.system.child import LOOPBACK, Child
from rlscale.components.system.home import home_folder

DEFAULT_UI_PORT = 5000
VIEW_TAG_PREFIX, VIEW_KEY, OVERLAY_KEY = "mlflow.sharedViewState.", "rlscale", "rlscale-with-logs"
VIEW_TAG = VIEW_TAG_PREFIX + VIEW_KEY
_EXPERIMENTS_PER_SEARCH = 100
# Folders and databases, which have no UI until `rlscale ui` serves one.
_LOCAL_SCHEMES = ("", "file", "sqlite", "postgresql", "mysql", "mssql")


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or local_mlflow_uri()


def experiment_name(study: str) -> str:
    """Name a study's experiment. Databricks wants a path in its workspace."""
    return f"/Shared/{study}" if _is_databricks() else study


def _is_databricks() -> bool:
    return tracking_uri().partition("://")[0] == "databricks"


def is_remote() -> bool:
    return _is_databricks() or urlsplit(tracking_uri()).scheme.partition("+")[0] not in _LOCAL_SCHEMES


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def runs_url(experiment_id: str, port: int = DEFAULT_UI_PORT, *, has_view: bool = True) -> str:
    """Return the link to an experiment's runs, in the view that rlscale has saved there."""
    if _is_databricks():
        from mlflow.utils.databricks_utils import get_databricks_host_creds

        workspace = os.environ.get("RLSCALE_MLFLOW_UI_URL") or get_databricks_host_creds(tracking_uri()).host
        return f"{without_credentials(workspace)}/ml/experiments/{experiment_id}"
    view = f"viewStateShareKey={VIEW_KEY}&" if has_view else ""
    return _page_url(f"experiments/{experiment_id}/runs?{view}", port)


def link_to_view(experiment_id: str) -> str:
    """Return a link in Markdown to the saved view, which MLflow's Back button loses. Databricks has no such view."""
    page = f"#/experiments/{experiment_id}/runs?viewStateShareKey={VIEW_KEY}&workflowType=machine_learning"
    way_back = "If MLflow has switched to GenAI, choose Model training at the top left, and it will stay there."
    return "" if _is_databricks() else f"[Open the table and the chart of all runs]({page}). {way_back}"


def overlay_url(experiment_ids: Sequence[str]) -> str | None:
    """Return the link to several experiments' runs, in the view saved in the first. Databricks is given none."""
    listed = quote(json.dumps(experiment_ids, separators=(",", ":")))
    page = f"compare-experiments/s?experiments={listed}&viewStateShareKey={OVERLAY_KEY}&"
    return None if _is_databricks() else _page_url(page, DEFAULT_UI_PORT)


def _page_url(page: str, port: int) -> str:
    server = tracking_uri() if is_remote() else f"http://{LOOPBACK}:{port}"
    # Inside a container, the address that reaches the server is not the one that a browser needs.
    base = without_credentials(os.environ.get("RLSCALE_MLFLOW_UI_URL") or server)
    # Without the workflow's type, MLflow opens its GenAI overview, which shows no runs.
    return f"{base}/#/{page}workflowType=machine_learning"


def open_client() -> Any:
    from mlflow import MlflowClient

    # Two processes that create the database at once corrupt its migration.
    with FileLock(home_folder("mlflow") / "open.lock"):
        return MlflowClient(tracking_uri())


@contextmanager
def serve_ui(study: str | None, port: int) -> Iterator[tuple[str, Child | None]]:
    """Yield the link to a study's runs, and the server that was started for it unless MLflow is served elsewhere."""
    experiment = open_client().get_experiment(_experiment_id(study))
    url = runs_url(experiment.experiment_id, port, has_view=VIEW_TAG in experiment.tags)
    if is_remote():
        yield url, None
        return
    require_free(port, "--port")
    server = mlflow_server(port, tracking_uri())
    try:
        server.start()
        server.wait()
        yield url, server.child
    finally:
        server.stop(grace_seconds=0)


def _experiment_id(study: str | None) -> str:
    """Find the named study's experiment, or else the one with the newest run."""
    client = open_client()
    if study and (found := client.get_experiment_by_name(experiment_name(study))):
        return str(found.experiment_id)
    experiments = list(every_page(client.search_experiments))
    if study:
        names = [each.name.removeprefix(experiment_name("")) for each in experiments]
        raise UserError(f"MLflow has no study '{study}'; run it first. {suggest(study, names)}")
    return with_newest_run(client, [each.experiment_id for each in experiments]) or "0"


def with_newest_run(client: Any, experiment_ids: Sequence[str]) -> str | None:
    newest = []
    for start in range(0, len(experiment_ids), _EXPERIMENTS_PER_SEARCH):
        some = experiment_ids[start : start + _EXPERIMENTS_PER_SEARCH]
        newest += client.search_runs(some, max_results=1, order_by=["start_time DESC"])
    return str(max(newest, key=lambda run: run.info.start_time or 0).info.experiment_id) if newest else None


def every_page(search: Callable[..., Any], *arguments: object, **options: object) -> Iterator[Any]:
    page = search(*arguments, **options)
    yield from page
    while page.token:
        page = search(*arguments, **options, page_token=page.token)
        yield from page
