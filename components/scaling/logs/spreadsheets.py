"""Logs that are tables of cells: CSV and its kin, and Excel workbooks."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.rows import DelimitedText, NumberedRow
from rlscale.components.scaling.logs.table import (
    MAX_LOG_BYTES,
    MAX_LOG_ROWS,
    NoValuesYet,
    Table,
    check_row_count,
    looks_numeric,
    table_of_cells,
    table_of_records,
)

USE_A_PATTERN = "If it is a console log, say where its numbers are with --pattern."
_UNIT = re.compile(r"[-\u2013]*|%|[(\[].*[)\]]|m?s|sec|min|h|[KMGT]i?B|nats")


def read_delimited(text: str, path: Path, header: str = "") -> Table:
    """Read a table. A `header` that the file had before it was rotated stands in for a missing one."""
    if text.count("\n") > 2 * MAX_LOG_ROWS:
        check_row_count(text.count("\n"), str(path))
    table = DelimitedText(text, path, _heads_numbers)
    if header and header not in text and any(map(looks_numeric, table.columns)):
        table = DelimitedText(f"{header}\n{text}", path, _heads_numbers)
    name = {"\t": "TSV"}.get(table.delimiter, "CSV")
    if any(each.endswith("__MIN") for each in table.columns):
        name = "W&B export"
    elif table.columns == ["Wall time", "Step", "Value"]:
        name = "TensorBoard export"
    return replace(table_of_cells(str(path), name, *_names_and_rows(table, path)), header=table.header)


def no_table(path: Path) -> NoValuesYet:
    return NoValuesYet(
        f"{path} is not a table of numbers, and has no names and values under a step, as in 'step 10 reward=0.5'. "
        f"{USE_A_PATTERN}"
    )


def _names_and_rows(table: DelimitedText, path: Path) -> tuple[list[str], Iterator[NumberedRow]]:
    names = table.columns
    if all(looks_numeric(name) for name in names if name):
        raise UserError(f"{path} has no header. Add a first line that names the columns, such as compute,score.")
    if len(names) < 2:
        raise no_table(path)
    rows = iter(table)
    first = list(islice(rows, 1))
    if first and _only_units(units := first[0][1]):
        # A percent sign there changes what the numbers mean, so it joins the column's name.
        names = [f"{each} (%)" if "%" in unit else each for each, unit in zip(names, units, strict=True)]
        first = []
    return names, chain(first, rows)


def _heads_numbers(cells: list[str], below: list[list[str]]) -> bool:
    """Say whether a row is a log's header: two or more names, numbers below them, and no wider table after it."""
    names = [cell for cell in cells if cell.strip()]
    below = below[1:] if below and _only_units(below[0]) else below
    if len(names) < 2 or any(map(looks_numeric, names)) or not below:
        return False
    later = ([cell for cell in row if cell.strip()] for row in below[:5] if row != cells)
    has_later_header = any(len(row) >= len(names) and not any(map(looks_numeric, row)) for row in later)
    return any(map(looks_numeric, below[0])) and not has_later_header


def _only_units(cells: list[str]) -> bool:
    return all(_UNIT.fullmatch(cell.strip()) for cell in cells)


def read_workbook(path: Path) -> Table:
    """Read the sheets that hold a table of numbers. The column "sheet" tells them apart."""

    def records() -> Iterator[tuple[int, dict[str, str]]]:
        for title, text in _sheets_as_text(path):
            with suppress(NoValuesYet):
                names, rows = _names_and_rows(DelimitedText(text, path, _heads_numbers), path)
                numeric = ((line, cells) for line, cells in rows if any(map(looks_numeric, cells)))
                yield from ((line, {"sheet": title} | dict(zip(names, cells, strict=True))) for line, cells in numeric)

    return table_of_records(str(path), "Excel workbook", records())


def _sheets_as_text(path: Path) -> list[tuple[str, str]]:
    import openpyxl

    sheets = []
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if sum(each.file_size for each in zipfile.ZipFile(file).infolist()) > MAX_LOG_BYTES:
                raise UserError(f"{path} unpacks to over {MAX_LOG_BYTES / 1e6:.0f} MB, the limit. Save it as CSV.")
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                for sheet in workbook.worksheets:
                    # Some programs state a sheet's size wrongly, and only that much would be read.
                    sheet.reset_dimensions()
                    csv.writer(text := io.StringIO(), "excel-tab").writerows(sheet.iter_rows(values_only=True))
                    sheets.append((sheet.title, text.getvalue().replace("\r\n", "\n")))
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError, OSError) as error:
        raise UserError(
            f"{path} is a zip archive, but not a readable .xlsx workbook ({first_line(error)}). "
            "Unpack it, or save it as CSV."
        ) from error
    return [(title, text) for title, text in sheets if text.strip()]
