"""Recording arms, and saying why one is new."""

import time
from collections.abc import Container
from itertools import groupby
from typing import Any

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.records import Dropped, Reading, Record
from rlscale.components.core.settings.grading import is_judge
from rlscale.components.core.settings.recipe import OF_A_COMMAND
from rlscale.components.core.settings.schema import Study
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.migration import FIXES, StoredArms
from rlscale.components.storage.store import Store

MANIFEST_KEY = "study.json"
_MOST_RECIPES_COPIED = 32
_JUDGING = {"model", "rubric", "scale", "explain", "show_answer", "request", "reward_model", "revision"}
_CAUSES = {
    "tools": "a tool's file was edited, or its server has another version",
    "verifier": "the verifier was edited or mended, and its rewards cannot be shown to be the same",
    "data": "the source has changed, or this version reads its rows or writes its prompts differently",
    "last_step": "the command is told the top tier's end, on which its learning rate may depend",
    **FIXES,
}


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
    reading: Reading | None = None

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

    def seeds(self) -> dict[str, list[Arm]]:
        """Group the arms that differ only in their seed, by their model's and recipe's names."""
        return {name: list(arms) for name, arms in groupby(self.arms, lambda arm: arm.name_without_seed)}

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
    """This is written once, when an arm first appears, so that a later run can say what has changed."""

    time: float
    name: str
    identity: dict[str, Any]
    settings: dict[str, Any]
    manifest: Manifest
    """The study with this arm alone, so that the arm stays readable after the study has moved on."""


def arm_entry_key(arm_id: str) -> str:
    return f"arms/{arm_id}/arm.json"


def stored_arms(store: Store, but: Container[str] = ()) -> dict[str, ArmEntry]:
    """Return every arm that the study has ever had, oldest first, but for those with the given ids."""
    wanted = (arm_id for arm_id in store.backend.children("arms") if arm_id not in but)
    entries = {arm_id: store.find(arm_entry_key(arm_id), ArmEntry) for arm_id in wanted}
    present = [(arm_id, entry) for arm_id, entry in entries.items() if entry]
    return dict(sorted(present, key=lambda pair: pair[1].time))


def arms_to_go_on(store: Store) -> StoredArms:
    """Return the stored arms, to ask them what they began with."""

    def as_first_run() -> list[tuple[Study, Arm]]:
        return [(entry.manifest.study, entry.manifest.arms[0]) for entry in stored_arms(store).values()]

    last_run = store.find(MANIFEST_KEY, Manifest)
    return StoredArms(store, as_first_run, [(last_run.study, arm) for arm in last_run.arms] if last_run else [])


def load_manifest(store: Store) -> Manifest:
    """Return the study as it was last run."""
    if manifest := store.find(MANIFEST_KEY, Manifest):
        return manifest
    if MANIFEST_KEY in store.damage or store.backend.children("arms"):
        raise store.note_missing(MANIFEST_KEY)
    raise UserError(f"No study has been run in {store.address}. Start it with `rlscale run`.")


def register(store: Store, manifest: Manifest, *, stop_if_changed: bool = False) -> list[str]:
    """Store the study and its new arms, and return a sentence for each arm that replaces one of the same name."""
    stored = stored_arms(store)
    sentences = replaced_arms(store, manifest, stop_if_changed=stop_if_changed)
    for arm in manifest.arms:
        if arm.id not in stored:
            notes = [note for note in manifest.data if note.model == arm.model_name]
            alone = Manifest(study=_study_around(manifest.study, arm), arms=[arm], data=notes)
            settings = training_settings(manifest.study, arm)
            entry = ArmEntry(
                time=time.time(), name=arm.name, identity=arm.identity(), settings=settings, manifest=alone
            )
            store.create(arm_entry_key(arm.id), entry)
    store.update(MANIFEST_KEY, Manifest, lambda _: manifest)
    return sentences


def _study_around(study: Study, arm: Arm) -> Study:
    """Leave the other recipes of a large grid out of an arm's entry, or the store would grow as the grid's square."""
    if len(study.recipes) <= _MOST_RECIPES_COPIED:
        return study
    return study.model_copy(update={"recipes": [each for each in study.recipes if each.name == arm.recipe.name]})


def replaced_arms(store: Store, manifest: Manifest, *, stop_if_changed: bool = False) -> list[str]:
    """Say which arms would start beside a stored one of the same name, and why. With `stop_if_changed`, refuse."""
    stored = stored_arms(store)
    latest = {entry.name: entry for entry in stored.values()}
    if last_run := store.find(MANIFEST_KEY, Manifest):
        latest |= {arm.name: stored[arm.id] for arm in last_run.arms if arm.id in stored}
    remade = [
        each.address for key, each in store.replaced.items() if key.startswith(("data/", "models/", "revisions/"))
    ]
    sentences = []
    for arm in manifest.arms:
        if arm.id in stored or not (old := latest.get(arm.name)) or ArmHistory(store, arm.id).head().checkpoint:
            continue
        # The user's own keys where they explain it; otherwise something behind them has moved.
        before = training_settings(old.manifest.study, old.manifest.arms[0])
        changes = _differences(before, training_settings(manifest.study, arm)) or _moved(old.identity, arm.identity())
        if stop_if_changed or remade:
            undo = f"Restore {remade[0]}, which was damaged, from a backup" if remade else "Undo the change"
            raise UserError(
                f"{arm.name} would start again as a new arm, because {changes}. Nothing was trained. "
                f"{undo}, or accept it with one run that has stop_if_changed off, such as `rlscale run`."
            )
        sentences.append(
            f"{arm.name} starts as a new arm, because {changes}. "
            f"The old one stays in the store as {old.manifest.arms[0].id}."
        )
    return sentences


def training_settings(study: Study, arm: Arm) -> dict[str, Any]:
    """Return the settings that an arm trains with, under the study file's own keys."""
    runs_programs = any(name.partition(":")[0] == "code" for each in arm.environments for name in each.verifiers)
    grading = study.grading.model_dump(include={"seconds", "memory_mb"}) if runs_programs else {}
    for name in filter(is_judge, (name for each in arm.environments for name in each.verifiers)):
        judge = study.grading.judge(name)
        grading.setdefault("judges", {})[judge.name] = judge.model_dump(include=_JUDGING)
    model = next(each for each in study.models if each.name == arm.model_name)
    return {
        **({"grading": grading} if grading else {}),
        "models": model.model_dump(exclude={"name", "recipe"}),
        "environments": {each.name: each.model_dump(exclude={"name"}) for each in study.environments},
        "recipes": arm.recipe.model_dump(
            include=OF_A_COMMAND if arm.recipe.command else None, exclude={"name", "working_folder"}
        ),
        "precision": arm.precision,
    }


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Turn nested mappings into one with dotted keys."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix: value}
    return {
        path: leaf
        for key, inner in value.items()
        for path, leaf in flatten(inner, f"{prefix}.{key}" if prefix else str(key)).items()
    }


def _moved(before: dict[str, Any], after: dict[str, Any]) -> str:
    """Say what has changed behind settings that are the same."""
    old, new = flatten(before), flatten(after)
    parts = dict.fromkeys(key.rpartition(".")[2] for key in old | new if old.get(key) != new.get(key))
    causes = "; ".join(_CAUSES[part] for part in parts if part in _CAUSES)
    differences = _differences(before, after)
    return f"{differences} ({causes})" if causes else differences


def _differences(before: dict[str, Any], after: dict[str, Any]) -> str:
    old, new = flatten(before), flatten(after)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return "; ".join(f"{key} changed from {old.get(key)!r} to {new.get(key)!r}" for key in changed[:5])
