"""Training from one checkpoint to the next, and writing and reading all that resuming needs."""

import hashlib
import json
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, reduce
from operator import or_
from pathlib import Path

import torch
from pydantic import TypeAdapter
from safetensors.torch import save_file

from rlscale.components.core.arm import Arm
from rlscale.components.core.episode import Episode
from rlscale.components.core.errors import ArmStopped
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Budget, Ledger
from rlscale.components.core.records import Files
from rlscale.components.core.settings.schema import Checkpoints
from rlscale.components.models.network import Network
from rlscale.components.models.weights import ADAPTER_FILE, State, save_model, whole_state
from rlscale.components.storage.history import ArmHistory, Checkpoint, StepRecord, checkpoint_id
from rlscale.components.storage.migration import STORE_FORMAT, upgrade_position
from rlscale.components.storage.retention import prune
from rlscale.components.system.preemption import Preempted
from rlscale.components.system.ranks import Ranks
from rlscale.components.training.batches import OutOfProblems, Position
from rlscale.components.training.loop import Trainer
from rlscale.components.training.schedule import Limit, next_grid_step

_SECONDS_BETWEEN_NOTES = 1.0
# One thread changes the head, so that a note of unsaved work cannot overtake the commit that outdates it.
_HEAD = ThreadPoolExecutor(1)
_HASHING, _STORING = ThreadPoolExecutor(), ThreadPoolExecutor(32)
_POSITION_FILE = "position.json"
_POSITION = TypeAdapter(Position)


def train_until(
    budget: Budget,
    limit: Limit,
    branch_points: Sequence[Budget],
    trainer: Trainer,
    writer: "CheckpointWriter",
    on_step: Callable[[StepRecord], None],
) -> None:
    """Train to the next step that is to be evaluated, and start storing it.

    That step is on the grid, or it reaches the tier's budget, a branch point or a limit that is scored.
    Training pauses sooner, with a checkpoint to resume from, at any other limit or when it is preempted.
    """
    grid_step = next_grid_step(writer.settings, trainer.ledger.steps)
    while True:
        try:
            step = trainer.step()
        except (OutOfProblems, Preempted) as end:
            writer.save(evaluated=isinstance(end, OutOfProblems))
            writer.wait_until_stored()
            raise
        writer.add(step)
        on_step(step)
        ledger = trainer.ledger
        branches = any(point.is_reached_by(ledger) for point in branch_points)
        at_limit = limit.is_reached_by(ledger)
        ends = budget.is_reached_by(ledger) or (at_limit and limit.is_scored)
        evaluated = ledger.steps >= grid_step or branches or ends
        if evaluated or at_limit:
            writer.save(evaluated=evaluated, is_branch_point=branches)
            return
        writer.save_if_due()


class CheckpointWriter:
    """Turns a trainer's steps into checkpoints, and keeps the store told of the work that is not saved yet."""

    def __init__(
        self, trainer: Trainer, history: ArmHistory, lease: str, settings: Checkpoints, parent: Checkpoint
    ) -> None:
        self.settings, self.lease, self.latest = settings, lease, parent
        """The latest checkpoint may still be on its way to the store, and then lacks its files."""
        self._trainer, self._history, self._ranks = trainer, history, trainer.ranks
        self._steps: list[StepRecord] = []
        self._stored = parent.ledger
        self._saved_at, self._noted_at = time.monotonic(), float("-inf")
        self._noting: Future[None] | None = None
        self._storing: Future[None] | None = None

    def add(self, step: StepRecord) -> None:
        self._steps.append(step)
        # Either raises if the lease has been lost.
        for task in (self._noting, self._storing):
            if task and task.done():
                task.result()
        # In the background, so that training goes on while the store is away.
        is_free = self._noting is None or self._noting.done()
        if self._ranks.is_leader and is_free and time.monotonic() - self._noted_at >= _SECONDS_BETWEEN_NOTES:
            self._noting, self._noted_at = _HEAD.submit(self._note, self._trainer.ledger), time.monotonic()

    def save_if_due(self) -> None:
        if self._ranks.gather(time.monotonic() - self._saved_at >= 60 * self.settings.every_minutes)[0]:
            self.save(evaluated=False)

    def save(self, *, evaluated: bool, is_branch_point: bool = False) -> None:
        """Name the weights by their hash, which is all that an evaluation waits for, and store in the background."""
        if not self._steps:
            return
        started, trainer, store = time.perf_counter(), self._trainer, self._history.store
        arm, network = trainer.arm, trainer.learners.policy.network
        # One at a time, which bounds the local disk, and keeps a commit's clean-up off the next one's files.
        self.wait_until_stored()
        require_usable(network)
        name = self._ranks.from_leader(lambda: checkpoint_id(trainer.ledger.steps))
        is_adapter = bool(arm.recipe.lora)
        weights = whole_state(network.policy.model, keep=self._ranks.is_leader, trained_only=is_adapter)
        tensors = self._ranks.from_leader(lambda: _digests(weights))
        # Neither the weights nor the optimizer's state is copied, since both hold until the next update.
        writers: dict[str, Callable[[Path], None]] = {
            "optimizer": partial(
                save_state, trainer.learners.state(), trainer.position, ranks=self._ranks.for_thread("storing")
            ),
            "weights": partial(write_weights, arm, network, weights, as_adapter=is_adapter),
        }
        trainer.writing = [_STORING.submit(store.stage, write) for write in writers.values()]
        uploads = [
            _STORING.submit(self._upload, f"{name}-{kind}", staged)
            for kind, staged in zip(writers, trainer.writing, strict=True)
        ]
        self.latest = Checkpoint(
            id=name,
            parent=self.latest.id,
            time=time.time(),
            ledger=trainer.ledger,
            seconds=time.perf_counter() - started,
            steps=self._steps,
            evaluated=evaluated,
            weights_id=content_id([arm.start_id, tensors] if is_adapter else tensors),
            weights=None,
            optimizer=None,
            is_branch_point=is_branch_point,
        )
        self._storing = _STORING.submit(self._store, self.latest, uploads)
        self._steps, self._saved_at = [], time.monotonic()

    def wait_until_stored(self) -> None:
        """Wait for the latest checkpoint's commit. It needs nothing more of any rank's main thread."""
        if self._storing:
            self._storing.result()

    def _upload(self, name: str, staged: Future[Path]) -> Files:
        return self._history.store.put_staged(f"{self._history.prefix}/files/{name}", staged.result())

    def _store(self, checkpoint: Checkpoint, uploads: list[Future[Files]]) -> None:
        ranks = self._ranks.for_thread("storing")
        optimizer, weights = (joined(upload.result(), ranks) for upload in uploads)
        whole = checkpoint.model_copy(update={"optimizer": optimizer, "weights": weights})
        ranks.from_leader(lambda: _HEAD.submit(self._commit, whole).result())

    def _commit(self, checkpoint: Checkpoint) -> None:
        self._history.commit(self.lease, checkpoint)
        self._stored = checkpoint.ledger
        prune(self._history, self.lease, self.settings.keep_states)

    def _note(self, reached: Ledger) -> None:
        if reached.steps > self._stored.steps:
            self._history.change(self.lease, unsaved=reached - self._stored)


def _digests(weights: State) -> dict[str, str]:
    """Hash each tensor on a thread of its own. Tied ones count once."""

    def digest(tensor: torch.Tensor) -> str:
        return hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).hexdigest()

    names = {id(tensor): name for name, tensor in reversed(weights.items())}.values()
    return dict(zip(names, _HASHING.map(digest, (weights[name] for name in names)), strict=True))


def require_usable(network: Network) -> None:
    """Stop the arm if the last update broke the model, since no later step has been taken to show that."""
    shards = (getattr(each, "to_local", each.detach)() for each in network.policy.model.parameters())
    finite = all(torch.stack(shard.aminmax()).isfinite().all() for shard in shards if shard.numel())
    if not all(network.ranks.gather(finite)):
        raise ArmStopped("the weights are not finite")
    if not network.score_all([Episode([5, 6], [7, 8])], 1.0)[0].isfinite().all():
        raise ArmStopped("the model's output is not finite")


def write_weights(arm: Arm, network: Network, weights: State, folder: Path, *, as_adapter: bool) -> None:
    """Write the policy's gathered weights to a folder, if this rank is the leader."""
    if network.ranks.is_leader and as_adapter:
        save_file(weights, folder / ADAPTER_FILE)
    elif network.ranks.is_leader:
        save_model(network.policy.model, weights, folder, arm.model.end_tokens)


def joined(share: Files, ranks: Ranks) -> Files:
    """List the files that all ranks have stored under one prefix."""
    return Files(prefix=share.prefix, sha256=reduce(or_, (each.sha256 for each in ranks.gather(share))))


def save_state(state: State, position: Position, folder: Path, ranks: Ranks) -> None:
    """Write the optimizer's state and the place in the data. Its shards load on any number of ranks."""
    if ranks.is_leader:
        stored = {"format": STORE_FORMAT, **_POSITION.dump_python(position)}
        (folder / _POSITION_FILE).write_text(json.dumps(stored))
    if ranks.size == 1:
        # torch.distributed.checkpoint would first copy the whole file into memory.
        save_file(state, folder / "state.safetensors")
        return
    from torch.distributed.checkpoint import HuggingFaceStorageWriter, save  # type: ignore[attr-defined]

    writer = HuggingFaceStorageWriter(str(folder), save_distributed=True)
    save(state, storage_writer=writer, process_group=ranks.values)


def load_state(state: State, folder: Path, ranks: Ranks) -> Position:
    from torch.distributed.checkpoint import HuggingFaceStorageReader, load  # type: ignore[attr-defined]

    with warnings.catch_warnings(action="ignore"):
        reader = HuggingFaceStorageReader(str(folder))
        load(state, storage_reader=reader, process_group=ranks.values, no_dist=ranks.size == 1)
    stored = json.loads((folder / _POSITION_FILE).read_text())
    return _POSITION.validate_python(upgrade_position(stored))
