"""What a schedule relies on: budgets, and arms side by side."""

from rlscale.components.storage.store import open_store
from support import SMALL, as_flags, cli_json, climb, last_checkpoint, small_study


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
