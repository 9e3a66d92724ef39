"""What it would cost to take arms further. `plan`, the budget and the report all ask here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise, product
from typing import Any

from rlscale.components.budget.prices import OVERHEAD_KEY, Cost, Overhead, amount_in
from rlscale.components.budget.speeds import Flops, LoggedSpeed, Throughput
from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.ledger import Budget, Ledger, fees_in
from rlscale.components.core.settings.schema import Checkpoints
from rlscale.components.core.settings.spending import BudgetUnit
from rlscale.components.core.stages import trunk_id
from rlscale.components.drivers.builtin.branching import Siblings, decay_steps
from rlscale.components.drivers.checkpoints import Work, budget_of
from rlscale.components.drivers.pace import Pace, Span, full_length_evaluation, probe_flops, warm_start_flops
from rlscale.components.drivers.registry import driver_of
from rlscale.components.drivers.usage import Usage, UsageRates, has_tools_or_judges
from rlscale.components.evaluation.measurements import evaluation_key, find_evaluation
from rlscale.components.storage.history import ArmHistory, Checkpoint
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store
from rlscale.components.study.ladder import ArmState, read_state
from rlscale.components.training.schedule import next_grid_step

# The same evaluation takes more time on one day than on another.
_TIME_MARGIN = 1.25
_AMOUNTS = ("training", "evaluation", "warm_start", "probes", "decay", "hours_to_start", "checkpoints")


@dataclass
class WorkLeft:
    """An arm's way to some tier, in FLOPs."""

    arm: Arm
    tier: int = 1
    """It is priced on the devices of this one."""
    training: float = 0.0
    evaluation: float = 0.0
    warm_start: float = 0.0
    probes: float = 0.0
    decay: float = 0.0
    hours_to_start: float = 0.0
    """The device-hours that its jobs, and the ranks that score them, should take to start."""
    checkpoints: float = 0
    is_known: bool = True
    """False for tiers in device-hours, until a step has been timed."""

    def beyond(self, earlier: "WorkLeft") -> "WorkLeft":
        """Return the part of this work that the way to an earlier tier does not have."""
        more: dict[str, Any] = {name: max(getattr(self, name) - getattr(earlier, name), 0) for name in _AMOUNTS}
        return replace(self, **more)

    def times(self, share: float) -> "WorkLeft":
        return replace(self, **{name: share * getattr(self, name) for name in _AMOUNTS})

    def as_flops(self) -> Flops:
        training, sampling = self.training + self.warm_start + self.decay, self.evaluation + self.probes
        return Flops(self.arm, self.tier, training, sampling, self.hours_to_start, self.checkpoints)

    @property
    def scoring(self) -> "WorkLeft":
        return WorkLeft(self.arm, self.tier, evaluation=self.evaluation, probes=self.probes)


class Costs:
    """Reads the store once, so make a new one after any work has been done."""

    def __init__(self, store: Store, manifest: Manifest, logged: LoggedSpeed | None = None) -> None:
        self._store, self.manifest, self._study, self._logged = store, manifest, manifest.study, logged
        begun = set(store.backend.children("arms"))
        self.states: dict[str, ArmState] = {}
        unbegun: dict[tuple[str, ...], ArmState] = {}
        for arm in manifest.arms:
            if arm.id in begun:
                self.states[arm.id] = read_state(driver_of(store, self._study, arm))
            elif (key := (*_first_work_of(arm), str(arm.recipe.command))) in unbegun:
                self.states[arm.id] = replace(unbegun[key], arm=arm)
            else:
                self.states[arm.id] = unbegun[key] = read_state(driver_of(store, self._study, arm))
        self._lines = {arm_id: state.checkpoints for arm_id, state in self.states.items()}
        self._siblings = Siblings(store, manifest, self._lines)
        self._paces: dict[str, Pace] = {}
        self._shared: dict[str, list[Checkpoint]] = {}
        self._rates: dict[str, UsageRates] = {}
        self._warm_starts: dict[str, float] = {}
        self._probes: dict[tuple[str, str], dict[str, float]] = {}

    @cached_property
    def throughput(self) -> Throughput:
        return Throughput(self._store, self._study, self._lines, self.manifest.arms, self._logged)

    def tiers_finished(self, arm: Arm) -> int:
        return self.states[arm.id].tiers_finished

    def pace(self, arm: Arm) -> Pace:
        """Return an arm's pace from the end of its own checkpoints, or of any that it can take from a sibling."""
        if arm.id not in self._paces:
            line = [*self.states[arm.id].checkpoints, *self._shared_checkpoints(arm)]
            self._paces[arm.id] = driver_of(self._store, self._study, arm).pace(line)
        return self._paces[arm.id]

    def of(self, work: Sequence[WorkLeft]) -> Cost:
        flops = [each.as_flops() for each in work]
        return self.throughput.cost(flops, sum(self._fees(each.arm, each.training, each.sampling) for each in flops))

    def by_tier(self) -> list[list[WorkLeft]]:
        """Split all the work that is left as [tier][arm]. Every decay goes with the top tier."""
        top = len(self._study.tiers.ladder)
        ways = [self.work_left(self.manifest.arms, tier, with_decay=tier == top) for tier in range(1, top + 1)]
        return [ways[0], *(list(map(WorkLeft.beyond, later, earlier)) for earlier, later in pairwise(ways))]

    def to_reach(self, arms: Sequence[Arm], tier: int) -> Cost:
        return self.of(self.work_left(arms, tier))

    def usage(self, arm: Arm, training: float, sampling: float) -> Usage | None:
        """Return what an arm's tools and judges would use in these FLOPs, if it has any."""
        if not has_tools_or_judges(arm):
            return None
        if arm.id not in self._rates:
            self._rates[arm.id] = UsageRates(self._store, self._study.grading, arm, self._lines.get(arm.id, ()))
        return self._rates[arm.id].of(training, sampling)

    def _fees(self, arm: Arm, training: float, sampling: float) -> float:
        usage = self.usage(arm, training, sampling)
        return fees_in(dict(usage)) if usage else 0.0

    def work_left(self, arms: Sequence[Arm], tier: int, *, with_decay: bool = False) -> list[WorkLeft]:
        """Price each arm's way to the end of a tier. Work that several share is charged to the first."""
        priced: set[str] = set()
        trained: dict[str, tuple[int, int]] = {}
        pending: dict[tuple[str, str] | str, list[Work]] = {}
        left = []
        for arm in arms:
            state = self.states[arm.id]
            if (key := arm.id if state.checkpoints else _first_work_of(arm)) not in pending:
                pending[key] = state.pending
            left.append(own := WorkLeft(arm, tier))
            self._add_pending(own, [work for work in pending[key] if work.key not in priced])
            priced.update(work.key for work in pending[key])
            if not state.stopped:
                self._add_scoring_of_shared(own, priced)
                self._add_training(own, tier, trained)
            if with_decay and self._study.decay and own.is_known:
                self._add_decay(own, priced)
        return left

    def most_for(self, arm: Arm, work: Work) -> float:
        """Return the most of the budget that a piece of work other than training can take."""
        return self._sampling_cost(arm, work, self._most_flops(arm, work))

    def scoring_after(self, arm: Arm, work: Work) -> float:
        """Return the most of the budget that it can take to score the checkpoint which an advance ends at."""
        probes = sum(self._probe_flops(arm).values())
        return self._sampling_cost(arm, work, probes + sum(full_length_evaluation(arm, each) for each in arm.suites))

    def to_start_ranks(self) -> float:
        return self._of_budget(0, self._overhead.to_start, 0)

    @property
    def _overhead(self) -> Overhead:
        return self._store.find(OVERHEAD_KEY, Overhead) or Overhead()

    def last_step(self, work: Work) -> float:
        """Return what the last step before a piece of work took of the budget."""
        return self.of_ledger(_last_step_of(work))

    def of_ledger(self, cost: Ledger) -> float:
        return self._of_budget(cost.flops, cost.device_hours, cost.fees)

    def next_step(self, arm: Arm, work: Work) -> float:
        """Return what an advance's first step should take of the budget."""
        if work.checkpoint.steps:
            return self.last_step(work)
        first = driver_of(self._store, self._study, arm).pace([]).step_flops
        return self.of([WorkLeft(arm, training=first)]).in_unit(self._unit)

    def of_hours(self, work: Work, device_hours: float) -> float:
        """Return what training on for so long would take of the budget, at the rate of the last step."""
        last = _last_step_of(work) if work.checkpoint.steps else work.checkpoint.ledger
        if last.device_hours:
            return device_hours * self.of_ledger(last) / last.device_hours
        # With no step timed, FLOPs are not known, and the least amount buys one step.
        return self._of_budget(1e-9, device_hours, 0)

    def end_after(self, work: Work, amount: float, *, has_overhead: bool = True) -> Budget:
        """Return where an advance will have spent so much of the budget, on its arm's own ledger."""
        ledger, last = work.checkpoint.ledger, _last_step_of(work)
        if self._unit == "flops":
            return Budget("flops", ledger.flops + amount)
        # Fees are paid by the step, so the last step says what they add to an hour.
        fees = last.fees / last.device_hours if last.fees else 0.0
        factor = self._overhead.factor if has_overhead else 1.0
        return Budget("device_hours", ledger.device_hours + amount / self._of_budget(0, factor, fees))

    @property
    def _unit(self) -> BudgetUnit:
        assert self._study.budget
        return self._study.budget.unit

    def _of_budget(self, flops: float, device_hours: float, fees: float) -> float:
        return amount_in(self._unit, self._study.prices, flops, device_hours, fees)

    def _sampling_cost(self, arm: Arm, work: Work, flops: float) -> float:
        """Put FLOPs in the budget's unit, at the speed of the arm's latest evaluation if it has had one."""
        if self._unit == "flops" or not flops:
            return flops
        line = [work.checkpoint, *ArmHistory(self._store, arm.id).checkpoints()[:-4:-1]]
        latest = next(filter(None, (find_evaluation(self._store, arm, arm.suites[0], each) for each in line)), None)
        if latest is None:
            return self.of([WorkLeft(arm, evaluation=flops)]).in_unit(self._unit)
        share = flops / full_length_evaluation(arm, arm.suites[0])
        fees = self._fees(arm, 0.0, latest.ledger.flops * share)
        return self._of_budget(flops, _TIME_MARGIN * latest.ledger.device_hours * share, fees)

    def _most_flops(self, arm: Arm, work: Work) -> float:
        """Return the most FLOPs that a piece of work other than training can take."""
        if work.kind in ("filter", "evaluate", "probe_limits") and work.suite:
            return full_length_evaluation(arm, work.suite)
        if work.kind == "warm_start":
            if arm.start_id not in self._warm_starts:
                self._warm_starts[arm.start_id] = warm_start_flops(self._store, arm)
            return self._warm_starts[arm.start_id]
        return self._probe_flops(arm).get(work.kind, 0.0) if work.kind.startswith("probe") else 0.0

    def _probe_flops(self, arm: Arm) -> dict[str, float]:
        if not (arm.probes.suite or arm.probes.text or arm.limited_suites):
            return {}
        if (key := _first_work_of(arm)) not in self._probes:
            self._probes[key] = probe_flops(self._store, arm)
        return self._probes[key]

    def _add_pending(self, left: WorkLeft, pending: list[Work]) -> None:
        for work in pending:
            if work.kind in ("filter", "evaluate") and work.suite:
                left.evaluation += self._flops_to_score(left.arm, work.suite)
            elif work.kind == "warm_start":
                left.warm_start += self._most_flops(left.arm, work)
            else:
                left.probes += self._most_flops(left.arm, work)

    def _shared_checkpoints(self, arm: Arm) -> list[Checkpoint]:
        if arm.id not in self._shared:
            shared = self._siblings.shared_work(arm, self.states[arm.id].checkpoints)
            self._shared[arm.id] = shared.checkpoints if shared else []
        return self._shared[arm.id]

    def _add_scoring_of_shared(self, left: WorkLeft, priced: set[str]) -> None:
        """Price the scoring of a sibling's checkpoints, which has not been done if its suites have another limit."""
        arm = left.arm
        evaluated = [each for each in self._shared_checkpoints(arm) if each.evaluated]
        for checkpoint, suite in product(evaluated, arm.suites):
            key = evaluation_key(arm, suite, checkpoint.weights_id)
            if key not in priced and not find_evaluation(self._store, arm, suite, checkpoint):
                left.evaluation += self._flops_to_score(arm, suite)
            priced.add(key)

    def _add_training(self, left: WorkLeft, tier: int, trained: dict[str, tuple[int, int]]) -> None:
        arm, tiers = left.arm, self._study.tiers
        pace, ahead = self.pace(arm), range(self.tiers_finished(arm) + 1, tier + 1)
        if jobs := self.states[arm.id].jobs:
            left.hours_to_start = len(ahead) * (jobs.hours_to_start + self._overhead.to_start)
        left.probes += len(ahead) * sum(self._probe_flops(arm).values())
        if (spans := pace.spans(budget_of(tiers, tier))) is None:
            left.is_known = False
            return
        tier_steps = {end[0] for each in ahead if (end := pace.reaches(budget_of(tiers, each)))}
        trunk = trunk_id(arm)
        for whole in spans:
            key = f"{trunk} {arm.recipe.stages[: whole.stages_begun]}"
            for span in _not_yet_trained(whole, key, trained):
                ends = {step for step in (*tier_steps, whole.last_step) if span.after_step < step <= span.last_step}
                left.training += span.flops
                left.checkpoints += len(ends | _grid_steps(self._study.checkpoints, span.after_step, span.last_step))
        left.evaluation += left.checkpoints * sum(self._flops_to_score(arm, suite) for suite in arm.suites)

    def _add_decay(self, left: WorkLeft, priced: set[str]) -> None:
        arm, study, state = left.arm, self._study, self.states[left.arm.id]
        pace, branches = self.pace(arm), {}
        for branch in driver_of(self._store, study, arm).branches(state.checkpoints):
            if self._siblings.can_start(branch):
                decay = branch.recipe.stages[-1]
                done = max(ArmHistory(self._store, branch.id).ledger().steps - int(decay.at), 0)
                branches[branch.id] = ((decay.decay_steps or 0) - done) * pace.step_flops
        for tier in (each for each in study.decayed_tiers if each > self.tiers_finished(arm)):
            for last in (pace.spans(budget_of(study.tiers, tier)) or [])[-1:]:
                key = f"{trunk_id(arm)} {arm.recipe.stages[: last.stages_begun]} {tier}"
                branches[key] = decay_steps(study, last.last_step) * last.step_flops
        own = [flops for key, flops in branches.items() if flops and key not in priced]
        priced.update(branches)
        left.decay += sum(own)
        left.evaluation += len(own) * sum(self._flops_to_score(arm, suite) for suite in arm.suites)

    def _flops_to_score(self, arm: Arm, suite: SuiteProblems) -> float:
        line: Sequence[Checkpoint] = self.states[arm.id].checkpoints
        latest = find_evaluation(self._store, arm, suite, line[-1]) if line else None
        return latest.ledger.flops if latest else full_length_evaluation(arm, suite, self._study.prices.answer_tokens)


def _last_step_of(work: Work) -> Ledger:
    return work.checkpoint.steps[-1].cost if work.checkpoint.steps else Ledger()


def _first_work_of(arm: Arm) -> tuple[str, str]:
    """Name all that the work before an arm's first step depends on, so that a large grid reads it once."""
    limits = [arm.recipe.max_new_tokens, *(suite.max_new_tokens for suite in arm.suites)]
    return arm.model_name, f"{limits} {arm.recipe.temperature} {arm.recipe.fp32_head}"


def _not_yet_trained(span: Span, key: str, trained: dict[str, tuple[int, int]]) -> list[Span]:
    """Return the parts of a span that no arm before has been charged for, and note it as charged."""
    first, last = trained.get(key, (span.last_step, span.last_step))
    trained[key] = min(first, span.after_step), max(last, span.last_step)
    parts = [replace(span, last_step=min(first, span.last_step)), replace(span, after_step=max(last, span.after_step))]
    return [part for part in parts if part.after_step < part.last_step]


@lru_cache(maxsize=256)
def _grid_steps(grid: Checkpoints, step: int, last_step: int) -> frozenset[int]:
    steps = []
    while (step := next_grid_step(grid, step)) <= last_step:
        steps.append(step)
    return frozenset(steps)
