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


def runs_url(experiment_id: str, port: int = DEFAULT_UI_PORT) -> str:
    base = f"http://{LOOPBACK}:{port}"
    if is_remote():
        parts = urlsplit(tracking_uri())
        base = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    # Without the query, MLflow opens its GenAI overview, which shows no runs.
    return f"{base}/#/experiments/{experiment_id}/runs?workflowType=machine_learning"
