"""What a study would run and cost, without training or locking anything."""

import math
from itertools import product
from statistics import fmean

from pydantic import BaseModel

from rlscale.components.analyses.target import TargetPlan
from rlscale.components.config.schema import Study
from rlscale.components.data.sets import ProblemTable
from rlscale.components.models.locking import load_tokenizer
from rlscale.components.storage.arms import ArmHistory, Checkpoint
from rlscale.components.storage.preview import preview
from rlscale.components.storage.store import Store
from rlscale.components.study.arm import Arm
from rlscale.components.study.changes import register
from rlscale.components.study.curves import find_evaluation, missing_evaluations, tier_end
from rlscale.components.study.manifest import DataNote, Manifest
from rlscale.components.study.prepare import prepare_arms, prepare_pools
from rlscale.components.study.probing import missing_probes, probe_flops
from rlscale.components.study.screening import find_screening
from rlscale.components.study.start import find_warm_start
from rlscale.components.training.ledger import FORWARD_AND_BACKWARD, Ledger, sampling_cost, step_cost
from rlscale.components.training.memory import device_bytes, memory_by_use, trained_parameters
from rlscale.components.training.schedule import next_grid_step
from rlscale.components.units import byte_size

_WEIGHT_BYTES = 4
_OPTIMIZER_BYTES = 8


class PlannedTier(BaseModel):
    budget: float
    steps: int | None
    flops: float | None
    reached: bool
    ranks: int = 1
    memory_bytes: int = 0
    """An estimate, for one device."""


class PlannedArm(BaseModel):
    """The figures are None for tiers in device-hours until a step has been timed."""

    name: str
    id: str
    parameters: int
    steps_done: int
    measured: bool
    """Whether the figures rest on this arm's own steps. If not, every sample is taken to be of full length."""
    tiers: list[PlannedTier]
    flops_left: float | None = None
    device_hours_left: float | None = None
    evaluation_flops_left: float | None = None
    warm_start_flops_left: float = 0.0
    probe_flops_left: float = 0.0
    checkpoints: int | None = None
    checkpoint_bytes: int | None = None


class Plan(BaseModel):
    study: str
    tier_unit: str
    arms: list[PlannedArm]
    data: list[DataNote]
    notes: list[str]
    flops_left: float | None
    checkpoint_bytes: int | None
    target: TargetPlan | None = None


def plan_study(store: Store, study: Study) -> Plan:
    with preview(store) as scratch:
        manifest = prepare_arms(scratch, study, prepare_pools(scratch, study))
        notes = register(scratch, manifest)
        warm_flops = {arm.start_id: _warm_start_flops(scratch, arm) for arm in manifest.arms if arm.warm_start}
        probing = [_probe_flops_left(scratch, study, arm) for arm in manifest.arms]
    notes += memory_warnings(manifest)
    arms = [_plan_arm(store, study, arm) for arm in manifest.arms]
    for planned, arm, probes in zip(arms, manifest.arms, probing, strict=True):
        planned.probe_flops_left = probes
        planned.warm_start_flops_left = warm_flops.pop(arm.start_id, 0.0)
    known = all(arm.flops_left is not None for arm in arms)
    return Plan(
        study=study.name,
        tier_unit=study.tiers.unit,
        arms=arms,
        data=manifest.data,
        notes=notes,
        flops_left=sum((arm.flops_left or 0) + arm.warm_start_flops_left for arm in arms) if known else None,
        checkpoint_bytes=sum(arm.checkpoint_bytes or 0 for arm in arms) if known else None,
    )


def memory_warnings(manifest: Manifest) -> list[str]:
    """One for each model and recipe that is expected not to fit."""
    warnings: dict[str, str] = {}
    for arm, tier in product(manifest.arms, range(1, len(manifest.study.hardware.ranks) + 1)):
        hardware = manifest.study.hardware.for_tier(tier)
        use = memory_by_use(arm, hardware)
        is_known = hardware.launcher == "local" or hardware.device_memory_gb
        if is_known and sum(use.values()) > device_bytes(hardware):
            parts = ", ".join(f"{name} {byte_size(size)}" for name, size in use.items() if size)
            warnings.setdefault(
                name := arm.name.rpartition("/")[0],
                f"{name} will probably not fit: it needs about {byte_size(sum(use.values()))} a device ({parts}), and "
                f"there are {byte_size(device_bytes(hardware))}. Raise hardware.ranks, set "
                "hardware.activation_checkpointing, lower hardware.micro_batch_tokens or sampling_batch, or use lora.",
            )
    return list(warnings.values())


def _probe_flops_left(store: Store, study: Study, arm: Arm) -> float:
    line, each = ArmHistory(store, arm.id).checkpoints(), probe_flops(store, arm)
    stages_left = (not line) + sum(tier_end(line, study.tiers.unit, budget) is None for budget in study.tiers.ladder)
    return stages_left * sum(each.values()) + sum(
        each[kind] for _, kind in missing_probes(store, arm, line, study.tiers)
    )


def _warm_start_flops(store: Store, arm: Arm) -> float:
    if arm.warm_start is None or find_warm_start(store, arm):
        return 0.0
    tokenizer, forwards = load_tokenizer(store, arm.model), []
    for table in (ProblemTable(store, environment.problems) for environment in arm.environments):
        for row in table.rows_with_traces()[:200]:
            trace = tokenizer.encode(table.problem(row).trace, add_special_tokens=False)
            forwards.append(arm.model.shape.forward(len(table.prompt(row)) + len(trace) + 1))
    return FORWARD_AND_BACKWARD * fmean(forwards) * arm.warm_start.steps * arm.warm_start.batch


def _plan_arm(store: Store, study: Study, arm: Arm) -> PlannedArm:
    history = ArmHistory(store, arm.id)
    line, done = history.checkpoints(), history.ledger()
    pace = done if done.steps else _full_length_step(arm)
    tiers = [_plan_tier(study, line, done, pace, budget) for budget in study.tiers.ladder]
    for number, tier in enumerate(tiers, 1):
        hardware = study.hardware.for_tier(number)
        tier.ranks, tier.memory_bytes = hardware.ranks[0], int(sum(memory_by_use(arm, hardware).values()))
    plan = PlannedArm(
        name=arm.name,
        id=arm.id,
        parameters=arm.model.parameters,
        steps_done=done.steps,
        measured=done.steps > 0,
        tiers=tiers,
    )
    if tiers[-1].steps is None:
        return plan
    last_step = done.steps if history.head().stopped else max(tiers[-1].steps, done.steps)
    new = {tier.steps for tier in tiers if tier.steps and done.steps < tier.steps <= last_step}
    step = done.steps
    while (step := next_grid_step(study.checkpoints, step)) <= last_step:
        new.add(step)
    share_left = (last_step - done.steps) / pace.steps
    plan.flops_left = share_left * pace.flops
    plan.device_hours_left = share_left * pace.device_hours if plan.measured else None
    plan.evaluation_flops_left = _evaluation_flops(store, arm, line, len(new))
    kept = len(new) + sum(checkpoint.evaluated for checkpoint in line[1:])
    plan.checkpoints = kept + 1
    states = min(kept, study.checkpoints.keep_states)
    critic = arm.model.parameters * (_WEIGHT_BYTES + _OPTIMIZER_BYTES) * states * arm.recipe.has_critic
    plan.checkpoint_bytes = trained_parameters(arm) * (_WEIGHT_BYTES * kept + _OPTIMIZER_BYTES * states) + critic
    return plan


def _plan_tier(study: Study, line: list[Checkpoint], done: Ledger, pace: Ledger, budget: float) -> PlannedTier:
    unit = study.tiers.unit
    if end := tier_end(line, unit, budget):
        return PlannedTier(budget=budget, steps=end.steps, flops=end.flops, reached=True)
    if not pace.spent(unit):
        return PlannedTier(budget=budget, steps=None, flops=None, reached=False)
    more = math.ceil((budget - done.spent(unit)) * pace.steps / pace.spent(unit))
    flops = done.flops + more * pace.flops / pace.steps
    return PlannedTier(budget=budget, steps=done.steps + more, flops=flops, reached=False)


def _full_length_step(arm: Arm) -> Ledger:
    recipe, environments = arm.recipe, arm.environments
    prompt = sum(each.weight * each.problems.mean_prompt for each in environments) / sum(e.weight for e in environments)
    group = (math.ceil(prompt), [recipe.max_new_tokens] * recipe.samples_per_prompt)
    return step_cost(arm.model.shape, recipe, [group] * recipe.prompts_per_step)


def _evaluation_flops(store: Store, arm: Arm, line: list[Checkpoint], new_checkpoints: int) -> float:
    missing = [suite for _, suite in missing_evaluations(store, arm, line)] if line else arm.suites
    total = 0.0
    screens = [each.screen for each in arm.environments if each.screen and not find_screening(store, arm, each)]
    for suite in [*arm.suites, *screens]:
        if line and suite not in screens and (latest := find_evaluation(store, arm, suite, line[-1])):
            each = latest.ledger.flops
        else:
            group = (math.ceil(suite.problems.mean_prompt), [suite.max_new_tokens] * suite.samples)
            each = sampling_cost(arm.model.shape, [group]).flops * suite.problems.count
        total += each * (1 if suite in screens else new_checkpoints + missing.count(suite))
    return total
