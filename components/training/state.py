"""Optimizer states on disk. Shards are safetensors, not pickles, and load on any number of ranks."""

import json
import warnings
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from rlscale.components.core.episode import Episode
from rlscale.components.models.weights import State
from rlscale.components.system.ranks import Ranks
from rlscale.components.training.batches import Batch, Position

_POSITION_FILE = "position.json"
_SAMPLE_FIELDS = ("logprobs", "finish_reason", "weights_version")


def save_state(state: State, position: Position, folder: Path, ranks: Ranks) -> None:
    """Each rank writes its own shard into its own folder."""
    if ranks.is_leader:
        ahead = [
            {"rollouts": list(map(_stored_group, batch.groups)), "sampled": batch.sampled, "metrics": batch.metrics}
            for batch in position.ahead
        ]
        (folder / _POSITION_FILE).write_text(json.dumps(vars(position) | {"ahead": ahead}))
    if ranks.size == 1:
        # torch.distributed.checkpoint would first copy the whole file into memory.
        save_file(state, folder / "state.safetensors")
        return
    from torch.distributed.checkpoint import HuggingFaceStorageWriter, save  # type: ignore[attr-defined]

    save(state, storage_writer=HuggingFaceStorageWriter(str(folder), save_distributed=True))


def load_state(state: State, folder: Path, ranks: Ranks) -> Position:
    from torch.distributed.checkpoint import HuggingFaceStorageReader, load  # type: ignore[attr-defined]

    with warnings.catch_warnings(action="ignore"):
        load(state, storage_reader=HuggingFaceStorageReader(str(folder)), no_dist=ranks.size == 1)
    stored = json.loads((folder / _POSITION_FILE).read_text())
    ahead = [Batch(list(map(_group, each["rollouts"])), each["sampled"], each["metrics"]) for each in stored["ahead"]]
    return Position(**stored | {"ahead": ahead})


def _stored_group(group: list[Episode]) -> dict[str, Any]:
    """Write a group as format 1 keeps it, with the one span of forced tokens in place of a mask."""
    samples = []
    for episode in group:
        forced = [position for position, chosen in enumerate(episode.mask) if not chosen]
        span = (forced[0], forced[0] + len(forced)) if forced else (0, 0)
        assert not any(episode.mask[slice(*span)]), "several spans need a new format"
        kept = {name: getattr(episode, name) for name in _SAMPLE_FIELDS}
        samples.append({"tokens": episode.completion, "forced": span, **kept})
    return {"prompt": group[0].prompt, "samples": samples, "rewards": [episode.reward for episode in group]}


def _group(stored: dict[str, Any]) -> list[Episode]:
    return [
        Episode(
            stored["prompt"],
            sample["tokens"],
            [position not in range(*sample["forced"]) for position in range(len(sample["tokens"]))],
            reward=reward,
            **{name: sample[name] for name in _SAMPLE_FIELDS},
        )
        for sample, reward in zip(stored["samples"], stored["rewards"], strict=True)
    ]
