"""The scheduler: a pure function from the store and the budget to the next piece of work, and its one limit."""

import math
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from rlscale.components.core.arm import Arm
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.stages import stages_begun, trunk_id
from rlscale.components.drivers.checkpoints import Work, budget_of
from rlscale.components.drivers.driver import NO_LIMIT
from rlscale.components.study.decisions import Decision, Verdict, parked_arms
from rlscale.components.study.ladder import ArmState
from rlscale.components.study.planning.costs import Costs
from rlscale.components.study.scheduling.parking import is_outdated
from rlscale.components.training.schedule import Limit

_STARTS_FOR_A_SCORE = 1.5


@dataclass(frozen=True)
class StudyState:
    """A snapshot of the store."""

    arms: Mapping[str, ArmState]
    """Those that may be given work, with their branches, by id."""
    decision: Decision | None
    """The latest."""
    costs: Costs
    left: float
    """What remains of the budget. No budget is an endless one."""

    @property
    def trunks(self) -> list[ArmState]:
        return [each for each in self.arms.values() if not each.arm.parent]

    def free(self, under_way: Collection["Assignment"]) -> float:
        """Return what is left of the budget, less all that lanes and jobs may yet spend."""
        if math.isinf(self.left):
            return self.left
        promises = (each.jobs.promised for each in self.arms.values() if each.jobs)
        return self.left - sum(each.held for each in under_way) - sum(map(self.costs.of_ledger, filter(None, promises)))

    @cached_property
    def going_on(self) -> dict[str, Verdict]:
        """The verdict on each arm that the latest decision goes on with, while that holds, by the arm's id."""
        if self.decision is None or is_outdated(self.decision, self.costs.manifest):
            return {}
        return {arm: entry for entry in self.decision.entries if entry.action == "continue" for arm in entry.arms}


@dataclass(frozen=True)
class Bounds:
    """How far one run of the study may go, whatever its budget."""

    last_tier: float = math.inf
    """With 0, the run only scores the checkpoints that exist."""
    last_decision: float = math.inf
    """The number of the last decision that it may act on."""
    device_hours: float = math.inf
    given_up: Container[str] = ()
    """The keys of the work that it has tried in vain, and the ids of the arms that it must leave alone."""


@dataclass(frozen=True)
class Assignment:
    arm: Arm
    work: Work
    limit: Limit = NO_LIMIT
    """Where an advance must stop, on the arm's own ledger."""
    held: float = 0.0
    """The most of the budget that the work may take, which no other lane is given meanwhile."""


def next_assignment(
    state: StudyState, bounds: Bounds, under_way: Collection[Assignment] = ()
) -> Assignment | Literal["decide"] | None:
    """Return the next piece of work, or say that a decision is due. With None, there is nothing to do for now."""
    study = state.costs.manifest.study
    trunks = state.trunks
    due = _due(state, bounds, trunks)
    unfinished = {arm.arm.id for arm, _ in due}
    unfinished |= {arm.arm.id for arm in trunks if arm.trains and arm.tiers_finished < _goal(state, bounds, arm)}
    unfinished |= {each.arm.id for each in under_way if not each.arm.parent}
    if not unfinished and _calls_for_decision(state, bounds, trunks):
        return "decide"
    # Branches get only what the trunks leave of a budget, and the latest tier's comes first in case it runs out.
    if not (study.budget and unfinished):
        passed_over = {None, *unfinished, *parked_arms(state.decision)}
        branches = [arm for arm in state.arms.values() if arm.arm.parent not in passed_over]
        due += sorted(_due(state, bounds, branches), key=lambda each: -len(each[0].tiers.ladder))
    lanes = min(study.hardware.parallel_arms, len(due))
    for arm, work in due:
        if _ends_round(state, work) and any(other.work.kind != "forecast" for other in under_way):
            continue
        if any(_must_wait(arm, work, state.arms[other.arm.id], other.work) for other in under_way):
            continue
        if work.kind == "advance" and _awaits_first_save(state, arm, under_way):
            continue
        if assignment := _funded(state, bounds, arm, work, under_way, lanes):
            return assignment
        # Scoring that cannot be paid for yet may be, once the job has ended and given back the rest of its share.
        if arm.has_job and not arm.stopped:
            return Assignment(arm.arm, arm.advance_towards(work.tier))
    return None


def _goal(state: StudyState, bounds: Bounds, arm: ArmState) -> int:
    """Return the tier that an arm is to reach. With a budget, each tier but the first has to be decided."""
    goal = len(arm.tiers.ladder)
    if arm.arm.parent or not arm.trains:
        return goal if bounds.last_tier else 0
    if state.costs.manifest.study.budget:
        verdict = state.going_on.get(arm.arm.id)
        goal = verdict.tiers_finished + 1 if verdict else 1
    return int(min(goal, bounds.last_tier))


def _due(state: StudyState, bounds: Bounds, arms: list[ArmState]) -> list[tuple[ArmState, Work]]:
    """Pair the arms with the next work that this run may give them, the most urgent first."""
    has_acted_enough = state.decision is not None and state.decision.number > bounds.last_decision
    due = []
    for arm in (each for each in arms if each.arm.id not in bounds.given_up):
        work = arm.next_work(_goal(state, bounds, arm), bounds.given_up)
        may_train = bounds.device_hours > 0 and (arm.arm.parent or not has_acted_enough)
        if work and (may_train or arm.has_job or (arm.checkpoints and work.kind != "advance")):
            due.append((arm, work))

    def urgency(each: tuple[ArmState, Work]) -> tuple[bool, bool, bool, bool, bool, int]:
        arm, work = each
        verdict = state.going_on.get(arm.arm.id)
        # A run that may run out of time climbs tier by tier, so that its arms stay comparable.
        tier = work.tier if math.isfinite(bounds.device_hours) else 0
        # What has been trained is scored before another arm can spend the money for that.
        is_owed = math.isfinite(state.left) and work.kind != "advance" and work.checkpoint.step > 0
        return (
            not arm.has_job,
            _ends_round(state, work),
            not is_owed,
            verdict is None,
            verdict is not None and verdict.ground != "leads",
            tier,
        )

    return sorted(due, key=urgency)


def _ends_round(state: StudyState, work: Work) -> bool:
    """With a budget, forecasts wait for the round's training, so that they rest on the same runs as its decision."""
    return work.kind == "forecast" and state.costs.manifest.study.budget is not None


def _calls_for_decision(state: StudyState, bounds: Bounds, trunks: list[ArmState]) -> bool:
    """Say whether a budget has to choose between arms, once they have all done what the last decision gave them."""
    can_go_on = any(arm.trains and arm.tiers_finished < len(arm.tiers.ladder) for arm in trunks)
    if not (state.costs.manifest.study.budget and bounds.last_tier and can_go_on):
        return False
    return state.decision is None or is_outdated(state.decision, state.costs.manifest) or bool(state.going_on)


def _must_wait(arm: ArmState, work: Work, other: ArmState, others_work: Work) -> bool:
    """Say whether an arm would repeat what another lane is doing: a warm start, or training before the two part."""
    if arm.arm.id == other.arm.id or (work.kind == "warm_start" and work.key == others_work.key):
        return True
    if trunk_id(arm.arm) != trunk_id(other.arm):
        return False
    # Its newest checkpoint may still be uploading.
    stored = other.line[-2:][0].ledger
    furthest = max(stored, arm.line[-1].ledger, key=lambda ledger: ledger.steps)
    return stages_begun(arm.arm.recipe, furthest) == stages_begun(other.arm.recipe, stored)


def _awaits_first_save(state: StudyState, arm: ArmState, under_way: Collection[Assignment]) -> bool:
    """Let one arm show that a program saves at all, before the others that run it are paid for."""
    if arm.jobs is None or arm.has_job:
        return False
    alike = {name: each for name, each in state.arms.items() if each.jobs and each.jobs.program == arm.jobs.program}
    is_being_tried = any(each.arm.id in alike and each.work.kind == "advance" for each in under_way)
    return is_being_tried and not any(len(each.line) > 1 for each in alike.values())


def _funded(
    state: StudyState, bounds: Bounds, arm: ArmState, work: Work, under_way: Collection[Assignment], lanes: int
) -> Assignment | None:
    """Give work its share of the budget and its limit, or return None if the budget cannot pay for it."""
    costs, free = state.costs, state.free(under_way)
    is_training = work.kind == "advance" and arm.trains
    if is_training and arm.has_job:
        return Assignment(arm.arm, work)
    if math.isinf(free) and not is_training:
        return Assignment(arm.arm, work)
    if not is_training:
        # The step that overran its limit is forgiven, so that its checkpoint is scored.
        price = costs.most_for(arm.arm, work)
        is_covered = not price or price <= free + costs.last_step(work)
        return Assignment(arm.arm, work, held=price) if is_covered else None
    hours = bounds.device_hours / costs.manifest.study.hardware.parallel_arms
    if math.isinf(free):
        tier_end = budget_of(arm.tiers, work.tier)
        limit = Limit(tier_end.unit, tier_end.amount)
        if math.isfinite(hours):
            limit = Limit("device_hours", work.checkpoint.ledger.device_hours + hours, is_scored=False)
        return Assignment(arm.arm, work, limit)
    if arm.jobs:
        return _funded_job(costs, arm, work, free, hours, lanes - len(under_way))
    # The next checkpoint's scoring is set aside first. Only one lane may overrun by its last step.
    scoring, step = costs.scoring_after(arm.arm, work), costs.next_step(arm.arm, work)
    free -= scoring + step if under_way else scoring
    if free <= 0:
        return None
    share = even_share = free / lanes
    if math.isfinite(hours):
        share = min(share, costs.of_hours(work, hours))
    if free - share < step * lanes:
        share = free
    end = costs.end_after(work, share)
    # Other lanes may spend all the rest meanwhile. Only an arm that this run's hours cut short is sure to go on.
    is_scored = share >= even_share
    return Assignment(arm.arm, work, Limit(end.unit, end.amount, is_scored=is_scored), share + scoring + step)


def _funded_job(costs: Costs, arm: ArmState, work: Work, free: float, hours: float, lanes: int) -> Assignment | None:
    """Give a job its share. It runs on to its tier's end, so the scoring of all its checkpoints is set aside."""
    assert arm.jobs
    # The ranks that score are started anew for a checkpoint, or wait for it for about as long.
    one = costs.scoring_after(arm.arm, work) + _STARTS_FOR_A_SCORE * costs.to_start_ranks()
    scoring = max(one, min(one * costs.work_left([arm.arm], work.tier)[0].checkpoints, free / 2))
    least = costs.of_ledger(Ledger(device_seconds=3600 * arm.jobs.least_device_hours))
    if free - scoring <= least:
        return None
    share = (free - scoring) / max(lanes, 1)
    if math.isfinite(hours):
        share = min(share, costs.of_hours(work, hours))
    end = costs.end_after(work, max(share, least), has_overhead=False)
    return Assignment(arm.arm, work, Limit(end.unit, end.amount), max(share, least) + scoring)


def within_tiers(state: StudyState, bounds: Bounds, max_tiers: int) -> Bounds:
    """Bound a run to so many tiers past the arm that is furthest behind or, with a budget, so many rounds of them."""
    trunks = state.trunks
    if not state.costs.manifest.study.budget:
        return replace(bounds, last_tier=min(arm.tiers_finished for arm in trunks) + max_tiers)
    last_decision = state.decision.number if state.decision else 0
    is_in_a_round = any(arm.tiers_finished < _goal(state, bounds, arm) for arm in trunks)
    return replace(bounds, last_decision=last_decision + (max_tiers - 1 if is_in_a_round else max_tiers))


def refuses_all(costs: Costs, left: float, arms: Iterable[Arm]) -> bool:
    """Say whether these arms have work to do, and what is left of a budget covers the next piece of none of them."""
    state = StudyState(costs.states, None, costs, left)
    due = [(each, each.next_work(len(each.tiers.ladder))) for each in (costs.states[arm.id] for arm in arms)]
    assignments = [_funded(state, Bounds(), arm, work, (), lanes=1) for arm, work in due if work]
    return bool(assignments) and not any(assignments)
