"""Telling a log's format from its content, and reading it into a table."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.dtypes import StringDType

from rlscale.components.core.errors import UserError
from rlscale.components.core.rows import JSON_SUFFIXES, column_key, is_parquet, open_parquet
from rlscale.components.core.text_files import check_file, inner_suffix, read_text
from rlscale.components.scaling.logs.console import read_by_pattern, read_console
from rlscale.components.scaling.logs.json_logs import read_json, read_results, result_files, trainer_state_in
from rlscale.components.scaling.logs.names import score_rank
from rlscale.components.scaling.logs.spreadsheets import USE_A_PATTERN, no_table, read_delimited, read_workbook
from rlscale.components.scaling.logs.table import MAX_LOG_BYTES, Column, NoValuesYet, Table, check_row_count, is_numeric
from rlscale.components.scaling.logs.tensorboard import event_files, read_events

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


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
    return bool(event_files(folder) or trainer_state_in(folder) or result_files(folder))


def read_log(path: Path, how: HowToRead = HowToRead()) -> Table:
    if files := event_files(path):
        return read_events(str(path), files)
    path = trainer_state_in(path, is_growing=how.is_growing) or path
    if files := result_files(path):
        return read_results(path, files, how.encoding)
    check_file(path, MAX_LOG_BYTES)
    if is_parquet(path):
        return _spread_out(_read_parquet(path))
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    return _spread_out(read_workbook(path) if is_zip else _read_text(path, how))


def _read_text(path: Path, how: HowToRead) -> Table:
    suffix = inner_suffix(path)
    text = read_text(path, MAX_LOG_BYTES, whole_lines=how.is_growing and suffix != ".json", encoding=how.encoding)
    text = _COLOUR_CODE.sub("", text)
    if how.pattern:
        return read_by_pattern(text, str(path), how.pattern)
    if suffix in JSON_SUFFIXES:
        return read_json(text, path)
    is_json = re.match(r'\s*(\{\s*["}]|\[\s*\{)', text[:10_000])
    # Any text passes for a table of some kind, so one that has no score may be a console log.
    try:
        table = read_json(text, path) if is_json else read_delimited(text, path, how.header)
    except UserError as error:
        if suffix in (".csv", ".tsv"):
            raise
        with suppress(NoValuesYet):
            return read_console(text, str(path))
        if suffix in (".log", ".out") and USE_A_PATTERN not in str(error):
            raise NoValuesYet(f"{error} {USE_A_PATTERN}") from None
        raise
    if suffix not in (".csv", ".tsv") and not _has_a_score(table):
        with suppress(NoValuesYet):
            return read_console(text, str(path))
        if not any(map(is_numeric, table.columns.values())):
            raise no_table(path)
    return table


def _has_a_score(table: Table) -> bool:
    # A line of a console log that is taken for a header has values in its names.
    names = (name for name, column in table.columns.items() if is_numeric(column) and not re.search("[:=]", name))
    return any(score_rank(name) is not None for name in names)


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
    return replace(table, format="MLflow export", columns=columns)
