"""Several arms of one run on one GPU: their places on it, and the clocks that split its cost between them."""

import json
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from threading import Lock

from rlscale.components.system.devices import claim_gpus

CLOCK_VARIABLE = "RLSCALE_DEVICE_CLOCK"
"""It names the file from which a rank that shares its GPU reads its clock."""


class DeviceClock:
    """Counts the seconds that an arm pays for. While n arms are on its GPU, it runs n times as slowly."""

    def __init__(self) -> None:
        now = time.monotonic()
        self._setting = now, now, 1
        self.file: Path | None = None

    def now(self) -> float:
        return _reading(*self._setting)

    def share_between(self, arms: int) -> None:
        self._setting = self.now(), time.monotonic(), arms
        if self.file:
            (draft := self.file.with_suffix(".draft")).write_text(json.dumps(self._setting))
            draft.replace(self.file)


def _reading(shown: float, at: float, arms: int) -> float:
    return shown + (time.monotonic() - at) / arms


def paid_seconds() -> float:
    """Read this rank's clock. Only the difference between two readings means anything."""
    if file := os.environ.get(CLOCK_VARIABLE):
        return _reading(*json.loads(Path(file).read_text()))
    return time.monotonic()


@dataclass
class _SharedGpu:
    name: str
    claim: ExitStack
    memory: dict[DeviceClock, Fraction] = field(default_factory=dict)
    """The share of its memory that each arm may take."""

    def split_cost(self) -> None:
        for clock in self.memory:
            clock.share_between(len(self.memory))


_shared: list[_SharedGpu] = []
_changing = Lock()


def claim_place(arms_per_gpu: int, clock: DeviceClock, file: Path, held: ExitStack) -> list[str] | None:
    """Claim a part of one GPU, or return None. An empty GPU comes first, and another run's is never shared."""
    wanted = Fraction(1, arms_per_gpu)
    with _changing:
        if free := claim_gpus(1, claim := ExitStack()):
            _shared.append(gpu := _SharedGpu(free[0], claim))
        elif roomy := [each for each in _shared if sum(each.memory.values()) + wanted <= 1]:
            gpu = min(roomy, key=lambda each: len(each.memory))
        else:
            return None
        clock.file, gpu.memory[clock] = file, wanted
        held.callback(_leave, gpu, clock)
        gpu.split_cost()
    return [gpu.name]


def _leave(gpu: _SharedGpu, clock: DeviceClock) -> None:
    with _changing:
        del gpu.memory[clock]
        clock.file = None
        clock.share_between(1)
        gpu.split_cost()
        if not gpu.memory:
            _shared.remove(gpu)
            gpu.claim.close()
