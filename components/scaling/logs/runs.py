"""Reading the logs of several seeds as one series, and a folder of logs as separate runs."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rlscale.components.core.errors import UserError
from rlscale.components.core.rows import column_key, read_rows
from rlscale.components.core.units import compact
from rlscale.components.scaling.backtest import Run
from rlscale.components.scaling.curve import mean_of_seeds
from rlscale.components.scaling.logs.formats import read_log
from rlscale.components.scaling.logs.series import Selection, Series, select_series
from rlscale.components.scaling.logs.table import MAX_LOG_BYTES, Table
from rlscale.components.scaling.logs.tensorboard import event_files

_INDEX = "index.csv"
_NOT_LOGS = (".md", ".png", ".svg", ".pdf", ".yaml", ".yml", ".py")


def read_series(source: str, selection: Selection, read_table: Callable[[str], Table] | None = None) -> Series:
    """Read one log, or the seeds of one recipe: logs joined by commas, or in one folder."""
    read_table = read_table or (lambda each: read_log(Path(each).expanduser()))
    parts = [select_series(read_table(each), selection) for each in _seed_sources(source)]
    require_same_axis(parts, source)
    seeds = [seed for part in parts for seed in part.seeds]
    notes = [note for part in parts for note in part.notes]
    ends = [seed.compute[-1] for seed in seeds]
    if min(ends) < 0.9 * max(ends):
        notes.append(f"The seeds are averaged only up to {compact(min(ends))}, where the shortest ends.")
    return Series(parts[0].format, parts[0].x, parts[0].y, seeds, notes)


def require_same_axis(parts: Sequence[Series], what: str) -> None:
    axes = {column_key(part.x): part.x for part in parts}
    if len(axes) > 1:
        raise UserError(
            f"The compute columns of {what} differ ({', '.join(axes.values())}), so their units may too. "
            "Choose one that all have with --x, or give them one name."
        )


def read_runs(folder: Path, selection: Selection) -> tuple[list[Run], list[str]]:
    """Return a folder's runs, and notes. An INDEX.csv of `file` and `repository` (or `group`) groups them."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name one that holds a file for each run.")
    index = next((path for path in folder.iterdir() if path.name.casefold() == _INDEX), None)
    groups = _groups(index) if index else {}
    runs, notes = [], []
    for path in _logs_in(folder):
        try:
            curve = mean_of_seeds(read_series(str(path), selection).seeds)
            runs.append(Run(path.name, groups.get(path.name) or path.name, curve))
        except UserError as error:
            notes.append(f"Left out: {error}")
    if not runs:
        raise UserError(f"{folder} holds no readable run. {notes[0] if notes else 'Put a file for each run in it.'}")
    if not groups:
        notes.append("With no INDEX.csv of `file` and `repository`, every run is taken to be independent.")
    return runs, notes


def _groups(index: Path) -> dict[str, str]:
    rows = read_rows(index, lambda cells, _: "file" in map(column_key, cells), MAX_LOG_BYTES)
    keyed = ({column_key(name): str(value).strip() for name, value in row.items()} for _, row in rows)
    return {row["file"]: group for row in keyed if "file" in row and (group := row.get("repository", row.get("group")))}


def _logs_in(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.name.casefold() != _INDEX and path.suffix.lower() not in _NOT_LOGS
    )


def _seed_sources(source: str) -> list[str]:
    path = Path(source).expanduser()
    if path.is_dir() and not event_files(path) and not (path / "trainer_state.json").is_file():
        return [str(each) for each in _logs_in(path)] or [source]
    return [source] if path.exists() else source.split(",")
