import pytest

from rlscale.components.results.reading import analyse_study
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import open_store
from rlscale.components.study.forecasting.entries import arm_entries
from rlscale.components.study.forecasting.forecasts import stored_forecasts
from support import climb, small_study

DENSE = "checkpoints.per_doubling=8"


def run(root, name, *overrides):
    store = open_store(str(root), name)
    return store, climb(store, small_study(DENSE, f"name={name}", *overrides))


def last_forecast(store, arm):
    return stored_forecasts(store, arm, arm.suites[0], ArmHistory(store, arm.id).checkpoints())[-1]


def test_a_forecast_learns_from_earlier_studies_of_the_same_task_only(tmp_path):
    old, smaller = run(tmp_path, "old", "tiers.budgets=[12]", "models.scratch.layers=1")
    run(tmp_path, "short", "tiers.budgets=[4]", "seeds=[3]")
    run(tmp_path, "other-task", "tiers.budgets=[12]", "environments.verifier=contains")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/study.json").write_text('{"format": 99}')
    (tmp_path / "notes.txt").write_text("not a study")

    store, manifest = run(tmp_path, "new", "tiers.budgets=[6]")
    forecast, theirs = last_forecast(store, manifest.arms[0]), analyse_study(old).arms[0].curve
    [related] = forecast.related
    assert related.name == f"old: {smaller.arms[0].name}" and related.scores == [point.score for point in theirs]
    # The smaller model's steps are cheaper, and still line up with this one's.
    assert related.compute[6] == pytest.approx(forecast.own.compute[6], rel=0.1)
    assert theirs[6].flops < 0.8 * forecast.own.compute[6] and analyse_study(store).damage == []


def test_a_forecast_learns_from_the_studys_own_arms_and_is_shown_as_one_interval(tmp_path):
    _, earlier = run(tmp_path, "study", "tiers.budgets=[14]")
    smaller_batch = "recipes.1={name: small, max_new_tokens: 3, prompts_per_step: 2, samples_per_prompt: 8}"
    store, manifest = run(tmp_path, "study", "tiers.budgets=[3, 6]", "seeds=[1]", smaller_batch)
    first, second = (last_forecast(store, arm) for arm in manifest.arms)
    earlier_name = f"scratch/grpo/seed0 ({earlier.arms[0].id})"
    assert [each.name for each in first.related] == [earlier_name]
    assert [each.name for each in second.related] == [manifest.arms[0].name, earlier_name]

    comparison = analyse_study(store).comparison
    standing = comparison.entries[0]
    assert [each.name for each in standing.leaned_on] == [earlier_name]
    assert dict(standing.next_tier) == pytest.approx(dict(first.at(comparison.next_tier_compute)), abs=2e-3)


def test_a_studys_forecasts_learn_their_width_from_those_that_came_due(tmp_path):
    store, manifest = run(tmp_path, "study", "tiers.budgets=[6, 9]", "seeds=[0, 1]")
    first, second = (
        stored_forecasts(store, arm, arm.suites[0], ArmHistory(store, arm.id).checkpoints()) for arm in manifest.arms
    )
    assert [each.width.cases for each in first + second] == [0, 1, 1, 2]
    result, [entry] = analyse_study(store), arm_entries(store, manifest)[0]
    outlook = result.arms[1].outlook
    assert diagnose(entry.curve, entry.related).forecaster.width.cases == 2 and second[-1].width.factor != 1
    stored = second[-1].at(outlook[-1].compute)
    assert (outlook[-1].low, outlook[-1].high) == pytest.approx((stored.low, stored.high), abs=2e-3)
