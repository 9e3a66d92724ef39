"""Naming another trainer's run in a study, and refusing one that the study cannot score."""

from collections.abc import Sequence

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.fields import name_from
from rlscale.components.core.settings.schema import Source, Study
from rlscale.components.core.step_names import step_in_path
from rlscale.components.drivers.folder.records import ExternalRun, assumed_batch, external_arm, external_runs, run_key
from rlscale.components.drivers.folder.same_start import require_same_kind, require_same_start
from rlscale.components.environments.pools import is_generated
from rlscale.components.models.external.finding import Findings, Found, find_checkpoints
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store
from rlscale.components.storage.trainer_folder import TrainerFolder, open_folder, split_pattern


def run_name(address: str, name: str | None) -> str:
    if name is not None and name != name_from(name):
        raise UserError(f"--name must be letters, digits, dots, dashes or underscores, as in {name_from(name)}.")
    folder, pattern = split_pattern(address)
    if name or not pattern:
        return name or name_from(address)
    return name_from(f"{name_from(folder)}-{pattern.replace('*', '').replace('/', '-')}")


def require_unseen_suites(study: Study) -> None:
    """Refuse to score another trainer on problems that only this study's own training is kept from."""
    for suite in study.suites:
        source = suite.data or study.environment_of(suite)
        is_own = suite.data and (is_generated(source) or _rows_of(source) not in map(_rows_of, study.environments))
        if not is_own and not suite.unseen:
            raise UserError(
                f"The problems of suite '{suite.name}' are held out of {source.source} only for "
                "this study's own training. The other trainer may have trained on them, which would make its scores "
                "too high. Give the suite `data` that the trainer never saw or, if it never saw these problems, say "
                "so with `unseen: true` in the suite (--set suites.unseen=true)."
            )


def _rows_of(source: Source) -> dict[str, object]:
    return source.model_dump(include={"source", "subset", "split", "options"})


def require_checkpoints_or_history(store: Store, address: str) -> None:
    """Refuse a wrong folder within seconds, before any data is prepared."""
    if not any(run.folder == address for run in external_runs(store)):
        _require_checkpoints(folder := open_folder(address), find_checkpoints(folder))


def _require_checkpoints(folder: TrainerFolder, findings: Findings) -> None:
    """Refuse a folder that has nothing to score, unless its first checkpoint is being written."""
    if findings.unreadable and not findings.whole:
        first, *others = findings.unreadable
        raise UserError(f"{first}\nThe other {len(others)} need the same." if others else first)
    if not findings.whole and not findings.unfinished:
        if folder.pattern:
            raise UserError(
                f"No checkpoint in {folder.address} matches {folder.pattern}, in which each * stands for a number. "
                "Name the folder alone to see its runs."
            )
        is_one = step_in_path(folder.address.rpartition("/")[2])
        fix = "Name the folder above it." if is_one else "Check the path, or wait until the trainer has saved one."
        raise UserError(f"{folder.address} holds no folder such as checkpoint-100 or global_step_100. {fix}")


def register_run(
    store: Store, manifest: Manifest, path: str, name: str | None = None, model: str | None = None, seed: int = 0
) -> Arm:
    """Return the arm of a trainer's folder, first storing it if it is new."""
    require_unseen_suites(manifest.study)
    folder = open_folder(path)
    findings, name = find_checkpoints(folder), run_name(path, name)
    like = _arm_of_the_model(manifest, model)
    arm_id = content_id(["external", name, seed, like.model.fingerprint])
    known = store.find(run_key(arm_id), ExternalRun)
    address = f"{folder.address}/{folder.pattern}" if folder.pattern else folder.address
    if known is None or known.folder != address:
        _require_checkpoints(folder, findings)
    for found in findings.whole:
        require_same_kind(folder, found, like, is_stated=model is not None)
    if known and known.folder != address and not _has_moved(store, known, folder, findings.whole):
        raise UserError(
            f"The study already has a run named '{name}', from {known.folder}. Give this one its own with --name, or "
            "with --seed if it is a repeat of that one."
        )
    # Two checkpoints are needed to see how far the run moves, and later ones can tell no more of where it began.
    if model is None and sum(bool(each.external) for each in ArmHistory(store, arm_id).checkpoints()) < 2:
        require_same_start(store, manifest.study, like, folder, findings.whole)
    batch = assumed_batch(like)
    new = ExternalRun(id=arm_id, name=name, seed=seed, model=like.model.fingerprint, folder=address, batch=batch)
    run = store.update(run_key(arm_id), ExternalRun, lambda old: (old or new).model_copy(update={"folder": new.folder}))
    return external_arm(run, like)


def _arm_of_the_model(manifest: Manifest, model: str | None) -> Arm:
    first_of = {arm.model_name: arm for arm in reversed(manifest.arms)}
    if model is None and len(first_of) > 1:
        raise UserError(f"Say which model the run started from, with --model: {', '.join(sorted(first_of))}.")
    if model is not None and model not in first_of:
        raise UserError(f"The study has no model '{model}'. {suggest(model, first_of)}")
    return first_of[model] if model else manifest.arms[0]


def _has_moved(store: Store, known: ExternalRun, folder: TrainerFolder, whole: Sequence[Found]) -> bool:
    line = ArmHistory(store, known.id).checkpoints()
    stored = {each.step: each.external.fingerprint for each in line if each.external}
    return not stored or any(
        stored[found.step] == folder.fingerprint(list(found.files.values())) for found in whole if found.step in stored
    )
