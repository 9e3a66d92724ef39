"""The part of a store from which one checkpoint can be exported, as a small store of its own."""

from pathlib import Path

from rlscale.components.drivers.checkpoints import CheckpointDriver
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store

EXCERPT_FOLDER = "store"
EXCERPT_IS_WHOLE = "store-is-whole"
"""A logged model gets this file once all of its excerpt has been uploaded."""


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
