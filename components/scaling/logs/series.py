"""Turning a table into a curve: filtering its rows, reading its two columns, and settling repeated steps."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any
from unicodedata import normalize

import numpy as np

from rlscale.components.core.errors import UserError
from rlscale.components.core.rows import column_key
from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.estimate import FRACTIONS, Floats, ScoreRange
from rlscale.components.scaling.health import Signal
from rlscale.components.scaling.logs.choosing import (
    as_fractions,
    choose_compute,
    choose_score,
    is_clock,
    seconds_since_start,
    with_plain_counts,
)
from rlscale.components.scaling.logs.costs import Resource, Spent, read_spent
from rlscale.components.scaling.logs.formats import HowToRead
from rlscale.components.scaling.logs.labels import SeveralRuns, choose_one, require_one_series, split_seeds
from rlscale.components.scaling.logs.names import is_loss
from rlscale.components.scaling.logs.signals import read_signals, settings_of
from rlscale.components.scaling.logs.table import (
    Column,
    Rows,
    Table,
    finite_pairs,
    has_no_values,
    is_numeric,
    to_numbers,
    without_closing_rows,
)
from rlscale.components.scaling.logs.totals import LastRun, has_rows_in_a_row, last_run, summing_for

_FILTER = re.compile(r"(.+?)(!=|<=|>=|==|=|<|>)(.*)", re.DOTALL)
_KIND_OF_ROW = re.compile(r"(?i)\s*(type|split|phase|kind)\s*!?=")
_COMPARISONS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}


@dataclass(frozen=True)
class Selection(HowToRead):
    x: str | None = None
    y: str | None = None
    where: Sequence[str] = ()
    score_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.where, str):
            object.__setattr__(self, "where", [self.where])

    @property
    def units(self) -> ScoreRange:
        return ScoreRange(*self.score_range) if self.score_range else FRACTIONS


@dataclass(frozen=True)
class Series:
    format: str
    x: str
    y: str
    seeds: list[Curve]
    notes: list[str]
    signals: list[dict[str, Signal]] = field(default_factory=list)
    """Each seed's entropy, KL and lengths, as far as the log has them."""
    settings: dict[str, Any] = field(default_factory=dict)
    starts_again: bool = False
    """Whether the log has an earlier run or a false start, which was left out."""
    is_summed: bool = False
    """Whether the compute was added up from the column `x`, and is not that column as it stands."""
    header: str = ""
    seconds: list[Spent] | None = None
    """Each seed's seconds of training so far, at each point of its curve. None unless the log tells them for all."""
    tokens: list[Spent] | None = None
    name: str = ""
    """What to call the run."""


def filtered(table: Table, selection: Selection) -> Table:
    table = with_plain_counts(table, selection.x)
    for condition in selection.where:
        table = table.on(_matching_rows(table, condition))
    return table


def _with_every_kind_of_row(table: Table, selection: Selection) -> Table | None:
    """Filter a table without any condition such as type=eval, since the other rows may tell what the run cost."""
    others = [condition for condition in selection.where if not _KIND_OF_ROW.match(condition)]
    return filtered(table, replace(selection, where=others)) if len(others) < len(selection.where) else None


def select_series(table: Table, selection: Selection) -> Series:
    of_all_kinds, table = _with_every_kind_of_row(table, selection), filtered(table, selection)
    notes: list[str] = []
    x = table.find(selection.x) if selection.x else None
    y = table.find(selection.y) if selection.y else choose_score(table, x, notes)
    if has_no_values(table.columns[y]):
        raise table.left_empty(y)
    x = x or choose_compute(table, y)
    if x == y:
        raise UserError(f"The compute and the score are both the column '{x}'. Change --x or --y.")
    if is_loss(y):
        notes.append(f"'{y}' is named like a loss, and is read as a score, where higher is better.")
    summing = None
    if is_clock(table, x):
        table = replace(table, columns=table.columns | {x: seconds_since_start(table, x)}, clocks=(x,))
        notes.append(f"'{x}' holds clock times, so the compute is the seconds since the earliest.")
    elif x == "position" == table.axis:
        notes.append("The log has no steps, so the compute is each value's position in it, counted from 1.")
    else:
        summing = summing_for(table, x, y, is_growing=selection.is_growing)
    # Until it is summed, such a column cannot show restarts or repeats, so the steps stand in for it.
    table, axis = (summing.table, summing.step) if summing else (table, x)
    rows, places, score = _points(table, axis, y, notes)
    score = as_fractions(table, y, rows, score, selection.score_range)
    if selection.score_range is None and "reward" in y.casefold() and not re.search(r"val|test", y.casefold()):
        notes.append(f"'{y}' is taken to have the range 0..1. If it can go higher or lower, state that with --range.")
    require_one_series(table, rows, places, score)
    seeds = split_seeds(table, rows)
    curves, signals = [], []
    spent: dict[Resource, list[Spent | None]] = {"seconds": [], "tokens": []}
    starts_again = False
    for seed in seeds:
        part = np.flatnonzero(np.isin(rows, seed))
        run = last_run(places[part], score[part], is_growing=selection.is_growing)
        if run.new_runs and not selection.is_growing:
            _require_only_false_starts(table, rows[part], run, is_a_seed=len(seeds) > 1)
        notes += _notes_on_restarts(table, rows[part], places[part], run)
        starts_again |= bool(run.new_runs)
        kept = part[run.kept]
        # A lone run's other measures may stand on rows of their own.
        first = rows[kept[0]] if run.new_runs else 0
        own = rows[kept] if len(seeds) > 1 else seed[first:]
        end = places[kept].max() if run.resumed else np.inf
        found = {name: each.up_to(end) for name, each in read_signals(table.on(own), axis, y).items()}
        compute = places[kept]
        if summing:
            total = summing.total_of(seed, y, notes, is_growing=selection.is_growing)
            compute = total.at(compute)
            found = {name: replace(each, compute=total.at(each.compute)) for name, each in found.items()}
        curves.append(replace(_settle_repeats(compute, score[kept], notes), units=selection.units))
        signals.append(found)
        whole = table.on(seed[seed >= first])
        is_plain = len(seeds) == 1 and not (run.new_runs or summing or table.clocks)
        for resource, totals in spent.items():
            each = read_spent(whole, resource, axis, y, np.unique(places[kept]))
            if each is None and of_all_kinds and is_plain:
                each = read_spent(of_all_kinds, resource, axis, y, np.unique(places[kept]))
            totals.append(each and each.along(total.at(each.compute) if summing else each.compute))
    notes, settings = list(dict.fromkeys(notes)), settings_of(table)
    series = Series(table.format, x, y, curves, notes, signals, settings, starts_again, bool(summing), table.header)
    return replace(series, seconds=_of_all(spent["seconds"]), tokens=_of_all(spent["tokens"]), name=table.name)


def _of_all(seeds: Sequence[Spent | None]) -> list[Spent] | None:
    known = [seed for seed in seeds if seed]
    return known if len(known) == len(seeds) else None


def _require_only_false_starts(table: Table, rows: Rows, run: LastRun, *, is_a_seed: bool) -> None:
    """Refuse to choose between runs that follow one another, unless the earlier ones are too short to forecast."""
    *earlier, last = np.diff([0, *run.new_runs, len(rows)])
    if max(earlier) < min(MIN_POINTS, last):
        return
    starts = rows[run.new_runs].tolist()
    if is_a_seed:
        raise UserError(
            f"{table.where(starts[0])}: the steps of one seed start again, so the log holds several runs of it. "
            "Add a column 'run' that names each row's run, or remove the rows that you do not want."
        )
    lines = [table.line_of(row) for row in starts]
    between = (f"--where 'line>={begin}' --where 'line<{end}'" for begin, end in pairwise(lines))
    options = [f"--where 'line<{lines[0]}'", *between, f"--where 'line>={lines[-1]}'"]
    spans = enumerate(pairwise([0, *starts, table.length]), 1)
    raise SeveralRuns(
        f"{table.where(starts[0])}: the steps start again, so the log holds {len(options)} runs. "
        + choose_one(reversed(options), "Choose one, listed from the last to the first:"),
        {f"run {number}": np.arange(*span) for number, span in spans},
    )


def _notes_on_restarts(table: Table, rows: Rows, compute: Floats, run: LastRun) -> list[str]:
    notes = []
    if run.new_runs:
        notes.append(f"{table.where(rows[run.new_runs[-1]])}: the steps start again, and the run is read from there.")
    if run.resumed:
        steps = ", ".join(map(compact, compute[run.resumed][:10]))
        notes.append(f"The run went back to {steps}, as after a restart, so what was logged from there on is replaced.")
    return notes


def _matching_rows(table: Table, condition: str) -> Rows:
    match = _FILTER.fullmatch(condition)
    if not match:
        raise UserError(f"--where {condition} is not a condition. Write it like type=eval or 'step>=100'.")
    if match[1].strip() == "line" and "line" not in map(column_key, table.columns):
        rows = np.arange(table.length)
        table = replace(table, columns={"line": Column(rows, np.asarray(table.line_of(rows), dtype=float))})
    name, operator, wanted = table.find(match[1].strip()), match[2], normalize("NFC", match[3].strip())
    column = table.columns[name]
    if is_numeric(column) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", wanted):
        default = np.not_equal if operator == "!=" else np.equal
        kept = _COMPARISONS.get(operator, default)(to_numbers(table, name), float(wanted))
    elif operator in _COMPARISONS:
        raise UserError(f"--where {condition} compares text with {operator}. Use = or != for text.")
    else:
        kept = np.array([str(cell) == wanted for cell in column.cells.tolist()]) != (operator == "!=")
    if not kept.any():
        seen = ", ".join(map(str, list(dict.fromkeys(column.cells.tolist()))[:10]))
        raise UserError(f"No row of {table.origin} has {condition}. The column holds: {seen}.")
    return column.rows[kept]


def _points(table: Table, x: str, y: str, notes: list[str]) -> tuple[Rows, Floats, Floats]:
    rows = np.intersect1d(table.columns[x].rows, table.columns[y].rows, assume_unique=True)
    rows = without_closing_rows(table, [x], rows, notes)
    if len(rows) == 0:
        raise UserError(f"No row of {table.origin} has both '{x}' and '{y}'. Choose others with --x and --y.")
    usable, compute, score = finite_pairs(table, x, y, rows)
    if len(usable) == 0:
        raise UserError(f"No row of {table.origin} has numbers in both '{x}' and '{y}'. Check --x and --y.")
    if skipped := len(rows) - len(usable):
        notes.append(f"{count_of(skipped, 'row')} without a finite number in '{x}' or '{y}' left out.")
    if compute.min() < 0:
        raise UserError(
            f"{table.where(usable[compute.argmin()])}: the compute '{x}' is negative. "
            f"Choose another with --x, or add --where {shlex.quote(f'{x}>=0')}."
        )
    return usable, compute, score


def _settle_repeats(compute: Floats, score: Floats, notes: list[str]) -> Curve:
    distinct, from_end, group = np.unique(compute[::-1], return_index=True, return_inverse=True)
    repeats = len(compute) - len(distinct)
    if has_rows_in_a_row(compute):
        notes.append("Most steps have several rows in a row, so each step's scores were averaged.")
        return Curve(distinct, np.bincount(group, score[::-1]) / np.bincount(group))
    if repeats:
        first = distinct[np.bincount(group) > 1][0]
        notes.append(
            f"{count_of(repeats, 'row')} from {compact(first)} on came again, as after a restart; the later count."
        )
    return Curve(distinct, score[::-1][from_end])
