"""Serving MLflow's UI on this machine."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from rlscale.components.errors import UserError, suggest
from rlscale.components.home import home_folder
from rlscale.components.processes.child import LOOPBACK, Child
from rlscale.components.tracking.client import open_client
from rlscale.components.tracking.location import is_remote, runs_url, tracking_uri


@contextmanager
def serve_ui(study: str | None, port: int) -> Iterator[tuple[str, Child | None]]:
    """The address of the runs view, and the server unless MLflow is already served elsewhere."""
    url = runs_url(_experiment_id(study), port)
    if is_remote():
        yield url, None
        return
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Port {port} is taken or not allowed. Choose another with --port.") from error
    arguments = ["server", f"--host={LOOPBACK}", f"--port={port}", "--workers=1"]
    environment = {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(),
        "MLFLOW_ARTIFACTS_DESTINATION": str(home_folder("mlflow", "artifacts")),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    server = Child("mlflow", "mlflow", arguments, environment)
    try:
        server.wait_until_serving(port, "/health")
        yield url, server
    finally:
        server.stop()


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
