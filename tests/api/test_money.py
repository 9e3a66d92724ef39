"""Prices, budgets and comparisons at equal cost, for logs."""

import json
import re

import numpy as np
import pytest

import rlscale
from rlscale.cli.main import main
from rlscale.components.scaling.measure import Cost, dollars

STEPS = np.arange(5, 105, 5)


def log(ceiling=0.7, midpoint=80, steps=STEPS, **columns):
    noise = np.random.default_rng(int(100 * ceiling)).normal(0, 0.004, len(steps))
    return {"step": steps, "accuracy": 0.2 + (ceiling - 0.2) / (1 + (midpoint / steps) ** 1.5) + noise, **columns}


def written(folder, **logs):
    folder.mkdir()
    for name, columns in logs.items():
        table = np.column_stack(list(columns.values()))
        np.savetxt(folder / f"{name}.csv", table, delimiter=",", header=",".join(columns), comments="")
    return str(folder)


@pytest.mark.parametrize(
    "rates",
    [{"gpu_hour": 2.5, "devices": 8}, {"million_tokens": 4}, {"cost_per_unit": 2}],
    ids=lambda rates: next(iter(rates)),
)
def test_seconds_tokens_and_steps_each_price_a_forecast_and_a_target(rates):
    result = rlscale.fit(log(_runtime=360 * STEPS, num_tokens=500_000 * STEPS), at=[300], target=0.55, **rates)
    assert (result.money, result.forecast[0].money) == pytest.approx((200, 600))
    assert result.target.money.value == pytest.approx(2 * result.target.compute.value)
    assert "costs $400, on top of the $200 so far" in result.headline()


def test_steps_to_come_are_priced_as_the_latest_and_not_as_the_mean():
    seconds = np.cumsum(np.where(STEPS <= 50, 500, 1500))
    result = rlscale.fit(log(_runtime=seconds), at=[200], gpu_hour=3.6, devices=1)
    assert (result.money, result.forecast[0].money) == pytest.approx((20, 50))


def test_a_cost_and_what_it_buys_undo_each_other():
    rng = np.random.default_rng(0)
    for _ in range(50):
        compute, money = np.cumsum(np.pad(rng.uniform(0.1, 9, (2, 12)), ((0, 0), (1, 0))), axis=1)
        cost, wanted = Cost(compute, money), rng.uniform(0, 10 * compute[-1], 20)
        assert cost.buys(cost.of(wanted)) == pytest.approx(wanted)


def test_dollars_keep_their_digits():
    assert [dollars(each) for each in (0, 0.00123, 0.5, 12, 1234567.8)] == [
        "$0",
        "$0.0012",
        "$0.50",
        "$12.00",
        "$1,234,568",
    ]


def test_a_run_that_is_ahead_for_a_step_is_behind_for_a_dollar():
    runs, prices = {"dear": log(midpoint=110), "cheap": log(midpoint=160, steps=4 * STEPS)}, {"dear": 4, "cheap": 1}
    by_cost = rlscale.compare(runs, cost_per_unit=prices)
    assert by_cost.leader == "cheap" and "at equal cost." in by_cost.brief.scope
    assert [(each.money, each.at) for each in by_cost.entries] == [(400, 200), (400, 800)]
    assert by_cost.pairs[0].multiplier.value < 0.6 and "times the cost" in by_cost.pairs[0].answer
    assert rlscale.compare(runs, cost_per_unit=prices, at="$800") == by_cost
    by_step = rlscale.compare(runs, cost_per_unit=prices, at=100)
    assert (
        by_step.leader == "dear"
        and "not at equal cost: by step 100, a run costs from $100 to $400" in by_step.brief.scope
    )


def test_without_a_price_steps_are_not_called_compute(tmp_path, capsys):
    folder = written(tmp_path / "runs", quick=log(midpoint=30), slow=log(0.9), flat=log(0.22))
    assert main(["compare", folder]) == 0
    short = capsys.readouterr().out
    assert main(["compare", folder, "--pairs"]) == 0
    whole = capsys.readouterr().out
    assert "at equal steps, whatever a step costs in each" in short and "times the steps" in whole
    assert "ends higher" in whole and "ends higher" not in short and "compute" not in whole.lower()


@pytest.mark.parametrize("seed", range(4))
def test_a_plan_never_passes_its_budget_and_its_figures_add_up(seed):
    rng = np.random.default_rng(seed)
    runs = {f"run{n}": log(rng.uniform(0.3, 0.9), rng.uniform(30, 200), STEPS[: rng.integers(4, 21)]) for n in range(5)}
    prices, budget = {name: rng.uniform(1, 5) for name in runs}, 10 ** rng.uniform(1.5, 3.5)
    result = rlscale.compare(runs, cost_per_unit=prices, budget=budget, at=200 if seed % 2 else None)
    costs = [prices[each.name] * (each.until - each.compute) for each in result.entries]
    assert result.planned == pytest.approx(sum(costs)) and 0 < result.planned <= budget
    assert [each.action == "continue" for each in result.entries] == [cost > 0 for cost in costs]
    assert all(each.until == round(each.until) for each in result.entries)


def test_a_larger_budget_keeps_more_runs_and_seeds_are_each_paid_for():
    runs = {f"run{n}": log(0.66 + n / 100) for n in range(5)}
    small, large = (rlscale.compare(runs, budget=budget, at=400) for budget in (320, 1500))
    assert sum(each.until > 100 for each in small.entries) < sum(each.until > 100 for each in large.entries)
    seeded = rlscale.compare({"a": [log(0.8), log(0.82)], "b": log(0.3)}, cost_per_unit=1, at=200)
    assert [(each.money, each.planned) for each in seeded.entries] == [(200, 200), (100, 0)] and seeded.saved == 100


def test_the_command_line_prices_runs_by_name(tmp_path, capsys):
    folder = written(tmp_path / "runs", big=log(_runtime=36 * STEPS), small=log(0.6, _runtime=36 * STEPS))
    flags = ["--gpu-hour", "2", "--devices", "8", "--devices", "big=32", "--budget", "50", "--json"]
    assert main(["compare", folder, *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [each["money"] for each in result["entries"]] == pytest.approx([64, 16]) and result["planned"] <= 50


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_hour": 2}, "needs the number of devices"),
        ({"devices": 8}, "needs the price"),
        ({"million_tokens": 2}, "no count of tokens"),
        ({"cost_per_unit": {"a": 1}}, "b has no price"),
        ({"cost_per_unit": {"c": 1}}, "which no run has"),
        ({"cost_per_unit": ["1", "2"]}, "two values for all runs"),
        ({"cost_per_unit": 1, "gpu_hour": 2, "devices": 1}, "priced by both"),
        ({"cost_per_unit": ["1,5"]}, "takes a number above 0"),
        ({"cost_per_unit": float("nan")}, "takes a number above 0"),
        ({"at": "$1,000"}, "need a price"),
        ({"at": "$1", "cost_per_unit": 1}, "had cost $5.00 by its first score"),
        ({"budget": -1}, "buys nothing"),
        ({"ceiling": 0.3}, "a: The run is above the ceiling"),
        ({"ceiling": 80}, "ceiling 80 is not a fraction"),
        ({"report": "runs.csv"}, "End its name in .html"),
    ],
)
def test_a_price_that_cannot_be_right_is_refused(options, message):
    with pytest.raises(rlscale.UserError, match=re.escape(message)):
        rlscale.compare({"a": log(_runtime=STEPS), "b": log(0.6, _runtime=STEPS)}, **options)


def test_nothing_is_said_past_the_tested_reach():
    near, far = rlscale.fit(log(), at=[1000, 2000], cost_per_unit=1).forecast
    assert near.score and (far.score, far.low, far.collapse_risk, far.money) == (None, None, None, 2000)
    runs = {"long": log(), "short": log(0.3, steps=STEPS // 5)}
    short = rlscale.compare(runs, at=500).entries[1]
    assert (short.forecast, short.probability_best, short.action) == (None, None, "continue")
    beyond = rlscale.compare(runs, at=5000)
    assert "are unknown" in beyond.advice and {each.action for each in beyond.entries} == {None}


def test_a_known_ceiling_bounds_every_forecast():
    runs = {"a": log(0.9), "b": log(0.8)}
    assert rlscale.fit(runs["a"]).forecast[1].high > 0.7 >= rlscale.fit(runs["a"], ceiling=0.7).forecast[1].high
    assert max(each.forecast.high for each in rlscale.compare(runs, at=900, ceiling=0.7).entries) <= 0.7


def test_results_show_themselves_in_python():
    result = rlscale.compare({"<b>a</b>": log(), "b": log(0.3)}, cost_per_unit=2)
    frame = result.to_frame().set_index("name")
    assert frame.loc["b", "action"] == "stop" and frame["planned"].sum() == result.planned == 200
    assert len(repr(result)) < 700 and "<b>" not in result._repr_html_()
    assert result.plot().axes[0].get_xlabel() == "Cost of a run ($)"
    assert rlscale.fit(log(), at=[200, 9000]).to_frame()["score"].isna().tolist() == [False, True]


def test_runs_that_have_levelled_off_are_not_sold_as_worth_more_money():
    level, rising = ({"a": log(0.7, midpoint), "b": log(0.6, midpoint)} for midpoint in (2, 80))
    assert "consider stopping them all, and taking a as it is" in rlscale.compare(level, cost_per_unit=1).advice
    assert "stopping them all" not in rlscale.compare(rising, cost_per_unit=1).advice
