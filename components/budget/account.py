"""What a study has spent."""

import math
from threading import Lock

from rlscale.components.budget.prices import OVERHEAD_KEY, Overhead, amount_in
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.records import Record
from rlscale.components.core.settings.spending import BudgetUnit
from rlscale.components.models.locking import warm_start_key
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import Manifest, stored_arms
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.judging.verdicts import Bill, total_bill

_MOST_SECONDS_UNSTORED = 5.0


class StoredCost(Record):
    """The compute that any stored piece of work took."""

    ledger: Ledger = Ledger()


class Account:
    """Adds up all that a store holds, with arms from earlier settings and side branches, and shared work once."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self._counted: set[str] = set()
        self._lost: dict[str, Ledger] = {}
        self._overhead = self._unstored = Overhead()
        self._hours = self._fees = 0.0
        self.flops = 0
        self.bill = Bill()
        self._lock = Lock()

    @property
    def device_hours(self) -> float:
        return self._hours + sum(each.device_hours for each in self._lost.values()) + self._overhead.device_hours

    @property
    def fees(self) -> float:
        # The bill has every call, but none from before the store kept one.
        return max(self.bill.money, self._fees + sum(each.fees for each in self._lost.values()))

    def spent(self, unit: BudgetUnit) -> float:
        return amount_in(unit, self._manifest.study.prices, self.flops, self.device_hours, self.fees)

    @property
    def left(self) -> float:
        """What remains of the study's budget, in its unit. No budget is an endless one."""
        budget = self._manifest.study.budget
        return budget.total - self.spent(budget.unit) if budget else math.inf

    def read_store(self) -> "Account":
        backend, current = self._store.backend, self._manifest.arms
        earlier = stored_arms(self._store, but={arm.id for arm in current}).values()
        arms = [*current, *(entry.manifest.arms[0] for entry in earlier)]
        results = {warm_start_key(arm) for arm in arms if arm.warm_start}
        for folder in (f"evaluations/{name}" for name in backend.children("evaluations")):
            results |= {f"{folder}/{name}" for name in backend.children(folder) if name.endswith(".json")}
        with self._lock:
            for arm_id in backend.children("arms"):
                self._count_training(ArmHistory(self._store, arm_id))
            self.bill = total_bill(self._store)
            for key in sorted(results):
                self._count_result(key)
            self._overhead = self._store.find(OVERHEAD_KEY, Overhead) or Overhead()
        return self

    def charge(self, history: ArmHistory, key: str, device_hours: float) -> None:
        """Count a piece of work that held devices for so long. The time that no ledger shows is overhead."""
        with self._lock:
            before, is_scoring = self.device_hours, key.startswith("evaluations/")
            self.bill = total_bill(self._store)
            self._count_training(history)
            if key:
                self._count_result(key)
            shown = self.device_hours - before
            if device_hours:
                hidden = max(0.0, device_hours - shown)
                more = Overhead(device_hours=hidden, beside=shown, to_start=hidden if is_scoring else 0.0)
                self._overhead, self._unstored = _sum(self._overhead, more), _sum(self._unstored, more)
            # A write takes as long as a tiny model's step, so small amounts are gathered first.
            if 3600 * (self._unstored.device_hours + self._unstored.beside) >= _MOST_SECONDS_UNSTORED:
                self._store_overhead()

    def settle(self) -> None:
        """Store all the overhead that has been charged."""
        with self._lock:
            self._store_overhead()

    def _store_overhead(self) -> None:
        if (more := self._unstored) != Overhead():
            self._overhead = self._store.update(OVERHEAD_KEY, Overhead, lambda so_far: _sum(so_far or Overhead(), more))
            self._unstored = Overhead()

    def _count_training(self, history: ArmHistory) -> None:
        self._lost[history.prefix] = history.head().lost
        before = Ledger()
        for checkpoint in history.checkpoints():
            # Training that the study only read of was not timed, and is not its to pay for.
            if checkpoint.id not in self._counted and (checkpoint.ledger.device_seconds or not checkpoint.external):
                self._count(checkpoint.id, checkpoint.ledger - before)
            before = checkpoint.ledger

    def _count_result(self, key: str) -> None:
        if key not in self._counted and (stored := self._store.find(key, StoredCost)):
            self._count(key, stored.ledger)

    def _count(self, name: str, ledger: Ledger) -> None:
        self._counted.add(name)
        self.flops += ledger.flops
        self._hours += ledger.device_hours
        self._fees += ledger.fees


def _sum(one: Overhead, other: Overhead) -> Overhead:
    return Overhead(
        device_hours=one.device_hours + other.device_hours,
        beside=one.beside + other.beside,
        to_start=max(one.to_start, other.to_start),
    )
