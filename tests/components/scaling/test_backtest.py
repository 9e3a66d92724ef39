from itertools import product
from pathlib import Path

import numpy as np
import pytest

import rlscale
from rlscale.components.scaling.backtest import (
    ALL_SHARES,
    PROTOCOL_SHARES,
    Run,
    cases_of,
    family_weights,
    grade_forecasts,
)
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.logs.runs import read_runs
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.sweeps import BUDGETS, HALVINGS, Halving, Sweep, sweeps_of
from support import simulated_curve, write_curve


def test_the_interval_score_is_the_width_plus_twenty_times_the_miss():
    grades = grade_forecasts(np.array([[0.5, 0.4, 0.6]] * 3), np.array([0.55, 0.7, 0.35]))
    assert grades == pytest.approx(np.array([[0.05, 1, 0.2], [0.2, 0, 2.2], [0.15, 0, 1.2]]))


def test_a_case_shows_only_the_beginning_and_aims_at_the_last_tenth():
    steps = np.arange(21.0)
    [case] = cases_of([Run("r", "g", Curve(steps, steps / 40))], [0.1, 0.5])
    assert (case.shown.compute[-1], case.compute, case.truth) == (10, 19, pytest.approx(19 / 40))


def test_siblings_count_as_one_group(tmp_path):
    rng = np.random.default_rng(0)
    for name in "abc":
        write_curve(tmp_path / f"{name}.csv", simulated_curve(rng, points=14))
    alone = rlscale.backtest(tmp_path).protocol
    (tmp_path / "INDEX.csv").write_text("file,repository\na.csv,x\nb.csv,x\nc.csv,y\n")
    grouped = rlscale.backtest(tmp_path).protocol
    assert (alone.groups, grouped.groups) == (3, 2)
    assert alone.methods[1].error_difference.high < 0 and grouped.methods[1].error_difference.high is None


def test_the_public_curves_give_the_protocols_cases(public_data):
    cases = list(cases_of(read_runs(public_data / "curves", Selection())[0], PROTOCOL_SHARES))
    assert len(cases) == 67


def test_the_corpus_gives_its_cases_and_sweeps(public_data):
    runs = read_runs(public_data / "corpus", Selection())[0]
    cases = [list(cases_of(runs, [share])) for share in ALL_SHARES]
    assert [(len(each), sum(bool(c.related) for c in each)) for each in cases] == [(445, 306), (400, 272), (223, 129)]
    assert len({run.family for run in runs}) == 58 and len(sweeps_of(runs)) == 27


def test_a_family_weighs_the_square_root_of_its_cases():
    assert family_weights(["a"] * 4 + ["b"]) == pytest.approx([1 / 6] * 4 + [1 / 3])


def test_halving_loses_a_slow_starter_and_pays_for_each_run_until_it_stops():
    steps = np.arange(81.0)
    curves = [Curve(steps, np.full(81, level)) for level in (0.5, 0.4, 0.3)] + [Curve(steps, 0.9 * (steps > 30))]
    sweep, halving = Sweep("f", 80, curves), Halving(one_in=2, growth=2)
    # Cuts at a quarter and a half of the way cost (1/4 + 1/4 + 1/2 + 1) / 4.
    assert halving.outcome(sweep, 0.5) == pytest.approx((0.4, 0.5))
    assert halving.outcome(sweep, 0.75) == pytest.approx((0, 0.75))


@pytest.mark.parametrize("runs", [4, 7, 25])
def test_every_schedule_of_halving_spends_the_whole_budget(runs):
    steps = np.arange(11.0)
    sweep = Sweep("f", 10, [Curve(steps, steps / (10 + run)) for run in range(runs)])
    for halving, budget in product(HALVINGS, BUDGETS):
        assert halving.outcome(sweep, budget) == pytest.approx((0, budget))


def test_related_runs_and_sweeps_are_backtested_beside_their_baselines(tmp_path):
    steps, rng = np.arange(0.0, 401, 8), np.random.default_rng(0)
    for number, lift in enumerate([0, 0.01, 0.02, -0.2]):
        level = np.interp(steps, [0, 20, 220, 300], [0.3, 0.45 + lift, 0.46 + lift, 0.8 + lift])
        write_curve(tmp_path / f"{number}.csv", Curve(steps, level + rng.normal(0, 0.004, len(steps))))
    result = rlscale.backtest(tmp_path, related=True, sweeps=True, plot=tmp_path / "plots" / "regret.svg")
    errors = {skill.method: skill.error for skill in result.related[0].methods}
    assert max(errors["rlscale"], errors["borrowed gain"]) < 0.15 < 0.3 < errors["no change"]
    assert errors["rlscale, run alone"] == result.by_reach[0].methods[0].error
    *budgeted, unbudgeted = result.sweeps.methods
    assert [(each.budget, each.method == "rlscale") for each in budgeted] == list(product(BUDGETS, [True, False]))
    assert all(each.budget - 0.08 < each.compute <= each.budget + 1e-9 and each.regret < 0.021 for each in budgeted)
    assert unbudgeted.regret == 0 and unbudgeted.compute < 0.9
    assert Path(result.plot).read_text().count("Mean regret") == 1
    with pytest.raises(rlscale.UserError, match="Add --sweeps"):
        rlscale.backtest(tmp_path, plot="regret.png")

    (tmp_path / "INDEX.csv").write_text("file,family,group\n" + "".join(f"{n}.csv,f,{n // 2}\n" for n in range(4)))
    for flag in ("related", "sweeps"):
        with pytest.raises(rlscale.UserError, match=f"leave out --{flag}"):
            rlscale.backtest(tmp_path, **{flag: True})
