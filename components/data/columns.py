"""Finding the question and the answer in a data set's rows."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.problem import Problem
from rlscale.components.core.rows import Row, column_key
from rlscale.components.core.settings.schema import Columns
from rlscale.components.verifiers.markup import last_box

QUESTIONS = ("question", "problem", "prompt", "query", "text", "input")
_PLAIN_ANSWERS = ("final_answer", "answer", "ground_truth", "gold", "target", "solution", "answerKey")
ANSWERS = ("reward_model.ground_truth", *_PLAIN_ANSWERS)
_TRACES = ("trace", "solution")
_ROWS_TO_SEE_COLUMNS = 100


def names_a_problem(cells: list[str], columns: Columns, needs_answer: bool) -> bool:
    keys = {column_key(cell) for cell in cells}
    return all(
        keys & {column_key(name.split(".")[0]) for name in ([given] if given else usual)}
        for given, usual in ((columns.question, QUESTIONS), (columns.answer, ANSWERS))[: 1 + needs_answer]
    )


def to_problems(
    rows: Iterable[Row], columns: Columns, origin: str, needs_answer: bool
) -> Iterator[tuple[Problem, Row]]:
    """Make a problem of each row. A question or answer that is absent, or is not text, comes back empty."""
    rows = iter(rows)
    first = list(islice(rows, _ROWS_TO_SEE_COLUMNS))
    if not first:
        raise UserError(f"{origin} has no rows. Choose a data set with problems in it.")
    present = list(dict.fromkeys(name for row in first for name in _column_names(row)))
    question = _choose("question", columns.question, QUESTIONS, present, origin)
    answer = _choose("answer", columns.answer, ANSWERS, present, origin, required=needs_answer)
    trace = _choose("trace", columns.trace, _TRACES, present, origin, required=False)
    for row in chain(first, rows):
        text, history = _question(cell_at(row, question))
        written = text_of(cell_at(row, answer))
        gold = gold_of(written)
        worked = text_of(cell_at(row, trace)) or written
        yield Problem(text, gold, history, trace="" if worked == gold and not columns.trace else worked), row


def _column_names(row: Row) -> Iterator[str]:
    for name, value in row.items():
        yield from ([f"{name}.{inner}" for inner in _column_names(value)] if isinstance(value, dict) else [name])


def _choose(
    role: str, given: str | None, usual: Sequence[str], present: list[str], origin: str, *, required: bool = True
) -> str:
    if given in present:
        return str(given)
    by_key = {column_key(name): name for name in present}
    for name in [given] if given else usual:
        if column_key(name) in by_key:
            return by_key[column_key(name)]
    if given:
        raise UserError(f"{origin} has no column '{given}'. {suggest(given, present)}")
    if not required:
        return ""
    raise UserError(
        f"{origin} has no {role} column with a usual name. "
        f"Set columns.{role} to one of its columns: {', '.join(present[:30])}."
    )


def cell_at(row: Row, name: str) -> Any:
    if name in row and name:
        return row[name]
    outer, _, inner = name.partition(".")
    return cell_at(row[outer], inner) if isinstance(row.get(outer), dict) else None


def text_of(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return text_of(value[0])
    if isinstance(value, float):
        # Written out in full, since 1e-05 would read as an expression in e.
        return f"{Decimal(repr(value)).normalize():f}" if math.isfinite(value) else ""
    if not isinstance(value, str | int | Decimal):
        return ""
    return str(value).replace("\r\n", "\n").strip().encode("utf-8", "replace").decode()


def _question(value: Any) -> tuple[str, str]:
    """Return the question and any earlier messages, since verl and TRL keep a whole chat in this column."""
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        return text_of(value), ""
    messages = [{"role": text_of(item.get("role")), "content": text_of(item.get("content"))} for item in value]
    question = messages[-1]["content"] if messages[-1]["role"] == "user" else ""
    return question, json.dumps(messages[:-1]) if len(messages) > 1 else ""


def gold_of(answer: str) -> str:
    """Take the final answer from a solution: GSM8K puts it after ####, and MATH in the last box."""
    if (boxed := last_box(answer)) is not None:
        return boxed.strip()
    return answer.rpartition("####")[2].strip()
