"""An estimate of the memory that one device needs. Nothing here imports torch."""

from itertools import product

import psutil

from rlscale.components.core.arm import Arm
from rlscale.components.core.settings.hardware import LOGITS_PER_CHUNK, Hardware
from rlscale.components.core.units import byte_size
from rlscale.components.sampling.sampler import uses_vllm
from rlscale.components.study.manifest import Manifest
from rlscale.components.system.devices import smallest_gpu_bytes

_RUNTIME_BYTES = 1e9
# Numbers that a layer keeps for its backward pass, for each token, in units of the model's width.
_ACTIVATIONS_PER_WIDTH = 28


def device_bytes(hardware: Hardware) -> float:
    if hardware.device_memory_gb:
        return hardware.device_memory_gb * 1e9
    return smallest_gpu_bytes() or psutil.virtual_memory().total / (hardware.ranks[0] // hardware.nodes)


def trained_parameters(arm: Arm) -> int:
    """Count the parameters that train. LoRA is taken to be on every linear layer of a usual block."""
    model, lora = arm.model, arm.recipe.lora
    return 20 * lora.rank * model.width * model.layers if lora else model.parameters


def memory_by_use(arm: Arm, hardware: Hardware) -> dict[str, float]:
    """Estimate the bytes that each use takes on one of the trainer's devices, for the hardware of one tier."""
    recipe, model, ranks = arm.recipe, arm.model, hardware.ranks[0]
    weights, number = 4.0 * model.parameters, 2 if arm.precision == "bfloat16" else 4
    longest = max(each.problems.longest_prompt for each in arm.environments) + recipe.max_new_tokens
    tokens = max(hardware.micro_batch_tokens, longest)
    layer = tokens * model.width * _ACTIVATIONS_PER_WIDTH * number
    trained = 4.0 * trained_parameters(arm)
    update = trained / ranks + 3 * 4 * min(LOGITS_PER_CHUNK, tokens * model.vocabulary)
    update += (
        layer + model.layers * tokens * model.width * 4 if hardware.activation_checkpointing else layer * model.layers
    )
    # One rank keeps bfloat16 copies of all weights for a pass; several gather the embeddings and two layers.
    gathered = 8 * model.vocabulary * model.width + 2 * weights / model.layers
    update += gathered if ranks > 1 else weights / 2 * (number == 2)
    use = {
        "runtime": _RUNTIME_BYTES,
        "weights": weights / ranks * (1 + (recipe.kl > 0)),
        "optimizer": 2 * trained / ranks,
        "critic": 4 * weights / ranks * recipe.has_critic,
    }
    if uses_vllm(hardware):
        shares_device = not (hardware.vllm.gpus or hardware.vllm.urls)
        return use | {"update": update, "vllm": hardware.vllm.memory_fraction * device_bytes(hardware) * shares_device}
    cache: float = hardware.sampling_batch * (longest * model.cache_width * number + 20 * model.vocabulary)
    cache += weights / 2 * (number == 2)
    # Sampling and updating take turns, so only the larger counts.
    return (
        use
        | {"sampler's weights": weights * (ranks > 1)}
        | ({"update": update} if update > cache else {"sampling": cache})
    )


def memory_warnings(manifest: Manifest) -> list[str]:
    """Return a warning for each model and recipe that is expected not to fit."""
    warnings: dict[str, str] = {}
    for (name, [arm, *_]), tier in product(manifest.seeds().items(), range(1, len(manifest.study.hardware.ranks) + 1)):
        hardware = manifest.study.hardware.for_tier(tier)
        use = memory_by_use(arm, hardware)
        is_known = hardware.launcher == "local" or hardware.device_memory_gb
        if is_known and sum(use.values()) > device_bytes(hardware):
            parts = ", ".join(f"{part} {byte_size(size)}" for part, size in use.items() if size)
            warnings.setdefault(
                name,
                f"{name} will probably not fit: it needs about {byte_size(sum(use.values()))} a device ({parts}), and "
                f"there are {byte_size(device_bytes(hardware))}. Raise hardware.ranks, set "
                "hardware.activation_checkpointing, lower hardware.micro_batch_tokens or sampling_batch, or use lora.",
            )
    return list(warnings.values())
