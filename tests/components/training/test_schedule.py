from hypothesis import given
from hypothesis import strategies as st

from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.schema import Checkpoints
from rlscale.components.training.schedule import draw_problems, learning_rate, next_grid_step


def grid(settings, up_to):
    steps = [0]
    while steps[-1] < up_to:
        steps.append(next_grid_step(settings, steps[-1]))
    return steps


def test_the_default_grid():
    assert grid(Checkpoints(), 64) == [0, 1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64]


@given(st.integers(1, 50), st.floats(0.1, 20), st.integers(0, 5000))
def test_the_grid_is_the_same_wherever_a_run_paused(first_step, per_doubling, paused):
    settings = Checkpoints(first_step=first_step, per_doubling=per_doubling)
    assert next_grid_step(settings, paused) == grid(settings, paused + 1)[-1]


def test_the_learning_rate_warms_up_and_then_stays():
    assert [learning_rate(Recipe(lr=1, warmup_steps=4), step) for step in (1, 2, 4, 999)] == [0.25, 0.5, 1, 1]


@given(st.integers(0, 40))
def test_pausing_anywhere_keeps_the_order_of_problems(pause):
    first, drawn = draw_problems(0, [7, 5], [2, 1], [0, 0], pause)
    rest, _ = draw_problems(0, [7, 5], [2, 1], drawn, 40 - pause)
    assert first + rest == draw_problems(0, [7, 5], [2, 1], [0, 0], 40)[0]


def test_each_epoch_and_seed_has_its_own_shuffle_and_weights_hold():
    rows = [row for _, row in draw_problems(0, [20], [1], [0], 40)[0]]
    assert sorted(rows[:20]) == sorted(rows[20:]) == list(range(20)) and rows[:20] != rows[20:]
    assert rows != [row for _, row in draw_problems(1, [20], [1], [0], 40)[0]]
    assert draw_problems(0, [9, 9], [3, 1], [0, 0], 400)[1] == [300, 100]
