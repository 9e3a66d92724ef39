"""An arm: all that one training run and its evaluations need, and the identity that names it."""

from typing import Any

from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Shape
from rlscale.components.core.records import Files, ProblemSet, Record
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.schema import Precision, WarmStart

# Raise these when the same settings would give other weights or samples; old work then stays apart.
TRAINING_VERSION = 1
EVALUATION_VERSION = 1


class LockedModel(Record):
    fingerprint: str
    source: str
    revision: str | None
    """The hub commit; None for a folder or a scratch model."""
    weights: Files | None
    """Only for a scratch model, which exists nowhere else."""
    tokenizer: Files
    shape: Shape
    parameters: int
    context: int | None
    layers: int
    width: int
    vocabulary: int
    cache_width: int
    """Numbers in the KV cache for each token."""
    end_tokens: list[int]
    has_chat_template: bool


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
    strict: tuple[str, str] | None = None
    """A stricter verifier, and its identity."""


class TrainingProblems(GradedProblems):
    weight: float
    screen: SuiteProblems | None = None
    """The base model's evaluation on these problems, which the difficulty filter reads."""
    drop: list[str] = []

    def identity(self) -> dict[str, Any]:
        screening = {"filter": [self.screen.samples, sorted(self.drop)]} if self.screen else {}
        return super().identity() | screening


class ArmProbes(Record):
    suite: SuiteProblems | None
    """Many samples of the main suite's first problems. The first few of each are cut at the budgets."""
    budgets: list[int]
    budget_samples: int
    force: str
    answer_tokens: int
    text: ProblemSet | None


class Arm(Record):
    id: str
    name: str
    model_name: str
    model: LockedModel
    recipe: Recipe
    seed: int
    precision: Precision
    warm_start: WarmStart | None
    plugins: dict[str, str]
    """For each part of the recipe that is the user's own, the identity of its source."""
    environments: list[TrainingProblems]
    suites: list[SuiteProblems]
    """The first is the main one."""
    probes: ArmProbes

    @property
    def name_without_seed(self) -> str:
        """The model's and the recipe's names, which the arm's other seeds share."""
        return self.name.rpartition("/")[0]

    @property
    def start_id(self) -> str:
        """Names the weights that RL starts from."""
        if self.warm_start is None:
            return self.model.fingerprint
        data = [
            [each.problems.fingerprint, share] for each, share in zip(self.environments, self._shares(), strict=True)
        ]
        return content_id(
            [TRAINING_VERSION, self.model.fingerprint, self.warm_start.model_dump(), data, self.precision]
        )

    def identity(self) -> dict[str, Any]:
        """All that changes an arm's training, and nothing else.

        Settings at their defaults stay out, so that a new one does not start every stored arm again.
        """
        return {
            "training_version": TRAINING_VERSION,
            "model": self.start_id,
            "end_tokens": self.model.end_tokens,
            "environments": [
                {**each.identity(), "share": share}
                for each, share in zip(self.environments, self._shares(), strict=True)
            ],
            "recipe": self.recipe.model_dump(exclude={"name", "algorithm"}, exclude_defaults=True) | self.plugins,
            "seed": self.seed,
            "precision": self.precision,
        }

    def _shares(self) -> list[float]:
        total = sum(environment.weight for environment in self.environments)
        return [round(environment.weight / total, 12) for environment in self.environments]


def suite_id(suite: SuiteProblems, arm: Arm) -> str:
    precision = arm.precision + ", float32 head" * (arm.recipe.fp32_head and arm.precision != "float32")
    sampling = [suite.samples, suite.temperature, suite.max_new_tokens, precision]
    return content_id([EVALUATION_VERSION, suite.identity(), sampling])
