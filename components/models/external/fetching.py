"""Making a model's folder of another trainer's checkpoint, outside that trainer's own folder."""

import shutil
from pathlib import Path

from filelock import FileLock

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError
from rlscale.components.core.records import Files, Record
from rlscale.components.models import adapters
from rlscale.components.models.external.finding import CONFIG
from rlscale.components.models.locking import base_folder
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import DamagedStore, Store
from rlscale.components.storage.trainer_folder import open_folder
from rlscale.components.system.home import home_folder


class WeightsGone(UserError):
    """The trainer has deleted a checkpoint, or written over it."""


class BestCopy(Record):
    """The store's copy of the files of an arm's best checkpoint so far."""

    step: int
    weights_id: str
    files: Files


def best_copy_key(arm: Arm) -> str:
    return f"arms/{arm.id}/best-copy.json"


def external_folder(store: Store, arm: Arm, checkpoint: Checkpoint) -> Path:
    """Return a folder that from_pretrained loads. Each machine keeps only the latest of an arm's."""
    assert checkpoint.external
    saved, cache = checkpoint.external, home_folder("cache", "external")
    place = cache / arm.id / checkpoint.id
    with FileLock(cache / f"{arm.id}.lock"):
        if not (place / "model").is_dir():
            forget_folders(arm)
            (partial := place / "partial").mkdir(parents=True)
            _fetch(store, arm, checkpoint, partial)
            if adapters.CONFIG in saved.files:
                tokenizer = store.open_files(arm.model.tokenizer)
                return adapters.merged_folder(base_folder(store, arm.model), partial, tokenizer, place / "model")
            if CONFIG not in saved.files:
                shutil.copy(base_folder(store, arm.model) / CONFIG, partial)
            partial.rename(place / "model")
    return place / "model"


def _fetch(store: Store, arm: Arm, checkpoint: Checkpoint, destination: Path) -> None:
    """Take a checkpoint's files from the store's copy if that is of them and sound, and else from the trainer."""
    copy, damage = store.find(best_copy_key(arm), BestCopy), None
    if copy and copy.weights_id == checkpoint.weights_id:
        try:
            kept = store.open_files(copy.files)
        except DamagedStore as found:
            damage = found
        else:
            for name in copy.files.sha256:
                (destination / name).symlink_to(kept / name)
            return
    try:
        fetch_from_trainer(arm, checkpoint, destination)
    except WeightsGone as gone:
        if copy:
            raise damage or WeightsGone(f"{gone} The store has a copy only of step {copy.step}.") from None
        raise


def fetch_from_trainer(arm: Arm, checkpoint: Checkpoint, destination: Path, *, as_copies: bool = False) -> None:
    """Put a checkpoint's files in a folder. Local ones are only linked to, unless copies are asked for."""
    assert arm.folder and checkpoint.external
    saved, folder = checkpoint.external, open_folder(arm.folder)
    bring = folder.copy if as_copies else folder.fetch
    try:
        for name, path in saved.files.items():
            bring(path, destination / Path(name).name)
        if folder.fingerprint(list(saved.files.values())) != saved.fingerprint:
            raise WeightsGone(f"The trainer has written {arm.folder}/{saved.place} again.")
    except FileNotFoundError:
        raise WeightsGone(f"The trainer has deleted {arm.folder}/{saved.place}.") from None


def forget_folders(arm: Arm) -> None:
    shutil.rmtree(home_folder("cache", "external") / arm.id, ignore_errors=True)
