"""A plan as a request for a budget. The terminal and the page only lay it out."""

from dataclasses import dataclass

from rlscale.components.budget.prices import Cost
from rlscale.components.core.units import byte_size, compact, count_of, duration
from rlscale.components.scaling.brief import Fact, table_of
from rlscale.components.scaling.estimate import percent
from rlscale.components.scaling.measure import dollars
from rlscale.components.study.planning.plan import Plan, PlannedArm

UNITS_OF_TIERS = {"flops": "FLOPs", "device_hours": "device-hours"}
_LEAST_DAYS_SHOWN = 2


@dataclass(frozen=True)
class Request:
    scope: str
    facts: list[Fact]
    tiers: tuple[list[str], list[list[str]]]
    """This and `arms` are tables, as headings and rows."""
    arms: tuple[list[str], list[list[str]]]
    basis: list[str]


def price(cost: Cost) -> str:
    """Word a cost in dollars, or else in device time."""
    return cost.money.in_words(dollars) if cost.money else cost.device_time


def clock_time(cost: Cost) -> str:
    if cost.days.high < _LEAST_DAYS_SHOWN:
        return cost.days.in_words(lambda days: duration(86400 * days))
    return cost.days.in_words(lambda days: f"{days:.1f}" if days < 100 else compact(days)) + " days"


def request_of(plan: Plan) -> Request:
    unit = UNITS_OF_TIERS.get(plan.tier_unit, plan.tier_unit)
    tiers = count_of(len(plan.arms[0].tiers), "tier")
    scope = f"{count_of(len(plan.arms), 'arm')} and {tiers}, on {f'{plan.gpu} GPUs' if plan.gpu else 'a CPU'}."
    basis = [plan.cost_basis]
    if not all(arm.measured for arm in plan.arms):
        basis.append(
            f"Until an arm has trained, its answers are taken to have {compact(plan.answer_tokens)} tokens on average."
            if plan.answer_tokens
            else "Until an arm has trained, every answer is priced at max_new_tokens. If most will be shorter, set "
            "prices.answer_tokens."
        )
    cost_heading = "Cost" if plan.cost and plan.cost.money else "Device time"
    by_tier = [
        {
            f"Tier ({unit})": compact(tier.budget),
            "Devices an arm": str(tier.devices),
            cost_heading: price(tier.cost),
            "Time": clock_time(tier.cost),
            "Recipes with parking": str(tier.recipes_going_on) if plan.cost_with_parking else "",
            f"{cost_heading} with parking": price(tier.cost_with_parking) if plan.cost_with_parking else "",
            "Time with parking": clock_time(tier.cost_with_parking) if plan.cost_with_parking else "",
        }
        for tier in plan.tiers
    ]
    by_arm = [_arm_cells(arm, unit, cost_heading) for arm in plan.arms if arm.cost]
    return Request(scope, _facts(plan), table_of(by_tier), table_of(by_arm), basis)


def _arm_cells(arm: PlannedArm, unit: str, cost_heading: str) -> dict[str, str]:
    assert arm.cost
    cells = {"Arm": arm.name, cost_heading: price(arm.cost), "Time": clock_time(arm.cost)}
    for start, tier in zip([0.0, *(each.budget for each in arm.tiers)], arm.tiers, strict=False):
        spent = f"{price(tier.cost)}\n{clock_time(tier.cost)}" if tier.cost and tier.cost.flops else "nothing"
        cells[f"{compact(start)} to {compact(tier.budget)} {unit}"] = spent
    return cells | {"Fewest GPUs": str(arm.fewest_gpus.total) if arm.fewest_gpus else ""}


def _facts(plan: Plan) -> list[Fact]:
    if not (plan.cost and plan.evaluation_cost and plan.checkpoint_bytes is not None):
        sentence = "Tiers in device-hours have no price in FLOPs or storage until a step has been timed."
        return [Fact(label="Cost", figure="unknown", sentence=sentence)]
    if not plan.cost.flops:
        return [Fact(label="Cost", figure="nothing", sentence="No arm has any work left."), _storage(plan)]
    facts = [_total("Every arm to the top", "Taking every arm to the top tier", plan.cost)]
    if plan.cost_with_parking:
        facts.append(_total("With parking", "Parking half of the recipes after each tier", plan.cost_with_parking))
        facts[-1].sentence += f" {plan.budget or 'A study parks arms only if it has a budget.'}"
    elif plan.budget:
        facts[0].sentence += f" {plan.budget}"
    scoring = plan.evaluation_cost
    share = scoring.device_hours.middle / plan.cost.device_hours.middle
    sentence = f"Evaluation takes {price(scoring)}, or {percent(share)} of the device time with no arm parked."
    facts += [Fact(label="Evaluation", figure=price(scoring), sentence=sentence), _storage(plan), _repeats(plan)]
    return facts + _fewest_gpus(plan)


def _total(label: str, action: str, cost: Cost) -> Fact:
    money = f"costs {price(cost)}, for" if cost.money else "needs"
    judges = f" Judges cost {dollars(cost.judge_money)}{' of that' if cost.money else ''}." if cost.judge_money else ""
    sentence = f"{action} {money} {cost.device_time} of device time, and takes {clock_time(cost)}.{judges}"
    return Fact(label=label, figure=price(cost), sentence=sentence)


def _storage(plan: Plan) -> Fact:
    size = byte_size(plan.checkpoint_bytes or 0)
    sentence = f"The store will hold {size} of checkpoints with no arm parked."
    if any(arm.command for arm in plan.arms):
        sentence += " What a command saves in its own folder comes on top."
    return Fact(label="Storage", figure=size, sentence=sentence)


def _repeats(plan: Plan) -> Fact:
    epochs, environment = max((count, name) for arm in plan.arms for name, count in arm.epochs.items())
    counts = {count for arm in plan.arms for count in arm.epochs.values()}
    about = "about" if len(counts) == 1 else "up to"
    if epochs < 1:
        sentence = f"By the top tier, an arm has seen {about} {epochs:.0%} of the problems of '{environment}'."
    else:
        sentence = f"By the top tier, an arm has seen each problem of '{environment}' {about} {compact(epochs)} times."
    return Fact(label="Passes over the data", figure=compact(epochs), sentence=sentence)


def _fewest_gpus(plan: Plan) -> list[Fact]:
    fitted = [(arm.fewest_gpus, arm.name) for arm in plan.arms if arm.fewest_gpus]
    if not fitted:
        return []
    fewest, name = max(fitted, key=lambda each: each[0].total)
    gpus = count_of(fewest.total, "GPU")
    if fewest.for_vllm:
        gpus += f": {fewest.ranks} to train and {fewest.for_vllm} for vLLM"
    whose = "The arm" if len(plan.arms) == 1 else f"The arm that needs the most memory, {name},"
    return [Fact(label="Fewest GPUs that fit", figure=str(fewest.total), sentence=f"{whose} should fit on {gpus}.")]
