"""Logs that are in memory, and several runs given as a list, a mapping or a folder."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rlscale
from rlscale import UserError
from rlscale.components.scaling.logs.runs import read_entries, read_related
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.logs.sources import holds_logs

STEPS = np.arange(10, 130, 10)
SCORES = np.array([0.2, 0.31, 0.3, 0.42, 0.45, 0.5, 0.49, 0.55, 0.58, 0.57, 0.6, 0.61])
COLUMNS = {"step": STEPS, "loss": 1 - SCORES, "val/acc": SCORES}
FRAME = pd.DataFrame(COLUMNS)


def points_of(source, **options):
    frame = rlscale.read_log(source, **options).to_frame()
    return frame.compute.tolist(), frame.score.tolist()


@pytest.mark.parametrize(
    "source",
    [
        FRAME,
        FRAME.set_index("step"),
        FRAME.set_index("step")["val/acc"],
        FRAME.astype(str),
        FRAME.convert_dtypes(),
        FRAME.assign(notes=[[1], "a", 2.0, None] * 3, kind=pd.Categorical(["eval"] * 12)),
        FRAME.melt("step", var_name="metric"),
        pd.concat([FRAME, pd.DataFrame({"step": STEPS + 1, "loss": 0.5})]).sort_values("step"),
        pl.DataFrame(COLUMNS).with_columns(kind=pl.lit("eval")),
        pl.LazyFrame(COLUMNS),
        pa.table(COLUMNS),
        COLUMNS | {"lr": 1e-5},
        [{"step": step, "val": {"acc": score}} for step, score in zip(STEPS, SCORES, strict=True)],
        pd.DataFrame({"acc": SCORES}, index=STEPS),
        FRAME.to_records(index=False),
        dict(zip(STEPS, SCORES, strict=True)),
        (STEPS, SCORES),
        (range(10, 130, 10), pl.Series(SCORES)),
        [STEPS.tolist(), SCORES.tolist()],
        list(zip(STEPS, SCORES, strict=True)),
        np.c_[STEPS, SCORES],
        np.array([STEPS, SCORES]),
    ],
)
def test_every_kind_of_source_gives_the_same_curve(source):
    assert points_of(source) == points_of(rlscale.read_log(source)) == (STEPS.tolist(), SCORES.tolist())


@pytest.mark.parametrize("kind", [list, tuple, np.array, pd.Series, pl.Series, pa.array])
def test_scores_alone_keep_their_positions_across_a_gap(kind):
    assert points_of(kind([0.1, float("nan"), 0.3, 0.4])) == ([1, 3, 4], [0.1, 0.3, 0.4])


def test_a_list_is_the_seeds_of_one_recipe(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    for seeds in ([SCORES, SCORES / 2], (SCORES, SCORES / 2), [tmp_path / "a.csv", FRAME]):
        log = rlscale.read_log(seeds)
        assert log.to_frame().seed.tolist() == [1] * 12 + [2] * 12 and "24 points in 2 seeds" in repr(log)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (3.5, {}, "of type float is no log"),
        (SCORES > 0.5, {}, "are not numbers"),
        ({"a": FRAME, "b": FRAME}, {}, "give it to `compare`"),
        (FRAME, {"where": "step>500"}, "No row of the data frame has step>500"),
        ([], {}, "There are no values"),
        (FRAME[:0], {}, "There are no values in the data frame"),
        ((STEPS, SCORES[1:]), {}, "'compute' has 12 and 'score' has 11"),
        (np.ones((4, 5)), {}, r"has the shape \(4, 5\)"),
        (FRAME[["step", "loss", "loss"]], {}, "The data frame cannot be read"),
        (FRAME, {"y": "val/ac"}, "the data frame has no values in a column 'val/ac'. Did you mean 'val/acc'"),
        (100 * SCORES, {}, "the array, row 12: 'score' is 61, outside 0..1"),
        (pd.concat([FRAME.assign(run="a"), FRAME.assign(run="b")]), {}, "mixes several series"),
    ],
)
def test_values_in_memory_are_checked_as_files_are(source, options, message):
    with pytest.raises(UserError, match=message):
        rlscale.read_log(source, **options)


def test_a_curve_that_was_read_keeps_its_range_and_its_columns():
    log = rlscale.read_log((STEPS, 4 * SCORES - 2), score_range=(-2, 2))
    frame = rlscale.read_log(log).to_frame()
    assert frame.score.tolist() == pytest.approx(SCORES) and frame.in_log_units[0] == pytest.approx(-1.2)
    assert len(log.plot().axes) == 1
    with pytest.raises(UserError, match="has been read already"):
        rlscale.read_log(log, y="loss")


@pytest.mark.parametrize(
    ("sources", "seeds"),
    [
        ({"a": FRAME, "b": [FRAME, FRAME]}, {"a": 1, "b": 2}),
        ({"x": SCORES, "500 steps": SCORES / 2}, {"x": 1, "500 steps": 1}),
        ({1e-5: (STEPS, SCORES), 2e-5: (STEPS, SCORES)}, {"1e-05": 1, "2e-05": 1}),
        ({"step": STEPS, "a": SCORES, "b": SCORES / 2}, {"a": 1, "b": 1}),
        ([SCORES, SCORES / 2], {"run 1": 1, "run 2": 1}),
        ([COLUMNS, FRAME], {"run 1": 1, "run 2": 1}),
        (pd.concat([FRAME.assign(run="a"), FRAME.assign(run="b")]), {"a": 1, "b": 1}),
    ],
)
def test_several_runs_are_named(sources, seeds):
    assert holds_logs(sources)
    assert {name: len(series.seeds) for name, series in read_entries(sources, Selection()).items()} == seeds


def test_a_lone_folder_holds_runs_and_one_of_several_holds_seeds(tmp_path):
    folder = tmp_path / "runs"
    (folder / "b").mkdir(parents=True)
    for name in ("a.csv", "b/0.csv", "b/1.csv"):
        FRAME.to_csv(folder / name, index=False)
    for name, text in {"INDEX.csv": "file,family\na.csv,x\n", "crashed.log": "", "page.html": "<p>"}.items():
        (folder / name).write_text(text)
    notes = []
    for sources in (folder, [folder / "a.csv", folder / "b"]):
        entries = read_entries(sources, Selection(), notes=notes)
        assert {name: len(series.seeds) for name, series in entries.items()} == {"a.csv": 1, "b": 2}
    assert len(notes) == 1 and "crashed.log" in notes[0]
    assert holds_logs([folder]) and not any(map(holds_logs, ["smoke", ["a.yaml"], rlscale.load_study("smoke")]))


def test_related_runs_may_be_in_memory_and_the_run_is_not_its_own_relative():
    own = rlscale.read_log(FRAME[:6])
    others = {"itself": FRAME, "other": FRAME.assign(**{"val/acc": SCORES / 2})}
    assert [run.name for run in read_related(own, others, own.series, Selection())] == ["other"]
