"""An arm's history: its checkpoints, the head that names the newest, and the lease that lets one run advance it."""

import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

from rlscale.components.core.errors import RlscaleError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.records import Files, Record
from rlscale.components.core.settings.fields import optional
from rlscale.components.storage.backend import StoreUnavailable
from rlscale.components.storage.store import Store
from rlscale.components.system.process_id import ProcessId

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


class ExternalWeights(Record):
    """Weights that another trainer saved. They stay in its folder, which these paths are relative to."""

    place: str
    files: dict[str, str]
    fingerprint: str
    modified: float
    past: str
    """This identifies what the trainer had logged by then, and is empty if that is not known."""
    tokens: int
    """The trainer's own count, or 0."""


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
    """Whether it is on the grid or at a tier's end. The other checkpoints exist only to resume from."""
    weights_id: str
    weights: Files | None
    """None at step 0, which is the base model or its warm start."""
    optimizer: Files | None
    is_branch_point: bool = optional(False)
    """Whether a stage or a side branch starts here, in this arm or another, so that its state is kept for good."""
    external: ExternalWeights | None = optional(None)

    @property
    def step(self) -> int:
        return self.ledger.steps

    @property
    def lasting_id(self) -> str:
        """A name that never changes. Another trainer's checkpoint gets a new id whenever an earlier one is added."""
        return content_id([self.weights_id, self.step, self.ledger.flops]) if self.external else self.id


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
    doubtful: list[str] = []
    """Checkpoints off the head's ancestry whose records are lost. Their files must not be taken for leftovers."""


class _ArmIdentity(Record):
    """The part of an arm's entry that names the weights it starts from."""

    identity: dict[str, Any]


class ArmHistory:
    def __init__(self, store: Store, arm_id: str, *, folder: str = "arms") -> None:
        self.store = store
        self.prefix = f"{folder}/{arm_id}"
        self._head_key = f"{self.prefix}/head.json"
        self._known: dict[str, Checkpoint] = {}
        self.uploading: Checkpoint | None = None
        """The head's next checkpoint, if this run's trainer holds it and is storing it. It counts as the newest."""

    def head(self) -> Head:
        return self.store.find(self._head_key, Head) or self._rebuilt_head()

    def checkpoint(self, name: str) -> Checkpoint:
        if (checkpoint := self._find(name)) is None:
            raise self.store.note_missing(self._key(name))
        return checkpoint

    def checkpoints(self) -> list[Checkpoint]:
        """Return the head's ancestry, oldest first. A checkpoint whose record is lost appears without its contents."""
        line = [newest] if (newest := self._newest()) else []
        while line and (parent := line[-1].parent):
            line.append(self._find(parent) or self._stand_in(parent, child=line[-1]))
        return line[::-1]

    def ledger(self) -> Ledger:
        return newest.ledger if (newest := self._newest()) else Ledger()

    def records(self) -> dict[str, Checkpoint | None]:
        """Return every checkpoint that has a record, on the head's ancestry or off it, with None for a damaged one."""
        files = self.store.backend.children(f"{self.prefix}/checkpoints")
        return {
            name: self._find(name) for file in files if re.fullmatch(r"step\d+-\w+", name := file.removesuffix(".json"))
        }

    def stored_files(self) -> list[str]:
        """Return the prefix of each folder of weights or optimizer state."""
        folder = f"{self.prefix}/files"
        return [f"{folder}/{name}" for name in self.store.backend.folders_with_files(folder)]

    def needs_repair(self) -> bool:
        """Say whether the head is lost, or names a checkpoint whose record is."""
        newest = self.head().checkpoint
        return self._head_key in self.store.damage or bool(newest and not self._find(newest))

    def acquire(self) -> str:
        """Take the lease and return its token."""
        token = uuid4().hex

        def take(head: Head | None) -> Head:
            head = head or self._rebuilt_head()
            if head.lease and head.lease.is_live() and head.lease.token != token:
                raise ArmBusy(f"another run on {head.lease.host} is training it")
            return _without_holder(head).model_copy(update={"lease": _new_lease(token)})

        self.store.update(self._head_key, Head, take)
        return token

    def release(self, token: str) -> None:
        self._change(token, _without_holder)

    def write_off_unsaved(self, token: str) -> None:
        """Count the work since the last checkpoint as lost, as it is after the holder's worker has crashed."""
        self._change(token, lambda head: _without_holder(head).model_copy(update={"lease": head.lease}))

    def begin(self, token: str, base_weights_id: str) -> None:
        """Give a new arm its first checkpoint, which is the base model."""
        if self.head().checkpoint is None:
            self.commit(token, base_checkpoint(checkpoint_id(0), base_weights_id))

    def commit(self, token: str, *line: Checkpoint) -> None:
        """Store the checkpoints that follow the head, and move it to the last of them at once."""

        def advance(head: Head) -> Head:
            if head.checkpoint == line[-1].id:
                return head
            if head.checkpoint != line[0].parent:
                raise LeaseLost("another run has moved it on")
            earlier = [*(each.parent for each in reversed(line) if each.parent), *head.earlier][:_EARLIER_KEPT]
            return head.model_copy(update={"checkpoint": line[-1].id, "earlier": earlier, "unsaved": Ledger()})

        for checkpoint in line:
            self.store.create(self._key(checkpoint.id), checkpoint)
        self._change(token, advance)

    def replace(self, token: str, line: list[Checkpoint]) -> None:
        """Make a whole line the arm's history at once, whatever the head named before."""
        for checkpoint in line:
            if checkpoint.id not in self._known:
                self.store.create(self._key(checkpoint.id), checkpoint)
        self.change(token, checkpoint=line[-1].id, earlier=[each.id for each in line[-2::-1]][:_EARLIER_KEPT])

    def change(self, token: str, **fields: Any) -> None:
        """Set fields of the head, or raise LeaseLost if the token no longer holds the lease."""
        self._change(token, lambda head: head.model_copy(update=fields))

    def _change(self, token: str, change: Callable[[Head], Head]) -> None:
        def if_holder(head: Head | None) -> Head:
            if head is None or head.lease is None or head.lease.token != token:
                raise LeaseLost("another run has taken it over")
            return change(head)

        self.store.update(self._head_key, Head, if_holder)

    def _key(self, name: str) -> str:
        return f"{self.prefix}/checkpoints/{name}.json"

    def _find(self, name: str) -> Checkpoint | None:
        if name not in self._known:
            if record := self.store.find(self._key(name), Checkpoint):
                self._known[name] = record
            else:
                self.store.note_missing(self._key(name))
                # The base model's record holds nothing that the arm's entry does not.
                if _step_of(name) == 0 and (entry := self.store.find(f"{self.prefix}/arm.json", _ArmIdentity)):
                    self._known[name] = base_checkpoint(name, entry.identity["model"])
        return self._known.get(name)

    def _newest(self) -> Checkpoint | None:
        head = self.head()
        if head.checkpoint is None:
            return None
        if self.uploading and self.uploading.parent == head.checkpoint:
            return self.uploading
        sound = filter(None, map(self._find, [head.checkpoint, *head.earlier]))
        return next(sound, None) or self.checkpoint(head.checkpoint)

    def _stand_in(self, name: str, child: Checkpoint) -> Checkpoint:
        """Bridge a lost record. Its ledger follows from its child's, and its parent was the last stored before it."""
        before = [each for each in self.records().values() if each and each.step < _step_of(name)]
        parent = max(before, key=lambda each: (each.time <= child.time, each.time), default=None)
        ledger = child.ledger - sum((step.cost for step in child.steps), Ledger())
        known = {"parent": parent and parent.id, "time": child.time, "ledger": ledger, "evaluated": False}
        return base_checkpoint(name, "").model_copy(update=known)

    def _rebuilt_head(self) -> Head:
        """Work out a lost head from the checkpoints' records. An arm that never started gets an empty one."""
        records = [each for each in self.records().values() if each]
        with_files = {checkpoint_of_files(prefix) for prefix in self.stored_files()}
        if not records and not with_files:
            return Head()
        # Another run may have started the arm since its head was looked for.
        if head := self.store.find(self._head_key, Head):
            return head
        self.store.note_missing(self._head_key)
        parents = {each.parent for each in records}
        if not (tips := [each for each in records if each.id not in parents]):
            raise RlscaleError(
                f"{self.store.backend.address(self._head_key)} and the records in checkpoints/ beside it are missing, "
                "though the arm has trained. Its weights are kept in files/. Restore the records from a backup."
            )
        line = [max(tips, key=lambda each: (each.id in with_files, each.time))]
        while len(line) <= _EARLIER_KEPT and line[-1].parent and (parent := self._find(line[-1].parent)):
            line.append(parent)
        doubtful = sorted(with_files - {each.id for each in records})
        return Head(checkpoint=line[0].id, earlier=[each.id for each in line[1:]], doubtful=doubtful)


def base_checkpoint(name: str, weights_id: str) -> Checkpoint:
    """Make the checkpoint of step 0, whose weights are the model's own and so are not stored with the arm."""
    nothing: dict[str, Any] = {"parent": None, "ledger": Ledger(), "steps": [], "weights": None, "optimizer": None}
    return Checkpoint(id=name, time=time.time(), evaluated=True, weights_id=weights_id, **nothing)


def checkpoint_of_files(prefix: str) -> str:
    """Return the id of the checkpoint that a folder of weights or optimizer state was written for."""
    return prefix.rpartition("/")[2].rpartition("-")[0]


def _step_of(name: str) -> int:
    return int(name.removeprefix("step").partition("-")[0])


def checkpoint_id(step: int) -> str:
    return f"step{step:07d}-{uuid4().hex[:8]}"


def _new_lease(token: str) -> Lease:
    return Lease(
        token=token, host=socket.gethostname(), process=str(ProcessId.current()), expires=time.time() + LEASE_SECONDS
    )


def _without_holder(head: Head) -> Head:
    return head.model_copy(update={"lease": None, "unsaved": Ledger(), "lost": head.lost + head.unsaved})


@contextmanager
def hold_lease(history: ArmHistory) -> Iterator[str]:
    """Hold an arm's lease, renewing it in the background, and yield its token."""
    token = history.acquire()
    done = threading.Event()

    def keep_renewing() -> None:
        with suppress(LeaseLost):
            while not done.wait(LEASE_SECONDS / 10):
                # A failed renewal is tried again; it is the commit that enforces the lease.
                with suppress(OSError, StoreUnavailable):
                    history.change(token, lease=_new_lease(token))

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield token
    finally:
        done.set()
        renewer.join()
        with suppress(LeaseLost, OSError, StoreUnavailable):
            history.release(token)
