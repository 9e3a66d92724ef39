"""How long a checkpoint holds up training before it can be evaluated, for a random model of a real one's shape.

The larger needs 20 GB of memory and as much disk.

    python benchmarks/checkpoint_pause.py 135M 1.5B
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen2Config

import rlscale
from rlscale.components.core.ledger import Ledger
from rlscale.components.environments.pools import prepare_pools
from rlscale.components.models.scratch_model import character_tokenizer
from rlscale.components.runtime.protocol import Inspect
from rlscale.components.runtime.rank import Rank, resume_trainer
from rlscale.components.storage.history import ArmHistory, StepRecord
from rlscale.components.storage.store import store_at
from rlscale.components.study.preparing.prepare import prepare_arms
from rlscale.components.training.checkpoints import CheckpointWriter

# Those of SmolLM2-135M and Qwen2.5-1.5B: vocabulary, width, the MLP's width, layers, heads, and heads of keys.
SHAPES = {"135M": (LlamaConfig, 49152, 576, 1536, 30, 9, 3), "1.5B": (Qwen2Config, 151936, 1536, 8960, 28, 12, 2)}
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def write_model(shape: str, folder: Path) -> None:
    kind, *sizes = SHAPES[shape]
    config = kind(**dict(zip((*SIZES, "num_key_value_heads"), sizes, strict=True)), tie_word_embeddings=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.data.fill_(0.01)
    model.save_pretrained(folder)
    character_tokenizer().save_pretrained(folder)


def measure(shape: str, folder: Path) -> str:
    write_model(shape, folder / "model")
    study = rlscale.load_study("smoke", [f"models={folder / 'model'}", "recipes.kl=0", "environments.limit=400"])
    store = store_at(str(folder / "store"))
    [arm] = prepare_arms(store, study, prepare_pools(store, study)).arms
    history = ArmHistory(store, arm.id)
    history.begin(lease := history.acquire(), arm.start_id)
    [base], command = history.checkpoints(), Inspect(store=store.address, arm=arm, hardware=study.hardware)
    with closing(Rank()) as rank:
        trainer = resume_trainer(command, store, rank.load(command, store, base), base)
        trainer.learners.state()
        # No step is taken, since its gradients would not fit beside the larger model's optimizer.
        trainer.ledger = Ledger(steps=1)
        writer = CheckpointWriter(trainer, history, lease, study.checkpoints, base)
        writer.add(StepRecord(cost=trainer.ledger, metrics={}, time=time.time()))
        started = time.perf_counter()
        writer.save(evaluated=True)
        pause = time.perf_counter() - started
        writer.wait_until_stored()
    return f"the pause is {pause:.2f} s, and all is stored after {time.perf_counter() - started:.1f} s"


if __name__ == "__main__":
    for shape in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{shape}: {measure(shape, Path(scratch))}", flush=True)
