"""The drivers that a study's arms can have, and the arms that they add to those of the study file."""

from rlscale.components.core.arm import Arm
from rlscale.components.core.settings.schema import Study
from rlscale.components.drivers.builtin.driver import BuiltinDriver
from rlscale.components.drivers.checkpoints import CheckpointDriver
from rlscale.components.drivers.command.driver import CommandDriver
from rlscale.components.drivers.folder.driver import FolderDriver
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store

DRIVERS: dict[str, type[CheckpointDriver]] = {
    "builtin": BuiltinDriver,
    "command": CommandDriver,
    "folder": FolderDriver,
}


def driver_of(store: Store, study: Study, arm: Arm) -> CheckpointDriver:
    return DRIVERS[arm.driver](store, study, arm)


def arms_by_id(store: Store, manifest: Manifest) -> dict[str, Arm]:
    """Return the study file's arms, and then those that its drivers have stored. Branches are their parents'."""
    stored = [arm for driver in DRIVERS.values() for arm in driver.arms_in(store, manifest)]
    return {arm.id: arm for arm in [*manifest.arms, *stored]}


def with_all_arms(store: Store, manifest: Manifest) -> Manifest:
    """Return a study with the arms that its results show. One that has only ever scored others' runs shows those."""
    arms = list(arms_by_id(store, manifest).values())
    others = arms[len(manifest.arms) :]
    if others and not any(ArmHistory(store, arm.id).head().checkpoint for arm in manifest.arms):
        arms = others
    return manifest.model_copy(update={"arms": arms})
