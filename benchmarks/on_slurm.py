"""A command as a recipe, on the tests' real Slurm of two nodes. Run it as root, with Slurm and TRL installed.

    python benchmarks/on_slurm.py sweep FOLDER [SEED ...]   six TRL recipes on 45% of the whole, and in full
    python benchmarks/on_slurm.py release FOLDER            how long a job holds its devices past its tier's checkpoint

The stores stay in FOLDER, so a second call trains nothing.
"""

import argparse
import subprocess
import sys
from datetime import datetime
from os import environ
from pathlib import Path

import rlscale
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.study_result import StudyResult
from rlscale.components.runtime.worker import Worker
from rlscale.components.storage.store import store_at
from rlscale.components.system.home import quiet_libraries

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from commands import command_study, jobs_of, new_run, notes_of, recipe, trained
from slurm_cluster import slurm_cluster

SHARE = 0.45
ON_SLURM = ["hardware.launcher=slurm"]


def sweep(folder: Path, seeds: list[int]) -> None:
    path = folder / "study.yaml"
    if not path.exists():
        rlscale.init(path, trainer="trl")

    def result_of(name: str, *settings: str) -> StudyResult:
        # Apart, so that no forecast learns from the runs that were trained in full.
        store = store_at(str(folder / name / "store"))
        new_run(store, rlscale.load_study(path, [*ON_SLURM, *settings])).train(Worker)
        return analyse_study(store)

    print("| seed | parked | spent of the budget | chosen | best in full | regret |\n|---|---|---|---|---|---|")
    for seed in seeds:
        top = rlscale.load_study(path).tiers.last_step
        whole = result_of(f"whole{seed}", f"seeds={seed}", "budget=null", f"tiers.budgets=[{top}]")
        budget = SHARE * whole.spending.flops
        chosen = result_of(f"budget{seed}", f"seeds={seed}", f"budget.flops={budget}")
        parked = sum(arm.status == "parked" for arm in chosen.arms)
        ours, best = chosen.best_arm.curve[-1].score, whole.best_arm.curve[-1].score
        spent = chosen.spending.flops / budget
        print(f"| {seed} | {parked} of 6 | {spent:.0%} | {ours:.3f} | {best:.3f} | {best - ours:.3f} |", flush=True)


def release(folder: Path) -> None:
    for fault in ("none", "deaf"):
        own = recipe("--save-seconds", 10, "--fault", fault)
        run = trained(
            store_at(str(folder / fault)), command_study(own, settings=[*ON_SLURM, "tiers.budgets=[6, 8, 10]"])
        )
        [arm] = run.manifest.arms
        saved_at = {
            int(step): float(at) for step, at in map(str.split, (notes_of(arm) / "saves").read_text().splitlines())
        }
        held = []
        for job in jobs_of(run.store, arm):
            ask = ["squeue", "--noheader", "--states=all", f"--name={job.name}", "--format=%e"]
            ended = datetime.fromisoformat(subprocess.check_output(ask, text=True).strip())
            # Slurm gives whole seconds, so the next one is taken.
            held.append(ended.timestamp() + 1 - saved_at[job.step])
        listed = ", ".join(f"{each:.1f}" for each in held)
        print(f"SIGTERM {'ignored' if fault == 'deaf' else 'obeyed'}: at most {listed} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["sweep", "release"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("seeds", type=int, nargs="*", default=[0, 1, 2])
    args = parser.parse_args()
    quiet_libraries()
    with slurm_cluster() as variables:
        environ.update(variables)
        if args.what == "sweep":
            sweep(args.folder.resolve(), args.seeds)
        else:
            release(args.folder.resolve())
