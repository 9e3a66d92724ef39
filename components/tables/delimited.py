"""CSV and its relatives: finds the delimiter, and the header below any title rows."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

from rlscale.components.errors import UserError

_DELIMITERS = ("\t", ";", ",", "|")
_PROBE_ROWS = 60
_PROBE_CHARACTERS = 1_000_000

NumberedRow = tuple[int, list[str]]
HeaderTest = Callable[[list[str], list[list[str]]], bool]
"""Given a row and the rows below it, whether it is the header."""


class DelimitedText:
    def __init__(self, text: str, path: Path, is_header: HeaderTest) -> None:
        """The header is the first row that `is_header` accepts, or else the first full row."""
        csv.field_size_limit(2**31 - 1)
        self._text = text
        self._path = path
        probes = {delimiter: _probe(text, delimiter) for delimiter in _DELIMITERS}
        self.delimiter = max(probes, key=lambda delimiter: _fitness(probes[delimiter], is_header))
        rows = probes[self.delimiter]
        if not rows:
            raise UserError(f"{path} has no rows. Check that it was saved or copied whole.")
        self._header_line, header = _header(rows, is_header)
        self.columns = [name.strip() for name in header]
        repeated = [name for name, count in Counter(self.columns).items() if name and count > 1]
        if repeated:
            raise UserError(f"{path} has two columns named '{repeated[0]}'. Rename one of them.")

    def __iter__(self) -> Iterator[NumberedRow]:
        """Each data row, as wide as the header, with its line number."""
        width = len(self.columns)
        first_name = self.columns[0]
        for line, cells in _rows(self._text, self.delimiter, self._path):
            if line <= self._header_line:
                continue
            if len(cells) != width:
                if any(cell.strip() for cell in cells[width:]):
                    raise UserError(
                        f"{self._path}, line {line}: {len(cells)} cells under a header of {width}. "
                        f"Put quotes around any cell that contains {self.delimiter!r}."
                    )
                cells = (cells + [""] * width)[:width]
            # Files joined end to end repeat their header.
            if cells[0].strip("\ufeff ") != first_name or [c.strip() for c in cells[1:]] != self.columns[1:]:
                yield line, cells


def _rows(text: str, delimiter: str, path: Path | None) -> Iterator[NumberedRow]:
    """Rows that are not blank. With a path, a quote that never closes is an error."""
    # The extra line comes back as a row of its own unless an open quote swallows it.
    end = "\0end"
    reader = csv.reader(chain(_lines(text), [end]), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        if cells and cells[-1].endswith(end):
            if cells != [end] and path:
                raise UserError(f"{path}, line {line}: a quote opens and never closes. Close or remove it.")
        elif "".join(cells).strip():
            yield line, cells
        line = reader.line_num + 1


def _lines(text: str) -> Iterator[str]:
    """In pieces, since StringIO takes four bytes for each character."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _PROBE_CHARACTERS) + 1 or len(text)
        yield from io.StringIO(text[start:end])
        start = end


def _probe(text: str, delimiter: str) -> list[NumberedRow]:
    return list(islice(_rows(text[:_PROBE_CHARACTERS], delimiter, None), _PROBE_ROWS))


def _header(rows: list[NumberedRow], is_header: HeaderTest) -> NumberedRow:
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual = Counter(filled).most_common(1)[0][0]
    full = next(row for row, count in zip(rows, filled, strict=True) if count >= usual)
    return _accepted_header(rows, is_header) or full


def _accepted_header(rows: list[NumberedRow], is_header: HeaderTest) -> NumberedRow | None:
    cells = [row for _, row in rows]
    return next((row for index, row in enumerate(rows) if is_header(row[1], cells[index + 1 :])), None)


def _fitness(rows: list[NumberedRow], is_header: HeaderTest) -> tuple[bool, bool, float]:
    if not rows:
        return False, False, 0.0
    line, header = _header(rows, is_header)
    below = [len(cells) == len(header) for number, cells in rows if number >= line]
    return _accepted_header(rows, is_header) is not None, len(header) > 1, sum(below) / len(below)
