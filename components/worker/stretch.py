"""Training up to the next evaluated checkpoint. Those on the way are stored while training goes on."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from rlscale.components.storage.arms import ArmHistory, Checkpoint, StepRecord
from rlscale.components.training.batches import OutOfProblems
from rlscale.components.training.ledger import Ledger
from rlscale.components.training.schedule import next_grid_step
from rlscale.components.training.trainer import Trainer
from rlscale.components.worker.protocol import Progress, Train
from rlscale.components.worker.saving import PendingCheckpoint

_SECONDS_BETWEEN_NOTES = 1.0
_NOTES = ThreadPoolExecutor(1)


class Stretch:
    def __init__(self, command: Train, history: ArmHistory, trainer: Trainer, start: Checkpoint) -> None:
        self._command = command
        self._history = history
        self._trainer = trainer
        self._team = trainer.updater.policy.network.team
        self._grid_step = next_grid_step(command.checkpoints, start.step)
        self._parent = start.id
        self._steps: list[StepRecord] = []
        self._pending: PendingCheckpoint | None = None
        self._unsaved = Ledger()
        self._started = self._saved_at = time.monotonic()
        self._noted_at = float("-inf")
        self._noting: Future[None] | None = None

    def train(self, on_progress: Callable[[Progress], None]) -> str:
        """Returns the id of the checkpoint that it ends on."""
        command, done = self._command, Ledger()
        while True:
            try:
                step = self._trainer.step()
            except OutOfProblems:
                self._save(evaluated=True, wait=True)
                # No rank may report the end while the leader still commits.
                self._team.gather(None)
                raise
            done += step.cost
            self._note(step)
            on_progress(self._progress(done, step))
            ledger = self._trainer.ledger
            evaluated = ledger.steps >= self._grid_step or ledger.spent(command.unit) >= command.budget
            if evaluated or (command.pause_after is not None and done.device_hours >= command.pause_after):
                self._save(evaluated=evaluated, wait=True)
                return self._parent
            if self._team.gather(time.monotonic() - self._saved_at >= 60 * command.checkpoints.every_minutes)[0]:
                self._save(evaluated=False, wait=False)
            elif self._pending and self._pending.is_stored():
                self._commit()

    def _save(self, *, evaluated: bool, wait: bool) -> None:
        self._commit()
        if self._steps:
            arm = self._command.arm
            self._pending = PendingCheckpoint(self._history, arm, self._trainer, self._parent, self._steps, evaluated)
            self._parent, self._steps, self._saved_at = self._pending.id, [], time.monotonic()
        if wait:
            self._commit()

    def _commit(self) -> None:
        if self._pending:
            self._finish_note()
            self._pending.commit(self._command.lease, self._command.checkpoints.keep_states)
            self._pending, self._unsaved = None, sum((step.cost for step in self._steps), Ledger())

    def _note(self, step: StepRecord) -> None:
        self._steps.append(step)
        self._unsaved += step.cost
        # In the background, so that training goes on while the store is away.
        is_free = self._noting is None or self._noting.done()
        if self._team.leads and is_free and time.monotonic() - self._noted_at >= _SECONDS_BETWEEN_NOTES:
            self._finish_note()
            self._noting = _NOTES.submit(self._history.note_unsaved, self._command.lease, self._unsaved)
            self._noted_at = time.monotonic()

    def _finish_note(self) -> None:
        """Raises if the lease is lost."""
        if self._noting:
            self._noting.result()

    def _progress(self, done: Ledger, step: StepRecord) -> Progress:
        unit, budget, ledger = self._command.unit, self._command.budget, self._trainer.ledger
        seconds_left = max(0.0, budget - ledger.spent(unit)) * (time.monotonic() - self._started) / done.spent(unit)
        return Progress(
            done=ledger.spent(unit),
            total=budget,
            step=ledger.steps,
            reward=step.metrics["reward"],
            seconds_left=seconds_left,
        )
