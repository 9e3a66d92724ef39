"""Choosing which of a table's columns are the score and the compute, and reading compute as logs write it."""

import re
import shlex
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
from numpy.dtypes import StringDType

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.curve import MIN_POINTS
from rlscale.components.scaling.logs.labels import choose_one
from rlscale.components.scaling.logs.names import (
    compute_rank,
    is_diagnostic,
    is_held_out_score,
    is_loss,
    may_be_a_suite,
    metric_of,
    score_rank,
    words_of,
)
from rlscale.components.scaling.logs.numbers import is_numeric, to_numbers
from rlscale.components.scaling.logs.table import Column, Table

_REWARD_OF_SLIME = "rollout/raw_reward"

# A small m is left out, since it is as likely to mean minutes.
_POWERS = {"k": "e3", "K": "e3", "M": "e6", "B": "e9"}
_SHORTENED = re.compile(r"(\d[\d.,]*)\s*(?:([kKMB])|/\s*\d[\d.,]*)")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}([T ].*)?")
_CLOCK_NAME = re.compile(r"\b(time|timestamp|date|datetime|clock|created|epoch|ts?)\b")
# Unix time from 2001 to 2096, in seconds or in any thousandth of them.
_EARLIEST, _LATEST, _TICKS_A_SECOND = 1e9, 4e9, (1, 1e3, 1e6, 1e9)


def choose_score(table: Table, x: str | None, notes: list[str]) -> str:
    y = _only(table, score_candidates(table, x), "score", "--y")
    short = (name for name, each in table.columns.items() if len(each.rows) < MIN_POINTS and is_held_out_score(name))
    if not is_held_out_score(y) and not may_be_a_suite(y) and (held_out := next(short, None)):
        notes.append(f"The held-out '{held_out}' has fewer than {MIN_POINTS} points, so '{y}' is read in its place.")
    return y


def score_candidates(table: Table, x: str | None, *, of_any_length: bool = False) -> list[str]:
    """List the columns that are equally likely to be the score."""
    numeric = [name for name, column in table.columns.items() if name != x and is_numeric(column)]
    ranks = {name: rank for name in numeric if (rank := score_rank(name)) is not None}
    suites = [name for name in numeric if may_be_a_suite(name) and len(table.columns[name].rows) >= MIN_POINTS]
    if suites and _REWARD_OF_SLIME in map(metric_of, numeric):
        return suites
    if not ranks:
        return _candidates_with_no_telling_name(table, numeric, needs_compute=x is None)
    # A score logged once or twice, such as verl's first validation, is not the curve.
    long_enough = [name for name in ranks if len(table.columns[name].rows) >= MIN_POINTS] or list(ranks)
    best = min(ranks[name] for name in long_enough)
    candidates = [name for name in (ranks if of_any_length else long_enough) if ranks[name] == best]
    if is_held_out_score(candidates[0]):
        return candidates
    return [name for name in suites if _holds_fractions(table, name)] + candidates


def _holds_fractions(table: Table, name: str) -> bool:
    values = to_numbers(table, name)
    return not table.columns[name].is_constant and not ((values < 0) | (values > 1)).any()


def _candidates_with_no_telling_name(table: Table, numeric: list[str], *, needs_compute: bool) -> list[str]:
    rest = [name for name in numeric if compute_rank(name) is None and not name.endswith(("__MIN", "__MAX"))]
    rest = [name for name in rest if name != table.axis and not is_clock(table, name)]
    diagnostics, others = list(filter(is_diagnostic, rest)), [name for name in rest if not is_diagnostic(name)]
    # If no name tells the compute either, the first of two columns is taken for it.
    one_is_compute = needs_compute and rest == numeric
    if one_is_compute and len(rest) == 2 and rest[1] in others:
        return rest[1:]
    if diagnostics and len(others) <= one_is_compute:
        raise no_score(table, diagnostics)
    return others or numeric


def no_score(table: Table, names: list[str]) -> UserError:
    has = f"a loss, '{loss}'," if (loss := next(filter(is_loss, names), None)) else f"'{names[0]}'"
    return UserError(
        f"{table.origin} has {has} and no score. A forecast needs a column where higher is better, such as a reward "
        "or an accuracy. Log one, or name it with --y."
    )


def choose_compute(table: Table, y: str) -> str:
    if table.axis:
        return table.axis
    rows = table.columns[y].rows
    beside = [n for n, each in table.columns.items() if np.isin(rows, each.rows, assume_unique=True).mean() > 0.5]
    numeric = [name for name in beside if name != y and is_numeric(table.columns[name])]
    if named := likeliest_compute(table, numeric):
        return named
    clocks = [name for name in beside if is_clock(table, name)]
    return _only(table, clocks or [name for name in numeric if not is_loss(name)], "compute", "--x")


def likeliest_compute(table: Table, names: list[str]) -> str | None:
    """Return the column that is most like compute by its name, if any is named so."""
    ranks = {name: rank for name in names if (rank := compute_rank(name)) is not None}
    # A column such as total_steps is named like compute, and never changes.
    return min(ranks, key=lambda name: (table.columns[name].is_constant, ranks[name]), default=None)


def _only(table: Table, names: list[str], role: str, flag: str) -> str:
    if not names:
        present = ", ".join(list(table.columns)[:30])
        raise UserError(f"{table.origin} has no column of numbers for the {role}. Its columns are: {present}.")
    first = table.columns[names[0]]
    copies = (table.columns[name] for name in names[1:])
    if all(np.array_equal(c.rows, first.rows) and c.cells.tolist() == first.cells.tolist() for c in copies):
        return names[0]
    options = choose_one(f"{flag} {shlex.quote(name)}" for name in names)
    raise UserError(f"{table.origin} has several columns that could be the {role}. {options}")


def with_plain_counts(table: Table, x: str | None) -> Table:
    """Spell out counts such as 1.5k and 10/2500, in the column `x` and in those that are named like compute."""
    chosen, columns = x and table.find(x), dict(table.columns)
    for name, column in table.columns.items():
        is_compute = column.is_text and (name == chosen or compute_rank(name) is not None)
        if is_compute and any((np.strings.find(column.cells, mark) > 0).any() for mark in (*_POWERS, "/")):
            cells = [
                match[1] + _POWERS.get(match[2], "") if (match := _SHORTENED.fullmatch(text)) else text
                for text in column.cells.tolist()
            ]
            columns[name] = Column(column.rows, np.array(cells, dtype=StringDType()))
    return replace(table, columns=columns)


def is_clock(table: Table, name: str) -> bool:
    column = table.columns[name]
    if _holds_dates(column):
        return True
    return bool(_CLOCK_NAME.search(words_of(name))) and is_numeric(column) and _ticks_a_second(table, name) is not None


def seconds_since_start(table: Table, name: str) -> Column:
    """Turn a column of clock times into the seconds since the earliest."""
    column = table.columns[name]
    if _holds_dates(column):
        seconds = np.array([_unix_time(table, name, *cell) for cell in zip(column.rows, column.cells, strict=True)])
    else:
        seconds = to_numbers(table, name) / (_ticks_a_second(table, name) or 1)
    return Column(column.rows, seconds - np.nanmin(seconds))


def _holds_dates(column: Column) -> bool:
    return column.is_text and bool(_DATE.fullmatch(column.cells[0]))


def _ticks_a_second(table: Table, name: str) -> float | None:
    first = to_numbers(table.on(table.columns[name].rows[:20]), name)[0]
    return next((ticks for ticks in _TICKS_A_SECOND if _EARLIEST <= first / ticks <= _LATEST), None)


def _unix_time(table: Table, name: str, row: int, text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise UserError(
            f"{table.where(row)}: '{name}' holds clock times, and '{text[:40]}' is not in the one form that is the "
            "same in every country. Write times as 2026-03-01T08:00:00, or add a column of steps."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
