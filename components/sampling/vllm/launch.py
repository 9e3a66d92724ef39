"""The servers that a study's settings call for."""

import os
from functools import partial
from pathlib import Path

from rlscale.components.config.hardware import Hardware
from rlscale.components.processes.child import LOOPBACK, Child, free_port
from rlscale.components.sampling.choice import vllm_python
from rlscale.components.sampling.vllm.server import Server
from rlscale.components.study.arm import Arm

# vLLM starts a process group of its own, and must not take torchrun's for it.
_TORCHRUNS = ("TORCHELASTIC_", "MASTER_", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "GROUP_", "ROLE_")


def server_arguments(arm: Arm, hardware: Hardware) -> list[str]:
    vllm, probes = hardware.vllm, arm.probes
    longest = max(
        *(each.problems.longest_prompt + arm.recipe.max_new_tokens for each in arm.environments),
        *(suite.problems.longest_prompt + suite.max_new_tokens for suite in arm.suites),
    )
    if probes.budgets:
        forced = probes.budgets[-1] + len(probes.force) + probes.answer_tokens
        longest = max(longest, arm.suites[0].problems.longest_prompt + forced)
    return [
        f"--dtype={arm.precision}",
        f"--max-model-len={min(longest + 16, arm.model.context or 10**9)}",
        f"--tensor-parallel-size={vllm.tensor_parallel}",
        f"--gpu-memory-utilization={vllm.memory_fraction}",
        # Log-probabilities after temperature, and none of the model's own sampling defaults.
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        *(['--hf-overrides={"head_dtype": "float32"}'] if arm.recipe.fp32_head and arm.precision != "float32" else []),
        *vllm.arguments,
    ]


def servers_for(arm: Arm, hardware: Hardware) -> list[Server]:
    vllm = hardware.vllm
    if vllm.urls:
        return [Server(url) for url in vllm.urls]
    # The launcher lists the trainer's GPUs first, then those set aside for sampling.
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = gpus[-vllm.gpus :] if vllm.gpus else gpus[:1]
    servers = []
    for number in range(vllm.servers):
        port = free_port()
        own = gpus[number * vllm.tensor_parallel : (number + 1) * vllm.tensor_parallel]
        command = [vllm_python(hardware), "-m", "vllm.entrypoints.openai.api_server", "--served-model-name=policy"]
        command += [f"--host={vllm.host}", f"--port={port}", *server_arguments(arm, hardware)]
        host = LOOPBACK if vllm.host == "0.0.0.0" else vllm.host
        servers.append(Server(f"http://{host}:{port}", partial(_start, command, ",".join(own))))
    return servers


def _start(command: list[str], gpus: str, weights: Path) -> Child:
    environment: dict[str, str | None] = {name: None for name in os.environ if name.startswith(_TORCHRUNS)}
    environment |= {
        "CUDA_VISIBLE_DEVICES": gpus,
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return Child("vllm", "--command", [*command, f"--model={weights}"], environment)
