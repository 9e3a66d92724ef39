"""Training up to the next evaluated checkpoint. Those on the way are stored while training goes on."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from rlscale.components.core.arm import Arm
from rlscale.components.core.episode import Episode
from rlscale.components.core.errors import ArmStopped
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Budget, Ledger
from rlscale.components.core.records import Files
from rlscale.components.core.settings.schema import Checkpoints
from rlscale.components.models.network import Network
from rlscale.components.models.weights import save_adapter, save_model, whole_state
from rlscale.components.storage.history import ArmHistory, Checkpoint, StepRecord, checkpoint_id
from rlscale.components.storage.retention import prune
from rlscale.components.training.batches import OutOfProblems
from rlscale.components.training.loop import Trainer
from rlscale.components.training.schedule import next_grid_step
from rlscale.components.training.state import save_state

_SECONDS_BETWEEN_NOTES = 1.0
_NOTES = ThreadPoolExecutor(1)


def train_until(
    budget: Budget,
    trainer: Trainer,
    writer: "CheckpointWriter",
    pause_after: float | None,
    on_step: Callable[[StepRecord], None],
) -> None:
    """Train to the next step that is to be evaluated, which is on the grid or ends the tier, and commit it.

    Training pauses sooner, with a checkpoint to resume from, once it has used `pause_after` device-hours.
    """
    grid_step, hours = next_grid_step(writer.settings, trainer.ledger.steps), 0.0
    while True:
        try:
            step = trainer.step()
        except OutOfProblems:
            writer.save(evaluated=True)
            # No rank may report the end while the leader still commits.
            trainer.ranks.gather(None)
            raise
        hours += step.cost.device_hours
        writer.add(step)
        on_step(step)
        evaluated = trainer.ledger.steps >= grid_step or budget.is_reached_by(trainer.ledger)
        if evaluated or (pause_after is not None and hours >= pause_after):
            writer.save(evaluated=evaluated)
            return
        writer.save_in_background_if_due()


class CheckpointWriter:
    """Turns a trainer's steps into checkpoints, and keeps the store told of the work that is not saved yet."""

    def __init__(self, trainer: Trainer, history: ArmHistory, lease: str, settings: Checkpoints, parent: str) -> None:
        self.settings, self.latest = settings, parent
        self._trainer, self._history, self._lease = trainer, history, lease
        self._steps: list[StepRecord] = []
        self._pending: PendingCheckpoint | None = None
        self._unsaved = Ledger()
        self._saved_at, self._noted_at = time.monotonic(), float("-inf")
        self._noting: Future[None] | None = None

    def add(self, step: StepRecord) -> None:
        self._steps.append(step)
        self._unsaved += step.cost
        # In the background, so that training goes on while the store is away.
        is_free = self._noting is None or self._noting.done()
        if self._trainer.ranks.is_leader and is_free and time.monotonic() - self._noted_at >= _SECONDS_BETWEEN_NOTES:
            self._wait_for_note()
            self._noting = _NOTES.submit(self._history.note_unsaved, self._lease, self._unsaved)
            self._noted_at = time.monotonic()

    def save(self, *, evaluated: bool) -> None:
        self._start_saving(evaluated)
        self._commit()

    def save_in_background_if_due(self) -> None:
        if self._trainer.ranks.gather(time.monotonic() - self._saved_at >= 60 * self.settings.every_minutes)[0]:
            self._start_saving(evaluated=False)
        elif self._pending and self._pending.is_stored():
            self._commit()

    def _start_saving(self, evaluated: bool) -> None:
        self._commit()
        if self._steps:
            self._pending = PendingCheckpoint(self._history, self._trainer, self.latest, self._steps, evaluated)
            self.latest, self._steps, self._saved_at = self._pending.id, [], time.monotonic()

    def _commit(self) -> None:
        if self._pending:
            self._wait_for_note()
            self._pending.commit(self._lease, self.settings.keep_states)
            self._pending, self._unsaved = None, sum((step.cost for step in self._steps), Ledger())

    def _wait_for_note(self) -> None:
        """Wait for the last note of unsaved work, which raises if the lease has been lost."""
        if self._noting:
            self._noting.result()


def require_usable(network: Network) -> None:
    """The last update has had no step after it to show that it broke the model."""
    shards = (getattr(each, "to_local", each.detach)() for each in network.policy.model.parameters())
    finite = all(torch.stack(shard.aminmax()).isfinite().all() for shard in shards if shard.numel())
    if not all(network.ranks.gather(finite)):
        raise ArmStopped("the weights are not finite")
    if not network.score_all([Episode([5, 6], [7, 8])], 1.0)[0].isfinite().all():
        raise ArmStopped("the model's output is not finite")


def write_weights(arm: Arm, network: Network, folder: Path, *, as_adapter: bool) -> None:
    """Every rank calls this, and the leader writes."""
    model = network.policy.model
    state = whole_state(model, keep=network.ranks.is_leader, trained_only=as_adapter)
    if network.ranks.is_leader and as_adapter:
        save_adapter(state, folder)
    elif network.ranks.is_leader:
        save_model(model, state, folder, arm.model.end_tokens)


class PendingCheckpoint:
    def __init__(
        self, history: ArmHistory, trainer: Trainer, parent: str, steps: list[StepRecord], evaluated: bool
    ) -> None:
        started, store, arm, network = time.perf_counter(), history.store, trainer.arm, trainer.learners.policy.network
        self._history, self._arm, self._ranks = history, arm, network.ranks
        require_usable(network)
        name = self._ranks.from_leader(lambda: checkpoint_id(trainer.ledger.steps))
        self._fields = {"id": name, "parent": parent, "ledger": trainer.ledger, "steps": steps, "evaluated": evaluated}
        writers: dict[str, Callable[[Path], None]] = {
            "optimizer": lambda folder: save_state(
                trainer.learners.state(), trainer.problems.position, folder, self._ranks
            ),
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
        return all(self._ranks.gather(all(upload.done() for upload in self._uploads)))

    def commit(self, lease: str, keep_states: int) -> None:
        started = time.perf_counter()
        optimizer, weights = (_joined(self._ranks.gather(upload.result())) for upload in self._uploads)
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
            prune(self._history, lease, keep_states)

        self._ranks.from_leader(advance)


def _joined(shares: list[Files]) -> Files:
    return Files(prefix=shares[0].prefix, sha256={name: sha for share in shares for name, sha in share.sha256.items()})
