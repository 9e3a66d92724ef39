"""What a staged arm reads from its line of checkpoints when it resumes."""

from collections.abc import Sequence
from itertools import pairwise

from rlscale.components.core.arm import Arm
from rlscale.components.core.stages import mixture_of, stages_begun, start_of
from rlscale.components.storage.history import Checkpoint
from rlscale.components.training.batches import Position
from rlscale.components.training.schedule import draw_problems


def reference_checkpoint(arm: Arm, line: Sequence[Checkpoint]) -> Checkpoint | None:
    """Return the checkpoint at which the reference model was last reset, or None if it is the starting model."""
    resets = [start_of(stage) for stage in arm.recipe.stages if stage.reset_reference]
    return next(each for each in line if resets[-1].is_reached_by(each.ledger)) if resets else None


def position_after(arm: Arm, line: Sequence[Checkpoint]) -> Position:
    """Work out the place in the data from the steps' records, for a checkpoint that has no stored state."""
    position = Position(drawn=[0] * len(arm.environments))
    # Which environment gives each problem does not depend on their sizes.
    sizes = [1] * len(arm.environments)
    for parent, checkpoint in pairwise(line):
        begun = stages_begun(arm.recipe, parent.ledger)
        for stage in begun[position.stages_entered :]:
            position.enter(stage)
        count = sum(int(step.metrics["groups_sampled"]) for step in checkpoint.steps)
        weights, before = mixture_of(arm, begun), position.drawn_before_mixture
        position.drawn = draw_problems(arm.seed, sizes, weights, position.drawn, count, before)[1]
        position.batches_made = checkpoint.step
    return position
