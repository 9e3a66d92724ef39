from itertools import combinations

import numpy as np
import pytest

import rlscale
from rlscale.cli.main import main
from rlscale.components.scaling.compare import compare_entries
from rlscale.components.scaling.curve import Curve, mean_of_seeds
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD, Contender, Entry, compare_pair
from support import simulated_curve, write_curve


def recipe(name, rng, seeds=3, ceiling=0.61, **shape):
    runs = [simulated_curve(rng, ceiling=each, **shape) for each in rng.normal(ceiling, 0.01, seeds)]
    return Entry(name, mean_of_seeds(runs))


def contender(number, curve):
    return Contender(Entry(str(number), curve), diagnose(curve), number, DEFAULT_SEED_SPREAD)


@pytest.mark.parametrize(("seeds", "ceiling", "wins"), [(1, 0.61, (0,)), (3, 0.61, (0,)), (3, 0.75, (9, 10))])
def test_a_recipe_never_beats_its_equal_and_nearly_always_a_worse_one(seeds, ceiling, wins):
    rng = np.random.default_rng(seeds)
    pairs = [compare_entries([recipe("a", rng, seeds, ceiling), recipe("b", rng, seeds)]).pairs[0] for _ in range(10)]
    assert sum(pair.winner is not None for pair in pairs) in wins


def test_one_seed_each_earns_no_verdict_unless_seeds_are_known_to_agree():
    rng = np.random.default_rng(0)
    entries = [recipe("lucky", rng, 1, 0.9), recipe("unlucky", rng, 1, 0.6)]
    result = compare_entries(entries)
    [pair] = result.pairs
    assert pair.winner is None and "Of these runs lucky should end higher" in pair.answer
    assert 0.9 < pair.probability_a_higher < 0.975 and result.entries[0].probability_best < 0.975
    assert compare_entries(entries, seed_spread=0.005).pairs[0].winner == "lucky"
    assert [entry.action for entry in compare_entries(entries, at=11_000).entries] == ["continue", "stop"]


def test_seeds_that_disagree_leave_more_doubt_than_seeds_that_agree():
    rng = np.random.default_rng(0)
    low = recipe("low", rng, ceiling=0.45)
    close, apart = (
        Entry("high", mean_of_seeds([simulated_curve(rng, ceiling=0.65 + each) for each in (-gap, 0, gap)]))
        for gap in (0.01, 0.25)
    )
    assert [compare_entries([high, low]).pairs[0].winner for high in (close, apart)] == ["high", None]


def test_real_seeds_of_one_recipe_are_not_taken_for_different_recipes(public_data):
    logs = [public_data / f"corpus/yongshenglian_dapo-seed{seed}_val.csv" for seed in (7, 12, 13, 15)]
    curves = [Curve(*np.loadtxt(log, delimiter=",", skiprows=1, usecols=(0, 1)).T) for log in logs]
    pairs = [compare_pair(a, b) for a, b in combinations(map(contender, range(4), curves), 2)]
    assert all(pair.winner is None and 0.01 < pair.probability_a_higher < 0.99 for pair in pairs)


def test_a_faster_recipe_is_only_faster_in_either_order():
    rng = np.random.default_rng(0)
    entries = [recipe("quick", rng, midpoint=1271), recipe("slow", rng)]
    forward, backward = (compare_entries(order).pairs[0] for order in (entries, entries[::-1]))
    assert {(pair.verdict, pair.winner) for pair in (forward, backward)} == {("only faster", "quick")}
    assert (forward.multiplier.value, backward.multiplier.value) == pytest.approx((2, 0.5), rel=0.1)


def test_a_slow_recipe_with_a_higher_ceiling_overtakes_and_earns_the_next_tier():
    rng = np.random.default_rng(0)
    small, large = recipe("small", rng, midpoint=600, ceiling=0.5), recipe("large", rng, ceiling=0.7)
    result = compare_entries([small, large])
    [pair] = result.pairs
    assert (pair.verdict, pair.winner) == ("higher ceiling", "large") and pair.probability_a_higher < 0.01
    # 0.2 / (1 + (600 / C)^1.92) = 0.4 / (1 + (2542 / C)^1.92) at C = 2376.
    assert pair.crossing.value == pytest.approx(2376, rel=0.1)
    assert [span.name for span in result.frontier] == ["small", "large"]
    assert result.advice.startswith("Give the next tier to large")


def test_early_curves_cannot_tell():
    rng = np.random.default_rng(0)
    entries = [recipe("a", rng, ceiling=0.69, end=1200), recipe("b", rng, end=1200)]
    assert compare_entries(entries).pairs[0].verdict == "cannot tell yet"


def test_files_are_compared_with_a_folder_as_one_recipes_seeds(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "high").mkdir()
    for seed in range(3):
        write_curve(tmp_path / f"high/{seed}.csv", simulated_curve(rng, ceiling=0.75))
    low = write_curve(tmp_path / "low.csv", simulated_curve(rng))
    result = rlscale.compare([tmp_path / "high", low], seed_spread=0.005, plot=tmp_path / "plot.png")
    assert [entry.seeds for entry in result.entries] == [3, 1] and result.pairs[0].winner == "high"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    low.write_text(low.read_text().replace("compute", "step"))
    with pytest.raises(rlscale.UserError, match="their units may too"):
        rlscale.compare([tmp_path / "high", low])


def line(name, levels, end=1000, points=21):
    steps = np.linspace(0, end, points)
    level = np.interp(steps, list(levels), list(levels.values()))
    return Entry(name, Curve(steps, level + np.random.default_rng(len(name)).normal(0, 0.004, points)))


STEADY = {0: 0.2, 150: 0.42, 400: 0.48}


@pytest.mark.parametrize(("fallen_to", "winner"), [(0.1, "steady"), (0.6, None)])
def test_a_collapsed_run_never_wins(fallen_to, winner):
    entries = [line("fallen", {0: 0.2, 500: 0.95, 700: fallen_to}), line("steady", STEADY)]
    for order in (entries, entries[::-1]):
        [pair] = compare_entries(order, seed_spread=0.005).pairs
        assert pair.winner == winner and "fallen collapsed from a peak of 0.9" in pair.answer
    assert compare_entries(entries, at=2000).entries[0].action == ("stop" if winner else "continue")


def test_a_collapsed_run_has_no_forecast_or_chance(capsys):
    fallen, again = (line(name, {0: 0.2, 500: 0.9, 700: 0.1}) for name in ("fallen", "again"))
    result = compare_entries([fallen, line("steady", STEADY)], at=2000)
    shown = result.entries[0].model_dump(exclude_none=True, exclude_defaults=True)
    assert not {"forecast", "probability_best", "collapse_risk", "ceiling"} & set(shown) and result.leader == "steady"
    assert compare_entries([fallen, again]).advice == "None is forecast, since each has fallen."


def test_cannot_tell_gives_its_reason_and_no_chance_that_would_contradict_it():
    [pair] = compare_entries([line("high", {0: 0.2, 99: 0.9}), line("climbing", {0: 0.1, 1000: 0.3})], 0.005).pairs
    assert pair.verdict == "cannot tell yet" and "The ceiling of climbing is not identified" in pair.answer
    assert "chance" not in pair.answer
    [pair] = compare_entries([line("one", {0: 0.2, 1000: 0.9}), line("other", {0: 0.2, 99: 0.7})]).pairs
    assert pair.verdict == "cannot tell yet" and "chance" in pair.answer and "must be 97.5% sure" in pair.answer


def test_the_frontier_names_no_entry_for_less_than_its_first_checkpoint():
    result = compare_entries([line("dear", {0: 0.5, 300: 0.8}), line("cheap", {0: 0.1, 10: 0.2}, 20)])
    assert (result.frontier[0].name, result.frontier[0].start) == ("dear", 50)


def test_only_faster_needs_evidence_that_the_ceilings_are_alike():
    rng = np.random.default_rng(0)
    quick, slow = recipe("quick", rng, 1, 0.75, midpoint=1000), recipe("slow", rng, 1, 0.85, midpoint=9000)
    for entries in ([quick, slow], [line("steep", {0: 0.1, 1000: 0.9}), line("gentle", {0: 0.1, 1000: 0.6})]):
        [pair] = compare_entries(entries).pairs
        assert pair.verdict == "cannot tell yet" and pair.multiplier.value > 1.5


def rising(rng, ceiling, midpoint, exponent=2.0, noise=0.005, seeds=1):
    steps = np.linspace(0, 1000, 25)
    level = 0.15 + (ceiling - 0.15) * steps**exponent / (steps**exponent + midpoint**exponent)
    return mean_of_seeds([Curve(steps, level + rng.normal(0, noise, len(steps))) for _ in range(seeds)])


def beside_climbing_runs(count):
    rng = np.random.default_rng(0)
    level = contender(0, rising(rng, 0.7, 50))
    climbers = (rising(rng, 0.8, rng.uniform(350, 500), rng.uniform(1.2, 2.5), noise=0.03) for _ in range(count))
    return [compare_pair(level, contender(1, climber)).verdict for climber in climbers]


def test_a_run_that_is_climbing_to_a_higher_ceiling_is_never_called_only_slower():
    assert "only faster" not in beside_climbing_runs(24)


@pytest.mark.parametrize(("seeds", "speed"), [(1, 3), (3, 2)])
def test_runs_that_have_levelled_off_together_are_only_faster(seeds, speed):
    rng = np.random.default_rng(0)
    quick = contender(0, rising(rng, 0.7, 150 / speed, seeds=seeds))
    pairs = [compare_pair(quick, contender(1, rising(rng, 0.7, 150, seeds=seeds))) for _ in range(5)]
    assert {(pair.verdict, pair.winner) for pair in pairs} == {("only faster", "0")}


def test_a_slow_run_that_is_bending_towards_the_same_score_does_not_get_a_higher_ceiling():
    rng, steps = np.random.default_rng(0), np.linspace(0, 1000, 25)

    def saturating(half_life):
        level = 0.7 - 0.55 * 2 ** (-steps / half_life)
        return mean_of_seeds([Curve(steps, level + rng.normal(0, 0.01, len(steps))) for _ in range(10)])

    quick = contender(0, saturating(40))
    assert "higher ceiling" not in [compare_pair(quick, contender(1, saturating(n))).verdict for n in (140, 170, 200)]


@pytest.mark.parametrize("slow_rise", [80, 800])
def test_no_speed_ratio_is_given_for_a_rise_that_no_checkpoint_saw(slow_rise):
    entries = [line(name, {0: 0.2, rise: 0.6}, 2000) for name, rise in (("quick", 20), ("slow", slow_rise))]
    [pair] = compare_entries(entries).pairs
    assert pair.multiplier is None and "too far apart" in pair.answer


def test_the_frontier_never_names_an_entry_that_is_behind_everywhere():
    ahead, behind = line("ahead", {0: 0.2, 30: 0.6, 60: 0.7}, 100), line("behind", STEADY, 5000, 501)
    for order in ([ahead, behind], [behind, ahead]):
        assert [(span.name, span.end) for span in compare_entries(order).frontier] == [("ahead", 1000)]


def test_the_loser_is_stopped_and_a_slow_starter_that_is_climbing_goes_on():
    entries = [
        line("leader", {0: 0.2, 150: 0.55, 400: 0.6}),
        line("flat", {0: 0.2, 100: 0.25}),
        line("late starter", {0: 0.2, 400: 0.23, 1000: 0.45}),
        line("new", {0: 0.2}, 100, 3),
    ]
    result = compare_entries(entries, at=4000)
    assert [entry.action for entry in result.entries] == ["continue", "stop", "continue", "continue"]
    assert sum(entry.probability_best for entry in result.entries[:3]) == pytest.approx(1)
    assert "Stop flat." in result.advice and result.entries[3].forecast is None
    with pytest.raises(rlscale.UserError, match="Too few points"):
        compare_entries(entries[3:])


def test_who_reaches_a_target_first():
    entries = [line("quick", STEADY), line("climber", {0: 0.2, 1000: 0.6})]
    near, far, never = (compare_entries(entries, target=score) for score in (0.4, 0.65, 1))
    assert [each.first_to_target for each in (near, far)] == ["quick", "climber"]
    assert near.entries[0].probability_first > 0.99 and near.entries[1].target.compute.value == pytest.approx(500, 0.05)
    assert never.entries[0].target.probability < 0.05


def test_fit_and_compare_show_one_interval_for_a_run(tmp_path):
    paths = [
        write_curve(tmp_path / f"{n}.csv", line(n, {0: 0.2, 1000: top}).curve) for n, top in (("a", 0.5), ("b", 0.4))
    ]
    [alone] = rlscale.fit(paths[0], at=[3000]).forecast
    assert dict(rlscale.compare(paths, at=3000).entries[0].forecast).items() <= dict(alone).items()


@pytest.mark.parametrize(
    ("header", "y"),
    [("Step,a - val/acc,a - val/acc__MIN,b - val/acc,b - val/acc__MIN", y) for y in (None, "val/acc")]
    + [("step,a,b", None), ("run,step,accuracy", None)],
)
def test_one_file_of_several_runs_is_compared_as_those_runs(tmp_path, header, y):
    a, b = line("a", {0: 0.2, 150: 0.7, 400: 0.75}).curve, line("b", STEADY).curve
    points, copies = list(zip(a.compute, a.score, b.score, strict=True)), 1 + ("__MIN" in header)
    rows = [[x, *[one] * copies, *[other] * copies] for x, one, other in points]
    if header.startswith("run"):
        rows = [row for x, one, other in points for row in (["a", x, one], ["b", x, other])]
    (path := tmp_path / "runs.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    result = rlscale.compare([path], y=y)
    assert [entry.name for entry in result.entries] == ["a", "b"] and result.pairs[0].probability_a_higher > 0.9


def test_a_file_of_one_run_has_nothing_to_be_compared_with(tmp_path):
    with pytest.raises(rlscale.UserError, match="nothing to compare"):
        rlscale.compare([write_curve(tmp_path / "a.csv", line("a", STEADY).curve)])


def test_with_a_range_people_read_and_type_the_logs_units_and_json_has_both(tmp_path, capsys):
    curves = {"a": line("a", {0: 0.2, 150: 0.7, 400: 0.75}).curve, "b": line("b", STEADY).curve}
    paths = [str(write_curve(tmp_path / f"{n}.csv", Curve(c.compute, 20 * c.score - 10))) for n, c in curves.items()]
    fit = rlscale.fit(paths[0], score_range=(-10, 10), target=0.9)
    assert (fit.target.score, fit.in_log_units.target) == pytest.approx((0.545, 0.9)) and fit.target.probability > 0.99
    assert (fit.forecast[0].score, fit.in_log_units.forecast[0].score) == pytest.approx((0.75, 5), rel=0.05)
    for words in (["fit", paths[0]], ["compare", *paths, "--at", "2000"]):
        assert main([*words, "--range", "-10", "10", "--target", "4"]) == 0
        shown = capsys.readouterr().out
        assert f"{fit.in_log_units.forecast[0].score:.3f}" in shown and f"{fit.forecast[0].score:.3f}" not in shown
    with pytest.raises(rlscale.UserError, match=r"outside the range -10\.\.10"):
        rlscale.fit(paths[0], score_range=(-10, 10), target=11)


def test_a_files_runs_can_be_chosen_and_its_closing_total_is_no_run(tmp_path):
    rows = [
        f"{name},{step},{0.2 + step / 40 * (1 + len(name)) / 4}" for name in ("a", "bb", "ccc") for step in range(9)
    ]
    (path := tmp_path / "runs.csv").write_text("\n".join(["run,step,accuracy", *rows, "Total,108,9.5"]))
    result = rlscale.compare([path], where=["run!=bb"])
    assert [entry.name for entry in result.entries] == ["a", "ccc"] and "1 row left out" in result.warnings[0]


def test_beside_other_logs_a_file_of_one_run_keeps_its_name_and_one_of_two_is_split(tmp_path):
    rows = [(step, 0.2 + step / 20, 0.2 + step / 30) for step in range(9)]
    (tmp_path / "one.csv").write_text("Step,a - acc\n" + "".join(f"{x},{a}\n" for x, a, _ in rows))
    (tmp_path / "two.csv").write_text("Step,a - acc,b - acc\n" + "".join(f"{x},{a},{b}\n" for x, a, b in rows))
    entries = rlscale.compare([tmp_path / "one.csv", tmp_path / "two.csv"]).entries
    assert [entry.name for entry in entries] == ["one.csv", "two.csv: a", "two.csv: b"]
