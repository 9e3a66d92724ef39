"""Where MLflow is. Nothing here imports it."""

import os
from urllib.parse import urlsplit

from rlscale.components.home import home
from rlscale.components.processes.child import LOOPBACK

DEFAULT_UI_PORT = 5000


def local_uri() -> str:
    return f"sqlite:///{home() / 'mlflow' / 'mlflow.db'}"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or local_uri()


def is_remote() -> bool:
    return tracking_uri().startswith(("http://", "https://"))


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def runs_url(experiment_id: str, port: int = DEFAULT_UI_PORT) -> str:
    base = without_credentials(tracking_uri()) if is_remote() else f"http://{LOOPBACK}:{port}"
    # Inside a container, the address that reaches the server is not the one that a browser needs.
    base = without_credentials(public) if (public := os.environ.get("RLSCALE_MLFLOW_UI_URL")) else base
    # Without the query, MLflow opens its GenAI overview, which shows no runs.
    return f"{base}/#/experiments/{experiment_id}/runs?workflowType=machine_learning"
