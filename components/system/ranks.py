"""The ranks that train one arm together. A lone rank needs no process group."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as distributed

# The other ranks wait in a collective while the leader samples or uploads.
_PATIENCE = timedelta(hours=12)

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, rendezvous: str = "env://") -> Self:
        """Join the process group that torchrun's environment describes, over NCCL on GPUs and Gloo on CPUs."""
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
        if size > 1:
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, rendezvous, _PATIENCE, world_size=size, rank=rank)
        return cls(device, rank, size)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def alone(self) -> "Ranks":
        return Ranks(self.device)

    def gather(self, value: T) -> list[T]:
        """Give every rank the values of all ranks."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def from_leader(self, make: Callable[[], T]) -> T:
        """Call `make` on the leader alone, and give every rank its result."""
        values: list[Any] = [make() if self.is_leader else None]
        if self.size > 1:
            distributed.broadcast_object_list(values, src=0)
        result: T = values[0]
        return result


ONE_RANK = Ranks(torch.device("cpu"))
