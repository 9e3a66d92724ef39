"""How the trainer's weights reach vLLM's servers."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol
from uuid import uuid4

import torch

from rlscale.components.core.arm import Arm
from rlscale.components.models.network import Network
from rlscale.components.models.weights import State, merged, save_model, whole_state
from rlscale.components.sampling.vllm.servers import VllmServers


class WeightTransfer(Protocol):
    def send(self, network: Network, version: int) -> None:
        """Make every server hold the network's weights. Every rank must call this; the engine checks the result."""


class DiskTransfer:
    """The leader writes a whole model to a folder, and each server loads it from there."""

    def __init__(self, vllm: VllmServers, arm: Arm, tokenizer: Path) -> None:
        self._vllm, self._arm, self._tokenizer = vllm, arm, tokenizer

    def send(self, network: Network, version: int) -> None:
        model, servers = network.policy.model, self._vllm.servers
        state = whole_state(model, keep=network.ranks.is_leader)
        if not network.ranks.is_leader:
            return
        older = list(self._vllm.folder.glob("*"))
        folder = self._vllm.folder / f"{version}-{uuid4().hex[:8]}"
        shutil.copytree(self._tokenizer, folder)
        save_model(model, self._for_vllm(merged(model, state)), folder, self._arm.model.end_tokens)
        with ThreadPoolExecutor(len(servers)) as threads:
            list(threads.map(lambda server: server.load(folder, version), servers))
        for each in older:
            shutil.rmtree(each, ignore_errors=True)

    def _for_vllm(self, state: State) -> State:
        """Cast the weights, and give a tied head its own copy: without one, vLLM silently keeps the old head."""
        dtype, seen, result = getattr(torch, self._arm.precision), set(), {}
        for name, tensor in state.items():
            result[name] = tensor.to(dtype if tensor.is_floating_point() else None, copy=id(tensor) in seen)
            seen.add(id(tensor))
        return result
