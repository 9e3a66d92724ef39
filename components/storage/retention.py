"""Applying the retention rule to a whole study."""

from pydantic import BaseModel

from rlscale.components.storage.arms import ArmBusy, ArmHistory
from rlscale.components.storage.lease import hold_lease
from rlscale.components.storage.store import Store


class Removal(BaseModel):
    address: str
    bytes: int


class Collected(BaseModel):
    dry_run: bool
    removed: list[Removal]
    bytes: int
    busy_arms: list[str]
    """Left alone. Their own runs prune them."""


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
                for prefix in history.unneeded(history.stored_files(), keep_states)
            ]
            if found and not dry_run:
                with hold_lease(history) as token:
                    history.prune(token, keep_states)
            removed += found
        except ArmBusy:
            busy.append(arm_id)
    return Collected(dry_run=dry_run, removed=removed, bytes=sum(each.bytes for each in removed), busy_arms=busy)
