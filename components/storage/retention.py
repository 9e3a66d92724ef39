"""The states that are kept to resume from: going back to a sound one, and deleting files that are surely unneeded."""

from pydantic import BaseModel

from rlscale.components.storage.history import ArmBusy, ArmHistory, Checkpoint, checkpoint_of_files, hold_lease
from rlscale.components.storage.store import DamagedStore, Store


class Removal(BaseModel):
    address: str
    bytes: int


class Collected(BaseModel):
    dry_run: bool
    removed: list[Removal]
    bytes: int
    busy_arms: list[str]
    """The arms that were left alone because they are training. Their own runs prune them."""


def unneeded_files(history: ArmHistory, present: list[str], keep_states: int) -> list[str]:
    """Pick out old optimizer states, weights that are not evaluated, and what interrupted uploads left.

    A folder that no record names counts as such a leftover only while every record of the arm can be read.
    """
    head, line, records = history.head(), history.checkpoints(), history.records()
    sound = [checkpoint for checkpoint in records.values() if checkpoint]
    # Checkpoints lie ahead of the head if an older copy of it was restored.
    ahead = [checkpoint for checkpoint in sound if not line or checkpoint.step > line[-1].step]
    kept = [checkpoint.weights for checkpoint in sound if checkpoint.evaluated]
    for checkpoint in [*line[-keep_states:], *ahead, *(each for each in sound if each.is_branch_point)]:
        kept += [checkpoint.weights, checkpoint.optimizer]
    named = {*records, *head.doubtful, head.checkpoint, *(checkpoint.parent for checkpoint in sound)}
    if any(name and not records.get(name) for name in named):
        present = [prefix for prefix in present if records.get(checkpoint_of_files(prefix))]
    return sorted(set(present) - {files.prefix for files in kept if files})


def prune(history: ArmHistory, token: str, keep_states: int) -> None:
    """Delete an arm's unneeded files."""
    # Listed before the lease is checked, so that a later holder's files can never be on the list.
    present = history.stored_files()
    history.change(token)
    for prefix in unneeded_files(history, present, keep_states):
        history.store.backend.delete(prefix)


def collect_garbage(store: Store, keep_states: int, *, dry_run: bool) -> Collected:
    removed, busy = [], []
    for arm_id in store.backend.children("arms"):
        history = ArmHistory(store, arm_id)
        lease = history.head().lease
        try:
            if lease and lease.is_live():
                raise ArmBusy
            found = [
                Removal(address=store.backend.address(prefix), bytes=store.backend.size(prefix))
                for prefix in unneeded_files(history, history.stored_files(), keep_states)
            ]
            if found and not dry_run:
                with hold_lease(history) as token:
                    prune(history, token, keep_states)
            removed += found
        except ArmBusy:
            busy.append(arm_id)
    return Collected(dry_run=dry_run, removed=removed, bytes=sum(each.bytes for each in removed), busy_arms=busy)


def roll_back(history: ArmHistory, token: str, keep_states: int) -> Checkpoint | None:
    """Move the head to the newest checkpoint that training can resume from, and return that.

    Returns None, and changes nothing, if the head itself is sound or no sound state is kept.
    """
    head = history.head()
    names = [name for name in (head.checkpoint, *head.earlier) if name]
    lost, doubtful = head.lost, list(head.doubtful)
    for distance, name in enumerate(names[: max(keep_states, 2)]):
        try:
            checkpoint = history.checkpoint(name)
        except DamagedStore:
            doubtful.append(name)
            continue
        try:
            for files in filter(None, (checkpoint.weights, checkpoint.optimizer)):
                history.store.open_files(files)
        except DamagedStore:
            lost = sum((step.cost for step in checkpoint.steps), lost)
            continue
        if distance == 0:
            return None
        history.change(token, checkpoint=name, earlier=names[distance + 1 :], lost=lost, doubtful=doubtful)
        return checkpoint
    return None
