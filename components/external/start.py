"""Naming another trainer's run in a study, and checking that it started from the study's model."""

import re
from collections.abc import Sequence

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.fields import name_from
from rlscale.components.core.step_names import step_in_path
from rlscale.components.models.external.finding import Findings, Found, find_checkpoints
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import Store
from rlscale.components.storage.trainer_folder import TrainerFolder, open_folder
from rlscale.components.study.external import AssumedBatch, ExternalRun, external_arm, external_runs, run_key
from rlscale.components.study.manifest import Manifest

_SIZES = {"layers": ("num_hidden_layers", "n_layer"), "width": ("hidden_size", "n_embd"), "vocabulary": ("vocab_size",)}


def run_name(address: str, name: str | None) -> str:
    if name is not None and name != name_from(name):
        raise UserError(f"--name must be letters, digits, dots, dashes or underscores, as in {name_from(name)}.")
    return name or name_from(address)


def require_checkpoints_or_history(store: Store, address: str) -> None:
    """Refuse a wrong folder within seconds, before any data is prepared."""
    if not any(run.folder == address for run in external_runs(store)):
        _require_checkpoints(folder := open_folder(address), find_checkpoints(folder))


def _require_checkpoints(folder: TrainerFolder, findings: Findings) -> None:
    """Refuse a folder that has nothing to score, unless its first checkpoint is being written."""
    if findings.unreadable and not findings.whole:
        others = f"\nThe other {len(findings.unreadable) - 1} need the same." * (len(findings.unreadable) > 1)
        raise UserError(findings.unreadable[0] + others)
    if not findings.whole and not findings.unfinished:
        is_one = step_in_path(folder.address.rpartition("/")[2])
        fix = "Name the folder above it." if is_one else "Check the path, or wait until the trainer has saved one."
        raise UserError(f"{folder.address} holds no folder such as checkpoint-100 or global_step_100. {fix}")


def register_run(
    store: Store, manifest: Manifest, folder: TrainerFolder, findings: Findings, name: str, model: str | None, seed: int
) -> Arm:
    """Return the arm of a trainer's folder, first storing it if it is new."""
    like = _arm_of_the_model(manifest, model)
    arm_id = content_id(["external", name, seed, like.model.fingerprint])
    known = store.find(run_key(arm_id), ExternalRun)
    if known is None or known.folder != folder.address:
        _require_checkpoints(folder, findings)
    for found in findings.whole:
        _require_same_model(folder, found, like, is_stated=model is not None)
    if known and known.folder != folder.address and not _has_moved(store, known, folder, findings.whole):
        raise UserError(
            f"The study already has a run named '{name}', from {known.folder}. Give this one its own with --name, or "
            "with --seed if it is a repeat of that one."
        )
    batch = AssumedBatch(
        prompt_tokens=max(1, round(like.environments[0].problems.mean_prompt)),
        answer_tokens=like.recipe.max_new_tokens,
        samples_per_prompt=like.recipe.samples_per_prompt,
    )
    new = ExternalRun(id=arm_id, name=name, seed=seed, model=like.model.fingerprint, folder=folder.address, batch=batch)
    run = store.update(run_key(arm_id), ExternalRun, lambda old: (old or new).model_copy(update={"folder": new.folder}))
    return external_arm(run, like)


def _arm_of_the_model(manifest: Manifest, model: str | None) -> Arm:
    first_of = {arm.model_name: arm for arm in reversed(manifest.arms)}
    if model is None and len(first_of) > 1:
        raise UserError(f"Say which model the run started from, with --model: {', '.join(sorted(first_of))}.")
    if model is not None and model not in first_of:
        raise UserError(f"The study has no model '{model}'. {suggest(model, first_of)}")
    return first_of[model] if model else manifest.arms[0]


def _require_same_model(folder: TrainerFolder, found: Found, like: Arm, *, is_stated: bool) -> None:
    where, source = f"{folder.address}/{found.place}", like.model.source
    if found.is_adapter:
        base = str(found.config.get("base_model_name_or_path") or "")
        # A hub name may stand as a path in the hub's cache, or as a local copy.
        if base and not is_stated and source.rpartition("/")[2].casefold() not in re.split("/|--", base.casefold()):
            raise UserError(
                f"The adapter in {where} was trained on '{base}', and the study's model is '{source}'. Set the "
                f"study's model to that one or, if they are the same, add --model {like.model_name}."
            )
        if found.config.get("lora_alpha") == 0:
            raise UserError(f"The adapter in {where} has a lora_alpha of 0, so it would change nothing. Correct that.")
        return
    config = found.config.get("text_config") or found.config
    for size, keys in _SIZES.items():
        theirs, ours = next((config[key] for key in keys if key in config), None), getattr(like.model, size)
        if theirs not in (None, ours):
            raise UserError(
                f"{where} is not a checkpoint of '{source}': its {size} is {theirs}, not {ours}. "
                "Set the study's model to the one that the run started from."
            )


def _has_moved(store: Store, known: ExternalRun, folder: TrainerFolder, whole: Sequence[Found]) -> bool:
    line = ArmHistory(store, known.id).checkpoints()
    stored = {each.step: each.external.fingerprint for each in line if each.external}
    return not stored or any(
        stored[found.step] == folder.fingerprint(list(found.files.values())) for found in whole if found.step in stored
    )
