"""What a schedule relies on: budgets, refusing changes, and arms side by side."""

from contextlib import ExitStack

import pytest

from rlscale.components.core.errors import UserError
from rlscale.components.environments.pools import prepare_pools
from rlscale.components.storage.history import ArmHistory, hold_lease
from rlscale.components.storage.repair import roll_back
from rlscale.components.storage.store import open_store
from rlscale.components.study.manifest import load_manifest, register, stored_arms
from rlscale.components.study.prepare import prepare_arms
from rlscale.components.system.devices import claim_gpus
from support import SMALL, as_flags, cli_json, climb, last_checkpoint, prepare, small_study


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


def test_a_scheduled_run_stops_at_a_changed_setting_but_takes_a_new_seed(store):
    def scheduled(*overrides):
        study = small_study(*overrides)
        register(store, prepare_arms(store, study, prepare_pools(store, study)), stop_if_changed=True)

    prepare(store, small_study())
    scheduled("seeds=[0, 1]")
    with pytest.raises(UserError, match=r"recipes\.lr changed from 0\.001 to 0\.002"):
        scheduled("recipes.lr=2e-3")
    assert len(stored_arms(store)) == 2 and load_manifest(store).study.recipes[0].lr == 1e-3


def test_a_head_whose_record_is_damaged_goes_back_and_a_sound_one_stays(store):
    [arm] = climb(store, small_study()).arms
    last, history = last_checkpoint(store, arm.id), ArmHistory(store, arm.id)
    with hold_lease(history) as lease:
        assert roll_back(ArmHistory(store, arm.id), lease, 2) is None
        (store.backend.root / f"arms/{arm.id}/checkpoints/{last.id}.json").write_text("{")
        assert roll_back(history, lease, 2).step == 4
    climb(store, small_study())
    assert last_checkpoint(store, arm.id).weights_id == last.weights_id


def test_arms_never_share_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b,c")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with ExitStack() as first, ExitStack() as second:
        assert claim_gpus(2, first) == ["a", "b"]
        assert claim_gpus(2, second) is None
        assert claim_gpus(1, second) == ["c"]
        first.close()
        assert claim_gpus(2, second) == ["a", "b"]
        with pytest.raises(UserError, match="needs 4 GPUs"):
            claim_gpus(4, second)
