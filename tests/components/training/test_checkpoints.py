import json
import re

import pytest
import torch

import rlscale
from rlscale.components.core.episode import Episode
from rlscale.components.core.ledger import Ledger
from rlscale.components.results.reading import analyse_study
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import store_at
from rlscale.components.system.ranks import ONE_RANK
from rlscale.components.training.batches import Batch, Position
from rlscale.components.training.checkpoints import load_state, save_state
from support import climb, last_checkpoint, small_study


def outcome(store, study, **options):
    checkpoint = last_checkpoint(store, climb(store, study, **options).arms[0].id)
    return (
        checkpoint.weights_id,
        checkpoint.optimizer.sha256["state.safetensors"],
        checkpoint.ledger.model_dump(exclude={"device_seconds"}),
    )


def test_reward_rises(store):
    manifest = climb(store, rlscale.load_study("smoke"))
    [arm] = analyse_study(store, manifest).arms
    line = ArmHistory(store, arm.id).checkpoints()
    rewards = [step.metrics["reward"] for checkpoint in line for step in checkpoint.steps]
    assert sum(rewards[-8:]) > sum(rewards[:8]) + 8 * 0.15
    assert arm.gain.low > 0.15 and arm.answer.startswith("The score rose")


@pytest.mark.parametrize(
    "extra",
    [
        [],
        ["recipes.kl=0.1", "recipes.updates_per_batch=2", "precision=bfloat16"],
        ["recipes.algorithm=ppo", "recipes.lora={rank: 2}"],
        ["recipes.algorithm=scalerl", "recipes.staleness=3", "recipes.retire_at=0.1"],
    ],
)
def test_resuming_at_every_step_of_two_epochs_equals_one_long_run(tmp_path, extra):
    # Sixteen training problems, four a step.
    settings = ["environments.limit=40", "recipes.warmup_steps=3", "recipes.weight_decay=0.1", *extra]
    whole = outcome(store_at(str(tmp_path / "a")), small_study(*settings, "tiers.budgets=[9]"))
    pieces = small_study(*settings, f"tiers.budgets={list(range(1, 10))}")
    assert outcome(store_at(str(tmp_path / "b")), pieces, restart_each_time=True) == whole


@pytest.mark.parametrize(("unit", "budget"), [("flops", 2e9), ("tokens", 1500), ("device_hours", 0.3 / 3600)])
def test_a_tier_ends_at_the_first_step_that_reaches_it(store, unit, budget):
    arm = climb(store, small_study(f"tiers={{unit: {unit}, budgets: [{budget}]}}")).arms[0]
    last = last_checkpoint(store, arm.id)
    assert last.ledger.spent(unit) - last.steps[-1].cost.spent(unit) < budget <= last.ledger.spent(unit)


def test_pruning_keeps_two_states_and_the_weights_of_evaluated_checkpoints(store):
    arm = climb(store, small_study("tiers.budgets=[8]", "checkpoints.every_minutes=1e-9")).arms[0]
    kept = [re.sub(r"-\w{8}-", "-", name) for name in store.backend.children(f"arms/{arm.id}/files")]
    expected = [(1, "weights"), (2, "weights"), (4, "weights")]
    expected += [(step, kind) for step in (7, 8) for kind in ("optimizer", "weights")]
    assert kept == [f"step{step:07d}-{kind}" for step, kind in expected]


def test_an_update_that_breaks_the_model_is_not_stored(store):
    [arm] = climb(store, small_study("recipes.lr=1e30")).arms
    assert "not finite" in ArmHistory(store, arm.id).head().stopped and last_checkpoint(store, arm.id).step < 2


def test_a_waiting_batch_comes_back_with_its_forced_tokens(tmp_path):
    thought = Episode([1], reward=0.5, weights_version=3).with_sampled([2], [-0.1], "length")
    group = [thought, thought.with_forced([3, 4]).with_sampled([0], [-0.2], "stop")]
    save_state({"x": torch.ones(1)}, Position([7], 2, [Batch([group], [], {"reward": 0.5})]), tmp_path, ONE_RANK)
    assert load_state({"x": torch.zeros(1)}, tmp_path, ONE_RANK) == Position(
        [7], 2, [Batch([group], [], {"reward": 0.5})]
    )


def test_a_waiting_batch_that_an_earlier_release_saved_comes_back_whole(tmp_path):
    sampled = {"logprobs": [-0.1, -0.2], "finish_reason": "stop", "weights_version": 3}
    plain = {"tokens": [2, 3, 4, 0], "forced": [1, 3], **sampled}
    of_agent = {"prompt": [1, 9], "mask": [True, False, True, False], "environment_tokens": 2}
    group = {"prompt": [1], "samples": [plain, plain | of_agent], "rewards": [0.5, 1.0]}
    batch = {"rollouts": [group], "sampled": [[1, [4, 4]]], "metrics": {}, "usage": {"judge_calls": 2}}
    save_state({"x": torch.ones(1)}, Position([0]), tmp_path, ONE_RANK)
    stored = {"drawn": [7], "batches_made": 2, "ahead": [batch], "tallies": {"a": [1, 2]}, "dead_end": None}
    (tmp_path / "position.json").write_text(json.dumps(stored))
    episodes = [
        Episode([1], [2, 3, 4, 0], [True, False, False, True], reward=0.5, **sampled),
        Episode(completion=[2, 3, 4, 0], reward=1.0, **sampled, **of_agent),
    ]
    ahead = [Batch([episodes], [(1, [4, 4])], {}, Ledger(resources={"judge_calls": 2}))]
    assert load_state({"x": torch.zeros(1)}, tmp_path, ONE_RANK) == Position([7], 2, ahead, {"a": (1, 2)})
