"""What a rollout is asked for, and what it gives back."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from rlscale.components.core.arm import GradedProblems
from rlscale.components.core.episode import Ending, Episode
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.problem import Grade, Problem, Progress, Response, Verdict
from rlscale.components.sampling.sampler import Request
from rlscale.components.verifiers.markup import open_thinking

_TOKENS_TO_SEE_A_TAG = 16


@dataclass(frozen=True)
class Assignment:
    """A problem to roll out, with the environment or suite that grades it."""

    problem: Problem
    source: GradedProblems
    request: Request
    begun: tuple[int, ...] = ()
    """The last tokens of the request's prompt, if the verifier is to read them as the start of the response."""
    environment_seed: int = 0
    """It is one for the whole group, so that an environment which draws its own problem gives them all the same."""


@dataclass(frozen=True)
class Interruption:
    """Thinking that is still going on after this many tokens is ended for the model, with this text."""

    after: int
    text: str


@dataclass(frozen=True)
class Conditions:
    """What all the episodes of one rollout have in common."""

    max_new_tokens: int
    temperature: float
    interruption: Interruption | None
    progress: Progress


@dataclass
class Course:
    """How an agent's episode went."""

    turns: int = 0
    calls: int = 0
    failed_calls: int = 0
    """Those that were malformed, or whose tool raised."""
    tool_seconds: float = 0.0
    ending: Ending = "answer"
    failure: Grade | None = None
    """The episode's grade, if its environment crashed or a tool ran out of time."""


@dataclass(frozen=True)
class Played:
    """An episode, with the grades that it has so far and those that are on their way, by verifier."""

    episode: Episode
    response: Response
    grades: dict[str, Grade] = field(default_factory=dict)
    pending: dict[str, Future[Grade]] = field(default_factory=dict)
    course: Course | None = None


@dataclass(frozen=True)
class Group:
    """The episodes of one assignment, with the response and the grade of each."""

    assignment: Assignment
    episodes: list[Episode]
    responses: list[Response]
    grades: list[Grade]
    courses: list[Course]
    """Empty unless the model has tools."""
    usage: Ledger
    """What its tools and judges used."""

    @property
    def verdicts(self) -> list[Verdict]:
        return [grade.verdict(self.assignment.source.correct_from) for grade in self.grades]

    @property
    def counted(self) -> list[Episode]:
        """The episodes that are not left out."""
        return [each for each, grade in zip(self.episodes, self.grades, strict=True) if grade.failure != "left out"]


@dataclass(frozen=True)
class Wording:
    """Turns tokens into the text that verifiers read, and the text that a model is made to say into tokens."""

    tokenizer: Any

    def opening(self, prompt: list[int]) -> str:
        """Return the thinking tag that a chat template put at the prompt's end, which a verifier must see too."""
        ending = self.decode(prompt[-_TOKENS_TO_SEE_A_TAG:]).rstrip()
        return tags[0] if (tags := open_thinking(ending)) and ending.endswith(tags[0]) else ""

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: list[int]) -> str:
        # Special tokens stay: some models mark the end of their thinking with one.
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
