import math
from functools import cache

import numpy as np
import pytest

from rlscale.components.scaling.allocation import Prospect, spend
from rlscale.components.scaling.curve import Curve, SeedError
from rlscale.components.scaling.forecast import Forecaster
from rlscale.components.scaling.trend import Trend


@cache
def fitted(gain, midpoint, now):
    steps = np.linspace(0, now, 21)[1:]
    noise = np.random.default_rng(0).normal(0, 0.004, len(steps))
    return Forecaster(Trend(Curve(steps, 0.1 + gain * steps / (steps + midpoint) + noise)))


def run(gain=0.7, midpoint=10, *, now=20, end=160, price=1, **more):
    forecaster = fitted(gain, midpoint, now) if gain is not None else None
    return Prospect(forecaster, SeedError(0.05, 1.25), now, end, lambda compute: price * (compute - now), **more)


def going_on(runs, budget):
    return [last > each.now for each, last in zip(runs, spend(runs, budget).until, strict=True)]


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_keeps_to_the_budget_and_leaves_only_what_buys_no_hopeful_step(seed):
    luck = np.random.default_rng(seed)
    runs = [
        run(
            [0.7, 0.6, 0.02, None][luck.integers(4)],
            now=[20, 80][luck.integers(2)],
            end=[80, 160, 300][luck.integers(3)],
            price=luck.choice([0, 0.5, 1, 4]),
            level=luck.random(),
            is_kept=luck.random() < 0.1,
        )
        for _ in range(luck.integers(1, 7))
    ]
    budget = luck.choice([0, 30, 200, 600, 5000])
    plan = spend(runs, budget)
    assert sum(each.price(last) for each, last in zip(runs, plan.until, strict=True)) == pytest.approx(plan.planned)
    assert plan.planned <= budget and plan.until[plan.leader] == runs[plan.leader].furthest(budget)
    assert (plan.left_over is None) == (plan.planned == pytest.approx(budget))
    for each, look, last, is_hopeful in zip(runs, plan.look_again, plan.until, plan.is_hopeful, strict=True):
        assert each.now <= look <= last <= each.end and (look > each.now) == (last > each.now)
        if is_hopeful and each.now < last < each.end:
            following = next(stop for stop in each.ahead if stop > last)
            assert each.price(following) - each.price(last) > budget - plan.planned


def test_how_many_go_on_follows_from_the_budget_and_later_rounds_hold_fewer():
    runs = [run(0.7 - 0.01 * place, stops=[40, 80, 160]) for place in range(8)]
    assert [sum(going_on(runs, budget)) for budget in (140, 165, 400, 1120)] == [1, 2, 6, 8]
    assert spend(runs, 400).until == [160, 160, 80, 40, 40, 40, 20, 20]


def test_a_slow_starter_goes_on_before_a_run_that_is_ahead_of_it_and_flat():
    leader, flat, slow = run(), run(0.35, 0.3), run(1.5, 85)
    assert slow.forecaster.trend.curve.score[-1] < flat.forecaster.trend.curve.score[-1]
    assert going_on([leader, flat, slow], 150) == [True, False, True]


def test_of_two_like_rivals_the_cheaper_goes_on():
    assert going_on([run(), run(0.65, price=1.5), run(0.65)], 153) == [True, False, True]


def test_a_budget_that_ends_no_run_goes_to_the_one_that_it_takes_highest():
    fast, slow = run(0.5, 2), run(1.6, 80)
    assert spend([fast, slow], 2).until == pytest.approx([22, 20])
    assert spend([fast, slow], 130).until == pytest.approx([20, 150])


def test_a_stopped_run_comes_back_only_if_it_can_catch_up():
    runs = [run(0.6, now=80, stops=[160]), run(0.55, stops=[40, 80, 160])]
    assert spend(runs, 110).until == [160, 20] and spend(runs, 220).until == [160, 160]
    assert spend(runs, 220).look_again == [160, 40]


def test_a_run_with_too_few_points_goes_on_as_far_as_the_budget_allows():
    runs = [run(), run(None, level=0.05), run(None, level=0.4)]
    assert going_on(runs, 150) == [True, False, True] and spend(runs, 420).until == [160] * 3


def test_a_plan_says_why_money_is_left():
    leader, like = run(), run(0.68)
    assert spend([leader, like], 280).left_over is None
    assert spend([leader, like], math.inf).left_over == "nothing left to buy"
    assert spend([leader, like], 141).left_over == "too little for any step"
    plan = spend([run(now=80), run(0.0, now=80)], 1000)
    assert (plan.left_over, plan.until) == ("unlikely to change the result", [160, 80])
    assert spend([run(now=80), run(0.0, now=80, is_kept=True)], 1000).until == [160, 160]
