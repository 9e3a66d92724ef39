"""What a study has spent, what parking has saved, and what its next tier would cost and gain."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rlscale.components.budget.account import Account
from rlscale.components.budget.prices import in_words, money_for
from rlscale.components.core.arm import Arm
from rlscale.components.core.ledger import Budget
from rlscale.components.core.units import compact, count_of, duration
from rlscale.components.results.study_result import ArmResult, NextTier, StudySpending
from rlscale.components.scaling.allocation import LeftOver
from rlscale.components.scaling.diagnosis import Diagnosed
from rlscale.components.scaling.estimate import Estimate
from rlscale.components.scaling.forecast import is_within_reach
from rlscale.components.scaling.measure import dollars
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import DamagedStore, Store
from rlscale.components.study.decisions import latest_decision
from rlscale.components.study.planning.costs import Costs
from rlscale.components.study.scheduling.parking import is_outdated
from rlscale.components.study.scheduling.scheduler import refuses_all

# A smaller share of a budget is shown as 0%.
_LEAST_REST = 0.005
_WHY_LEFT: dict[LeftOver, str] = {
    "nothing left to buy": "no arm has more training to do",
    "unlikely to change the result": "no parked arm is likely to beat the leader with it",
    "too little for any step": "it is too little to be sure of another tier for any arm that may yet beat the leader",
}


def study_spending(
    store: Store, manifest: Manifest, results: Sequence[ArmResult], best: Arm | None, diagnosed: Diagnosed | None
) -> StudySpending:
    """Add up the study's spending, and price what is ahead. `diagnosed` is the best recipe's curve, in FLOPs."""
    study, budget = manifest.study, manifest.study.budget
    account, costs = Account(store, manifest).read_store(), Costs(store, manifest)
    by_status = {result.id: result.status for result in results}
    parked = [arm for arm in manifest.arms if by_status.get(arm.id) == "parked"]
    unfinished = [arm for arm in manifest.arms if by_status.get(arm.id) in ("waiting", "running", "paused")]
    spending = StudySpending(
        flops=account.flops,
        device_hours=account.device_hours,
        money=money_for(study.prices, account.device_hours, account.fees),
        judge_money=account.fees,
        estimated_judge_calls=account.bill.estimated_calls,
        budget=budget.total if budget else None,
        budget_unit=budget.unit if budget else None,
        left=account.left if budget else None,
    )
    # Pricing a probe reads its text, and damage to that must cost no other result.
    with suppress(DamagedStore):
        if spending.left is not None and "running" not in by_status.values():
            spending.is_exhausted = refuses_all(costs, spending.left, unfinished)
        if parked:
            spending.saved_by_parking = costs.to_reach(parked, len(study.tiers.ladder))
        work = costs.work_left(unfinished, len(study.tiers.ladder))
        if work and all(each.is_known for each in work):
            spending.to_finish = costs.of(work)
        if best and best in manifest.arms:
            spending.next_tier = _next_tier(store, costs, manifest.seeds()[best.name_without_seed], diagnosed)
    spending.answer = _in_words(spending, len(parked))
    if budget and not unfinished and account.left >= _LEAST_REST * budget.total:
        spending.answer += _why_left(store, manifest, bool(parked))
    if any(not result.is_trained_here for result in results):
        spending.answer += " What other trainers spent is not counted."
    return spending


def _next_tier(store: Store, costs: Costs, seeds: list[Arm], diagnosed: Diagnosed | None) -> NextTier | None:
    """Price the best recipe's next tier. Past the top, that is one more at the ladder's last ratio."""
    manifest, tiers = costs.manifest, costs.manifest.study.tiers
    if not (live := [arm for arm in seeds if not costs.states[arm.id].stopped]):
        return None
    tier, ladder = min(map(costs.tiers_finished, live)) + 1, tiers.ladder
    if is_new := tier > len(ladder):
        if "last_step" in live[0].plugins:
            return None
        ladder = [*ladder, ladder[-1] * tiers.last_ratio]
        study = manifest.study.model_copy(update={"tiers": tiers.model_copy(update={"budgets": ladder})})
        costs = Costs(store, manifest.model_copy(update={"study": study, "arms": live}))
    ends = [end[1] for arm in live if (end := costs.pace(arm).reaches(Budget(tiers.unit, ladder[tier - 1])))]
    if not ends:
        return None
    forecast = gain = None
    spent = min(costs.states[arm.id].line[-1].ledger.spent(tiers.unit) for arm in live)
    is_tested = is_within_reach(ladder[tier - 1], spent)
    if is_tested and diagnosed and not diagnosed.is_down and (forecaster := diagnosed.forecaster):
        now, forecast = forecaster.predict(np.array([forecaster.trend.curve.compute[-1], np.mean(ends)]))
        gain = Estimate(**{name: value - now.score for name, value in forecast})
    return NextTier(
        name=live[0].name_without_seed,
        seeds=len(live),
        tier=tier,
        budget=ladder[tier - 1],
        is_in_study=not is_new,
        cost=costs.to_reach(live, tier),
        forecast=forecast,
        gain=gain,
        is_within_reach=is_tested,
    )


def _why_left(store: Store, manifest: Manifest, has_parked: bool) -> str:
    """Say why a study whose arms are all parked or ended has not spent its budget, if the last decision still holds."""
    cause: LeftOver | None = "nothing left to buy"
    if has_parked:
        last = latest_decision(store)
        is_final = last and not is_outdated(last, manifest) and all(each.action != "continue" for each in last.entries)
        cause = last.left_over if last and is_final else None
    return f" The rest of the budget is left, since {_WHY_LEFT[cause]}." if cause else ""


def _in_words(spending: StudySpending, parked: int) -> str:
    money = "" if spending.money is None else f", costing {dollars(spending.money)}"
    time = duration(3600 * spending.device_hours)
    used = f"{compact(spending.flops)} FLOPs and {time} of device time{money}"
    sentences = [f"So far, training and evaluation have used {used}."]
    if spending.judge_money:
        sentences.append(f"Judges cost {dollars(spending.judge_money)}{' of that' if money else ''}.")
    if spending.judge_money and spending.estimated_judge_calls:
        calls = count_of(spending.estimated_judge_calls, "call")
        sentences.append(f"Their cost is an estimate, since no tokens were reported for {calls}.")
    if spending.budget and spending.budget_unit and spending.left is not None:
        share = 1 - spending.left / spending.budget
        sentences.append(f"That is {share:.0%} of the budget of {in_words(spending.budget, spending.budget_unit)}.")
    if spending.saved_by_parking:
        sentences.append(f"Parking {count_of(parked, 'arm')} has saved about {spending.saved_by_parking}.")
    return " ".join(sentences)
