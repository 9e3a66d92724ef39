"""Everything that one GPU can check, with no network and no test runner. `make test-gpu` runs it.

With --rehearse it runs on a CPU, at a tiny size and without `doctor`, so that it still works when a GPU turns up.
"""

import math
import os
import shutil
import sys
import tempfile
import time
import traceback
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from rlscale.components.core.settings.schema import Study
from rlscale.components.environments.pools import prepare_pools
from rlscale.components.models.scratch_model import character_tokenizer
from rlscale.components.runtime.protocol import Inspect
from rlscale.components.runtime.rank import Rank, resume_trainer
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import register
from rlscale.components.storage.store import store_at
from rlscale.components.study.preparing.doctor import examine
from rlscale.components.study.preparing.prepare import prepare_arms
from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.system.display import Display
from rlscale.components.system.home import quiet_libraries
from rlscale.components.system.ranks import Ranks
from rlscale.components.training.memory import RUNTIME_BYTES, Device, choose_passes, memory_by_use

IS_REHEARSAL = "--rehearse" in sys.argv
ALGORITHMS = ("grpo", "ppo", "dr_grpo", "dapo", "rloo", "gspo", "scalerl")
QWEN_2_5 = {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True, "eos_token_id": 0}
SIZE_1_5B = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
SIZE_TINY = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 128}


def study_of(recipe=None, *, model="scratch", steps=(2,), **hardware):
    small = {"reward": "random", "lr": 1e-3, "max_new_tokens": 8, "prompts_per_step": 4, "samples_per_prompt": 8}
    return Study(
        name="gpu",
        models=model,
        precision="bfloat16",
        environments={"source": "generator:largest_digit", "verifier": "last_number", "limit": 300, "held_out": 4},
        recipes=small | (recipe or {}),
        tiers={"unit": "steps", "budgets": list(steps)},
        checkpoints={"first_step": 100},
        hardware={"device": "cpu" if IS_REHEARSAL else "gpu", "sampler": "builtin"} | hardware,
    )


def prepared(study):
    store = store_at(tempfile.mkdtemp(dir=FOLDER))
    register(store, manifest := prepare_arms(store, study, prepare_pools(store, study)))
    return store, manifest


def train(study):
    """Train each tier in a new trainer, and return the store and the last checkpoint."""
    store, manifest = prepared(study)
    for _ in study.tiers.ladder:
        StudyRun(store, manifest, Display()).train(lambda: Rank(RANKS), max_tiers=1)
    return store, ArmHistory(store, manifest.arms[0].id).checkpoints()[-1]


def doctor():
    diagnosis = examine(study_of(sampler="auto"), lambda check: None)
    details = "; ".join(f"{check.name}: {check.detail}" for check in diagnosis.checks)
    assert diagnosis.healthy and "by disk" not in details, details
    return details


def recipe_trains(algorithm):
    _, last = train(study_of({"algorithm": algorithm}))
    assert last.step == 2 and all(step.metrics["grad_norm"] > 0 for step in last.steps)
    return f"gradient norm {last.steps[-1].metrics['grad_norm']:.3g}"


def a_resumed_run_ends_where_a_whole_one_does():
    # Adam's epsilon is large, so that the rounding of a gradient near zero is not blown up.
    runs = [train(study_of({"adam_epsilon": 1e-3}, steps=steps)) for steps in ([2], [1, 2], [1])]
    whole, resumed, halfway = (
        torch.cat([each.flatten() for each in load_file(store.open_files(last.weights) / "model.safetensors").values()])
        for store, last in runs
    )
    share = ((resumed - whole).norm() / (halfway - whole).norm()).item()
    assert share < 0.1, share
    return f"they differ by {share:.1%} of a step"


def the_sampler_agrees_with_the_trainer():
    length, width = (16, 48) if IS_REHEARSAL else (200, 768)
    model = random_qwen(SIZE_TINY | {"hidden_size": width})
    _, last = train(study_of({"max_new_tokens": length, "temperature": 0.7}, model=model))
    gap = max(step.metrics["sampler_gap"] for step in last.steps)
    assert gap < 0.02, gap
    return f"log-probabilities differ by {gap:.4f}"


def random_qwen(size):
    with RANKS.device:
        config = transformers.Qwen2Config(**QWEN_2_5, **size)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder := tempfile.mkdtemp(dir=FOLDER))
    character_tokenizer().save_pretrained(folder)
    return folder


def matrix_peak():
    matrix, times = torch.randn(2 * [64 if IS_REHEARSAL else 8192], dtype=torch.bfloat16, device=RANKS.device), []
    for _ in range(5):
        started = time.perf_counter()
        [matrix @ matrix for _ in range(20)][-1].sum().item()
        times.append((time.perf_counter() - started) / 20)
    return 2 * len(matrix) ** 3 / min(times)


def speed_and_memory_at_the_size_of_qwen_1_5b():
    size, length, prompts = (SIZE_TINY, 8, 2) if IS_REHEARSAL else (SIZE_1_5B, 512, 16)
    study = study_of(
        {"kl": 0, "lr": 1e-6, "max_new_tokens": length, "prompts_per_step": prompts}, model=random_qwen(size)
    )
    (store, manifest), peak = prepared(study), matrix_peak()
    [arm], hardware = manifest.arms, study.hardware
    (history := ArmHistory(store, arm.id)).begin(history.acquire(), arm.start_id)
    command, [base] = Inspect(store=store.address, arm=arm, hardware=hardware), history.checkpoints()
    if not IS_REHEARSAL:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with closing(Rank(RANKS)) as rank:
        trainer = resume_trainer(command, store, rank.load(command, store, base), base)
        # The first step allocates the optimizer's state, and the second warms the caches.
        step = [trainer.step() for _ in range(3)][-1]
    metrics, device = step.metrics, Device.of(hardware, RANKS.gpu_bytes)
    passes = choose_passes(arm, hardware, device)
    estimate = (sum(memory_by_use(arm, hardware, device, passes).values()) - RUNTIME_BYTES) / 1e9
    tokens, share = step.cost.prompt_tokens + step.cost.completion_tokens, metrics["update_flops_per_second"] / peak
    figures = (
        f"{tokens / step.cost.device_seconds:,.0f} tokens a second in a step, "
        f"{step.cost.completion_tokens / metrics['seconds_sampling']:,.0f} in sampling and "
        f"{tokens / metrics['seconds_update']:,.0f} in the update, which runs at {share:.0%} of the "
        f"{peak / 1e12:.0f} TFLOP/s of a large product; {passes}; "
        f"utilisation {metrics.get('utilisation', math.nan):.0%}; "
        f"{estimate:.1f} GB estimated, and {metrics.get('peak_memory_gb', 0):.1f} GB at the peak"
    )
    assert IS_REHEARSAL or (share >= 0.3 and abs(estimate / metrics["peak_memory_gb"] - 1) <= 0.2), figures
    return figures


def report(name, check):
    started = time.monotonic()
    try:
        print(f"ok {name} ({check()}; {time.monotonic() - started:.0f} s)", flush=True)
    except Exception:
        print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
        return False
    return True


if not (IS_REHEARSAL or torch.cuda.is_available()):
    print(f"Skipped: torch {torch.__version__} finds no GPU.")
    sys.exit()
FOLDER = Path(tempfile.mkdtemp())
os.environ.update(RLSCALE_HOME=str(FOLDER), HF_HUB_OFFLINE="1")
quiet_libraries()
RANKS = Ranks(torch.device("cpu")) if IS_REHEARSAL else Ranks.join()
print("A rehearsal on the CPU" if IS_REHEARSAL else torch.cuda.get_device_name(), f"with torch {torch.__version__}")
checks = {} if IS_REHEARSAL else {"doctor": doctor}
checks |= {f"{name} in bfloat16": partial(recipe_trains, name) for name in ALGORITHMS}
for each in (
    a_resumed_run_ends_where_a_whole_one_does,
    the_sampler_agrees_with_the_trainer,
    speed_and_memory_at_the_size_of_qwen_1_5b,
):
    checks[each.__name__.replace("_", " ")] = each
if [name for name, check in checks.items() if not report(name, check)]:
    sys.exit(f"The logs are in {FOLDER}.")
shutil.rmtree(FOLDER)
