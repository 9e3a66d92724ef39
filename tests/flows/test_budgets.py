"""What a schedule relies on: budgets, and arms side by side."""

import pytest

from rlscale.components.storage.store import open_store
from support import SMALL, as_flags, cli_json, climb, last_checkpoint, small_study

pytestmark = pytest.mark.usefixtures("shared_prefect")


def test_budgets_advance_parallel_arms_to_the_weights_of_one_run(store):
    settings = [*SMALL, "seeds=[0, 1]", "tiers.budgets=[4, 6, 9]"]

    def steps_after(budget, *more):
        return [
            arm["ledger"]["steps"] for arm in cli_json("run", "smoke", budget, *as_flags([*settings, *more]))["arms"]
        ]

    assert steps_after("--max-device-hours=1e-9") == [1, 0]
    assert steps_after("--max-tiers=2", "hardware.parallel_arms=2") == [6, 6]
    for arm in climb(store, small_study("seeds=[0, 1]", "tiers.budgets=[6]")).arms:
        assert (
            last_checkpoint(open_store(None, "smoke"), arm.id).weights_id == last_checkpoint(store, arm.id).weights_id
        )


def test_a_study_with_a_budget_parks_shares_and_decays_a_tier_a_night_on_parallel_arms(tmp_path):
    settings = [
        *SMALL,
        "recipes={prompts_per_step: 16, max_new_tokens: 1, kl: 0}",
        "grid={recipes.lr: [1e-8, 3e-3], recipes.stages: [[], [{at: 14, prompts_per_step: 8}]]}",
        "checkpoints.per_doubling=2",
        "tiers.budgets=[12, 16]",
        "decay.tiers=2",
        "budget={flops: 1e12, keep: lr_3e-3}",
        "hardware.parallel_arms=2",
    ]
    first, second = (cli_json("run", "smoke", "--max-tiers=1", *as_flags(settings)) for _ in range(2))
    assert [arm["status"] for arm in first["arms"]] == ["parked"] * 2 + ["paused"] * 2
    assert [arm["status"] for arm in second["arms"]] == ["parked"] * 2 + ["finished"] * 2
    assert (first["steps_trained"], second["steps_trained"]) == (2 * 12, 4 + 2 + 2 * 4)
    assert second["decisions"][0] == first["decisions"][0] and not second["notes"]
    exported = cli_json("export", "smoke", tmp_path / "best", "--step", "best", *as_flags(settings))
    assert exported["arm"] == second["best"]
