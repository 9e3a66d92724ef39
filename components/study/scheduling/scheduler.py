"""Which arms get the next tier."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby

from rlscale.components.budget.account import BudgetGuard
from rlscale.components.core.arm import Arm
from rlscale.components.core.units import compact
from rlscale.components.drivers.builtin.decay import decay_branches
from rlscale.components.evaluation.regrade import mend_evaluations
from rlscale.components.storage.history import ArmBusy, ArmHistory, hold_lease
from rlscale.components.study.collapse import check_for_collapse
from rlscale.components.study.ladder import read_state, remaining_work, tiers_finished
from rlscale.components.study.planning.costs import Costs
from rlscale.components.study.scheduling.decisions import Decision, latest_decision, parked_arms, store_decision
from rlscale.components.study.scheduling.parking import decide, is_outdated
from rlscale.components.study.scheduling.runner import StudyRun

Round = tuple[list[Arm], int]
"""Some arms, and the tier to take them to."""


def run_rounds(run: StudyRun, advance: Callable[[list[Arm], int], None], max_tiers: int | None = None) -> None:
    """Have `advance` take arms to a tier, round after round, for as far as this run may go."""
    try:
        # Two runs at once would each think that all the rest of a budget was theirs.
        with hold_lease(ArmHistory(run.store, "lease", folder="budget")) if run.study.budget else nullcontext():
            for arm in run.manifest.arms:
                mend_evaluations(run.store, arm, run.study.grading)
            for arms, tier in _within_budget(run, run.guard, max_tiers) if run.guard else _every_arm(run, max_tiers):
                advance(arms, tier)
    except ArmBusy as other_run:
        run.display.note(f"The study was left alone, since it has a budget and {other_run}.")


def _every_arm(run: StudyRun, max_tiers: int | None) -> Iterator[Round]:
    """Take all arms to the top tier, or `max_tiers` past the arm that is furthest behind."""
    study, arms = run.study, run.manifest.arms
    last = len(study.tiers.ladder)
    if max_tiers:
        states = (
            read_state(ArmHistory(run.store, arm.id), arm, study.tiers, stop_on_collapse=study.stops_on_collapse)
            for arm in arms
        )
        last = min(last, min(tiers_finished(study.tiers, state) for state in states) + max_tiers)
    # Arms then stay comparable if time runs out, and those that have parted can run side by side.
    shares_work = study.hardware.parallel_arms > 1 and any(arm.recipe.stages for arm in arms)
    for tier in range(1, last + 1) if run.device_hours_left is not None or shares_work else [last]:
        yield arms, tier
    yield from _decay(run, arms)


def _within_budget(run: StudyRun, guard: BudgetGuard, max_tiers: int | None) -> Iterator[Round]:
    """Give every arm its first tier. From then on, store a decision and act on it, until none is called for."""
    tiers_trained, arms = 0, run.manifest.arms
    _warn_if_too_small(run, guard)
    while True:
        costs, last = _read_store(run, guard), latest_decision(run.store)
        if not (goals := _unfinished(run, costs, last)):
            if not _calls_for_decision(run, costs, last):
                break
            decision = decide(run.store, run.manifest, costs, guard.account.spent(guard.budget.unit), last)
            run.display.say(store_decision(run.store, decision).answer)
            continue
        trains = any(costs.tiers_finished(arm) < tier for arm, tier in goals)
        if trains and tiers_trained == max_tiers:
            return
        tiers_trained += trains
        # Arms that run side by side can each find the budget held by another, and leave some of it unspent.
        while goals:
            done_before, guard.has_refused = run.work_done, False
            for tier, same_tier in groupby(goals, lambda goal: goal[1]):
                yield [arm for arm, _ in same_tier], tier
            costs = _read_store(run, guard)
            goals = [(arm, tier) for arm, tier in goals if _lacks(run, costs, arm, tier)]
            if goals and run.work_done == done_before:
                _note_any_refusal(run, guard)
                return
    parked, guard.has_refused = parked_arms(last), False
    yield from _decay(run, [arm for arm in arms if arm.id not in parked])
    _note_any_refusal(run, guard)


def _note_any_refusal(run: StudyRun, guard: BudgetGuard) -> None:
    if guard.has_refused:
        run.display.note("The study's budget cannot pay for its next piece of work. Raise it to go on.")


def _read_store(run: StudyRun, guard: BudgetGuard) -> Costs:
    """Read where the arms stand, first storing any collapse that a killed run had not yet noticed."""
    costs = guard.read_store()
    live = [arm for arm in run.manifest.arms if run.study.stops_on_collapse and not costs.states[arm.id].stopped]
    found = [check_for_collapse(run.store, arm, costs.states[arm.id].checkpoints) for arm in live]
    return guard.read_store() if any(found) else costs


def _lacks(run: StudyRun, costs: Costs, arm: Arm, tier: int) -> bool:
    """Say whether an arm is short of a tier, or of a score or a forecast that this run has not tried to make."""
    pending = remaining_work(arm, run.study.tiers, costs.states[arm.id])
    return costs.tiers_finished(arm) < tier or any(work.key not in run.tried for work in pending)


def _unfinished(run: StudyRun, costs: Costs, last: Decision | None) -> list[tuple[Arm, int]]:
    """Return the arms that lack their first tier or the one that was decided, best first, each with that tier."""
    goals: dict[str, int] = defaultdict(lambda: 1)
    order: dict[str, float] = defaultdict(float)
    for entry in last.entries if last and not is_outdated(last, run.manifest) else []:
        for arm_id in entry.arms if entry.action == "continue" else []:
            goals[arm_id], order[arm_id] = entry.tiers_finished + 1, -2.0 if entry.ground == "leads" else -1.0
    short = sorted(
        (arm for arm in run.manifest.arms if _lacks(run, costs, arm, goals[arm.id])), key=lambda a: order[a.id]
    )
    return [(arm, max(goals[arm.id], costs.tiers_finished(arm))) for arm in short]


def _calls_for_decision(run: StudyRun, costs: Costs, last: Decision | None) -> bool:
    if all(costs.tiers_finished(arm) == len(run.study.tiers.ladder) for arm in run.manifest.arms):
        return False
    return last is None or is_outdated(last, run.manifest) or any(each.action == "continue" for each in last.entries)


def _warn_if_too_small(run: StudyRun, guard: BudgetGuard) -> None:
    costs, budget = guard.costs, guard.budget
    if (first := costs.of(costs.work_left(run.manifest.arms, 1)).in_unit(budget.unit)) > max(guard.left, 0):
        run.display.note(
            f"The first tier of every arm needs about {compact(first)} more, and budget.{budget.unit} has "
            f"{compact(max(guard.left, 0))} left, so no choice can be made. Raise it, or lower the first tier."
        )


def _decay(run: StudyRun, arms: Sequence[Arm]) -> Iterator[Round]:
    """Yield the side branches that can be trained, the latest tier's first in case the budget runs out."""
    by_tier: dict[int, list[Arm]] = defaultdict(list)
    for arm in arms if run.study.decay else []:
        for tier, branch in decay_branches(run.study, arm, ArmHistory(run.store, arm.id).checkpoints()):
            if run.siblings.can_start(branch):
                by_tier[tier].append(branch)
            else:
                run.display.note(f"Tier {tier} of {arm.name} gets no decay: it ended before `decay` was set.")
    for tier in sorted(by_tier, reverse=True):
        yield by_tier[tier], tier
