"""A row's cells, the columns of its question, answer and solution, and the draft that the readers fill from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rlscale.components.core.chats import Message, messages_in
from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.rows import Row, column_key
from rlscale.components.core.settings.schema import Columns

QUESTIONS = (
    *("question", "problem", "prompt", "query", "text", "input", "messages", "conversations", "conversation"),
    *("description", "question_content", "problem_statement", "instruct_prompt", "complete_prompt"),
    "responses_create_params.input",
)
ANSWERS = (
    *("reward_model.ground_truth", "final_answer", "answer", "ground_truth", "gold", "target", "solution"),
    *("answerKey", "correct_answer", "expected_answer"),
)
_TRACES = ("trace", "solution")


class Cells:
    """Finds a row's cells whatever the case and spacing of their names, and notes which columns were used."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.used: list[str] = []
        self._names = _by_key(tuple(row))

    def peek(self, name: str) -> Any:
        """Return a cell, or None. A dot reaches into a mapping."""
        if (own := name if name in self.row else self._names.get(column_key(name))) is not None:
            return self.row[own]
        if "." not in name:
            return None
        outer, _, inner = name.partition(".")
        return Cells(cell).peek(inner) if isinstance(cell := self.peek(outer), dict) else None

    def take(self, *names: str) -> Any:
        """Return the first of these cells that is not empty, and count its column as used."""
        for name in names:
            if (cell := self.peek(name)) is not None and cell != "":
                self.used.append(name if name in self.row else self._names.get(column_key(name), name))
                return cell
        return None

    def column_keys(self) -> list[str]:
        return list(self._names)


@lru_cache(maxsize=256)
def _by_key(names: tuple[str, ...]) -> dict[str, str]:
    return {column_key(str(name)): name for name in names}


@dataclass
class Draft:
    question: str = ""
    history: list[Message] = field(default_factory=list)
    gold: Any = None
    """As the row has it."""
    trace: str = ""
    solutions: list[str] = field(default_factory=list)

    labels: list[str] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)

    visible_tests: list[Any] = field(default_factory=list)
    tests: list[Any] = field(default_factory=list)
    """Python sources, or cases with an input and an output."""
    entry_point: str = ""
    """What the tests' `check` is called with, or the function that cases are given to."""
    starter: str = ""
    """Code that shows the model what to define."""
    stub: str = ""
    prefix: str = ""
    imports: list[str] = field(default_factory=list)
    preparation: list[str] = field(default_factory=list)
    reference: str = ""
    """The program that a warm start learns."""


@dataclass(frozen=True)
class Layout:
    """The names of a data set's columns by their role. A role that none has is empty."""

    question: str
    answer: str
    trace: str = ""
    passed_over: str = ""
    """The column that would have been the answer, if the user had not named another."""


def names_a_problem(cells: list[str], columns: Columns, needs_answer: bool) -> bool:
    keys = {column_key(cell) for cell in cells}

    def has(given: str | None, usual: Sequence[str]) -> bool:
        return any(column_key(name.split(".")[0]) in keys for name in ([given] if given else usual))

    return has(columns.question, QUESTIONS) and (not needs_answer or has(columns.answer, ANSWERS))


def column_names(row: Row, *, with_mappings: bool = False) -> Iterator[str]:
    for name, value in row.items():
        if with_mappings or not isinstance(value, dict):
            yield str(name)
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in column_names(value, with_mappings=with_mappings))


def choose_layout(
    rows: Sequence[Row], columns: Columns, origin: str, *, needs_question: bool, needs_answer: bool, any_gold: bool
) -> Layout:
    """Find the columns from a data set's first rows. With `any_gold`, the answer may be a mapping."""
    present = list(dict.fromkeys(name for row in rows for name in column_names(row)))
    golds = list(dict.fromkeys(name for row in rows for name in column_names(row, with_mappings=any_gold)))
    question = _choose(columns.question, QUESTIONS, present, origin)
    answer = _choose(columns.answer, ANSWERS, golds, origin)
    has_reply = any(chat[-1]["role"] == "assistant" for row in rows if (chat := messages_in(Cells(row).peek(question))))
    if needs_question and not question:
        raise _no_column("question", present, origin)
    if needs_answer and not (answer or has_reply):
        raise _no_column("answer", present, origin)
    usual = _choose(None, ANSWERS[:5], present, origin)
    trace = _choose(columns.trace, _TRACES, present, origin)
    return Layout(question, answer, trace, passed_over="" if usual == answer else usual)


def _no_column(role: str, present: list[str], origin: str) -> UserError:
    fix = f"Set columns.{role} to one of its columns: {', '.join(present[:30])}."
    if role == "answer" and any("test" in name or "output" in name for name in present):
        fix += " If its rows hold a program's tests, set verifier to code."
    return UserError(f"{origin} has no {role} column with a usual name. {fix}")


def _choose(given: str | None, usual: Sequence[str], present: list[str], origin: str) -> str:
    if given in present:
        return str(given)
    by_key = {column_key(name): name for name in present}
    for name in [given] if given else usual:
        if column_key(name) in by_key:
            return by_key[column_key(name)]
    if given:
        raise UserError(f"{origin} has no column '{given}'. {suggest(given, present)}")
    return ""
