"""One pass over another trainer's folder: take in what is new, score it, and forecast."""

from collections.abc import Callable
from dataclasses import dataclass

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError
from rlscale.components.drivers.folder.best_copy import BestKeeper
from rlscale.components.drivers.folder.history import ExternalHistory
from rlscale.components.drivers.folder.records import tiers_of
from rlscale.components.drivers.folder.start import register_run, require_unseen_suites, run_name
from rlscale.components.evaluation.measurements import find_evaluation, measurements
from rlscale.components.models.external.fetching import forget_folders
from rlscale.components.models.external.finding import Findings, find_checkpoints
from rlscale.components.storage.history import ArmBusy, ArmHistory, Checkpoint, hold_lease
from rlscale.components.storage.trainer_folder import open_folder
from rlscale.components.study.forecasting.forecasts import store_forecast, stored_forecasts
from rlscale.components.study.ladder import tier_ends, work_called_for
from rlscale.components.study.scheduling.runner import StudyRun

_MOST_CONVERSIONS_SHOWN = 3


@dataclass(frozen=True)
class ExternalSource:
    """What the user says of another trainer's run."""

    folder: str
    name: str | None = None
    model: str | None = None
    seed: int = 0
    log: str | None = None


def score_external(run: StudyRun, source: ExternalSource, advance: Callable[[Arm], None]) -> None:
    """Bring one external arm up to date. `advance` must do the evaluations that the ladder asks for."""
    store, display = run.store, run.display
    require_unseen_suites(run.study)
    display.begin("Looking for checkpoints")
    folder = open_folder(source.folder)
    findings, name = find_checkpoints(folder), run_name(source.folder, source.name)
    arm = register_run(store, run.manifest, folder, findings, name, source.model, source.seed)
    _note_what_is_left(findings, display.note)
    try:
        with hold_lease(history := ArmHistory(store, arm.id)) as lease:
            ExternalHistory(history, arm, folder, display.note).update(lease, findings, source.log)
            line, present = history.checkpoints(), {found.step for found in findings.whole}
            try:
                _score_in_turn(run, arm, line, present, advance)
            finally:
                forget_folders(arm)
            _forecast_once_a_tier(run, arm, line)
    except ArmBusy:
        display.note(f"{arm.name} was left alone, since another run is scoring it.")
        return
    if run.guard and run.guard.has_refused:
        display.note("The study's budget cannot pay for the next evaluation. Raise it to go on.")
    elif present and not any(find_evaluation(store, arm, arm.suites[0], each) for each in line[1:]):
        raise UserError(f"No checkpoint in {source.folder} could be scored. {' '.join(display.notes[-1:])}")


def _score_in_turn(
    run: StudyRun, arm: Arm, line: list[Checkpoint], present: set[int], advance: Callable[[Arm], None]
) -> None:
    """Score one new checkpoint at a time, so that the best is kept before the trainer can delete it."""
    keeper, work = BestKeeper(run.store, arm, line), list(work_called_for(arm, tiers_of(run.study, arm, line), line))
    keeper.keep_best_of(present)
    kept = keeper.kept()
    at_hand = {0, *present, *(each.step for each in line if kept and each.weights_id == kept.weights_id)}
    # Asking for weights that are gone would load a model at every look, only to fail.
    possible = [each for each in work if each.checkpoint.step in at_hand or each.kind == "regrade"]

    def advance_to(step: int) -> None:
        due = {each.key for each in possible if each.checkpoint.step <= step}
        run.impossible = ({each.key for each in work} - due) | run.tried
        advance(arm)

    scored = {checkpoint.step for checkpoint, _ in measurements(run.store, arm, arm.suites[0], line)}
    for checkpoint in (each for each in line if each.step in present - scored):
        if run.guard and run.guard.has_refused:
            break
        with keeper.while_scoring(checkpoint):
            advance_to(checkpoint.step)
    advance_to(line[-1].step)
    keeper.keep_best_of(present)


def _note_what_is_left(findings: Findings, note: Callable[[str], None]) -> None:
    if findings.unfinished:
        note(f"Left for next time, since the trainer has not finished writing: {', '.join(findings.unfinished)}.")
    for sentence in findings.unreadable[:_MOST_CONVERSIONS_SHOWN]:
        note(sentence)
    if (more := len(findings.unreadable) - _MOST_CONVERSIONS_SHOWN) > 0:
        note(f"{more} more need converting in the same way.")


def _forecast_once_a_tier(run: StudyRun, arm: Arm, line: list[Checkpoint]) -> None:
    """Forecast from the newest checkpoint, unless the next tier has a forecast already."""
    begun_at = max((end.steps for end in tier_ends(tiers_of(run.study, arm, line), line) if end), default=0)
    for suite in arm.suites:
        is_forecast = any(each.from_step >= begun_at for each in stored_forecasts(run.store, arm, suite, line))
        if not is_forecast and find_evaluation(run.store, arm, suite, line[-1]):
            store_forecast(run.store, arm, suite)
