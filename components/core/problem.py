"""A problem, a response to it, and what grading the response can end in."""

import hashlib
import json
import unicodedata
from dataclasses import dataclass
from typing import Any, Literal

from rlscale.components.core.errors import first_line

Failure = Literal["timeout", "error"]
Verdict = Literal["correct", "wrong", "timeout", "error"]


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

    @property
    def id(self) -> str:
        """Identify the question, ignoring its case and spacing."""
        words = unicodedata.normalize("NFC", self.question).casefold().split()
        return hashlib.sha256(" ".join(words).encode()).hexdigest()[:20]

    @property
    def facts(self) -> dict[str, Any]:
        return dict(json.loads(self.details or "{}"))


@dataclass(frozen=True, slots=True)
class Response:
    text: str
    cut_off: bool = False
    tokens: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Grade:
    reward: float
    answer: str | None = None
    """The final answer in a standard form, for majority votes. None if the response gives none."""
    failure: Failure | None = None
    cause: str = ""

    @classmethod
    def of_error(cls, error: Exception) -> "Grade":
        return cls(0.0, failure="error", cause=f"{type(error).__name__}: {first_line(error)[:300]}")

    def verdict(self, correct_from: float = 1.0) -> Verdict:
        return self.failure or ("correct" if self.reward >= correct_from else "wrong")
