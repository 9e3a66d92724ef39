"""Writing a checkpoint. Its files go to the store in the background, and the head moves once all ranks' have."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from rlscale.components.errors import ArmStopped
from rlscale.components.hashing import content_id
from rlscale.components.models.weights import save_adapter, save_model, whole_state
from rlscale.components.storage.arms import ArmHistory, Checkpoint, StepRecord, checkpoint_id
from rlscale.components.storage.store import Files
from rlscale.components.study.arm import Arm
from rlscale.components.training.episodes import Episode
from rlscale.components.training.network import Network
from rlscale.components.training.state import save_state
from rlscale.components.training.trainer import Trainer


def require_usable(network: Network) -> None:
    """The last update has had no step after it to show that it broke the model."""
    shards = (getattr(each, "to_local", each.detach)() for each in network.policy.model.parameters())
    finite = all(torch.stack(shard.aminmax()).isfinite().all() for shard in shards if shard.numel())
    if not all(network.team.gather(finite)):
        raise ArmStopped("the weights are not finite")
    if not network.score_all([Episode([5, 6], [7, 8])], 1.0)[0].isfinite().all():
        raise ArmStopped("the model's output is not finite")


def write_weights(arm: Arm, network: Network, folder: Path, *, as_adapter: bool) -> None:
    """Every rank calls this, and the leader writes."""
    model = network.policy.model
    state = whole_state(model, keep=network.team.leads, trained_only=as_adapter)
    if network.team.leads and as_adapter:
        save_adapter(state, folder)
    elif network.team.leads:
        save_model(model, state, folder, arm.model.end_tokens)


class PendingCheckpoint:
    def __init__(
        self, history: ArmHistory, arm: Arm, trainer: Trainer, parent: str, steps: list[StepRecord], evaluated: bool
    ) -> None:
        started, store, network = time.perf_counter(), history.store, trainer.updater.policy.network
        self._history, self._arm, self._team = history, arm, network.team
        require_usable(network)
        name = self._team.from_leader(lambda: checkpoint_id(trainer.ledger.steps))
        self._fields = {"id": name, "parent": parent, "ledger": trainer.ledger, "steps": steps, "evaluated": evaluated}
        writers: dict[str, Callable[[Path], None]] = {
            "optimizer": lambda folder: save_state(trainer.updater.state(), trainer.maker.position, folder, self._team),
            "weights": lambda folder: write_weights(arm, network, folder, as_adapter=bool(arm.recipe.lora)),
        }
        threads = ThreadPoolExecutor(2)
        # The larger goes first, so that it is on its way while the other is written.
        self._uploads = [
            threads.submit(store.put_staged, f"{history.prefix}/files/{name}-{kind}", store.stage(write))
            for kind, write in writers.items()
        ]
        threads.shutdown(wait=False)
        self.id = name
        self._seconds = time.perf_counter() - started

    def is_stored(self) -> bool:
        return all(self._team.gather(all(upload.done() for upload in self._uploads)))

    def commit(self, lease: str, keep_states: int) -> None:
        started = time.perf_counter()
        optimizer, weights = (_joined(self._team.gather(upload.result())) for upload in self._uploads)
        tensors = [sha for file, sha in weights.sha256.items() if file.endswith(".safetensors")]

        def advance() -> None:
            known = {
                "time": time.time(),
                "seconds": self._seconds + time.perf_counter() - started,
                "weights_id": content_id([self._arm.start_id, tensors] if self._arm.recipe.lora else tensors),
                "weights": weights,
                "optimizer": optimizer,
            }
            self._history.commit(lease, Checkpoint.model_validate(self._fields | known))
            self._history.prune(lease, keep_states)

        self._team.from_leader(advance)


def _joined(shares: list[Files]) -> Files:
    return Files(prefix=shares[0].prefix, sha256={name: sha for share in shares for name, sha in share.sha256.items()})
