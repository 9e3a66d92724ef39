"""An arm: all that one training run and its evaluations need, and the identity that names it."""

from typing import Any

from rlscale.components.core.agent import Agent
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Shape
from rlscale.components.core.records import Files, ProblemSet, Record
from rlscale.components.core.settings.fields import optional
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.schema import Precision, Tiers, WarmStart

# Raise these when the same settings would give other weights or samples; old work then stays apart.
TRAINING_VERSION = 1
EVALUATION_VERSION = 1


class Adapter(Record):
    """A PEFT adapter that is merged into a model before RL starts."""

    files: Files
    base_fingerprint: str


class LockedModel(Record):
    """A model as the first run found it. Later runs use this, even if the hub has moved on."""

    fingerprint: str
    source: str
    revision: str | None
    """The commit on the hub, or None for a folder or a scratch model."""
    weights: Files | None
    """Only a scratch model has its weights in the store, since it exists nowhere else."""
    tokenizer: Files
    shape: Shape
    parameters: int
    context: int | None
    layers: int
    width: int
    vocabulary: int
    cache_width: int
    """How many numbers the KV cache holds for each token."""
    end_tokens: list[int]
    has_chat_template: bool
    adapter: Adapter | None = optional(None)
    turn_end: int | None = optional(None)
    """The token with which the chat template ends a turn, if the configs leave it out. It is among `end_tokens`."""
    thinking_tags: list[str] = optional([])
    """The less common tags of thinking that the model or its prompts use."""

    @property
    def stored_weights(self) -> list[Files | None]:
        """The parts of the model that only the store has."""
        return [self.weights, self.adapter.files if self.adapter else None]

    def quirks(self) -> dict[str, Any]:
        """Return what changes this model's samples or their rewards, and does not apply to most models."""
        return self.model_dump(include={"turn_end", "thinking_tags"})


class Term(Record):
    """One of several verifiers whose weighted sum is the reward."""

    name: str
    identity: str
    weight: float
    score: bool


class GradedProblems(Record):
    name: str
    problems: ProblemSet
    verifier: str
    verifier_id: str
    correct_from: float
    terms: list[Term] = optional([])
    """Empty if the reward is that of `verifier` alone."""
    max_steps: int | None = optional(None)
    """What TRL's reward functions are told is the run's length."""
    agent: Agent | None = optional(None)
    """None if the model has no tools, so that each episode is one turn."""

    @property
    def verifiers(self) -> list[str]:
        return [term.name for term in self.terms] or [self.verifier]

    def identity(self) -> dict[str, Any]:
        terms = {"rewards": [term.model_dump(exclude={"name"}) for term in self.terms]} if self.terms else {}
        graded = {"data": self.problems.fingerprint, "verifier": self.verifier_id, "correct_from": self.correct_from}
        return graded | terms | ({"agent": self.agent.identity()} if self.agent else {})

    @property
    def has_state(self) -> bool:
        return bool(self.agent and self.agent.toolbox.settings.has_state)

    @property
    def longest_prompt(self) -> int:
        """The most tokens that a prompt can have, with all that an environment's reset may add."""
        return self.problems.longest_prompt + (self.agent.most_added_to_prompt if self.agent else 0)


class SuiteProblems(GradedProblems):
    samples: int
    temperature: float
    max_new_tokens: int
    chance: float = 0.0
    strict: tuple[str, str] | None = None
    """The name and identity of a stricter verifier, which shows reward hacking."""
    top_p: float = optional(1.0)
    top_k: int = optional(0)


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
    fewer_turns: list[SuiteProblems] = optional([])
    """For an agent, the main suite with each limit on turns, in rising order and ending with its own."""
    fewer_tokens: list[SuiteProblems] = optional([])
    """Likewise with each limit on tokens, in place of `budgets`, since an agent's episode cannot be cut afterwards."""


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
    """The identity of the source of each part of the recipe that the user wrote, or of what its command depends on."""
    environments: list[TrainingProblems]
    suites: list[SuiteProblems]
    """The first is the main suite."""
    probes: ArmProbes
    driver: str = "builtin"
    """The name of what advances it."""
    folder: str | None = None
    """Where another trainer writes its checkpoints."""
    parent: str | None = None
    """The id of the arm that it branches from."""
    tiers: Tiers | None = None
    """Its own, if it does not climb the study's."""

    @property
    def name_without_seed(self) -> str:
        """The model's and the recipe's names, which the arm's other seeds share."""
        return self.name.rpartition("/")[0]

    @property
    def limited_suites(self) -> list[SuiteProblems]:
        """The suites of an agent's probes, without any that is the same work as another or as the main suite."""
        if not (suites := self.probes.fewer_turns + self.probes.fewer_tokens):
            return []
        main = suite_id(self.suites[0], self)
        return list({name: each for each in suites if (name := suite_id(each, self)) != main}.values())

    @property
    def start_id(self) -> str:
        """Identify the weights that RL starts from, which are the base model's or its warm start's."""
        if self.warm_start is None:
            return self.model.fingerprint
        data = [
            [each.problems.fingerprint, share] for each, share in zip(self.environments, self._shares(), strict=True)
        ]
        inputs = [TRAINING_VERSION, self.model.fingerprint, self.warm_start.model_dump(), data, self.precision]
        return content_id(inputs + ([] if self.model.turn_end is None else [self.model.turn_end]))

    def identity(self) -> dict[str, Any]:
        """Return everything that changes the arm's training, and nothing else.

        Settings at their defaults are left out, so that adding a setting does not start every stored arm again.
        """
        # A cap of 0 trains as no cap does.
        recipe = self.recipe.model_copy(update={"importance_cap": self.recipe.importance_cap or None})
        return {
            "training_version": TRAINING_VERSION,
            "model": self.start_id,
            "end_tokens": self.model.end_tokens,
            "environments": [
                {**each.identity(), "share": share}
                for each, share in zip(self.environments, self._shares(), strict=True)
            ],
            "recipe": recipe.model_dump(exclude={"name", "algorithm", "working_folder"}, exclude_defaults=True)
            | self.plugins,
            "seed": self.seed,
            "precision": self.precision,
            **self.model.quirks(),
        }

    def _shares(self) -> list[float]:
        total = sum(environment.weight for environment in self.environments)
        return [round(environment.weight / total, 12) for environment in self.environments]


def suite_id(suite: SuiteProblems, arm: Arm) -> str:
    """Identify a suite's problems, verifier and sampling. With a weights id, this names an evaluation."""
    precision = arm.precision + ", float32 head" * (arm.recipe.fp32_head and arm.precision != "float32")
    sampling = [suite.samples, suite.temperature, suite.max_new_tokens, precision]
    unusual = suite.model_dump(include={"top_p", "top_k"}) | arm.model.quirks()
    return content_id([EVALUATION_VERSION, suite.identity() | unusual, sampling])
