"""Forecasts of a model size from smaller ones, each stored before it is checked.

python benchmarks/sizes.py FOLDER FOLDER_OF_CURVES
"""

import csv
import sys
from pathlib import Path

from in_process import run_here

import rlscale
from rlscale.components.results.reading import analyse_study
from rlscale.components.scaling.estimate import Estimate

WIDTHS = [32, 64, 128, 256]
OWN = [
    f"grid.models.scratch.width={WIDTHS}",
    "recipes={lr: 3e-4, prompts_per_step: 16, samples_per_prompt: 16, max_new_tokens: 1, kl: 0.05}",
    "environments.held_out=256",
    "checkpoints.per_doubling=2",
    "tiers={unit: steps, budgets: [128]}",
]
# Billions of parameters, as the models' names give them.
QWEN3 = [([0.6, 1.7, 4], 8), ([1.7, 4, 8], 14), ([0.6, 1.7, 4, 8], 14)]


def show(what: str, forecast: Estimate, score: float, baseline: float) -> None:
    held = "yes" if forecast.low <= score <= forecast.high else "no"
    errors = f"{abs(forecast.score - score):.3f} | {abs(baseline - score):.3f}"
    print(f"| {what} | {forecast} | {score:.3f} | {held} | {errors} |", flush=True)


def last_row(path: Path) -> dict[str, str]:
    return list(csv.DictReader(path.read_text().splitlines()))[-1]


def main() -> None:
    folder, curves = map(Path, sys.argv[1:])
    print(f"| size | forecast (90%) | measured | inside | error | the next smaller size's error |\n{'|---' * 6}|")
    for seed in range(3):
        run = run_here(rlscale.load_study("smoke", [*OWN, f"seeds=[{seed}]"]), folder / f"sizes-{seed}")
        result = analyse_study(run.store)
        [check] = result.sizes[0].checks
        show(f"width {WIDTHS[-1]}, seed {seed}", check.forecast, check.score, result.arms[-2].curve[-1].score)
    for smaller, size in QWEN3:
        *logs, target = (curves / f"josancamon19_qwen3-{each}b-gsm8k_val.csv" for each in (*smaller, size))
        step, sizes = float(last_row(target)["compute"]), [1e9 * each for each in smaller]
        [law] = rlscale.compare(logs, at=step, sizes=sizes, new_sizes=[1e9 * size]).sizes
        (folder / f"qwen3-{size}b-from-{len(smaller)}.json").write_text(law.model_dump_json())
        scores = (float(last_row(each)["score"]) for each in (target, logs[-1]))
        show(f"Qwen3 {size}B from {', '.join(map(str, smaller))}B", law.sizes[-1].forecast, *scores)


if __name__ == "__main__":
    main()
