import numpy as np
import pytest

import rlscale
from rlscale.components.scaling.backtest import grade_forecasts
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.forecast import Forecaster
from rlscale.components.scaling.sigmoid import Sigmoid
from support import simulated_curve, write_curve

STEPS = np.arange(40.0) * 10


def noisy(levels, seed=0):
    return Curve(STEPS, np.clip(levels + np.random.default_rng(seed).normal(0, 0.006, len(STEPS)), 0, 1))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("unit", [1, 1e20, 3.7e-9])
def test_the_unit_of_compute_changes_no_forecast(seed, unit):
    curve = simulated_curve(np.random.default_rng(seed), end=1500 * (seed + 1), points=12 + 40 * seed, samples=500)
    at = curve.compute[-1] * np.array([0.5, 2, 10])
    assert Forecaster(Curve(curve.compute * unit, curve.score)).predict(at * unit) == Forecaster(curve).predict(at)


def test_intervals_widen_with_the_reach_and_a_measurement_is_less_sure_than_the_level():
    forecaster = Forecaster(simulated_curve(np.random.default_rng(0), samples=200))
    at = 10_000 * np.array([1, 2, 10, 100])
    levels, measured = ([e.high - e.low for e in forecaster.predict(at, measured=m)] for m in (False, True))
    assert np.all(np.diff(levels) > 0) and measured[0] > 1.5 * levels[0]


def test_a_late_window_gives_the_ceiling_and_an_early_one_says_that_it_cannot():
    rng = np.random.default_rng(1)
    late = [diagnose(simulated_curve(rng, end=4 * 2542)) for _ in range(10)]
    assert all(abs(each.ceiling.score - 0.61) < 0.02 and abs(each.sigmoid.ceiling - 0.61) < 0.02 for each in late)
    early = [diagnose(simulated_curve(rng, end=2542 / 2)) for _ in range(10)]
    assert all(each.ceiling is None and "ceiling_not_identified" in each.diagnoses for each in early)


def test_intervals_cover_simulated_truths_and_are_no_wider_than_that_needs():
    rng = np.random.default_rng(2)
    forecasts, truths, last_scores = [], [], []
    for _ in range(20):
        shape = {"midpoint": rng.uniform(1000, 9000), "exponent": rng.uniform(1, 2.5), "ceiling": rng.uniform(0.5, 0.9)}
        curve = simulated_curve(rng, samples=2000, **shape)
        [level] = Forecaster(curve).predict(np.array([40_000.0]))
        forecasts.append([level.score, level.low, level.high])
        truths.append(Sigmoid(start=0.3, **shape)(np.array(40_000.0)))
        last_scores.append(curve.score[-1])
    error, coverage, interval_score = grade_forecasts(np.array(forecasts), np.array(truths)).mean(axis=0)
    # The prior's range of ceilings, given as every interval, would score 0.4.
    assert coverage >= 0.85 and interval_score < 0.33
    assert error < np.abs(np.subtract(truths, last_scores)).mean() / 2


@pytest.mark.parametrize(
    ("curve", "kind"),
    [
        (noisy(np.full(40, 0.4)), "no_gain"),
        (Curve(STEPS, np.zeros(40)), "no_gain"),
        (noisy(np.interp(STEPS, [0, 150, 390], [0.3, 0.6, 0.5])), "peaked"),
        (noisy(np.interp(STEPS, [0, 250, 320, 390], [0.3, 0.6, 0.6, 0.02])), "collapsed"),
        (Curve(STEPS[:5], STEPS[:5] / 100), "too_few_points"),
    ],
)
def test_a_curve_that_did_not_rise_gets_words_and_no_ceiling(curve, kind):
    diagnosed = diagnose(curve)
    assert list(diagnosed.diagnoses) == [kind] and diagnosed.ceiling is None and diagnosed.sigmoid is None


def test_a_missing_start_and_an_untested_reach_are_named(tmp_path):
    path = write_curve(tmp_path / "c.csv", Curve(STEPS + 400, noisy(0.4 + STEPS / 2000).score))
    assert "untested_reach" not in rlscale.fit(path, at=[7900]).diagnoses
    assert {"start_missing", "untested_reach"} <= set(rlscale.fit(path, at=[79_000]).diagnoses)


def test_the_compute_for_a_target(tmp_path):
    path = write_curve(tmp_path / "c.csv", simulated_curve(np.random.default_rng(3)))
    halfway, beyond = (rlscale.fit(path, target=score).target for score in (0.455, 0.95))
    assert halfway.probability == 1 and halfway.compute.value == pytest.approx(2542, rel=0.05)
    assert beyond.compute.value is None and beyond.probability < 0.1
