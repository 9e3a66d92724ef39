"""The advice that every view opens with, for one real run and for that run with one fact changed."""

import pytest

from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.charts import converted
from rlscale.components.results.summary import next_step
from rlscale.components.scaling.advice import Advice
from rlscale.components.scaling.estimate import Estimate
from rlscale.components.storage.store import store_at
from support import climb, run_of, small_study

LEARNS = ["recipes={prompts_per_step: 16, max_new_tokens: 1, kl: 0, lr: 3e-3}", "environments.held_out=96"]
LEARNS += ["checkpoints.per_doubling=2", "tiers.budgets=[10, 20]"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    store = store_at(str(tmp_path_factory.mktemp("store")))
    manifest = climb(store, small_study(*LEARNS))
    return analyse_study(store, manifest), manifest.study


def change(score):
    return Estimate(score=score, low=score - 0.05, high=score + 0.05)


def advise(result, action, *, has_grounds_to_stop):
    result.advice = Advice(action=action, reason="", has_grounds_to_stop=has_grounds_to_stop)


def test_the_answer_gives_the_scores_and_the_forecast_with_its_interval(finished):
    [arm] = finished[0].arms
    assert f"from {arm.curve[0].score:.3f} to {arm.curve[-1].score:.3f} in 20 steps" in finished[0].answer
    assert f"{arm.outlook[-1].score:.3f} (90% interval {arm.outlook[-1].low:.3f} to" in finished[0].answer


@pytest.mark.parametrize(
    ("alter", "advice"),
    [
        (lambda result: advise(result, "continue", has_grounds_to_stop=False), "Add a tier"),
        (lambda result: advise(result, "continue", has_grounds_to_stop=True), "More training should gain little"),
        (lambda result: advise(result, "stop", has_grounds_to_stop=True), "Stop here"),
        (lambda result: setattr(result.arms[0], "gain", change(0.01)), "Check the reward"),
        (lambda result: result.arms[0].diagnoses.append("collapsed"), "Do not train"),
        (
            lambda result: setattr(result.analyses[0].sections["hacking"], "verdict", "yes"),
            "Make the verifier stricter",
        ),
        (lambda result: setattr(result.arms[0], "status", "running"), "Wait for the run"),
    ],
)
def test_the_next_step_follows_from_the_result(finished, alter, advice):
    alter(result := finished[0].model_copy(deep=True))
    assert next_step(result, finished[1]).startswith(advice)


def test_where_one_token_is_the_whole_answer_no_sample_is_said_to_be_cut_off(finished):
    [arm] = finished[0].arms
    assert arm.curve[-1].truncation_rate > 0.9 and not any("cut off" in each for each in arm.warnings)


def test_a_tier_past_the_top_is_priced_as_the_work_of_doubling(finished):
    result, _ = finished
    assert f"Training to 40 steps would take {result.spending.next_tier.cost}" in result.next_step
    assert 1 < result.spending.next_tier.cost.flops / result.arms[0].ledger.flops < 2


def test_the_next_tiers_price_says_how_many_seeds_it_covers(store):
    result = analyse_study(store, climb(store, small_study("seeds=[0, 1]", "tiers.budgets=[2, 4]")))
    assert "Training to 8 steps on each of 2 seeds would take" in result.next_step
    assert result.spending.next_tier.cost.flops > sum(arm.ledger.flops for arm in result.arms)


def test_an_unfinished_study_is_told_to_go_on_and_one_out_of_budget_to_raise_it(store):
    paused = analyse_study(store, run_of(store, small_study(*LEARNS), max_tiers=1).manifest)
    assert paused.next_step.startswith("Run the study again") and str(paused.spending.to_finish) in paused.next_step
    spent = analyse_study(store, climb(store, small_study(*LEARNS, f"budget.flops={paused.spending.flops}")))
    assert spent.next_step.startswith("Raise budget.flops")


def test_a_budget_that_pays_for_nothing_more_is_named_as_the_cause(store):
    first = analyse_study(store, climb(store, small_study("budget.flops=1")))
    assert first.best is None and first.next_step.startswith("Raise budget.flops")
    climb(store, small_study())
    new_arm = analyse_study(store, climb(store, small_study("budget.flops=1", "seeds=[0, 1]")))
    assert new_arm.next_step.startswith("Raise budget.flops")


def test_a_forecast_moves_to_another_unit_at_the_latest_rate(finished):
    [arm] = finished[0].arms
    computes = [arm.curve[3].compute, arm.curve[-1].compute, 10 * arm.curve[-1].compute]
    assert converted(arm, computes, "steps") == pytest.approx([arm.curve[3].step, 20, 200])
