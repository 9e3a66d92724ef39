import gzip
import json
import os
import signal
import subprocess
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

import rlscale
from rlscale import UserError
from rlscale.cli.main import main
from rlscale.components.core.hashing import digest
from rlscale.components.drivers.log.driver import LOGS_STORE, LogDriver
from rlscale.components.results.tracking.connection import open_client
from rlscale.components.scaling.curve import Curve
from rlscale.components.storage.events import mark_sent
from rlscale.components.storage.store import open_store
from rlscale.components.system.child import free_port
from support import RLSCALE, simulated_curve, wait_for, write_curve

CURVE = simulated_curve(np.random.default_rng(0), points=50, end=5000)
HEADER = "step,score\n"
ROWS = [f"{x:g},{y}\n" for x, y in zip(CURVE.compute, CURVE.score.tolist(), strict=True)]
COLLAPSE = [f"{step},0.0{step % 7}\n" for step in range(5100, 5900, 100)]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "train.csv"


def look(log, *text, **options):
    log.write_text("".join(text))
    return rlscale.watch(log, once=True, **options)


def middles(result):
    return [each.score for each in result.forecast]


def stored_forecasts(home):
    files = home.glob("store/imported/watches/*/forecasts/*.json")
    return {file.name: json.loads(file.read_text())["record"] | {"time": None} for file in files}


def test_a_forecast_is_stored_at_each_doubling_and_scored_when_it_is_due(log):
    first, *_, last = (look(log, HEADER, *ROWS[:count]) for count in (6, 11, 13, 30, 50))
    assert [(each.from_compute, each.score is None) for each in last.forecasts] == [
        (600, False),
        (1200, False),
        (2400, False),
        (4800, True),
    ]
    assert (
        first.forecasts[0].forecast.score == pytest.approx(first.forecast[0].score) and first.forecasts[0].score is None
    )
    due = last.forecasts[2]
    assert due.score == pytest.approx(CURVE.score[43:48].mean()) and due.compute == 4600 and due.forecast_held
    assert middles(last) == pytest.approx(middles(rlscale.fit(log)), abs=1e-5)


def test_a_watch_learns_its_width_from_its_forecasts_that_came_due(log, home):
    results = [look(log, HEADER, *ROWS[:count]) for count in (6, 12, 24)]
    stored = [json.loads(file.read_text())["record"] for file in home.rglob("forecasts/*.json")]
    assert sorted((each["from_step"], each["width"]["cases"]) for each in stored) == [(6, 0), (12, 1), (24, 2)]
    shown, lone = results[-1].forecast[0], rlscale.fit(log).forecast[0]
    assert shown.low == pytest.approx(results[-1].forecasts[-1].forecast.low) != pytest.approx(lone.low)


def test_no_forecast_is_made_after_the_fact(log):
    assert [(each.from_compute, each.score) for each in look(log, HEADER, *ROWS).forecasts] == [(4800, None)]


def test_a_killed_watch_ends_with_the_forecasts_of_an_undisturbed_one(log, home, tmp_path, monkeypatch):
    def start():
        return subprocess.Popen([*RLSCALE, "watch", log, "--every", "0.01", "--json"], stdout=subprocess.PIPE)

    def has_read(count):
        return any(len(json.loads(file.read_text())["record"]["score"]) == count for file in home.rglob("points.json"))

    process = start()
    with log.open("w", buffering=1) as file:
        file.write(HEADER)
        for count, row in enumerate(ROWS, 1):
            file.write(row)
            if count == 20:
                process.kill()
                process.communicate()
            process = start() if count == 30 else process
            wait_for(lambda: 20 <= count < 30 or has_read(count), pause=0.01)  # noqa: B023
    wait_for(lambda: len(stored_forecasts(home)) == 4)
    process.send_signal(signal.SIGTERM)
    assert len(json.loads(process.communicate()[0])["forecasts"]) == 4 and process.returncode == 0

    monkeypatch.setenv("RLSCALE_HOME", str(tmp_path / "undisturbed"))
    for count in range(1, len(ROWS) + 1):
        look(log, HEADER, *ROWS[:count])
    assert stored_forecasts(home) == stored_forecasts(tmp_path / "undisturbed")


@pytest.mark.parametrize(
    ("name", "row", "half"),
    [
        ("a.csv", "{},{}\n", "700,0."),
        ("a.jsonl", '{{"step": {}, "score": {}}}\n', '{"step": 7'),
        ("a.log", "step {} score={}\n", "step 700 score=0 é"),
    ],
)
def test_a_half_written_line_is_not_a_point(tmp_path, name, row, half):
    text = HEADER * (name == "a.csv") + "".join(row.format(*each.strip().split(",")) for each in ROWS[:6])
    (tmp_path / name).write_bytes((text + half).encode()[:-1])
    assert rlscale.watch(tmp_path / name, once=True).last.compute == 600


@pytest.mark.parametrize("start", [HEADER, "", "\0" * 99])
def test_a_rotated_file_goes_on_from_the_points_that_it_lost(log, start):
    before = look(log, HEADER, *ROWS[:30])
    assert look(log, "").points == look(log, start).points == 30
    after = look(log, start, *ROWS[30:])
    assert middles(after) == pytest.approx(middles(look(log.with_name("whole.csv"), HEADER, *ROWS)), abs=1e-5)
    assert after.forecasts[0].from_compute == before.forecasts[0].from_compute and after.forecasts[0].score


def test_lines_that_were_rotated_away_between_two_looks_are_read_from_their_files(log):
    log.with_name("train.csv.9").write_text(HEADER + "1050,0.99\n")
    os.utime(log.with_name("train.csv.9"), (1, 1))
    look(log, HEADER, *ROWS[:10])
    log.with_name("train.csv.2.gz").write_bytes(gzip.compress("".join([HEADER, *ROWS[:20]]).encode()))
    log.with_name("train.csv.1").write_text("".join(ROWS[20:30]))
    log.with_name("train.csv.3").write_text(HEADER + "100,0.99\n1050,0.99\n")
    after, whole = look(log, *ROWS[30:]), look(log.with_name("whole.csv"), HEADER, *ROWS)
    assert after.points == 50 and middles(after) == pytest.approx(middles(whole), abs=1e-5)


@pytest.mark.parametrize("is_appended", [False, True])
def test_a_collapse_is_reported_once_and_a_restarted_run_begins_clean(log, is_appended):
    healthy, collapsed = look(log, HEADER, *ROWS), look(log, HEADER, *ROWS, *COLLAPSE[:4])
    later = look(log, HEADER, *ROWS, *COLLAPSE)
    assert [each.new_alerts for each in (healthy, collapsed, later)] == [[], ["collapse"], []]
    assert [each.advice.action for each in (healthy, collapsed, later)] == ["continue", "stop", "stop"]
    assert [alert.compute for alert in later.alerts] == [5400] and look(log, "").advice.action == "continue"

    kept = [HEADER, *(ROWS + COLLAPSE if is_appended else [])]
    resumed = look(log, *kept, "4900,0.5\n")
    assert (resumed.points, resumed.alerts, resumed.advice.action) == (49, [], "continue") and resumed.forecasts
    restarted = look(log, *kept, "100,0.1\n")
    assert (restarted.points, restarted.alerts, restarted.forecasts) == (1, [], [])


def test_a_plateau_and_a_target_must_last_before_they_stop_a_run(log):
    noise = np.random.default_rng(0).normal(0, 0.002, 200)
    rows = [f"{step},{0.5 - 0.3 * 0.8**step + noise[step]}\n" for step in range(200)]
    early = look(log, HEADER, *(f"{step},{0.5 + noise[step]}\n" for step in range(100)))
    assert early.advice.has_grounds_to_stop and (early.advice.action, early.alerts) == ("continue", [])
    assert look(log, HEADER, *rows).new_alerts == ["plateau"]
    assert look(log, HEADER, *rows, target=0.9).new_alerts == ["target_out_of_reach"]
    assert look(log, HEADER, *rows, target=0.4).new_alerts == ["target_reached"]
    assert look(log, HEADER, *ROWS[:30], target=0.55).alerts == []


@pytest.mark.parametrize("seed", range(12))
def test_fit_says_to_stop_exactly_when_a_watch_of_the_same_points_raises_an_alert(log, seed):
    rng = np.random.default_rng(seed)
    steps = np.arange(1.0, rng.integers(8, 80))
    levels = 0.6 - 0.4 * np.exp(-steps / rng.choice([2, 10, 100]))
    levels[int(rng.uniform(0.7, 1) * len(steps)) :] *= rng.choice([1, 1, 0.8, 0.2])
    write_curve(log, Curve(steps, levels + rng.normal(0, 0.005, len(steps))))
    options = {"target": [None, 0.5, 0.95][seed % 3], "at": [[], [200]][seed % 2]}
    advice, watched = rlscale.fit(log, **options).advice, rlscale.watch(log, once=True, **options)
    assert advice == watched.advice
    assert (advice.action == "stop") == bool(watched.new_alerts)


def test_the_exit_code_says_stop_only_on_request(log, capsys):
    log.write_text("".join([HEADER, *ROWS]))
    assert main(["watch", str(log), "--once", "--exit-code"]) == 0
    log.write_text("".join([HEADER, *ROWS, *COLLAPSE]))
    assert [
        main(["watch", str(log), *flags]) for flags in (["--once"], ["--once", "--exit-code"], ["--exit-code"])
    ] == [0, 3, 3]
    assert capsys.readouterr().out.count("Alert at step 5,800: The run collapsed") == 1


def test_it_waits_for_a_run_to_begin_but_not_through_a_mistake(log):
    with pytest.raises(UserError, match="There is no file"):
        rlscale.watch(log, once=True)
    stages = iter([HEADER, "".join([HEADER, *ROWS, *COLLAPSE]), ""])
    assert rlscale.watch(
        log, exit_code=True, every_seconds=0.01, on_update=lambda _: log.write_text(next(stages))
    ).alerts
    log.write_text(HEADER + ROWS[0])
    with pytest.raises(UserError, match="no values in a column 'reward'"):
        rlscale.watch(log, y="reward")


def test_an_mlflow_run_is_followed(tmp_path):
    client = open_client()
    run = client.create_run(client.create_experiment("e", str(tmp_path))).info.run_id

    def train():
        for step, score in (row.split(",") for row in ROWS + COLLAPSE):
            client.log_metric(run, "reward", float(score), step=int(step))

    (trainer := threading.Thread(target=train)).start()
    assert rlscale.watch(f"runs:/{run}", exit_code=True, every_seconds=0.01).alerts[0].kind == "collapse"
    trainer.join()


def test_an_alert_that_prefect_did_not_get_is_kept_for_the_next_look(log, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{free_port()}/api")
    result = look(log, HEADER, *ROWS, *COLLAPSE)
    assert not result.alerts[0].is_sent and "Prefect was not told" in result.warnings[-1]


def test_a_watch_that_a_release_stored_goes_on_and_sends_no_alert_again(log, tmp_path, monkeypatch):
    release = Path(__file__).parents[2] / "released/af64c3d"
    with tarfile.open(release / "store.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("RLSCALE_STORE", str(tmp_path / "store"))
    [folder] = (tmp_path / "store/imported/watches").iterdir()
    [file] = folder.glob("alerts/*.json")
    sent = json.loads(file.read_text())["record"] | {"is_sent": True}
    file.write_text(json.dumps({"format": 1, "sha256": digest(sent), "record": sent}))
    # A watch is named after its log's address, which is not where this one is.
    monkeypatch.setattr("rlscale.api.watching.content_id", lambda _: folder.name)
    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{free_port()}/api")

    # The file has been rotated since, so the first 39 points and the header are in the store alone.
    rows = [f"{step},0.09,0.001\n" for step in range(40, 50)]
    for result in (look(log, *rows), look(log, *rows)):
        assert (result.points, result.new_alerts, result.advice.action) == (49, [], "stop")
        assert [(each.id, each.is_sent) for each in result.alerts] == [(sent["id"], True)]
        assert [each.forecast_held for each in result.forecasts] == [True, True, False, None]
        assert "Prefect" not in " ".join(result.warnings)


def test_an_alert_is_shown_as_sent_once_the_store_says_so(log):
    [alert] = look(log, HEADER, *ROWS, *COLLAPSE).alerts
    assert not alert.is_sent and alert.details == {"compute": 5800}
    mark_sent(open_store(None, LOGS_STORE, writable=True), [alert])
    assert rlscale.watch(log, once=True).alerts[0].is_sent


def test_an_imported_log_and_a_watched_one_are_the_same_kind_of_arm(log):
    look(log, "step,score,entropy\n", *(row.replace("\n", ",0.5\n") for row in ROWS))
    rlscale.import_logs([log])
    store = open_store(None, LOGS_STORE)
    imported, watched = (LogDriver(store, f"{kind}/{store.backend.children(kind)[0]}") for kind in ("runs", "watches"))
    assert imported.curve().score.tolist() == watched.curve().score.tolist() == CURVE.score.tolist()
    assert imported.describe().settings == watched.describe().settings and watched.describe().source == str(log)
    assert imported.signals()["entropy"].values.tolist() == [0.5] * 50


def test_a_trainers_folder_is_read_from_the_state_that_was_saved_last(tmp_path):
    for saved_at, steps in enumerate([90, 100, 70]):
        (path := tmp_path / f"run/checkpoint-{steps}/trainer_state.json").parent.mkdir(parents=True)
        path.write_text(json.dumps({"log_history": [{"step": step + 1, "reward": 0.5} for step in range(steps)]}))
        os.utime(path, (saved_at, saved_at))
    assert (rlscale.watch(tmp_path / "run", once=True).points, rlscale.fit(tmp_path / "run").points) == (70, 100)
