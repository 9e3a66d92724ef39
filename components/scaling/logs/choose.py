"""Guessing from their names which columns are the compute and the score."""

import re
import shlex

import numpy as np

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.curve import MIN_POINTS
from rlscale.components.scaling.logs.numbers import is_numeric
from rlscale.components.scaling.logs.table import Table

# Best first. Each must match the whole name.
_COMPUTE = (
    "compute",
    "(total |training )?flops?",
    "(gpu|device) hours",
    "(global )?steps?",
    "(.* )?(steps?|iterations?|iter)",
    "(num |total )?tokens",
    "relative time.*|hours|elapsed.*|runtime",
    "epochs?|episodes?|x",
)
_HELD_OUT = r"(?=.*\b(val|valid|validation|eval|test)\b)"
_RIGHT = r"acc|accuracy|correct|correctness|pass|success|solved"
_SCORE = (
    "score",
    rf"{_HELD_OUT}.*\b({_RIGHT}|scores?|rewards?)\b.*",
    rf".*\b({_RIGHT})\b.*",
    r".*\b(scores?|rewards?)\b.*",
    "value|y",
)
_NOT_A_SCORE = re.compile(
    r"\b(min|max|std|var|low|high|best|worst|aux|format|time|timing|seconds|loss|length|frac|steps?|num|count)\b"
)
_MOST_LISTED = 12


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def compute_rank(name: str) -> int | None:
    # In a W&B export, "run - metric" columns belong to one run; the shared axis has no run.
    return None if " - " in name else _rank(_words(name), _COMPUTE)


def score_rank(name: str) -> int | None:
    metric = _words(name.rpartition(" - ")[2])
    return None if _NOT_A_SCORE.search(metric) else _rank(metric, _SCORE)


def _rank(words: str, patterns: tuple[str, ...]) -> int | None:
    return next((rank for rank, pattern in enumerate(patterns) if re.fullmatch(pattern, words)), None)


def choose_score(table: Table, x: str | None) -> str:
    numeric = [name for name, column in table.columns.items() if name != x and is_numeric(column)]
    ranks = {name: rank for name in numeric if (rank := score_rank(name)) is not None}
    if not ranks:
        rest = [name for name in numeric if compute_rank(name) is None and not name.endswith(("__MIN", "__MAX"))]
        # With no telling names, two columns are read as x and y.
        two_unnamed = x is None and len(numeric) == len(rest) == 2
        return _only(table, rest[1:] if two_unnamed else rest or numeric, "score", "--y")
    # A score logged once or twice, such as verl's first validation, is not the curve.
    long_enough = [name for name in ranks if len(table.columns[name].rows) >= MIN_POINTS] or list(ranks)
    best = min(ranks[name] for name in long_enough)
    return _only(table, [name for name in long_enough if ranks[name] == best], "score", "--y")


def choose_compute(table: Table, y: str) -> str:
    rows = table.columns[y].rows
    numeric = [name for name, column in table.columns.items() if name != y and is_numeric(column)]
    beside = [name for name in numeric if np.isin(rows, table.columns[name].rows, assume_unique=True).mean() > 0.5]
    ranks = {name: rank for name in beside if (rank := compute_rank(name)) is not None}
    return min(ranks, key=ranks.__getitem__) if ranks else _only(table, beside, "compute", "--x")


def _only(table: Table, names: list[str], role: str, flag: str) -> str:
    if not names:
        present = ", ".join(list(table.columns)[:30])
        raise UserError(f"{table.origin} has no column of numbers for the {role}. Its columns are: {present}.")
    first = table.columns[names[0]]
    copies = (table.columns[name] for name in names[1:])
    if all(np.array_equal(c.rows, first.rows) and c.cells.tolist() == first.cells.tolist() for c in copies):
        return names[0]
    options = "".join(f"\n  {flag} {shlex.quote(name)}" for name in names[:_MOST_LISTED])
    more = f"\n  and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    raise UserError(f"{table.origin} has several columns that could be the {role}. Choose one:{options}{more}")
