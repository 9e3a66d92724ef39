"""Planning on one machine for another: what has to be assumed, and what `run` would lack here."""

from typing import Any

from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.schema import Study
from rlscale.components.models.config_only import CHARACTERS_A_TOKEN, has_tokenizer, lacks_weights
from rlscale.components.sampling.sampler import require_vllm, uses_vllm
from rlscale.components.system.devices import visible_gpus
from rlscale.components.training.memory import expected_gpu


def as_it_will_run(study: Study) -> tuple[Study, list[str]]:
    """Settle what a study leaves to the machine that runs it, so that a laptop is not priced in a cluster's place."""
    hardware, prices, notes = study.hardware, study.prices, []
    is_this_machines_gpu = bool(visible_gpus()) and hardware.launcher == "local" and not hardware.gpu
    # Whoever pays by the hour is planning for GPUs, unless they have said how fast their own device is.
    pays = prices.gpu_hour and not (prices.training_flops_per_second or prices.peak_flops_per_second)
    gpu = expected_gpu(hardware) or ("H100" if pays and hardware.device != "cpu" else None)
    has_builtin = not all(recipe.command for recipe in study.recipes)
    settled: dict[str, Any] = {}
    if gpu and not hardware.gpu:
        notes.append("The GPU is taken for an H100. Name yours in hardware.gpu, or set hardware.device to cpu.")
    if gpu and not is_this_machines_gpu:
        settled["gpu"] = gpu
        if hardware.sampler == "auto" and not uses_vllm(hardware):
            settled["sampler"] = "vllm"
            if has_builtin:
                notes.append("vLLM is taken to be installed beside the GPUs.")
    try:
        require_vllm(hardware)
    except UserError as lack:
        notes.append(f"The study cannot run on this machine as it is. {lack}")
    hardware = hardware.model_copy(update=settled)
    if gpu and has_builtin and not uses_vllm(hardware):
        notes.append("The published runs sampled with vLLM, so the built-in sampler may take far longer.")
    for model in filter(lacks_weights, study.models):
        notes.append(f"{model.name} has no weights in {model.source}, so it can be planned but not run.")
        if not has_tokenizer(model):
            notes[-1] += f" With no tokenizer, {CHARACTERS_A_TOKEN} characters of a prompt count as a token."
    return study.model_copy(update={"hardware": hardware}), notes
