"""Deciding which arms get their next tier, by the rule that `compare --budget` advises with."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rlscale.components.core.arm import Arm
from rlscale.components.drivers.checkpoints import budget_of
from rlscale.components.evaluation.measurements import curve_of, measurements
from rlscale.components.scaling.allocation import Allocation, Prospect, chances_at_ends, spend
from rlscale.components.scaling.curve import MIN_POINTS, Curve, SeedError
from rlscale.components.scaling.diagnosis import Diagnosed, diagnose
from rlscale.components.scaling.estimate import Estimate, percent
from rlscale.components.scaling.forecast import is_within_reach
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store
from rlscale.components.study.decisions import Action, Cause, Decision, Ground, Verdict, next_number
from rlscale.components.study.forecasting.entries import arm_entries
from rlscale.components.study.planning.costs import Costs

# Answers tend to grow, so a plan is made with this much to spare.
_MARGIN = 1.05
_REASONS: dict[Ground, str] = {
    "leads": "it leads",
    "may win": "it may yet be the best",
    "too few points": f"it has fewer than {MIN_POINTS} evaluated checkpoints, too few to judge by",
    "kept": "budget.keep names it",
    "unlikely": "it is unlikely to beat the leader with what is left of the budget",
    "unaffordable": "the budget does not stretch to its next tier",
    "ended": "it has no more training to do",
}
_PARKING: tuple[Ground, ...] = ("unlikely", "unaffordable")


@dataclass
class Candidate:
    """One model and recipe. Its seeds go on, or are parked, together."""

    name: str
    arms: list[Arm]
    live: list[Arm]
    """The seeds that have not stopped."""
    tier: int
    """How many tiers all of those have finished."""
    curve: Curve
    diagnosed: Diagnosed
    ground: Ground = "ended"
    forecast: Estimate | None = None
    """For the top tier. This and the chance are given only where they are fit to show."""
    chance: float | None = None

    @property
    def stopped_ids(self) -> list[str]:
        return [arm.id for arm in self.arms if arm not in self.live]


def _candidates_of(store: Store, manifest: Manifest, costs: Costs) -> Iterator[Candidate]:
    entries = {entry.name: entry for entry in arm_entries(store, manifest)[0]}
    for name, arms in manifest.seeds().items():
        live = [arm for arm in arms if not costs.states[arm.id].stopped]
        if entry := entries.get(name):
            curve = entry.curve
        else:
            arm = (live or arms)[0]
            curve = curve_of(measurements(store, arm, arm.suites[0], costs.states[arm.id].checkpoints))
        diagnosed = diagnose(curve, entry.related) if entry and live else Diagnosed(None, {})
        yield Candidate(name, arms, live, min(map(costs.tiers_finished, arms)), curve, diagnosed)


def is_outdated(last: Decision, manifest: Manifest) -> bool:
    """Say whether the budget, the tiers or the arms have changed since a decision."""
    study, judged = manifest.study, {arm for entry in last.entries for arm in entry.arms}
    same_tiers = (last.tiers.unit, last.tiers.ladder) == (study.tiers.unit, study.tiers.ladder)
    return last.budget != study.budget or not same_tiers or judged != {arm.id for arm in manifest.arms}


def _cause(last: Decision | None, manifest: Manifest, candidates: list[Candidate]) -> Cause:
    if last is None:
        return "tier"
    if is_outdated(last, manifest):
        return "study changed"
    stopped_now = {each.name: each.stopped_ids for each in candidates}
    leaders = (entry for entry in last.entries if entry.name == last.leader)
    return "leader stopped" if any(stopped_now.get(each.name) != each.stopped_arms for each in leaders) else "tier"


def decide(store: Store, manifest: Manifest, costs: Costs, spent: float, last: Decision | None) -> Decision:
    """Judge every arm as the store has it now, parked ones too. The same store gives the same decision."""
    study, budget = manifest.study, manifest.study.budget
    assert budget
    candidates = list(_candidates_of(store, manifest, costs))
    live = [each for each in candidates if each.live]
    leader = left_over = None
    if live:
        top = len(study.tiers.ladder)
        finished = [arm for each in live if each.tier == top for arm in each.live]
        prospects = [_prospect(each, costs) for each in live]
        allocation = spend(prospects, budget.total - spent - _cost(costs, finished, top))
        _note_plan(live, prospects, allocation)
        leader, left_over = live[allocation.leader], allocation.left_over
    verdicts = [_verdict(each, costs) for each in candidates]
    number, tier = next_number(store), max((each.tier for each in live), default=0)
    return Decision(
        number=number,
        tier=tier,
        cause=_cause(last, manifest, candidates),
        budget=budget,
        tiers=study.tiers,
        spent=spent,
        leader=leader.name if leader else None,
        entries=verdicts,
        left_over=left_over,
        answer=_answer(number, tier, verdicts, leader),
    )


def _prospect(candidate: Candidate, costs: Costs) -> Prospect:
    """Describe a candidate to the rule, in FLOPs, with the ends of its tiers as its stops."""
    study, curve = costs.manifest.study, candidate.curve
    assert study.budget
    now, level = (float(curve.compute[-1]), float(curve.score[-1])) if len(curve) else (0.0, 0.0)
    ahead = range(candidate.tier + 1, len(study.tiers.ladder) + 1)
    stops = [now]
    for tier in ahead:
        # One long step can pass the ends of two tiers, and each is still a stop.
        stops.append(max(_flops_at(costs, candidate.live, tier), float(np.nextafter(stops[-1], np.inf))))
    prices = [0.0, *(_cost(costs, candidate.live, tier) for tier in ahead)]
    return Prospect(
        forecaster=candidate.diagnosed.forecaster,
        seed_error=SeedError.of(curve, DEFAULT_SEED_SPREAD),
        now=now,
        end=stops[-1],
        cost=lambda compute: float(np.interp(compute, stops, prices)),
        level=level,
        stops=stops[1:],
        is_kept=any(part in arm.name for part in study.budget.keep for arm in candidate.live),
    )


def _flops_at(costs: Costs, arms: list[Arm], tier: int) -> float:
    """Return where a tier ends for a recipe's seeds. In steps or tokens, that differs between recipes."""
    goal = budget_of(costs.manifest.study.tiers, tier)
    if goal.unit == "flops":
        return goal.amount
    return fmean(end[1] if (end := costs.pace(arm).reaches(goal)) else 0.0 for arm in arms)


def _cost(costs: Costs, arms: list[Arm], tier: int) -> float:
    """Price the way to a tier's end. An arm that reaches the top is not parked, so its decays are paid for too."""
    study = costs.manifest.study
    assert study.budget
    work = costs.work_left(arms, tier, with_decay=tier == len(study.tiers.ladder))
    return _MARGIN * costs.of(work).in_unit(study.budget.unit)


def _note_plan(live: list[Candidate], prospects: list[Prospect], allocation: Allocation) -> None:
    """Give each candidate the ground for what it does next, and its outlook."""
    chances = chances_at_ends(prospects)
    for run, (each, prospect) in enumerate(zip(live, prospects, strict=True)):
        if not prospect.stops:
            each.ground = "ended"
        elif run == allocation.leader:
            each.ground = "leads"
        elif prospect.is_kept:
            each.ground = "kept"
        elif allocation.until[run] > prospect.now:
            each.ground = "may win" if prospect.forecaster else "too few points"
        else:
            each.ground = "unaffordable" if allocation.is_hopeful[run] else "unlikely"
        if prospect.forecaster and not each.diagnosed.is_down and is_within_reach(prospect.end, prospect.now):
            [each.forecast] = prospect.forecaster.predict(np.array([prospect.end]))
            each.chance = chances[run]


def _verdict(candidate: Candidate, costs: Costs) -> Verdict:
    action: Action = "park" if candidate.ground in _PARKING else "continue"
    reason, tier = f"{_REASONS[candidate.ground]}.", candidate.tier
    if not candidate.live:
        action, reason = "stopped", "it has collapsed, or a fault has stopped it."
        tier = min(costs.states[arm.id].tiers_reached for arm in candidate.arms)
    elif candidate.ground == "ended":
        action = "finished"
    if candidate.forecast and candidate.chance is not None:
        level = "Its trend ended at" if action == "finished" else "For the top tier its forecast was then"
        reason += f" {level} {candidate.forecast}, and its chance of being the best was {percent(candidate.chance)}."
    elif candidate.diagnosed.is_down:
        reason += " Its score had fallen."
    elif candidate.diagnosed.forecaster:
        reason += " The top tier was too far ahead for a forecast."
    return Verdict(
        name=candidate.name,
        arms=[arm.id for arm in candidate.arms],
        stopped_arms=candidate.stopped_ids,
        tiers_finished=tier,
        flops=candidate.curve.compute.tolist(),
        scores=candidate.curve.score.tolist(),
        forecast=candidate.forecast,
        probability_best=candidate.chance,
        action=action,
        ground=candidate.ground,
        reason=reason,
    )


def _answer(number: int, tier: int, verdicts: list[Verdict], leader: Candidate | None) -> str:
    words = {"continue": "going on", "park": "parked", "finished": "finished", "stopped": "stopped"}
    tally: Counter[str] = Counter(each.action for each in verdicts)
    counts = ", ".join(f"{tally[action]} {word}" for action, word in words.items() if tally[action])
    counts = f"Decision {number} came after tier {tier}, and left {counts}."
    if leader is None:
        return counts
    if leader.diagnosed.is_down:
        return f"{counts} {leader.name} led, though its score had fallen."
    if not leader.diagnosed.forecaster:
        return f"{counts} {leader.name} led on its latest score."
    if not leader.forecast:
        return f"{counts} {leader.name} led, and the top tier was too far ahead for a forecast."
    if leader.ground == "ended":
        return f"{counts} {leader.name} led, and its trend ended at {leader.forecast}."
    return f"{counts} {leader.name} led, with a forecast of {leader.forecast} for the top tier."
