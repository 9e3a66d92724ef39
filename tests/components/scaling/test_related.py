import json
from dataclasses import replace

import numpy as np
import pytest

import rlscale
from rlscale.cli.main import main
from rlscale.components.scaling.curve import Curve, Miss
from rlscale.components.scaling.estimate import TAILS
from rlscale.components.scaling.forecast import Forecaster, ForecastSettings, forecast_mixture
from rlscale.components.scaling.misses import T_TAIL, factor_for
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.trend import Trend
from support import write_curve

# A plateau and then a second climb, which nothing in a run's own beginning foretells.
LATE_CLIMB = {0: 0.2, 60: 0.35, 300: 0.37, 500: 0.75, 1000: 0.8}
AT = np.array([800.0])


def run(levels, end=1000, speed=1.0, seed=0):
    steps = np.arange(0.0, end + 1, 5)
    level = np.interp(speed * steps, list(levels), list(levels.values()))
    return Curve(steps, level + np.random.default_rng(seed).normal(0, 0.005, len(steps)))


def forecaster(curve, **related):
    return Forecaster(Trend(curve), [RelatedRun(name, each) for name, each in related.items()])


def test_a_run_follows_the_related_run_that_it_matches():
    shown, other = run(LATE_CLIMB, 150), run({0: 0.2, 30: 0.5, 1000: 0.55}, seed=2)
    with_related = forecaster(shown, twin=run(LATE_CLIMB, seed=1), other=other)
    assert forecaster(shown).predict(AT)[0].score < 0.45
    assert with_related.predict(AT)[0].score == pytest.approx(0.78, abs=0.03)
    [leaned] = with_related.leaned_on(800)
    assert leaned.name == "twin" and leaned.weight > 0.6


def test_one_match_is_found_among_many_runs_that_do_not_match():
    strangers = {str(seed): run({0: 0.5 + seed / 30, 1000: 0.1}, seed=seed) for seed in range(1, 10)}
    found = forecaster(run(LATE_CLIMB, 150), twin=run(LATE_CLIMB, seed=1), **strangers)
    assert [each.name for each in found.leaned_on(800)] == ["twin"]
    assert found.predict(AT)[0].score == pytest.approx(0.78, abs=0.04)


@pytest.mark.parametrize("speed", [0.5, 2])
def test_a_related_run_may_be_faster_or_slower(speed):
    levels = {0: 0.2, 200: 0.6, 400: 0.62, 600: 0.9, 2000: 0.9}
    found = forecaster(run(levels, 200 / speed, speed), other=run(levels, 2000, seed=1))
    assert found.leaned_on(500 / speed)[0].speed == pytest.approx(speed, rel=0.15)


def test_runs_that_do_not_match_or_went_no_further_move_no_forecast():
    shown = run(LATE_CLIMB, 150)
    found = forecaster(shown, far=run({0: 0.7, 1000: 0.1}), short=run(LATE_CLIMB, 160, seed=1))
    assert found.band(AT)[0] == pytest.approx(forecaster(shown).band(AT)[0], abs=1e-3) and found.leaned_on(800) == []


def test_a_related_run_that_ended_early_gives_what_it_has():
    shown = run(LATE_CLIMB, 150)
    partial, whole = (forecaster(shown, twin=run(LATE_CLIMB, end, seed=1)).predict(AT)[0] for end in (400, 1000))
    assert 0.5 < partial.score < 0.65 < whole.score


def test_related_runs_move_the_risk_of_collapse_both_ways():
    shown, falling = run(LATE_CLIMB, 150), {0: 0.2, 60: 0.35, 300: 0.37, 400: 0.05}
    alone = forecaster(shown).collapse_risk(AT)
    safe, risky = (
        forecaster(shown, **{str(seed): run(levels, seed=seed) for seed in range(1, 7)}).collapse_risk(AT)
        for levels in (LATE_CLIMB, falling)
    )
    assert safe < 0.05 < alone < 0.3 < risky


def test_files_folders_and_the_run_itself_may_be_named(tmp_path, capsys):
    (tmp_path / "old").mkdir()
    own = write_curve(tmp_path / "old/own.csv", run(LATE_CLIMB, 150))
    short = write_curve(tmp_path / "short.csv", run(LATE_CLIMB, 100, seed=3))
    for seed in (1, 2):
        write_curve(tmp_path / f"old/{seed}.csv", run(LATE_CLIMB, seed=seed))
    assert main(["fit", str(own), "--related", str(tmp_path / "old"), str(short), "--at", "800", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert {each["name"] for each in result["leaned_on"]} == {"1.csv", "2.csv"}
    assert result["forecast"][0]["score"] == pytest.approx(0.78, abs=0.03)
    assert result["warnings"][-1].endswith("go past 180: short.csv.")


def test_one_run_of_a_file_learns_from_the_others_in_it(tmp_path):
    runs = {"new": run(LATE_CLIMB, 150), "old": run(LATE_CLIMB, seed=1)}
    rows = (
        f"{name},{x},{y}\n" for name, curve in runs.items() for x, y in zip(curve.compute, curve.score, strict=True)
    )
    (path := tmp_path / "runs.csv").write_text("run,step,accuracy\n" + "".join(rows))
    assert [each.name for each in rlscale.fit(path, where=["run=new"], related=[path]).leaned_on] == ["old"]
    # Cutting a run short must neither cut the others nor let it see its own future.
    cut = rlscale.fit(path, where=["run=old", "step<=100"], related=[path], at=[140])
    assert [each.name for each in cut.leaned_on] == ["new"]


def test_a_related_run_on_another_axis_is_refused_and_one_that_does_not_match_is_noted(tmp_path):
    own = write_curve(tmp_path / "own.csv", run(LATE_CLIMB, 150))
    other = write_curve(tmp_path / "other.csv", run({0: 0.8, 1000: 0.9}))
    assert "follows the run's own trend" in rlscale.fit(own, related=[other]).warnings[-1]
    other.write_text(other.read_text().replace("compute", "tokens"))
    with pytest.raises(rlscale.UserError, match="their units may too"):
        rlscale.fit(own, related=[other])


def calm_or_wild(wander, end, seed):
    """Make a run that climbs and then wanders by so much at step 300, up for an even seed and down for an odd one."""
    return run({0: 0.2, 60: 0.5, 300: 0.52, 400: 0.52 + wander * (-1) ** seed}, end, seed=seed)


def test_intervals_learn_their_width_from_related_runs_and_keep_their_middle():
    shown, at = calm_or_wild(0, 250, 0), np.array([250, 1000.0])
    for wander, (least, most) in [(0.005, (0.15, 0.6)), (0.3, (1.5, 4))]:
        found = forecaster(shown, **{str(seed): calm_or_wild(wander, 1000, seed) for seed in range(1, 7)})
        assert found.width.cases == 6 and least < found.width.factor < most
        usual = forecast_mixture(found.trend.signs(at), found.matches(at), ForecastSettings())
        (middle, low, high), (usual_middle, usual_low, usual_high) = found.band(at), usual.quantiles([0.5, *TAILS]).T
        now, later = (high - low) / (usual_high - usual_low)
        assert middle == pytest.approx(usual_middle, abs=1e-5) and now == pytest.approx(1, abs=0.01)
        assert later < 0.6 if most < 1 else later > 1.2


def test_a_run_that_has_fallen_is_not_narrowed_by_calm_ones():
    calm = {str(seed): calm_or_wild(0.005, 1000, seed) for seed in range(1, 7)}
    assert forecaster(run({0: 0.2, 60: 0.5, 150: 0.5, 250: 0.4}, 250), **calm).width.factor == 1


def test_a_related_run_is_fitted_once_in_any_unit(monkeypatch):
    shown, other = run(LATE_CLIMB, 150), run(LATE_CLIMB, seed=1)
    first, trend = forecaster(shown, other=other).width, Trend(shown.scaled(3e9))
    monkeypatch.delattr("rlscale.components.scaling.forecast.Trend")
    assert Forecaster(trend, [RelatedRun("again", other.scaled(3e9))]).width == first and first.cases == 1


def test_a_run_that_is_cut_short_forgets_the_misses_that_came_due_later():
    curve = replace(run(LATE_CLIMB, 200), misses=(Miss(50, 100, 0.1), Miss(100, 200, 5)))
    whole, cut = (forecaster(each).width for each in (curve, curve.up_to(150)))
    assert (whole.cases, cut.cases) == (2, 1) and whole.factor > 2 > cut.factor


@pytest.mark.parametrize("cases", [1, 4, 24])
def test_a_learned_interval_holds_nine_times_in_ten_over_labs(cases):
    rng = np.random.default_rng(cases)
    sizes = rng.lognormal(0, 0.5, (1500, 1)) * abs(rng.standard_t(4, (1500, cases + 1))) / T_TAIL
    assert np.mean([last <= factor_for(seen, 0.5) for *seen, last in sizes]) == pytest.approx(0.9, abs=0.025)
