"""Start prime-rl on the study's problems, from its newest whole checkpoint. Other flags are passed on to `rl`."""

import argparse
import json
import os
import shutil
from pathlib import Path
from typing import Any

RUN = "run"
WRITTEN_LAST = ("trainer/.metadata", "orchestrator/progress.pt")


def rewind(checkpoints: Path) -> int:
    """Delete the unfinished checkpoints after the newest whole one, and return that one's step.

    prime-rl resumes from the highest step that has a folder, and fails if a stopped job left only a part of it.
    """
    by_step = {int(path.name.removeprefix("step_")): path for path in checkpoints.glob("step_*")}
    for step, path in sorted(by_step.items(), reverse=True):
        if all((path / name).exists() for name in WRITTEN_LAST):
            return step
        # Were a later prime-rl to name its files otherwise, no checkpoint would look whole.
        if (path / "weights").exists():
            raise SystemExit(f"{path} has been merged, but lacks {' or '.join(WRITTEN_LAST)}. Delete it to go on.")
        shutil.rmtree(path)
    return 0


def settings(args: argparse.Namespace) -> dict[str, Any]:
    taskset = {"id": args.tasks.stem, "train_file": str(args.train_file.resolve()), "seed": args.seed}
    agent = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    return {
        "output_dir": str(args.folder),
        "run": {"name": RUN},
        "resume": {},
        "max_steps": args.until_step,
        "trainer": {},
        "orchestrator": {
            "batch_size": args.prompts_per_step * args.samples_per_prompt,
            "group_size": args.samples_per_prompt,
            "train": {"source": [{"name": "problems", "env": {"taskset": taskset, "agent": agent}}]},
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for flag in ("--tasks", "--train-file", "--folder"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--seed", "--prompts-per-step", "--samples-per-prompt", "--until-step"):
        parser.add_argument(flag, type=int, required=True)
    args, others = parser.parse_known_args()

    # Resumed at its last step, prime-rl's trainer would wait for a batch that never comes.
    if rewind(args.folder / RUN / "checkpoints") >= args.until_step:
        return
    config = args.folder / "rl.json"
    config.write_text(json.dumps(settings(args), indent=2))
    # prime-rl imports a task set by its name, in several processes.
    paths = [str(args.tasks.resolve().parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.execvp("rl", ["rl", "@", str(config), *others])


if __name__ == "__main__":
    main()
