"""Naming a process so that its death can be told for certain."""

import os
import socket
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import psutil

from rlscale.components.core.hashing import content_id


@dataclass(frozen=True)
class ProcessId:
    machine: str
    pid: int
    started: int

    @classmethod
    def current(cls) -> Self:
        return cls(_this_machine(), os.getpid(), _start_time(os.getpid()))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        try:
            machine, pid, started = text.split("_")[:3]
            return cls(machine, int(pid), int(started))
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"{self.machine}_{self.pid}_{self.started}"

    def is_known_dead(self) -> bool:
        """Say whether the process has surely ended. That is never known of one on another machine."""
        if self.machine != _this_machine():
            return False
        try:
            reused = _start_time(self.pid) != self.started
            return reused or psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            return True
        except (psutil.AccessDenied, PermissionError):
            return False


def _start_time(pid: int) -> int:
    if psutil.LINUX:
        # Ticks since boot: psutil's wall-clock figure moves when the clock is set.
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    return int(psutil.Process(pid).create_time())


@cache
def _this_machine() -> str:
    # Containers can share a host name while their process ids mean different things.
    namespace = Path("/proc/self/ns/pid")
    return content_id([socket.gethostname(), str(namespace.readlink()) if namespace.is_symlink() else ""])
