"""Optimizer states on disk. Shards are safetensors, not pickles, and load on any number of ranks."""

import warnings
from pathlib import Path

from safetensors.torch import save_file

from rlscale.components.models.weights import State
from rlscale.components.training.batches import Position
from rlscale.components.training.team import Team

_POSITION_FILE = "position.json"


def save_state(state: State, position: Position, folder: Path, team: Team) -> None:
    """Each rank writes its own shard into its own folder."""
    if team.leads:
        (folder / _POSITION_FILE).write_text(position.model_dump_json())
    if team.size == 1:
        # torch.distributed.checkpoint would first copy the whole file into memory.
        save_file(state, folder / "state.safetensors")
        return
    from torch.distributed.checkpoint import HuggingFaceStorageWriter, save  # type: ignore[attr-defined]

    save(state, storage_writer=HuggingFaceStorageWriter(str(folder), save_distributed=True))


def load_state(state: State, folder: Path, team: Team) -> Position:
    from torch.distributed.checkpoint import HuggingFaceStorageReader, load  # type: ignore[attr-defined]

    with warnings.catch_warnings(action="ignore"):
        load(state, storage_reader=HuggingFaceStorageReader(str(folder)), no_dist=team.size == 1)
    return Position.model_validate_json((folder / _POSITION_FILE).read_text())
