"""Forecasts each size of model from the smaller ones, beside taking the score of the next smaller size.

python benchmarks/sizes.py FOLDER FOLDER_OF_CURVES
"""

import csv
import sys
from pathlib import Path

import numpy as np
from in_process import run_here

import rlscale
from rlscale.components.results.reading import analyse_study
from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.sizes import FEWEST_SIZES, ModelSize, across_sizes, fit_law

Ladder = dict[float, float]
"""The final score of each size."""

# The sizes are in billions of parameters, as the models' names give them. docs/forecasts.md has the sources.
QWEN3 = (0.6, 1.7, 4, 8, 14)
PUBLISHED: dict[str, Ladder] = {
    "verl, GSM8K, LoRA": {0.5: 0.543, 1.5: 0.779, 3: 0.861, 7: 0.934, 14: 0.946, 32: 0.958, 72: 0.960},
    "verl, MATH, LoRA": {0.5: 0.3175, 1.5: 0.4836, 3: 0.5642, 7: 0.6171, 14: 0.7021, 32: 0.7355},
    "verl, MATH": {0.5: 0.3141, 1.5: 0.5018, 3: 0.5702, 7: 0.6513, 14: 0.6931, 32: 0.6985, 72: 0.7319},
    "SimpleRL-Zoo, mean of six": {0.5: 0.209, 1.5: 0.361, 7: 0.552, 14: 0.568, 32: 0.619},
}
OWN = [
    "grid.models.scratch.width=[32, 64, 128, 256]",
    "recipes={lr: 3e-4, prompts_per_step: 16, samples_per_prompt: 16, max_new_tokens: 1, kl: 0.05}",
    "environments.held_out=256",
    "checkpoints.per_doubling=2",
    "tiers={unit: steps, budgets: [128]}",
]


def cases(ladder: Ladder) -> list[tuple[float, float, bool, bool]]:
    """Return each case's error, that of the next smaller size, whether its interval held, and whether it is shown."""
    steps = np.arange(1.0, MIN_POINTS + 1)
    runs = [ModelSize(str(n), n, n, Curve(steps, np.full(len(steps), score))) for n, score in ladder.items()]
    found, scores = [], list(ladder.values())
    for own in range(FEWEST_SIZES, len(runs)):
        law, new = fit_law(runs[:own]), ModelSize("new", runs[own].parameters, 1)
        [forecast] = law.predict(new, steps[-1:])
        is_shown = bool(across_sizes([*runs[:own], new], "steps", None, None).sizes)
        held = forecast.low <= scores[own] <= forecast.high
        found.append((forecast.score - scores[own], scores[own - 1] - scores[own], held, is_shown))
    return found


def show(name: str, found: list[tuple[float, float, bool, bool]]) -> None:
    ours, smaller, held, shown = np.transpose(found)
    figures = f"{abs(ours).mean():.3f} | {abs(smaller).mean():.3f} | {np.sum(ours > 0)} | {held.sum():.0f}"
    print(f"| {name} | {len(found)} | {figures} | {shown.sum():.0f} |", flush=True)


def main(folder: Path, curves: Path) -> None:
    ladders = {name: [ladder] for name, ladder in PUBLISHED.items()}
    logs = {size: (curves / f"josancamon19_qwen3-{size}b-gsm8k_val.csv").read_text().splitlines() for size in QWEN3}
    ladders["Qwen3, GSM8K"] = [{size: float(list(csv.DictReader(log))[-1]["score"]) for size, log in logs.items()}]
    ladders["scratch, three seeds"] = []
    for seed in range(3):
        run = run_here(rlscale.load_study("smoke", [*OWN, f"seeds=[{seed}]"]), folder / f"sizes-{seed}")
        arms = zip(run.manifest.arms, analyse_study(run.store).arms, strict=True)
        ladders["scratch, three seeds"].append({arm.model.parameters: result.curve[-1].score for arm, result in arms})
    print(f"| models | cases | error | the next smaller size's | too high | interval held | shown |\n{'|---' * 7}|")
    by_name = {name: [case for ladder in own for case in cases(ladder)] for name, own in ladders.items()}
    for name, found in (by_name | {"all": [case for each in by_name.values() for case in each]}).items():
        show(name, found)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
