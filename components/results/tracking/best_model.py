"""The best checkpoint as a logged model, which holds its address in the store and a copy that outlasts the store."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlflow.pyfunc
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from rlscale.components.core.arm import Arm
from rlscale.components.core.hashing import content_id
from rlscale.components.drivers.checkpoints import CheckpointDriver
from rlscale.components.results.tracking.experiment import Experiment
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.study.exporting.excerpt import EXCERPT_FOLDER, EXCERPT_IS_WHOLE, write_excerpt
from rlscale.components.study.exporting.export import CheckpointAddress

# Every logged model names this module, so it can never move.
_LOADER, _ADDRESS_FILE = "rlscale.api.logged_model", "checkpoint.json"
_KEY_TAG, _COPY_TAG = "rlscale.key", "rlscale.has_weights"
_TIMEOUT, _SECONDS_TO_STORE_A_FILE = "MLFLOW_HTTP_REQUEST_TIMEOUT", 1800


def log_checkpoint(experiment: Experiment, run_id: str, store: Store, arm: Arm, checkpoint: Checkpoint) -> str:
    """Log a checkpoint as a model unless it is there already, and return the URI that loads or registers it."""
    address = CheckpointAddress(store=store.address, arm=arm.id, step=checkpoint.step, weights=checkpoint.weights_id)
    client, key = experiment.client, content_id([address.model_dump(), run_id])
    for found in client.search_logged_models([experiment.id], f"tags.`{_KEY_TAG}` = '{key}'"):
        if found.status == "READY":
            return str(found.model_uri)
        client.delete_logged_model(found.model_id)
    name = re.sub(r"[^\w-]", "-", f"{arm.name}-step{checkpoint.step}")
    params = {"arm": arm.name, "step": str(checkpoint.step)}
    model = client.create_logged_model(experiment.id, name, source_run_id=run_id, tags={_KEY_TAG: key}, params=params)
    with store.staging() as folder:
        (folder / _ADDRESS_FILE).write_text(address.model_dump_json(indent=1))
        _description(model, run_id, arm).save(str(folder / "MLmodel"))
        client.log_model_artifacts(model.model_id, str(folder))
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, checkpoint.step)])
    client.finalize_logged_model(model.model_id, "READY")
    return str(model.model_uri)


def copy_weights(experiment: Experiment, model_uri: str, driver: CheckpointDriver, checkpoint: Checkpoint) -> None:
    """Give a logged model its own copy of the weights, unless it has one."""
    client, model_id = experiment.client, model_uri.removeprefix("models:/")
    if _COPY_TAG in client.get_logged_model(model_id).tags:
        return
    with driver.store.staging() as folder, _patience():
        write_excerpt(driver, checkpoint, folder / EXCERPT_FOLDER)
        client.log_model_artifacts(model_id, str(folder))
        (folder / EXCERPT_IS_WHOLE).touch()
        client.log_model_artifact(model_id, str(folder / EXCERPT_IS_WHOLE))
    client.set_logged_model_tags(model_id, {_COPY_TAG: "yes"})


@contextmanager
def _patience() -> Iterator[None]:
    """Wait longer for a reply, since a server answers an upload only once it has passed the whole file on."""
    usual = os.environ.get(_TIMEOUT, "120")
    os.environ[_TIMEOUT] = str(max(int(usual), _SECONDS_TO_STORE_A_FILE))
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = usual


def _description(logged: Any, run_id: str, arm: Arm) -> Any:
    limit = ParamSpec("max_new_tokens", "long", arm.suites[0].max_new_tokens)
    signature = ModelSignature(Schema([ColSpec("string")]), Schema([ColSpec("string")]), ParamSchema([limit]))
    model = Model(logged.artifact_location, run_id, signature=signature, model_id=logged.model_id)
    return mlflow.pyfunc.add_to_model(model, _LOADER, data=_ADDRESS_FILE)
