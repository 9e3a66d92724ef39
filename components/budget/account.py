"""What a study has spent, and the guard that keeps a run within its budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import RLock

from rlscale.components.budget.prices import OVERHEAD_KEY, Overhead
from rlscale.components.core.arm import Arm
from rlscale.components.core.ledger import Budget, Ledger
from rlscale.components.core.records import Record
from rlscale.components.core.settings.spending import BudgetUnit
from rlscale.components.drivers.builtin.full_length import full_length_evaluation
from rlscale.components.evaluation.measurements import find_evaluation
from rlscale.components.models.locking import warm_start_key
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import Manifest, stored_arms
from rlscale.components.storage.store import Store
from rlscale.components.study.ladder import Work, next_work
from rlscale.components.study.planning.costs import Costs
from rlscale.components.verifiers.judging.bills import Bill, total_bill

# The same evaluation takes more time on one day than on another.
_TIME_MARGIN = 1.25


class StoredCost(Record):
    """The compute that any stored piece of work took."""

    ledger: Ledger = Ledger()


class Account:
    """Adds up all that a store holds, with arms from earlier settings and side branches, and shared work once."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self._counted: set[str] = set()
        self._lost: dict[str, Ledger] = {}
        self._overhead = Overhead()
        self._hours = self._judge_money = 0.0
        self.flops = 0
        self.bill = Bill()
        self.lock = RLock()

    @property
    def device_hours(self) -> float:
        return self._hours + sum(each.device_hours for each in self._lost.values()) + self._overhead.device_hours

    @property
    def judge_money(self) -> float:
        # The bill has every call, but none from before the store kept one.
        return max(self.bill.money, self._judge_money + sum(each.judge_money for each in self._lost.values()))

    def spent(self, unit: BudgetUnit) -> float:
        return (
            self.flops
            if unit == "flops"
            else self.device_hours * self.price(unit) + self.judge_money * (unit == "money")
        )

    def price(self, unit: BudgetUnit) -> float:
        """Return what a device-hour comes to in a unit of time or money."""
        return (self._manifest.study.prices.gpu_hour or 0.0) if unit == "money" else 1.0

    def read_store(self) -> "Account":
        backend, current = self._store.backend, self._manifest.arms
        earlier = stored_arms(self._store, but={arm.id for arm in current}).values()
        arms = [*current, *(entry.manifest.arms[0] for entry in earlier)]
        results = {warm_start_key(arm) for arm in arms if arm.warm_start}
        for folder in (f"evaluations/{name}" for name in backend.children("evaluations")):
            results |= {f"{folder}/{name}" for name in backend.children(folder) if name.endswith(".json")}
        with self.lock:
            for arm_id in backend.children("arms"):
                self._count_training(ArmHistory(self._store, arm_id))
            self.bill = total_bill(self._store)
            for key in sorted(results):
                self._count_result(key)
            self._overhead = self._store.find(OVERHEAD_KEY, Overhead) or Overhead()
        return self

    def charge(self, history: ArmHistory, key: str, device_hours: float) -> None:
        """Count a piece of work that held devices for so long. The time that no ledger shows is overhead."""
        with self.lock:
            before = self.device_hours
            self.bill = total_bill(self._store)
            self._count_training(history)
            if key:
                self._count_result(key)
            shown = self.device_hours - before

            def add(so_far: Overhead | None) -> Overhead:
                so_far = so_far or Overhead()
                hidden = max(0.0, device_hours - shown)
                return Overhead(device_hours=so_far.device_hours + hidden, beside=so_far.beside + shown)

            if device_hours:
                self._overhead = self._store.update(OVERHEAD_KEY, Overhead, add)

    def _count_training(self, history: ArmHistory) -> None:
        self._lost[history.prefix] = history.head().lost
        before = Ledger()
        for checkpoint in history.checkpoints():
            if checkpoint.id not in self._counted and not checkpoint.external:
                self._count(checkpoint.id, checkpoint.ledger - before)
            before = checkpoint.ledger

    def _count_result(self, key: str) -> None:
        if key not in self._counted and (stored := self._store.find(key, StoredCost)):
            self._count(key, stored.ledger)

    def _count(self, name: str, ledger: Ledger) -> None:
        self._counted.add(name)
        self.flops += ledger.flops
        self._hours += ledger.device_hours
        self._judge_money += ledger.judge_money

    @property
    def overhead_factor(self) -> float:
        return self._overhead.factor


@dataclass(frozen=True)
class Allowance:
    """How far an arm may train, on its own ledger."""

    limit: Budget
    is_last: bool
    """Whether the study's budget ends there, so that the checkpoint is to be scored."""


class BudgetGuard:
    """Approves each piece of work. Arms that run side by side each hold what theirs may cost."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        assert manifest.study.budget
        self._store, self._manifest, self.budget = store, manifest, manifest.study.budget
        self.account = Account(store, manifest)
        self.costs = self.read_store()
        self._held: dict[str, float] = {}
        self.lanes = 1
        self.has_refused = False

    def read_store(self) -> Costs:
        self.account.read_store()
        self.costs = Costs(self._store, self._manifest)
        return self.costs

    @property
    def left(self) -> float:
        return self.budget.total - self.account.spent(self.budget.unit)

    def release(self, arm: Arm) -> None:
        with self.account.lock:
            self._held.pop(arm.id, None)

    def refuses_all(self, arms: Sequence[Arm]) -> bool:
        """Say whether these arms have work to do, and the budget covers the next piece of none of them."""
        tiers, has_work = self._manifest.study.tiers, False
        for arm in arms:
            if work := next_work(arm, tiers, self.costs.states[arm.id], len(tiers.ladder)):
                if self.allowance(arm, work) if work.kind == "train" else self.approves(arm, work):
                    return False
                has_work = True
        return has_work

    def approves(self, arm: Arm, work: Work) -> bool:
        """Say whether the budget covers work other than training. The step that overran an allowance is forgiven."""
        cost = self._sampling_cost(arm, work, self.costs.price_of(arm, work))
        with self.account.lock:
            self.release(arm)
            if is_covered := not cost or cost <= self._free + self._last_step(work):
                self._held[arm.id] = cost
            return is_covered

    def allowance(self, arm: Arm, work: Work) -> Allowance | None:
        """Set aside the scoring of the next checkpoint, and allow training on the rest, if there is any."""
        probes = sum(self.costs.probe_prices(arm).values())
        scoring = self._sampling_cost(arm, work, probes + sum(full_length_evaluation(arm, each) for each in arm.suites))
        step, unit = self._last_step(work), self.budget.unit
        with self.account.lock:
            self.release(arm)
            # Only one arm may overrun by its last step.
            if (free := self._free - scoring - step * bool(self._held)) <= 0:
                return None
            amount = free if free < 2 * step * self.lanes else free / self.lanes
            self._held[arm.id] = amount + scoring + step
        ledger = work.checkpoint.ledger
        if unit == "flops":
            return Allowance(Budget("flops", ledger.flops + amount), is_last=amount == free)
        # A judge is paid by the step, so the last step says what it adds to an hour.
        last = _last_step_of(work)
        judging = last.judge_money / last.device_hours if unit == "money" and last.judge_money else 0.0
        hours = amount / (self.account.price(unit) * self.account.overhead_factor + judging)
        return Allowance(Budget("device_hours", ledger.device_hours + hours), is_last=amount == free)

    @property
    def _free(self) -> float:
        return self.left - sum(self._held.values())

    def _last_step(self, work: Work) -> float:
        cost, unit = _last_step_of(work), self.budget.unit
        if unit == "flops":
            return cost.flops
        return cost.device_hours * self.account.price(unit) + cost.judge_money * (unit == "money")

    def _sampling_cost(self, arm: Arm, work: Work, flops: float) -> float:
        """Put FLOPs in the budget's unit, at the speed of the arm's latest evaluation if it has had one."""
        if (unit := self.budget.unit) == "flops" or not flops:
            return flops
        line = [work.checkpoint, *ArmHistory(self._store, arm.id).checkpoints()[:-4:-1]]
        latest = next(filter(None, (find_evaluation(self._store, arm, arm.suites[0], each) for each in line)), None)
        if latest is None:
            return self.costs.throughput.cost([(arm, 0.0, flops)]).in_unit(unit)
        share = flops / full_length_evaluation(arm, arm.suites[0])
        judges = self.costs.throughput.cost([(arm, 0.0, latest.ledger.flops * share)]).judge_money * (unit == "money")
        return _TIME_MARGIN * latest.ledger.device_hours * share * self.account.price(unit) + judges


def _last_step_of(work: Work) -> Ledger:
    return work.checkpoint.steps[-1].cost if work.checkpoint.steps else Ledger()
