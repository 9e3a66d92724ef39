"""One study, run and extended through the command line as a user would."""

import json
import signal
import sqlite3
import subprocess

import psutil
import pytest

from rlscale.components.storage.store import open_store
from rlscale.components.system.child import free_port
from support import RLSCALE, SMALL, as_flags, call_cli, cli_json, climb, last_checkpoint, run_cli, small_study

pytestmark = pytest.mark.xdist_group("study")

SETTINGS = [*SMALL, "checkpoints.per_doubling=4"]
GROWN = [
    "tiers.budgets=[2, 6, 12]",
    "suites.1={name: longer, data: {source: 'generator:largest_digit', limit: 9, options: {digits: 6}}}",
]


@pytest.fixture(scope="module")
def study_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def runs(study_home):
    steps = {"first": ["tiers.budgets=[2, 6]"], "tier": GROWN[:1], "suite": GROWN, "again": GROWN}
    return {
        name: run_cli("run", "smoke", "--json", *as_flags(SETTINGS + extra), home=study_home, FORCE_COLOR="1")
        for name, extra in steps.items()
    }


@pytest.fixture(scope="module")
def results(runs):
    assert [run.returncode for run in runs.values()] == [0] * 4, [run.stderr for run in runs.values()]
    return {name: json.loads(run.stdout) for name, run in runs.items()}


def test_the_json_keeps_the_public_contract(results, study_home):
    result = results["tier"]
    assert result["report"] == str(study_home / "store/smoke/report.html")
    assert result["mlflow_url"].endswith("/runs?viewStateShareKey=rlscale&workflowType=machine_learning")
    [arm] = result["arms"]
    assert (arm["name"], arm["suite"], arm["status"]) == ("scratch/grpo/seed0", "held-out", "finished")
    assert [point["step"] for point in arm["curve"]] == [0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12]
    assert all(0 <= p["low"] <= p["score"] < p["high"] < p["low"] + 0.3 for p in arm["curve"])
    assert [tier["forecast"] for tier in arm["tiers"][:2]] == [None, None]
    last = arm["tiers"][2]
    assert (last["flops"], last["score"]) == (arm["curve"][-1]["flops"], arm["curve"][-1]["score"])
    forecast = last["forecast"]
    assert (forecast["from_step"], forecast["flops"]) == (6, last["flops"])
    assert 0 <= forecast["low"] <= forecast["score"] < forecast["high"] <= 1
    assert last["forecast_held"] == (forecast["low"] <= last["score"] <= forecast["high"])


def test_only_new_work_is_done(runs, results, study_home):
    assert [result["steps_trained"] for result in results.values()] == [6, 6, 0, 0]
    assert "on longer" in runs["suite"].stderr and ": 0." not in runs["again"].stderr
    assert len(list(study_home.glob("logs/*trainer*"))) == 3
    assert results["again"]["arms"] == results["suite"]["arms"]
    assert results["suite"]["arms"][0]["curve"] == results["tier"]["arms"][0]["curve"]


def test_a_tier_added_later_gives_the_weights_of_one_long_run(results, study_home, store):
    long_run = climb(store, small_study("tiers.budgets=[12]")).arms[0]
    extended = last_checkpoint(open_store(str(study_home / "store"), "smoke"), results["tier"]["arms"][0]["id"])
    assert extended.weights_id == last_checkpoint(store, long_run.id).weights_id


def test_only_our_own_lines_reach_the_terminal(runs):
    ours = ("Training problems", "Suite problems", "  Training tier", "  Evaluating step", "scratch/grpo/seed0, step")
    assert [line for run in runs.values() for line in run.stderr.splitlines() if not line.startswith(ours)] == []


def test_prefect_knows_the_work_by_name(results, study_home):
    with sqlite3.connect(study_home / "prefect/prefect.db") as database:
        flows, tasks = (set(database.execute(f"select name, state_type from {t}")) for t in ("flow_run", "task_run"))
    assert flows == {(name, "COMPLETED") for name in ("smoke", "Prepare data")}
    of_arm = ("Train tier 3 from step 6", "Evaluate step 12 on longer")
    names = ["Pin scratch", *(f"scratch/grpo/seed0: {each}" for each in of_arm), "Publish to MLflow"]
    assert {(name, "COMPLETED") for name in names} <= tasks
    assert {state for _, state in tasks} == {"COMPLETED"}


def test_mlflow_has_one_run_an_arm_and_one_value_a_step(results, study_home):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{study_home}/mlflow/mlflow.db")
    child, parent = client.search_runs([client.get_experiment_by_name("smoke").experiment_id])
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert (parent.info.status, child.info.status, child.data.params["recipes.lr"]) == ("FINISHED", "FINISHED", "0.001")

    def history(key):
        return sorted((point.step, point.value) for point in client.get_metric_history(child.info.run_id, key))

    curve = results["again"]["arms"][0]["curve"]
    assert history("score") == [(point["step"], point["score"]) for point in curve]
    assert history("eval/held-out/pass_at_4")[-1] == (12, curve[-1]["pass_at_k"][-1]["score"])
    assert [step for step, _ in history("train/reward")] == list(range(1, 13))
    assert history("ledger/flops")[-1] == (12, curve[-1]["flops"])
    assert parent.data.metrics["analysis/scratch/grpo/cost/deployment_multiple"] > 0
    assert len(history("forecast/held-out/score")) == 1 and len(history("eval/longer/score")) == 12
    files = [{each.path for each in client.list_artifacts(run.info.run_id)} for run in (parent, child)]
    assert files == [
        {"analyses", "analyses.json", "report.html", "scaling.png", "study.yaml"},
        {"result.json", "samples.json", "scaling.png"},
    ]


def test_status_report_and_export_read_the_store(results, study_home, tmp_path):
    assert cli_json("status", "smoke", home=study_home)["arms"] == results["again"]["arms"]
    assert "scratch/grpo/seed0" in call_cli("status", home=study_home).stdout
    (study_home / "store/smoke/report.html").unlink()
    assert cli_json("report", "smoke", home=study_home) == {"report": results["again"]["report"]}
    assert (study_home / "store/smoke/report.html").is_file()
    assert cli_json("export", "smoke", tmp_path / "out", "--step", 6, home=study_home)["step"] == 6
    assert (tmp_path / "out/model.safetensors").is_file()


def test_ui_opens_mlflow_on_the_runs_view(results, study_home, page, monkeypatch):
    monkeypatch.setenv("RLSCALE_HOME", str(study_home))
    words = [*RLSCALE, "ui", "--json", "--no-browser", f"--port={free_port()}"]
    with psutil.Popen(words, stdout=subprocess.PIPE, text=True) as ui:
        try:
            page.goto(json.loads(ui.stdout.readline())["mlflow_url"])
            page.locator(".ag-row").get_by_role("link", name="scratch/grpo/seed0").click(timeout=120_000)
            page.get_by_text(results["again"]["arms"][0]["answer"][:30]).first.wait_for(timeout=120_000)
            servers = ui.children(recursive=True)
        finally:
            ui.send_signal(signal.SIGINT)
        assert ui.wait() == 0
    assert psutil.wait_procs(servers, timeout=60)[1] == []
