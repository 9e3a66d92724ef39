"""Run a preset as a user would, and say how much of the time from its first load to its last step went to work.

Work is the time that the ledgers count for steps and evaluations, less a step's waits. Run this on a quiet machine:

    python benchmarks/working_share.py quickstart sweep
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from rlscale.components.evaluation.measurements import Evaluation
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import store_at

WAITS_OF_A_STEP = ("seconds_idle", "seconds_sync")


def measure(folder: Path) -> str:
    store = store_at(str(folder))
    checkpoints = [each for arm in store.backend.children("arms") for each in ArmHistory(store, arm).checkpoints()]
    # Arms that share their first steps each hold a copy of them.
    steps = {step.time: step for checkpoint in checkpoints for step in checkpoint.steps}
    keys = [path.relative_to(folder).as_posix() for path in folder.glob("evaluations/**/*.json")]
    evaluations = [store.get(key, Evaluation) for key in keys]

    # An arm's first record is written before its trainer's process starts.
    begun, ended = min(checkpoint.time for checkpoint in checkpoints), max(steps)
    first = min(evaluations, key=lambda each: each.time)
    loaded = first.time - first.ledger.device_seconds
    training = sum(step.cost.device_seconds for step in steps.values())
    training -= sum(step.metrics[name] for step in steps.values() for name in WAITS_OF_A_STEP)
    scoring = sum(each.ledger.device_seconds for each in evaluations if each.time <= ended)
    work = training + scoring
    pause = median(checkpoint.seconds for checkpoint in checkpoints if checkpoint.steps)
    return (
        f"{work / (ended - loaded):.1%} of {ended - loaded:.0f} s is work: "
        f"{training:.0f} s of training and {scoring:.0f} s of evaluation. "
        f"With the trainer's start and first load, {loaded - begun:.1f} s, it is {work / (ended - begun):.1%}. "
        f"The median checkpoint holds up training for {pause:.3f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--home", help="keep the runs in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(options.home or scratch)
        for preset in options.presets:
            command = [sys.executable, "-m", "rlscale", "run", preset, "--json"]
            subprocess.run(command, env=os.environ | {"RLSCALE_HOME": str(home)}, check=True, stdout=subprocess.DEVNULL)
            print(f"{preset}: {measure(home / 'store' / preset)}", flush=True)


if __name__ == "__main__":
    main()
