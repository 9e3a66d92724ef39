"""An estimate of the memory that one device needs, and the settings that make it fit. Nothing here imports torch."""

import math
from dataclasses import dataclass
from typing import Self

import psutil

from rlscale.components.core.arm import Arm, LockedModel
from rlscale.components.core.settings.gpus import GPUS, GpuName
from rlscale.components.core.settings.hardware import (
    LONGEST_MASKED,
    MOST_MASKED_TOKENS,
    MOST_UNFOLDED,
    Hardware,
    logits_per_chunk,
)
from rlscale.components.core.settings.schema import Precision
from rlscale.components.sampling.sampler import uses_vllm
from rlscale.components.system.devices import smallest_gpu_bytes, visible_gpus

RUNTIME_BYTES = 1e9
# The rest is left for the estimate's error, and for the gaps between an allocator's blocks.
USABLE_SHARE = 0.85
_SHARED_VLLM = 0.3
_GPU_MICRO_BATCHES = [16384, 8192, 4096, 2048]
_CPU_MICRO_BATCHES = [2048]
_SMALL_MICRO_BATCHES = [1024, 512]


@dataclass(frozen=True)
class Device:
    bytes: float
    is_gpu: bool

    @classmethod
    def of(cls, hardware: Hardware, gpu_bytes: float | None) -> Self:
        """Describe the device of one rank. Ranks on a CPU share their machine's memory."""
        size = gpu_bytes or psutil.virtual_memory().total / (hardware.ranks[0] // hardware.nodes)
        return cls(hardware.device_memory_gb * 1e9 if hardware.device_memory_gb else size, bool(gpu_bytes))

    @classmethod
    def expected(cls, hardware: Hardware) -> Self:
        """Describe the device that a run will get, as far as this machine can tell."""
        if not (name := expected_gpu(hardware)):
            return cls.of(hardware, None)
        here = None if hardware.gpu or hardware.launcher != "local" else smallest_gpu_bytes()
        return cls.of(hardware, here or GPUS[name].memory_bytes)


def expected_gpu(hardware: Hardware) -> GpuName | None:
    """Name the GPU that a run will get, or None for a CPU. One that the study does not name is taken for an H100."""
    if hardware.device == "cpu":
        return None
    has_one = hardware.device == "gpu" or hardware.launcher != "local" or smallest_gpu_bytes()
    return hardware.gpu or ("H100" if has_one else None)


@dataclass(frozen=True)
class Passes:
    """How an update is cut to fit a device. None of it changes the gradient."""

    micro_batch_tokens: int
    activation_checkpointing: bool
    reduces_once: bool = False


def trained_parameters(arm: Arm) -> int:
    """Count the parameters that train. LoRA is taken to be on every linear layer of a usual block."""
    model, lora = arm.model, arm.recipe.lora
    return 20 * lora.rank * model.width * model.layers if lora else model.parameters


def layer_bytes(model: LockedModel, precision: Precision, tokens: int, longest: int) -> float:
    """Estimate what one layer keeps of a micro-batch for the backward pass."""
    number, width = 2 if precision == "bfloat16" else 4, model.width
    queries, keys_and_values = model.shape.attention_width / model.layers, model.cache_width / model.layers
    weights = (model.shape.matmul_weights - model.vocabulary * width) / model.layers
    mlp_width = max(0.0, weights / width - 2 * queries - keys_and_values) / 3
    # Two norms keep two float32 tensors each. Five projections share two inputs, unless each casts its own.
    around_attention = 16 * width + number * (4 * mlp_width + (5 if number == 2 else 2) * width)
    masked = min(tokens, MOST_MASKED_TOKENS)
    with_mask = 4 * queries * masked + masked**2 * (number == 2)
    without = tokens * (queries + MOST_UNFOLDED * (2 * queries + keys_and_values))
    is_masked = tokens <= MOST_MASKED_TOKENS and longest <= LONGEST_MASKED
    return tokens * around_attention + number * (with_mask if is_masked else max(with_mask, without))


def _resident_bytes(arm: Arm, ranks: int) -> dict[str, float]:
    weights = 4.0 * arm.model.parameters / ranks
    return {
        "runtime": RUNTIME_BYTES,
        "weights": weights * (1 + (arm.recipe.kl > 0)),
        "optimizer": 8.0 * trained_parameters(arm) / ranks,
        "critic": 4 * weights * arm.recipe.has_critic,
    }


def vllm_share(arm: Arm, hardware: Hardware, device: Device) -> float:
    """Return the share of its GPU that a server takes. One that sleeps gets what the trainer leaves between updates."""
    vllm = hardware.vllm
    if vllm.memory_share or not vllm.shares_devices:
        return vllm.memory_share or 0.85
    if not (device.is_gpu and vllm.sleeps(arm.recipe.staleness)):
        return _SHARED_VLLM
    taken = (sum(_resident_bytes(arm, hardware.ranks[0]).values()) + 2 * RUNTIME_BYTES) / device.bytes
    # In tenths, so that most arms of one model can keep the same servers.
    return max(_SHARED_VLLM, math.floor(10 * (USABLE_SHARE - taken)) / 10)


def memory_by_use(arm: Arm, hardware: Hardware, device: Device, passes: Passes) -> dict[str, float]:
    """Estimate the bytes that each use takes on one of the trainer's devices, for the hardware of one tier."""
    recipe, model, ranks = arm.recipe, arm.model, hardware.ranks[0]
    weights, number = 4.0 * model.parameters, 2 if arm.precision == "bfloat16" else 4
    longest = max(each.longest_prompt for each in arm.environments) + recipe.max_new_tokens
    tokens = max(passes.micro_batch_tokens, longest)
    layer = layer_bytes(model, arm.precision, tokens, longest)
    trained = 4.0 * trained_parameters(arm)
    chunk = logits_per_chunk(device.bytes if device.is_gpu else None)
    update = trained / ranks + trained * passes.reduces_once + 3 * 4 * min(chunk, tokens * model.vocabulary)
    inputs = model.layers * tokens * model.width * 4
    update += layer + inputs if passes.activation_checkpointing else layer * model.layers
    # One rank keeps bfloat16 copies of all weights for a pass; several gather the embeddings and two layers.
    gathered = 8 * model.vocabulary * model.width + 2 * weights / model.layers
    update += gathered if ranks > 1 else weights / 2 * (number == 2)
    use = _resident_bytes(arm, ranks)
    if uses_vllm(hardware):
        vllm = vllm_share(arm, hardware, device) * device.bytes * hardware.vllm.shares_devices
        if not hardware.vllm.sleeps(recipe.staleness):
            return use | {"update": update, "vllm": vllm}
        # Even asleep, a server keeps its CUDA context and its graphs.
        return use | {"runtime": 3 * RUNTIME_BYTES} | ({"update": update} if update > vllm else {"vllm": vllm})
    cache: float = hardware.sampling_batch * (longest * model.cache_width * number + 20 * model.vocabulary)
    cache += weights / 2 * (number == 2)
    # Sampling and updating take turns, so only the larger counts.
    return (
        use
        | {"sampler's weights": weights * (ranks > 1)}
        | ({"update": update} if update > cache else {"sampling": cache})
    )


def host_bytes(arm: Arm, hardware: Hardware) -> float:
    """Estimate the first node's own memory beside GPUs. It peaks as a checkpoint passes through on its way to disk."""
    optimizer = 8.0 * trained_parameters(arm) + 12.0 * arm.model.parameters * arm.recipe.has_critic
    passing = max(4.0 * trained_parameters(arm), optimizer / hardware.nodes)
    return passing + 2 * RUNTIME_BYTES * hardware.ranks[0] / hardware.nodes


def choose_passes(arm: Arm, hardware: Hardware, device: Device) -> Passes:
    """Pick the fastest settings that are expected to fit, of those that the study leaves open."""
    if hardware.micro_batch_tokens is None:
        sizes = _GPU_MICRO_BATCHES if device.is_gpu else _CPU_MICRO_BATCHES
        small = _SMALL_MICRO_BATCHES
    else:
        sizes, small = [hardware.micro_batch_tokens], []
    recomputes = [False, True] if hardware.activation_checkpointing is None else [hardware.activation_checkpointing]
    choices = [Passes(size, recompute) for recompute in recomputes for size in sizes]
    choices += [Passes(size, recomputes[-1]) for size in small]

    def fits(passes: Passes) -> bool:
        return sum(memory_by_use(arm, hardware, device, passes).values()) <= USABLE_SHARE * device.bytes

    chosen = next(filter(fits, choices), choices[-1])
    once = Passes(chosen.micro_batch_tokens, chosen.activation_checkpointing, reduces_once=True)
    return once if hardware.ranks[0] > 1 and fits(once) else chosen


def arms_per_gpu(arm: Arm, hardware: Hardware) -> int:
    """Say how many arms of this one's size share a GPU: as many as fit, and no more than `parallel_arms` needs.

    The passes are those of an arm that has the GPU to itself, so that sharing changes no weight.
    """
    gpus, device = len(visible_gpus()), Device.expected(hardware)
    is_one_local_rank = hardware.launcher == "local" and hardware.ranks[0] == 1
    # vLLM sizes its cache by the memory that is free as it starts, and fails if a neighbour changes that.
    if hardware.parallel_arms <= gpus or not (gpus and device.is_gpu and is_one_local_rank) or uses_vllm(hardware):
        return 1
    needed = sum(memory_by_use(arm, hardware, device, choose_passes(arm, hardware, device)).values())
    return max(1, min(int(USABLE_SHARE * device.bytes / needed), math.ceil(hardware.parallel_arms / gpus)))
