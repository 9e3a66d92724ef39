from dataclasses import replace

import numpy as np

from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.level import has_surely_collapsed
from support import simulated_curve


def test_a_stage_to_come_widens_only_what_lies_past_it_and_leaves_the_ceiling_open():
    curve = simulated_curve(np.random.default_rng(0), midpoint=1000)
    plain, staged = diagnose(curve), diagnose(replace(curve, stages=(15_000,)))
    before, after = (each.forecaster.predict(np.array([14_000, 30_000])) for each in (plain, staged))
    assert before[0] == after[0] and after[1].low < before[1].low and after[1].high > before[1].high + 0.02
    assert plain.ceiling and staged.ceiling is None and "staged" in staged.diagnoses


def test_a_stage_with_enough_points_is_fitted_alone():
    rng, compute = np.random.default_rng(0), np.linspace(100, 4000, 40)
    level = 0.4 * -np.expm1(-compute / 300) + 0.3 * -np.expm1(-np.maximum(compute - 2500, 0) / 200)
    curve = Curve(compute, level + rng.normal(0, 0.005, 40))
    staged = diagnose(replace(curve, stages=(2500,)))
    errors = [abs(each.forecaster.predict(np.array([16_000]))[0].score - 0.7) for each in (staged, diagnose(curve))]
    assert errors[0] < min(0.05, errors[1] / 2) and staged.rose and "staged" not in staged.diagnoses


def test_a_collapse_is_sure_only_once_it_has_lasted():
    climb = [0.1, 0.2, 0.3, 0.4, 0.45, 0.5, 0.5, 0.51]
    ends = ([], [0.05], [0.05, 0.05], [0.05, 0.05, 0.5], [0.05, 0.05, 0.05])
    curves = [Curve(np.arange(1.0, 9 + len(end)), np.array(climb + end)) for end in ends]
    assert list(map(has_surely_collapsed, curves)) == [False, False, False, False, True]
