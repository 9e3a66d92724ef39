"""Stopping an arm whose score has collapsed."""

from collections.abc import Sequence

from rlscale.components.core.arm import Arm
from rlscale.components.core.records import Record
from rlscale.components.core.settings.schema import Study
from rlscale.components.evaluation.measurements import best_checkpoint, curve_of, find_scored, measurements
from rlscale.components.scaling.falls import has_surely_collapsed
from rlscale.components.storage.history import ArmHistory, Checkpoint
from rlscale.components.storage.store import Store


class Collapse(Record):
    steps: list[int]
    scores: list[float]
    best_step: int

    def sentence(self) -> str:
        best = self.scores[self.steps.index(self.best_step)]
        return (
            f"its score collapsed from {max(self.scores):.3f} to {self.scores[-1]:.3f} by step {self.steps[-1]}. Its "
            f"best trained checkpoint is step {self.best_step}, at {best:.3f}; `export --step best` writes it."
        )


def has_stopped(history: ArmHistory, study: Study, arm: Arm, line: Sequence[Checkpoint]) -> bool:
    """Say whether a fault has ended an arm's training, or a collapse has where the study asks for that."""
    if history.head().stopped:
        return True
    return study.stops_on_collapse and not arm.parent and collapse_of(history.store, arm, line) is not None


def collapse_of(store: Store, arm: Arm, line: Sequence[Checkpoint]) -> Collapse | None:
    """Return the evidence if an arm has surely collapsed by its newest checkpoint."""
    if not line or not line[-1].evaluated or not find_scored(store, arm, arm.suites[0], line[-1]):
        return None
    points = measurements(store, arm, arm.suites[0], line)
    curve, best = curve_of(points), best_checkpoint(points)
    if best is None or not has_surely_collapsed(curve):
        return None
    return Collapse(steps=[each.step for each, _ in points], scores=curve.score.tolist(), best_step=best.step)
