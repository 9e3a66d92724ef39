"""Deciding which arms get their next tier: those that `compare --at` would continue, as far as the budget goes."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np

from rlscale.components.core.arm import Arm
from rlscale.components.core.settings.spending import StudyBudget
from rlscale.components.drivers.checkpoints import budget_of
from rlscale.components.evaluation.measurements import curve_of, measurements
from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.estimate import Estimate, percent
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD, Contender
from rlscale.components.scaling.ranking import rank_runs
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store
from rlscale.components.study.decisions import Action, Cause, Decision, Ground, Verdict, next_number
from rlscale.components.study.forecasting.entries import arm_entries
from rlscale.components.study.planning.costs import Costs

# Answers tend to grow, so a rival is admitted only if the plan still fits with this much to spare.
_MARGIN = 1.05
_REASONS: dict[Ground, str] = {
    "leads": "it leads",
    "may win": "it may yet be the best",
    "too few points": f"it has fewer than {MIN_POINTS} evaluated checkpoints, too few to judge by",
    "kept": "budget.keep names it",
    "budget raised": "the budget was raised",
    "unlikely": "it is unlikely to beat the arms that go on",
    "unaffordable": "too little of the budget is left to take it as far as the leader",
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
    curve: Curve | None = None
    forecast: Estimate | None = None
    chance: float | None = None
    ground: Ground = "too few points"
    is_down: bool = False
    """Whether its score has fallen so far that its forecast is not fit to show."""

    @property
    def ids(self) -> list[str]:
        return [arm.id for arm in self.arms]

    @property
    def stopped_ids(self) -> list[str]:
        return [arm.id for arm in self.arms if arm not in self.live]

    @property
    def promise(self) -> tuple[bool, float]:
        latest = float(self.curve.score[-1]) if self.curve else 0.0
        return self.forecast is not None, self.forecast.score if self.forecast else latest


Price = Callable[[Candidate, int], float]
"""What it costs to take a candidate to the end of a tier, in the budget's unit."""


def _candidates_of(manifest: Manifest, costs: Costs) -> Iterator[Candidate]:
    for name, arms in manifest.seeds().items():
        live = [arm for arm in arms if not costs.states[arm.id].stopped]
        yield Candidate(name, arms, live, min(map(costs.tiers_finished, arms)))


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
    candidates = list(_candidates_of(manifest, costs))
    assert budget
    top, left = len(study.tiers.ladder), budget.total - spent
    _rank(store, manifest, costs, candidates)
    ranked = sorted((each for each in candidates if each.live), key=lambda each: each.promise, reverse=True)
    cost = partial(_cost, costs, budget)
    leader, goal = _leader(ranked, cost, top, left) if ranked else (None, 0)
    for each in candidates:
        if each.tier == top:
            each.ground = "ended"
        elif each is leader:
            each.ground = "leads"
        elif any(part in arm.name for part in budget.keep for arm in each.live):
            each.ground = "kept"
    _fit_to_budget([each for each in ranked if each.tier < top], cost, goal, left, _raised_by(budget, last, left))
    verdicts = [_verdict(each, costs) for each in candidates]
    number, tier = next_number(store), max((each.tier for each in ranked), default=0)
    return Decision(
        number=number,
        tier=tier,
        cause=_cause(last, manifest, candidates),
        budget=budget,
        tiers=study.tiers,
        spent=spent,
        leader=leader and leader.name,
        entries=verdicts,
        answer=_answer(number, tier, verdicts, leader),
    )


def _raised_by(budget: StudyBudget, last: Decision | None, left: float) -> float:
    if last is None:
        return 0.0
    return max(budget.total - last.budget.total if budget.unit == last.budget.unit else left, 0.0)


def _rank(store: Store, manifest: Manifest, costs: Costs, candidates: list[Candidate]) -> None:
    """Give each candidate its forecast at the top tier, and the rule's verdict on it."""
    entries = {entry.name: entry for entry in arm_entries(store, manifest)[0]}
    fitted = [each for each in candidates if each.live and each.name in entries]
    for each in candidates:
        if each.name in entries:
            each.curve = entries[each.name].curve
        else:
            arm = (each.live or each.arms)[0]
            each.curve = curve_of(measurements(store, arm, arm.suites[0], costs.states[arm.id].checkpoints))
    if not fitted:
        return
    contenders = [
        Contender(entry, diagnose(entry.curve, entry.related), number, DEFAULT_SEED_SPREAD)
        for number, entry in enumerate(entries[each.name] for each in fitted)
    ]
    tops = [_top_tier_flops(manifest, costs, each.live) for each in fitted]
    chances, going_on = rank_runs([c.forecaster for c in contenders], [c.seed_error for c in contenders], tops)
    for each, contender, top, chance, goes_on in zip(fitted, contenders, tops, chances, going_on, strict=True):
        [each.forecast] = contender.forecaster.predict(np.array([top]))
        each.chance, each.ground = float(chance), "may win" if goes_on else "unlikely"
        each.is_down = contender.diagnosed.is_down


def _top_tier_flops(manifest: Manifest, costs: Costs, arms: list[Arm]) -> float:
    """Return where the top tier ends for a recipe's seeds. In steps or tokens, that differs between recipes."""
    top = budget_of(manifest.study.tiers, len(manifest.study.tiers.ladder))
    if top.unit == "flops":
        return top.amount
    return fmean(end[1] for arm in arms if (end := costs.pace(arm).reaches(top)))


def _cost(costs: Costs, budget: StudyBudget, candidate: Candidate, tier: int) -> float:
    return costs.to_reach(candidate.live, tier).in_unit(budget.unit) if tier > candidate.tier else 0.0


def _leader(best_first: list[Candidate], cost: Price, top: int, left: float) -> tuple[Candidate, int]:
    """Of those that may win, return the most promising that the budget can take furthest, and that tier."""
    first, *others = best_first
    hopeful = [first, *(each for each in others if each.ground == ("may win" if first.forecast else "too few points"))]
    reaches = [
        (each, next(tier for tier in range(top, -1, -1) if cost(each, tier) <= max(left, 0))) for each in hopeful
    ]
    return max(reaches, key=lambda reach: reach[1])


def _fit_to_budget(best_first: list[Candidate], cost: Price, goal: int, left: float, raised_by: float) -> None:
    """Admit rivals only while whichever of them wins could still be taken to the tier that the leader can reach."""
    committed = reserve = 0.0
    for each in sorted(best_first, key=lambda each: (each.ground not in ("leads", "kept"), each.ground == "unlikely")):
        next_tier = cost(each, each.tier + 1)
        rest = max(reserve, cost(each, goal) - next_tier)
        if each.ground in ("leads", "kept") or (
            each.ground != "unlikely" and _MARGIN * (committed + next_tier + rest) <= left
        ):
            committed, reserve = committed + next_tier, rest
        elif next_tier <= raised_by and _MARGIN * (committed + next_tier + reserve) <= left:
            committed, raised_by, each.ground = committed + next_tier, raised_by - next_tier, "budget raised"
        elif each.ground != "unlikely":
            each.ground = "unaffordable"


def _verdict(candidate: Candidate, costs: Costs) -> Verdict:
    action: Action = "park" if candidate.ground in _PARKING else "continue"
    reason, tier = f"{_REASONS[candidate.ground]}.", candidate.tier
    if not candidate.live:
        action, reason = "stopped", "it has collapsed, or a fault has stopped it."
        tier = min(costs.states[arm.id].tiers_reached for arm in candidate.arms)
    elif candidate.ground == "ended":
        action = "finished"
    forecast, chance = (None, None) if candidate.is_down else (candidate.forecast, candidate.chance)
    if forecast and chance is not None:
        level = "Its trend ended at" if action == "finished" else "For the top tier its forecast was then"
        reason += f" {level} {forecast}, and its chance of being the best was {percent(chance)}."
    elif candidate.is_down:
        reason += " Its score had fallen."
    return Verdict(
        name=candidate.name,
        arms=candidate.ids,
        stopped_arms=candidate.stopped_ids,
        tiers_finished=tier,
        flops=candidate.curve.compute.tolist() if candidate.curve else [],
        scores=candidate.curve.score.tolist() if candidate.curve else [],
        forecast=forecast,
        probability_best=chance,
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
    if leader.is_down:
        return f"{counts} {leader.name} led, though its score had fallen."
    if leader.ground == "ended" and leader.forecast:
        return f"{counts} {leader.name} led, and its trend ended at {leader.forecast}."
    outlook = f", with a forecast of {leader.forecast} for the top tier" if leader.forecast else " on its latest score"
    return f"{counts} {leader.name} led{outlook}."
