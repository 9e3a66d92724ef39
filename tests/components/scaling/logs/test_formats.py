import csv
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rlscale
from rlscale import UserError
from rlscale.cli.main import main
from rlscale.components.scaling.logs.runs import read_series
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.logs.table import MAX_LOG_BYTES

POINTS = [(0, 0.125), (500, 0.25), (1000, 0.375), (1500, 0.5), (2000, 0.55), (2500, 0.575), (3000, 0.6)]


def read(path, **selection):
    [curve] = read_series(str(path), Selection(**selection)).seeds
    return list(zip(curve.compute.tolist(), curve.score.tolist(), strict=True))


def lines(template, points=POINTS):
    return "".join(template.format(x=x, y=y, percent=round(100 * y, 1)) + "\n" for x, y in points)


CLEAN = "step,score\n" + lines("{x},{y}")
SAVED_AS = {
    "bom.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "commas.csv": CLEAN.replace(",", ";").replace(".", ","),
    "titles.csv": "My run, second try\n\nexported 2026-01-02\n" + CLEAN,
    "units.csv": "step,score\n-,%\n" + lines("{x},{percent}"),
    "blanks.csv": CLEAN + "3500,\n,\n\n",
    "signs.csv": "step,score\n" + lines("{x},{percent}%"),
    "named.csv": "step,accuracy (%)\n" + lines("{x},{percent}"),
    "thousands.csv": "step,score\n" + lines('"{x:,}",{y}'),
    "unsorted.csv": "step,score\n" + lines("{x},{y}", POINTS[::-1]),
    "restart.csv": "step,score\n" + lines("{x},{y}", [*POINTS[:3], (1500, 0.9), (2000, 0.9), *POINTS[3:]]),
    "joined.csv": "step,score\n" + lines("{x},{y}", POINTS[:3]) + "step,score\n" + lines("{x},{y}", POINTS[3:]),
    "metrics.jsonl": lines('{{"step": {x}, "loss": 3}}\n{{"step": {x}, "eval": {{"accuracy": {y}}}}}'),
    "state.json": json.dumps({"log_history": [{"step": x, "eval_reward": y} for x, y in POINTS]}, indent=1),
    "verl.log": lines("\x1b[36m(main pid=1)\x1b[0m step:{x} - actor/lr:0.001 - val-core/acc/mean@1:np.float64({y})"),
    "mlflow.csv": "run_id,key,value,step,timestamp\n" + lines("r,loss,2.5,{x},17\nr,eval_accuracy,{y},{x},17"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_however_it_was_saved_it_reads_like_the_clean_file(tmp_path, name):
    (tmp_path / name).write_text(SAVED_AS[name], newline="")
    assert read(tmp_path / name) == POINTS


def test_parquet_and_a_live_mlflow_run(tmp_path):
    from rlscale.components.results.tracking.connection import open_client

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"step": x, "score": y} for x, y in POINTS]), tmp_path / "p")
    client = open_client()
    run = client.create_run(client.create_experiment("e", str(tmp_path))).info.run_id
    for x, y in POINTS:
        client.log_metric(run, "val/accuracy", y, step=x)
    assert read(tmp_path / "p") == POINTS
    live, saved = rlscale.fit(f"runs:/{run}"), rlscale.fit(tmp_path / "p")
    assert (live.y, live.points, live.forecast) == ("val/accuracy", len(POINTS), saved.forecast)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(st.integers(0, 10**15), st.floats(0, 1), min_size=2, max_size=20),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("|", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_points_come_back_exactly(tmp_path, points, marks, encoding):
    rows = (f"{x}{marks[0]}{repr(y).replace('.', marks[1])}\n" for x, y in points.items())
    (tmp_path / "any.csv").write_text(f"step{marks[0]}score\n{''.join(rows)}", encoding)
    assert read(tmp_path / "any.csv") == sorted(points.items())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "step,reward\n1,-1\n2,1.5\n", "--range LOWEST HIGHEST"),
        ("a.csv", "step,accuracy\n1,1.8\n2,7.7\n", "add --range 0 100"),
        ("a.csv", "step,val_a/acc,val_b/acc\n1,0.1,0.2\n", "Choose one:\n  --y val_a/acc\n  --y val_b/acc"),
        ("a.csv", "step,split,score\n1,train,0.1\n1,test,0.2\n", "--where split=train"),
        ("a.csv", CLEAN + "4000,0.6x\n", "line 9: '0.6x' in column 'score' is not a number"),
        ("a.csv", lines("{x},{y}"), "has no header"),
        ("a.csv", CLEAN.replace("0.5\n", "0.5\0\n"), "line 5: a NUL byte"),
        ("a.json", '{\n "log_history": [\n  {"step": 1,}\n ]\n}', "line 3: not valid JSON"),
        ("a.jsonl", '# notes\n{"step": 1, "score": 0.5}', "line 1: not valid JSON"),
    ],
)
def test_a_doubtful_file_gets_a_message_that_names_the_fix(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_a_stated_range_and_a_filter(tmp_path):
    (tmp_path / "a.csv").write_text("step,run,reward\n1,cafe\u0301,-1\n2,caf\u00e9,0.5\n2,other,1\n", "utf-8")
    assert read(tmp_path / "a.csv", where=["run=caf\u00e9"], score_range=(-1, 1)) == [(1, 0), (2, 0.75)]


@pytest.mark.parametrize("command", ["fit", "watch --once", "compare", "import", "backtest"])
def test_every_command_takes_a_named_encoding(tmp_path, command):
    (folder := tmp_path / "logs").mkdir()
    many = [(step, step / 50) for step in range(1, 13)]
    (folder / "a.csv").write_text("step,счёт,run\n" + lines("{x},{y},a", many) + lines("{x},{y},b", many), "cp866")
    words = [*command.split(), str(folder if command == "backtest" else folder / "a.csv"), "--y", "счёт"]
    words += [] if command == "compare" else ["--where", "run=a"]
    assert main([*words, "--encoding", "cp1252"]) == 2
    assert main([*words, "--encoding", "cp866"]) == 0


def test_a_fit_is_drawn_on_request(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    rlscale.fit(tmp_path / "a.csv", at=[6000], plot=tmp_path / "forecast.png")
    assert (tmp_path / "forecast.png").stat().st_size > 10_000


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(MAX_LOG_BYTES + 1)
    with pytest.raises(UserError, match="past the limit of 300 MB"):
        read(tmp_path / "big.csv")


def test_every_public_log_gives_the_points_of_its_index(public_data):
    with (public_data / "logs/INDEX.csv").open() as index:
        rows = list(csv.DictReader(index))
    assert len(rows) == 14
    for row in rows:
        where = ["type=eval"] if "type == eval" in row["note"] else []
        selection = {"x": row["x column"], "y": row["score column"], "where": where, "score_range": (-50, 50)}
        points = read(public_data / "logs" / row["file"], **selection)
        found = [len(points), points[0][0], points[-1][0], 100 * points[0][1] - 50, 100 * points[-1][1] - 50]
        expected = [float(row[key]) for key in ("points", "first x", "last x", "first score", "last score")]
        assert found == pytest.approx(expected, abs=1e-9), row["file"]


def test_fit_keeps_its_json_contract_and_loads_no_heavy_library(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    # As on Windows, which has neither module, and where psutil needs neither.
    code = "import sys, psutil; sys.modules.update(fcntl=None, resource=None); import rlscale.cli.main as m; "
    code += "m.main(sys.argv[1:]); print(*sys.modules)"
    words = [sys.executable, "-P", "-c", code, "fit", tmp_path / "a.csv", "--at", "6000", "--json"]
    output, modules = subprocess.check_output(words, text=True).splitlines()
    result = json.loads(output)
    assert set(modules.split()).isdisjoint({"torch", "prefect", "mlflow", "matplotlib"})
    assert result["points"] == 7 and set(result["sigmoid"]) == {"start", "ceiling", "midpoint", "exponent"}
    [forecast] = result["forecast"]
    assert forecast["compute"] == 6000 and 0.4 < forecast["low"] < 0.62 < forecast["high"] < 0.85


@pytest.mark.parametrize("y", [None, "score"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "step,score\n1,\n2,\n"),
        ("a.csv", "step,epsilon,score\n1,0.1,n/a\n2,0.2,n/a\n"),
        ("a.jsonl", '{"step": 1, "score": null}\n{"step": 2, "score": null}\n'),
    ],
)
def test_a_score_column_with_no_values_is_named(tmp_path, name, text, y):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match="has a column 'score', but no number in it"):
        read_series(str(tmp_path / name), Selection(y=y))
