"""Join the shards of one of prime-rl's checkpoints into weights/model.safetensors, on a CPU.

This suits a dense model trained without LoRA. For a mixture of experts, whose tensors prime-rl renames, use the
tools/convert_dcp_to_bf16.py of a prime-rl that has it.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

MODEL = "app.model."


def merge(checkpoint: Path) -> None:
    reader = dcp.FileSystemReader(checkpoint / "trainer")
    weights = {
        name.removeprefix(MODEL): torch.empty(entry.size, dtype=torch.bfloat16)
        for name, entry in reader.read_metadata().state_dict_metadata.items()
        if name.startswith(MODEL)
    }
    dcp.load({"app": {"model": weights}}, storage_reader=reader, no_dist=True)
    partial = checkpoint / "weights" / "model.partial"
    partial.parent.mkdir(exist_ok=True)
    save_file(weights, partial, {"format": "pt"})
    partial.replace(partial.with_suffix(".safetensors"))


if __name__ == "__main__":
    merge(Path(sys.argv[1]))
