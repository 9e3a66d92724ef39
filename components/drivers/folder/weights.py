"""Scoring and exporting weights that lie in another trainer's folder."""

import shutil
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from rlscale.components.core.records import Files
from rlscale.components.drivers.checkpoints import CheckpointDriver, Work
from rlscale.components.drivers.commands import Commands
from rlscale.components.drivers.folder.records import run_key
from rlscale.components.evaluation.measurements import best_checkpoint, measurements
from rlscale.components.models.external.fetching import (
    BestCopy,
    WeightsGone,
    best_copy_key,
    external_folder,
    fetch_from_trainer,
    forget_folders,
)
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.manifest import MANIFEST_KEY


class SavedElsewhere(CheckpointDriver):
    """Trainers delete their older checkpoints, so this keeps a copy of the best one so far."""

    @abstractmethod
    def _is_present(self, checkpoint: Checkpoint) -> bool:
        """Say whether the trainer's folder still holds a checkpoint."""

    @contextmanager
    def running(self, commands: Commands, *, may_advance: bool) -> Iterator[None]:
        with super().running(commands, may_advance=may_advance):
            try:
                yield
                self._keep_the_best()
            finally:
                forget_folders(self.arm)

    def can_score(self, checkpoint: Checkpoint) -> bool:
        if self._is_present(checkpoint):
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
        present = {each.step for each in self.history.checkpoints() if self._is_present(each)}
        if best := self._better_than_kept(present):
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
