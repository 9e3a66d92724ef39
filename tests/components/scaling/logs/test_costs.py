"""The seconds and tokens that a log tells, which a price is multiplied by."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlscale
from rlscale.components.scaling.logs.runs import read_entries, read_series
from rlscale.components.scaling.logs.series import Selection

STEPS = np.arange(1, 101)
AMOUNTS = np.random.default_rng(0).integers(50, 70, len(STEPS))
TOTALS = AMOUNTS.cumsum()
NOON = 1_770_000_000


def spent(resource, steps=STEPS, x=None, **columns):
    scores = np.linspace(0.1, 0.6, len(steps))
    seeds = getattr(read_series({"step": steps, "acc": scores} | columns, Selection(x)), resource)
    return seeds and seeds[0]


@pytest.mark.parametrize(
    ("resource", "name", "values"),
    [
        ("seconds", "timing_s/step", AMOUNTS),
        ("seconds", "time/total", AMOUNTS),
        ("seconds", "_runtime", TOTALS),
        ("seconds", "elapsed_hours", TOTALS / 3600),
        ("seconds", "elapsed_time", [f"{each // 3600}:{each // 60 % 60:02}:{each % 60:02}" for each in TOTALS]),
        ("seconds", "elapsed_time", [f"{each // 60}m {each % 60}s" for each in TOTALS]),
        ("seconds", "elapsed", TOTALS.astype("timedelta64[s]")),
        ("tokens", "perf/total_num_tokens", AMOUNTS),
        ("tokens", "train/num_tokens", TOTALS),
        ("tokens", "tokens", AMOUNTS),
    ],
)
def test_amounts_and_running_totals_give_the_same_totals(resource, name, values):
    found = spent(resource, **{name: values})
    assert found.column == name and found.totals == pytest.approx(TOTALS) and not found.notes


@pytest.mark.parametrize(
    ("resource", "columns"),
    [
        ("tokens", {"tokens": AMOUNTS + 0.25}),
        ("tokens", {"Total Tokens per Sample": AMOUNTS, "max_tokens": [1024] * 100, "tokens_per_second": AMOUNTS}),
        ("tokens", {"num_tokens": AMOUNTS, "steps": 10 * STEPS}),
        ("seconds", {"time": AMOUNTS, "eval_runtime": AMOUNTS, "remaining_time": TOTALS[::-1], "gpu_hours": TOTALS}),
        ("seconds", {"timestamp": NOON + STEPS / 1000}),
        ("seconds", {"step_time": ["soon", *map(str, AMOUNTS[1:])]}),
    ],
)
def test_what_is_not_surely_a_cost_is_not_taken_for_one(resource, columns):
    assert spent(resource, **columns) is None


def test_a_log_of_some_steps_is_scaled_for_the_rest():
    tenth = spent("seconds", STEPS[9::10], step_time=np.full(10, 30))
    late = spent("tokens", STEPS[50:], num_tokens=1000 * STEPS[:50])
    assert tenth.totals.tolist() == list(range(300, 3001, 300)) and "90 steps" in tenth.notes[0]
    assert late.totals == pytest.approx(1000 * STEPS[50:]) and "begins late" in late.notes[0]


def test_steps_are_the_trainers_and_not_calls_of_the_logger_or_samples():
    columns = {"train/global_step": 10 * STEPS, "step_time": np.full(100, 2), "acc": STEPS / 200}
    for axis in ({"_step": STEPS}, {"step": 640 * STEPS}):
        assert read_series(axis | columns, Selection()).seconds[0].totals[-1] == 2000


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(15, 85), st.integers(0, 7), st.integers(1000, 10**6), st.sampled_from(["timestamp", "_runtime"]))
def test_neither_a_pause_nor_a_restart_changes_the_total(crash, lost, pause, name):
    steps = np.r_[STEPS[:crash], STEPS[crash - lost :]]
    seconds = AMOUNTS[steps - 1].cumsum()
    seconds[crash:] += pause if name == "timestamp" else -seconds[crash - 1]
    found = spent("seconds", steps, **{name: seconds + (NOON if name == "timestamp" else 0)})
    assert found.totals == pytest.approx(TOTALS, abs=30) and found.notes


def test_evaluations_are_paid_time_and_a_pause_between_them_is_not():
    seconds = (AMOUNTS + np.where(STEPS % 20 == 0, 900, 0)).cumsum()
    paused = NOON + seconds + np.where(STEPS > 47, 40_000, 0)
    for x in (None, "timestamp"):
        assert spent("seconds", x=x, timestamp=paused).totals == pytest.approx(seconds, abs=30)


@pytest.mark.parametrize("is_inside", [True, False])
def test_verls_validation_counts_once(is_inside):
    testing = np.where(STEPS % 10 == 0, 200, 0)
    columns = {"timing_s/step": AMOUNTS + is_inside * testing, "timing_s/testing": np.where(testing, testing, np.nan)}
    assert spent("seconds", **columns).totals == pytest.approx((AMOUNTS + testing).cumsum())


def test_a_count_that_is_missing_once_is_not_a_restart():
    assert spent("tokens", num_tokens=np.where(STEPS == 40, 0, TOTALS)).totals == pytest.approx(TOTALS, abs=30)


def test_each_seed_and_each_run_of_an_export_has_its_own_totals():
    seed = {"step": STEPS, "acc": STEPS / 200}
    both = read_series([seed | {"_runtime": TOTALS}, seed | {"_runtime": 2 * TOTALS}], Selection())
    assert [each.totals[-1] for each in both.seconds] == [TOTALS[-1], 2 * TOTALS[-1]]
    assert read_series([seed | {"_runtime": TOTALS}, seed], Selection()).seconds is None
    export = {"Step": STEPS, "a - acc": STEPS / 200, "b - acc": STEPS / 300, "b - timing_s/step": AMOUNTS}
    runs = read_entries(export, Selection())
    assert runs["a"].seconds is None and runs["b"].seconds[0].totals[-1] == TOTALS[-1]


def test_a_console_logs_step_time_is_read(tmp_path):
    lines = (f"Step {step}/100\n  Avg Reward: {step / 200}\n  Total step time: 43.5s\n" for step in STEPS)
    (tmp_path / "nemo.log").write_text("".join(lines))
    assert rlscale.read_log(tmp_path / "nemo.log").to_frame().seconds.tolist() == (43.5 * STEPS).tolist()


def test_rows_of_training_tell_the_cost_of_the_rows_of_evaluation():
    rows = [{"type": "train", "step": step, "acc": 0.5, "step_seconds": 30} for step in range(1, 61)]
    rows += [{"type": "eval", "step": step, "acc": step / 100, "eval_seconds": 100} for step in range(10, 61, 10)]
    log = rlscale.read_log(sorted(rows, key=lambda row: row["step"]), where=["type=eval"])
    assert log.to_frame().seconds.tolist() == list(range(400, 2401, 400))
