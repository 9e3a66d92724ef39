"""Turning a table into a curve: filtering its rows, reading its two columns, and settling repeated steps."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unicodedata import normalize

import numpy as np

from rlscale.components.core.errors import UserError
from rlscale.components.core.rows import column_key
from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.estimate import FRACTIONS, Floats, ScoreRange
from rlscale.components.scaling.health import Signal
from rlscale.components.scaling.logs.choosing import choose_compute, choose_score, no_score
from rlscale.components.scaling.logs.compute_axis import is_clock, seconds_since_start, with_plain_counts
from rlscale.components.scaling.logs.formats import HowToRead
from rlscale.components.scaling.logs.names import is_loss
from rlscale.components.scaling.logs.numbers import is_numeric, to_numbers
from rlscale.components.scaling.logs.restarts import LastRun, last_run
from rlscale.components.scaling.logs.run_settings import settings_of
from rlscale.components.scaling.logs.signals import read_signals
from rlscale.components.scaling.logs.table import Column, Rows, Table

_FILTER = re.compile(r"(.+?)(!=|<=|>=|==|=|<|>)(.*)", re.DOTALL)
_COMPARISONS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_SERIES_NAME = re.compile(
    r"run|run_id|run_name|run_uuid|type|split|mode|phase|kind|model|arm|recipe|suite|dataset|sheet"
)
_MOST_SERIES = 50
_ROUNDING = 1e-6
_MOST_CLOSING_ROWS = 3


@dataclass(frozen=True)
class Selection(HowToRead):
    x: str | None = None
    y: str | None = None
    where: Sequence[str] = ()
    score_range: tuple[float, float] | None = None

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
    new_runs: list[int] = field(default_factory=list)
    """The rows at which the steps start again. The seeds are those of the run after the last."""
    header: str = ""


def filtered(table: Table, selection: Selection) -> Table:
    table = with_plain_counts(table, selection.x)
    for condition in selection.where:
        table = table.on(_matching_rows(table, condition))
    return table


def select_series(table: Table, selection: Selection) -> Series:
    table = filtered(table, selection)
    x = table.find(selection.x) if selection.x else None
    y = table.find(selection.y) if selection.y else choose_score(table, x)
    x = x or choose_compute(table, y)
    if x == y:
        raise UserError(f"The compute and the score are both the column '{x}'. Change --x or --y.")
    notes = [f"'{y}' is named like a loss, and is read as a score, where higher is better."] * is_loss(y)
    if is_clock(table, x):
        table = replace(table, columns=table.columns | {x: seconds_since_start(table, x)})
        notes.append(f"'{x}' holds clock times, so the compute is the seconds since the earliest.")
    elif x == "position" == table.axis:
        notes.append("The log has no steps, so the compute is each value's position in it, counted from 1.")
    rows, compute, score = _points(table, x, y, notes)
    score = _as_fractions(table, y, rows, score, selection.score_range)
    if selection.score_range is None and "reward" in y.casefold() and not re.search(r"val|test", y.casefold()):
        notes.append(f"'{y}' is taken to have the range 0..1. If it can go higher or lower, state that with --range.")
    _require_one_series(table, rows, compute)
    seeds, signals, parts = [], [], _by_seed(table, rows)
    for part in parts:
        run = last_run(compute[part], score[part], is_growing=selection.is_growing)
        notes += _notes_on_restarts(table, rows[part], compute[part], run)
        kept = part[run.kept]
        seeds.append(replace(_settle_repeats(compute[kept], score[kept], notes), units=selection.units))
        # A lone run's other measures may stand on rows of their own.
        own = rows[kept] if len(parts) > 1 else np.arange(rows[kept[0]] * bool(run.new_runs), table.length)
        end = compute[kept].max() if run.resumed else np.inf
        signals.append({name: each.up_to(end) for name, each in read_signals(table.on(own), x, y).items()})
    new_runs = rows[run.new_runs].tolist() if len(parts) == 1 else []
    return Series(
        table.format, x, y, seeds, list(dict.fromkeys(notes)), signals, settings_of(table), new_runs, table.header
    )


def _notes_on_restarts(table: Table, rows: Rows, compute: Floats, run: LastRun) -> list[str]:
    notes = []
    if run.new_runs:
        line = table.line_of(rows[run.new_runs[-1]])
        notes.append(
            f"{table.where(rows[run.new_runs[-1]])}: the steps start again, so the log holds {len(run.new_runs) + 1} "
            f"runs, and only the last is read. --where 'line<{line}' leaves that one out."
        )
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
    for _ in range(_MOST_CLOSING_ROWS):
        if not (label := _label_of_a_total(table, x, rows[-1:])):
            break
        notes.append(f"The closing row '{label}' was left out.")
        rows = rows[:-1]
    if len(rows) == 0:
        raise UserError(f"No row of {table.origin} has both '{x}' and '{y}'. Choose others with --x and --y.")
    both = replace(table, columns=table.columns | {name: table.columns[name].on(rows) for name in (x, y)})
    compute, score = to_numbers(both, x), to_numbers(both, y)
    usable = np.isfinite(compute) & np.isfinite(score)
    if not usable.any():
        raise UserError(f"No row of {table.origin} has numbers in both '{x}' and '{y}'. Check --x and --y.")
    if skipped := int(np.sum(~usable)):
        notes.append(f"{count_of(skipped, 'row')} without a finite number in '{x}' or '{y}' left out.")
    rows, compute, score = rows[usable], compute[usable], score[usable]
    if compute.min() < 0:
        raise UserError(
            f"{table.where(rows[compute.argmin()])}: the compute '{x}' is negative. "
            f"Choose another with --x, or add --where {shlex.quote(f'{x}>=0')}."
        )
    return rows, compute, score


def _label_of_a_total(table: Table, x: str, row: Rows) -> str | None:
    """Return a word such as Total, if a row has one where the other rows have numbers."""
    columns = (each for name, each in table.columns.items() if each.is_text and (name == x or is_numeric(each)))
    labels = (label for each in columns for label in each.on(row).cells)
    return next((label for label in labels if re.match(r"(?i)(total|sum|mean|average)\b", label)), None)


def _as_fractions(table: Table, y: str, rows: Rows, score: Floats, stated: tuple[float, float] | None) -> Floats:
    column = table.columns[y]
    has_signs = column.is_text and bool(np.strings.endswith(column.cells, "%").any())
    if stated is None and not has_signs and re.search(r"%|(?<![a-z])(percent|pct)", y.casefold()):
        if score.max() <= 1:
            raise UserError(
                f"'{y}' is named as a percentage, but no value is above 1. State --range 0 1 or --range 0 100."
            )
        stated = (0, 100)
    low, high = (0, 1) if stated is None or (has_signs and stated == (0, 100)) else stated
    if not (low < high and np.isfinite(high - low)):
        raise UserError(f"--range {low:g} {high:g} is empty. Give the lowest possible reward, then the highest.")
    fractions = (score - low) / (high - low)
    worst = int(np.maximum(-fractions, fractions - 1).argmax())
    if not -_ROUNDING <= fractions[worst] <= 1 + _ROUNDING:
        if stated is None and is_loss(y):
            raise no_score(table, [y])
        # The largest value seen says nothing of the largest possible, so only a percentage's range is guessed.
        is_percent = score.min() >= 0 and score.max() <= 100 and "reward" not in y.casefold()
        example = "If it is in percent, add --range 0 100. Otherwise state" if is_percent else "State"
        raise UserError(
            f"{table.where(rows[worst])}: '{y}' is {score[worst]:g}, outside {low:g}..{high:g}; it runs from "
            f"{score.min():g} to {score.max():g}. {example} the lowest and highest values that are possible, "
            "whether or not the run has reached them, as --range LOWEST HIGHEST."
        )
    return np.asarray(np.clip(fractions, 0, 1))


def _require_one_series(table: Table, rows: Rows, compute: Floats) -> None:
    """Refuse a table that mixes two runs, or evaluation with training, since neither has the curve of the mix."""
    repeats = len(compute) - len(np.unique(compute))
    for name, whole in table.columns.items():
        telling_name = _SERIES_NAME.fullmatch(column_key(name))
        if column_key(name) == "seed" or not (telling_name or (repeats and not is_numeric(whole))):
            continue
        labels = whole.on(rows).cells.tolist()
        distinct = list(dict.fromkeys(labels))
        if not 1 < len(distinct) <= (len(labels) if telling_name else min(_MOST_SERIES, len(labels) // 2)):
            continue
        repeats_within = len(labels) - len(set(zip(compute.tolist(), labels, strict=False)))
        if telling_name or (len(labels) == len(rows) and repeats_within < repeats / 2):
            shown = [f"{label:g}" if isinstance(label, float) else label for label in distinct[:12]]
            options = "".join(f"\n  --where {shlex.quote(f'{name}={label}')}" for label in shown)
            raise UserError(f"{table.origin} mixes several series, told apart by '{name}'. Choose one:{options}")


def _by_seed(table: Table, rows: Rows) -> list[Rows]:
    """Return, for each seed, its positions among the rows."""
    name = next((name for name in table.columns if column_key(name) == "seed"), None)
    labels = table.columns[name].on(rows).cells if name else np.empty(0)
    if len(labels) == len(rows):
        distinct, seed = np.unique(labels, return_inverse=True)
        # A seed that changes on nearly every row is a sampling seed, not a repeat of the run.
        if len(distinct) <= min(_MOST_SERIES, len(rows) // 2):
            return [np.flatnonzero(seed == number) for number in range(len(distinct))]
    return [np.arange(len(rows))]


def _settle_repeats(compute: Floats, score: Floats, notes: list[str]) -> Curve:
    distinct, from_end, group = np.unique(compute[::-1], return_index=True, return_inverse=True)
    repeats = len(compute) - len(distinct)
    if repeats and np.sum(np.diff(compute) == 0) == repeats >= len(distinct) / 2:
        notes.append("Most steps have several rows in a row, so each step's scores were averaged.")
        return Curve(distinct, np.bincount(group, score[::-1]) / np.bincount(group))
    if repeats:
        first = distinct[np.bincount(group) > 1][0]
        notes.append(
            f"{count_of(repeats, 'row')} from {compact(first)} on came again, as after a restart; the later count."
        )
    return Curve(distinct, score[::-1][from_end])
