"""Stopping at any moment, and checkpoints that are stored while the work goes on."""

import threading

import pytest

from rlscale.components.models.locking import WarmStarted, warm_start_key
from rlscale.components.runtime.node import WorkerDied
from rlscale.components.runtime.protocol import Evaluate
from rlscale.components.runtime.rank import Rank
from rlscale.components.sampling import builtin
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import Store, store_at
from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.system import preemption
from rlscale.components.system.display import Display
from rlscale.components.training import checkpoints
from rlscale.components.training.learner import Learner
from rlscale.components.training.loop import Trainer
from support import climb, last_checkpoint, prepare, run_of, small_study

SETTINGS = ["recipes.reward=random", "tiers.budgets=[5]", "checkpoints.first_step=9", "environments.held_out=4"]


def give_notice(patch, owner, name, at_call):
    original, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == at_call:
            preemption.give_notice()
        return original(*arguments, **options)

    patch.setattr(owner, name, counted)


def preempted(monkeypatch, store, study, *moment):
    with monkeypatch.context() as patch, pytest.raises(preemption.Preempted):
        give_notice(patch, *moment)
        climb(store, study)
    preemption.notices.clear()
    return prepare(store, study).arms[0]


@pytest.mark.parametrize(
    ("extra", "moment", "stored"),
    [
        ([], (builtin, "draw", 11), 2),
        (["recipes.updates_per_batch=2"], (Learner, "update", 5), 2),
        # The first of the step's two updates has changed the weights, so the step is finished.
        (["recipes.updates_per_batch=2"], (Learner, "update", 6), 3),
        (["recipes.staleness=2", "recipes.retire_at=0.1"], (Learner, "update", 3), 2),
    ],
)
def test_the_last_whole_step_is_stored_and_leads_to_the_same_weights(
    store, tmp_path, monkeypatch, extra, moment, stored
):
    study, calm = small_study(*SETTINGS, *extra), store_at(str(tmp_path / "calm"))
    arm = preempted(monkeypatch, store, study, *moment)
    assert (last_checkpoint(store, arm.id).step, ArmHistory(store, arm.id).head().lost.flops) == (stored, 0)
    for each in (store, calm):
        climb(each, study)
    assert last_checkpoint(store, arm.id).weights_id == last_checkpoint(calm, arm.id).weights_id


def test_a_warm_start_resumes(store, tmp_path, monkeypatch):
    warm = ["environments.source=generator:digit_sum", "models.warm_start={steps: 6, batch: 4}", "tiers.budgets=[1]"]
    study, calm, updates = small_study(*SETTINGS, *warm), store_at(str(tmp_path / "calm")), []
    arm = preempted(monkeypatch, store, study, Learner, "update", 5)
    climb(calm, study)
    update = Learner.update
    monkeypatch.setattr(Learner, "update", lambda *given, **options: updates.append(1) or update(*given, **options))
    climb(store, study)
    ours, theirs = (each.get(warm_start_key(arm), WarmStarted) for each in (store, calm))
    assert (ours.weights.sha256, ours.ledger.flops) == (theirs.weights.sha256, theirs.ledger.flops)
    assert len(updates) == 2 + 1 and not store.backend.children("warming")


def test_an_upload_holds_up_neither_its_evaluation_nor_the_next_step(store, monkeypatch):
    moved_on, heads = threading.Event(), []
    put, step = Store.put_staged, Trainer.step

    def slow(self, prefix, *rest):
        assert "step0000001" not in prefix or moved_on.wait(120)
        return put(self, prefix, *rest)

    def stepping(self):
        record = step(self)
        if self.ledger.steps == 2:
            heads.append(
                (
                    ArmHistory(store, self.arm.id).ledger().steps,
                    len(list(store.backend.root.glob("evaluations/*/*.json"))),
                )
            )
            moved_on.set()
        return record

    monkeypatch.setattr(Store, "put_staged", slow)
    monkeypatch.setattr(Trainer, "step", stepping)
    run = run_of(store, small_study("recipes.reward=random", "tiers.budgets=[2]"))
    history = ArmHistory(store, run.manifest.arms[0].id)
    assert heads == [(0, 2)] and [each.step for each in history.checkpoints()] == [0, 1, 2]
    assert run.steps_trained == 2 and history.head().lost.flops == 0


def test_an_update_waits_until_the_optimizers_state_is_written(store, tmp_path, monkeypatch):
    study, save = small_study("recipes.reward=random", "tiers.budgets=[2]"), checkpoints.save_state
    [arm] = climb(calm := store_at(str(tmp_path / "calm")), study).arms
    updated, update = threading.Event(), Learner.update

    def late(*arguments, **options):
        updated.clear()
        updated.wait(2)
        save(*arguments, **options)

    monkeypatch.setattr(checkpoints, "save_state", late)
    monkeypatch.setattr(Learner, "update", lambda *given, **options: (update(*given, **options), updated.set())[0])
    climb(store, study)
    ours, theirs = (ArmHistory(each, arm.id).checkpoints()[1].optimizer.sha256 for each in (store, calm))
    assert ours == theirs


def test_a_crash_during_an_upload_trains_those_steps_again(store, tmp_path, monkeypatch):
    study, commit = small_study("recipes.reward=random", "tiers.budgets=[2]"), checkpoints.CheckpointWriter._commit
    [arm] = climb(calm := store_at(str(tmp_path / "calm")), study).arms
    monkeypatch.setattr(checkpoints.CheckpointWriter, "_commit", lambda *_: None)

    class Dying(Rank):
        def call(self, command, on_progress):
            if isinstance(command, Evaluate) and "step0000001" in command.checkpoint and not deaths:
                deaths.append(self.close())
                monkeypatch.setattr(checkpoints.CheckpointWriter, "_commit", commit)
                raise WorkerDied
            super().call(command, on_progress)

    def with_a_retry(arm, work, do):
        try:
            do()
        except WorkerDied:
            do()

    deaths, run = [], StudyRun(store, prepare(store, study), Display())
    run.around_work = with_a_retry
    run.train(Dying)
    assert deaths and run.steps_trained == 2 and not run_of(store, study).has_begun_work
    assert last_checkpoint(store, arm.id).weights_id == last_checkpoint(calm, arm.id).weights_id
