"""Grading a file of responses."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rlscale.components.core.errors import UserError
from rlscale.components.core.problem import Problem, Response, Verdict
from rlscale.components.core.rows import Row, by_key, column_key, read_rows
from rlscale.components.data.columns import ANSWERS, QUESTIONS, cell_at, gold_of, text_of
from rlscale.components.verifiers.pool import GradingPool
from rlscale.components.verifiers.verifier import Limits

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


def grade_file(path: Path, verifier_name: str, limits: Limits, workers: int | None, correct_from: float) -> Graded:
    with GradingPool(limits, workers) as pool:
        verifier = pool.verifier(verifier_name)
        found = read_rows(path, lambda cells, _: bool(set(map(column_key, cells)) & set(_RESPONSES)), MAX_GRADED_BYTES)
        rows = [(f"{path}, {where}", by_key(row) | row) for where, row in found]
        if not rows:
            raise UserError(f"{path} has no rows. Give each response a line.")
        responses = [_response(where, row) for where, row in rows]
        labels = [_label(where, row) for where, row in rows]
        read = ((text_of(_first(row, QUESTIONS)), text_of(_first(row, ("gold", *ANSWERS))), row) for _, row in rows)
        problems = list(verifier.complete((Problem(question, gold_of(gold)), row) for question, gold, row in read))
        for (where, _), problem in zip(rows, problems, strict=True):
            if fault := verifier.fault(problem):
                raise UserError(f"{where} has {fault}. Correct the row, or choose another verifier.")
        if verifier.runs_programs:
            verifier.get_ready(limits)
        futures = [
            pool.submit(verifier_name, problem=replace(problem, trace=""), response=response)
            for problem, response in zip(problems, responses, strict=True)
        ]
        grades = [future.result() for future in futures]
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
    )


def _first(row: Row, names: tuple[str, ...]) -> Any:
    return next((cell for name in names if (cell := cell_at(row, name)) is not None), None)


def _response(where: str, row: Row) -> Response:
    cell = _first(row, _RESPONSES)
    if isinstance(cell, dict | list) or not row.keys() & set(_RESPONSES):
        raise UserError(f"{where} has no text under 'response'. Put the model's answer there.")
    return Response(cell if isinstance(cell, str) else text_of(cell), row.get("finish_reason") == "length")


def _label(where: str, row: Row) -> bool | None:
    text = text_of(_first(row, _LABELS)).casefold()
    # `label` is also what some data sets call their answer.
    if text and text not in _TRUTH and _first(row, _LABELS[:2]) is not None:
        raise UserError(f"{where} has the label '{text[:40]}'. Write true or false, or leave it out.")
    return _TRUTH.get(text)
