"""What RL adds to the cost of training and of serving, and the cheapest mix of RL and inference for a score."""

from collections.abc import Callable, Sequence

import numpy as np
from pydantic import BaseModel

from rlscale.components.budget.prices import money_for
from rlscale.components.core.settings.spending import Prices
from rlscale.components.core.units import compact
from rlscale.components.results.analyses.samples import Samples
from rlscale.components.results.analyses.section import (
    Cell,
    Line,
    Plot,
    Section,
    Table,
    estimate,
    exact,
    resample,
    surely_positive,
)
from rlscale.components.results.analyses.thinking import Budgets
from rlscale.components.scaling.advice import approach
from rlscale.components.scaling.diagnosis import Diagnosed
from rlscale.components.scaling.estimate import Estimate, Floats, percent
from rlscale.components.scaling.forecast import UNTESTED
from rlscale.components.scaling.measure import dollars
from rlscale.components.study.planning.plan import Plan

_NEGLIGIBLE_RISE = 0.01


def cost(compute: Floats, query_flops: Floats, pretraining: float | None, unit: str = "FLOPs") -> Section:
    """Compare RL's cost with pretraining's, and a query's with the base model's, given as [checkpoint, draw]."""
    multiples = query_flops / query_flops[0]
    serving = [estimate(each) for each in multiples]
    last, figures = serving[-1], {"deployment_multiple": serving[-1]}
    lines = [Line(name="Cost of a query", x=compute[1:].tolist(), y=serving[1:])]
    answer = (
        f"Answering a query costs {last.score:.2f} times what it did before training ({last.low:.2f} to "
        f"{last.high:.2f}). That cost follows the length of the answers."
    )
    shares: list[float | None] = [None] * len(compute)
    if unit == "FLOPs" and pretraining:
        shares, share = (compute / pretraining).tolist(), float(compute[-1] / pretraining)
        figures |= {"share_of_pretraining": exact(share), "training_multiple": exact(1 + share)}
        training = [exact(1 + each / pretraining) for each in compute[1:]]
        lines.append(Line(name="Cost of training", x=compute[1:].tolist(), y=training))
        answer += (
            f" RL took {compact(100 * share)}% of the {compact(pretraining)} FLOPs of pretraining, so training cost "
            f"{1 + share:.3g} times as much in all."
        )
    elif unit == "FLOPs":
        answer += " Set the model's pretraining_flops or pretraining_tokens to compare RL with pretraining."
    rows: list[list[Cell]] = [
        list(row) for row in zip(compute, shares, query_flops[:, 0], multiples[:, 0], strict=True)
    ]
    headings = [f"RL {unit}", "Share of pretraining", "FLOPs a query", "Query multiple"]
    plot = Plot(x_label=f"RL compute ({unit})", y_label="Multiple of the base model's", lines=lines)
    section = Section(
        answer=answer, figures=figures, plot=plot, tables=[Table(name="Costs", headings=headings, rows=rows)]
    )
    if surely_positive(1 + _NEGLIGIBLE_RISE - multiples[-1]):
        return section.concluding("no")
    return section.concluding("yes" if surely_positive(multiples[-1] - 1) else "cannot tell")


class Mix(BaseModel):
    name: str
    rl_flops: float
    thinking_budget: int | None
    """None means no limit."""
    votes: int = 1
    """A query takes the commonest answer of this many samples."""
    score: Estimate
    flops_per_query: float
    extrapolated: bool = False
    flops: float = 0.0
    gpu_hours: float | None = None
    money: float | None = None


class TargetPlan(BaseModel):
    score: float
    queries: float
    answer: str
    best: Mix | None = None
    break_even_queries: float | None = None
    """From this many queries on, a mix with more RL is cheaper than the one with the least."""
    options: list[Mix]
    warnings: list[str] = []


def measured_mixes(name: str, budgets: Budgets, query_flops: Callable[[float], float], target: float) -> list[Mix]:
    """Find, for each stage that reaches the target, the smallest thinking budget that does."""
    mixes = []
    for flops, tokens, draws in zip(budgets.flops, budgets.tokens, resample(budgets.scores), strict=True):
        if len(enough := np.flatnonzero(draws[:, 0] >= target)):
            budget = int(enough[0])
            limit = budgets.limits[budget] if budget < len(budgets.limits) else None
            score, cost = estimate(draws[budget].clip(0, 1)), query_flops(tokens[budget])
            mixes.append(Mix(name=name, rl_flops=flops, thinking_budget=limit, score=score, flops_per_query=cost))
    return mixes


def voting_mixes(name: str, samples: Samples, query_flops: Callable[[float, int], float], target: float) -> list[Mix]:
    """Find, for each stage that reaches the target only by a vote, the fewest samples that do."""
    assert samples.votes is not None
    mixes = []
    for flops, tokens, draws in zip(samples.flops, samples.tokens, resample(samples.votes), strict=True):
        if len(enough := np.flatnonzero(draws[:, 0] >= target)) and (votes := samples.ks[enough[0]]) > 1:
            score, cost = estimate(draws[enough[0]].clip(0, 1)), query_flops(tokens, votes)
            mixes.append(
                Mix(name=name, rl_flops=flops, thinking_budget=None, votes=votes, score=score, flops_per_query=cost)
            )
    return mixes


def forecast_mix(name: str, diagnosed: Diagnosed, flops_per_query: float, target: float) -> Mix | str:
    """Forecast the further RL that reaches the target at today's length, or return a sentence on why none does."""
    forecaster = diagnosed.forecaster
    if diagnosed.ceiling and target > diagnosed.ceiling.high:
        return f"For {name}, {target:g} is above the ceiling, {diagnosed.ceiling}."
    if forecaster is None or not diagnosed.rose:
        return f"{name} has not reached {target:g}, and its curve gives no forecast."
    needed = approach(diagnosed, target).summary()
    if needed.compute.value is None:
        return (
            f"For {name}, the chance of reaching {target:g} by {compact(needed.within)} FLOPs is "
            f"{percent(needed.probability)}. What more would bring is unknown, since {UNTESTED}."
        )
    flops = max(needed.compute.value, forecaster.trend.curve.compute[-1])
    [score] = forecaster.predict(np.array([flops]))
    return Mix(
        name=name, rl_flops=flops, thinking_budget=None, score=score, flops_per_query=flops_per_query, extrapolated=True
    )


def cheapest(mixes: Sequence[Mix], target: float, queries: float, prices: Prices, reasons: Sequence[str]) -> TargetPlan:
    def cost_of(training: float, serving: float) -> float:
        """Price FLOPs in GPU-hours if the speeds are known, since serving seldom runs as fast as training."""
        speed = prices.training_flops_per_second
        if not speed:
            return training + serving
        return (training / speed + serving / (prices.serving_flops_per_second or speed)) / 3600

    options = []
    for mix in sorted(mixes, key=lambda mix: cost_of(mix.rl_flops, queries * mix.flops_per_query)):
        serving = queries * mix.flops_per_query
        hours = cost_of(mix.rl_flops, serving) if prices.training_flops_per_second else None
        money = None if hours is None else money_for(prices, hours)
        options.append(mix.model_copy(update={"flops": mix.rl_flops + serving, "gpu_hours": hours, "money": money}))
    plan = TargetPlan(score=target, queries=queries, answer=" ".join(reasons), options=options)
    if not options:
        return plan
    best, least = options[0], min(options, key=lambda mix: (mix.rl_flops, mix.flops_per_query))
    plan.best, plan.warnings = best, list(reasons)
    plan.break_even_queries = min(
        (
            cost_of(mix.rl_flops - least.rl_flops, 0) / cost_of(0, least.flops_per_query - mix.flops_per_query)
            for mix in options
            if mix.flops_per_query < least.flops_per_query
        ),
        default=None,
    )
    limit = best.thinking_budget
    budget = "no limit on thinking" if limit is None else f"a thinking budget of {limit} tokens"
    if best.votes > 1:
        budget = f"a majority vote of {best.votes} samples"
    totals = [f"{compact(best.flops)} FLOPs"]
    totals += [f"{compact(best.gpu_hours)} GPU-hours"] if best.gpu_hours is not None else []
    totals += [f"{dollars(best.money)} at your prices"] if best.money is not None else []
    pays = "More RL is not seen to make queries cheaper."
    if plan.break_even_queries is not None:
        pays = (
            f"More RL than the least that reaches it pays for itself from {compact(plan.break_even_queries)} queries."
        )
    plan.answer = (
        f"For {target:g} over {compact(queries)} queries, the cheapest is {best.name} with {compact(best.rl_flops)} "
        f"FLOPs of RL and {budget}: {', '.join(totals)}. It scores {best.score}. {pays}"
    )
    if best.extrapolated:
        plan.warnings.append(f"This extrapolates: no checkpoint reached {target:g}.")
    if best.score.low < target:
        plan.warnings.append("The interval reaches below the target, so it may be missed. Ask for a little more.")
    if best.money is None:
        plan.warnings.append("Set prices.gpu_hour and prices.training_flops_per_second to see money.")
    return plan


class PlanWithTarget(Plan):
    """A study's plan, and the cheapest way to a target score if one was asked for."""

    target: TargetPlan | None = None
