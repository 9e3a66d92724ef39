"""Opening MLflow."""

from typing import Any

from filelock import FileLock
from mlflow import MlflowClient

from rlscale.components.home import home_folder
from rlscale.components.tracking.location import tracking_uri


def open_client() -> Any:
    # Two processes that create the database at once corrupt its migration.
    with FileLock(home_folder("mlflow") / "open.lock"):
        return MlflowClient(tracking_uri())
