"""Keeping a copy of another trainer's best checkpoint so far, since trainers delete their older ones."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rlscale.components.core.arm import Arm
from rlscale.components.evaluation.measurements import best_checkpoint, measurements
from rlscale.components.models.external.fetching import BestCopy, WeightsGone, best_copy_key, fetch_from_trainer
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store


class BestKeeper:
    """Its caller must hold the arm's lease."""

    def __init__(self, store: Store, arm: Arm, line: Sequence[Checkpoint]) -> None:
        self._store, self._arm, self._line = store, arm, line

    def kept(self) -> BestCopy | None:
        return self._store.find(best_copy_key(self._arm), BestCopy)

    @contextmanager
    def while_scoring(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Copy a checkpoint first, since the trainer may delete it meanwhile, and keep the copy if it is the best."""
        with self._store.staging() as folder:
            is_copied = False
            with suppress(WeightsGone):
                fetch_from_trainer(self._arm, checkpoint, folder, as_copies=True)
                is_copied = True
            yield
            if is_copied and self._better_than_kept({checkpoint.step}):
                self._replace(checkpoint, folder)

    def keep_best_of(self, steps: Container[int]) -> None:
        """Copy the best of the scored checkpoints that the trainer still has, unless the store's copy is better."""
        if best := self._better_than_kept(steps):
            with self._store.staging() as folder, suppress(WeightsGone):
                fetch_from_trainer(self._arm, best, folder, as_copies=True)
                self._replace(best, folder)

    def _better_than_kept(self, steps: Container[int]) -> Checkpoint | None:
        kept = self.kept()
        held = [each for each in self._line if kept and each.weights_id == kept.weights_id]
        rivals = [each for each in self._line if each.step in steps or each in held]
        points = measurements(self._store, self._arm, self._arm.suites[0], rivals)
        # A copy that has no score yet, as after a change of the main suite, may still be the best.
        if held and not any(checkpoint in held for checkpoint, _ in points):
            return None
        best = best_checkpoint(points)
        return None if best in held else best

    def _replace(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Delete the former copy only once the new one is whole. Clean-ups look only in files/, never in best/."""
        former = self.kept()
        # Named by its content, so that a second try writes over what an interrupted one left.
        files = self._store.put_staged(f"arms/{self._arm.id}/best/{checkpoint.weights_id}-weights", folder)
        copy = BestCopy(step=checkpoint.step, weights_id=checkpoint.weights_id, files=files)
        self._store.update(best_copy_key(self._arm), BestCopy, lambda _: copy)
        if former:
            self._store.backend.delete(former.files.prefix)
