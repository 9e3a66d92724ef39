"""Finding the policy's weights at each step, as TRL, verl, another trainer or a plain loop lays them out.

For a pickled or a sharded checkpoint, it gives the command that turns that into safetensors.
"""

import json
import re
import shlex
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

from rlscale.components.core.errors import UserError
from rlscale.components.core.step_names import is_of_run, plain_path, step_in_path
from rlscale.components.core.units import first_few
from rlscale.components.models import adapters
from rlscale.components.storage.trainer_folder import TrainerFolder, split_pattern

CONFIG, WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_STATE, _VERL_LATEST = "trainer_state.json", "latest_checkpointed_iteration.txt"
_NOT_THE_POLICY = re.compile(
    r"(?i)(^|/)_?(critic|ref|reference|reward|reward_model|value_model|optimizer)/"
    r"|\d/(value|orchestrator)/|/(extra/dist_ckpt|dataloader)/|(^|/)rollouts/step_\d+/[^/]+\.bin$"
    r"|(^|/)(tmp-|(tmp|old)_step_\d+/)"
)
_TRAINERS_BEST = re.compile(r"(^|/)best_global_step\d")
_RANKS_SLICE = r"shard-\d+-model-\d+-of-\d+\.safetensors$"
"""What NeMo RL writes for each rank."""
_NOT_WEIGHTS = re.compile(rf"(?i)optim|sched|rng|critic|adapter_|{_RANKS_SLICE}")
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_LARGEST_JSON = 300_000_000
_MOST_RUNS_SHOWN = 12
# weights_only refuses all but tensors. The copies part tied weights, which safetensors will not save as they are.
_UNPICKLE = (
    "import sys, torch, safetensors.torch as s; "
    "s.save_file({k: v.contiguous().clone() for f in sys.argv[2:] "
    'for k, v in torch.load(f, "cpu", weights_only=True).items()}, sys.argv[1], {"format": "pt"})'
)
_MODEL_PICKLE = r"/(pytorch_model(-\d+-of-\d+|_fsdp)?|adapter_model)\.bin$"
_OTHER_PICKLE = r"/(?![^/]*(optim|sched|rng|scaler|data|state))[^/]*\.pth?$"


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


class _Unmerged(Exception):
    """A model's tensors hold LoRA's among them, under the names that PEFT gives them while it trains."""


def find_checkpoints(folder: TrainerFolder) -> Findings:
    findings, by_step = Findings(), _places_by_step(folder)
    for step, places in sorted(by_step.items()):
        try:
            if step == max(by_step) and _is_still_being_written(folder, step, list(places)):
                raise _Unfinished
            whole = [found for place, names in places.items() if (found := _weights_in(folder, step, place, names))]
        except (_Unfinished, FileNotFoundError):
            findings.unfinished.append(min(places))
            continue
        except _Unmerged:
            findings.unreadable.append(_conversion(folder, places) or how_to_merge(folder.address, min(places)))
            continue
        if whole:
            findings.whole += whole
        elif advice := _conversion(folder, places):
            findings.unreadable.append(advice)
        else:
            findings.unfinished.append(min(places))
    _require_one_run(folder, findings.whole)
    # What is left at one step is one checkpoint in several forms, such as step_10 and step_10_hf.
    findings.whole = list({found.step: found for found in findings.whole}.values())
    return findings


def _places_by_step(folder: TrainerFolder) -> dict[int, dict[str, list[str]]]:
    """Return the policy's files in each place that holds a checkpoint, by its step."""
    files: dict[tuple[int, str], list[str]] = defaultdict(list)
    for name in sorted(folder.files):
        is_wanted = not _NOT_THE_POLICY.search(name) and (not folder.pattern or is_of_run(name, folder.pattern))
        if is_wanted and (named := step_in_path(name)) and named.step:
            files[named.step, named.place].append(name)
    # Logs and samples are named by their step too.
    saved = [key for key, names in files.items() if _is_a_checkpoint(names)]
    # OpenRLHF's extra save is picked for its score, so it would bend the curve upwards.
    regular = [(step, place) for step, place in saved if not _TRAINERS_BEST.search(place)]
    by_step: dict[int, dict[str, list[str]]] = defaultdict(dict)
    for step, place in regular or saved:
        by_step[step][place] = files[step, place]
    return by_step


def _conversion(folder: TrainerFolder, places: dict[str, list[str]]) -> str | None:
    return next(filter(None, (how_to_convert(folder.address, *each) for each in places.items())), None)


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
    tensors = [PurePosixPath(name) for name in names if name.endswith(".safetensors")]
    # verl saves the unchanged base model beside an adapter, so an adapter comes first.
    if adapter := _only(folder, [path for path in tensors if path.name == adapters.WEIGHTS]):
        files = {name: str(adapter.with_name(name)) for name in (adapters.CONFIG, adapters.WEIGHTS)}
    elif shard := _only(folder, [path for path in tensors if _SHARD.fullmatch(path.name)]):
        listed = read_json(folder, str(shard.with_name(_INDEX))).get("weight_map", {}).values()
        if not all(_SHARD.fullmatch(str(name)) for name in listed):
            raise _Unfinished
        files = {name: str(shard.with_name(name)) for name in (_INDEX, *sorted(set(listed)))}
    elif single := _only(folder, [path for path in tensors if path.name == WEIGHTS]) or _only(
        folder, [path for path in tensors if not _NOT_WEIGHTS.search(path.name)]
    ):
        files = {WEIGHTS: str(single)}
    else:
        return None
    beside = str(PurePosixPath(next(iter(files.values()))).with_name(CONFIG))
    if not adapter and beside in names:
        files[CONFIG] = beside
    stored = [name for path in files.values() if path.endswith(".safetensors") for name in _whole(folder, path)]
    if not adapter and any(".lora_A." in name for name in stored):
        raise _Unmerged
    config = files.get(adapters.CONFIG) or files.get(CONFIG)
    return Found(step, place, files, read_json(folder, config) if config else {}, state)


def _only(folder: TrainerFolder, paths: list[PurePosixPath]) -> PurePosixPath | None:
    """Return the outermost of a step's weights, and refuse those of several runs side by side."""
    depth = min((len(path.parts) for path in paths), default=0)
    outermost = [path for path in paths if len(path.parts) == depth]
    runs = set()
    for path in outermost:
        is_usual = path.name in (WEIGHTS, adapters.WEIGHTS) or _SHARD.fullmatch(path.name)
        named = step_in_path(str(path))
        assert named
        runs.add(plain_path(named.run + str(path.parent if is_usual else path).removeprefix(named.place)))
    if len(runs) > 1:
        raise _several_runs(folder, runs)
    return outermost[0] if outermost else None


def read_json(folder: TrainerFolder, name: str) -> dict[str, Any]:
    """Read a JSON object. One that is absent or cut short counts as not written yet."""
    try:
        return dict(json.loads(folder.read(name, min(folder.files[name].size, _LARGEST_JSON))))
    except (KeyError, ValueError, TypeError) as error:
        raise FileNotFoundError(name) from error


def read_header(folder: TrainerFolder, name: str) -> tuple[int, dict[str, Any]]:
    """Return where the numbers of a safetensors file begin, and its entry for each tensor."""
    size = folder.files[name].size if name in folder.files else 0
    if size < 8 or not 0 < (length := int.from_bytes(folder.read(name, 8), "little")) <= min(size - 8, _LARGEST_JSON):
        raise ValueError(f"{name} has no header")
    entries = dict(json.loads(folder.read(name, 8 + length)[8:]))
    entries.pop("__metadata__", None)
    return 8 + length, entries


def _whole(folder: TrainerFolder, name: str) -> list[str]:
    """Return the names of a file's tensors, if it is as long as its own header says."""
    try:
        start, entries = read_header(folder, name)
        end = start + max(each["data_offsets"][1] for each in entries.values())
    except (ValueError, LookupError, TypeError) as error:
        raise _Unfinished from error
    if end != folder.files[name].size:
        raise _Unfinished
    return list(entries)


def _require_one_run(folder: TrainerFolder, whole: list[Found]) -> None:
    runs = {named.run for found in whole if (named := step_in_path(found.place))}
    # A pattern is the user's word that what it matches is one run.
    if len(runs) > 1 and not folder.pattern:
        raise _several_runs(folder, runs)
    for _, same_step in groupby(whole, key=lambda found: found.step):
        if len(places := {plain_path(found.place) for found in same_step}) > 1:
            raise UserError(
                f"{folder.address} holds the checkpoints of several runs at one step: {', '.join(sorted(places))}. "
                "Give each run a folder of its own."
            )


def _several_runs(folder: TrainerFolder, runs: set[str]) -> UserError:
    options = []
    for run in sorted(runs):
        inner = split_pattern(f"/{run}")[0].removeprefix("/")
        is_alone = sum(other.startswith(f"{inner}/") for other in runs) == 1
        options.append(shlex.quote(f"{folder.address}/{inner if is_alone else run}"))
    listed = "\n  " + first_few(options, _MOST_RUNS_SHOWN, "\n  ")
    if "*" in listed:
        listed += "\nEach * stands for a number. If these are all one run, put a * for every number that differs."
    return UserError(f"{folder.address} holds the checkpoints of several runs. Name the one to score:{listed}")


def how_to_convert(address: str, place: str, names: list[str]) -> str | None:
    """Say why the files of one checkpoint cannot be read and what converts them, if they hold weights at all."""
    root = "LOCAL_COPY" if "://" in address else address
    paths = [PurePosixPath(root, name) for name in names]
    here, kind, where = PurePosixPath(root, place), "unmerged shards", ""

    def matching(pattern: str) -> list[PurePosixPath]:
        return [path for path in paths if re.search(pattern, str(path))]

    # Beside shards, other pickles hold only the trainer's progress.
    pickles = matching(_MODEL_PICKLE) or ([] if matching(r"\.distcp$") else matching(_OTHER_PICKLE))
    if shards := matching(r"/model_world_size_\d+_rank_\d+\.pt$"):
        command = _verl_merger("fsdp", shards[0].parent)
    elif shards := matching(r"/model/dist_ckpt/[^/]+$"):
        command = _verl_merger("megatron", shards[0].parents[2])
    elif shards := matching(r"/dist_ckpt/[^/]+$"):
        command = _verl_merger("megatron", shards[0].parents[1])
    elif pickles:
        kind, command = "a pickle, which can run code and is never loaded", _unpickler(here, pickles)
    elif matching(_RANKS_SLICE):
        return (
            f"{address}/{place} holds a slice of the model for each rank, which cannot be scored. "
            "Set save_consolidated: true under NeMo RL's checkpointing, so that it saves the whole model too."
        )
    elif shards := matching(r"/policy/weights/(iter_\d+/)?[^/]+\.distcp$"):
        where, command = " in NeMo RL's folder", _nemo_converter(here, shards[0].parent)
    elif matching(r"/step_\d+/trainer/[^/]+\.distcp$"):
        where = " in an up-to-date prime-rl's folder"
        command = _words("uv run python tools/convert_dcp_to_bf16.py", here)
    elif shards := matching(r"_model_states\.pt$"):
        above, options = shards[0].parents[1], ["--tag", shards[0].parent.name, "--safe_serialization"]
        command = _words("python", above / "zero_to_fp32.py", above, here / "merged", *options)
    elif shards := matching(r"/[^/]*model[^/]*/[^/]+\.distcp$") or matching(r"\.distcp$"):
        command = _words("accelerate merge-weights", shards[0].parent, here / "merged")
    else:
        return None
    advice = f"{address}/{place} holds {kind}. To convert it, run{where}:\n  {command}"
    return advice if root == address else f"{advice}\nDo that on a local copy, and upload the result."


def how_to_merge(address: str, place: str) -> str:
    return (
        f"{address}/{place} holds a model with LoRA's tensors unmerged among its own. Have the trainer save the "
        "adapter with PEFT's save_pretrained. With verl, add `model` to checkpoint.save_contents, and run "
        "verl.model_merger on each checkpoint."
    )


def _words(program: str, *arguments: object) -> str:
    return f"{program} {shlex.join(map(str, arguments))}"


def _verl_merger(backend: str, actor: PurePosixPath) -> str:
    options = ["--backend", backend, "--local_dir", actor, "--target_dir", actor / "merged"]
    return _words("python -m verl.model_merger merge", *options)


def _nemo_converter(checkpoint: PurePosixPath, shards: PurePosixPath) -> str:
    kind, extras = ("dcp", "") if shards.name == "weights" else ("megatron", " --extra mcore")
    program = f"uv run{extras} examples/converters/convert_{kind}_to_hf.py"
    paths = [f"--{kind}-ckpt-path", shards, "--hf-ckpt-path", checkpoint / "hf"]
    return _words(program, "--config", checkpoint / "config.yaml", *paths)


def _unpickler(checkpoint: PurePosixPath, pickles: list[PurePosixPath]) -> str:
    name = "adapter_model.safetensors" if pickles[0].name.startswith("adapter") else "model.safetensors"
    target = checkpoint.with_suffix(".safetensors") if pickles[0] == checkpoint else pickles[0].with_name(name)
    parts = [path for path in pickles if "-of-" in path.name] or pickles[:1]
    return _words("python -c", _UNPICKLE, target, *parts)
