"""Reading what a user names: several seeds' logs as one series, and a file, a folder or a table as separate runs."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rlscale.components.core.errors import UserError
from rlscale.components.core.rows import column_key, read_rows
from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.backtest import Run
from rlscale.components.scaling.curve import mean_of_seeds
from rlscale.components.scaling.logs.choosing import score_candidates
from rlscale.components.scaling.logs.formats import is_one_log, read_log
from rlscale.components.scaling.logs.labels import SeveralRuns, label_text
from rlscale.components.scaling.logs.names import is_setting, metric_of, run_of, score_rank
from rlscale.components.scaling.logs.series import Selection, Series, filtered, select_series
from rlscale.components.scaling.logs.table import MAX_LOG_BYTES, Rows, Table
from rlscale.components.scaling.related import RelatedRun

_INDEX = "index.csv"
_NOT_LOGS = (".md", ".png", ".svg", ".pdf", ".yaml", ".yml", ".py")
_RUN_LABELS = ("run_name", "run", "name", "experiment", "arm", "recipe", "model", "run_id", "run_uuid", "sheet")
MOST_RUNS = 200

ReadTable = Callable[[str, Selection], Table]


def read_series(source: str, selection: Selection, read_table: ReadTable = read_log) -> Series:
    """Read one log, or the seeds of one recipe: logs joined by commas, or in one folder."""
    parts = [select_series(read_table(each, selection), selection) for each in logs_named(source)]
    require_same_axis(parts, source)
    _require_one_recipe(parts, source)
    seeds = [seed for part in parts for seed in part.seeds]
    signals = [signals for part in parts for signals in part.signals]
    notes = [note for part in parts for note in part.notes]
    return _with_note_on_seeds(replace(parts[0], seeds=seeds, signals=signals, notes=notes))


def read_entries(sources: Sequence[str], selection: Selection, read_table: ReadTable) -> dict[str, Series]:
    """Read each source as one entry of a comparison, or as several if it is a file that holds several runs."""
    short = [Path(source).name for source in sources]
    labels = short if len(set(short)) == len(sources) and not any("," in each for each in sources) else sources
    entries = {}
    for label, source in zip(labels, sources, strict=True):
        if logs_named(source) != [source]:
            entries[label] = read_series(source, selection, read_table)
            continue
        table = read_table(source, selection)
        runs = {}
        # Beside other logs, a file that reads as one curve is one entry under its own name.
        with suppress(UserError):
            runs = {"": select_series(table, selection)} if len(sources) > 1 else {}
        for run, series in (runs or split_runs(table, selection, any_columns=len(sources) == 1)).items():
            entries[run if len(sources) == 1 else _name_in(label, run)] = _with_note_on_seeds(series)
    if len(entries) > MOST_RUNS:
        raise UserError(f"There are {len(entries):,} runs to compare, and the limit is {MOST_RUNS}. Name fewer.")
    require_same_axis(list(entries.values()), "these logs")
    return entries


def read_related(
    source: str | None, sources: Sequence[str], own: Series, selection: Selection, read_table: ReadTable
) -> list[RelatedRun]:
    """Read every run in some files and folders but the one that was read from `source`, by its columns if possible."""
    files = list(dict.fromkeys(each for source in sources for each in logs_named(source)))
    if len(files) > MOST_RUNS:
        raise UserError(f"There are {len(files):,} related logs, and the limit is {MOST_RUNS}. Name the most alike.")
    short = [Path(file).name for file in files]
    own_files = [Path(each).expanduser().resolve() for each in logs_named(source)] if source else []
    runs = []
    for label, file in zip(short if len(set(short)) == len(files) else files, files, strict=True):
        table, metric = read_table(file, selection), metric_of(own.y)
        same = replace(
            selection,
            x=own.x if own.x in table.columns else selection.x,
            y=metric if selection.y or metric in map(metric_of, table.columns) else None,
            where=[each for each in selection.where if not (names_a_run(table, each) or _limits(own.x, each))],
        )
        for run, series in split_runs(table, same).items():
            require_same_axis([own, series], f"the run and {file}")
            if Path(file).expanduser().resolve() in own_files and series.seeds[0].contains(own.seeds[0]):
                continue
            name = run if run and len(files) == 1 else _name_in(label, run)
            if metric_of(series.y) != metric:
                own.notes.append(f"The score of the related run {name} has another name, '{series.y}'.")
            runs.append(RelatedRun(name, mean_of_seeds(series.seeds)))
    return runs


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
    if min(ends) < 0.9 * max(ends):
        series.notes.append(f"The seeds are averaged only up to {compact(min(ends))}, where the shortest ends.")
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
    index = next((path for path in folder.iterdir() if path.name.casefold() == _INDEX), None)
    listed = _read_index(index, selection.encoding) if index else {}
    runs, notes = [], []
    for path in _logs_in(folder):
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


def _logs_in(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.name.casefold() != _INDEX and path.suffix.lower() not in _NOT_LOGS
    )


def logs_named(source: str) -> list[str]:
    """List the logs that a source stands for: itself, those joined by commas, or those in a folder."""
    path = Path(source).expanduser()
    if path.is_dir() and not is_one_log(path):
        return [str(each) for each in _logs_in(path)] or [source]
    return [source] if path.exists() else source.split(",")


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
