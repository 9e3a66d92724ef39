"""Grading a file of responses outside a study."""

from collections import Counter
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rlscale.components.core.errors import UserError
from rlscale.components.core.plugins import anchor_plugin, is_plugin
from rlscale.components.core.problem import Response, Verdict
from rlscale.components.core.rows import Row, column_key, read_rows, structured, text_of
from rlscale.components.core.settings.fields import explain
from rlscale.components.core.settings.grading import Grading
from rlscale.components.data.readers.columns import Cells
from rlscale.components.data.readers.problems import RowReader
from rlscale.components.verifiers.pool import GradingPool, limits_of

MAX_GRADED_BYTES = 500_000_000
_RESPONSES = ("response", "completion")
_LABELS = ("correct", "is_correct", "label")
_TRUTH = dict.fromkeys(("true", "1", "yes", "correct"), True) | dict.fromkeys(("false", "0", "no", "wrong"), False)


class Graded(BaseModel):
    verdicts: list[Verdict]
    rewards: list[float]
    counts: dict[str, int]
    labelled: int
    false_accepts: list[int]
    """Positions in `verdicts`."""
    false_rejects: list[int]
    warnings: list[str]
    logged: dict[str, float] = {}
    """What a reward function gave to TRL's `log_metric`."""
    extra: list[dict[str, str]] = []
    """For each row, what it gave to `log_extra`. Empty if it gave nothing."""


def grade(
    file: str | Path,
    verifier: str,
    *,
    seconds: float = 10.0,
    workers: int | None = None,
    correct_from: float = 1.0,
    sandbox: bool = True,
    encoding: str | None = None,
) -> Graded:
    """Grade a file of responses with the code that training uses, and check the verifier against any labels.

    Args:
        file: Rows with `response`, and either `gold` or the columns of HumanEval or MBPP.
        verifier: A name such as math, code or choice, or your own as FILE.py:FUNCTION.
        seconds: The time limit for one response.
        workers: How many processes grade. By default there is one for each core.
        correct_from: The lowest reward that counts as correct.
        sandbox: Run model-written code in a sandbox. With --no-sandbox it has your own rights.
        encoding: The file's encoding, such as cp1250. By default it is worked out from the file.
    """
    try:
        settings = Grading(seconds=seconds, workers=workers, sandbox=sandbox)
    except ValidationError as error:
        raise UserError(explain(error, Grading)) from error
    reference = anchor_plugin(verifier, Path.cwd()) if is_plugin(verifier) else verifier
    path, limits = Path(file).expanduser(), limits_of(settings)
    with GradingPool(limits, settings.workers) as pool:
        grader = pool.verifier(reference)
        found = read_rows(path, _is_header, MAX_GRADED_BYTES, encoding=encoding)
        rows = [
            (f"{path}, {where}", {column_key(name): cell for name, cell in row.items()} | row) for where, row in found
        ]
        if not rows:
            raise UserError(f"{path} has no rows. Give each response a line.")
        responses = [_response(where, row) for where, row in rows]
        labels = [_label(where, row) for where, row in rows]
        problems = list(RowReader([grader]).each_row(row for _, row in rows))
        for (where, _), problem in zip(rows, problems, strict=True):
            if fault := grader.fault(problem):
                raise UserError(f"{where} has {fault}. Correct the row, or choose another verifier.")
        if grader.asks_for_tokens and not any(response.tokens for response in responses):
            raise UserError(f"{reference} takes completion_ids, and {path} has none. Add a column of that name.")
        if grader.runs_programs:
            grader.get_ready(limits)
        grades = pool.grade_all(reference, list(zip(problems, responses, strict=True)))
    verdicts = [grade.verdict(correct_from) for grade in grades]
    outcomes = list(enumerate(zip(labels, verdicts, strict=True)))
    return Graded(
        verdicts=verdicts,
        rewards=[grade.reward for grade in grades],
        counts={name: verdicts.count(name) for name in ("correct", "wrong", "timeout", "error")},
        labelled=sum(label is not None for label in labels),
        false_accepts=[index for index, (label, verdict) in outcomes if label is False and verdict == "correct"],
        false_rejects=[index for index, (label, verdict) in outcomes if label and verdict != "correct"],
        warnings=[f"{count} x {cause}" for cause, count in Counter(g.cause for g in grades if g.cause).most_common(5)],
        logged=grades[0].metrics,
        extra=[grade.extra for grade in grades] if any(grade.extra for grade in grades) else [],
    )


def _is_header(cells: list[str], _: list[list[str]]) -> bool:
    return any(column_key(cell) in _RESPONSES for cell in cells)


def _first(row: Row, names: tuple[str, ...]) -> Any:
    return next((cell for name in names if (cell := Cells(row).peek(name)) is not None), None)


def _response(where: str, row: Row) -> Response:
    cell = _first(row, _RESPONSES)
    if isinstance(cell, dict | list) or not row.keys() & set(_RESPONSES):
        raise UserError(f"{where} has no text under 'response'. Put the model's answer there.")
    tokens = structured(_first(row, ("completion_ids", "tokens")))
    tokens = tuple(tokens) if isinstance(tokens, list) and all(isinstance(each, int) for each in tokens) else ()
    return Response(cell if isinstance(cell, str) else text_of(cell), row.get("finish_reason") == "length", tokens)


def _label(where: str, row: Row) -> bool | None:
    text = text_of(_first(row, _LABELS)).casefold()
    # `label` is also what some data sets call their answer.
    if text and text not in _TRUTH and _first(row, _LABELS[:2]) is not None:
        raise UserError(f"{where} has the label '{text[:40]}'. Write true or false, or leave it out.")
    return _TRUTH.get(text)
