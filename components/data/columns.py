"""From a data set's rows to problems."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from rlscale.components.config.schema import Columns
from rlscale.components.environments.boxed import last_box
from rlscale.components.environments.problem import Problem
from rlscale.components.errors import UserError, suggest
from rlscale.components.tables.rows import Row, column_key

_QUESTIONS = ("question", "problem", "prompt", "query", "input")
_ANSWERS = ("reward_model.ground_truth", "final_answer", "answer", "ground_truth", "gold", "target", "solution")
_ROWS_TO_SEE_COLUMNS = 100


def names_a_problem(cells: list[str], columns: Columns) -> bool:
    keys = {column_key(cell) for cell in cells}
    return all(
        keys & {column_key(name.split(".")[0]) for name in ([given] if given else usual)}
        for given, usual in ((columns.question, _QUESTIONS), (columns.answer, _ANSWERS))
    )


def to_problems(rows: Iterable[Row], columns: Columns, origin: str) -> Iterator[Problem]:
    """One problem a row. A question or answer that is absent or not text comes back empty."""
    rows = iter(rows)
    first = list(islice(rows, _ROWS_TO_SEE_COLUMNS))
    if not first:
        raise UserError(f"{origin} has no rows. Choose a data set with problems in it.")
    present = list(dict.fromkeys(name for row in first for name in _column_names(row)))
    question = _choose("question", columns.question, _QUESTIONS, present, origin)
    answer = _choose("answer", columns.answer, _ANSWERS, present, origin)
    for row in chain(first, rows):
        text, history = _question(_cell(row, question))
        yield Problem(text, _gold(_text(_cell(row, answer))), history)


def _column_names(row: Row) -> Iterator[str]:
    for name, value in row.items():
        yield from ([f"{name}.{inner}" for inner in _column_names(value)] if isinstance(value, dict) else [name])


def _choose(role: str, given: str | None, usual: Sequence[str], present: list[str], origin: str) -> str:
    if given in present:
        return str(given)
    by_key = {column_key(name): name for name in present}
    for name in [given] if given else usual:
        if column_key(name) in by_key:
            return by_key[column_key(name)]
    if given:
        raise UserError(f"{origin} has no column '{given}'. {suggest(given, present)}")
    raise UserError(
        f"{origin} has no {role} column with a usual name. "
        f"Set columns.{role} to one of its columns: {', '.join(present[:30])}."
    )


def _cell(row: Row, name: str) -> Any:
    if name in row:
        return row[name]
    outer, _, inner = name.partition(".")
    return _cell(row[outer], inner) if isinstance(row.get(outer), dict) else None


def _text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _text(value[0])
    if isinstance(value, float):
        # Written out in full, since 1e-05 would read as an expression in e.
        return f"{Decimal(repr(value)).normalize():f}" if math.isfinite(value) else ""
    if not isinstance(value, str | int | Decimal):
        return ""
    return str(value).replace("\r\n", "\n").strip().encode("utf-8", "replace").decode()


def _question(value: Any) -> tuple[str, str]:
    """verl and TRL keep a list of chat messages here; the last is the question."""
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        return _text(value), ""
    messages = [{"role": _text(item.get("role")), "content": _text(item.get("content"))} for item in value]
    question = messages[-1]["content"] if messages[-1]["role"] == "user" else ""
    return question, json.dumps(messages[:-1]) if len(messages) > 1 else ""


def _gold(answer: str) -> str:
    """GSM8K puts the final answer after ####, and MATH in the solution's last box."""
    if (boxed := last_box(answer)) is not None:
        return boxed.strip()
    return answer.rpartition("####")[2].strip()
