"""The memory that each arm is expected to need, and warnings of those that will not fit their hardware."""

from dataclasses import dataclass
from itertools import product

import psutil

from rlscale.components.core.arm import Arm
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.core.units import byte_size
from rlscale.components.storage.manifest import Manifest
from rlscale.components.system.devices import smallest_gpu_bytes
from rlscale.components.training.memory import Device, Passes, choose_passes, host_bytes, memory_by_use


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


class MemoryPlans:
    """Works out each model and recipe once for each number of ranks."""

    def __init__(self, hardware: Hardware) -> None:
        tiers = [hardware.for_tier(tier) for tier in range(1, len(hardware.ranks) + 1)]
        self._tiers = [(each, Device.expected(each)) for each in tiers]
        self._plans: dict[tuple[str, int], MemoryPlan] = {}

    def of(self, arm: Arm, tier: int) -> MemoryPlan:
        """Return the plan for an arm's most demanding stage."""
        hardware, device = self._tiers[min(tier, len(self._tiers)) - 1]
        if (key := (arm.name_without_seed, hardware.ranks[0])) not in self._plans:
            plans = []
            for staged in (arm.model_copy(update={"recipe": recipe}) for recipe in arm.recipe.in_each_stage):
                passes = choose_passes(staged, hardware, device)
                use = memory_by_use(staged, hardware, device, passes)
                plans.append(MemoryPlan(hardware, device, passes, use, host_bytes(staged, hardware)))
            self._plans[key] = max(plans, key=lambda plan: plan.bytes)
        return self._plans[key]


def memory_warnings(manifest: Manifest) -> list[str]:
    """Return a warning for each model and recipe that is expected not to fit."""
    warnings: dict[str, str] = {}
    plans, present = MemoryPlans(manifest.study.hardware), psutil.virtual_memory().total
    for (name, [arm, *_]), tier in product(manifest.seeds().items(), range(1, len(manifest.study.hardware.ranks) + 1)):
        if arm.recipe.command:
            continue
        plan = plans.of(arm, tier)
        is_here = plan.hardware.launcher == "local"
        if (is_here or plan.hardware.device_memory_gb) and plan.bytes > plan.device.bytes:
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
