"""Any supported file as rows of named values."""

import ast
import csv
import io
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.text_files import check_file, read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_BETWEEN_VALUES = re.compile(r"[\s\ufeff\x1a]*")
_OPENS_A_BLOCK = re.compile(r"\[|\{[ \t]*\n")
_DELIMITERS = ("\t", ";", ",", "|")
_PROBE_ROWS = 60
_PROBE_CHARACTERS = 1_000_000


def structured(cell: Any) -> Any:
    """A list or mapping that a flat file saved as JSON or as Python text. Anything else comes back as it is."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings(action="ignore"):
                return read(cell.strip())
    return cell


def json_rows(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with the line on which it (or its array) starts."""
    decoder = json.JSONDecoder(strict=False)
    position, line, counted = 0, 1, 0
    while (position := _skip_blanks(text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "too large or too deep"
            # In JSON Lines a row that is cut short is noticed only on the next line.
            spans_lines = isinstance(error, json.JSONDecodeError) and _OPENS_A_BLOCK.match(text, counted)
            where = getattr(error, "lineno", line) if spans_lines else line
            raise UserError(f"{path}, line {where}: not valid JSON ({reason}). Correct or remove that line.") from error
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                raise UserError(f"{path}, line {line}: a row is not a JSON object. Write rows as {{...}}.")
            yield line, row


def _skip_blanks(text: str, position: int) -> int:
    match = _BETWEEN_VALUES.match(text, position)
    return match.end() if match else position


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


Row = dict[str, Any]


def column_key(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return "_".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").replace("-", " ").split())


def by_key(row: Row) -> Row:
    return {column_key(name): cell for name, cell in row.items()}


def is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def read_rows(path: Path, is_header: HeaderTest, max_bytes: int) -> Iterator[tuple[str, Row]]:
    """Each row, after a phrase such as 'line 3' that says where it is."""
    check_file(path, max_bytes)
    if is_parquet(path):
        return ((f"row {number}", row) for number, row in enumerate(_parquet_rows(path), 1))
    text = read_text(path, max_bytes)
    if path.suffix.lower() in JSON_SUFFIXES or text[:1000].lstrip().startswith("{"):
        return ((f"line {line}", row) for line, row in json_rows(text, path))
    table = DelimitedText(text, path, is_header)
    return ((f"line {line}", dict(zip(table.columns, cells, strict=True))) for line, cells in table)


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        yield pyarrow.parquet.ParquetFile(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not readable Parquet ({first_line(error)}). Export it again.") from error


def _parquet_rows(path: Path) -> Iterator[Row]:
    with open_parquet(path) as file:
        for batch in file.iter_batches(4096):
            yield from batch.to_pylist()
