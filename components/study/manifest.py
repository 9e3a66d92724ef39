"""What the store knows of a study as it was last run."""

from typing import Any

from rlscale.components.config.schema import Study
from rlscale.components.data.sets import Dropped
from rlscale.components.errors import UserError, suggest
from rlscale.components.storage.store import Record, Store
from rlscale.components.study.arm import Arm

_KEY = "study.json"


class DataNote(Record):
    """What became of one environment's or suite's problems, for one model."""

    role: str
    name: str
    model: str
    source: str
    rows_read: int
    held_out: int
    kept: int
    dropped: list[Dropped]
    flagged: list[Dropped]
    fingerprint: str

    def sentence(self) -> str:
        parts = [f"{self.rows_read:,} read"]
        parts += [f"{drop.count:,} dropped ({drop.reason})" for drop in self.dropped]
        parts += [f"{self.held_out:,} held out"] if self.held_out else []
        parts.append(f"{self.kept:,} used")
        parts += [f"{flag.count:,} flagged ({flag.reason}, as in {flag.example[:40]!r})" for flag in self.flagged]
        return f"{self.role.capitalize()} problems '{self.name}' for {self.model}: {', '.join(parts)}."


class Manifest(Record):
    study: Study
    arms: list[Arm]
    data: list[DataNote]

    def arm(self, name: str | None) -> Arm:
        if name is None and len(self.arms) == 1:
            return self.arms[0]
        for arm in self.arms:
            if name in (arm.name, arm.id):
                return arm
        names = [arm.name for arm in self.arms]
        if name is None:
            raise UserError(f"The study has {len(names)} arms. Pick one with --arm: {', '.join(names)}.")
        raise UserError(f"The study has no arm '{name}'. {suggest(name, names)}")


class ArmEntry(Record):
    """Written once, when an arm first appears. It lets a later run say what changed."""

    time: float
    name: str
    identity: dict[str, Any]
    settings: dict[str, Any]
    manifest: Manifest
    """The study with this arm alone, so that the arm stays readable after the study has moved on."""


def arm_entry_key(arm_id: str) -> str:
    return f"arms/{arm_id}/arm.json"


def stored_arms(store: Store) -> dict[str, ArmEntry]:
    """Every arm that the study has ever had, oldest first."""
    entries = {arm_id: store.find(arm_entry_key(arm_id), ArmEntry) for arm_id in store.backend.children("arms")}
    present = [(arm_id, entry) for arm_id, entry in entries.items() if entry]
    return dict(sorted(present, key=lambda pair: pair[1].time))


def save_manifest(store: Store, manifest: Manifest) -> None:
    store.update(_KEY, Manifest, lambda _: manifest)


def find_manifest(store: Store) -> Manifest | None:
    return store.find(_KEY, Manifest)


def load_manifest(store: Store) -> Manifest:
    manifest = find_manifest(store)
    if manifest is None:
        raise UserError(f"No study has been run in {store.address}. Start it with `rlscale run`.")
    return manifest
