"""Any supported file as rows of named values."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlscale.components.errors import UserError, first_line
from rlscale.components.tables.delimited import DelimitedText, HeaderTest
from rlscale.components.tables.json_rows import JSON_SUFFIXES, json_rows
from rlscale.components.text_files import check_file, read_text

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
