"""Which of a recipe's stages have begun, and how far two arms train alike."""

import math
from collections.abc import Sequence
from statistics import fmean

from rlscale.components.core.arm import Arm
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Budget, Ledger
from rlscale.components.core.settings.recipe import Recipe, Stage


def start_of(stage: Stage) -> Budget:
    return Budget(stage.unit, stage.at)


def stages_begun(recipe: Recipe, ledger: Ledger) -> list[Stage]:
    """Return the stages that hold for the step after this ledger."""
    return [stage for stage in recipe.stages if start_of(stage).is_reached_by(ledger)]


def in_stage(arm: Arm, ledger: Ledger) -> Arm:
    """Return the arm with the recipe that the step after this ledger trains with, and only the stages so far."""
    if not arm.recipe.stages:
        return arm
    return arm.model_copy(update={"recipe": arm.recipe.after(stages_begun(arm.recipe, ledger))})


def mixture_of(arm: Arm, begun: Sequence[Stage]) -> list[float]:
    """Return each environment's weight once some stages have begun."""
    weights = {environment.name: environment.weight for environment in arm.environments}
    for stage in begun:
        weights |= stage.mixture
    return list(weights.values())


def mean_prompt(arm: Arm, recipe: Recipe) -> int:
    """Return the mean length of the training prompts, for a recipe as it stands in some stage."""
    return math.ceil(fmean([each.problems.mean_prompt for each in arm.environments], mixture_of(arm, recipe.stages)))


def trunk_id(arm: Arm) -> str:
    """Identify an arm without its stages. Arms that share this train alike for as long as their stages agree."""
    if not arm.recipe.stages:
        return arm.id
    return content_id(arm.model_copy(update={"recipe": arm.recipe.model_copy(update={"stages": []})}).identity())
