"""How the trainer's weights reach vLLM's servers. Every rank must make the same calls."""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import save_file

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import RlscaleError, first_line
from rlscale.components.core.settings.hardware import Vllm
from rlscale.components.models.network import Network
from rlscale.components.models.weights import State, merged, save_model, unsharded, whole_state, without_adapter
from rlscale.components.sampling.vllm.channels import IpcChannel, NcclChannel
from rlscale.components.sampling.vllm.launch import VllmServers
from rlscale.components.sampling.vllm.servers import ServerDown, VllmServer
from rlscale.components.system import preemption

_BUCKET_BYTES = 2**29

T = TypeVar("T")


class TransferFailed(RlscaleError):
    """Raised on every rank, whichever met the fault."""


class WeightTransfer:
    def __init__(self, vllm: VllmServers, network: Network, arm: Arm, settings: Vllm) -> None:
        self._vllm, self._arm, self._settings = vllm, arm, settings
        self._model, self._ranks, self._dtype = network.policy.model, network.ranks, getattr(torch, arm.precision)
        # Servers on one node read one copy.
        self._writer = self._ranks.rank - self._ranks.local_rank if settings.shares_devices else 0

    def send(self, version: int) -> None:
        """Make every server hold the trainer's weights, by the route that the servers were started for."""
        match self._vllm.route:
            case "disk":
                self.send_by_disk(version)
            case "adapter":
                self._send_adapter(version)
            case _:
                self._send_directly(version)

    def send_by_disk(self, version: int, *, scale: float = 1.0) -> None:
        """Send a whole model, times `scale`. It includes any adapter, unless that travels apart."""
        # Casting while gathering halves the host's memory, but an adapter must first be added in float32.
        dtype = None if self._arm.recipe.lora else self._dtype
        state = whole_state(self._model, keep=self._ranks.rank == self._writer, dtype=dtype)

        def write(folder: Path) -> None:
            shutil.copytree(self._vllm.tokenizer, folder)
            plain = without_adapter(state) if self._vllm.route == "adapter" else merged(self._model, state)
            save_model(self._model, self._for_vllm(plain, scale), folder, self._arm.model.end_tokens)

        folder = self._written("model", write)
        self.on_all(lambda server: server.load(folder, version))

    def on_all(self, action: Callable[[VllmServer], object]) -> None:
        self.on_every_rank(lambda: self._vllm.on_each(action))

    def on_every_rank(self, action: Callable[[], T]) -> list[T]:
        """Give every rank all ranks' results, or a failure of any, so that they stay in step."""

        def attempt() -> T | TransferFailed:
            try:
                return action()
            except preemption.Preempted:
                raise
            except Exception as error:
                if isinstance(error, ServerDown) and self._vllm.is_proven and self._vllm.channel:
                    preemption.give_notice(str(error))
                preemption.give_way()
                if self._vllm.is_proven and not isinstance(error, RlscaleError):
                    raise
                return TransferFailed(str(error) if isinstance(error, RlscaleError) else f"{first_line(error)}.")

        results = self._ranks.from_each(attempt)
        for failure in (each for each in results if isinstance(each, TransferFailed)):
            raise failure
        return [each for each in results if not isinstance(each, TransferFailed)]

    def _for_vllm(self, state: State, scale: float) -> State:
        """Cast the weights, and give a tied head its own copy: without one, vLLM silently keeps the old head."""
        seen, result = set(), {}
        for name, tensor in state.items():
            cast = tensor.to(self._dtype if tensor.is_floating_point() else None, copy=id(tensor) in seen)
            result[name] = cast * scale if scale != 1 and cast.is_floating_point() else cast
            seen.add(id(tensor))
        return result

    def _written(self, kind: str, write: Callable[[Path], None]) -> Path:
        folder = self._vllm.new_folder(kind)
        if self._ranks.rank == self._writer:
            write(folder)
        return self._ranks.gather(folder)[self._writer]

    def _send_adapter(self, version: int) -> None:
        lora, state = self._arm.recipe.lora, whole_state(self._model, trained_only=True)
        assert lora

        def write(folder: Path) -> None:
            folder.mkdir()
            factors = {f"base_model.model.{name.replace('.default.', '.')}": each for name, each in state.items()}
            save_file(factors, folder / "adapter_model.safetensors")
            targets = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in state})
            config = {"peft_type": "LORA", "r": lora.rank, "lora_alpha": lora.alpha, "target_modules": targets}
            (folder / "adapter_config.json").write_text(json.dumps(config))

        folder = self._written("adapter", write)
        self.on_all(lambda server: server.load_adapter(folder, version))

    def _send_directly(self, version: int) -> None:
        vllm = self._vllm

        def begin() -> None:
            if vllm.servers and not vllm.channel:
                vllm.channel = (
                    IpcChannel(vllm.servers[0])
                    if vllm.route == "ipc"
                    else NcclChannel(vllm.servers, self._settings.tensor_parallel, self._ranks.device)
                )
            vllm.on_each(lambda server: server.begin_update(is_direct=True))
            vllm.on_each(lambda server: server.call("/start_weight_update", {}))

        def end(server: VllmServer) -> None:
            server.call("/finish_weight_update", {})
            server.end_update(version)

        self.on_every_rank(begin)
        for bucket in self._buckets():
            self.on_every_rank(partial(vllm.channel.send, bucket) if vllm.channel else lambda: None)
        self.on_all(end)

    def _buckets(self) -> Iterator[State]:
        """Gather the weights a bucket at a time. No layer is split, since vLLM holds each until it is whole."""
        bucket: State = {}
        weights = ((name, each) for name, each in self._model.state_dict().items() if each.is_floating_point())
        for _, layer in groupby(weights, key=lambda item: re.findall(r"\.\d+\.", item[0])[:1] or item[0]):
            bucket |= {name: unsharded(each.to(self._dtype)).contiguous() for name, each in layer}
            if sum(each.nbytes for each in bucket.values()) >= _BUCKET_BYTES:
                yield bucket
                bucket = {}
        if bucket:
            yield bucket
