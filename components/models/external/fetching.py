"""Making a model's folder of another trainer's checkpoint, outside that trainer's own folder."""

import shutil
from pathlib import Path

from filelock import FileLock

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError
from rlscale.components.models import adapters
from rlscale.components.models.external.finding import CONFIG
from rlscale.components.models.locking import base_folder
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.storage.trainer_folder import open_folder
from rlscale.components.system.home import home_folder


def external_folder(store: Store, arm: Arm, checkpoint: Checkpoint) -> Path:
    """Return a folder that from_pretrained loads. Each machine keeps only the latest of an arm's."""
    assert arm.external and checkpoint.external
    saved, cache = checkpoint.external, home_folder("cache", "external")
    place = cache / arm.id / checkpoint.id
    with FileLock(cache / f"{arm.id}.lock"):
        if not (place / "model").is_dir():
            forget_folders(arm)
            (partial := place / "partial").mkdir(parents=True)
            try:
                folder = open_folder(arm.external)
                if folder.fingerprint(list(saved.files.values())) != saved.fingerprint:
                    raise UserError(f"The trainer has written {arm.external}/{saved.place} again.")
                for name, path in saved.files.items():
                    folder.fetch(path, partial / Path(name).name)
            except FileNotFoundError:
                raise UserError(f"The trainer has deleted {arm.external}/{saved.place}.") from None
            if adapters.CONFIG in saved.files:
                tokenizer = store.open_files(arm.model.tokenizer)
                return adapters.merged_folder(base_folder(store, arm.model), partial, tokenizer, place / "model")
            if CONFIG not in saved.files:
                shutil.copy(base_folder(store, arm.model) / CONFIG, partial)
            partial.rename(place / "model")
    return place / "model"


def forget_folders(arm: Arm) -> None:
    shutil.rmtree(home_folder("cache", "external") / arm.id, ignore_errors=True)
