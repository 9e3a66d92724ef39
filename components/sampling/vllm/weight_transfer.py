"""How the trainer's weights reach vLLM's servers. Every rank must make the same calls."""

import base64
import ctypes
import json
import pickle
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from itertools import groupby
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

import torch
from safetensors.torch import save_file
from torch.multiprocessing.reductions import reduce_tensor

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import RlscaleError, first_line
from rlscale.components.core.settings.hardware import Vllm
from rlscale.components.models.network import Network
from rlscale.components.models.weights import State, merged, save_model, unsharded, whole_state, without_adapter
from rlscale.components.sampling.vllm.hosts import ServerDown
from rlscale.components.sampling.vllm.launch import VllmServers
from rlscale.components.sampling.vllm.servers import VllmServer
from rlscale.components.system import preemption

_BUCKET_BYTES = 2**29
# NCCL itself waits for ever for a peer that never comes.
_SECONDS_TO_MEET = 300
_NCCL_TYPES, _NCCL_SUM = {torch.float32: 7, torch.bfloat16: 9}, 0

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
                if vllm.route == "ipc":
                    vllm.channel = IpcChannel(vllm.servers[0])
                else:
                    vllm.channel = NcclChannel(vllm.servers, self._settings.tensor_parallel, self._ranks.device)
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


class IpcChannel:
    """Lets a server on the same GPU read the tensors where they lie."""

    def __init__(self, server: VllmServer) -> None:
        self._server = server
        server.call("/init_weight_transfer_engine", {"init_info": {"packed": False}})

    def send(self, bucket: State) -> None:
        handles = base64.b64encode(pickle.dumps(ipc_handles(list(bucket.values())))).decode()
        self._server.call("/update_weights", {"update_info": _described(bucket) | {"ipc_handles_pickled": handles}})


def ipc_handles(tensors: list[torch.Tensor]) -> list[dict[str, Any]]:
    # The server does not wait for our stream.
    torch.cuda.synchronize(device := tensors[0].device)
    return [{str(torch.cuda.get_device_properties(device).uuid): reduce_tensor(tensor)[1]} for tensor in tensors]


class NcclChannel:
    """Broadcasts the tensors to every GPU of every server."""

    def __init__(self, servers: Sequence[VllmServer], gpus_each: int, device: torch.device) -> None:
        self._servers, self._group = servers, NcclGroup(device)
        size = 1 + len(servers) * gpus_each
        shared = {"nccl_unique_id_b64": base64.b64encode(self._group.id).decode(), "world_size": size, "packed": False}
        bodies = [{"init_info": shared | {"rank_offset": 1 + n * gpus_each}} for n in range(len(servers))]
        self._together(partial(self._group.join, size), "/init_weight_transfer_engine", bodies)

    def send(self, bucket: State) -> None:
        bodies = [{"update_info": _described(bucket)}] * len(self._servers)
        self._together(partial(self._group.broadcast, list(bucket.values())), "/update_weights", bodies)

    def _together(self, ours: Callable[[], None], route: str, bodies: Sequence[dict[str, Any]]) -> None:
        """Do our side and the servers' at once, since each blocks until the other comes."""
        theirs = [partial(server.call, route, body) for server, body in zip(self._servers, bodies, strict=True)]
        done, waiting = wait([_in_thread(ours), *map(_in_thread, theirs)], _SECONDS_TO_MEET, FIRST_EXCEPTION)
        for side in done:
            side.result()
        if waiting:
            raise RlscaleError(f"NCCL did not reach vLLM's servers in {_SECONDS_TO_MEET} seconds.")


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class NcclGroup:
    """Rank 0 of a group with vLLM's workers. It calls the NCCL that torch has loaded, so vLLM need not be here."""

    def __init__(self, device: torch.device) -> None:
        self._nccl, self._device = ctypes.CDLL("libnccl.so.2"), device
        self._unique, self._group = _UniqueId(), ctypes.c_void_p()
        # A stream of its own, so that a transfer which hangs does not block training's kernels.
        self._stream = torch.cuda.Stream(device)
        self._call("ncclGetUniqueId", ctypes.byref(self._unique))
        self.id = bytes(self._unique)

    def join(self, size: int) -> None:
        torch.cuda.set_device(self._device)
        self._call("ncclCommInitRank", ctypes.byref(self._group), size, self._unique, 0)
        # vLLM's workers begin with an all-reduce of one number, and wait for ours.
        self._in_place("ncclAllReduce", [torch.zeros(1, device=self._device)], _NCCL_SUM)

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        self._in_place("ncclBroadcast", tensors, 0)

    def _in_place(self, collective: str, tensors: list[torch.Tensor], operation_or_root: int) -> None:
        torch.cuda.set_device(self._device)
        self._stream.wait_stream(torch.cuda.default_stream(self._device))
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        for tensor in tensors:
            data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
            self._call(collective, data, data, count, _NCCL_TYPES[tensor.dtype], operation_or_root, self._group, stream)
        self._stream.synchronize()

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._nccl, function)(*arguments):
            raise RlscaleError(f"{function} failed with code {code}. NCCL_DEBUG=INFO shows why.")


def _described(bucket: State) -> dict[str, Any]:
    return {
        "names": list(bucket),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }


def _in_thread(action: Callable[[], object]) -> Future[object]:
    """Run an action in a thread that, unlike an executor's, can be left behind if it hangs."""
    future = Future[object]()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
