"""The functions that run a study and read its results."""

import json
import logging
import math
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.schema import Study
from rlscale.components.storage.manifest import load_manifest
from rlscale.components.storage.store import DamagedStore, Store, open_store, stored_study_names
from rlscale.components.storage.study_file import load_study_file, sets_name, study_from_keys
from rlscale.components.storage.trainer_folder import folder_address
from rlscale.components.study.preparing.origins import claim_store, require_own_results
from rlscale.components.system.home import prepare_for_prefect
from rlscale.presets import TEMPLATE, Trainer, files_for, find_study_file, preset_names

if TYPE_CHECKING:
    from rlscale.components.results.shown_study import Results
    from rlscale.components.results.study_result import StudyResult
    from rlscale.components.study.export import Export

StudyLike = Study | Mapping[str, Any] | str | Path


def load_study(study: StudyLike, overrides: Sequence[str] = ()) -> Study:
    """Read a preset, a study file or a dict of its keys. Overrides are written as for `--set`: "recipes.lr=1e-5"."""
    if isinstance(study, Mapping):
        return study_from_keys(study, overrides)
    if isinstance(study, str | Path):
        return load_study_file(find_study_file(study), overrides)
    if not isinstance(study, Study):
        raise UserError(
            f"A {type(study).__name__} is not a study. Give a preset's name, a file, or a dict of its keys."
        )
    if overrides:
        raise UserError("Overrides apply to a preset or a file, not to a loaded study. Pass them to load_study.")
    return study


def init(path: str | Path = "study.yaml", preset: str | None = None, *, trainer: Trainer | None = None) -> Path:
    """Write a commented study file. An existing file is never replaced.

    Args:
        path: Where to write it.
        preset: Start from a copy of this preset.
        trainer: Write a study that drives this trainer, and beside it the scripts that it needs.
    """
    if preset and trainer:
        raise UserError("Give --preset or --trainer, not both.")
    source, scripts = files_for(trainer) if trainer else (find_study_file(preset) if preset else TEMPLATE, [])
    target, text = Path(path).resolve(), source.read_text()
    # So that the study runs as it is, even from an environment that has not been activated.
    if trainer == "trl" and Path(shutil.which("python") or "").parent != Path(sys.executable).parent:
        text = text.replace("python, ", f"{json.dumps(sys.executable)}, ")
    files = {target: text} | {target.with_name(each.name): each.read_text() for each in scripts}
    if taken := next(filter(Path.exists, files), None):
        raise UserError(f"{taken} already exists. Give another path.")
    target.parent.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        file.write_text(content)
    return target


def budget_options(max_tiers: int | None, max_device_hours: float | None) -> dict[str, Any]:
    options = {"max_tiers": max_tiers, "max_device_hours": max_device_hours}
    if not all(0 < value < math.inf for value in options.values() if value is not None):
        raise UserError("A budget must be above 0, as in --max-tiers 1 or --max-device-hours 8.")
    return {name: value for name, value in options.items() if value is not None}


def run(
    study: StudyLike,
    overrides: Sequence[str] = (),
    *,
    max_tiers: int | None = None,
    max_device_hours: float | None = None,
) -> "Results":
    """Run whatever of the study is not in the store yet, or as much as the budget allows."""
    return _run_flow("run_study", study, overrides, budget_options(max_tiers, max_device_hours))


def evaluate(
    folder: str | Path,
    study: StudyLike,
    overrides: Sequence[str] = (),
    *,
    name: str | None = None,
    model: str | None = None,
    seed: int = 0,
    log: str | Path | None = None,
) -> "Results":
    """Score another trainer's checkpoints on a study's suites, as an arm of that study. Only new ones are scored.

    Args:
        folder: The trainer's output folder or S3 prefix, with folders such as checkpoint-100. It is only read.
            If it holds several runs, add one's pattern, as in runs/step*_lr1e-5.
        name: The run's name in the study. By default it is the folder's.
        model: Which of the study's models the run started from, if it has several.
        seed: Runs with one name and different seeds are taken as repeats.
        log: The trainer's log, for its token counts and health, if the checkpoints hold no trainer_state.json.
    """
    return _run_flow("evaluate_checkpoints", study, overrides, external_options(folder, name, model, seed, log))


def external_options(
    folder: str | Path, name: str | None, model: str | None, seed: int, log: str | Path | None
) -> dict[str, Any]:
    from rlscale.components.drivers.folder.start import run_name

    if seed < 0:
        raise UserError("--seed must be 0 or more.")
    address, log = folder_address(folder), log and str(Path(log).expanduser().absolute())
    return {"folder": address, "name": run_name(address, name), "model": model, "seed": seed, "log": log}


def _run_flow(flow: str, study: StudyLike, overrides: Sequence[str], options: dict[str, Any]) -> "Results":
    loaded = load_study(study, overrides)
    store = open_store(loaded.store, loaded.name, writable=True)
    if "folder" in options:
        from rlscale.components.drivers.folder.start import require_checkpoints_or_history, require_unseen_suites

        require_checkpoints_or_history(store, options["folder"])
        require_unseen_suites(loaded)
    if isinstance(study, str | Path):
        file = find_study_file(study).resolve()
        claim_store(store, loaded, file, is_named=sets_name(file, overrides))
    prepare_for_prefect()
    from rlscale.components.runtime.services import prefect_api

    with prefect_api() as wait_for_address:
        # The server starts while these slow imports run.
        from rlscale.flows import study as flows
        from rlscale.tasks.prefect_client import connected

        with connected(wait_for_address()):
            return _shown(getattr(flows, flow)(loaded, **options))


def _shown(result: "StudyResult") -> "Results":
    from rlscale.components.results.shown_study import Results

    return Results(**dict(result))


def status(study: StudyLike, overrides: Sequence[str] = ()) -> "Results":
    """Return the results so far of a study as it was last run. Its stored name will do in place of its file."""
    from rlscale.components.results.reading import analyse_study

    return _shown(analyse_study(store_of(study, overrides)))


def report(study: StudyLike, overrides: Sequence[str] = (), *, csv: str | Path | None = None) -> Path:
    """Rebuild the HTML report from the store, without loading a model.

    Args:
        csv: A folder to write the report's tables to.
    """
    from rlscale.components.results.reading import analyse_study
    from rlscale.components.results.report.csv_tables import write_tables
    from rlscale.components.results.report.html import write_report

    store = store_of(study, overrides)
    manifest = load_manifest(store)
    result = analyse_study(store, manifest)
    if csv is not None:
        write_tables(store, manifest, result, Path(csv).expanduser())
    return Path(write_report(store, manifest, result))


def export(
    study: StudyLike,
    destination: str | Path,
    overrides: Sequence[str] = (),
    *,
    arm: str | None = None,
    step: int | Literal["best"] | None = None,
) -> "Export":
    """Write a checkpoint and its tokenizer to a folder that `from_pretrained` loads.

    Args:
        destination: A new or empty folder.
        arm: An arm's name or id, which is needed if the study has several, unless the step is best.
        step: The checkpoint's step, or best for the one that scores highest. By default it is the last.
    """
    from rlscale.components.study.export import export_checkpoint

    return export_checkpoint(
        store_of(study, overrides, arm=arm, for_weights=True), Path(destination).expanduser(), arm, step
    )


def stored_results() -> Iterator[tuple[str, "StudyResult"]]:
    """Yield the name and results of each study in the default store. One that cannot be read costs only a warning."""
    from rlscale.components.results.reading import analyse_study

    for name in stored_study_names():
        try:
            yield name, analyse_study(open_store(None, name))
        except DamagedStore as damage:
            logging.getLogger("rlscale").warning("Note: %s", damage)


def store_of(study: StudyLike, overrides: Sequence[str], *, arm: str | None = None, for_weights: bool = False) -> Store:
    """Open the store of a study file, a preset or a stored name, unless it holds another file's results."""

    if (
        isinstance(study, str)
        and study not in preset_names()
        and not Path(study).is_file()
        and study in stored_study_names()
    ):
        return open_store(None, study)
    loaded = load_study(study, overrides)
    store = open_store(loaded.store, loaded.name)
    # An arm's id means the same whichever study was run last.
    if arm is None or arm not in store.backend.children("arms"):
        file = find_study_file(study).resolve() if isinstance(study, str | Path) else None
        require_own_results(store, loaded, file, for_weights=for_weights)
    return store
