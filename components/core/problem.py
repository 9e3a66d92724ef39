"""A problem, a response to it, and what grading the response can end in."""

import hashlib
import json
import unicodedata
from dataclasses import dataclass, field
from typing import Any, Literal

from rlscale.components.core.errors import first_line

Failure = Literal["timeout", "error", "left out"]
"""A timeout or an error scores 0. A sample that is left out counts neither for nor against the model."""
Verdict = Literal["correct", "wrong"] | Failure


@dataclass(frozen=True, slots=True)
class Problem:
    question: str
    answer: str
    history: str = ""
    """Chat messages that come before the question, as JSON."""
    details: str = ""
    """What else its verifier needs, such as tests, as a JSON object."""
    trace: str = ""
    """A worked solution, for a warm start."""
    context: str = ""
    """What tells it from other problems with this question, such as the columns in its prompt, as a JSON object."""
    solutions: tuple[str, ...] = field(default=(), compare=False)
    """Its row's own solutions, by which `plan` checks the verifier. They are not stored with it."""

    @property
    def id(self) -> str:
        """Identify the question in its context, ignoring the question's case and spacing."""
        words = unicodedata.normalize("NFC", self.question).casefold().split()
        return hashlib.sha256((" ".join(words) + self.context).encode()).hexdigest()[:20]

    @property
    def prompt_columns(self) -> dict[str, str]:
        return dict(json.loads(self.context).get("columns", {})) if self.context else {}

    @property
    def worked_solutions(self) -> list[str]:
        if self.solutions:
            return list(self.solutions)
        return [self.trace] if self.trace else []

    @property
    def facts(self) -> dict[str, Any]:
        return dict(json.loads(self.details or "{}"))


@dataclass(frozen=True, slots=True)
class Response:
    text: str
    cut_off: bool = False
    tokens: tuple[int, ...] = ()
    plain_text: str | None = None
    """The tokens alone, decoded without the special ones, which is what TRL gives a reward function."""
    conversation: str = ""
    """For an agent, its turns and the tools' results, as chat messages in JSON. `text` is then its final answer."""
    observation: str = ""
    """What the environment's reset added to the question."""


@dataclass(frozen=True, slots=True)
class Progress:
    """How far training has come, under the names that TRL's `trainer_state` has for it."""

    global_step: int = 0
    epoch: float = 0.0
    max_steps: int | None = 1
    """None if the study's tiers are not in steps."""


Answered = tuple[Problem, Response]


@dataclass(frozen=True, slots=True)
class Grade:
    reward: float
    answer: str | None = None
    """The final answer in a standard form, for majority votes. None if the response gives none."""
    failure: Failure | None = None
    cause: str = ""
    applies: bool = True
    """False if the reward function returned None, which says that the sample is not for it to judge."""
    score: float | None = None
    """Where several verifiers make up the reward, that of the one which decides correctness."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Each verifier's own reward, and what reward functions logged."""
    extra: dict[str, str] = field(default_factory=dict)
    """What reward functions logged about this sample."""
    judge_cost: dict[str, float] = field(default_factory=dict)
    """What judges were paid for this grade, under the ledger's names."""

    @classmethod
    def of_error(cls, error: Exception) -> "Grade":
        return cls(0.0, failure="error", cause=f"{type(error).__name__}: {first_line(error)[:300]}")

    def verdict(self, correct_from: float = 1.0) -> Verdict:
        score = self.reward if self.score is None else self.score
        return self.failure or ("correct" if self.applies and score >= correct_from else "wrong")
