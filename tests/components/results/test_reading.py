import time

import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlscale import UserError
from rlscale.components.evaluation.measurements import SAMPLES_FILE, measurements
from rlscale.components.models.locking import base_folder
from rlscale.components.results.reading import analyse_study
from rlscale.components.storage.history import ArmHistory
from rlscale.components.study.export import export_checkpoint
from rlscale.components.study.forecasting.forecasts import stored_forecasts
from support import climb, prepare, small_study

DENSE = "checkpoints.per_doubling=8"


def result_of(store, *overrides):
    return analyse_study(store, climb(store, small_study(*overrides))).arms[0]


def test_forecasts_come_first_and_are_never_rewritten(store):
    manifest = climb(store, small_study(DENSE, "tiers.budgets=[3, 6]"))
    arm = manifest.arms[0]
    history = ArmHistory(store, arm.id)
    [forecast] = stored_forecasts(store, arm, arm.suites[0], history.checkpoints())
    stored_by = time.time()
    tiers = result_of(store, DENSE, "tiers.budgets=[3, 6, 9]").tiers

    assert stored_forecasts(store, arm, arm.suites[0], history.checkpoints())[0] == forecast
    assert forecast.from_step == 6 and forecast.time < stored_by < history.checkpoints()[7].steps[0].time
    assert [tier.forecast is None for tier in tiers] == [True, True, False]
    assert tiers[2].forecast.score == forecast.at(tiers[2].flops).score


def test_a_tier_past_the_tested_reach_has_no_forecast(store):
    climb(store, small_study(DENSE, "tiers.budgets=[6]"))
    near, far = (analyse_study(store, prepare(store, small_study(DENSE, f"tiers.budgets=[6, {n}]"))) for n in (60, 70))
    assert near.arms[0].tiers[1].forecast and near.spending.next_tier.forecast
    assert far.arms[0].tiers[1].forecast is None and far.spending.next_tier.forecast is None
    assert "Its score is unknown" in far.next_step and "unknown" not in near.next_step


def test_a_suite_added_later_gets_no_forecasts_for_the_past(store):
    before = result_of(store, DENSE, "tiers.budgets=[6, 9]")
    study = small_study(DENSE, "tiers.budgets=[9]", "suites.1={name: greedy, temperature: 0, samples: 1}")
    climb(store, study)
    after = analyse_study(
        store, prepare(store, study.model_copy(update={"tiers": small_study("tiers.budgets=[6, 9]").tiers}))
    )
    [greedy] = after.arms[0].other_suites
    assert after.arms[0].curve == before.curve and after.arms[0].tiers[1].forecast
    assert len(greedy.curve) == 10 and [tier.forecast for tier in greedy.tiers] == [None, None]


def test_a_tier_added_below_the_head_has_no_score_and_says_why(store):
    result_of(store, "tiers.budgets=[8]")
    arm = result_of(store, "tiers.budgets=[6, 8]")
    assert [(tier.step, tier.score is None) for tier in arm.tiers] == [(6, True), (8, False)]
    assert any("after the run passed it" in warning for warning in arm.warnings)


def test_a_flat_curve_is_reported_as_no_gain_and_gets_no_ceiling(store):
    arm = result_of(store, DENSE, "recipes.lr=1e-9", "tiers.budgets=[8]")
    assert arm.answer.startswith("No gain was seen") and arm.ceiling is None and arm.outlook == []


def test_the_curve_agrees_with_the_kept_samples(store):
    manifest = climb(store, small_study("tiers.budgets=[8]"))
    arm, point = manifest.arms[0], analyse_study(store, manifest).arms[0].curve[-1]
    _, evaluation = measurements(store, arm, arm.suites[0], ArmHistory(store, arm.id).checkpoints())[-1]
    samples = pyarrow.parquet.read_table(store.open_files(evaluation.files) / SAMPLES_FILE).to_pandas()
    right = samples.verdict == "correct"
    assert len(samples) == 24 * 4 and right.any()
    assert point.score == pytest.approx(right.mean())
    assert point.pass_at_k[-1].score == pytest.approx(right.groupby(samples.problem_id).any().mean())
    assert point.mean_length == pytest.approx(samples.tokens.map(len).mean())
    assert point.truncation_rate == pytest.approx((samples.finish_reason == "length").mean())


def test_an_export_loads_with_from_pretrained(store, tmp_path):
    arm = climb(store, small_study()).arms[0]
    assert export_checkpoint(store, tmp_path / "out", None, None).step == 5
    inputs = AutoTokenizer.from_pretrained(tmp_path / "out")("max 1 2 3 4\n", return_tensors="pt")
    trained, base = (
        AutoModelForCausalLM.from_pretrained(folder)(inputs["input_ids"]).logits
        for folder in (tmp_path / "out", base_folder(store, arm.model))
    )
    assert trained.shape == (1, 12, 98) and not torch.allclose(trained, base)
    with pytest.raises(UserError, match="already exists"):
        export_checkpoint(store, tmp_path / "out", None, None)
    with pytest.raises(UserError, match="Choose from: 1, 2, 4, 5"):
        export_checkpoint(store, tmp_path / "other", None, 3)


def test_checkpoints_with_equal_weights_count_their_one_evaluation_once(store):
    # Updates this small are lost to rounding.
    study = small_study("recipes.lr=1e-30", "tiers.budgets=[3]")
    result = analyse_study(store, climb(store, study))
    [arm] = result.arms
    assert len({each.weights_id for each in ArmHistory(store, arm.id).checkpoints()}) < len(arm.curve)
    assert arm.ledger.flops + arm.ledger.evaluation_flops == pytest.approx(result.spending.flops)
