"""An arm: all that one training run and its evaluations need, and the identity that names it."""

from typing import Any

from rlscale.components.config.schema import Precision, Recipe
from rlscale.components.data.sets import ProblemSet
from rlscale.components.hashing import content_id
from rlscale.components.models.locking import LockedModel
from rlscale.components.storage.store import Record

# Raise these when the same settings would give other weights or samples; old work then stays apart.
TRAINING_VERSION = 1
EVALUATION_VERSION = 1


class GradedProblems(Record):
    name: str
    problems: ProblemSet
    verifier: str
    verifier_id: str
    correct_from: float

    def identity(self) -> dict[str, Any]:
        return {"data": self.problems.fingerprint, "verifier": self.verifier_id, "correct_from": self.correct_from}


class SuiteProblems(GradedProblems):
    samples: int
    temperature: float
    max_new_tokens: int
    chance: float = 0.0


class TrainingProblems(GradedProblems):
    weight: float
    screen: SuiteProblems | None = None
    """The base model's evaluation on these problems, which the difficulty filter reads."""
    drop: list[str] = []

    def identity(self) -> dict[str, Any]:
        screening = {"filter": [self.screen.samples, sorted(self.drop)]} if self.screen else {}
        return super().identity() | screening


class Arm(Record):
    id: str
    name: str
    model_name: str
    model: LockedModel
    recipe: Recipe
    seed: int
    precision: Precision
    environments: list[TrainingProblems]
    suites: list[SuiteProblems]
    """The first is the main one."""


def arm_identity(
    model: LockedModel, recipe: Recipe, seed: int, precision: Precision, environments: list[TrainingProblems]
) -> dict[str, Any]:
    """All that changes an arm's training, and nothing else.

    A new recipe field must stay out while it has its neutral value, or every stored arm would start again.
    """
    total = sum(environment.weight for environment in environments)
    return {
        "training_version": TRAINING_VERSION,
        "model": model.fingerprint,
        "end_tokens": model.end_tokens,
        "environments": [{**each.identity(), "share": round(each.weight / total, 12)} for each in environments],
        "recipe": recipe.model_dump(exclude={"name"}),
        "seed": seed,
        "precision": precision,
    }


def suite_id(suite: SuiteProblems, precision: Precision) -> str:
    sampling = [suite.samples, suite.temperature, suite.max_new_tokens, precision]
    return content_id([EVALUATION_VERSION, suite.identity(), sampling])
