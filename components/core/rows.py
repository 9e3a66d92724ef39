"""Reading CSV, JSON and Parquet files as rows of named values."""

import ast
import csv
import json
import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import Any

from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.text_files import check_file, inner_suffix, read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_START_OF_VALUE = re.compile(r"[^\s\ufeff\x1a]")
_OPENS_A_BLOCK = re.compile(r"\[|\{[ \t]*\n")
_DELIMITERS = "\t;,|"
_PROBE_ROWS = 60
_PROBE_CHARACTERS = 1_000_000


def structured(cell: Any) -> Any:
    """Read a list or mapping that a cell holds as JSON or as Python text. Return any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings(action="ignore"):
                return read(cell.strip())
    return cell


def with_dotted_keys(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn mappings inside a mapping into keys such as a.b. Lists stay as they are."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= with_dotted_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def json_rows(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each JSON object, with the line on which it or its array starts."""
    decoder = json.JSONDecoder(strict=False)
    position, line, counted = 0, 1, 0
    while start := _START_OF_VALUE.search(text, position):
        position = start.start()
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


NumberedRow = tuple[int, list[str]]
HeaderTest = Callable[[list[str], list[list[str]]], bool]
"""Says whether a row is the header, given the rows below it."""


class DelimitedText:
    def __init__(self, text: str, path: Path, is_header: HeaderTest) -> None:
        """The header is the first row that `is_header` accepts, or else the first full row."""
        csv.field_size_limit(2**31 - 1)
        self._text = text
        self._path = path
        self.delimiter, (self._header_line, header) = _find_header(text[:_PROBE_CHARACTERS], path, is_header)
        self.columns = [name.strip() for name in header]
        repeated = [name for name, count in Counter(self.columns).items() if name and count > 1]
        if repeated:
            raise UserError(f"{path} has two columns named '{repeated[0]}'. Rename one of them.")

    @property
    def header(self) -> str:
        return self._text[:_PROBE_CHARACTERS].split("\n", self._header_line)[self._header_line - 1]

    def __iter__(self) -> Iterator[NumberedRow]:
        """Yield each row below the header with its line number, padded to the header's width."""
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


def _find_header(start: str, path: Path, is_header: HeaderTest) -> tuple[str, NumberedRow]:
    """Look for the header under any title, with each delimiter in turn. Without one, take the first full row."""
    for delimiter in _DELIMITERS:
        rows = list(islice(_rows(start, delimiter, None), _PROBE_ROWS))
        for index, (line, cells) in enumerate(rows):
            if is_header(cells, [below for _, below in rows[index + 1 :]]):
                return delimiter, (line, cells)
    try:
        delimiter = csv.Sniffer().sniff(start[:5000], _DELIMITERS).delimiter
    except csv.Error:
        delimiter = ","
    if not (rows := list(islice(_rows(start, delimiter, None), _PROBE_ROWS))):
        raise UserError(f"{path} has no rows. Check that it was saved or copied whole.")
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    return delimiter, next(row for row, count in zip(rows, filled, strict=True) if count >= mode(filled))


def _rows(text: str, delimiter: str, path: Path | None) -> Iterator[NumberedRow]:
    """Yield the rows that are not blank. If a path is given, a quote that never closes is an error."""
    # The extra line comes back as a row of its own unless an open quote swallows it.
    end = "\0end"
    reader = csv.reader(
        chain(map(re.Match.group, re.finditer(r".*\n?", text)), [end]), delimiter=delimiter, skipinitialspace=True
    )
    line = 1
    for cells in reader:
        if cells and cells[-1].endswith(end):
            if cells != [end] and path:
                raise UserError(f"{path}, line {line}: a quote opens and never closes. Close or remove it.")
        elif "".join(cells).strip():
            yield line, cells
        line = reader.line_num + 1


Row = dict[str, Any]


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Normalise a column's name, so that names match whatever their case and spacing."""
    return "_".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").replace("-", " ").split())


def text_of(value: Any) -> str:
    """Return a cell as text, or nothing if it holds neither text nor a number."""
    if isinstance(value, list) and len(value) == 1:
        return text_of(value[0])
    if isinstance(value, float):
        # Written out in full, since 1e-05 would read as an expression in e.
        return f"{Decimal(repr(value)).normalize():f}" if math.isfinite(value) else ""
    if not isinstance(value, str | int | Decimal):
        return ""
    return str(value).replace("\r\n", "\n").strip().encode("utf-8", "replace").decode()


def is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def read_rows(
    path: Path, is_header: HeaderTest, max_bytes: int, *, encoding: str | None = None
) -> Iterator[tuple[str, Row]]:
    """Yield each row of a file, with a phrase such as 'line 3' that says where it is."""
    check_file(path, max_bytes)
    if is_parquet(path):
        return ((f"row {number}", row) for number, row in enumerate(_parquet_rows(path), 1))
    text = read_text(path, max_bytes, encoding=encoding)
    if inner_suffix(path) in JSON_SUFFIXES or text[:1000].lstrip().startswith("{"):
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
