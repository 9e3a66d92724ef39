import numpy as np
import pytest

import rlscale
from rlscale.components.scaling.backtest import PROTOCOL_SHARES, Run, cases_of, grade_forecasts
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.logs.runs import read_runs
from rlscale.components.scaling.logs.series import Selection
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
