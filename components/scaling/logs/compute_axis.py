"""Compute as logs write it: steps such as 1.5k or 10/2500, and the time of day."""

import re
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
from numpy.dtypes import StringDType

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.logs.names import compute_rank, words_of
from rlscale.components.scaling.logs.numbers import is_numeric, to_numbers
from rlscale.components.scaling.logs.table import Column, Table

# A small m is left out, since it is as likely to mean minutes.
_POWERS = {"k": "e3", "K": "e3", "M": "e6", "B": "e9"}
_SHORTENED = re.compile(r"(\d[\d.,]*)\s*(?:([kKMB])|/\s*\d[\d.,]*)")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}([T ].*)?")
_CLOCK_NAME = re.compile(r"\b(time|timestamp|date|datetime|clock|created|epoch|ts?)\b")
# Unix time from 2001 to 2096, in seconds or in any thousandth of them.
_EARLIEST, _LATEST, _TICKS_A_SECOND = 1e9, 4e9, (1, 1e3, 1e6, 1e9)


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
