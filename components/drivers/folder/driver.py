"""The driver of a run whose checkpoints another trainer writes to a folder. It is scored, and never trained."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from rlscale.components.core.arm import Arm
from rlscale.components.core.records import Files
from rlscale.components.core.settings.schema import MAX_TIERS, Tiers
from rlscale.components.drivers.checkpoints import CheckpointDriver, Work
from rlscale.components.drivers.commands import Commands
from rlscale.components.drivers.driver import Description
from rlscale.components.drivers.folder.history import ExternalHistory
from rlscale.components.drivers.folder.records import ExternalRun, external_arms, run_key, trainer_log
from rlscale.components.evaluation.measurements import best_checkpoint, measurements
from rlscale.components.models.external.fetching import (
    BestCopy,
    WeightsGone,
    best_copy_key,
    external_folder,
    fetch_from_trainer,
    forget_folders,
)
from rlscale.components.models.external.finding import find_checkpoints
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.manifest import MANIFEST_KEY, Manifest, flatten
from rlscale.components.storage.store import Store
from rlscale.components.storage.trainer_folder import open_folder
from rlscale.components.training.schedule import Limit


class FolderDriver(CheckpointDriver):
    """Trainers delete their older checkpoints, so this keeps a copy of the best one so far."""

    log: str | None = None
    """The trainer's log, if the user has named one."""
    steps_present: set[int] | None = None
    """The steps that the folder held when it was last read."""

    @classmethod
    def arms_in(cls, store: Store, manifest: Manifest) -> list[Arm]:
        return external_arms(store, manifest)

    def tiers(self, line: Sequence[Checkpoint]) -> Tiers:
        """Another trainer stops where it likes, so its ladder goes on doubling past its end."""
        if len(line) < 2:
            return self.study.tiers
        unit, ladder, last = self.study.tiers.unit, list(self.study.tiers.ladder), line[-1].ledger
        if not last.spent(unit):
            unit, ladder = "steps", [float(line[1].step)]
        while ladder[-1] <= last.spent(unit):
            ladder.append(2 * ladder[-1])
        return Tiers(unit=unit, budgets=ladder[-MAX_TIERS:])

    @contextmanager
    def running(self, commands: Commands, *, may_advance: bool) -> Iterator[None]:
        with super().running(commands, may_advance=may_advance):
            try:
                yield
                self._keep_the_best()
            finally:
                forget_folders(self.arm)

    def advance(self, limit: Limit) -> None:
        """Take in all that the trainer has saved since the last look, which costs nothing."""
        display = self.commands.display
        display.begin("Looking for checkpoints")
        folder = open_folder(self.store.get(run_key(self.arm.id), ExternalRun).folder)
        findings = find_checkpoints(folder)
        ExternalHistory(self.history, self.arm, folder, display.note).update(self.lease, findings, self.log)
        self.steps_present = {found.step for found in findings.whole}
        self._keep_the_best()

    def can_score(self, checkpoint: Checkpoint) -> bool:
        if self.steps_present is None or checkpoint.step in (0, *self.steps_present):
            return True
        return self._kept is not None and self._kept.weights_id == checkpoint.weights_id

    def score(self, work: Work) -> None:
        """Copy a checkpoint before its main score is taken, since the trainer may delete it meanwhile."""
        if work.kind != "evaluate" or work.suite != self.arm.suites[0] or not work.checkpoint.step:
            super().score(work)
            return
        with self.store.staging() as folder:
            is_copied = self._copy(work.checkpoint, folder)
            super().score(work)
            if self.arm.suites[0].strict:
                super().score(replace(work, kind="regrade"))
            if is_copied and self._better_than_kept({work.checkpoint.step}):
                self._keep(work.checkpoint, folder)

    @cached_property
    def _kept(self) -> BestCopy | None:
        return self.store.find(best_copy_key(self.arm), BestCopy)

    def _copy(self, checkpoint: Checkpoint, folder: Path) -> bool:
        with suppress(WeightsGone):
            fetch_from_trainer(self.arm, checkpoint, folder, as_copies=True)
            return True
        return False

    def _keep_the_best(self) -> None:
        """Copy the best of the scored checkpoints that the trainer still has, unless the store's copy is better."""
        if best := self._better_than_kept(self.steps_present or set()):
            with self.store.staging() as folder:
                if self._copy(best, folder):
                    self._keep(best, folder)

    def _better_than_kept(self, steps: set[int]) -> Checkpoint | None:
        line = self.history.checkpoints()
        held = [each for each in line if self._kept and each.weights_id == self._kept.weights_id]
        rivals = [each for each in line if each.step in steps or each in held]
        points = measurements(self.store, self.arm, self.arm.suites[0], rivals)
        # A copy that has no score yet, as after a change of the main suite, may still be the best.
        if held and not any(checkpoint in held for checkpoint, _ in points):
            return None
        best = best_checkpoint(points)
        return None if best in held else best

    def _keep(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Delete the former copy only once the new one is whole. Clean-ups look only in files/, never in best/."""
        former = self._kept
        # Named by its content, so that a second try writes over what an interrupted one left.
        files = self.store.put_staged(f"arms/{self.arm.id}/best/{checkpoint.weights_id}-weights", folder)
        copy = BestCopy(step=checkpoint.step, weights_id=checkpoint.weights_id, files=files)
        self._kept = self.store.update(best_copy_key(self.arm), BestCopy, lambda _: copy)
        if former:
            self.store.backend.delete(former.files.prefix)

    def describe(self) -> Description:
        log, reached = trainer_log(self.store, self.arm), self.history.ledger()
        planned = log.settings.get("max_steps", "")
        has_more_steps = planned.isdecimal() and int(planned) > reached.steps
        caveats = []
        if reached.flops:
            caveats.append("The FLOPs are estimated from the trainer's own count of tokens.")
        elif reached.steps:
            caveats.append(
                "Compute is in steps, since no count of tokens was found. Name a log that has one with --log."
            )
        settings = {"trainer": log.settings, "external": self.arm.folder, "models.source": self.arm.model.source}
        return Description(
            settings=flatten(settings),
            source=self.arm.folder,
            log=log,
            has_ended=reached.steps > 0 and not has_more_steps,
            caveats=caveats,
        )

    def weights_address(self, checkpoint: Checkpoint) -> str | None:
        return f"{self.arm.folder}/{checkpoint.external.place}" if checkpoint.external else None

    def write_weights(self, checkpoint: Checkpoint, folder: Path) -> None:
        try:
            shutil.copytree(external_folder(self.store, self.arm, checkpoint), folder, dirs_exist_ok=True)
        finally:
            forget_folders(self.arm)

    def needed_for(self, checkpoint: Checkpoint) -> tuple[list[str], list[Files | None]]:
        copy = self.store.get(best_copy_key(self.arm), BestCopy)
        keys = [MANIFEST_KEY, run_key(self.arm.id), best_copy_key(self.arm)]
        return keys, [copy.files, *self.arm.model.stored_weights]
