"""The functions that deploy a study and look after its store."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rlscale.api.studies import StudyLike, budget_options, external_options, load_study, store_of
from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.results.tracking.connection import without_credentials
from rlscale.components.runtime.services import require_prefect
from rlscale.components.storage.manifest import load_manifest
from rlscale.components.storage.retention import Collected, collect_garbage
from rlscale.components.storage.study_file import as_written, as_yaml, sets_name
from rlscale.components.study.preparing.origins import StudyFile
from rlscale.components.system.home import prefect_address, prepare_for_prefect, quiet_libraries
from rlscale.presets import find_study_file

if TYPE_CHECKING:
    from rlscale.flows.deployment import Deployment


def deploy(
    study: StudyLike,
    overrides: Sequence[str] = (),
    *,
    flow: Literal["study", "data", "evaluate", "report"] = "study",
    cron: str | None = None,
    every_seconds: float | None = None,
    timezone: str = "UTC",
    pool: str | None = None,
    max_tiers: int | None = None,
    max_device_hours: float | None = None,
    folder: str | Path | None = None,
    name: str | None = None,
    model: str | None = None,
    seed: int = 0,
    log: str | Path | None = None,
) -> "Deployment":
    """Register a flow with the Prefect server in PREFECT_API_URL, or that of `rlscale up`.

    Deploying again replaces the study. Schedules, limits and the pool stay, but for those that are given.

    Args:
        flow: Whether to run the whole study, or only its data preparation, evaluation or report.
        cron: A schedule, as in '0 2 * * *'. Unless it is given limits, each run then advances one tier.
        every_seconds: A fixed interval in seconds, in place of a cron schedule.
        timezone: The time zone of the cron schedule.
        pool: The work pool. By default a deployment stays in its own, and a new one goes to `rlscale`.
        folder: Score another trainer's checkpoints in this folder or S3 prefix, as `evaluate` does.
        name: With a folder, the run's name in the study.
        model: With a folder, the model that the run started from.
        seed: With a folder, the run's seed.
        log: With a folder, the trainer's log.
    """
    loaded, options = load_study(study, overrides), budget_options(max_tiers, max_device_hours)
    if flow not in ("study", "evaluate") if folder else name or model or seed or log:
        raise UserError("--folder goes with --flow evaluate, and --name, --model, --seed and --log with --folder.")
    flow = "evaluate" if folder else flow
    if options and flow != "study":
        raise UserError("Only the study flow trains, so only it takes a budget. Leave the budget out.")
    if folder:
        from rlscale.components.drivers.folder.start import require_unseen_suites

        require_unseen_suites(loaded)
        options = external_options(folder, name, model, seed, log)
    address = prefect_address()
    if not address:
        raise UserError("There is no Prefect server to deploy to. Set PREFECT_API_URL, or start one with `rlscale up`.")
    require_prefect(address)
    prepare_for_prefect()
    from rlscale.flows.deployment import make_schedule, register
    from rlscale.tasks.prefect_client import connected

    schedule = make_schedule(cron, every_seconds, timezone)
    ui = without_credentials(os.environ.get("PREFECT_UI_URL") or address).removesuffix("/api")
    written, origin = None, None
    if isinstance(study, str | Path):
        file = find_study_file(study)
        written = as_yaml(as_written(file, overrides))
        origin = StudyFile(path=str(file.resolve()), is_named=sets_name(file, overrides))
    with connected(address):
        return register(loaded, written, origin, flow, options, schedule, pool, ui)


def sync(study: StudyLike, overrides: Sequence[str] = ()) -> str:
    """Rebuild the study's MLflow experiment from the store. Returns its link."""
    quiet_libraries()
    from rlscale.components.results.reading import analyse_study
    from rlscale.components.results.report.html import write_report
    from rlscale.components.results.tracking.view import MlflowView

    store = store_of(study, overrides)
    manifest = load_manifest(store)
    result = analyse_study(store, manifest)
    report = Path(write_report(store, manifest, result))
    try:
        view = MlflowView(store, manifest)
        view.sync_earlier_arms()
        for note in view.sync_study(result, report):
            logging.getLogger("rlscale").warning("Note: %s", note)
    except RlscaleError:
        raise
    except Exception as error:
        raise UserError(
            f"MLflow could not be updated ({type(error).__name__}). Check MLFLOW_TRACKING_URI and the server."
        ) from None
    return view.url


def gc(
    study: StudyLike, overrides: Sequence[str] = (), *, keep_states: int | None = None, dry_run: bool = False
) -> Collected:
    """Delete old optimizer states, weights that were not evaluated, and what interrupted uploads left.

    Args:
        keep_states: How many checkpoints stay resumable. By default it is the study's checkpoints.keep_states.
        dry_run: Only list the files.
    """

    if keep_states is not None and keep_states < 1:
        raise UserError("--keep-states must be 1 or more, so that an arm can go on.")
    store = store_of(study, overrides)
    usual = load_manifest(store).study.checkpoints.keep_states
    return collect_garbage(store, keep_states or usual, dry_run=dry_run)
