"""What may stand for a log: a path, an address, a data frame, arrays or columns, and how each becomes a table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rlscale.components.core.errors import UserError, first_line
from rlscale.components.scaling.logs import wandb_runs
from rlscale.components.scaling.logs.formats import column_of_arrow, is_one_log, spread_out
from rlscale.components.scaling.logs.names import compute_rank
from rlscale.components.scaling.logs.series import Series
from rlscale.components.scaling.logs.table import (
    Column,
    NoValuesYet,
    Table,
    check_row_count,
    column_of_values,
    is_numeric,
    table_of_records,
)

INDEX = "index.csv"
_NOT_LOGS = (".md", ".png", ".svg", ".pdf", ".yaml", ".yml", ".py", ".html", ".ipynb")
_WHAT_A_SOURCE_IS = "Give a path, a data frame, a dict of columns, an array of scores, or a pair (compute, scores)."


class Values(Protocol):
    """An array, or a data frame of any library that narwhals knows."""

    def __array__(self) -> Any: ...


class LazyFrame(Protocol):
    def collect(self) -> Any: ...


class AlreadyRead(Protocol):
    @property
    def series(self) -> Series: ...


Log = str | Table | Series
"""One log: its path or address, its values, or the curve that was read from it."""


@dataclass(frozen=True)
class Named:
    """A source that has been taken apart into its logs, which are the seeds of one recipe."""

    name: str
    logs: list[Log]


Source = str | os.PathLike[str] | Values | LazyFrame | Mapping[Any, Any] | Sequence[Any] | AlreadyRead | Named
"""One recipe's log, or a list of its seeds' logs."""
Sources = Source
"""Several runs: a list of sources, a mapping of names to them, or one source that holds them all."""


def holds_logs(sources: Sources) -> bool:
    """Tell logs from a study, which is one YAML file, a study's store, a dict of settings or a bare name."""
    if isinstance(sources, list | tuple) and len(sources) == 1:
        sources = sources[0]
    if isinstance(sources, Mapping):
        return not {"models", "tiers"} <= sources.keys()
    if not isinstance(sources, str | os.PathLike):
        return not hasattr(sources, "tiers") or _from_native(sources) is not None
    text, path = os.fspath(sources), Path(sources).expanduser()
    if path.is_dir():
        return not (path / "study.json").exists()
    if path.suffix.lower() in (".yaml", ".yml"):
        return False
    return path.exists() or is_address(text) or "," in text or "/" in text


def is_address(name: str) -> bool:
    return name.startswith(("runs:/", wandb_runs.PREFIX))


def list_sources(sources: Sources, x: str | None = None) -> list[str | Named]:
    """List several runs' sources. A path or an address that was given no name stays text."""
    if isinstance(sources, Mapping) and not _are_columns(sources, x):
        return [Named(str(name), take_apart(each, f"'{name}'").logs) for name, each in sources.items()]
    if isinstance(sources, str | os.PathLike):
        return [os.fspath(sources)]
    if not isinstance(sources, list | tuple):
        return [take_apart(sources)]
    if sources and (_is_flat(sources) or _are_records(sources) or _is_compute_and_scores(list(sources))):
        return [take_apart(sources)]
    return [
        os.fspath(each) if isinstance(each, str | os.PathLike) else take_apart(each, f"run {number}")
        for number, each in enumerate(sources, 1)
    ]


def take_apart(source: Source, name: str = "") -> Named:
    """Return a source's logs, with a name to show. `name` serves for one that has none of its own."""
    if isinstance(source, Named):
        return source
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source)
        logs = logs_named(text)
        if len(logs) > 1 and "," not in text and wandb_runs.holds_any_runs(text):
            raise UserError(
                f"{text} holds {len(logs)} runs. Name one, such as {logs[-1]}, or join the seeds of one recipe by "
                "commas. To compare them all, give it to `rlscale compare` as the only source."
            )
        return Named(Path(text).name or text, list(logs))
    if isinstance(series := getattr(source, "series", None), Series):
        return Named(series.name or name, [series])
    if table := _table_of(source, name):
        return Named(table.origin, [table])
    assert isinstance(source, list | tuple)
    seeds = [take_apart(each, f"seed {number} of {name or 'the list'}") for number, each in enumerate(source, 1)]
    return Named(name or f"{len(seeds)} seeds", [log for seed in seeds for log in seed.logs])


def logs_in(folder: Path) -> list[Path]:
    shown = (path for path in folder.iterdir() if not path.name.startswith(".") and path.name.casefold() != INDEX)
    return wandb_runs.one_for_each_run(sorted(path for path in shown if path.suffix.lower() not in _NOT_LOGS))


def logs_named(source: str) -> list[str]:
    """List the logs that a source stands for: itself, those joined by commas, or those in a folder or project."""
    path = Path(source).expanduser()
    if path.is_dir() and not is_one_log(path):
        return [str(each) for each in logs_in(path)] or [source]
    return [source] if path.exists() else [run for part in source.split(",") for run in wandb_runs.runs_named(part)]


def _table_of(source: Any, name: str) -> Table | None:
    """Read values that are in memory. A list of sources gives None."""
    if isinstance(source, Mapping):
        return _table_of_mapping(name or "the dict", source)
    if isinstance(source, np.ndarray) and source.dtype.names:
        return _table_of_columns(name or "the array", "array", {each: source[each] for each in source.dtype.names})
    if isinstance(source, np.ndarray) and source.shape[1:] == (1,):
        source = source[:, 0]
    if isinstance(source, list | tuple) and _are_records(source):
        records = ((0, {str(key): _plain(value) for key, value in row.items()}) for row in source)
        return spread_out(table_of_records(name or "the list of rows", "rows", records))
    if _is_flat(source):
        return _table_of_scores(name or "the array", source)
    if (frame := _from_native(source)) is not None:
        return _table_of_frame(name or "the data frame", frame)
    if not isinstance(source, list | tuple | np.ndarray) or getattr(source, "ndim", 2) != 2:
        raise UserError(f"A value of type {type(source).__name__} is no log. {_WHAT_A_SOURCE_IS}")
    if len(source) > 2 and all(_is_flat(row) and len(row) == 2 for row in source):
        source = tuple(zip(*source, strict=True))
    if _is_compute_and_scores(tuple(source) if isinstance(source, np.ndarray) else source):
        return _table_of_columns(name or "the arrays", "arrays", {"compute": source[0], "score": source[1]})
    if isinstance(source, np.ndarray):
        raise UserError(
            f"{name or 'The array'} has the shape {source.shape}, and is not compute beside scores. "
            "Give a pair (compute, scores), or a list with an array of scores for each seed."
        )
    return None


def _table_of_mapping(origin: str, given: Mapping[Any, Any]) -> Table:
    if given and _is_flat(list(given)) and _is_flat(list(given.values())):
        return _table_of_columns(origin, "columns", {"compute": list(given), "score": list(given.values())})
    if given and not any(map(_is_flat, given.values())) and not any(isinstance(each, list) for each in given.values()):
        raise UserError(f"No value of {origin} is a column. If it holds runs by their names, give it to `compare`.")
    return _table_of_columns(origin, "columns", given)


def _from_native(source: Any) -> Any:
    """Return a data frame of any library as one of narwhals, and None for anything else."""
    import narwhals

    try:
        frame = narwhals.from_native(source, pass_through=True)
        if isinstance(frame, narwhals.LazyFrame):
            return frame.collect()
    except narwhals.exceptions.NarwhalsError as error:
        raise UserError(f"The data frame cannot be read: {first_line(error).rstrip(':')}.") from None
    return frame if isinstance(frame, narwhals.DataFrame) else None


def _table_of_frame(origin: str, frame: Any) -> Table:
    import narwhals

    columns = {name: frame.get_column(name).to_native() for name in frame.columns}
    if (index := narwhals.maybe_get_index(frame)) is not None:
        columns = {name: index.get_level_values(name) for name in index.names if name is not None} | columns
    if len(columns) == 1:
        return _table_of_scores(origin, *columns.values())
    return _table_of_columns(origin, "data frame", columns)


def _table_of_scores(origin: str, scores: Any) -> Table:
    """Read scores alone. A series of pandas has its compute in its index, unless that only numbers its rows."""
    y = name if isinstance(name := getattr(scores, "name", None), str) and name else "score"
    index = getattr(scores, "index", None)
    x, compute = "position", np.arange(1, len(scores) + 1)
    if index is not None and not callable(index) and (index.name or not np.array_equal(index, compute - 1)):
        x, compute = str(index.name or "index"), index
    table = _table_of_columns(origin, "array", {x: compute, y: scores})
    if y in table.columns and not is_numeric(table.columns[y]):
        raise UserError(f"The values of {origin} are not numbers. {_WHAT_A_SOURCE_IS}")
    return replace(table, axis=x)


def _table_of_columns(origin: str, format_name: str, given: Mapping[Any, Any]) -> Table:
    lists = {str(name): values for name, values in given.items() if _has_items(values)}
    lengths = {len(values): name for name, values in lists.items()}
    if len(lengths) > 1:
        sizes = " and ".join(f"'{name}' has {length:,}" for length, name in lengths.items())
        raise UserError(f"The columns of {origin} differ in length: {sizes}. Put None where a value is missing.")
    check_row_count(max(lengths, default=0), origin)
    columns = {name: _column(values) for name, values in lists.items()}
    if not (filled := {name: column for name, column in columns.items() if column and len(column.rows)}):
        raise NoValuesYet(f"There are no values in {origin}. {_WHAT_A_SOURCE_IS}")
    return spread_out(Table(origin, format_name, filled, empty=tuple(columns.keys() - filled.keys())))


def _column(values: Any) -> Column | None:
    import pyarrow

    try:
        # As in pandas, NaN stands for a missing value.
        array = values if isinstance(values, pyarrow.ChunkedArray) else pyarrow.array(values, from_pandas=True)
        column = column_of_arrow(array)
    except (pyarrow.ArrowException, TypeError, ValueError, OverflowError):
        plain = {row: each for row, value in enumerate(values) if (each := _plain(value)) is not None}
        column = column_of_values(np.array(list(plain), dtype=np.intp), list(plain.values()))
    return column.on(column.rows[~np.isnan(column.cells)]) if column and not column.is_text else column


def _plain(value: Any) -> Any:
    """Turn a scalar of NumPy or torch into Python's own, and NaN into None."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return None if isinstance(value, float) and np.isnan(value) else value


def _has_items(values: Any) -> bool:
    return (
        hasattr(values, "__len__") and not isinstance(values, str | bytes | Mapping) and getattr(values, "ndim", 1) > 0
    )


def _is_flat(values: Any) -> bool:
    """Say whether something is one column of values, as opposed to a table or a list of sources."""
    if isinstance(values, list | tuple):
        return all(each is None or isinstance(_plain(each), int | float | None) for each in values)
    is_array = isinstance(values, range) or hasattr(values, "__array__")
    return is_array and len(getattr(values, "shape", (0,))) == 1


def _are_records(values: Sequence[Any]) -> bool:
    """Say whether a list has a dict for each row, as a trainer's log history does."""
    if not values or not all(isinstance(each, Mapping) for each in values):
        return False
    return sum(map(_has_items, values[0].values())) < 2 or len(values) > 50


def _is_compute_and_scores(pair: Sequence[Any]) -> bool:
    """Tell compute beside scores from two runs' scores. A tuple is the likelier to be the first."""
    if len(pair) != 2 or not all(map(_is_flat, pair)) or (first := _numbers(pair[0])) is None:
        return False
    rises, is_large = bool((np.diff(first) >= 0).all()), first.max() > 1
    return rises or is_large if isinstance(pair, tuple) else rises and is_large


def _are_columns(mapping: Mapping[Any, Any], x: str | None) -> bool:
    """Tell a table's columns, one of which is the compute, from runs by their names."""
    named = (values for name, values in mapping.items() if name == x or compute_rank(str(name)) is not None)
    return any(_is_flat(values) and (each := _numbers(values)) is not None and each.max() > 1 for values in named)


def _numbers(values: Any) -> np.ndarray[Any, Any] | None:
    column = _column(values)
    return column.cells if column and len(column.rows) and not column.is_text else None
