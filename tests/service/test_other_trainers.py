"""Following another trainer through real servers: checkpoints in S3, a deployment, and an automation."""

import json
from datetime import UTC, datetime

import boto3
import numpy as np
import psutil

import rlscale
from commands import command_study, recipe
from other_trainers import base_model, save_like_trl
from servers import Prefect, mlflow_runs
from support import SMALL, all_gone, as_flags, cli_json, simulated_curve, wait_for, write_curve


def test_a_deployment_scores_what_is_new_under_an_s3_prefix(stack, tmp_path):
    base, s3 = base_model(tmp_path / "base"), boto3.client("s3")
    flags = as_flags([*SMALL, f"models={base}", "suites.unseen=true", "name=following", "store=s3://rlscale/studies"])
    prefect = Prefect(stack.environment["PREFECT_API_URL"])
    deployment = cli_json("deploy", "smoke", "--folder", "s3://rlscale/their-run/", *flags)["id"]

    def upload(step, cut=0):
        for file in save_like_trl(base, tmp_path, step).iterdir():
            body = file.read_bytes()[: file.stat().st_size - cut * (file.suffix == ".safetensors")]
            s3.put_object(Bucket="rlscale", Key=f"their-run/checkpoint-{step}/{file.name}", Body=body)

    upload(1)
    upload(2, cut=9)
    [before] = cli_json("evaluate", "s3://rlscale/their-run", "--study", "smoke", *flags)["arms"]
    upload(2)
    s3.delete_object(Bucket="rlscale", Key="their-run/checkpoint-1/model.safetensors")
    assert prefect.outcome(prefect.trigger(deployment))["type"] == "COMPLETED"

    [after] = cli_json("status", "smoke", *flags)["arms"]
    assert [point["step"] for point in after["curve"]] == [0, 1, 2] and after["curve"][:2] == before["curve"]
    client, _, [run] = mlflow_runs(stack.environment["MLFLOW_TRACKING_URI"], "following")
    assert len(client.get_metric_history(run.info.run_id, "score")) == 3
    assert run.data.tags["checkpoint/step2"] == "s3://rlscale/their-run/checkpoint-2"


def test_a_collapse_is_one_event_that_an_automation_acts_on(stack, tmp_path):
    prefect, log = Prefect(stack.environment["PREFECT_API_URL"]), tmp_path / "train.csv"
    trigger = {"type": "event", "posture": "Reactive", "threshold": 1, "expect": ["rlscale.watch.collapse"]}
    prefect("POST", "/automations/", {"name": "on collapse", "trigger": trigger, "actions": [{"type": "do-nothing"}]})
    with write_curve(log, simulated_curve(np.random.default_rng(0))).open("a") as file:
        file.write("11000,0.02\n12000,0.01\n13000,0.02\n")

    def events(name):
        return prefect("POST", "/events/filter", {"filter": {"event": {"name": [name]}}})["events"]

    def has_acted():
        return any("on collapse" in str(each["resource"]) for each in events("prefect.automation.action.executed"))

    first, second = (cli_json("watch", log, "--once") for _ in range(2))

    assert first["alerts"][0]["is_sent"] and second["new_alerts"] == []
    wait_for(has_acted, 120, pause=1)
    [event] = wait_for(lambda: events("rlscale.watch.collapse"), pause=1)
    assert event["payload"]["source"] == str(log) and "collapsed" in event["payload"]["message"]


def test_a_schedule_drives_trl_a_tier_a_run(stack, tmp_path, monkeypatch):
    # The worker's PATH is not this one, so the study has to name its Python in full.
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    study = rlscale.init(tmp_path / "study.yaml", trainer="trl")
    one_recipe = ["recipes.options.lr=3e-3", "recipes.options.beta=0"]
    flags = as_flags([*one_recipe, "tiers.budgets=[8, 400]", "name=scheduled-trl", f"store={tmp_path}"])
    prefect = Prefect(stack.environment["PREFECT_API_URL"])
    deployment = cli_json("deploy", study, "--every", 3600, *flags)["id"]
    scheduled = min(wait_for(lambda: prefect.runs_of(deployment), pause=1), key=lambda run: run["expected_start_time"])
    now = {"type": "SCHEDULED", "state_details": {"scheduled_time": datetime.now(UTC).isoformat()}}
    prefect("POST", f"/flow_runs/{scheduled['id']}/set_state", {"state": now, "force": True})

    assert prefect.outcome(scheduled["id"])["type"] == "COMPLETED"
    [arm] = cli_json("status", study, *flags)["arms"]
    assert (arm["status"], [tier["score"] is not None for tier in arm["tiers"]]) == ("paused", [True, False])
    _, _, [run] = mlflow_runs(stack.environment["MLFLOW_TRACKING_URI"], "scheduled-trl")
    assert run.data.params["recipes.options.lr"] == "0.003" and "train/reward" in run.data.metrics


def test_prefects_cancel_ends_a_commands_job(stack, tmp_path):
    study = command_study(recipe("--hang-at", 1), settings=["name=cancelled", f"store={tmp_path}"])
    prefect = Prefect(stack.environment["PREFECT_API_URL"])
    run = prefect.trigger(rlscale.deploy(study).id)
    starts = wait_for(lambda: next(tmp_path.glob("cancelled/trainers/*/notes/hung"), None)).with_name("starts")
    trainer = psutil.Process(json.loads(starts.read_text())["pid"])

    prefect("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING", "name": "Cancelling"}})

    assert prefect.outcome(run)["type"] == "CANCELLED"
    wait_for(lambda: all_gone([trainer]), 60)
