import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import rlscale
from rlscale.components.scaling.advice import advise, approach
from rlscale.components.scaling.backtest import grade_forecasts
from rlscale.components.scaling.curve import Curve, mean_of_seeds
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.forecast import Forecaster, Mixture
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.sigmoid import Sigmoid
from rlscale.components.scaling.trend import Trend
from support import simulated_curve, write_curve

STEPS = np.arange(40.0) * 10


def forecast(curve, at):
    return Forecaster(Trend(curve)).predict(np.asarray(at, dtype=float))


def noisy(levels, seed=0):
    return Curve(STEPS, np.clip(levels + np.random.default_rng(seed).normal(0, 0.006, len(STEPS)), 0, 1))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("unit", [1, 1e20, 3.7e-9])
def test_the_unit_of_compute_changes_no_forecast(seed, unit):
    curve = simulated_curve(np.random.default_rng(seed), end=1500 * (seed + 1), points=12 + 40 * seed, samples=500)
    at = curve.compute[-1] * np.array([0.5, 2, 10])
    assert forecast(Curve(curve.compute * unit, curve.score), at * unit) == forecast(curve, at)


@pytest.mark.parametrize("seed", range(5))
def test_a_mixtures_quantiles_are_those_of_draws_from_its_parts(seed):
    rng = np.random.default_rng(seed)
    weight, centre, (below, above) = rng.dirichlet(np.ones(4)), rng.random(4), rng.uniform(0.02, 0.3, (2, 4))
    part, t = rng.choice(4, 200_000, p=weight), rng.standard_t(4, 200_000) / stats.t.ppf(0.95, 4)
    draws = np.clip(centre[part] + t * np.where(t < 0, below[part], above[part]), 0, 1)
    [found] = Mixture(weight[None], centre[None], below[None], above[None]).quantiles([0.05, 0.5, 0.95])
    assert found == pytest.approx(np.quantile(draws, [0.05, 0.5, 0.95]), abs=0.01)


def test_intervals_widen_with_the_reach_and_a_studys_include_the_noise_of_one_evaluation():
    curve, at = simulated_curve(np.random.default_rng(0), samples=200), 10_000 * np.array([1, 2, 10, 100])
    of_a_study = replace(curve, sampling_error=np.full(len(curve), 0.035))
    levels, measured = ([e.high - e.low for e in forecast(each, at)] for each in (curve, of_a_study))
    assert np.all(np.diff(levels) > 0) and measured[0] > 1.5 * levels[0]


def test_the_risk_of_collapse_grows_with_what_a_run_has_lost():
    ends = [noisy(np.interp(STEPS, [0, 250, 390], [0.3, 0.6, end])) for end in (0.65, 0.5, 0.1)]
    past, now, later = np.transpose([Forecaster(Trend(c)).collapse_risk(np.array([200, 390, 800.0])) for c in ends])
    assert past.tolist() == [0, 0, 0] and now.tolist() == [0, 0, 1]
    assert later[0] < 0.1 < later[1] < 0.5 < later[2]


def test_a_late_window_gives_the_ceiling_and_an_early_one_says_that_it_cannot():
    rng = np.random.default_rng(1)
    late = [diagnose(simulated_curve(rng, end=4 * 2542)) for _ in range(10)]
    assert all(abs(each.ceiling.score - 0.61) < 0.02 and abs(each.sigmoid.ceiling - 0.61) < 0.02 for each in late)
    early = [diagnose(simulated_curve(rng, end=2542 / 2)) for _ in range(10)]
    assert all(each.ceiling is None and "ceiling_not_identified" in each.diagnoses for each in early)


def test_forecasts_cover_simulated_truths_and_the_trend_is_no_wider_than_that_needs():
    rng, at = np.random.default_rng(2), np.array([40_000.0])
    forecasts, trends, truths, last_scores = [], [], [], []
    for _ in range(20):
        shape = {"midpoint": rng.uniform(1000, 9000), "exponent": rng.uniform(1, 2.5), "ceiling": rng.uniform(0.5, 0.9)}
        trend = Trend(simulated_curve(rng, samples=2000, **shape))
        forecasts.append(Forecaster(trend).band(at)[:, 0])
        trends.append(np.quantile(trend.draws(at), [0.5, 0.05, 0.95]))
        truths.append(Sigmoid(start=0.3, **shape)(at)[0])
        last_scores.append(trend.curve.score[-1])
    error, coverage, _ = grade_forecasts(np.array(forecasts), np.array(truths)).mean(axis=0)
    assert coverage >= 0.85 and error < np.abs(np.subtract(truths, last_scores)).mean() / 2
    # The prior's range of ceilings would score 0.4. A forecast is wider than its trend, since real runs leave theirs.
    assert grade_forecasts(np.array(trends), np.array(truths))[:, 2].mean() < 0.33


def test_the_compute_for_a_target(tmp_path):
    path = write_curve(tmp_path / "c.csv", simulated_curve(np.random.default_rng(3)))
    halfway, beyond = (rlscale.fit(path, target=score).target for score in (0.455, 0.95))
    assert halfway.probability > 0.99 and halfway.compute.value == pytest.approx(2542, rel=0.05)
    assert beyond.compute.value is None and beyond.probability < 0.1


@pytest.mark.parametrize("blip", [0, 0.002])
def test_a_run_that_has_never_scored_gets_no_gain_and_no_chance_of_a_target(tmp_path, blip):
    path = write_curve(tmp_path / "c.csv", Curve(STEPS, blip * (STEPS == 200)))
    result = rlscale.fit(path, target=0.1)
    assert (result.target.probability, result.target.compute.low) == (0, None)
    assert "takes 200 points. The run has never scored" in result.advice.reason
    assert not result.target.has_ground and result.collapse_risk == 0
    assert "never scored" in result.warnings[0] and all(each.score < 0.01 and each.low == 0 for each in result.forecast)


def test_nothing_is_said_of_a_target_past_the_tested_reach():
    diagnosed = diagnose(noisy(np.interp(STEPS, [0, 60], [0.2, 0.5])))
    target = approach(diagnosed, 0.9).summary()
    assert target.within == pytest.approx(3900) and target.compute.value is None
    near, far = (advise(diagnosed, 0.9, horizon) for horizon in (4000, 60_000))
    assert "target_out_of_reach" in near.alerts and near.target_probability < 0.1
    assert (far.action, far.target_probability) == ("continue", None) and "By 60,000 it is unknown" in far.reason


@pytest.mark.parametrize("top", [1, 0.8])
@pytest.mark.parametrize("levels", [(0.1, 0.3, 0.8), (0.5, 1, 1)])
def test_a_forecasts_middle_is_never_the_top(top, levels):
    steps = np.arange(0.0, 61, 10)
    curve = Curve(steps, top * np.interp(steps, [0, 30, 60], levels), ceiling=None if top == 1 else top)
    full = RelatedRun("full", Curve(STEPS, top * np.interp(STEPS, [0, 30, 60, 90], [*levels, 1])))
    alone, with_related = (Forecaster(Trend(curve), each).predict(np.array([180.0]))[0] for each in ([], [full]))
    assert alone.score < (0.98 if levels[-1] < 1 else 0.999) * top and with_related.score < 0.999 * top


def test_a_known_ceiling_bounds_the_forecast_the_fits_and_a_target():
    curve, at = noisy(np.interp(STEPS, [0, 390], [0.2, 0.55])), np.array([780, 3900.0])
    free, bound = diagnose(curve), diagnose(mean_of_seeds([replace(curve, ceiling=0.6)] * 2))
    assert free.forecaster.predict(at)[1].score > 0.7 and free.sigmoid.ceiling > 0.7
    assert all(0.5 < each.score <= each.high <= 0.6 for each in bound.forecaster.predict(at))
    assert bound.forecaster.trend.ceiling.high <= 0.6 and bound.sigmoid.ceiling <= 0.6
    above = approach(bound, 0.65).summary()
    assert above.probability == 0 and above.has_ground and approach(free, 0.65).summary().probability > 0.5
    assert "above the ceiling of 0.6" in advise(bound, 0.65).alerts["target_out_of_reach"]


def test_only_a_curve_that_is_clearly_above_a_known_ceiling_is_refused():
    curve = noisy(np.interp(STEPS, [0, 100], [0.2, 0.6]))
    assert curve.score.max() > 0.605 and diagnose(replace(curve, ceiling=0.6)).ceiling.high == 0.6
    with pytest.raises(rlscale.UserError, match=r"above the ceiling of 0.55: its level was 0.6"):
        diagnose(replace(curve, ceiling=0.55))


@pytest.mark.parametrize(
    ("levels", "options", "action", "reason"),
    [
        ([0.2, 0.3, 0.5], {}, "continue", "Doubling the compute to 780"),
        ([0.2, 0.6, 0.6], {}, "continue", "have not lasted long enough. Doubling the compute to 780"),
        ([0.2, 0.6, 0.6, 0.6], {}, "stop", "Doubling the compute to 780"),
        ([0.2, 0.6, 0.1], {}, "stop", "collapsed"),
        ([0.2, 0.3, 0.5], {"target": 0.6}, "continue", "reaching 0.6 by 3,900"),
        ([0.2, 0.3, 0.5], {"target": 0.8, "at": [450]}, "stop", "reaching 0.8 by 450"),
        ([0.2, 0.3, 0.5], {"target": 0.4}, "stop", "already reached 0.4"),
        ([0.2, 0.6, 0.6, 0.6], {"target": 0.9}, "stop", "reaching 0.9"),
    ],
)
def test_the_advice_and_its_reason(tmp_path, levels, options, action, reason):
    corners = [0, 120, 390] if len(levels) == 3 else [0, 40, 120, 390]
    path = write_curve(tmp_path / "c.csv", noisy(np.interp(STEPS, corners, levels)))
    advice = rlscale.fit(path, **options).advice
    assert advice.action == action and reason in advice.reason


def test_too_few_points_give_no_numbers_and_no_reason_to_stop(tmp_path):
    result = rlscale.fit(write_curve(tmp_path / "c.csv", Curve(STEPS[:3], STEPS[:3] / 100)), target=0.5)
    assert (result.advice.action, result.collapse_risk, result.forecast) == ("continue", None, [])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(8))
def test_any_curves_give_ordered_finite_numbers(tmp_path, seed):
    rng, paths, ends = np.random.default_rng(seed), [], []
    for name in "ab":
        points = rng.choice([6, 7, 15, 120])
        compute = np.cumsum(rng.lognormal(0, rng.choice([0, 1, 5]), points)) + rng.choice([0, 1e4])
        compute -= compute[0] * rng.integers(2)
        score = [
            rng.random(points),
            rng.random(points) < 0.2,
            np.full(points, rng.integers(2)),
            np.sort(rng.random(points)),
        ]
        paths.append(write_curve(tmp_path / f"{name}.csv", Curve(compute, 1.0 * score[rng.integers(4)])))
        ends.append(compute[-1])
    fit = rlscale.fit(paths[0], at=[ends[0], 1e6 * ends[0]], target=rng.random(), related=paths[1:])
    comparison = rlscale.compare(paths, at=3 * max(ends), target=rng.random())
    known = [each for each in fit.forecast if each.compute < 10.5 * fit.last.compute]
    assert all(0 <= f.low <= f.score <= f.high <= 1 and 0 <= f.collapse_risk <= 1 for f in known)
    assert sum(entry.probability_best for entry in comparison.entries if entry.forecast) == pytest.approx(1)
    assert "continue" in [entry.action for entry in comparison.entries]
    assert json.dumps([fit.model_dump(), comparison.model_dump()], allow_nan=False)
