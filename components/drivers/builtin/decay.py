"""Side branches from a tier's end, over which the learning rate falls. The arm itself goes on from before them."""

import math
from collections.abc import Iterator, Sequence

from rlscale.components.core.arm import Arm
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.recipe import Stage
from rlscale.components.core.settings.schema import Study, Tiers
from rlscale.components.core.stages import stages_begun
from rlscale.components.storage.history import Checkpoint
from rlscale.components.study.ladder import tier_ends


def decay_steps(study: Study, steps: float) -> int:
    return math.ceil(round(study.decay.share * steps, 6)) if study.decay else 0


def decay_branches(study: Study, arm: Arm, line: Sequence[Checkpoint]) -> Iterator[tuple[int, Arm]]:
    """Yield each tier that has ended and is to be decayed, with its branch as an arm that has one more stage."""
    ends = [end.steps for end in tier_ends(study.tiers, line) if end] if study.decay else []
    by_step = {checkpoint.step: checkpoint for checkpoint in line if checkpoint.evaluated and checkpoint.steps}
    for tier in study.decayed_tiers:
        if tier > len(ends) or not (end := by_step.get(ends[tier - 1])):
            continue
        steps = decay_steps(study, end.step)
        stages = [*stages_begun(arm.recipe, end.ledger - end.steps[-1].cost), Stage(at=end.step, decay_steps=steps)]
        branch = arm.model_copy(
            update={
                "name": f"{arm.name}/decay{tier}",
                "recipe": arm.recipe.model_copy(update={"stages": stages}),
                "probes": arm.probes.model_copy(update={"suite": None, "budgets": [], "text": None}),
                # The earlier tiers are listed so that the branch runs on its own tier's hardware.
                "branch_tiers": Tiers.model_construct(unit="steps", budgets=[*ends[: tier - 1], end.step + steps]),
            }
        )
        yield tier, branch.model_copy(update={"id": content_id(branch.identity())})
