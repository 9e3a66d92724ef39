import numpy as np
import pytest

import rlscale
from rlscale.components.scaling.compare import Entry, compare_entries
from rlscale.components.scaling.curve import mean_of_seeds
from support import simulated_curve, write_curve


def recipe(name, rng, seeds=3, ceiling=0.61, **shape):
    runs = [simulated_curve(rng, ceiling=each, **shape) for each in rng.normal(ceiling, 0.01, seeds)]
    return Entry(name, mean_of_seeds(runs))


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize(("ceiling", "wins"), [(0.61, (0, 1)), (0.75, (9, 10))])
def test_a_recipe_seldom_beats_its_equal_and_nearly_always_a_worse_one(seeds, ceiling, wins):
    rng = np.random.default_rng(seeds)
    pairs = [compare_entries([recipe("a", rng, seeds, ceiling), recipe("b", rng, seeds)]).pairs[0] for _ in range(10)]
    assert sum(pair.winner is not None for pair in pairs) in wins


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
    result = rlscale.compare([tmp_path / "high", low], plot=tmp_path / "plot.png")
    assert [entry.seeds for entry in result.entries] == [3, 1] and result.pairs[0].winner == "high"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    low.write_text(low.read_text().replace("compute", "step"))
    with pytest.raises(rlscale.UserError, match="their units may too"):
        rlscale.compare([tmp_path / "high", low])
