"""Samples to show: the same problems before and after training."""

from typing import Any

from rlscale.components.evaluation.records import first_samples
from rlscale.components.storage.arms import ArmHistory
from rlscale.components.storage.store import Store
from rlscale.components.study.arm import Arm
from rlscale.components.study.curves import measurements

SAMPLE_FIELDS = ("step", "question", "gold", "response", "verdict", "finish_reason")


def sample_rows(store: Store, arm: Arm, problems: int) -> list[dict[str, Any]]:
    """Not picked by outcome: the first sample of the main suite's first problems, at the first and last step."""
    points = measurements(store, arm, arm.suites[0], ArmHistory(store, arm.id).checkpoints())
    by_checkpoint = [
        [{**row, "step": checkpoint.step} for row in first_samples(store, evaluation, problems)]
        for checkpoint, evaluation in points[:1] + points[1:][-1:]
    ]
    return [{name: row[name] for name in SAMPLE_FIELDS} for rows in zip(*by_checkpoint, strict=True) for row in rows]
