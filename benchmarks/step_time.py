"""Fits the model of time to published runs, and prices each run with constants that were fitted without it.

python benchmarks/step_time.py
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from scipy.optimize import least_squares
from transformers import AutoConfig, AutoModelForCausalLM

from rlscale.components.budget.step_time import DOUBT, Batch, Machine, TimeConstants
from rlscale.components.core.settings.gpus import GPUS, GpuName
from rlscale.components.models.loading import sizes_of

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
QWEN3 = {"vocab_size": 151936, "head_dim": 128}
EXPERTS = QWEN3 | {"num_experts": 128, "num_experts_per_tok": 8}
CONFIGS = {
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 28, 12, 2), {"vocab_size": 151936, "tie_word_embeddings": True}),
    "Qwen2-7B": ("qwen2", (3584, 18944, 28, 28, 4), {"vocab_size": 152064}),
    "Llama-3.1-8B": ("llama", (4096, 14336, 32, 32, 8), {"vocab_size": 128256}),
    "Qwen2.5-14B": ("qwen2", (5120, 13824, 48, 40, 8), {"vocab_size": 152064}),
    "Qwen3-32B": ("qwen3", (5120, 25600, 64, 64, 8), QWEN3),
    "Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4), EXPERTS | {"moe_intermediate_size": 768}),
    "Qwen3-235B-A22B": ("qwen3_moe", (4096, 12288, 94, 64, 4), EXPERTS | {"moe_intermediate_size": 1536}),
    "DeepSeek-V3": ("deepseek_v3", (7168, 18432, 61, 128, 128), {}),
}
# In forward passes: the update, the old policy and the reference, and for PPO a critic too.
GRPO, PPO = 5, 9
# Guesses that were made before any fit. Each counts a fifth as much as one run.
GUESSES, WEIGHT_OF_A_GUESS = TimeConstants(0.007, 0.4, 10, 2e-4, 0.05, 0.5), 0.2


@dataclass(frozen=True)
class Run:
    trainer: str
    model: str
    gpu: GpuName
    gpus: int
    batch: Batch
    seconds: float
    is_stale: bool = False
    passes: int = GRPO

    def priced(self, constants: TimeConstants) -> float:
        machine = Machine(architecture(self.model), GPUS[self.gpu], self.gpus, constants)
        return machine.step_seconds(self.batch, self.passes, is_stale=self.is_stale)

    def share_of_the_peak(self) -> float:
        shape, batch = architecture(self.model).shape, self.batch
        prompt, answer = round(batch.prompt), round(batch.answer)
        flops = batch.samples * (shape.generation(prompt, [answer]) + self.passes * shape.forward(prompt + answer))
        return flops / (self.seconds * self.gpus * GPUS[self.gpu].flops_a_second)


@cache
def architecture(name: str) -> SimpleNamespace:
    kind, sizes, rest = CONFIGS[name]
    with torch.device("meta"):
        config = AutoConfig.for_model(kind, **dict(zip(KEYS, sizes, strict=True)), **rest)
        return SimpleNamespace(**sizes_of(AutoModelForCausalLM.from_config(config)))


def nemo_rl() -> list[Run]:
    """Return the GRPO runs in bfloat16 of NeMo RL v0.5's performance summary. Its tokens imply prompts of about 110."""
    samples_and_limit = {
        "Llama-3.1-8B": (2048, 4096),
        "DeepSeek-V3": (512, 1536),
        "Qwen3-235B-A22B": (512, 8192),
        "Qwen3-30B-A3B": (2048, 4096),
        "Qwen3-32B": (2048, 4096),
    }
    # The GPUs, the mean answer and the seconds: on-policy, and then one step stale.
    table: list[tuple[str, GpuName, tuple[int, int, float], tuple[int, int, float]]] = [
        ("Llama-3.1-8B", "H100", (16, 1019, 92.8), (16, 1123, 64.8)),
        ("DeepSeek-V3", "H100", (256, 744, 134), (512, 738, 64.9)),
        ("Qwen3-235B-A22B", "H100", (128, 5700, 431), (256, 5707, 203)),
        ("Qwen3-30B-A3B", "H100", (32, 3196, 198), (32, 3201, 154)),
        ("Qwen3-32B", "H100", (32, 3251, 376), (64, 3252, 200)),
        ("Llama-3.1-8B", "GB200", (8, 1066, 91.0), (8, 1107, 71.1)),
        ("DeepSeek-V3", "GB200", (128, 996, 128), (256, 994, 64.5)),
        ("Qwen3-235B-A22B", "GB200", (64, 5711, 332), (128, 5711, 268)),
        ("Qwen3-30B-A3B", "GB200", (16, 3198, 232), (32, 3204, 136)),
        ("Qwen3-32B", "GB200", (16, 3253, 381), (32, 3258, 210)),
    ]
    runs = []
    for model, gpu, *both in table:
        samples, limit = samples_and_limit[model]
        for is_stale, (gpus, answer, seconds) in zip((False, True), both, strict=True):
            runs.append(Run("NeMo RL", model, gpu, gpus, Batch(samples, 110, answer, limit - 110), seconds, is_stale))
    return runs


def verl() -> list[Run]:
    """Return verl's runs. docs/planning.md has their sources, and what had to be inferred."""
    grpo, ppo = Batch(5120, 93, 195, 1024), Batch(1024, 93, 195, 512)

    def at_speed(gpu: GpuName, batch: Batch, passes: int, tokens_a_second: float) -> Run:
        seconds = batch.tokens / (8 * tokens_a_second)
        return Run("verl", "Qwen2-7B", gpu, 8, batch, seconds, passes=passes)

    return [
        at_speed("H100", grpo, GRPO, 1544.3),
        at_speed("MI300X", grpo, GRPO, 1747.9),
        at_speed("H100", ppo, PPO, 907.2),
        at_speed("MI300X", ppo, PPO, 921.2),
        Run("verl", "Qwen2-7B", "H20", 8, grpo, 171.5),
        Run("verl", "DeepSeek-V3", "H20", 96, Batch(768, 110, 1960, 8192), 1700),
        Run("verl", "Qwen2.5-1.5B", "H100", 2, Batch(320, 118, 376, 512), 56.9),
        Run("verl", "Qwen2.5-14B", "H100", 8, Batch(320, 118, 279, 512), 84.3),
    ]


def fit(runs: Sequence[Run]) -> TimeConstants:
    guesses = np.log(astuple(GUESSES))

    def misfit(logs: np.ndarray) -> np.ndarray:
        constants = TimeConstants(*np.exp(logs))
        misses = [np.log(run.priced(constants) / run.seconds) for run in runs]
        return np.r_[misses, WEIGHT_OF_A_GUESS * (logs - guesses)]

    # A run that was set up badly should not move the constants far.
    return TimeConstants(*np.exp(least_squares(misfit, guesses, loss="soft_l1", f_scale=0.25).x).tolist())


def left_out(runs: Sequence[Run], group: Callable[[Run], object]) -> np.ndarray:
    """Return each run's price over its real time, with the constants fitted without its group."""
    fitted = {name: fit([run for run in runs if group(run) != name]) for name in set(map(group, runs))}
    return np.array([run.priced(fitted[group(run)]) / run.seconds for run in runs])


def row(method: str, ratios: np.ndarray, doubt: float) -> str:
    held = np.sum(abs(np.log(ratios)) <= np.log(doubt))
    return f"| {method} | {np.median(abs(ratios - 1)):.0%} | {doubt**2:.1f}x | {held} of {len(ratios)} |"


def main() -> None:
    runs = nemo_rl() + verl()
    print(fit(runs))
    ratios = left_out(runs, lambda run: run)
    for run, ratio in zip(runs, ratios, strict=True):
        name = f"{run.trainer}, {run.model}, {run.gpus} x {run.gpu}{', stale' if run.is_stale else ''}"
        print(f"{name:48} {run.seconds:6.0f} s, priced at {ratio:.2f} times that")
    print(f"\n| method | median error | width of the range | range held |\n{'|---' * 4}|")
    print(row("each run left out", ratios, DOUBT))
    print(row("each model left out", left_out(runs, lambda run: run.model), DOUBT))
    print(row("each trainer left out", left_out(runs, lambda run: run.trainer), DOUBT))
    shares = np.array([run.share_of_the_peak() for run in runs])
    print(row("5% to 30% of the peak", shares / np.sqrt(0.05 * 0.3), np.sqrt(6)))


if __name__ == "__main__":
    main()
