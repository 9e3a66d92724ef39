"""Copying a checkpoint out of the store: as an ordinary transformers folder, or as a small store of its own."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError
from rlscale.components.drivers.checkpoints import CheckpointDriver
from rlscale.components.drivers.registry import driver_of, with_all_arms
from rlscale.components.models.locking import PROCESSOR_FILES, base_folder
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.manifest import Manifest, load_manifest, stored_arms
from rlscale.components.storage.store import Store
from rlscale.components.study.standing import best_arm, best_checkpoint_of

ADDRESS_FORMAT = 2
EXCERPT_FOLDER = "store"
EXCERPT_IS_WHOLE = "store-is-whole"
"""A logged model gets this file once all of its excerpt has been uploaded."""


class Export(BaseModel):
    path: str
    arm: str
    step: int


class CheckpointAddress(BaseModel):
    """Where a checkpoint is. A logged model in MLflow holds this in place of the weights."""

    format: int = ADDRESS_FORMAT
    store: str
    arm: str
    branch: str | None = None
    """The id of the arm's branch, if the checkpoint is on one."""
    step: int
    weights: str
    """Their id, since a run that went back may have other weights at the same step."""


def export_checkpoint(
    store: Store, destination: Path, arm_name: str | None, step: int | Literal["best"] | None
) -> Export:
    """Write one of an arm's checkpoints, by default its last, into a new folder."""
    driver = _find_arm(store, arm_name, or_best=step == "best")
    arm, line = driver.arm, driver.history.checkpoints()
    kept = {each.step: each for each in line if driver.weights_address(each) and (each.evaluated or each is line[-1])}
    if not kept:
        raise UserError(f"{arm.name} has no trained checkpoint yet. Train it with `rlscale run`.")
    if step == "best":
        if not (best := best_checkpoint_of(driver)):
            raise UserError(f"No trained checkpoint of {arm.name} has a score yet. Score them with `rlscale run`.")
        owner, checkpoint, _ = best
        return write_checkpoint(driver_of(store, driver.study, owner), checkpoint, destination)
    step = max(kept) if step is None else step
    if step not in kept:
        raise UserError(f"{arm.name} has no checkpoint at step {step}. Choose from: {', '.join(map(str, kept))}.")
    return write_checkpoint(driver, kept[step], destination)


def write_checkpoint(driver: CheckpointDriver, checkpoint: Checkpoint, destination: Path) -> Export:
    store, arm = driver.store, driver.arm
    destination = destination.resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{destination} already exists and is not an empty folder. Choose a new path.")
    destination.mkdir(parents=True, exist_ok=True)
    # Copied beside their place first, so that an interrupted export never looks like a whole model.
    with tempfile.TemporaryDirectory(dir=destination, prefix=".partial-") as partial:
        trained = Path(shutil.copytree(store.open_files(arm.model.tokenizer), Path(partial, "trained")))
        driver.write_weights(checkpoint, trained)
        for path in list(_with_vision_tower(store, arm, trained).iterdir()):
            path.rename(destination / path.name)
    return Export(path=str(destination), arm=arm.name, step=checkpoint.step)


def manifest_with(store: Store, arm: str | None) -> Manifest:
    """Return the study that an arm's id was made for, or for a name, the study as it was last run."""
    earlier = stored_arms(store).get(arm or "")
    return earlier.manifest if earlier else with_all_arms(store, load_manifest(store))


def _find_arm(store: Store, name: str | None, *, or_best: bool) -> CheckpointDriver:
    manifest = manifest_with(store, name)
    if name is None and or_best and (best := best_arm(store, manifest)):
        return driver_of(store, manifest.study, best)
    for arm in (each for each in manifest.arms if name and name.startswith(f"{each.name}/")):
        parent = driver_of(store, manifest.study, arm)
        for branch in parent.branches(parent.history.checkpoints()):
            if branch.name == name:
                return driver_of(store, manifest.study, branch)
    return driver_of(store, manifest.study, manifest.arm(name))


def _with_vision_tower(store: Store, arm: Arm, trained: Path) -> Path:
    """Return a model's folder with the rest of its base model, if only the text part of that was trained."""
    # Looked at first, so that exporting other models need not wait for torch.
    if "_text" not in json.loads((trained / "config.json").read_bytes()).get("model_type", ""):
        return trained
    from rlscale.components.models.loading import is_wrapped, may_lack_wrapper, read_config, write_in_wrapper

    if not may_lack_wrapper(read_config(trained)) or not is_wrapped(read_config(base := base_folder(store, arm.model))):
        return trained
    write_in_wrapper(trained, base, whole := trained.with_name("whole"))
    for path in base.glob(PROCESSOR_FILES):
        shutil.copyfile(path, whole / path.name)
    return whole


def write_excerpt(driver: CheckpointDriver, checkpoint: Checkpoint, folder: Path) -> None:
    """Copy the records into a folder, and link to the large files. No model is loaded, so an adapter stays one."""
    store, arm = driver.store, driver.arm
    # The head comes first, so that a run which goes on meanwhile cannot leave it naming a checkpoint that is not here.
    _copy_records(store, [f"arms/{arm.id}/head.json"], folder)
    keys = [f"arms/{arm.id}/checkpoints/{name}" for name in store.backend.children(f"arms/{arm.id}/checkpoints")]
    records, weights = driver.needed_for(checkpoint)
    keys, large = keys + records, [arm.model.tokenizer, *weights]
    _copy_records(store, keys, folder)
    for files in {each.prefix: each for each in large if each}.values():
        source = store.open_files(files)
        for name in files.sha256:
            (link := folder / files.prefix / name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source / name)


def _copy_records(store: Store, keys: list[str], folder: Path) -> None:
    for key in keys:
        if content := store.backend.read(key):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(content)
