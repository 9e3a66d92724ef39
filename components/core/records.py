"""The base of every stored record, and the records that name stored files."""

import base64
import struct
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

_MOST_FLOATS_AS_TEXT = 10_000


def _packed(values: list[float]) -> list[float] | str:
    if len(values) <= _MOST_FLOATS_AS_TEXT:
        return values
    return base64.b64encode(struct.pack(f"<{len(values)}d", *values)).decode()


def _unpacked(stored: Any) -> Any:
    if not isinstance(stored, str):
        return stored
    data = base64.b64decode(stored)
    return struct.unpack(f"<{len(data) // 8}d", data)


PackedFloats = Annotated[list[float], BeforeValidator(_unpacked), PlainSerializer(_packed, when_used="json")]
"""A long list is stored as little-endian doubles in base64, since digits take ten times as long to write and read."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Files(Record):
    """An immutable folder in the store, and the SHA-256 of each file in it."""

    prefix: str
    sha256: dict[str, str]


class Dropped(Record):
    reason: str
    count: int
    example: str


class Reading(Record):
    """How a data set's rows were understood."""

    readers: list[str]
    question: str
    answer: str
    used: list[str]
    ignored_tests: list[str]
    """The columns that are named like tests, and that no verifier runs."""
    in_prompt: list[str]
    """The prompt's placeholders that columns fill."""
    columns: list[str]


class ProblemSet(Record):
    """A stored table of problems. One that has prompts is ready for one model."""

    fingerprint: str
    count: int
    files: Files
    dropped: list[Dropped]
    """What was left out in making this set from the one before it."""
    flagged: list[Dropped] = []
    """What was kept, and deserves a look."""
    longest_prompt: int = 0
    mean_prompt: float = 0.0
