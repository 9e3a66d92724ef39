"""Recording arms, and saying why one is new."""

import time
from typing import Any

from rlscale.components.errors import UserError
from rlscale.components.storage.store import Store
from rlscale.components.study.arm import Arm
from rlscale.components.study.manifest import (
    ArmEntry,
    Manifest,
    arm_entry_key,
    find_manifest,
    save_manifest,
    stored_arms,
)


def register(store: Store, manifest: Manifest, *, stop_if_changed: bool = False) -> list[str]:
    """Store the study and its arms. Returns a sentence for each arm that replaces one of the same name."""
    stored = stored_arms(store)
    latest = {entry.name: entry for entry in stored.values()}
    if last_run := find_manifest(store):
        latest |= {arm.name: stored[arm.id] for arm in last_run.arms if arm.id in stored}
    sentences, entries = [], {}
    for arm in manifest.arms:
        if arm.id in stored:
            continue
        entry = entries[arm.id] = _entry(manifest, arm)
        if old := latest.get(arm.name):
            # The user's own keys where they explain it; otherwise something behind them has moved.
            changes = differences(old.settings, entry.settings) or differences(old.identity, entry.identity)
            if stop_if_changed:
                raise UserError(
                    f"{arm.name} would start again as a new arm, because {'; '.join(changes)}. Nothing was trained. "
                    "Undo the change, or accept it with one run that has stop_if_changed off, such as `rlscale run`."
                )
            sentences.append(
                f"{arm.name} starts as a new arm, because {'; '.join(changes)}. "
                f"The old one stays in the store as {old.manifest.arms[0].id}."
            )
    for arm_id, entry in entries.items():
        store.create(arm_entry_key(arm_id), entry)
    save_manifest(store, manifest)
    return sentences


def _entry(manifest: Manifest, arm: Arm) -> ArmEntry:
    study = manifest.study
    model = next(model for model in study.models if model.name == arm.model_name)
    return ArmEntry(
        time=time.time(),
        name=arm.name,
        identity=arm.identity(),
        settings={
            "models": model.model_dump(exclude={"name"}),
            "environments": {each.name: each.model_dump(exclude={"name"}) for each in study.environments},
            "recipes": arm.recipe.model_dump(exclude={"name"}),
            "precision": arm.precision,
        },
        manifest=Manifest(study=study, arms=[arm], data=[n for n in manifest.data if n.model == arm.model_name]),
    )


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested mappings as dotted keys."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix: value}
    return {
        path: leaf
        for key, inner in value.items()
        for path, leaf in flatten(inner, f"{prefix}.{key}" if prefix else str(key)).items()
    }


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    old, new = flatten(before), flatten(after)
    return [
        f"{key} changed from {old.get(key)!r} to {new.get(key)!r}" for key in old | new if old.get(key) != new.get(key)
    ][:5]
