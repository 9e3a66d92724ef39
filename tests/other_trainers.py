"""Runs of other trainers, made small: TRL itself, and the folders that the rest leave."""

import json
import shutil

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlscale.components.core.settings.schema import Scratch
from rlscale.components.drivers.folder.start import register_run
from rlscale.components.environments.generators import find_generator
from rlscale.components.models.scratch_model import write_scratch_model
from rlscale.components.results.reading import analyse_study
from rlscale.components.runtime.rank import Rank
from rlscale.components.study.scheduling.following import follow_folder
from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.system.display import Display
from support import prepare, small_study


def unseen_study(*overrides):
    return small_study("suites.data={source: 'generator:largest_digit', limit: 24}", *overrides)


def base_model(folder):
    folder.mkdir(exist_ok=True)
    write_scratch_model(Scratch(), folder)
    return folder


def trl_trainer(base, output, *, lora=False, callbacks=(), **settings):
    """Return a real GRPO trainer that teaches a tiny model to name the largest digit."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def accuracy(completions, answer, **_):
        return [float(text.strip() == gold) for text, gold in zip(completions, answer, strict=True)]

    problems = find_generator("generator:largest_digit", {}).problems(2000)
    rows = Dataset.from_list([{"prompt": each.question, "answer": each.answer} for each in problems])
    usual = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no"}
    sizes = {"per_device_train_batch_size": 64, "num_generations": 8, "max_completion_length": 1}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "disable_tqdm": True}
    config = GRPOConfig(str(output), **(usual | sizes | plain | settings))
    adapter = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    return GRPOTrainer(str(base), accuracy, config, rows, callbacks=list(callbacks), peft_config=adapter)


def trained(base, seed):
    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def always_saying(base, text):
    """Return a model whose every token is this one. A 9 is often the largest digit, and a letter never is."""
    model, [token] = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base).encode(text)
    model.model.embed_tokens.weight.data[:, 0] = 2
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data[0] = layer.mlp.down_proj.weight.data[0] = 0
    model.model.norm.weight.data[0] = 100
    model.lm_head.weight.data[:, 0] = 0
    model.lm_head.weight.data[token, 0] = 1
    return model


def save_like_trl(base, folder, step, *, attempt=0, resumed_at=0):
    """Save a checkpoint and its state. Another `attempt` differs from the first after the step `resumed_at`."""
    shutil.rmtree(place := folder / f"checkpoint-{step}", ignore_errors=True)
    trained(base, 1000 * attempt + step).save_pretrained(place)
    lines = [{"step": s, "loss": 0.0, "reward": (s + attempt * (s > resumed_at)) / 1000} for s in range(1, step + 1)]
    state = {"log_history": lines, "max_steps": 100, "num_input_tokens_seen": 500 * step}
    (place / "trainer_state.json").write_text(json.dumps(state))
    return place


def score(store, study, folder, *, worker=None, **options):
    """Do what `rlscale evaluate` does, in this process. Returns the results, the notes and the steps evaluated."""
    run, steps = StudyRun(store, prepare(store, study), Display()), []

    def around_work(arm, work, do):
        if work.kind not in ("advance", "forecast"):
            steps.append(work.checkpoint.step)
        do()

    run.around_work, log = around_work, options.pop("log", None)
    follow_folder(run, register_run(store, run.manifest, str(folder), **options), log, lambda: worker or Rank())
    return analyse_study(store), " ".join(run.display.notes), steps
