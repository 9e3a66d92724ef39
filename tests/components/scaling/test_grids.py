from itertools import product

import numpy as np
import pytest

from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.html import render_report
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.grids import Cell, compare_settings
from rlscale.components.scaling.pairs import Entry
from support import climb, small_study

COMPUTE = 2.0 ** (np.arange(-16, 1) / 2)


def cells_of(rng, course, ends=None):
    """Make a grid of 3 x 4 noisy sigmoids. `course` gives a cell's ceiling and midpoint, and `ends` where it stops."""
    cells = []
    for a, b in product(range(3), range(4)):
        ceiling, midpoint = course(a, b)
        level = 0.2 + (ceiling + rng.normal(0, 0.02) - 0.2) / (1 + (midpoint / COMPUTE) ** 1.5)
        curve = Curve(COMPUTE, level + rng.normal(0, 0.01, len(COMPUTE))).up_to(ends(a, b) if ends else 1)
        cells.append(Cell(Entry(f"{a}-{b}", curve), {"a": a, "b": b}))
    return cells


def test_a_planted_value_is_named_and_hardly_any_where_there_is_none():
    rng = np.random.default_rng(0)
    found = [compare_settings(cells_of(rng, lambda a, _: (0.6 + 0.1 * (a == 1), 0.08))) for _ in range(20)]
    assert sum(planted.best == 1 for planted, _ in found) >= 18 and sum(flat.is_sure for _, flat in found) <= 2
    truth = 0.2 + 0.5 / (1 + 0.08**1.5)
    assert sum(planted.values[1].low < truth < planted.values[1].high for planted, _ in found) >= 16


def test_where_curves_cross_the_answer_says_where_the_best_changes():
    courses = {0: (0.55, 0.01), 1: (0.3, 0.1), 2: (0.9, 0.2)}
    setting, _ = compare_settings(cells_of(np.random.default_rng(0), lambda a, _: courses[a]))
    assert [each.best for each in setting.by_compute if each.compute != 0.25] == [0, 0, 0, 2, 2]
    assert "The best changes with compute: 0 from 0.0312 to" in setting.answer and setting.best == 2


def test_parked_arms_count_by_their_forecasts_and_not_by_where_they_stopped():
    def course(a, _):
        return 0.8, 0.3

    parked, _ = compare_settings(cells_of(np.random.default_rng(0), course, lambda a, _: 0.26 if a == 0 else 1))
    early, went_on, _ = parked.values
    assert not parked.is_sure and parked.compute == 1 and early.low < went_on.score < early.high
    assert early.high - early.low > 3 * (went_on.high - went_on.low)


def test_arms_are_compared_no_further_than_the_shortest_can_be_forecast():
    cells = cells_of(np.random.default_rng(0), lambda *_: (0.6, 0.01), lambda a, b: 0.0626 if a == b == 0 else 1)
    assert compare_settings(cells)[0].compute == pytest.approx(0.625)


def test_a_missing_cell_flatters_no_value_and_values_that_always_go_together_are_not_compared():
    cells = cells_of(np.random.default_rng(0), lambda _, b: (0.3 if b == 0 else 0.8, 0.02))
    scores = [each.score for each in compare_settings(cells[1:])[0].values]
    assert np.ptp(scores) < 0.04
    assert compare_settings([each for each in cells if each.values["a"] == each.values["b"]]) == []


def test_a_studys_grid_is_compared_over_its_recipes_in_the_json_the_answer_and_the_report(store):
    recipe = {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 1}
    recipes = [recipe | {"name": "one"}, recipe | {"name": "other", "advantage": "group_mean"}]
    settings = [f"recipes={recipes}", "tiers.budgets=[16]", "checkpoints.per_doubling=2", "suites.samples=8"]
    manifest = climb(store, small_study(*settings, "grid={recipes.lr: [1e-7, 3e-3], recipes.kl: [0]}"))
    result = analyse_study(store)
    [setting] = result.model_dump()["settings"]
    assert (setting["key"], setting["best"]) == ("recipes.lr", 3e-3), setting
    means = [np.mean([arm.curve[-1].score for arm in result.arms[first::2]]) for first in (0, 1)]
    assert [each["score"] for each in setting["values"]] == pytest.approx(means, abs=0.02)
    assert "the best recipes.lr is 0.003" in result.answer and setting["answer"] in render_report(
        store, manifest, result
    )
