"""A problem, and what grading an answer to it can end in."""

import hashlib
import unicodedata
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["correct", "wrong", "timeout", "error"]


@dataclass(frozen=True, slots=True)
class Problem:
    question: str
    answer: str
    history: str = ""
    """Chat messages that come before the question, as JSON."""

    @property
    def id(self) -> str:
        """The same for questions that differ only in case or spacing."""
        words = unicodedata.normalize("NFC", self.question).casefold().split()
        return hashlib.sha256(" ".join(words).encode()).hexdigest()[:20]
