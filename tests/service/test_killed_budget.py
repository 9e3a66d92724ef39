import os
import signal
import subprocess
import sys

from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import open_store
from rlscale.components.study.decisions import latest_decision, parked_arms
from support import RLSCALE, as_flags, cli_json, wait_for

STUDY = [
    "grid={recipes.lr: [1e-8, 1e-3, 3e-3], recipes.samples_per_prompt: [4, 16]}",
    "recipes.kl=0.05",
    "checkpoints.per_doubling=2",
    "tiers={unit: flops, budgets: [5e10, 1e11, 2e11]}",
    "budget.flops=6.5e11",
]
# Kills the real command once it has ranked the arms, and before it has stored what it made of that.
DIES_DECIDING = """
import os, sys
from rlscale.cli.main import main
from rlscale.components.study.scheduling import parking
parking._note_plan = lambda *_: os.kill(os.getpid(), 9)
main(sys.argv[1:])
"""


def test_killed_three_times_a_study_with_a_budget_ends_as_an_undisturbed_one(tmp_path, shared_prefect):
    words, store = ["run", "smoke", *as_flags(STUDY)], open_store(None, "smoke")

    def kill_when(is_time):
        run = subprocess.Popen([*RLSCALE, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_for(lambda: run.poll() is not None or is_time())
        os.kill(run.pid, signal.SIGKILL)
        assert run.wait() == -9

    def heads():
        return {name: ArmHistory(store, name).head() for name in store.backend.children("arms")}

    def outcome(result):
        curves = [[(p["step"], p["flops"], p["score"]) for p in arm["curve"]] for arm in result["arms"]]
        return result["decisions"], curves, result["best"], result["spending"]["flops"]

    kill_when(lambda: len(heads()) == 6 and sum(bool(head.checkpoint) for head in heads().values()) == 3)
    assert subprocess.run([sys.executable, "-c", DIES_DECIDING, *words], capture_output=True).returncode == -9
    assert latest_decision(store) is None
    kill_when(lambda: latest_decision(store) and any(head.unsaved.steps for head in heads().values()))
    assert parked_arms(latest_decision(store))
    assert outcome(cli_json(*words)) == outcome(cli_json(*words, "--set", f"store={tmp_path / 'calm'}"))
