"""The memory that each arm is expected to need, and warnings of those that will not fit their hardware."""

import math
from dataclasses import dataclass
from itertools import product

import psutil
from pydantic import BaseModel, computed_field

from rlscale.components.core.arm import Arm
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.core.units import byte_size
from rlscale.components.sampling.sampler import uses_vllm
from rlscale.components.storage.manifest import Manifest
from rlscale.components.system.devices import smallest_gpu_bytes
from rlscale.components.training.memory import (
    RUNTIME_BYTES,
    USABLE_SHARE,
    Device,
    Passes,
    choose_passes,
    host_bytes,
    memory_by_use,
    vllm_share,
)

_RANKS_TRIED = (1, 2, 3, 4, 6, *range(8, 64, 8), *range(64, 1025, 64))


@dataclass(frozen=True)
class MemoryPlan:
    hardware: Hardware
    device: Device
    passes: Passes
    by_use: dict[str, float]
    host_bytes: float

    @property
    def bytes(self) -> float:
        return sum(self.by_use.values())


class FewestGpus(BaseModel):
    ranks: int
    for_vllm: int
    """The GPUs that are set aside for one server. With 0, the ranks' own do."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total(self) -> int:
        return self.ranks + self.for_vllm


class MemoryPlans:
    """Works out each model and recipe once for each number of ranks."""

    def __init__(self, hardware: Hardware) -> None:
        tiers = [hardware.for_tier(tier) for tier in range(1, len(hardware.ranks) + 1)]
        self._tiers = [(each, Device.expected(each)) for each in tiers]
        self._plans: dict[tuple[str, int], MemoryPlan] = {}
        self._fewest: dict[str, FewestGpus | None] = {}

    def of(self, arm: Arm, tier: int) -> MemoryPlan:
        """Return the plan for an arm's most demanding stage."""
        hardware, device = self._tiers[min(tier, len(self._tiers)) - 1]
        if (key := (arm.name_without_seed, hardware.ranks[0])) not in self._plans:
            self._plans[key] = _memory_plan(arm, hardware, device)
        return self._plans[key]

    def fewest_gpus(self, arm: Arm) -> FewestGpus | None:
        """Find the fewest GPUs that an arm should fit on. It is None on a CPU, for a command, or if no number does."""
        hardware, device = self._tiers[0]
        # A large grid's recipes differ mostly in what takes no memory.
        stages = [(r.max_new_tokens, r.kl > 0, r.lora, r.has_critic, r.staleness > 0) for r in arm.recipe.in_each_stage]
        if (key := f"{arm.model_name} {stages} {bool(arm.recipe.command)}") not in self._fewest:
            is_known = device.is_gpu and not arm.recipe.command
            self._fewest[key] = _fewest_gpus(arm, hardware, device) if is_known else None
        return self._fewest[key]


def _memory_plan(arm: Arm, hardware: Hardware, device: Device) -> MemoryPlan:
    plans = []
    for staged in (arm.model_copy(update={"recipe": recipe}) for recipe in arm.recipe.in_each_stage):
        passes = choose_passes(staged, hardware, device)
        use = memory_by_use(staged, hardware, device, passes)
        plans.append(MemoryPlan(hardware, device, passes, use, host_bytes(staged, hardware)))
    return max(plans, key=lambda plan: plan.bytes)


def _fewest_gpus(arm: Arm, hardware: Hardware, device: Device) -> FewestGpus | None:
    """Try ever more GPUs, with vLLM on the ranks' own and then on the fewest of its own that hold the model."""
    options = [FewestGpus(ranks=ranks, for_vllm=0) for ranks in _RANKS_TRIED]
    if uses_vllm(hardware) and not hardware.vllm.urls:
        needed = _served_bytes(arm) / (USABLE_SHARE * device.bytes)
        options += [
            FewestGpus(ranks=ranks, for_vllm=2 ** max(math.ceil(math.log2(needed)), 0)) for ranks in _RANKS_TRIED
        ]
    for option in sorted(options, key=lambda each: each.total):
        vllm = hardware.vllm.model_copy(update={"gpus": option.for_vllm, "tensor_parallel": max(option.for_vllm, 1)})
        sampler = "vllm" if uses_vllm(hardware) else "builtin"
        tried = hardware.model_copy(update={"ranks": [option.ranks], "nodes": 1, "vllm": vllm, "sampler": sampler})
        if _fits_in_vllm(arm, tried, device) and _memory_plan(arm, tried, device).bytes <= USABLE_SHARE * device.bytes:
            return option
    return None


def _served_bytes(arm: Arm) -> float:
    """Estimate the least that a vLLM server holds: the weights, the cache of one longest sample, and its runtime."""
    longest = max(each.longest_prompt for each in arm.environments) + arm.recipe.longest_answer
    number = 2 if arm.precision == "bfloat16" else 4
    return number * (arm.model.parameters + longest * arm.model.cache_width) + 2 * RUNTIME_BYTES


def _fits_in_vllm(arm: Arm, hardware: Hardware, device: Device) -> bool:
    if hardware.vllm.urls or not (uses_vllm(hardware) and device.is_gpu):
        return True
    return _served_bytes(arm) <= vllm_share(arm, hardware, device) * device.bytes * hardware.vllm.tensor_parallel


def memory_warnings(manifest: Manifest) -> list[str]:
    """Return a warning for each model and recipe that is expected not to fit."""
    warnings: dict[str, str] = {}
    plans, present = MemoryPlans(manifest.study.hardware), psutil.virtual_memory().total
    for (name, [arm, *_]), tier in product(manifest.seeds().items(), range(1, len(manifest.study.hardware.ranks) + 1)):
        if arm.recipe.command:
            continue
        plan = plans.of(arm, tier)
        is_here = plan.hardware.launcher == "local"
        is_known = is_here or plan.hardware.device_memory_gb or plan.hardware.gpu
        if is_known and not _fits_in_vllm(arm, plan.hardware, plan.device):
            warnings.setdefault(
                f"{arm.model_name} in vLLM",
                f"{arm.model_name} will probably not fit in a vLLM server, which needs about "
                f"{byte_size(_served_bytes(arm))}. Set GPUs aside with hardware.vllm.gpus, and span several with "
                "hardware.vllm.tensor_parallel.",
            )
        if is_known and plan.bytes > plan.device.bytes:
            parts = ", ".join(f"{part} {byte_size(size)}" for part, size in plan.by_use.items() if size)
            warnings.setdefault(
                name,
                f"{name} will probably not fit: it needs about {byte_size(plan.bytes)} a device ({parts}), and "
                f"there are {byte_size(plan.device.bytes)}. Raise hardware.ranks, set "
                "hardware.activation_checkpointing, lower hardware.micro_batch_tokens or sampling_batch, or use lora.",
            )
        if is_here and plan.device.is_gpu and plan.host_bytes > present and smallest_gpu_bytes():
            warnings.setdefault(
                name,
                f"{name} needs about {byte_size(plan.host_bytes)} of this machine's own memory to write a checkpoint, "
                f"and there are {byte_size(present)}. Use a larger machine, more nodes, or lora.",
            )
    return list(warnings.values())
