"""A job as its run sees it: what it is to do, what it has done, and starting, finding and ending it.

The run and the job share only a folder. Whoever reads it next can therefore take the job over.
"""

import fcntl
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.runtime import slurm
from rlscale.components.system.devices import usable_cores

CHECKPOINT = "\0checkpoint"
"""This stands for a checkpoint's path in the words of `merge`. No argument can hold it otherwise."""
_SUPERVISOR = "rlscale.components.runtime.jobs.supervisor"
_LOG_LINES, _LOG_BYTES = 12, 4000

Ending = Literal[
    "reached", "limit", "paused", "exited", "interrupted", "restarted", "silent", "changed", "lost", "unmerged"
]


class Order(BaseModel):
    command: list[str]
    merge: list[str] = []
    working_folder: str
    folder: str
    """Where the command saves."""
    files: dict[str, str] = {}
    """The fingerprint that each file which the command names must still have."""
    from_step: int = 0
    sizes: dict[str, int] = {}
    """Those of the files of the checkpoint at that step."""
    until_step: int
    stops_itself: bool = False
    seconds: float | None = None
    """The longest that it may hold its devices, over all of its starts."""
    pause_seconds: float | None = None
    """It ends at its first checkpoint after this long."""
    quiet_seconds: float
    """The longest that it may go without a checkpoint."""
    gpus_to_claim: int = 0


class Save(BaseModel):
    step: int
    seconds: float
    """How long the job had held its devices by then."""


class Journal(BaseModel):
    """The job writes this again at every look at its folder."""

    seconds: float = 0.0
    saves: list[Save] = []
    sizes: dict[str, int] = {}
    ending: Ending | None = None
    detail: str = ""


@dataclass(frozen=True)
class Standing:
    has_ended: bool
    seconds: float = 0.0
    """How long Slurm says that it has run, which covers a job that failed before it could keep a journal."""
    waiting: str | None = None
    state: str = ""


class Job:
    def __init__(self, folder: Path, name: str, launcher: str) -> None:
        self.name, self._launcher = name, launcher
        self._order_file = folder / f"{name}.order.json"
        self.journal_file = folder / f"{name}.journal.json"
        self.log = folder / f"{name}.log"
        self._lock, self._wanted = folder / f"{name}.lock", folder / "wanted"

    @property
    def is_wanted(self) -> bool:
        """Only the job that this file names may run. So one that was given up for lost can do no harm if it starts."""
        return self._wanted.is_file() and self._wanted.read_text() == self.name

    def submit(self, order: Order, hardware: Hardware) -> None:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        write_whole(self._order_file, order.model_dump_json(indent=1))
        write_whole(self._wanted, self.name)
        words = [sys.executable, "-P", "-m", _SUPERVISOR, str(self.log.parent), self.name]
        if self._launcher == "slurm":
            script = slurm.after_setup(hardware.slurm, words)
            slurm.submit(self.name, hardware, script, self.log, order.seconds, ["--requeue"])
            return
        variables = {**os.environ, slurm.STARTED_VARIABLE: str(time.time())}
        if hardware.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if hardware.parallel_arms > 1:
            variables.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // hardware.parallel_arms)))
        # The job inherits this lock, which the kernel drops when the job ends.
        with self._lock.open("w") as lock, self.log.open("ab") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Through a shell that ends at once, so that the job is no child of this process.
            detached = ["sh", "-c", '"$@" &', "sh", *words]
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log.fileno(), "stderr": log.fileno()}
            subprocess.run(
                detached, env=variables, pass_fds=[lock.fileno()], start_new_session=True, check=True, **streams
            )

    def standing(self) -> Standing:
        """Ask the launcher about the job. Raises SlurmUnavailable if it cannot say."""
        if self._launcher == "slurm":
            found = slurm.find(self.name)
            return Standing(found.has_ended, found.seconds, found.waiting, found.state) if found else Standing(True)
        try:
            with self._lock.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return Standing(False, waiting=self.journal().detail if not self.journal().seconds else None)
        except FileNotFoundError:
            pass
        return Standing(True)

    def order(self) -> Order:
        return Order.model_validate_json(self._order_file.read_bytes())

    def journal(self) -> Journal:
        try:
            return Journal.model_validate_json(self.journal_file.read_bytes())
        except FileNotFoundError:
            return Journal()

    def give_up(self) -> None:
        if self.is_wanted:
            self._wanted.unlink(missing_ok=True)

    def cancel(self) -> None:
        self.give_up()
        if self._launcher == "slurm":
            slurm.cancel(self.name)

    def end_of_log(self) -> str:
        if not self.log.is_file():
            return ""
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _LOG_BYTES))
            lines = log.read().decode(errors="replace").splitlines()
        return "\n".join(f"  {line}" for line in [each for each in lines if each.strip()][-_LOG_LINES:])


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with partial.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
