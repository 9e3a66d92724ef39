"""A log as named columns. They are sparse, since most tools log different things at different steps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.dtypes import StringDType
from numpy.typing import NDArray

from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.rows import column_key

MAX_LOG_BYTES = 300_000_000
MAX_LOG_ROWS = 3_000_000
# Larger chunks outlive the young generation, and the garbage collector then takes most of the time.
_CHUNK_ROWS = 250

Rows = NDArray[np.intp]


class NoValuesYet(UserError):
    """A log has no values, as at the start of a run."""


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
        if not matches:
            raise UserError(f"{self.origin} has no values in a column '{name}'. {suggest(name, self.columns)}")
        return matches[0]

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
            parts[name].append(_column(np.array(rows), values))
    return _joined(origin, format_name, parts, lines if any(lines) else None)


def table_of_cells(origin: str, format_name: str, names: Sequence[str], rows: Iterable[tuple[int, list[str]]]) -> Table:
    parts: dict[str, list[Column]] = defaultdict(list)
    lines: list[int] = []
    for chunk in _chunks(rows, origin):
        numbers = np.arange(len(lines), len(lines) + len(chunk))
        lines += [line for line, _ in chunk]
        for name, cells in zip(names, zip(*(cells for _, cells in chunk), strict=True), strict=True):
            parts[name].append(_text_column(numbers, cells))
    return _joined(origin, format_name, parts, lines)


def check_row_count(count: int, origin: str) -> None:
    if count > MAX_LOG_ROWS:
        raise UserError(f"{origin} has over {MAX_LOG_ROWS:,} rows, which is the limit. Keep every tenth row.")


def _chunks(items: Iterable[Any], origin: str) -> Iterator[list[Any]]:
    remaining, count = iter(items), 0
    while chunk := list(islice(remaining, _CHUNK_ROWS)):
        check_row_count(count := count + len(chunk), origin)
        yield chunk


def _gather(gathered: dict[str, tuple[list[int], list[Any]]], row: int, record: dict[str, Any], prefix: str) -> None:
    for key, value in record.items():
        if isinstance(value, dict):
            _gather(gathered, row, value, f"{prefix}{key}.")
        elif value is not None and not isinstance(value, list):
            rows, values = gathered[prefix + key]
            if not rows or rows[-1] != row:
                rows.append(row)
                values.append(value)


def _column(rows: Rows, values: list[Any]) -> Column:
    kinds = set(map(type, values))
    if kinds <= {int, float} and (int not in kinds or max(map(abs, values)) < 1e300):
        return Column(rows, np.array(values, dtype=float))
    texts = (str(value).lower() if isinstance(value, bool) else str(value) for value in values)
    return _text_column(rows, [text.encode("utf-8", "replace").decode() for text in texts])


def _text_column(rows: Rows, texts: Sequence[str]) -> Column:
    cells = np.array(
        [text.strip() if text.isascii() else normalize("NFC", text.strip()) for text in texts], dtype=StringDType()
    )
    filled = cells != ""
    return Column(rows, cells) if filled.all() else Column(rows[filled], cells[filled])


def _joined(origin: str, format_name: str, parts: dict[str, list[Column]], lines: list[int] | None) -> Table:
    columns = {}
    for name in list(parts):
        pieces = parts.pop(name)
        as_text = any(piece.is_text for piece in pieces)
        cells = [piece.cells.astype(StringDType(), copy=False) if as_text else piece.cells for piece in pieces]
        if name and sum(map(len, cells)):
            columns[name] = Column(np.concatenate([piece.rows for piece in pieces]), np.concatenate(cells))
    if not columns:
        raise NoValuesYet(f"{origin} has no rows of values. Check that it is a training log, and that it is whole.")
    return Table(origin, format_name, columns, None if lines is None else np.array(lines))
