import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from rlscale.components.budget.account import Account
from rlscale.components.budget.speeds import Flops
from rlscale.components.core.errors import UserError
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.html import render_report
from rlscale.components.scaling.compare import compare_entries
from rlscale.components.storage.history import ArmHistory
from rlscale.components.study.decisions import stored_decisions
from rlscale.components.study.export import export_checkpoint
from rlscale.components.study.forecasting.entries import arm_entries
from rlscale.components.study.planning.costs import Costs
from rlscale.components.study.planning.plan import plan_study
from rlscale.components.study.scheduling import runner
from rlscale.components.system import sharing
from support import prepare, run_of, small_study

LEARNS = ["recipes.max_new_tokens=1", "recipes.prompts_per_step=16", "checkpoints.per_doubling=2", "suites.samples=8"]
# The first rate learns nothing, and the last is the fastest.
SWEEP = [*LEARNS, "grid.recipes.lr=[1e-8, 3e-3]", "tiers.budgets=[11, 16, 23]"]
DEAD, FAST = 0, 1


def sweep(flops=1e12, *overrides):
    return small_study(*SWEEP, f"budget.flops={flops}", *overrides)


def steps(run):
    return [ArmHistory(run.store, arm.id).ledger().steps for arm in run.manifest.arms]


def spent(run):
    return Account(run.store, run.manifest).read_store()


def actions(decision):
    return [entry.action for entry in decision.entries]


def test_losers_are_parked_by_the_rule_of_compare_and_go_on_when_asked(store, tmp_path):
    flops = ["tiers={unit: flops, budgets: [1.6e10, 2.4e10, 3.4e10]}", "prices.gpu_hour=2", "seeds=[0, 1]"]
    night = run_of(store, sweep(1e12, *flops), max_tiers=1)
    [first] = stored_decisions(store)
    advised = compare_entries(arm_entries(store, night.manifest)[0], at=3.4e10).entries
    assert [(each.forecast, each.probability_best) for each in first.entries] == [
        (each.forecast, each.probability_best) for each in advised
    ]
    assert actions(first) == ["park", "continue"] and [each.action for each in advised] == ["stop", "continue"]
    assert len(set(steps(night))) == 1 and first.entries[FAST].scores[-1] > first.entries[DEAD].scores[-1]
    assert analyse_study(store).spending.next_tier.tier == 2

    result = analyse_study(store, (run := run_of(store, sweep(1e12, *flops))).manifest)
    assert [arm.status for arm in result.arms] == ["parked"] * 2 + ["finished"] * 2
    assert result.best == max(result.arms[2:], key=lambda arm: arm.curve[-1].score).name
    base = result.arms[0].ledger.evaluation_flops / len(result.arms[0].curve)
    assert result.spending.flops == pytest.approx(
        sum(arm.ledger.flops + arm.ledger.evaluation_flops for arm in result.arms) - 3 * base, rel=0.01
    )
    assert result.spending.money == pytest.approx(2 * result.spending.device_hours)
    assert result.decisions[0] == first and "It was parked once its recipe had finished tier 1" in render_report(
        store, run.manifest, result
    )
    exported = export_checkpoint(store, tmp_path / "best", None, "best")
    best = next(arm for arm in result.arms if arm.name == result.best)
    assert (exported.arm, exported.step) == (best.name, max(best.curve[::-1], key=lambda point: point.score).step)
    assert run_of(store, sweep(1e12, *flops)).steps_trained == 0 and stored_decisions(store) == result.decisions

    assert run_of(store, sweep(2e12, *flops)).steps_trained == 0
    kept = run_of(store, sweep(2e12, *flops, "budget.keep=lr_1e-8"))
    assert len(set(steps(kept))) == 1
    assert spent(kept).flops - result.spending.flops == pytest.approx(result.spending.saved_by_parking.flops, rel=0.02)


def test_a_budget_in_money_counts_all_the_time_that_devices_were_held(store):
    run = run_of(store, study := small_study("prices.gpu_hour=3600", "budget.money=2", "tiers.budgets=[1e6]"))
    assert spent(run).spent("money") == pytest.approx(3600 * run.device_hours, rel=0.01)
    assert 0 < steps(run)[0] < 1e6 and "measured" in plan_study(store, study).cost_basis


def test_a_slow_starter_outlasts_an_arm_that_leads_early_and_levels_off_lower(store):
    recipes = [
        {"name": name, "lr": lr, "samples_per_prompt": samples, "prompts_per_step": 16, "max_new_tokens": 1, "kl": 0}
        for name, lr, samples in (("few", 3e-3, 4), ("many", 1e-4, 16))
    ]
    task = [
        "environments={source: 'generator:largest_digit', verifier: last_number, options: {digits: 3}, held_out: 128}"
    ]
    settings = ["seeds=[99]", "tiers={unit: tokens, budgets: [9e4, 3.6e5]}", "checkpoints.per_doubling=2"]
    run = run_of(store, small_study(*task, *settings, f"recipes={recipes}", "budget.flops=1e13"))
    result = analyse_study(store, run.manifest)
    few, many = result.decisions[0].entries
    assert few.scores[-1] > many.scores[-1] + 0.03 and many.action == "continue"
    assert result.best == "scratch/many/seed99"


# Weight decay at this rate wipes the weights at every step.
COLLAPSES = [
    *LEARNS,
    "checkpoints.per_doubling=4",
    "tiers.budgets=[23, 54]",
    "recipes.lr=3e-3",
    "recipes.weight_decay=0.5",
    "recipes.stages=[{at: 23, lr: 2, reset_optimizer: true, prompts_per_step: 1, samples_per_prompt: 2}]",
]


def test_when_the_leader_collapses_it_stops_and_a_parked_arm_goes_on(store):
    slow = "recipes.1={name: slow, lr: 1e-8, kl: 0, max_new_tokens: 1, prompts_per_step: 16}"
    study = small_study(*COLLAPSES, slow, "budget.flops=1e12")
    result = analyse_study(store, run_of(store, study).manifest)
    assert [(each.cause, actions(each)) for each in result.decisions] == [
        ("tier", ["continue", "park"]),
        ("leader stopped", ["stopped", "continue"]),
    ]
    fallen, slow = result.arms
    assert (fallen.status, fallen.collapsed, slow.status, result.best) == ("stopped", True, "finished", slow.name)
    assert fallen.best_step <= 23 < fallen.ledger.steps < 54 and f"step {fallen.best_step}," in fallen.status_in_words


def test_a_name_to_keep_must_be_in_some_arms_name(store):
    with pytest.raises(UserError, match="'fast', which is in no arm's name"):
        prepare(store, sweep(1, "budget.keep=fast"))


def test_plan_prices_hours_from_a_stated_utilisation_and_then_from_the_store(store):
    study = sweep(1e9, "prices={gpu_hour: 3, peak_flops_per_second: 1e9, utilisation: [0.1, 0.4]}")
    plan = plan_study(store, study)
    hours = plan.cost.flops / 1e9 / 3600
    assert (plan.cost.money.low, plan.cost.money.high) == pytest.approx((3 * hours / 0.4, 3 * hours / 0.1))
    assert "assumed 10% to 40%" in plan.cost_basis and "too little to choose" in plan.budget
    unlimited = study.model_copy(update={"budget": None})
    manifest = run_of(store, unlimited, max_tiers=1).manifest
    lines = [ArmHistory(store, arm.id).checkpoints() for arm in manifest.arms]
    timed = [b.ledger - a.ledger for line in lines for a, b in pairwise(line) if 2 * b.step > line[-1].step]
    again = Costs(store, manifest).throughput.cost([Flops(manifest.arms[0], 1, sum(each.flops for each in timed), 0)])
    assert again.device_hours.low < sum(each.device_hours for each in timed) < again.device_hours.high


@pytest.mark.parametrize("budget", [[], ["budget.money=1e6"]])
def test_devices_that_wait_for_a_fit_are_paid_for(store, monkeypatch, budget):
    clock, waited = time.monotonic, []
    monkeypatch.setattr(sharing, "time", SimpleNamespace(monotonic=lambda: clock() + sum(waited)))
    monkeypatch.setattr(runner, "store_forecast", lambda *_: waited.append(3600))
    run = run_of(store, small_study("prices.gpu_hour=2", "tiers.budgets=[6]", "checkpoints.per_doubling=4", *budget))
    spending = analyse_study(store, run.manifest).spending
    assert waited == [3600] and spending.money == pytest.approx(2 * run.device_hours) and spending.money > 2


def test_a_budget_in_money_needs_the_price_of_each_judge():
    judged = [
        "grading.judges={url: 'http://127.0.0.1:1/v1', model: m, rubric: r}",
        "prices.gpu_hour=2",
        "budget.money=5",
    ]
    with pytest.raises(UserError, match="Set its input_price and output_price"):
        small_study(*judged)
    assert small_study(*judged, "grading.judges.input_price=0").budget.money == 5
