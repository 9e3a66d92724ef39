"""A log as sparse named columns, and their cells as numbers, however a country's spreadsheets write them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.dtypes import StringDType
from numpy.typing import NDArray

from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.rows import column_key
from rlscale.components.scaling.estimate import Floats

MAX_LOG_BYTES = 300_000_000
MAX_LOG_ROWS = 3_000_000
WALL_TIME = "wall time"
# Larger chunks outlive the young generation, and the garbage collector then takes most of the time.
_CHUNK_ROWS = 250

Rows = NDArray[np.intp]

_MISSING = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "none", "null"}
_PADDING = str.maketrans({"\u2212": "-", **dict.fromkeys(" \u00a0\u202f\u2009'\u2019_\u200b\ufeff")})
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_OTHER_MARK = {".": ",", ",": "."}
_CELLS_SAMPLED = 500
_MOST_CLOSING_ROWS = 3


class NoValuesYet(UserError):
    """A log has no values, as at the start of a run."""


class NoSuchColumn(UserError):
    """A log has values, but not in the column that is needed."""


@dataclass(frozen=True)
class Column:
    rows: Rows
    """The numbers of the rows that have a value, in rising order."""
    cells: NDArray[Any]
    """Floats, or text where the format has no types."""

    @property
    def is_text(self) -> bool:
        return self.cells.dtype.kind == "T"

    @property
    def is_constant(self) -> bool:
        return bool((self.cells == self.cells[0]).all())

    def on(self, rows: Rows) -> "Column":
        kept = np.isin(self.rows, rows, assume_unique=True)
        return self if kept.all() else Column(self.rows[kept], self.cells[kept])


@dataclass(frozen=True)
class Table:
    """Its columns are sparse, since most tools log different things at different steps."""

    origin: str
    format: str
    columns: dict[str, Column]
    lines: Rows | None = None
    """Each row's line in the file, if it has one."""
    axis: str | None = None
    """The column that is the compute, where the format tells."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The run's settings, where the log states any beside its rows."""
    header: str = ""
    empty: tuple[str, ...] = ()
    """The columns that are named, and have no values."""
    clocks: tuple[str, ...] = ()
    """The columns of clock times that have been turned into seconds since the earliest."""
    name: str = ""
    """The run's own name, where the log states one."""

    @property
    def length(self) -> int:
        return 1 + max(int(column.rows[-1]) for column in self.columns.values())

    def line_of(self, rows: int | Rows) -> int | Rows:
        """Return the rows' lines, or in a format without lines their numbers, counted from 1."""
        return rows + 1 if self.lines is None else self.lines[rows]

    def where(self, row: int) -> str:
        return f"{self.origin}, {'row' if self.lines is None else 'line'} {self.line_of(row)}"

    def find(self, name: str) -> str:
        """Return the column that a user means by a name."""
        matches = [name] if name in self.columns else [c for c in self.columns if column_key(c) == column_key(name)]
        if not matches and column_key(name) in map(column_key, self.empty):
            raise self.left_empty(name)
        if not matches:
            raise NoSuchColumn(f"{self.origin} has no values in a column '{name}'. {suggest(name, self.columns)}")
        return matches[0]

    def left_empty(self, name: str) -> NoValuesYet:
        return NoValuesYet(
            f"{self.origin} has a column '{name}', but no number in it. Check that the run has logged one, and that "
            "the export includes it."
        )

    def on(self, rows: Rows) -> "Table":
        columns = {name: column.on(rows) for name, column in self.columns.items()}
        return replace(self, columns={name: column for name, column in columns.items() if len(column.rows)})


def table_of_records(origin: str, format_name: str, records: Iterable[tuple[int, dict[str, Any]]]) -> Table:
    """Build a table from (line, record) pairs. A line of 0 means that the format has no lines."""
    parts: dict[str, list[Column]] = defaultdict(list)
    lines: list[int] = []
    for chunk in _chunks(records, origin):
        gathered: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
        for row, (line, record) in enumerate(chunk, len(lines)):
            lines.append(line)
            _gather(gathered, row, record, "")
        for name, (rows, values) in gathered.items():
            parts[name].append(column_of_values(np.array(rows, dtype=np.intp), values))
    return table_of_parts(origin, format_name, parts, lines if any(lines) else None)


def table_of_cells(origin: str, format_name: str, names: Sequence[str], rows: Iterable[tuple[int, list[str]]]) -> Table:
    parts: dict[str, list[Column]] = defaultdict(list)
    lines: list[int] = []
    for chunk in _chunks(rows, origin):
        numbers = np.arange(len(lines), len(lines) + len(chunk))
        lines += [line for line, _ in chunk]
        for name, cells in zip(names, zip(*(cells for _, cells in chunk), strict=True), strict=True):
            parts[name].append(_text_column(numbers, cells))
    return table_of_parts(origin, format_name, parts, lines)


def check_row_count(count: int, origin: str) -> None:
    if count > MAX_LOG_ROWS:
        raise UserError(f"{origin} has over {MAX_LOG_ROWS:,} rows, which is the limit. Keep every tenth row.")


def _chunks(items: Iterable[Any], origin: str) -> Iterator[list[Any]]:
    remaining, count = iter(items), 0
    while chunk := list(islice(remaining, _CHUNK_ROWS)):
        count += len(chunk)
        check_row_count(count, origin)
        yield chunk


def _gather(gathered: dict[str, tuple[list[int], list[Any]]], row: int, record: dict[str, Any], prefix: str) -> None:
    for key, value in record.items():
        if isinstance(value, dict):
            _gather(gathered, row, value, f"{prefix}{key}.")
        elif not isinstance(value, list):
            rows, values = gathered[prefix + key]
            if value is not None and (not rows or rows[-1] != row):
                rows.append(row)
                values.append(value)


def column_of_values(rows: Rows, values: list[Any]) -> Column:
    kinds = set(map(type, values))
    if kinds <= {int, float} and (int not in kinds or max(map(abs, values)) < 1e300):
        return Column(rows, np.array(values, dtype=float))
    texts = (str(value).lower() if isinstance(value, bool) else str(value) for value in values)
    return _text_column(rows, [text.encode("utf-8", "replace").decode() for text in texts])


def _text_column(rows: Rows, texts: Sequence[str]) -> Column:
    plain = [text.strip() if text.isascii() else normalize("NFC", text.strip()) for text in texts]
    cells = np.array(plain, dtype=StringDType())
    filled = cells != ""
    return Column(rows, cells) if filled.all() else Column(rows[filled], cells[filled])


def table_of_parts(
    origin: str, format_name: str, parts: dict[str, list[Column]], lines: list[int] | Rows | None
) -> Table:
    """Build a table from the pieces of each column, which are taken out of `parts` to save memory."""
    columns, names = {}, list(parts)
    for name in names:
        pieces = parts.pop(name)
        as_text = any(piece.is_text for piece in pieces)
        cells = [piece.cells.astype(StringDType(), copy=False) if as_text else piece.cells for piece in pieces]
        if not (name and sum(map(len, cells))):
            continue
        column = Column(pieces[0].rows, cells[0])
        if len(pieces) > 1:
            rows = np.concatenate([piece.rows for piece in pieces])
            order = np.argsort(rows, kind="stable") if (np.diff(rows) < 0).any() else slice(None)
            column = Column(rows[order], np.concatenate(cells)[order])
        columns[name] = column
    if not columns:
        raise NoValuesYet(f"{origin} has no rows of values. Check that it is a training log, and that it is whole.")
    empty = tuple(name for name in names if name and name not in columns)
    return Table(origin, format_name, columns, None if lines is None else np.array(lines), empty=empty)


def looks_numeric(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.translate(_PADDING).strip()))


def is_numeric(column: Column) -> bool:
    """Say whether most of a column's cells are numbers."""
    if not column.is_text:
        return True
    sample = [text for text in _sample(column) if text.casefold() not in _MISSING]
    return 2 * sum(map(looks_numeric, sample)) > len(sample)


def has_no_values(column: Column) -> bool:
    """Say whether all of a column's cells stand for a missing value, as n/a and NaN do."""
    if column.is_text:
        return all(text.casefold() in _MISSING for text in column.cells)
    return bool(np.isnan(column.cells).all())


def to_numbers(table: Table, name: str, *, whole: bool = False) -> Floats:
    """Read a column as numbers, with NaN for a missing value. Percentages become fractions."""
    column = table.columns[name]
    if not column.is_text:
        return column.cells
    mark = (whole and _mark_between_thousands(column)) or _decimal_mark(table, name)
    if mark == ".":
        with suppress(ValueError):
            return column.cells.astype(float)
    values = np.empty(len(column.cells))
    for index, text in enumerate(column.cells.tolist()):
        try:
            values[index] = _parse(text, mark)
        except ValueError:
            raise UserError(
                f"{table.where(column.rows[index])}: '{text[:40]}' in column '{name}' is not a number"
                f"{' with a decimal comma, like the others' if mark == ',' else ''}. Correct it or leave it empty."
            ) from None
    return values


def finite_pairs(table: Table, x: str, y: str, rows: Rows) -> tuple[Rows, Floats, Floats]:
    """Of some rows that have both columns, return those with a finite number in each, and those numbers."""
    both = replace(table, columns=table.columns | {name: table.columns[name].on(rows) for name in (x, y)})
    xs, ys = to_numbers(both, x), to_numbers(both, y)
    finite = np.isfinite(xs) & np.isfinite(ys)
    return rows[finite], xs[finite], ys[finite]


def without_closing_rows(table: Table, numeric: Collection[str], rows: Rows, notes: list[str]) -> Rows:
    """Leave out the last rows if they have a word such as Total, where the others have numbers."""
    columns = [each for name, each in table.columns.items() if each.is_text and (name in numeric or is_numeric(each))]
    for _ in range(_MOST_CLOSING_ROWS):
        cells = (cell for each in columns for cell in each.on(rows[-1:]).cells)
        if not (label := next((cell for cell in cells if re.match(r"(?i)(total|sum|mean|average)\b", cell)), None)):
            break
        notes.append(f"The closing row '{label}' was left out.")
        rows = rows[:-1]
    return rows


def _parse(text: str, mark: str) -> float:
    text = text.translate(_PADDING)
    if text.casefold() in _MISSING:
        return np.nan
    number = text.removesuffix("%")
    whole, _, rest = number.partition(mark)
    if _OTHER_MARK[mark] in whole:
        if not _GROUPED[_OTHER_MARK[mark]].fullmatch(whole):
            raise ValueError(text)
        whole = whole.replace(_OTHER_MARK[mark], "")
    number = f"{whole}.{rest}" if rest else whole
    if text.endswith("%"):
        # Moving the point, unlike dividing, gives exactly the number that the fraction would have been.
        return float(number) / 100 if "e" in number.lower() else float(f"{number}e-2")
    return float(number)


def _sample(column: Column) -> list[str]:
    return list(column.cells[:: max(1, len(column.cells) // _CELLS_SAMPLED)].tolist())


def _mark_between_thousands(column: Column) -> str | None:
    """Return the decimal mark that whole numbers such as 10,000 imply, if there are any."""
    cells = _sample(column)
    return next((_OTHER_MARK[mark] for mark in ".," if any(map(_GROUPED[mark].fullmatch, cells))), None)


def _decimal_mark(table: Table, name: str) -> str:
    """Tell the decimal mark from a column's cells, or else from the other columns: 1,500 alone could be either."""
    column = table.columns[name]
    others = [each for other, each in table.columns.items() if other != name and each.is_text]
    for each in (column, *others):
        marks = [mark for text in _sample(each) if (mark := _mark_shown(text))]
        if marks:
            return max(".,", key=marks.count)
    if doubtful := next((text for text in _sample(column) if "," in text and looks_numeric(text)), None):
        raise UserError(
            f"{table.origin}: the comma in '{doubtful}' (column '{name}') could mark decimals or thousands. "
            "Save the file without thousands separators, or with decimal points."
        )
    return "."


def _mark_shown(text: str) -> str | None:
    text = text.translate(_PADDING).removesuffix("%")
    marks = [character for character in text if character in ".,"]
    if not marks or not _NUMBER.fullmatch(text):
        return None
    if _GROUPED[marks[0]].fullmatch(text):
        return _OTHER_MARK[marks[0]] if len(marks) > 1 else None
    return marks[-1] if marks.count(marks[-1]) == 1 else None
