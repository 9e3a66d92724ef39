"""Real parts, made small."""

import io
import json
import os
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch
import transformers

import rlscale
from rlscale.cli.main import main
from rlscale.components.environments.pools import prepare_pools
from rlscale.components.models.policy import Policy
from rlscale.components.models.scratch_model import character_tokenizer
from rlscale.components.runtime.rank import Rank
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.sigmoid import Sigmoid
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import register
from rlscale.components.study.preparing.prepare import prepare_arms
from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.system.display import Display

RLSCALE = [sys.executable, "-P", "-m", "rlscale"]
SMALL = [
    "environments.limit=400",
    "environments.held_out=24",
    "recipes.prompts_per_step=4",
    "recipes.samples_per_prompt=8",
    "recipes.max_new_tokens=3",
    "suites.samples=4",
    "tiers.budgets=[2, 5]",
]
VOCABULARY = 50
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
_ATTENTION = {"num_attention_heads": 4, "intermediate_size": 64, "max_position_embeddings": 1024}
_GROUPED = {**_ATTENTION, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": {**_GROUPED, "tie_word_embeddings": True},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "gemma": _GROUPED,
    "olmo2": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": None},
    "gpt_neox": _ATTENTION,
    "gemma2": {**_GROUPED, "sliding_window": 4},
    "gpt2": {"num_attention_heads": 4},
    "bloom": {"num_attention_heads": 4},
    "mixtral": {**_GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "cohere": _GROUPED,
    "mamba": {"state_size": 4},
}


def tiny_policy(architecture="llama", *, seed=0, attention=None, **changes):
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(
        architecture, **(_SIZES | tokens | ARCHITECTURES[architecture] | changes)
    )
    torch.manual_seed(seed)
    return Policy(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention))


TEMPLATE_TOKENS = {
    "llama3_2": ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"),
    "qwen2_5": ("<|im_end|>", "<|im_start|>"),
    "qwen3": ("<|im_end|>", "<|im_start|>", "<think>", "</think>"),
    "gemma3": ("<end_of_turn>", "<start_of_turn>"),
    "phi3": ("<|end|>", "<|user|>", "<|assistant|>", "<|system|>"),
    "gptoss": ("<|return|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>"),
}
"""The special tokens of real chat templates, which TRL ships. The first of each ends a turn."""


def chat_model(folder, template, architecture="llama"):
    """Save a tiny random model with a real chat template, whose end of a turn its configs do not list."""
    tokenizer = character_tokenizer()
    tokenizer.add_special_tokens(
        {"bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": list(TEMPLATE_TOKENS[template])}
    )
    tokenizer.chat_template = (
        Path(find_spec("trl").origin).with_name("chat_templates").joinpath(f"{template}.jinja").read_text()
    )
    tokenizer.save_pretrained(folder)
    tiny_policy(architecture, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).model.save_pretrained(
        folder
    )
    return folder


def naive_logprobs(policy, prompt, completion, temperature=1.0):
    """One sequence, no padding, no cache."""
    logits = policy.model(torch.tensor([prompt + completion])).logits[0] / temperature
    return torch.stack([logits[len(prompt) + i - 1].log_softmax(-1)[token] for i, token in enumerate(completion)])


def small_study(*overrides):
    return rlscale.load_study("smoke", [*SMALL, *overrides])


def prepare(store, study):
    manifest = prepare_arms(store, study, prepare_pools(store, study))
    register(store, manifest)
    return manifest


def climb(store, study, *, worker=None, restart_each_time=False):
    """Run a study as the flows do, but without Prefect, and by default in this process. Returns the manifest."""
    return run_of(store, study, worker=worker, restart_each_time=restart_each_time).manifest


def run_of(store, study, *, worker=None, max_tiers=None, restart_each_time=False):
    run = StudyRun(store, prepare(store, study), Display())
    worker = worker or Rank()

    def restarting(arm, work, do):
        if work.kind == "advance":
            worker.close()
        do()

    if restart_each_time:
        run.around_work = restarting
    run.train(lambda: worker, max_tiers)
    return run


def last_checkpoint(store, arm_id):
    return ArmHistory(store, arm_id).checkpoints()[-1]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_flags(overrides):
    return [word for override in overrides for word in ("--set", override)]


def run_cli(*words, home=None, command=RLSCALE, cwd=None, **environment):
    """Run a command as a process. Its imports take seconds, so this is for what `call_cli` cannot show."""
    environment = os.environ | environment | ({"RLSCALE_HOME": str(home)} if home else {})
    words = [*command, *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, env=environment, cwd=cwd, timeout=900)


def call_cli(*words, home=None, **environment):
    """Run a command in this process, and return what `run_cli` would."""
    environment |= {"RLSCALE_HOME": str(home)} if home else {}
    words = [str(word) for word in words]
    with (
        patch.dict(os.environ, environment),
        patch.object(sys, "excepthook"),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
    ):
        code = main(words)
    return subprocess.CompletedProcess(words, code, output.getvalue(), errors.getvalue())


def cli_json(*words, **options):
    """Return a command's JSON. It runs in this process, unless `command` names a program."""
    run = run_cli if "command" in options else call_cli
    done = run(*words, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def all_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def wait_for(condition, seconds=300, pause=0.05):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return value


def simulated_curve(rng, *, midpoint=2542, exponent=1.92, ceiling=0.61, end=10_000, points=30, samples=16_000):
    compute = np.linspace(0, end, points + 1)[1:]
    truth = Sigmoid(start=0.3, ceiling=ceiling, midpoint=midpoint, exponent=exponent)
    return Curve(compute, rng.binomial(samples, truth(compute)) / samples)


def write_curve(path, curve):
    rows = zip(curve.compute.tolist(), curve.score.tolist(), strict=True)
    path.write_text("compute,score\n" + "".join(f"{compute!r},{score!r}\n" for compute, score in rows))
    return path


def hidden_tables(page):
    """Open all of a report's folds, and return the headings of the tables that reach past the screen."""
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    page.wait_for_function("() => !document.querySelector('figure:not(.drawn)')")
    page.evaluate("() => new Promise(done => setTimeout(() => requestAnimationFrame(done)))")
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    too_wide = (
        "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.textContent.slice(0, 60))"
    )
    return page.locator(".scroll").evaluate_all(too_wide)
