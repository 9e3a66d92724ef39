"""What a study would run and cost, without training or locking anything."""

import math
from itertools import cycle
from typing import Any

import numpy as np
from pydantic import BaseModel

from rlscale.components.budget.account import Account
from rlscale.components.budget.prices import Cost, in_words
from rlscale.components.budget.speeds import LoggedSpeed
from rlscale.components.core.arm import Arm
from rlscale.components.core.ledger import Budget
from rlscale.components.core.settings.gpus import GpuName
from rlscale.components.core.settings.schema import Study
from rlscale.components.core.stages import mixture_of, stages_begun
from rlscale.components.core.units import count_of
from rlscale.components.drivers.checkpoints import budget_of, tier_ends
from rlscale.components.drivers.pace import Pace
from rlscale.components.drivers.usage import Usage
from rlscale.components.environments.pools import prepare_pools
from rlscale.components.models.config_only import has_tokenizer, lacks_weights
from rlscale.components.scaling.chart import COLOURS, Chart, Group, Series
from rlscale.components.scaling.shown import Shown
from rlscale.components.scaling.sizes import Sizes
from rlscale.components.storage.manifest import DataNote, Manifest, replaced_arms
from rlscale.components.storage.store import Store, preview
from rlscale.components.study.forecasting.model_sizes import size_laws
from rlscale.components.study.planning.costs import Costs, WorkLeft
from rlscale.components.study.planning.elsewhere import as_it_will_run
from rlscale.components.study.preparing.checks import Check, check_verifiers, refusal
from rlscale.components.study.preparing.memory import FewestGpus, MemoryPlans, memory_warnings
from rlscale.components.study.preparing.prepare import prepare_arms
from rlscale.components.study.preparing.preview import (
    Preview,
    previews,
    short_suites,
    unfilled_placeholders,
    unused_rewards,
)
from rlscale.components.training.memory import expected_gpu, trained_parameters
from rlscale.components.verifiers.judging.verdicts import total_bill

_WEIGHT_BYTES = 4
_OPTIMIZER_BYTES = 8


class PlannedTier(BaseModel):
    budget: float
    steps: int | None
    flops: float | None
    reached: bool
    ranks: int = 1
    memory_bytes: int = 0
    """An estimate, for one device. This and the next three are not known of a command, and stay 0."""
    host_memory_bytes: int = 0
    """An estimate, for the first node beside its GPUs."""
    micro_batch_tokens: int = 0
    activation_checkpointing: bool = False
    cost: Cost | None = None
    """Of what is left between the tier before and this one, with evaluation."""


class PlannedArm(BaseModel):
    """The figures are None for tiers in device-hours until a step has been timed. Shared work is the first arm's."""

    name: str
    id: str
    parameters: int
    steps_done: int
    measured: bool
    """Whether the figures rest on this arm's own steps. If not, samples have the expected or the full length."""
    tiers: list[PlannedTier]
    command: list[str] | None = None
    flops_left: float | None = None
    device_hours_left: float | None = None
    evaluation_flops_left: float | None = None
    warm_start_flops_left: float = 0.0
    probe_flops_left: float = 0.0
    decay_flops_left: float = 0.0
    checkpoints: int | None = None
    checkpoint_bytes: int | None = None
    usage_left: Usage | None = None
    """Of training and evaluation together. None for an arm with no tools and no judge."""
    cost: Cost | None = None
    epochs: dict[str, float] = {}
    """How often each problem of an environment is seen on average, by the top tier's end."""
    fewest_gpus: FewestGpus | None = None


class TierTotal(BaseModel):
    budget: float
    devices: int
    """For each arm."""
    cost: Cost
    recipes_going_on: int
    """This and the next are for parking half of the models and recipes after each tier."""
    cost_with_parking: Cost


class Plan(Shown):
    study: str
    tier_unit: str
    arms: list[PlannedArm]
    data: list[DataNote]
    notes: list[str]
    flops_left: float | None
    checkpoint_bytes: int | None
    previews: list[Preview] = []
    checks: list[Check] = []
    refusal: str | None = None
    """Why `run` would refuse the study, if it would."""
    cost: Cost | None = None
    """Of taking every arm to the top tier, with evaluation and with no arm parked."""
    cost_with_parking: Cost | None = None
    """If half of the models and recipes are parked after each tier. None for a study that has only one."""
    evaluation_cost: Cost | None = None
    """The part of `cost` that goes to evaluation and probes."""
    tiers: list[TierTotal] = []
    gpu: GpuName | None = None
    """What the study was planned for. None for a CPU."""
    answer_tokens: float | None = None
    cost_basis: str = ""
    budget: str | None = None
    """How far the study's budget goes, in words."""
    sizes: list[Sizes] = []
    report: str | None = None

    def headline(self) -> str:
        sentences = [f"The study '{self.study}' has {count_of(len(self.arms), 'arm')}."]
        if self.refusal:
            sentences.append(f"`run` would refuse it: {self.refusal}")
        if self.cost and self.cost.flops:
            sentences += [f"What is left, with evaluation and no arm parked, needs {self.cost}.", self.cost_basis]
        elif all(tier.reached for arm in self.arms for tier in arm.tiers):
            sentences.append("Every arm has reached the top tier.")
        return " ".join(filter(None, [*sentences, self.budget, *self.notes]))

    def rows(self) -> list[dict[str, Any]]:
        """Give a row for each arm and tier."""
        return [
            {"arm": arm.name, "tier": number}
            | tier.model_dump(include={"budget", "steps", "flops", "reached"})
            | {
                f"{unit}_{end}": value
                for unit in ("money", "device_hours", "days")
                for end, value in getattr(tier.cost, unit, None) or ()
            }
            for arm in self.arms
            for number, tier in enumerate(arm.tiers, 1)
        ]

    def chart(self) -> Chart | None:
        groups = []
        for arm, colour in zip(self.arms, cycle(COLOURS)):
            if ends := [(tier.steps, tier.flops) for tier in arm.tiers if tier.steps and tier.flops]:
                line = Series(role="solid", x=[steps for steps, _ in ends], y=[flops for _, flops in ends])
                groups.append(Group(name=arm.name, colour=colour, series=[line]))
        if not groups:
            return None
        return Chart(x_label="Steps at each tier's end", y_label="Training FLOPs", groups=groups, log_x=False)


def plan_study(store: Store, study: Study, logged: LoggedSpeed | None = None) -> Plan:
    """Prepare a study in a scratch copy of its store, and price what each arm has left to do."""
    study, notes = as_it_will_run(study)
    with preview(store) as scratch:
        pools = prepare_pools(scratch, study)
        manifest = prepare_arms(scratch, study, pools, only_to_plan=True)
        shown, checks = previews(scratch, manifest), check_verifiers(scratch, manifest, pools)
        notes += replaced_arms(scratch, manifest) + memory_warnings(manifest) + unfilled_placeholders(pools)
        notes += short_suites(manifest) + unused_rewards(pools)
        notes += [warning for check in checks for warning in check.warnings()]
        if total_bill(scratch).estimated_calls:
            notes.append("A judge did not report its tokens, so they and their cost are estimated from the text.")
        costs, memory = Costs(scratch, manifest, logged), MemoryPlans(study.hardware)
        work = costs.work_left(manifest.arms, len(study.tiers.ladder), with_decay=True)
        known = all(each.is_known for each in work)
        by_tier = costs.by_tier() if known else []
        parts = [each for tier in by_tier for each in tier]
        arms = [_plan_arm(costs, memory, each, [tier[row] for tier in by_tier]) for row, each in enumerate(work)]
        cost = costs.of(parts) if known else None
        evaluation = costs.of([each.scoring for each in parts]) if known else None
        totals, with_parking = _with_and_without_parking(costs, by_tier)
        budget = _reach_of_budget(scratch, manifest, costs, cost) if cost else None
        basis = costs.throughput.basis(manifest.arms)
        if any(state.jobs and not state.jobs.hours_to_start for state in costs.states.values()):
            basis += " They leave out the time that a command takes to start, until its arm has had a job."
        damage = [str(each) for each in (store.damage | scratch.damage).values()]
    untokenised = {model.name for model in study.models if lacks_weights(model) and not has_tokenizer(model)}
    return Plan(
        study=study.name,
        tier_unit=study.tiers.unit,
        arms=arms,
        data=manifest.data,
        previews=[each for each in shown if each.model not in untokenised],
        checks=checks,
        refusal=refusal(store, manifest, checks),
        notes=notes + damage,
        flops_left=sum(each.training + each.warm_start + each.decay for each in work) if known else None,
        checkpoint_bytes=sum(arm.checkpoint_bytes or 0 for arm in arms) if known else None,
        cost=cost,
        cost_with_parking=with_parking,
        evaluation_cost=evaluation,
        tiers=totals,
        gpu=expected_gpu(study.hardware),
        answer_tokens=study.prices.answer_tokens,
        cost_basis=basis,
        budget=budget,
        sizes=size_laws(store, manifest.arms) if len(study.models) > 1 and any(arm.measured for arm in arms) else [],
    )


def _with_and_without_parking(costs: Costs, by_tier: list[list[WorkLeft]]) -> tuple[list[TierTotal], Cost | None]:
    """Price each tier, and the whole study if half of the recipes were parked after each, all equally likely."""
    study, recipes = costs.manifest.study, len(costs.manifest.seeds())
    totals, all_kept = [], []
    for cuts, work in enumerate(by_tier):
        going_on = math.ceil(recipes / 2**cuts)
        kept = [each.times(going_on / recipes) for each in work]
        all_kept += kept
        total = TierTotal(
            budget=study.tiers.ladder[cuts],
            devices=study.hardware.devices_at(cuts + 1),
            cost=costs.of(work),
            recipes_going_on=going_on,
            cost_with_parking=costs.of(kept),
        )
        totals.append(total)
    return totals, costs.of(all_kept) if recipes > 1 and len(by_tier) > 1 else None


def _epochs(arm: Arm, pace: Pace, goal: Budget) -> dict[str, float]:
    """Count how often each environment's problems are drawn by the end. Steps so far count as the next stage's."""
    drawn, spans = np.zeros(len(arm.environments)), pace.spans(goal) or []
    stretches = [(span.stages_begun, span.last_step - span.after_step) for span in spans]
    stretches.append((spans[0].stages_begun if spans else len(stages_begun(arm.recipe, pace.done)), pace.done.steps))
    for begun, steps in stretches:
        recipe = arm.recipe.in_each_stage[begun]
        weights = np.array(mixture_of(arm, recipe.stages))
        drawn += steps * recipe.prompts_per_step * weights / weights.sum()
    return {each.name: count / each.problems.count for each, count in zip(arm.environments, drawn, strict=True)}


def _reach_of_budget(store: Store, manifest: Manifest, costs: Costs, everything: Cost) -> str | None:
    if (budget := manifest.study.budget) is None:
        return None
    left = max(Account(store, manifest).read_store().left, 0)
    first_tiers = costs.to_reach(manifest.arms, 1)
    first, whole = first_tiers.in_unit(budget.unit), everything.in_unit(budget.unit)
    of_budget, of_whole, of_first = (in_words(each, budget.unit) for each in (left, whole, first))
    sentence = f"The budget has {of_budget} left, and all that is left to do would take about {of_whole}."
    if first > left:
        verb = "is" if first_tiers.at_least(budget.unit) > left else "may be"
        return f"{sentence} That {verb} too little to choose an arm: the first tiers alone need about {of_first}."
    return f"{sentence} The first tier of every arm takes about {of_first} of it." if first else sentence


def _plan_arm(costs: Costs, memory: MemoryPlans, work: WorkLeft, by_tier: list[WorkLeft]) -> PlannedArm:
    study, arm = costs.manifest.study, work.arm
    line, pace = costs.states[arm.id].checkpoints, costs.pace(arm)
    tiers = []
    for tier, end in enumerate(tier_ends(study.tiers, line), 1):
        budget = budget_of(study.tiers, tier)
        steps, flops = (end.steps, end.flops) if end else pace.reaches(budget) or (None, None)
        [ranks] = study.hardware.for_tier(tier).ranks
        planned = PlannedTier(budget=budget.amount, steps=steps, flops=flops, reached=end is not None, ranks=ranks)
        if by_tier:
            planned.cost = costs.of([by_tier[tier - 1]])
        if not arm.recipe.command:
            use = memory.of(arm, tier)
            planned.memory_bytes, planned.host_memory_bytes = int(use.bytes), int(use.host_bytes)
            planned.micro_batch_tokens = use.passes.micro_batch_tokens
            planned.activation_checkpointing = use.passes.activation_checkpointing
        tiers.append(planned)
    plan = PlannedArm(
        name=arm.name,
        id=arm.id,
        parameters=arm.model.parameters,
        steps_done=line[-1].step if line else 0,
        measured=pace.done.steps > 0,
        tiers=tiers,
        command=arm.recipe.command,
        warm_start_flops_left=work.warm_start,
        probe_flops_left=work.probes,
        decay_flops_left=work.decay,
        cost=costs.of(by_tier) if by_tier else None,
        fewest_gpus=memory.fewest_gpus(arm),
    )
    if not work.is_known:
        return plan
    plan.epochs = _epochs(arm, pace, budget_of(study.tiers, len(tiers)))
    plan.flops_left, plan.evaluation_flops_left = work.training, work.evaluation
    plan.device_hours_left = work.training * pace.done.device_hours / pace.done.flops if plan.measured else None
    plan.usage_left = costs.usage(arm, work.training + work.decay, work.evaluation + work.probes)
    kept = round(work.checkpoints) + sum(checkpoint.evaluated for checkpoint in line[1:])
    plan.checkpoints, plan.checkpoint_bytes = kept + 1, _checkpoint_bytes(study, arm, kept)
    return plan


def _checkpoint_bytes(study: Study, arm: Arm, kept: int) -> int:
    if arm.recipe.command:
        return arm.model.parameters * _WEIGHT_BYTES
    branches = len(study.decayed_tiers)
    states = min(kept, study.checkpoints.keep_states + len(arm.recipe.stages) + branches) + branches
    critic = arm.model.parameters * (_WEIGHT_BYTES + _OPTIMIZER_BYTES) * states if arm.recipe.has_critic else 0
    return trained_parameters(arm) * (_WEIGHT_BYTES * (kept + branches) + _OPTIMIZER_BYTES * states) + critic
