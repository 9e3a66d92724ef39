"""Telling a log's format from its content, and reading it into a table."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.dtypes import StringDType

from rlscale.components.core.errors import UserError
from rlscale.components.core.rows import JSON_SUFFIXES, DelimitedText, column_key, is_parquet, json_rows, open_parquet
from rlscale.components.core.text_files import check_file, read_text
from rlscale.components.scaling.logs.numbers import is_numeric, looks_numeric
from rlscale.components.scaling.logs.table import (
    MAX_LOG_BYTES,
    MAX_LOG_ROWS,
    Column,
    Table,
    check_row_count,
    table_of_cells,
    table_of_records,
)
from rlscale.components.scaling.logs.tensorboard import event_files, read_events

_VERL_STEP = re.compile(r"(?<![\w/])step:(\d+) - ([^\n]*)")
_VERL_VALUE = re.compile(r"(?:np\.\w+\(|tensor\()?([-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf))")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_UNIT = re.compile(r"[-\u2013]*|%|[(\[].*[)\]]")
_ARCHIVES = {b"PK\x03\x04": "a spreadsheet or a zip archive", b"\x1f\x8b": "compressed", b"\xd0\xcf": "a spreadsheet"}


def read_log(path: Path) -> Table:
    if files := event_files(path):
        return table_of_records(str(path), "TensorBoard events", read_events(files))
    if (path / "trainer_state.json").is_file():
        path /= "trainer_state.json"
    check_file(path, MAX_LOG_BYTES)
    return _spread_out(_read_parquet(path) if is_parquet(path) else _read_text(path))


def _read_text(path: Path) -> Table:
    with path.open("rb") as file:
        start = file.read(4)
    for signature, kind in _ARCHIVES.items():
        if start.startswith(signature):
            raise UserError(f"{path} is {kind}. Unpack it, or save it as CSV.")
    text = read_text(path, MAX_LOG_BYTES)
    if path.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*(\{\s*["}]|\[\s*\{)', text[:10_000]):
        return _read_json(text, path)
    if "step:" in text and _VERL_STEP.search(text):
        return table_of_records(str(path), "verl console log", _verl_records(text))
    if text.count("\n") > 2 * MAX_LOG_ROWS:
        check_row_count(text.count("\n"), str(path))
    return _read_delimited(text, path)


def _read_json(text: str, path: Path) -> Table:
    if '"log_history"' in text:
        history = next(json_rows(text, path), (0, {}))[1].get("log_history")
        if isinstance(history, list):
            records = ((0, record) for record in history if isinstance(record, dict))
            return table_of_records(str(path), "TRL trainer_state.json", records)
    is_array = text[:10_000].lstrip().startswith("[")
    rows = json_rows(text, path)
    return table_of_records(str(path), "JSON", ((0 if is_array else line, row) for line, row in rows))


def _verl_records(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    line, counted = 1, 0
    for match in _VERL_STEP.finditer(text):
        line += text.count("\n", counted, match.start())
        counted = match.start()
        record: dict[str, Any] = {"step": int(match[1])}
        for field in _COLOUR_CODE.sub("", match[2]).split(" - "):
            name, _, rest = field.partition(":")
            if value := _VERL_VALUE.match(rest):
                record[name.strip()] = float(value[1])
        yield line, record


def _read_delimited(text: str, path: Path) -> Table:
    table = DelimitedText(text, path, _heads_numbers)
    names = table.columns
    if all(looks_numeric(name) for name in names if name):
        raise UserError(f"{path} has no header. Add a first line that names the columns, such as compute,score.")
    if len(names) < 2:
        raise UserError(
            f"{path} is not a table or a log that rlscale knows. Use CSV, TSV, Parquet, JSON Lines, "
            "trainer_state.json, a verl console log or TensorBoard events."
        )
    name = {"\t": "TSV"}.get(table.delimiter, "CSV")
    if any(each.endswith("__MIN") for each in names):
        name = "W&B export"
    elif names == ["Wall time", "Step", "Value"]:
        name = "TensorBoard export"
    rows = iter(table)
    first = list(islice(rows, 1))
    if first and _only_units(units := first[0][1]):
        # A percent sign there changes what the numbers mean, so it joins the column's name.
        names = [f"{each} (%)" if "%" in unit else each for each, unit in zip(names, units, strict=True)]
        first = []
    return table_of_cells(str(path), name, names, chain(first, rows))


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


def _read_parquet(path: Path) -> Table:
    import pyarrow

    columns = {}
    with open_parquet(path) as file:
        check_row_count(file.metadata.num_rows, str(path))
        for name in file.schema_arrow.names:
            values = file.read([name]).column(0).combine_chunks()
            rows, present = np.flatnonzero(values.is_valid().to_numpy(zero_copy_only=False)), values.drop_null()
            kind = values.type.value_type if pyarrow.types.is_dictionary(values.type) else values.type
            if pyarrow.types.is_integer(kind) or pyarrow.types.is_floating(kind) or pyarrow.types.is_decimal(kind):
                columns[name] = Column(rows, present.cast(pyarrow.float64(), safe=False).to_numpy())
            elif not (pyarrow.types.is_nested(kind) or pyarrow.types.is_binary(kind)):
                columns[name] = Column(rows, np.array(present.cast(pyarrow.string()).to_pylist(), dtype=StringDType()))
    if not any(len(column.rows) for column in columns.values()):
        raise UserError(f"{path} has no rows of values. Export it again.")
    return Table(str(path), "Parquet", {name: column for name, column in columns.items() if len(column.rows)})


def _spread_out(table: Table) -> Table:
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
    return Table(table.origin, "MLflow export", columns, table.lines)
