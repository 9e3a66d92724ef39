"""The function that puts other trainers' logs into the store and MLflow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from rlscale.api.logs import address_of, read_table
from rlscale.components.core.errors import UserError
from rlscale.components.drivers.log.driver import LOGS_STORE, Reading
from rlscale.components.drivers.log.imported import ImportedRuns, Outcome
from rlscale.components.scaling.fit import Point
from rlscale.components.scaling.logs.json_logs import TRAINER_STATE
from rlscale.components.scaling.logs.runs import split_runs
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.logs.sources import list_sources, logs_named
from rlscale.components.storage.store import open_store
from rlscale.components.system.home import quiet_libraries

# Every run of a trainer has a file or a folder of such a name, so it is the folder above that tells them apart.
_COMMON_NAMES = (
    TRAINER_STATE,
    "metrics.",
    "logging.jsonl",
    "trainer_log.jsonl",
    "output.log",
    "files",
    "checkpoint-",
    "events.out",
)


class RunOfALog(BaseModel):
    name: str
    id: str
    status: Outcome
    source: str
    x: str
    y: str
    points: int
    last: Point
    settings: dict[str, str]
    task: str | None
    mlflow_run_id: str | None = None


class Import(BaseModel):
    runs: list[RunOfALog]
    store: str
    mlflow_url: str | None
    """None if MLflow could not be updated."""
    mlflow_overlay_url: str | None = None
    """Shows these runs beside the arms of the study that was last run."""
    warnings: list[str]


def import_logs(
    files: Sequence[str | Path],
    *,
    x: str | None = None,
    y: str | None = None,
    where: Sequence[str] = (),
    score_range: tuple[float, float] | None = None,
    pattern: str | None = None,
    encoding: str | None = None,
    task: str | None = None,
) -> Import:
    """Put logs into the store and MLflow, where forecasts of the same task learn from them.

    Importing twice adds nothing.

    Args:
        files: Logs, folders of logs, runs:/ID for MLflow, or wandb:ENTITY/PROJECT/RUN. A file may hold several runs.
        task: Your name for these runs' problems and reward. Forecasts that are given the same name learn from them.
    """
    selection = Selection(x, y, where, score_range, pattern=pattern, encoding=encoding)
    names = [each for each in list_sources(files) if isinstance(each, str)]
    if len(names) < len(list_sources(files)):
        raise UserError("An imported run is known by its path or address. Save the values to a file, and name that.")
    sources = dict.fromkeys(address_of(log) for name in names for log in logs_named(name))
    if not sources:
        raise UserError("Name one or more logs, or a folder of them.")
    # All are read first, so that a bad file leaves the store as it was.
    readings = [reading for source in sources for reading in _runs_in(source, selection)]
    store = open_store(None, LOGS_STORE, writable=True)
    imported, logs = ImportedRuns(store), []
    result = Import(runs=[], store=store.address, mlflow_url=None, warnings=[])
    for reading in readings:
        log, status = imported.add(reading, task)
        if log.run.id in (each.id for each in result.runs):
            continue
        logs.append(log)
        [curve] = reading.series.seeds
        known = log.run.model_dump(include={"name", "id", "source", "x", "y", "settings", "task"})
        last = Point(compute=curve.compute[-1], score=curve.score[-1])
        result.runs.append(RunOfALog(**known, status=status, points=len(curve), last=last))
        result.warnings += [f"{reading.name}: {note}" for note in reading.series.notes]
    quiet_libraries()
    try:
        from rlscale.components.results.tracking.view import sync_logs

        run_ids, result.mlflow_url, result.mlflow_overlay_url = sync_logs(logs, imported.logs.values())
        for shown in result.runs:
            shown.mlflow_run_id = run_ids[shown.id]
    except Exception as error:
        fix = "Install the whole product" if isinstance(error, ImportError) else "Check MLFLOW_TRACKING_URI"
        result.warnings.append(
            f"The runs are in the store, but MLflow could not be updated ({type(error).__name__}). "
            f"{fix}, and import them again."
        )
    return result


def _runs_in(source: str, selection: Selection) -> Iterator[Reading]:
    """Yield each run in a log, and each of its seeds, with a name."""
    parts = (part for part in reversed(Path(source).parts) if not part.startswith(_COMMON_NAMES))
    file = next(parts, Path(source).name)
    for run, series in split_runs(read_table(source, selection), selection).items():
        for number, (curve, signals) in enumerate(zip(series.seeds, series.signals, strict=True), 1):
            seed = f"seed {number}" if len(series.seeds) > 1 else None
            name = ": ".join(filter(None, [series.name or file, run, seed]))
            yield Reading(name, source, replace(series, seeds=[curve], signals=[signals], seconds=None, tokens=None))
