"""Telling a log's format from its content, and reading those that are tables: CSV and its kin, Excel and Parquet."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.rows import JSON_SUFFIXES, DelimitedText, NumberedRow, column_key, is_parquet, open_parquet
from rlscale.components.core.text_files import COMPRESSED, check_file, inner_suffix, read_text
from rlscale.components.scaling.logs import wandb_runs
from rlscale.components.scaling.logs.console import read_by_pattern, read_console, table_of_scan
from rlscale.components.scaling.logs.console_scan import scan_file
from rlscale.components.scaling.logs.json_logs import read_json, read_results, result_files, trainer_state_in
from rlscale.components.scaling.logs.names import score_rank
from rlscale.components.scaling.logs.table import (
    MAX_LOG_BYTES,
    MAX_LOG_ROWS,
    Column,
    NoValuesYet,
    Table,
    check_row_count,
    column_of_values,
    is_numeric,
    looks_numeric,
    table_of_cells,
    table_of_records,
)
from rlscale.components.scaling.logs.tensorboard import event_files, read_events

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_START_OF_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*\{)')
_BYTES_OF_A_BEGINNING, _BYTES_OF_A_SAMPLE = 2**20, 2**16

_USE_A_PATTERN = "If it is a console log, say where its numbers are with --pattern."
_UNIT = re.compile(r"[-\u2013]*|%|[(\[].*[)\]]|m?s|sec|min|h|[KMGT]i?B|nats")


@dataclass(frozen=True, kw_only=True)
class HowToRead:
    pattern: str | None = None
    encoding: str | None = None
    is_growing: bool = False
    """Whether the log is still being written, so that its last line may be cut short."""
    header: str = ""
    """The header that a growing table had before its file was rotated."""


def is_one_log(folder: Path) -> bool:
    """Say whether a folder is the log of one run, as opposed to holding a log for each of several."""
    return bool(wandb_runs.run_files(folder) or event_files(folder) or trainer_state_in(folder) or result_files(folder))


def read_log(name: str | Path, how: HowToRead = HowToRead()) -> Table:
    if str(name).startswith(wandb_runs.PREFIX):
        return wandb_runs.read_run_by_name(str(name))
    path = Path(name).expanduser()
    if files := wandb_runs.run_files(path):
        return wandb_runs.read_run_files(str(path), files)
    if files := event_files(path):
        return read_events(str(path), files)
    path = trainer_state_in(path, is_growing=how.is_growing) or path
    if files := result_files(path):
        return read_results(path, files, how.encoding)
    check_file(path, MAX_LOG_BYTES)
    if is_parquet(path):
        return spread_out(_read_parquet(path))
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    return spread_out(_read_workbook(path) if is_zip else _read_text(path, how))


def _read_text(path: Path, how: HowToRead) -> Table:
    if table := _read_large_console_log(path, how):
        return table
    suffix = inner_suffix(path)
    text = read_text(path, MAX_LOG_BYTES, whole_lines=how.is_growing and suffix != ".json", encoding=how.encoding)
    text = _COLOUR_CODE.sub("", text)
    if how.pattern:
        return read_by_pattern(text, str(path), how.pattern)
    if suffix in JSON_SUFFIXES:
        return read_json(text, path)
    is_json = _START_OF_JSON.match(text[:10_000])
    # Any text passes for a table of some kind, so one that has no score may be a console log.
    try:
        table = read_json(text, path) if is_json else _read_delimited(text, path, how.header)
    except UserError as error:
        if suffix in (".csv", ".tsv"):
            raise
        with suppress(NoValuesYet):
            return read_console(text, str(path))
        if suffix in (".log", ".out") and _USE_A_PATTERN not in str(error):
            raise NoValuesYet(f"{error} {_USE_A_PATTERN}") from None
        raise
    if suffix not in (".csv", ".tsv") and not _has_a_score(table):
        with suppress(NoValuesYet):
            return read_console(text, str(path))
        if not any(map(is_numeric, table.columns.values())):
            raise _no_table(path)
    return table


def _read_large_console_log(path: Path, how: HowToRead) -> Table | None:
    """Read a large file as a stream, if it is in UTF-8 and does not begin as a table with a score does."""
    is_named_otherwise = path.suffix.lower() in (*COMPRESSED, *JSON_SUFFIXES, ".csv", ".tsv")
    if how.pattern or how.encoding or is_named_otherwise or path.stat().st_size <= _BYTES_OF_A_BEGINNING:
        return None
    with suppress(UnicodeError, NoValuesYet):
        with path.open(encoding="utf-8-sig") as file:
            beginning = file.read(_BYTES_OF_A_BEGINNING).rpartition("\n")[0]
        sample = _COLOUR_CODE.sub("", beginning[: beginning.find("\n", _BYTES_OF_A_SAMPLE)])
        with suppress(UserError):
            if _START_OF_JSON.match(sample[:10_000]):
                read_json(sample, path)
                return None
            if _has_a_score(_read_delimited(sample, path, how.header)):
                return None
        return table_of_scan(scan_file(path, is_growing=how.is_growing), beginning, str(path))
    return None


def _has_a_score(table: Table) -> bool:
    # A line of a console log that is taken for a header has values in its names.
    names = (name for name, column in table.columns.items() if is_numeric(column) and not re.search("[:=]", name))
    return any(score_rank(name) is not None for name in names)


def _read_parquet(path: Path) -> Table:
    with open_parquet(path) as file:
        check_row_count(file.metadata.num_rows, str(path))
        columns = {name: column_of_arrow(file.read([name]).column(0)) for name in file.schema_arrow.names}
    if not (filled := {name: column for name, column in columns.items() if column and len(column.rows)}):
        raise UserError(f"{path} has no rows of values. Export it again.")
    return Table(str(path), "Parquet", filled, empty=tuple(name for name in columns if name not in filled))


def column_of_arrow(values: Any) -> Column | None:
    """Read an array of Arrow as numbers or text, with durations in seconds. Lists and bytes give None."""
    import pyarrow
    from pyarrow import types

    rows, present = np.flatnonzero(values.is_valid().to_numpy(zero_copy_only=False)), values.drop_null()
    kind = values.type.value_type if types.is_dictionary(values.type) else values.type
    if types.is_duration(kind):
        return Column(rows, present.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        return Column(rows, present.cast(pyarrow.float64(), safe=False).to_numpy())
    if types.is_nested(kind) or types.is_binary(kind):
        return None
    texts = present.to_pylist() if types.is_dictionary(values.type) else present.cast(pyarrow.string()).to_pylist()
    return column_of_values(rows, texts)


def spread_out(table: Table) -> Table:
    """Give each metric a column of its own, if the table has a row for each metric and step as MLflow exports it."""
    names = {column_key(name): name for name in table.columns}
    key = next((names[each] for each in ("key", "metric", "metric_name", "tag") if each in names), None)
    if key is None or "value" not in names or is_numeric(table.columns[key]):
        return table
    keys, values = table.columns[key], table.columns[names["value"]]
    columns = {name: column for name, column in table.columns.items() if name not in (key, names["value"])}
    for metric in dict.fromkeys(keys.cells.tolist()):
        column = values.on(keys.rows[keys.cells == metric])
        if len(column.rows):
            columns[f"metric {metric}" if metric in columns else metric] = column
    return replace(table, format="MLflow export", columns=columns)


def _read_delimited(text: str, path: Path, header: str = "") -> Table:
    """Read a table. A `header` that the file had before it was rotated stands in for a missing one."""
    if text.count("\n") > 2 * MAX_LOG_ROWS:
        check_row_count(text.count("\n"), str(path))
    table = DelimitedText(text, path, _heads_numbers)
    if header and header not in text and any(map(looks_numeric, table.columns)):
        table = DelimitedText(f"{header}\n{text}", path, _heads_numbers)
    name = "TSV" if table.delimiter == "\t" else "CSV"
    if any(each.endswith("__MIN") for each in table.columns):
        name = "W&B export"
    elif table.columns == ["Wall time", "Step", "Value"]:
        name = "TensorBoard export"
    return replace(table_of_cells(str(path), name, *_names_and_rows(table, path)), header=table.header)


def _no_table(path: Path) -> NoValuesYet:
    return NoValuesYet(
        f"{path} is not a table of numbers, and has no names and values under a step, as in 'step 10 reward=0.5'. "
        f"{_USE_A_PATTERN}"
    )


def _names_and_rows(table: DelimitedText, path: Path) -> tuple[list[str], Iterator[NumberedRow]]:
    names = table.columns
    if all(looks_numeric(name) for name in names if name):
        raise UserError(f"{path} has no header. Add a first line that names the columns, such as compute,score.")
    if len(names) < 2:
        raise _no_table(path)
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


def _read_workbook(path: Path) -> Table:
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
                    text = io.StringIO()
                    csv.writer(text, "excel-tab").writerows(sheet.iter_rows(values_only=True))
                    sheets.append((sheet.title, text.getvalue().replace("\r\n", "\n")))
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError, OSError) as error:
        raise UserError(
            f"{path} is a zip archive, but not a readable .xlsx workbook ({first_line(error)}). "
            "Unpack it, or save it as CSV."
        ) from error
    return [(title, text) for title, text in sheets if text.strip()]
