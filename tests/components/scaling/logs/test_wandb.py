"""Runs that W&B's own package wrote offline, and its own client against a server on this machine."""

import json
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rlscale
from rlscale import UserError
from rlscale.components.scaling.logs.runs import read_entries
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.logs.table import NoValuesYet

TRAINER = """
import os, shutil, time, wandb

def start(id, lr):
    quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_save_requirements=False, silent=True)
    config = {"optim": {"lr": lr}, "hf_token": "x"}
    return wandb.init(project="p", id=id, name=f"lr {lr}", config=config, settings=quiet)

def train(run, steps, gain):
    for step in steps:
        run.log({"profiling/generate": 1.5})
        values = {"train/reward": gain * step, "train/global_step": step, "train/num_tokens": 1000 * step}
        run.log(values | {"rewards": wandb.Histogram([0, 1]), "sample": "text " * (9000 if step == 7 else 1)})

with start("a", 1e-5) as run:
    train(run, range(1, 31), 0.01)
    while os.path.getsize(run.settings.sync_file) < 4 * 32768:
        time.sleep(0.02)
    shutil.copy(run.settings.sync_file, "live.wandb")
with start("b", 2e-5) as run:
    train(run, range(1, 21), 0.02)
with start("crashed", 3e-5):
    time.sleep(1)
with start("b", 2e-5) as run:
    train(run, range(16, 31), 0.02)
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("wandb-home"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_DIR"):
            patch.setenv(name, folder)
        yield patch


@pytest.fixture(scope="module")
def folder(tmp_path_factory, environment):
    folder = tmp_path_factory.mktemp("trainer")
    with environment.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_DIR", str(folder))
        subprocess.run([sys.executable, "-c", TRAINER], cwd=folder, check=True, timeout=200)
    return folder / "wandb"


def test_an_offline_run_is_read_by_the_trainers_step(folder):
    [run] = folder.glob("*-a")
    for source in (run, run / "run-a.wandb"):
        log = rlscale.read_log(source)
        assert (log.name, log.format, log.x, log.y) == ("lr 1e-05", "W&B run", "train/global_step", "train/reward")
        assert log.series.settings == {"optim.lr": "1e-05"}
        assert log.to_frame()[["compute", "score", "tokens"]].values.tolist() == [
            [step, 0.01 * step, 1000 * step] for step in range(1, 31)
        ]
    assert rlscale.fit(run).points == 30
    assert 10 < rlscale.watch(folder.parent / "live.wandb", once=True).points <= 30


def test_a_resumed_run_is_one_run_and_a_folder_holds_several(folder):
    for part in (*folder.glob("*-b"), folder / "latest-run"):
        assert rlscale.read_log(part).to_frame().compute.tolist() == list(range(1, 31))
    notes = []
    assert list(read_entries(folder, Selection(), notes=notes)) == ["lr 1e-05", "lr 2e-05"]
    assert len(notes) == 1 and "crashed" in notes[0]
    with pytest.raises(UserError, match="holds 3 runs"):
        rlscale.fit(folder)
    with pytest.raises(UserError, match=r"their 'optim\.lr' is 1e-05 and 2e-05"):
        rlscale.read_log([*folder.glob("*-a"), folder / "latest-run"])
    imported = rlscale.import_logs([*folder.glob("*-a"), *folder.glob("*-b")])
    assert [(run.name, run.points) for run in imported.runs] == [("lr 1e-05", 30), ("lr 2e-05", 30)]


@pytest.mark.parametrize("padding", [0, 40_000])
def test_a_file_that_is_cut_short_gives_the_steps_before_the_cut(folder, tmp_path, padding):
    whole, counts = next(folder.glob("*-a/*.wandb")).read_bytes(), []
    for end in sorted([0, 3, 7, 32_768, 32_770, *range(100, len(whole), 2999), len(whole)]):
        (tmp_path / "cut.wandb").write_bytes(whole[:end] + bytes(padding * (end >= 7)))
        try:
            steps = rlscale.read_log(tmp_path / "cut.wandb", y="train/reward").series.seeds[0].compute.tolist()
        except NoValuesYet:
            steps = []
        assert steps == list(range(1, len(steps) + 1))
        counts.append(len(steps))
    assert counts == sorted(counts) and counts[-1] == 30 and len(set(counts)) > 10


def test_damage_and_a_missing_package_are_named(folder, tmp_path, monkeypatch):
    file = shutil.copy(next(folder.glob("*-a/*.wandb")), tmp_path / "a.wandb")
    file.write_bytes(file.read_bytes().replace(b"0.15", b"0.95"))
    with pytest.raises(UserError, match="is damaged at byte"):
        rlscale.read_log(file)
    monkeypatch.setitem(sys.modules, "wandb", None)
    for source in (file, "wandb:lab/sweep/a"):
        with pytest.raises(UserError, match="`pip install wandb`"):
            rlscale.read_log(source)


RUNS = {"id1": ("slow", 0.01), "id2": ("fast", 0.02), "id3": ("fast", 0.015)}


def answer(query, variables):
    """Answer the queries of W&B's client, for the project lab/sweep."""
    name = re.search(r"query (\w+)", query)[1]
    if name in ("Viewer", "GetDefaultEntity"):
        return {"viewer": {"id": "1", "entity": "lab", "username": "me"}}
    if name == "ServerFeaturesQuery":
        return {"serverInfo": {"features": []}}
    if (variables.get("entity"), variables.get("project")) != ("lab", "sweep"):
        return {"project": None}
    if name == "Runs":
        wanted = [value for each in json.loads(variables["filters"]).get("$or", []) for value in each.values()]
        config = json.dumps({"lr": {"value": 1e-5}})
        nodes = [
            {"id": id, "name": id, "displayName": shown, "state": "finished", "projectId": 1, "config": config}
            for id, (shown, _) in RUNS.items()
            if not wanted or {id, shown} & set(wanted)
        ]
        page = {"edges": [{"node": node, "cursor": "c"} for node in nodes], "pageInfo": {"hasNextPage": False}}
        return {"project": {"runCount": len(nodes), "runs": page}}
    gain = RUNS[variables.get("run") or variables.get("runName") or variables["name"]][1]
    rows = [{"_step": step, "_runtime": 60 * step, "val/acc": gain * step} for step in range(1, 31)]
    asked = [row for row in rows if variables.get("minStep", 0) <= row["_step"] < variables.get("maxStep", 0)]
    run = {
        "historyKeys": {"lastStep": 30},
        "parquetHistory": {"parquetUrls": [], "liveData": [{"_step": row["_step"]} for row in rows]},
        "history": [json.dumps(row) for row in asked],
    }
    return {"project": {"run": run}}


class Service(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps({"data": answer(request["query"], request.get("variables") or {})}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def service(environment, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        import wandb

        yield
        wandb.teardown()
        server.shutdown()


def test_runs_are_read_by_id_by_name_and_by_project(service):
    log = rlscale.read_log("wandb:lab/sweep/id1")
    assert log.name == "slow" and log.series.settings == {"lr": "1e-05"}
    assert log.to_frame().values.tolist() == [[step, 0.01 * step, 60 * step] for step in range(1, 31)]
    assert rlscale.fit("wandb:lab/sweep/slow").points == rlscale.watch("wandb:lab/sweep/id2", once=True).points == 30
    assert list(read_entries("wandb:lab/sweep", Selection())) == ["slow", "fast", "fast (id3)"]
    assert [run.name for run in rlscale.import_logs(["wandb:lab/sweep"]).runs] == ["slow", "fast", "fast"]
    for source, message in {
        "wandb:lab/sweep/fast": "Give one's id in its place: id2, id3",
        "wandb:lab/sweep/none": "has no run with the id or the name 'none'",
        "wandb:lab/other/id1": "Check the entity and the project",
        "wandb:lab/sweep": "holds 3 runs",
        "wandb:id1": "Write it as wandb:ENTITY/PROJECT/RUN",
    }.items():
        with pytest.raises(UserError, match=message):
            rlscale.read_log(source)
