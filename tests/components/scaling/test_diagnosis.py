from dataclasses import replace

import numpy as np
import pytest

import rlscale
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.level import find_fall, find_outliers, has_surely_collapsed
from support import write_curve


def through(levels, points=40, samples=6000, seed=0):
    """Sample a curve that runs straight between levels given by their share of the way."""
    share = np.linspace(0, 1, points)
    chance = np.interp(share, list(levels), list(levels.values()))
    return Curve(1000 * share, np.random.default_rng(seed).binomial(samples, chance) / samples)


def doubled(diagnosed):
    return diagnosed.forecaster.predict(np.array([2000.0]))[0].score


RISE = {0: 0.05, 0.2: 0.18, 0.5: 0.26, 1: 0.3}


@pytest.mark.parametrize(
    ("curve", "kind"),
    [
        (through({0: 0.4}), "no_gain"),
        (through({0: 0}), "no_gain"),
        (through({0: 0.3, 0.4: 0.6, 1: 0.5}), "peaked"),
        (through({0: 0.3, 0.6: 0.6, 0.8: 0.6, 1: 0.02}), "collapsed"),
        (through({0: 0.2, 0.45: 0.5, 0.5: 0}, points=10), "collapsed"),
        (through({0: 0.2, 0.49: 0.5, 0.5: 0}, points=60, samples=4), "collapsed"),
        (through({0: 0.3, 0.4: 0.7, 0.5: 0.05, 1: 0.15}), "collapsed"),
        (through(RISE, points=5), "too_few_points"),
    ],
)
def test_a_curve_that_did_not_rise_gets_words_and_no_ceiling(curve, kind):
    diagnosed = diagnose(curve)
    assert list(diagnosed.diagnoses) == [kind] and diagnosed.ceiling is None and diagnosed.sigmoid is None


def test_a_collapse_is_placed_where_it_happened():
    fall = find_fall(through({0: 0.2, 0.49: 0.5, 0.5: 0}, points=200, samples=4))
    assert fall.halfway_compute == pytest.approx(500, abs=50) and fall.low < 0.02


@pytest.mark.parametrize(("rate", "lucky"), [(0.55, 2), (0.55, 0), (0.02, 0)])
def test_noise_seldom_passes_for_a_fall_or_an_outlier(rate, lucky):
    curves = [through({0: rate}, points=60, samples=4, seed=seed) for seed in range(60)]
    for curve in curves:
        curve.score[:lucky] = 1
    assert sum(bool(find_fall(curve) or len(find_outliers(curve))) for curve in curves) <= 4


@pytest.mark.parametrize("points", [8, 25, 300])
@pytest.mark.parametrize(("where", "value"), [(-1, 0), (-4, 0), (-4, 1)])
def test_one_odd_point_is_named_and_left_out(points, where, value):
    curve = through(RISE, points)
    clean = diagnose(curve.without(np.array([points + where])))
    curve.score[where] = value
    diagnosed = diagnose(curve)
    assert diagnosed.rose and doubled(diagnosed) == pytest.approx(doubled(clean), abs=0.012)
    assert f"{value:.3f} at {curve.compute[where]:,.0f}" in diagnosed.diagnoses["outlier"]


@pytest.mark.parametrize(("low_points", "kind"), [(2, "peaked"), (3, "collapsed"), (6, "collapsed")])
def test_low_points_in_a_row_are_a_collapse_only_once_they_would_stop_the_run(low_points, kind):
    curve = through(RISE, 25)
    curve.score[-low_points:] = 0
    diagnosed = diagnose(curve)
    assert list(diagnosed.diagnoses) == [kind] and diagnosed.is_down
    assert has_surely_collapsed(curve) == (kind == "collapsed")


def test_a_last_score_near_zero_is_a_fall_where_it_is_known_to_be_no_failed_evaluation():
    logged = through(RISE, 14)
    logged.score[-1] = 0.001
    evaluated = diagnose(replace(logged, sampling_error=np.full(14, 0.006)))
    assert list(evaluated.diagnoses) == ["peaked"] and "to 0.001" in evaluated.diagnoses["peaked"]
    assert evaluated.is_down and not diagnose(logged).is_down


def test_a_run_that_has_been_flat_for_a_while_is_not_said_to_be_far_from_levelling_off():
    steps = np.array([0, 3, 4, 5, 6, 8, 10, 12, 15, 19, 24, 30, 38, 48, 60, 64], dtype=float)
    scores = np.interp(steps, [0, 19], [0.05, 0.35]) + np.random.default_rng(0).normal(0, 0.04, len(steps))
    diagnoses = diagnose(Curve(steps, scores.clip(0, 1), np.full(len(steps), 0.03))).diagnoses
    assert "the run has slowed" in diagnoses["ceiling_not_identified"]


@pytest.mark.parametrize("end", [0.32, 0.4, 0.43, 0.6])
def test_a_run_that_dipped_and_is_climbing_is_forecast_to_climb_on(end):
    diagnosed = diagnose(through({0: 0.4, 0.2: 0.2, 1: end}, points=20))
    assert "dipped" in diagnosed.diagnoses and diagnosed.rose and doubled(diagnosed) > end + 0.02


@pytest.mark.parametrize("end", [0.3, 0.7, 0.9, 0.98])
def test_a_straight_line_has_no_ceiling(end):
    diagnosed = diagnose(through({0: 0.1, 1: end}, points=16, samples=100_000))
    assert diagnosed.ceiling is None and "ceiling_not_identified" in diagnosed.diagnoses


def test_a_run_that_has_flattened_near_1_keeps_its_ceiling():
    assert diagnose(through({0: 0.2, 0.15: 0.8, 0.3: 0.95, 0.6: 0.98})).ceiling.score == pytest.approx(0.98, abs=0.02)


def test_a_missing_start_and_an_untested_reach_are_named(tmp_path):
    curve = through({0: 0.4, 1: 0.6})
    path = write_curve(tmp_path / "c.csv", Curve(curve.compute + 1000, curve.score))
    assert "untested_reach" not in rlscale.fit(path, at=[20_000]).diagnoses
    assert {"start_missing", "untested_reach"} <= set(rlscale.fit(path, at=[200_000]).diagnoses)
