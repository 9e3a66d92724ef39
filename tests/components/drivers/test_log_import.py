import json
import shutil
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import rlscale
from rlscale import UserError
from rlscale.cli.main import main
from rlscale.components.results.tracking import connection
from rlscale.components.results.tracking.connection import open_client
from support import simulated_curve, write_curve


def curve(seed, **options):
    return simulated_curve(np.random.default_rng(seed), **options)


def history(run, name):
    return sorted((point.step, point.value) for point in open_client().get_metric_history(run.mlflow_run_id, name))


def test_a_log_reaches_mlflow_once_with_its_settings_and_grows_there(tmp_path, home, monkeypatch, capsys):
    def save(steps):
        lines = [{"step": step, "reward": step / 50, "entropy": 1 / step} for step in range(1, steps + 1)]
        state = {"log_history": lines, "max_steps": 90, "hub_token": "secret", "odd [name]": 1, "global_step": steps}
        (path := tmp_path / "lr-small/trainer_state.json").parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(state))
        return path

    [run] = (first := rlscale.import_logs([save(20)])).runs
    stored = {path: path.read_bytes() for path in (home / "store").rglob("*.json")}
    again = rlscale.import_logs([save(20), shutil.copy(save(20), tmp_path / "copy.json"), save(20).parent]).runs
    assert {(each.status, each.mlflow_run_id) for each in again} == {("unchanged", run.mlflow_run_id)}
    assert stored == {path: path.read_bytes() for path in (home / "store").rglob("*.json")}
    assert (run.name, run.status, run.settings) == ("lr-small", "added", {"max_steps": "90", "odd [name]": "1"})

    assert rlscale.import_logs([save(30)]).runs[0].status == "extended"
    monkeypatch.setattr(connection, "is_remote", lambda: True)
    assert (
        main(["ui", "imported", "--no-browser"]) == 0 and first.mlflow_url.partition("#")[2] in capsys.readouterr().out
    )
    [found] = open_client().search_runs([first.mlflow_url.split("/")[-2]])
    assert (
        history(run, "score") == [(step, step / 50) for step in range(1, 31)]
        and len(history(run, "train/entropy")) == 30
    )
    assert found.data.params["max_steps"] == "90" and found.info.status == "FINISHED"
    assert found.data.metrics["fit/score_at_2x"] == rlscale.fit(save(30)).forecast[0].score


def test_a_long_log_is_whole_in_the_store_and_thinned_in_mlflow(tmp_path, home):
    long = curve(0, points=10_000, end=1.0)
    [run] = rlscale.import_logs([write_curve(tmp_path / "a.csv", long)]).runs
    assert json.loads(next(home.rglob("points.json")).read_text())["record"]["score"] == long.score.tolist()
    steps, scores = zip(*history(run, "score"), strict=True)
    assert steps == tuple(range(20, 10_001, 20)) and scores == pytest.approx(long.score.reshape(-1, 20).mean(axis=1))
    assert history(run, "compute")[-1] == (10_000, 1.0)


@pytest.fixture
def logs(tmp_path):
    """Return a folder of three finished runs, and a run that is a quarter of the way."""
    (old := tmp_path / "old").mkdir()
    for seed in range(3):
        write_curve(old / f"{seed}.csv", curve(seed))
    return old, write_curve(tmp_path / "new.csv", curve(9).up_to(2500))


def test_a_run_is_not_steered_by_imported_runs_that_only_share_its_columns(tmp_path, logs):
    old, new = logs
    other, alone = write_curve(tmp_path / "b.csv", curve(8).up_to(2500)), rlscale.fit(new)
    rlscale.import_logs([old])
    assert rlscale.fit(new).forecast == rlscale.watch(new, once=True).forecast == alone.forecast
    assert not rlscale.compare([new, other]).entries[0].leaned_on
    assert "for want of a task: 3 imported runs" in " ".join(rlscale.fit(new).warnings)
    assert rlscale.fit(new, related=["imported:1.csv"]).forecast == rlscale.fit(new, related=[old / "1.csv"]).forecast
    with pytest.raises(UserError, match=r"Did you mean '1\.csv'"):
        rlscale.fit(new, related=["imported:1.cs"])
    with pytest.raises(UserError, match="needs this log's columns and range"):
        rlscale.fit(new, related=["imported:1.csv"], score_range=(0, 2))


def test_imported_runs_are_related_runs_for_logs_of_their_task(tmp_path, logs):
    old, new = logs
    other = write_curve(tmp_path / "b.csv", curve(8).up_to(2500))
    alone, named = rlscale.fit(new), rlscale.fit(new, related=[old])
    rlscale.import_logs([old])
    assert {run.status for run in rlscale.import_logs([old], task="sums").runs} == {"labelled"}
    rlscale.import_logs([write_curve(tmp_path / "code.csv", curve(4))], task="code")

    fit = rlscale.fit(new, task="sums")
    assert fit.forecast == rlscale.watch(new, task="sums", once=True).forecast == named.forecast != alone.forecast
    assert {each.name for each in fit.leaned_on} == {f"imported {seed}.csv" for seed in range(3)}
    assert rlscale.compare([new, other], task="sums").entries[0].leaned_on and not rlscale.fit(new).leaned_on
    assert "Did you mean 'sums'" in " ".join(rlscale.fit(new, task="sum").warnings)
    assert "has this log's columns" in " ".join(rlscale.fit(new, task="sums", score_range=(0, 2)).warnings)

    rlscale.import_logs([write_curve(tmp_path / "finished.csv", curve(9))], task="sums")
    assert rlscale.fit(new).forecast == named.forecast and rlscale.fit(new, imported=False).forecast == alone.forecast


def test_a_run_that_a_release_imported_can_be_named_and_given_a_task(tmp_path, monkeypatch):
    release = Path(__file__).parents[2] / "released/af64c3d"
    with tarfile.open(release / "store.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("RLSCALE_STORE", str(tmp_path / "store"))
    old, live = (release / "inputs/logs" / name for name in ("old.csv", "live.csv"))
    early = partial(rlscale.fit, live, where=["line<16"])
    named = early(related=[old])
    assert early().forecast != named.forecast == early(related=["imported:old.csv"]).forecast
    assert [run.status for run in rlscale.import_logs([old], task="sums").runs] == ["labelled"]
    assert early(task="sums").forecast == named.forecast


def test_no_key_among_a_runs_settings_is_stored(tmp_path):
    keys = dict.fromkeys(["wandb_apikey", "apiKey", "aws_access_key_id", "Authorization", "slack_webhook"], "k")
    keys |= {"hub": "hf_" + "a" * 34, "data": "https://example.org/a?sig=k", "command": "train --api-key k"}
    kept = {"max_tokens": "9", "tokenizer": "a/b", "task": "risk-assessment-of-long-texts"}
    history = [{"step": step, "reward": 0.5} for step in (1, 2)]
    (path := tmp_path / "state.json").write_text(json.dumps({"log_history": history} | keys | kept))
    assert rlscale.import_logs([path]).runs[0].settings == kept


def test_two_runs_that_never_scored_stay_two_and_a_bad_file_stores_nothing(tmp_path, home):
    for name, rows in {"a.csv": "1,0\n2,0\n", "b.csv": "1,0\n2,0\n3,0\n", "c.csv": "1,7\n"}.items():
        (tmp_path / name).write_text(f"step,reward\n{rows}")
    with pytest.raises(UserError, match=r"c\.csv, line 2"):
        rlscale.import_logs([tmp_path / name for name in ("a.csv", "b.csv", "c.csv")])
    assert not (home / "store").exists()
    for status in ("added", "unchanged"):
        assert [run.status for run in rlscale.import_logs([tmp_path / "a.csv", tmp_path / "b.csv"]).runs] == [
            status
        ] * 2


def test_a_damaged_import_is_named_and_a_store_that_is_away_costs_only_its_runs(tmp_path, home, monkeypatch):
    old, new = write_curve(tmp_path / "old.csv", curve(0)), write_curve(tmp_path / "new.csv", curve(1).up_to(2500))
    rlscale.import_logs([old], task="sums")
    next(home.rglob("points.json")).write_text("{")
    assert "until it is imported again" in " ".join(rlscale.fit(new, task="sums").warnings)
    rlscale.import_logs([old], task="sums")
    assert rlscale.fit(new, task="sums").leaned_on
    monkeypatch.setenv("RLSCALE_STORE", "ftp://elsewhere")
    assert "No imported run is used" in " ".join(rlscale.fit(new).warnings)
