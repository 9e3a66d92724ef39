"""The part of a store from which one checkpoint can be exported, as a small store of its own."""

from pathlib import Path

from rlscale.components.core.arm import Arm
from rlscale.components.core.records import Files
from rlscale.components.drivers.folder.records import run_key
from rlscale.components.models.external.fetching import BestCopy, best_copy_key
from rlscale.components.models.locking import WarmStarted, warm_start_key
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.manifest import MANIFEST_KEY, arm_entry_key
from rlscale.components.storage.store import Store

EXCERPT_FOLDER = "store"
EXCERPT_IS_WHOLE = "store-is-whole"
"""A logged model gets this file once all of its excerpt has been uploaded."""


def write_excerpt(store: Store, arm: Arm, checkpoint: Checkpoint, folder: Path) -> None:
    """Copy the records into a folder, and link to the large files. No model is loaded, so an adapter stays one."""
    # The head comes first, so that a run which goes on meanwhile cannot leave it naming a checkpoint that is not here.
    _copy_records(store, [f"arms/{arm.id}/head.json"], folder)
    keys = [f"arms/{arm.id}/checkpoints/{name}" for name in store.backend.children(f"arms/{arm.id}/checkpoints")]
    large: list[Files | None] = [arm.model.tokenizer, checkpoint.weights]
    if arm.external:
        keys += [MANIFEST_KEY, run_key(arm.id), best_copy_key(arm)]
        large.append(store.get(best_copy_key(arm), BestCopy).files)
    else:
        keys.append(arm_entry_key(arm.id))
    if arm.recipe.lora and arm.warm_start:
        keys.append(warm_start_key(arm))
        large.append(store.get(warm_start_key(arm), WarmStarted).weights)
    if arm.recipe.lora or arm.external:
        large += [arm.model.weights, arm.model.adapter.files if arm.model.adapter else None]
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
