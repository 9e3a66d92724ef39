"""Finding the policy's weights at each step, as TRL, verl, OpenRLHF or a plain loop lays them out."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from rlscale.components.core.errors import UserError
from rlscale.components.core.step_names import step_in_path
from rlscale.components.models import adapters
from rlscale.components.models.external.conversions import how_to_convert
from rlscale.components.storage.trainer_folder import TrainerFolder

CONFIG, WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_STATE, _VERL_LATEST = "trainer_state.json", "latest_checkpointed_iteration.txt"
_NOT_THE_POLICY = re.compile(r"(?i)(^|/)_?(critic|ref|reference|reward|reward_model|value_model|optimizer)/|(^|/)tmp-")
_ROLE = re.compile(r"(?i)(?<![^/])_?(actor|policy)/$")
_NOT_WEIGHTS = re.compile(r"(?i)optim|sched|rng|critic|adapter_")
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_LARGEST_JSON = 300_000_000


@dataclass(frozen=True)
class Found:
    """One step's whole weights."""

    step: int
    place: str
    files: dict[str, str]
    """The path of each file, by the name that transformers or peft expects for it."""
    config: dict[str, Any]
    """The model's or the adapter's. It is empty for bare weights."""
    state: str | None
    """The path of the trainer's state."""

    @property
    def is_adapter(self) -> bool:
        return adapters.CONFIG in self.files


@dataclass
class Findings:
    whole: list[Found] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """A sentence for each checkpoint that must be converted first."""


class _Unfinished(Exception):
    pass


def find_checkpoints(folder: TrainerFolder) -> Findings:
    by_step: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(folder.files):
        if (named := step_in_path(name)) and named.step and not _NOT_THE_POLICY.search(name):
            by_step[named.step][named.place].append(name)
    # Logs and samples are named by their step too.
    steps = sorted(step for step, places in by_step.items() if any(map(_is_a_checkpoint, places.values())))
    findings = Findings()
    for step in steps:
        places = {place: names for place, names in by_step[step].items() if _is_a_checkpoint(names)}
        try:
            if step == steps[-1] and _is_still_being_written(folder, step, list(places)):
                raise _Unfinished
            whole = [found for place, names in places.items() if (found := _weights_in(folder, step, place, names))]
        except (_Unfinished, FileNotFoundError):
            findings.unfinished.append(min(places))
            continue
        findings.whole += whole
        if not whole:
            advice = next(filter(None, (how_to_convert(folder.address, *each) for each in places.items())), None)
            (findings.unreadable if advice else findings.unfinished).append(advice or min(places))
    _require_one_run(folder, findings.whole)
    findings.whole = list({found.step: found for found in findings.whole}.values())
    return findings


def _is_a_checkpoint(names: list[str]) -> bool:
    return any(re.search(r"\.(safetensors|bin|pth?|distcp|ckpt)$|(/|_)config\.json$", name) for name in names)


def _is_still_being_written(folder: TrainerFolder, step: int, places: list[str]) -> bool:
    """Go by the file that a trainer writes last: transformers its state, and verl the number of its latest step."""
    for place in places:
        latest = str(PurePosixPath(place).with_name(_VERL_LATEST))
        if latest in folder.files and (not (text := folder.read(latest, 100).strip()).isdigit() or int(text) < step):
            return True
        if f"{place}/{_STATE}" in folder.files:
            read_json(folder, f"{place}/{_STATE}")
        elif any(re.search(rf"\d/{_STATE}$", name) for name in folder.files):
            return True
    return False


def _weights_in(folder: TrainerFolder, step: int, place: str, names: list[str]) -> Found | None:
    state = name if (name := f"{place}/{_STATE}") in folder.files else None
    tensors = sorted(
        (PurePosixPath(name) for name in names if name.endswith(".safetensors")), key=lambda p: len(p.parts)
    )
    # verl saves the unchanged base model beside an adapter, so an adapter comes first.
    if adapter := next((path for path in tensors if path.name == adapters.WEIGHTS), None):
        files = {name: str(adapter.with_name(name)) for name in (adapters.CONFIG, adapters.WEIGHTS)}
    elif shard := next((path for path in tensors if _SHARD.fullmatch(path.name)), None):
        listed = read_json(folder, str(shard.with_name(_INDEX))).get("weight_map", {}).values()
        if not all(_SHARD.fullmatch(str(name)) for name in listed):
            raise _Unfinished
        files = {name: str(shard.with_name(name)) for name in (_INDEX, *sorted(set(listed)))}
    elif single := [path for path in tensors if path.name == WEIGHTS or not _NOT_WEIGHTS.search(path.name)]:
        files = {WEIGHTS: str(next((path for path in single if path.name == WEIGHTS), single[0]))}
    else:
        return None
    beside = str(PurePosixPath(next(iter(files.values()))).with_name(CONFIG))
    if not adapter and beside in names:
        files[CONFIG] = beside
    if not all(_is_whole(folder, path) for path in files.values() if path.endswith(".safetensors")):
        raise _Unfinished
    config = files.get(adapters.CONFIG) or files.get(CONFIG)
    return Found(step, place, files, read_json(folder, config) if config else {}, state)


def read_json(folder: TrainerFolder, name: str) -> dict[str, Any]:
    """Read a JSON object. One that is absent or cut short counts as not written yet."""
    try:
        return dict(json.loads(folder.read(name, min(folder.files[name].size, _LARGEST_JSON))))
    except (KeyError, ValueError, TypeError) as error:
        raise FileNotFoundError(name) from error


def _is_whole(folder: TrainerFolder, name: str) -> bool:
    """Say whether a safetensors file is as long as its own header says."""
    size = folder.files[name].size if name in folder.files else 0
    if size < 8 or not 0 < (header := int.from_bytes(folder.read(name, 8), "little")) <= min(size - 8, _LARGEST_JSON):
        return False
    try:
        entries = json.loads(folder.read(name, 8 + header)[8:])
        return bool(
            size == 8 + header + max(each["data_offsets"][1] for key, each in entries.items() if key != "__metadata__")
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def _require_one_run(folder: TrainerFolder, whole: list[Found]) -> None:
    runs = sorted({_ROLE.sub("", named.before) for found in whole if (named := step_in_path(found.place))})
    if len(runs) > 1:
        options = "".join(f"\n  {folder.address}/{run}*" for run in runs[:12])
        raise UserError(f"{folder.address} holds the checkpoints of several runs. Name a folder that has one:{options}")
