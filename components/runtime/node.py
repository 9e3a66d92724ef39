"""One machine's share of an arm's ranks, and the launcher that starts all such nodes on this machine."""

import math
import os
import queue
import shutil
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from typing import Protocol

import psutil

from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.system.child import LOOPBACK, Channel, Child
from rlscale.components.system.devices import claim_gpus, usable_cores, visible_gpus
from rlscale.components.system.scratch import new_socket_folder, scratch_folder
from rlscale.components.system.sharing import CLOCK_VARIABLE, DeviceClock, claim_place

_RANK_MODULE = "rlscale.components.runtime.rank"
_SECONDS_BETWEEN_LOOKS = 0.2


class WorkerDied(RlscaleError):
    """A process ended without a reply. New ones can go on from the last checkpoint."""


@dataclass(frozen=True)
class NodeSpec:
    hardware: Hardware
    torchrun_arguments: list[str]
    """These say how the nodes find each other."""
    rendezvous: str
    environment: dict[str, str]


class Node(Protocol):
    def send(self, message: str) -> None:
        """Send a message to every rank, including those that connect later."""

    def receive(self, seconds: float) -> list[str]:
        """Return any messages that the ranks send within that time."""

    def log(self) -> str: ...

    def stop(self) -> None: ...


Waiting = Callable[[str], None]
"""Called now and then, with the reason, while a launcher waits for devices."""


class LocalNode:
    def __init__(self, spec: NodeSpec) -> None:
        self._resources = ExitStack()
        path = new_socket_folder() / "ranks"
        self._resources.callback(shutil.rmtree, path.parent, ignore_errors=True)
        self._listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(path))
        self._listener.listen()
        self._channels: list[Channel] = []
        self._last_sent: str | None = None
        self._sending = threading.Lock()
        self._received: queue.SimpleQueue[list[str] | None] = queue.SimpleQueue()
        hardware, scratch = spec.hardware, self._resources.enter_context(scratch_folder())
        environment = {
            **spec.environment,
            # How long torchrun waits for its ranks after SIGTERM.
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(hardware.grace_seconds)),
            "RLSCALE_WORKER_SOCKET": str(path),
            "RLSCALE_WORKER_RENDEZVOUS": spec.rendezvous,
            "RLSCALE_WORKER_SCRATCH": str(scratch),
        }
        if hardware.ranks[0] == 1:
            # A lone rank has nobody to meet, and torchrun would take seconds to import torch a second time.
            alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "PYTHONUNBUFFERED": "1"}
            self._child = Child("trainer", _RANK_MODULE, [], environment | alone)
        else:
            arguments = [f"--nnodes={hardware.nodes}", f"--nproc-per-node={hardware.ranks[0] // hardware.nodes}"]
            arguments += [f"--log-dir={scratch}", *spec.torchrun_arguments, "--module", _RANK_MODULE]
            self._child = Child("trainer", "torch.distributed.run", arguments, environment)
        # On the main thread, Ctrl-C could cut a message in two, and the next read would then wait for ever.
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def send(self, message: str) -> None:
        with self._sending:
            self._last_sent = message
            for channel in self._channels:
                with suppress(ConnectionError):
                    channel.send(message)

    def receive(self, seconds: float) -> list[str]:
        try:
            messages = self._received.get(timeout=seconds)
        except queue.Empty:
            return []
        if messages is None:
            self._received.put(None)
            raise self._death()
        return messages

    def log(self) -> str:
        return str(self._child.log)

    def stop(self) -> None:
        with suppress(OSError), self._resources:
            self._child.stop()
            self._reader.join()

    def _read(self) -> None:
        """Queue the ranks' messages as they come, and then None once a rank has gone."""
        try:
            with suppress(EOFError, OSError):
                while (ready := wait([self._listener, *self._channels], _SECONDS_BETWEEN_LOOKS)) or self._child.alive:
                    if self._listener in ready:
                        self._accept()
                    if messages := [channel.recv() for channel in self._channels if channel in ready]:
                        self._received.put(messages)
        finally:
            self._received.put(None)

    def _accept(self) -> None:
        channel = self._resources.enter_context(Channel(self._listener.accept()[0]))
        with self._sending:
            self._channels.append(channel)
            if self._last_sent:
                channel.send(self._last_sent)

    def _death(self) -> WorkerDied:
        if not self._channels:
            return WorkerDied(f"The trainer did not start. Its log is {self.log()}.")
        return WorkerDied(
            "The trainer was killed, most often for lack of memory. Lower hardware.micro_batch_tokens or "
            f"hardware.sampling_batch and run again. Its log is {self.log()}."
        )


def gloo_interface(address: str) -> dict[str, str]:
    """Name the interface that has this node's address. Gloo would go by the host's name, which may mean loopback."""
    names = [name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own)]
    return {"GLOO_SOCKET_IFNAME": names[0]} if names and "GLOO_SOCKET_IFNAME" not in os.environ else {}


def require_a_gpu_if_asked_for(hardware: Hardware) -> None:
    if hardware.device == "gpu" and not visible_gpus():
        raise UserError("hardware.device is gpu, but this machine shows none. Check nvidia-smi, or set it to auto.")


def launch_here(
    hardware: Hardware, resources: ExitStack, waiting: Waiting, arms_per_gpu: int = 1, clock: DeviceClock | None = None
) -> list[Node]:
    """Start all of an arm's nodes on this machine, and leave their clean-up in `resources`."""
    ranks = hardware.ranks[0]
    require_a_gpu_if_asked_for(hardware)
    scratch = resources.enter_context(scratch_folder())
    shared = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    claim = partial(claim_gpus, ranks + hardware.vllm.gpus)
    if clock and arms_per_gpu > 1:
        claim = partial(claim_place, arms_per_gpu, clock, scratch / "clock")
        shared[CLOCK_VARIABLE] = str(scratch / "clock")
    while (gpus := [] if hardware.device == "cpu" else claim(resources)) is None:
        waiting("Waiting for GPUs that another arm holds.")
        time.sleep(1)
    # torchrun's usual TCP rendezvous listens on every interface; one through a file listens on none.
    arguments = [f"--local-addr={LOOPBACK}", "--rdzv-id=rlscale", "--rdzv-backend=c10d"]
    arguments += [f"--rdzv-endpoint={scratch}/agents", "--rdzv-conf=store_type=file"]
    sharers = hardware.parallel_arms * ranks
    if sharers > 1 and "OMP_NUM_THREADS" not in os.environ:
        shared["OMP_NUM_THREADS"] = str(max(1, usable_cores() // sharers))
    nodes: list[Node] = []
    ranks_each = ranks // hardware.nodes
    for first in range(0, ranks, ranks_each):
        environment = shared | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[first : first + ranks_each] + gpus[ranks:])}
        nodes.append(LocalNode(NodeSpec(hardware, arguments, f"file://{scratch}/ranks", environment)))
        resources.callback(nodes[-1].stop)
    return nodes
