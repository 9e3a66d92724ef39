from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlscale
from rlscale.cli.main import main
from rlscale.components.results.reading import analyse_study
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.sizes import ModelSize, across_sizes, fit_law, score_of_size, untrained_sizes
from rlscale.components.study.planning.plan import plan_study
from support import climb, small_study, write_curve

STEPS = np.linspace(0, 1000, 21)


def truth(size, steps, most=0.3, half=5e9):
    """Tan et al.'s law, in which a larger model starts higher and gains faster."""
    return 1 - 0.8 * (size / 1e9) ** -0.1 * (1 + steps / 20) ** -(most / (1 + half / size))


def family(rng, sizes=(1e9, 2e9, 4e9), **law):
    def scores(size):
        return truth(size, STEPS, **law) + rng.normal(0, 0.01) + rng.normal(0, 0.005, len(STEPS))

    return [ModelSize(f"{size:g}", size, size, Curve(STEPS, scores(size))) for size in sizes]


@pytest.mark.parametrize("seed", range(6))
def test_the_next_size_is_forecast_within_its_interval(seed):
    rng = np.random.default_rng(seed)
    law = {"most": rng.uniform(0.1, 0.4), "half": rng.uniform(1e9, 2e10)}
    fitted = fit_law(family(rng, **law))
    asked = [(8e9, STEPS[-1:]), (3e10, STEPS[-1:]), (8e9, 9 * STEPS[-1:])]
    [near], [far], [longer] = (fitted.predict(ModelSize("new", size, size), steps) for size, steps in asked)
    assert near.low < truth(8e9, 1000, **law) < near.high < near.low + 0.3
    assert min(far.score - far.low, longer.score - longer.low) > near.score - near.low


def test_forecasts_do_not_run_high_on_tasks_that_end_below_1():
    rng, errors = np.random.default_rng(0), []
    for limit in (0.7, 0.8, 0.9):
        law = {"most": rng.uniform(0.8, 1.5), "half": 3e9}
        runs = [replace(run, curve=Curve(STEPS, limit * run.curve.score)) for run in family(rng, **law)]
        errors.append(
            fit_law(runs).predict(ModelSize("new", 3.2e10, 1), STEPS[-1:])[0].score - limit * truth(3.2e10, 1000, **law)
        )
    assert abs(np.mean(errors)) < 0.05


def test_the_best_size_grows_with_the_budget():
    rng = np.random.default_rng(0)

    def from_nothing(size):
        return Curve(STEPS, 1 - (1 + STEPS / 200) ** -(1 / (1 + 2e9 / size)) + rng.uniform(0, 0.002, len(STEPS)))

    sizes = [ModelSize(f"{size:g}", size, size, from_nothing(size)) for size in (1e9, 2e9, 4e9)]
    sizes += untrained_sizes(sizes, [8e9])
    small, large, untested = (across_sizes(sizes, "steps", None, budget) for budget in (2e10, 4e13, 1e14))
    assert (small.best, large.best, untested.best) == ("1e+09", "8e9 parameters", None)
    assert all(size.at_budget for size in large.sizes[2:]) and "the best size is unknown" in untested.answer


def test_two_sizes_give_no_law_and_say_so():
    first, second, third = family(np.random.default_rng(0))
    result = across_sizes([first, second, replace(third, parameters=second.parameters)], "steps", None, None)
    assert result.best is None and "needs 3" in result.answer and "from 2 sizes" in result.answer


def test_a_law_that_misses_the_trained_sizes_names_no_size_and_no_score():
    sizes = family(np.random.default_rng(0))
    sizes[1] = replace(sizes[1], curve=Curve(STEPS, sizes[1].curve.score + 0.4))
    result = across_sizes([*sizes, *untrained_sizes(sizes, [8e9])], "steps", None, None)
    assert (result.best, result.sizes) == (None, []) and result.answer.startswith("No law across sizes fits")


def test_a_trained_size_is_shown_at_the_score_that_it_had():
    sizes = family(np.random.default_rng(0))
    shown = across_sizes(sizes, "steps", None, None).sizes
    assert [each.forecast.score for each in shown] == [each.curve.score[-1] for each in sizes]


def test_logs_in_steps_and_in_flops_give_one_forecast(tmp_path, capsys):
    runs = family(np.random.default_rng(1))
    steps = [write_curve(tmp_path / f"s{n}.csv", run.curve) for n, run in enumerate(runs)]
    flops = [
        write_curve(tmp_path / f"f{n}.csv", Curve(STEPS * run.cost, run.curve.score)) for n, run in enumerate(runs)
    ]
    for path in flops:
        path.write_text(path.read_text().replace("compute", "flops"))
    one, other = (rlscale.compare(logs, sizes=[1e9, 2e9, 4e9], new_sizes=[8e9]).sizes[0] for logs in (steps, flops))
    assert one.sizes[-1].forecast.score == pytest.approx(other.sizes[-1].forecast.score, abs=1e-4)
    assert main(["compare", *map(str, steps), "--sizes", "1e9", "2e9", "--new-sizes", "8e9"]) == 2
    assert "for each of the 3 runs" in capsys.readouterr().err


def test_a_new_size_is_forecast_before_it_trains_and_checked_after(store):
    def study(widths):
        # At the preset's rate, one width takes off before the others, and no law is given for so poor a fit.
        slow = ["recipes.lr=3e-4", "tiers.budgets=[6]", "checkpoints.per_doubling=3"]
        # Nor is one given if the scores are noisy.
        exact = ["environments.held_out=192", "suites.samples=8"]
        return small_study(f"grid.models.scratch.width={widths}", *slow, *exact)

    climb(store, study([32, 64, 96]))
    [planned] = plan_study(store, study([32, 64, 96, 128])).sizes
    assert [each.trained for each in planned.sizes] == [True, True, True, False], planned.answer
    result = analyse_study(store, climb(store, study([32, 64, 96, 128])))
    [check] = result.sizes[0].checks
    assert (check.arm, check.score) == (result.arms[3].name, result.arms[3].curve[-1].score)
    assert check.forecast.score == pytest.approx(planned.sizes[3].forecast.score, abs=0.005)


def test_a_size_that_the_budget_takes_past_the_tested_reach_is_unknown():
    sizes = family(np.random.default_rng(0))
    result = across_sizes(sizes, "steps", None, 15 * STEPS[-1] * sizes[0].cost)
    assert [each.at_budget is None for each in result.sizes] == [True, False, False]
    assert result.best != sizes[0].name and f"leaves out {sizes[0].name}" in result.answer
    far = across_sizes([*sizes, *untrained_sizes(sizes, [8e9])], "steps", 100 * STEPS[-1], None)
    assert far.best is None and not any(each.forecast for each in far.sizes) and "is unknown" in far.answer


@given(st.lists(st.floats(0, 1), min_size=3, max_size=6), st.floats(1, 1000))
def test_a_larger_size_starts_from_the_largest_and_stays_under_the_limit(scores, times):
    sizes = [2.0**n for n in range(len(scores))]
    assert score_of_size(sizes[-1], sizes, scores) == scores[-1]
    assert scores[-1] - 1e-9 <= score_of_size(times * sizes[-1], sizes, scores) <= (1 + max(scores)) / 2 + 1e-9


def test_a_size_between_two_is_between_their_scores_and_one_below_all_is_unknown():
    sizes = family(np.random.default_rng(0))
    below, small, between, middle, _ = across_sizes(
        [*sizes, *untrained_sizes(sizes, [5e8, 1.4e9])], "steps", None, None
    ).sizes
    assert below.forecast is None and small.forecast.score < between.forecast.score < middle.forecast.score
