from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlscale.components.scaling.scores import mean_score, paired_gain, pass_at_k


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_equals_enumeration(outcomes, data):
    k = data.draw(st.integers(1, len(outcomes)))
    expected = np.mean([any(subset) for subset in combinations(outcomes, k)])
    assert pass_at_k(len(outcomes), sum(outcomes), k) == pytest.approx(expected)


def test_pass_at_k_at_its_edges():
    assert pass_at_k(4, [1, 0], 4).tolist() == [1, 0]
    assert pass_at_k(10_000, [1, 0], 1000).tolist() == pytest.approx([0.1, 0])
    with pytest.raises(ValueError, match="pass@5"):
        pass_at_k(4, [1], 5)


@pytest.mark.parametrize(
    ("problems", "samples", "a", "b"), [(30, 16, 0.3, 2), (100, 4, 2, 2), (500, 1, 1, 9), (64, 8, 0.1, 0.1)]
)
def test_intervals_over_problems_cover_the_truth(problems, samples, a, b):
    rng = np.random.default_rng(0)
    trials = rng.binomial(samples, rng.beta(a, b, (2000, problems))) / samples
    estimates = [mean_score(scores, samples) for scores in trials]
    assert 0.87 < np.mean([each.low <= a / (a + b) <= each.high for each in estimates]) < 0.95


def test_a_score_of_zero_is_not_certain():
    estimate = mean_score(np.zeros(30), 8)
    assert estimate.low == 0 and 0.04 < estimate.high < 0.1


@pytest.mark.parametrize(("problems", "samples", "level"), [(8, 2, 0.1), (100, 4, 0.3), (30, 1, 0.02)])
def test_noise_is_seldom_called_a_gain(problems, samples, level):
    pairs = np.random.default_rng(0).binomial(samples, level, (2000, 2, problems)) / samples
    assert np.mean([paired_gain(*pair).low > 0 for pair in pairs]) < 0.06


def test_a_gains_interval_covers_it_nine_times_in_ten_and_shows_it():
    rng = np.random.default_rng(0)
    chances = rng.uniform(0.1, 0.7, (1000, 1, 100)) + np.array([[0], [0.15]])
    gains = [paired_gain(*pair) for pair in rng.binomial(4, chances) / 4]
    assert 0.87 < np.mean([gain.low <= 0.15 <= gain.high for gain in gains]) < 0.95
    assert np.mean([gain.low > 0 for gain in gains]) > 0.95
