"""Sending commands to an arm's ranks, wherever they run."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from pydantic import ValidationError

from rlscale.components.core.errors import RlscaleError, is_out_of_memory
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.runtime.node import Node, Waiting, launch_here
from rlscale.components.runtime.on_slurm import launch_on_slurm
from rlscale.components.runtime.protocol import (
    GIVE_WAY,
    KNOWN_ERRORS,
    Command,
    FinishStoring,
    Progress,
    Reply,
    Train,
    TrainOnTraces,
)
from rlscale.components.system.preemption import Preempted
from rlscale.components.system.sharing import DeviceClock

_POLL_SECONDS = 0.2


def launch(command: Command, clock: DeviceClock, resources: ExitStack, waiting: Waiting) -> list[Node]:
    """Start an arm's nodes with its launcher, and leave their clean-up in `resources`."""
    hardware = command.hardware
    if hardware.launcher == "ray":
        from rlscale.components.runtime.on_ray import launch_on_ray

        return launch_on_ray(hardware, resources, waiting)
    if hardware.launcher == "slurm":
        return launch_on_slurm(hardware, resources, waiting)
    return launch_here(hardware, resources, waiting, command.arms_per_gpu, clock)


class Worker:
    """A worker starts its ranks on first use, and again after a crash or for other hardware."""

    def __init__(self) -> None:
        self.cancelled = False
        """Another thread can set this to end a call."""
        self.clock = DeviceClock()
        self._resources = ExitStack()
        self._nodes: list[Node] = []
        self._devices: tuple[Hardware, int] | None = None
        self._unsaved: Command | None = None
        """The command whose steps may not be in the store yet."""

    @property
    def holds_devices(self) -> bool:
        return bool(self._nodes)

    def call(self, command: Command, on_progress: Callable[[Progress], None]) -> None:
        def waiting(reason: str) -> None:
            self._stop_if_cancelled()
            on_progress(Progress(done=0, total=1, warning=reason, is_waiting=True))

        try:
            if command.devices != self._devices:
                self.close()
                self._nodes, self._devices = launch(command, self.clock, self._resources, waiting), command.devices
            failure = self._exchange(command, on_progress)
        except BaseException as error:
            # Signals arrive as exceptions that are not errors.
            if self.cancelled or not isinstance(error, Exception):
                self.wind_down()
            # Otherwise a worker still busy with this command would answer the next one.
            self.close()
            raise
        if failure is None:
            return
        reply, log = failure
        known = KNOWN_ERRORS.get(reply.error_kind or "")
        # The other ranks may be stuck waiting for the one that failed.
        if known in (None, Preempted) or command.hardware.ranks[0] > 1 or command.arm.recipe.staleness:
            self.close()
        if known is Preempted:
            raise Preempted(f"{reply.error[0]} Its last whole step is stored. Run again to go on.")
        if known:
            raise known(*reply.error)
        raise RlscaleError(f"The trainer failed: {_diagnose(reply)} Its log is {log}.")

    def wind_down(self) -> None:
        """Give the ranks their grace time to store their last whole step, and then end them."""
        with closing(self), suppress(RlscaleError, ValidationError):
            if not (last := self._unsaved):
                return
            deadline = time.monotonic() + last.hardware.grace_seconds
            finish = FinishStoring(store=last.store, arm=last.arm, hardware=last.hardware)
            for node in self._nodes:
                node.send(GIVE_WAY)
                node.send(finish.model_dump_json())
            while time.monotonic() < deadline:
                for message in (each for node in self._nodes for each in node.receive(_POLL_SECONDS)):
                    if (progress := Reply.model_validate_json(message).progress) and progress.is_stored:
                        return

    def close(self) -> None:
        self._nodes, self._devices, self._unsaved = [], None, None
        self._resources.close()

    def _exchange(self, command: Command, on_progress: Callable[[Progress], None]) -> tuple[Reply, str] | None:
        for node in self._nodes:
            node.send(command.model_dump_json())
        busy = command.hardware.ranks[0]
        while busy:
            self._stop_if_cancelled()
            for node in self._nodes:
                for reply in map(Reply.model_validate_json, node.receive(_POLL_SECONDS / len(self._nodes) ** 2)):
                    if reply.error_kind:
                        # A rank that is killed makes the others fail too, and its death is the cause.
                        for other in self._nodes if reply.error_kind not in KNOWN_ERRORS else ():
                            other.receive(1.0)
                        return reply, node.log()
                    if reply.progress:
                        if reply.progress.is_stored:
                            self._unsaved = None
                        elif isinstance(command, Train | TrainOnTraces) and reply.progress.done:
                            self._unsaved = command
                        on_progress(reply.progress)
                    else:
                        busy -= 1
        return None

    def _stop_if_cancelled(self) -> None:
        if self.cancelled:
            raise RlscaleError("The run was interrupted.")


def _diagnose(reply: Reply) -> str:
    error = " ".join(reply.error)
    if is_out_of_memory(error):
        return "it ran out of memory. Lower hardware.micro_batch_tokens or hardware.sampling_batch and run again."
    if "No space left" in error or "quota exceeded" in error:
        return "the disk is full. Free some space and run again."
    return f"{reply.error_kind}: {error.strip().partition(chr(10))[0][:300]}."
