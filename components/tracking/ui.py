"""Serving MLflow's UI on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager

from rlscale.components.errors import UserError, suggest
from rlscale.components.processes.child import Child
from rlscale.components.stack.services import mlflow_server, require_free
from rlscale.components.tracking.client import open_client
from rlscale.components.tracking.location import is_remote, runs_url, tracking_uri


@contextmanager
def serve_ui(study: str | None, port: int) -> Iterator[tuple[str, Child | None]]:
    """The address of the runs view, and the server unless MLflow is already served elsewhere."""
    url = runs_url(_experiment_id(study), port)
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
    """The named study's experiment, or else the one with the newest run."""
    client = open_client()
    experiments = {each.name: str(each.experiment_id) for each in client.search_experiments()}
    if study is None:
        runs = client.search_runs(list(experiments.values()), max_results=1, order_by=["start_time DESC"])
        return str(runs[0].info.experiment_id) if runs else "0"
    if study not in experiments:
        raise UserError(f"MLflow has no study '{study}'; run it first. {suggest(study, experiments)}")
    return experiments[study]
