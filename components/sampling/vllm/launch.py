"""Which of vLLM's servers a rank has, and the settings that they start with."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol
from uuid import uuid4

from rlscale.components.core.arm import Arm
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.models.weights import State
from rlscale.components.sampling.sampler import require_vllm_settings
from rlscale.components.sampling.vllm.hosts import RELAYS_VARIABLE, Host, LocalHost, RelayedHost, transfer_argument
from rlscale.components.sampling.vllm.servers import VllmServer
from rlscale.components.system.ranks import Ranks
from rlscale.components.system.scratch import new_scratch_folder

Route = Literal["nccl", "ipc", "adapter", "disk"]
"""How new weights reach the servers."""
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Setup:
    """All that is fixed when the servers start. Arms with equal setups share them."""

    model: str
    arguments: list[str]
    route: Route
    route_arguments: list[str]
    advice: str | None = field(default=None, compare=False)


def choose_setup(arm: Arm, hardware: Hardware, ranks: Ranks, memory_share: float) -> Setup:
    # A cluster's node may choose vLLM where the machine that prepared the study did not.
    require_vllm_settings(arm, hardware)
    vllm, probes, lora, on_gpus = hardware.vllm, arm.probes, arm.recipe.lora, bool(ranks.gpu_bytes)
    longest = max(
        *(each.longest_prompt + arm.recipe.max_new_tokens for each in arm.environments),
        *(suite.longest_prompt + suite.max_new_tokens for suite in arm.suites),
    )
    if probes.budgets:
        forced = probes.budgets[-1] + len(probes.force) + probes.answer_tokens
        longest = max(longest, arm.suites[0].problems.longest_prompt + forced)
    arguments = [
        f"--dtype={arm.precision}",
        f"--max-model-len={min(longest + 16, arm.model.context or 10**9)}",
        f"--tensor-parallel-size={vllm.tensor_parallel}",
        f"--gpu-memory-utilization={memory_share}",
        # Log-probabilities after temperature, and none of the model's own sampling defaults.
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        *(['--hf-overrides={"head_dtype": "float32"}'] if arm.recipe.fp32_head and arm.precision != "float32" else []),
        *(["--enable-sleep-mode"] if on_gpus and vllm.sleeps(arm.recipe.staleness) else []),
        *vllm.arguments,
    ]
    by_disk = Setup(arm.model.fingerprint, arguments, "disk", [])
    if vllm.urls or vllm.transfer == "disk":
        return by_disk
    if lora and on_gpus and arm.precision == "float32":
        advice = (
            "The whole model goes to vLLM by disk at each step, since on a GPU it takes an adapter only in 16 bits. "
            "With precision: bfloat16 only the adapter is sent."
        )
        return replace(by_disk, advice=advice)
    if lora and (room := next((rank for rank in _LORA_RANKS if rank >= lora.rank), None)):
        # These servers keep their base weights, so only arms with the same start can share them.
        return Setup(arm.start_id, arguments, "adapter", ["--enable-lora", f"--max-lora-rank={room}"])
    if lora or not on_gpus:
        return by_disk
    route: Route = "ipc" if vllm.shares_devices else "nccl"
    return replace(by_disk, route=route, route_arguments=[transfer_argument(route)])


class Channel(Protocol):
    """Hands tensors from the trainer's GPU to vLLM's, in a form that its weight-transfer engines take."""

    def send(self, bucket: State) -> None:
        """Return once every server has taken these tensors."""


class VllmServers:
    """A rank's servers: one on its own device, or for the leader all that have devices of their own.

    They outlive an arm, so that the next arm of the same model need not wait for them to start.
    """

    def __init__(self, setup: Setup, hardware: Hardware, ranks: Ranks) -> None:
        self.wanted, self.route = setup, setup.route
        self.is_proven = False
        self.channel: Channel | None = None
        self._places = _places(hardware, ranks)
        self.servers = [VllmServer(place, setup.arguments + setup.route_arguments) for place in self._places]
        # The launcher removes the worker's scratch folder when it ends the worker.
        place = hardware.vllm.weights_folder or os.environ.get("RLSCALE_WORKER_SCRATCH") or tempfile.gettempdir()
        self._folder = new_scratch_folder(Path(place).resolve())
        self.tokenizer = self._folder / "tokenizer"

    def keep_tokenizer(self, folder: Path) -> None:
        """Copy the tokenizer, since a remote store's cache drops what has not been opened for a while."""
        shutil.copytree(folder, self.tokenizer, dirs_exist_ok=True)

    def new_folder(self, kind: str) -> Path:
        """Name a folder for weights, and remove the last one of its kind."""
        for older in self._folder.glob(f"{kind}-*"):
            shutil.rmtree(older, ignore_errors=True)
        return self._folder / f"{kind}-{uuid4().hex[:8]}"

    def on_each(self, action: Callable[[VllmServer], object]) -> None:
        with ThreadPoolExecutor(len(self.servers) or 1) as threads:
            list(threads.map(action, self.servers))

    def fall_back_to_disk(self) -> None:
        """Replace the servers, which a failed transfer may have left half loaded, by ones that read from disk."""
        self.on_each(VllmServer.stop)
        self.route, self.channel = "disk", None
        self.servers = [VllmServer(place, self.wanted.arguments) for place in self._places]

    def close(self) -> None:
        self.on_each(VllmServer.stop)
        shutil.rmtree(self._folder, ignore_errors=True)


def _places(hardware: Hardware, ranks: Ranks) -> list[str | Host]:
    vllm, gpus = hardware.vllm, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if vllm.shares_devices:
        unlisted = str(ranks.local_rank) if ranks.device.type == "cuda" else ""
        return [LocalHost(hardware, gpus[ranks.local_rank] if any(gpus[ranks.local_rank :]) else unlisted)]
    if not ranks.is_leader:
        return []
    if vllm.urls:
        return list(vllm.urls)
    if relays := os.environ.get(RELAYS_VARIABLE):
        return [RelayedHost(url, secret) for url, secret in json.loads(relays)]
    # The launcher lists the trainer's GPUs first, then those set aside for sampling.
    own, size = gpus[-vllm.gpus :], vllm.tensor_parallel
    return [LocalHost(hardware, ",".join(own[start : start + size])) for start in range(0, vllm.gpus, size)]
