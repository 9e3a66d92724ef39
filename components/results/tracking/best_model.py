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

from rlscale.components.core.hashing import content_id
from rlscale.components.drivers.checkpoints import CheckpointDriver
from rlscale.components.drivers.registry import driver_of
from rlscale.components.results.tracking.experiment import KEY_TAG
from rlscale.components.study.export import EXCERPT_FOLDER, EXCERPT_IS_WHOLE, CheckpointAddress, write_excerpt
from rlscale.components.study.standing import BestCheckpoint

# Every logged model names this module, so it can never move.
_LOADER, _ADDRESS_FILE = "rlscale.api.logged_model", "checkpoint.json"
_COPY_TAG = "rlscale.has_weights"
_TIMEOUT, _SECONDS_TO_STORE_A_FILE = "MLFLOW_HTTP_REQUEST_TIMEOUT", 1800


class BestModel:
    def __init__(self, client: Any, driver: CheckpointDriver, run_id: str, best: BestCheckpoint) -> None:
        """Log an arm's best checkpoint, which may be a branch's, as a model of its run, unless it is there already."""
        branches = {each.name: each for each in driver.branches(driver.history.checkpoints())}
        self._client = client
        self._driver = driver_of(driver.store, driver.study, branches.get(best.arm, driver.arm))
        [self._checkpoint] = [each for each in self._driver.history.checkpoints() if each.step == best.step]
        self._model = self._find_or_create(run_id)
        self.uri = str(self._model.model_uri)
        if not self._model.metrics:
            client.log_metric(run_id, "checkpoint_score", best.score, step=best.step, model_id=self._model.model_id)

    def _find_or_create(self, run_id: str) -> Any:
        client, store, arm, step = self._client, self._driver.store, self._driver.arm, self._checkpoint.step
        address = CheckpointAddress(store=store.address, arm=arm.id, step=step, weights=self._checkpoint.weights_id)
        if arm.parent:
            address.arm, address.branch = arm.parent, arm.id
        key = content_id([address.model_dump(exclude_none=True), run_id])
        experiment_id = client.get_run(run_id).info.experiment_id
        for found in client.search_logged_models([experiment_id], f"tags.`{KEY_TAG}` = '{key}'"):
            if found.status == "READY":
                return found
            client.delete_logged_model(found.model_id)
        name, params = re.sub(r"[^\w-]", "-", f"{arm.name}-step{step}"), {"arm": arm.name, "step": str(step)}
        model = client.create_logged_model(experiment_id, name, run_id, tags={KEY_TAG: key}, params=params)
        limit = ParamSpec("max_new_tokens", "long", arm.suites[0].max_new_tokens)
        signature = ModelSignature(Schema([ColSpec("string")]), Schema([ColSpec("string")]), ParamSchema([limit]))
        described = Model(model.artifact_location, run_id, signature=signature, model_id=model.model_id)
        with store.staging() as folder:
            (folder / _ADDRESS_FILE).write_text(address.model_dump_json(indent=1))
            mlflow.pyfunc.add_to_model(described, _LOADER, data=_ADDRESS_FILE).save(str(folder / "MLmodel"))
            client.log_model_artifacts(model.model_id, str(folder))
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step)])
        client.finalize_logged_model(model.model_id, "READY")
        return model

    def copy_weights(self) -> None:
        """Give the model its own copy of the weights, unless it has one."""
        if _COPY_TAG in self._model.tags:
            return
        client, model_id = self._client, self._model.model_id
        with self._driver.store.staging() as folder, _patience():
            write_excerpt(self._driver, self._checkpoint, folder / EXCERPT_FOLDER)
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
