"""Sending one arm's commands to a worker, showing their progress, and timing the devices that they hold."""

import time
from typing import Any

from rlscale.components.core.arm import Arm
from rlscale.components.core.stages import in_stage
from rlscale.components.core.units import count_of, duration
from rlscale.components.runtime.protocol import Command, FinishStoring, Progress
from rlscale.components.runtime.worker import Worker
from rlscale.components.storage.history import ArmHistory, Checkpoint
from rlscale.components.storage.manifest import Manifest
from rlscale.components.system.display import Display
from rlscale.components.training.memory import arms_per_gpu


class Lane:
    """A worker and what it has done. Its devices are paid for between commands too, for as long as it holds them."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.device_hours = 0.0
        self.steps_trained = 0
        self._devices, self._since, self._charged = 0, worker.clock.now(), 0.0

    def hold(self, devices: int) -> None:
        """Start the clock for some devices. The time since it was last read is not counted."""
        self._devices, self._since = devices, self.worker.clock.now()

    def count_time(self) -> None:
        now = self.worker.clock.now()
        self.device_hours += (now - self._since) * self._devices / 3600
        self._since = now
        if not self.worker.holds_devices:
            self._devices = 0

    def take_uncharged_hours(self) -> float:
        self.count_time()
        hours, self._charged = self.device_hours - self._charged, self.device_hours
        return hours

    def release(self) -> None:
        """Give up the devices for now, having counted their time."""
        self.count_time()
        self.close()

    def close(self) -> None:
        self.worker.close()
        self._devices = 0


class Commands:
    """A driver gets this for as long as its arm has a lane."""

    def __init__(self, manifest: Manifest, arm: Arm, history: ArmHistory, lane: Lane, display: Display) -> None:
        self.manifest, self.lane, self.display = manifest, lane, display
        self.micro_batch_tokens: int | None = None
        """A smaller size than the study's, once that has run out of memory."""
        self.may_share_gpu = False
        """Only a driver that knows its arm's memory sets this."""
        self.has_lost_a_checkpoint = False
        self.has_rolled_back = False
        self._arm, self._history = arm, history
        self._last: Command | None = None
        self._reason_to_wait = ""

    def fields(self, checkpoint: Checkpoint, tier: int) -> dict[str, Any]:
        """Return what every command has, for one that starts from a checkpoint on a tier's hardware."""
        study = self.manifest.study
        hardware = study.hardware.for_tier(tier)
        if self.micro_batch_tokens:
            hardware = hardware.model_copy(update={"micro_batch_tokens": self.micro_batch_tokens})
        arm = in_stage(self._arm, checkpoint.ledger)
        return {
            "store": self._history.store.address,
            "arm": arm,
            "hardware": hardware,
            "grading": study.grading,
            "arms_per_gpu": arms_per_gpu(arm, hardware) if self.may_share_gpu else 1,
        }

    def send(self, activity: str, command: Command, counted: str = "problem") -> None:
        if self._last and self._last.devices != command.devices:
            self.finish_storing()
        self._last = command
        devices = command.hardware.ranks[0] + command.hardware.vllm.gpus
        asked = started = time.monotonic()
        steps_before = self._history.ledger().steps

        def show(progress: Progress) -> None:
            nonlocal started
            if progress.uploading or progress.is_stored:
                self._history.uploading = progress.uploading
            elif progress.warning and not progress.is_waiting:
                self.display.note(progress.warning)
            elif progress.is_waiting:
                self._show_waiting(progress.warning, asked)
            else:
                self.display.advance(progress.done, progress.total, _in_words(progress, counted, started))
            if progress.is_waiting:
                started = time.monotonic()
                self.lane.hold(devices)

        self.display.begin(activity)
        self.lane.count_time()
        self.lane.hold(devices)
        try:
            self.lane.worker.call(command, show)
        except BaseException:
            uploading, self._history.uploading = self._history.uploading, None
            if uploading and self._history.ledger().steps < uploading.step:
                self.has_lost_a_checkpoint = True
            raise
        finally:
            self.lane.count_time()
            self.lane.steps_trained += self._history.ledger().steps - steps_before

    def _show_waiting(self, reason: str | None, since: float) -> None:
        if reason and reason != self._reason_to_wait:
            self._reason_to_wait = reason
            self.display.say(f"{self._arm.name}: {reason}")
        if reason:
            self.display.advance(0, 1, f"waiting for devices, {duration(time.monotonic() - since)} so far")

    def finish_storing(self) -> None:
        """Wait until the checkpoint that is being uploaded, if there is one, is in the store."""
        if self._history.uploading and (last := self._last):
            command = FinishStoring(
                store=last.store, arm=last.arm, hardware=last.hardware, arms_per_gpu=last.arms_per_gpu
            )
            self.send(f"Storing step {self._history.uploading.step}", command)


def _in_words(progress: Progress, counted: str, started: float) -> str:
    if progress.step is not None:
        return f"step {progress.step}, reward {progress.reward:.2f}, {duration(progress.seconds_left or 0)} left"
    seconds_left = (time.monotonic() - started) * (progress.total / progress.done - 1)
    return f"{progress.done:.0f} of {count_of(int(progress.total), counted)}, {duration(seconds_left)} left"
