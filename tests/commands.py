"""Studies whose trainer is tests/plain_trainer.py, with their scoring in this process."""

import json
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from rlscale.components.budget.account import Account
from rlscale.components.drivers.command.jobs import Jobs, jobs_key
from rlscale.components.results.reading import analyse_study
from rlscale.components.runtime.rank import Rank
from rlscale.components.storage.history import ArmHistory
from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.system.display import Display
from support import prepare, small_study

TRAINER = Path(__file__).with_name("plain_trainer.py")


class RankHere(Rank):
    cancelled = False


def recipe(*flags, name="plain", script=TRAINER, **settings):
    command = [sys.executable, "-S", str(script), "--model", "{model}", "--folder", "{folder}", *map(str, flags)]
    return {"name": name, "command": command, "max_new_tokens": 1, **settings}


def command_study(*recipes, settings=()):
    usual = ["suites.unseen=true", "tiers.budgets=[8, 12]", "checkpoints.per_doubling=1"]
    return small_study(f"recipes={json.dumps(recipes)}", *usual, *settings)


def new_run(store, study, **limits):
    return StudyRun(store, prepare(store, study), Display(), **limits)


def trained(store, study, max_tiers=None):
    (run := new_run(store, study)).train(RankHere, max_tiers)
    return run


def notes_of(arm):
    return Path(arm.folder).with_name("notes")


def starts_of(arm):
    starts = notes_of(arm) / "starts"
    return [json.loads(line) for line in starts.read_text().splitlines()] if starts.exists() else []


def jobs_of(store, arm):
    return (store.find(jobs_key(arm.id), Jobs) or Jobs()).jobs


def assert_whole_and_paid_once(run):
    """The one arm has its scores and the weights of an unbroken run, and the account has each job's time once."""
    [arm], [result] = run.manifest.arms, analyse_study(run.store).arms
    assert result.status == "finished"
    assert [point.step for point in result.curve] == [0, 2, 4, 8, 12]
    first = load_file(Path(arm.folder).with_name("model") / "model.safetensors")
    last = load_file(Path(arm.folder, "checkpoint-12/model.safetensors"))
    assert sum(float(abs(last[name] - first[name]).sum()) for name in first) == pytest.approx(12)
    jobs, history = jobs_of(run.store, arm), ArmHistory(run.store, arm.id)
    journals = Path(arm.folder).parent.glob("jobs/*.journal.json")
    timed = sum(json.loads(path.read_text())["seconds"] for path in journals)
    charged = history.ledger().device_seconds + history.head().lost.device_seconds
    # Slurm's own count of a job's time, in whole seconds, is taken where it is the longer.
    assert all(job.ending for job in jobs) and timed <= charged == pytest.approx(sum(job.seconds for job in jobs))
    assert 3600 * Account(run.store, run.manifest).read_store().device_hours >= charged
