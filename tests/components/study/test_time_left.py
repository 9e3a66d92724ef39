import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlscale.components.runtime.rank import Rank
from rlscale.components.study.scheduling import time_left
from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.study.scheduling.time_left import Reading, TimeLeft, seconds_left
from rlscale.components.system.display import Display
from support import prepare, small_study


@pytest.mark.parametrize(("max_tiers", "steps"), [(None, 16), (1, 8)])
def test_on_a_machine_of_steady_speed_the_time_left_is_what_the_run_then_takes(store, monkeypatch, max_tiers, steps):
    study = small_study("recipes.max_new_tokens=1", "tiers.budgets=[8, 16]")
    run = StudyRun(store, prepare(store, study), Display())
    account = time_left.Account(store, run.manifest)
    # A clock on which a million FLOPs take a second.
    monkeypatch.setattr(time_left, "time", type("Clock", (), {"monotonic": lambda: account.read_store().flops / 1e6}))
    follower, seen = TimeLeft(run, max_tiers), []

    def around_work(arm, work, do):
        run._drivers[arm.id].commands.finish_storing()
        seen.append((time_left.time.monotonic(), *follower.estimate()))
        do()

    run.around_work = around_work
    run.train(Rank, max_tiers)

    end, known = time_left.time.monotonic(), [each for each in seen if each[2].startswith("About")]
    assert run.steps_trained == steps and "will be known" in seen[0][2] and len(known) > 5
    assert [share for _, share, _ in known] == pytest.approx([now / end for now, _, _ in known], abs=0.02)


@given(st.floats(0, 10), st.floats(0.1, 10), st.integers(0, 100))
def test_a_cost_for_each_flop_and_one_for_each_piece_of_work_are_told_apart(a_flop, a_piece, seed):
    done = np.random.default_rng(seed).uniform(1, 100, (8, 2)).cumsum(axis=0)
    readings = [Reading(a_flop * flops + a_piece * pieces, (flops, pieces), (1000, 7)) for flops, pieces in done]
    expected = 1000 * a_flop + 7 * a_piece
    assert seconds_left(readings, readings[-1].time + 0.5) == pytest.approx(expected - 0.5, abs=1e-6)
