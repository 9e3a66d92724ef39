"""Reading what a user names: several seeds' logs as one series, and a file, a folder or a table as separate runs."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rlscale.components.core.errors import UserError
from rlscale.components.core.rows import column_key, read_rows
from rlscale.components.core.text_files import EmptyFile
from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.backtest import Run
from rlscale.components.scaling.curve import mean_of_seeds
from rlscale.components.scaling.logs.choosing import score_candidates
from rlscale.components.scaling.logs.costs import Spent
from rlscale.components.scaling.logs.formats import read_log
from rlscale.components.scaling.logs.labels import SeveralRuns, label_text
from rlscale.components.scaling.logs.names import is_setting, metric_of, run_of, score_rank
from rlscale.components.scaling.logs.series import Selection, Series, filtered, select_series
from rlscale.components.scaling.logs.sources import (
    INDEX,
    Log,
    Named,
    Source,
    Sources,
    list_sources,
    logs_in,
    logs_named,
    take_apart,
)
from rlscale.components.scaling.logs.table import MAX_LOG_BYTES, NoSuchColumn, NoValuesYet, Rows, Table
from rlscale.components.scaling.related import RelatedRun

_RUN_LABELS = ("run_name", "run", "name", "experiment", "arm", "recipe", "model", "run_id", "run_uuid", "sheet")
MOST_RUNS = 200

ReadTable = Callable[[str, Selection], Table]


def read_series(source: Source, selection: Selection, read_table: ReadTable = read_log) -> Series:
    """Read one log, or the seeds of one recipe: logs in a list, joined by commas, or in one folder."""
    named = take_apart(source)
    parts = [_series_of(_opened(log, selection, read_table), selection) for log in named.logs]
    what = source if isinstance(source, str) else named.name
    require_same_axis(parts, what)
    _require_one_recipe(parts, what)
    joined = replace(
        parts[0],
        seeds=[seed for part in parts for seed in part.seeds],
        signals=[signals for part in parts for signals in part.signals],
        notes=[note for part in parts for note in part.notes],
        seconds=_of_all_logs([part.seconds for part in parts]),
        tokens=_of_all_logs([part.tokens for part in parts]),
        name=parts[0].name if len(parts) == 1 and parts[0].name else named.name,
    )
    return _with_note_on_seeds(joined)


def _of_all_logs(logs: Sequence[list[Spent] | None]) -> list[Spent] | None:
    return [seed for seeds in logs for seed in seeds or []] if all(logs) else None


def read_entries(
    sources: Sources, selection: Selection, read_table: ReadTable = read_log, notes: list[str] | None = None
) -> dict[str, Series]:
    """Read each source as one entry of a comparison, or as several if it is a table that holds several runs.

    A folder or a project that is the only source holds an entry in each log. `notes` gets those with no score.
    """
    listed = list_sources(sources, selection.x)
    paths = [each for each in listed if isinstance(each, str)]
    if len(set(paths)) < len(paths):
        raise UserError(f"{Counter(paths).most_common(1)[0][0]} is given twice. Give two or more different logs.")
    is_folder = len(listed) == len(paths) == 1 and "," not in paths[0] and logs_named(paths[0]) != paths
    if is_folder:
        listed = list(logs_named(paths[0]))
    _require_few_enough(len(listed))
    entries: dict[str, Series] = {}
    unscored: list[UserError] = []
    for label, source in zip(_labels(listed), listed, strict=True):
        try:
            runs = _entries_in(source, selection, read_table, is_alone=len(listed) == 1)
        except (NoValuesYet, EmptyFile, NoSuchColumn) as error:
            if not is_folder or notes is None:
                raise
            unscored.append(error)
            notes.append(f"Left out: {error}")
            continue
        for run, series in runs.items():
            own = series.name if isinstance(source, str) and series.name else label
            name = run if run and len(listed) == 1 else _name_in(own, run)
            name = f"{name} ({label if label != own else len(entries) + 1})" if name in entries else name
            entries[name] = replace(series, name=name)
    if unscored and len(entries) < 2:
        raise unscored[0]
    _require_few_enough(len(entries))
    require_same_axis(list(entries.values()), "these logs")
    return entries


def _entries_in(
    source: str | Named, selection: Selection, read_table: ReadTable, *, is_alone: bool
) -> dict[str, Series]:
    logs = take_apart(source).logs
    if len(logs) > 1:
        return {"": replace(read_series(source, selection, read_table), name="")}
    log = _opened(logs[0], selection, read_table)
    if isinstance(log, Series):
        return {"": _series_of(log, selection)}
    runs = {}
    # Beside other logs, a table that reads as one curve is one entry under its own name.
    with suppress(UserError):
        runs = {} if is_alone else {"": select_series(log, selection)}
    runs = runs or split_runs(log, selection, any_columns=is_alone)
    return {run: _with_note_on_seeds(series) for run, series in runs.items()}


def _require_few_enough(count: int) -> None:
    if count > MOST_RUNS:
        raise UserError(f"There are {count:,} runs to compare, and the limit is {MOST_RUNS}. Name fewer.")


def _labels(sources: Sequence[str | Named]) -> list[str]:
    """Name files without their folders, if that tells them apart."""
    whole = [each if isinstance(each, str) else each.name for each in sources]
    short = [Path(each).name if isinstance(each, str) else each.name for each in sources]
    has_seeds = any(isinstance(each, str) and "," in each for each in sources)
    return short if len(set(short)) == len(sources) and not has_seeds else whole


def _opened(log: Log, selection: Selection, read_table: ReadTable) -> Table | Series:
    return read_table(log, selection) if isinstance(log, str) else log


def _series_of(log: Table | Series, selection: Selection) -> Series:
    if isinstance(log, Table):
        return select_series(log, selection)
    has_columns = column_key(selection.x or log.x) == column_key(log.x) and column_key(selection.y or log.y) in (
        column_key(log.y),
        column_key(metric_of(log.y)),
    )
    if selection.where or not has_columns or (selection.score_range and selection.units != log.seeds[0].units):
        raise UserError(
            f"{log.name} has been read already, as '{log.y}' against '{log.x}'. "
            "Give x, y, where and score_range to read_log."
        )
    return replace(log, notes=list(log.notes))


def read_related(
    source: Source | None, sources: Sources, own: Series, selection: Selection, read_table: ReadTable = read_log
) -> list[RelatedRun]:
    """Read every run in some sources but the one that was read from `source`, by its columns if possible."""
    listed = list_sources(sources, selection.x)
    files = list(dict.fromkeys(log for each in listed if isinstance(each, str) for log in logs_named(each)))
    others = [each for each in listed if isinstance(each, Named)]
    if (count := len(files) + len(others)) > MOST_RUNS:
        raise UserError(f"There are {count:,} related logs, and the limit is {MOST_RUNS}. Name the most alike.")
    own_logs = take_apart(source).logs if source is not None else []
    own_files = [Path(each).expanduser().resolve() for each in own_logs if isinstance(each, str)]
    logs: list[tuple[str, Log]] = list(zip(_labels(files), files, strict=True))
    for each in others:
        is_lone = len(each.logs) == 1
        logs += [(each.name if is_lone else f"{each.name}: seed {n}", log) for n, log in enumerate(each.logs, 1)]
    runs = []
    for label, log in logs:
        may_be_own = not (isinstance(log, str) and own_files) or Path(log).expanduser().resolve() in own_files
        for run, series in _runs_like(own, _opened(log, selection, read_table), selection).items():
            require_same_axis([own, series], f"the run and {log if isinstance(log, str) else label}")
            if source is not None and may_be_own and series.seeds[0].contains(own.seeds[0]):
                continue
            file = series.name if isinstance(log, str) and series.name else label
            name = run if run and len(logs) == 1 else _name_in(file, run)
            if metric_of(series.y) != metric_of(own.y):
                own.notes.append(f"The score of the related run {name} has another name, '{series.y}'.")
            runs.append(RelatedRun(name, mean_of_seeds(series.seeds)))
    return runs


def _runs_like(own: Series, log: Table | Series, selection: Selection) -> dict[str, Series]:
    if isinstance(log, Series):
        return {"": log}
    metric = metric_of(own.y)
    same = replace(
        selection,
        x=own.x if own.x in log.columns else selection.x,
        y=metric if selection.y or metric in map(metric_of, log.columns) else None,
        where=[each for each in selection.where if not (names_a_run(log, each) or _limits(own.x, each))],
    )
    return split_runs(log, same)


def _require_one_recipe(seeds: Sequence[Series], source: str) -> None:
    """Refuse to average logs as seeds if they show that they are not."""
    fix = "Name one of them, or give each to `rlscale compare` as a source of its own."
    if len({score_rank(seed.y) for seed in seeds}) > 1:
        names = ", ".join(dict.fromkeys(seed.y for seed in seeds))
        raise UserError(f"The logs of {source} have different scores ({names}). Choose one that all have with --y.")
    for name in seeds[0].settings:
        values = dict.fromkeys(_plain(seed.settings[name]) for seed in seeds if name in seed.settings)
        if len(values) > 1 and (is_setting(name) or name == "model"):
            raise UserError(
                f"The logs of {source} are not seeds of one recipe: their '{name}' is {' and '.join(values)}. {fix}"
            )


def _plain(value: str) -> str:
    """Write 1e-6 and 0.000001 alike."""
    try:
        return f"{float(value):g}"
    except ValueError:
        return value


def _limits(column: str, condition: str) -> bool:
    return column_key(re.split("[!<>=]", condition)[0]) in (column_key(column), "line")


def _name_in(file: str, run: str) -> str:
    return f"{file}: {run}" if run else file


def _with_note_on_seeds(series: Series) -> Series:
    ends = [seed.compute[-1] for seed in series.seeds]
    note = f"The seeds are averaged only up to {compact(min(ends))}, where the shortest ends."
    if min(ends) < 0.9 * max(ends) and note not in series.notes:
        series.notes.append(note)
    return series


def require_same_axis(parts: Sequence[Series], what: str) -> None:
    axes = {column_key(part.x): part.x for part in parts}
    if len(axes) > 1:
        raise UserError(
            f"The compute columns of {what} differ ({', '.join(axes.values())}), so their units may too. "
            "Choose one that all have with --x, or give them one name."
        )


def read_runs(folder: Path, selection: Selection) -> tuple[list[Run], list[str]]:
    """Return a folder's runs, and notes. An INDEX.csv may give each `file` a `family` and a `group`."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name one that holds a file for each run.")
    index = next((path for path in folder.iterdir() if path.name.casefold() == INDEX), None)
    listed = _read_index(index, selection.encoding) if index else {}
    runs, notes = [], []
    for path in logs_in(folder):
        try:
            curve = mean_of_seeds(read_series(str(path), selection).seeds)
            row = listed.get(path.name, {})
            family = row.get("family") or row.get("repository") or row.get("group") or path.name
            runs.append(Run(path.name, family, curve, (row.get("group") or family) if listed else ""))
        except UserError as error:
            notes.append(f"Left out: {error}")
    if not runs:
        raise UserError(f"{folder} holds no readable run. {notes[0] if notes else 'Put a file for each run in it.'}")
    if not listed:
        notes.append("With no INDEX.csv of `file`, `family` and `group`, the runs are independent and of one group.")
    return runs, notes


def _read_index(index: Path, encoding: str | None) -> dict[str, dict[str, str]]:
    rows = read_rows(index, lambda cells, _: "file" in map(column_key, cells), MAX_LOG_BYTES, encoding=encoding)
    keyed = ({column_key(name): str(value).strip() for name, value in row.items()} for _, row in rows)
    return {row["file"]: row for row in keyed if "file" in row and row.keys() & {"family", "repository", "group"}}


def split_runs(table: Table, selection: Selection, *, any_columns: bool = False) -> dict[str, Series]:
    """Return each run's series by its name, or one series named "" if the table holds one run.

    With `any_columns`, all columns that could be the score are runs, and not only those named "run - metric".
    """
    table, selection = filtered(table, selection), replace(selection, where=())
    if columns := _columns_of_runs(table, selection, any_columns):
        return {name: select_series(table, replace(selection, y=column)) for name, column in columns.items()}
    for label in _label_columns(table):
        column = table.columns[label]
        sizes = Counter(column.cells.tolist())
        # A name on a single row, such as a closing total, is no run.
        if len(values := [value for value, size in sizes.items() if size > 1]) > 1:
            if len(values) > MOST_RUNS:
                raise UserError(f"{table.origin} names over {MOST_RUNS} runs in '{label}'. Keep fewer with --where.")
            parts = {label_text(value): column.rows[column.cells == value] for value in values}
            runs = _runs_in_parts(table, selection, parts)
            if strays := len(sizes) - len(values):
                note = f"{count_of(strays, 'row')} left out, whose '{label}' no other row has."
                next(iter(runs.values())).notes.append(note)
            return runs
    try:
        return {"": select_series(table, selection)}
    except SeveralRuns as several:
        return _runs_in_parts(table, selection, several.runs)


def _runs_in_parts(table: Table, selection: Selection, parts: dict[str, Rows]) -> dict[str, Series]:
    return {
        "/".join(filter(None, [name, inner])): series
        for name, rows in parts.items()
        for inner, series in split_runs(table.on(rows), selection).items()
    }


def names_a_run(table: Table, condition: str) -> bool:
    """Say whether a --where condition picks one run of a table."""
    name = condition.partition("=")[0]
    is_label = is_setting(name) or column_key(name) in map(column_key, _label_columns(table))
    return is_label and not re.search("[!<>]", name)


def _label_columns(table: Table) -> list[str]:
    return [name for key in _RUN_LABELS for name in table.columns if column_key(name) == key]


def _columns_of_runs(table: Table, selection: Selection, any_columns: bool) -> dict[str, str]:
    if selection.y in table.columns:
        return {}
    if selection.y:
        columns = [name for name in table.columns if column_key(metric_of(name)) == column_key(selection.y)]
    else:
        columns = score_candidates(table, selection.x and table.find(selection.x), of_any_length=True)
    if all(" - " in name for name in columns) and len(set(map(metric_of, columns))) == 1:
        return {run_of(name): name for name in columns}
    if any_columns and len(columns) > 1 and not any(" - " in name for name in columns) and not _label_columns(table):
        return {name: name for name in columns}
    return {}
