"""Time steps whose tools take 0.1 to 2 s, against the same steps with tools that answer at once.

Both runs sample the very same tokens, so the second gives the time of generation alone.
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from in_process import run_here

import rlscale
from rlscale.components.storage.history import ArmHistory

TOOL = """
import os, random, time

def wait(number: int) -> str:
    '''Waits.

    Args:
        number: Any number.
    '''
    time.sleep(random.SystemRandom().uniform(0.1, 2) * int(os.environ["SLOW_TOOLS"]))
    return "ok"
"""
MODELS = {"tiny": (2, 64), "small": (4, 256), "medium": (6, 448)}
"""Layers and width, from a model whose generation takes a fifteenth of the tools' time to one at half."""


def save_model(folder: Path, layers: int, width: int) -> None:
    """Save a random model with calls as tokens, whose turns have about 10 tokens and 1 call."""
    from transformers import LlamaConfig, LlamaForCausalLM, set_seed

    from rlscale.components.models.scratch_model import character_tokenizer

    tokenizer, ends = character_tokenizer(), [f"<end{n}>" for n in range(12)]
    tokenizer.add_tokens([f"<call>wait({n})</call>" for n in range(14)] + ends)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 32}
    ids = [0, *tokenizer.convert_tokens_to_ids(ends)]
    set_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=layers, eos_token_id=ids, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def steps_of(model: Path, folder: Path, *, slow: bool) -> list:
    os.environ["SLOW_TOOLS"] = str(int(slow))
    (file := folder.with_name("tool.py")).write_text(TOOL)
    environment = (
        f"{{source: 'generator:arithmetic', verifier: exact, tools: '{file}:wait', max_turns: 4, held_out: 1}}"
    )
    recipe = "{prompts_per_step: 8, samples_per_prompt: 8, max_new_tokens: 256, kl: 0, reward: random}"
    settings = [
        f"models={model}",
        f"environments={environment}",
        f"recipes={recipe}",
        "tiers={unit: steps, budgets: 4}",
    ]
    run = run_here(rlscale.load_study("smoke", [*settings, "suites.samples=1", "checkpoints.first_step=9"]), folder)
    line = ArmHistory(run.store, run.manifest.arms[0].id).checkpoints()
    # The first step starts the tools' processes.
    return [step for checkpoint in line for step in checkpoint.steps][1:]


def main() -> None:
    print(
        "| model | generation | slowest episode's tools | all tools | sampling | ratio | update | whole step | ratio |"
    )
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            save_model(model := Path(scratch, "model"), *MODELS[name])
            quick, slow = (steps_of(model, Path(scratch, str(each)), slow=each) for each in (False, True))
        assert [step.cost.flops for step in quick] == [step.cost.flops for step in slow]
        generation = [step.metrics["seconds_sampling"] for step in quick]
        slowest = [step.metrics["seconds_slowest_tools"] for step in slow]
        longer = fmean(map(max, generation, slowest))
        sampling, update = (fmean(step.metrics[f"seconds_{part}"] for step in slow) for part in ("sampling", "update"))
        whole = fmean(step.cost.device_seconds for step in slow)
        tools = fmean(step.cost.resources["tool_seconds"] for step in slow)
        times = " | ".join(f"{each:.1f} s" for each in (fmean(generation), fmean(slowest), tools, sampling))
        print(f"| {name} | {times} | {sampling / longer:.2f} | {update:.1f} s | {whole:.1f} s | {whole / longer:.2f} |")


if __name__ == "__main__":
    main()
