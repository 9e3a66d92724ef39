"""An arm's history in the store: immutable checkpoints, and one head that moves."""

import socket
import time
from collections.abc import Callable
from typing import Any
from uuid import uuid4

from rlscale.components.errors import RlscaleError
from rlscale.components.processes.identity import ProcessId
from rlscale.components.storage.store import Files, Record, Store
from rlscale.components.training.ledger import Ledger

LEASE_SECONDS = 300.0
_EARLIER_KEPT = 8


class ArmBusy(RlscaleError):
    """Another live run holds the arm's lease."""


class LeaseLost(RlscaleError):
    pass


class StepRecord(Record):
    cost: Ledger
    metrics: dict[str, float]
    time: float


class Checkpoint(Record):
    id: str
    parent: str | None
    time: float
    ledger: Ledger
    seconds: float = 0.0
    """How long training waited for it to be written."""
    steps: list[StepRecord]
    """The steps since the parent."""
    evaluated: bool
    """On the grid or at a tier's end. The others exist only to resume from."""
    weights_id: str
    weights: Files | None
    """None at step 0, which is the base model or its warm start."""
    optimizer: Files | None

    @property
    def step(self) -> int:
        return self.ledger.steps


class Lease(Record):
    token: str
    host: str
    process: str
    expires: float

    def is_live(self) -> bool:
        holder = ProcessId.parse(self.process)
        return time.time() < self.expires and not (holder and holder.is_known_dead())


class Head(Record):
    checkpoint: str | None = None
    earlier: list[str] = []
    """The checkpoints before it, newest first, in case its own record is damaged."""
    lease: Lease | None = None
    stopped: str | None = None
    unsaved: Ledger = Ledger()
    """Work since the last checkpoint."""
    lost: Ledger = Ledger()
    """Work that a crash or an interruption threw away."""


class ArmHistory:
    def __init__(self, store: Store, arm_id: str) -> None:
        self.store = store
        self.prefix = f"arms/{arm_id}"
        self._known: dict[str, Checkpoint] = {}

    def head(self) -> Head:
        return self.store.find(f"{self.prefix}/head.json", Head) or Head()

    def checkpoint(self, name: str) -> Checkpoint:
        if name not in self._known:
            self._known[name] = self.store.get(f"{self.prefix}/checkpoints/{name}.json", Checkpoint)
        return self._known[name]

    def checkpoints(self) -> list[Checkpoint]:
        """The head's ancestry, oldest first."""
        line = []
        current = self.head().checkpoint
        while current is not None:
            line.append(self.checkpoint(current))
            current = line[-1].parent
        return line[::-1]

    def ledger(self) -> Ledger:
        latest = self.head().checkpoint
        return self.checkpoint(latest).ledger if latest else Ledger()

    def acquire(self) -> str:
        """Take the lease and return its token."""
        token = uuid4().hex

        def take(head: Head | None) -> Head:
            head = head or Head()
            if head.lease and head.lease.is_live() and head.lease.token != token:
                raise ArmBusy(f"another run on {head.lease.host} is training it")
            return _without_holder(head).model_copy(update={"lease": _new_lease(token)})

        self.store.update(f"{self.prefix}/head.json", Head, take)
        return token

    def renew(self, token: str) -> None:
        self._set(token, lease=_new_lease(token))

    def release(self, token: str) -> None:
        self._change(token, _without_holder)

    def note_unsaved(self, token: str, work: Ledger) -> None:
        self._set(token, unsaved=work)

    def write_off_unsaved(self, token: str) -> None:
        """After the holder's worker has crashed."""
        self._change(token, lambda head: _without_holder(head).model_copy(update={"lease": head.lease}))

    def stop(self, token: str, reason: str) -> None:
        self._set(token, stopped=reason)

    def begin(self, token: str, base_weights_id: str) -> None:
        """Give a new arm its first checkpoint, the base model."""
        if self.head().checkpoint is None:
            base = Checkpoint(
                id=checkpoint_id(0),
                parent=None,
                time=time.time(),
                ledger=Ledger(),
                steps=[],
                evaluated=True,
                weights_id=base_weights_id,
                weights=None,
                optimizer=None,
            )
            self.commit(token, base)

    def commit(self, token: str, checkpoint: Checkpoint) -> None:
        def advance(head: Head) -> Head:
            if head.checkpoint == checkpoint.id:
                return head
            if head.checkpoint != checkpoint.parent:
                raise LeaseLost("another run has moved it on")
            earlier = [head.checkpoint, *head.earlier][:_EARLIER_KEPT] if head.checkpoint else []
            return head.model_copy(update={"checkpoint": checkpoint.id, "earlier": earlier, "unsaved": Ledger()})

        self.store.create(f"{self.prefix}/checkpoints/{checkpoint.id}.json", checkpoint)
        self._change(token, advance)

    def prune(self, token: str, keep_states: int) -> None:
        """Delete old optimizer states, weights that are not evaluated, and files that no checkpoint names."""
        # Listed before the lease is checked, so that a later holder's files can never be on the list.
        present = self.stored_files()
        self._set(token)
        for prefix in self.unneeded(present, keep_states):
            self.store.backend.delete(prefix)

    def stored_files(self) -> list[str]:
        folder = f"{self.prefix}/files"
        return [f"{folder}/{name}" for name in self.store.backend.folders_with_files(folder)]

    def unneeded(self, present: list[str], keep_states: int) -> list[str]:
        line = self.checkpoints()
        kept = [checkpoint.weights for checkpoint in line if checkpoint.evaluated]
        for checkpoint in line[-keep_states:]:
            kept += [checkpoint.weights, checkpoint.optimizer]
        return sorted(set(present) - {files.prefix for files in kept if files})

    def move_back(self, token: str, distance: int, lost: Ledger) -> None:
        head = self.head()
        self._set(token, checkpoint=head.earlier[distance - 1], earlier=head.earlier[distance:], lost=head.lost + lost)

    def _set(self, token: str, **fields: Any) -> None:
        self._change(token, lambda head: head.model_copy(update=fields))

    def _change(self, token: str, change: Callable[[Head], Head]) -> None:
        def if_holder(head: Head | None) -> Head:
            if head is None or head.lease is None or head.lease.token != token:
                raise LeaseLost("another run has taken it over")
            return change(head)

        self.store.update(f"{self.prefix}/head.json", Head, if_holder)


def checkpoint_id(step: int) -> str:
    return f"step{step:07d}-{uuid4().hex[:8]}"


def _new_lease(token: str) -> Lease:
    return Lease(
        token=token, host=socket.gethostname(), process=str(ProcessId.current()), expires=time.time() + LEASE_SECONDS
    )


def _without_holder(head: Head) -> Head:
    return head.model_copy(update={"lease": None, "unsaved": Ledger(), "lost": head.lost + head.unsaved})
