"""Deploying to a real Prefect server, and deploying again."""

import os
import re

import httpx
import pytest
from prefect import get_client, suspend_flow_run
from prefect.exceptions import Pause
from prefect.flow_engine import run_flow

import rlscale
from rlscale.components.storage.study_file import read_study
from rlscale.flows import study as flows
from rlscale.presets import find_study_file
from rlscale.tasks.prefect_client import connected
from servers import Prefect
from support import SMALL, wait_for

GRID = [f"grid.recipes.lr={[n / 1e5 for n in range(1, 31)]}", f"grid.recipes.prompts_per_step={[*range(1, 31)]}"]


@pytest.fixture
def prefect(stack):
    """The server, with a pool that has no worker, so that runs stay as they were made."""
    prefect = Prefect(stack.environment["PREFECT_API_URL"])
    if not prefect("POST", "/work_pools/filter", {"work_pools": {"name": {"any_": ["idle"]}}}):
        prefect("POST", "/work_pools/", {"name": "idle", "type": "process"})
    return prefect


@pytest.fixture
def deploy(request, prefect):
    name = request.node.name[5:45].replace("[", "-").replace("]", "")
    return lambda *overrides, **options: rlscale.deploy("smoke", [*SMALL, f"name={name}", *overrides], **options)


def start_here(flow, run):
    """Start a run that was made on the server in this process, as a worker's own would."""
    with connected(os.environ["PREFECT_API_URL"]), get_client(sync_client=True) as client:
        found = client.read_flow_run(run)
        return run_flow(flow, flow_run=found, parameters=found.parameters)


def study_of_run(run, monkeypatch):
    """Start a run of the study flow, and end it as soon as it has settled on its study."""

    def stop(study, *_):
        raise LookupError(study)

    monkeypatch.setattr(flows, "prepare_data", stop)
    with pytest.raises(LookupError) as stopped:
        start_here(flows.run_study, run)
    return stopped.value.args[0]


def watch_of(prefect, deployment):
    return next(
        (each for each in prefect("POST", "/automations/filter", {}) if deployment in str(each["trigger"])), None
    )


def lr_and_limit(parameters):
    return read_study(parameters["study"]).recipes[0].lr, parameters.get("max_tiers")


def test_what_was_set_in_prefect_stays_and_runs_the_new_study(prefect, deploy):
    route = f"/deployments/{(first := deploy('recipes.lr=0.1', pool='idle')).id}"
    before = prefect("GET", route)
    variables = {"env": before["job_variables"]["env"] | {"HF_HOME": "/data"}, "working_dir": "/work"}
    edits = {"job_variables": variables, "tags": ["lab"], "concurrency_limit": 1, "work_queue_name": "night"}
    prefect("PATCH", route, edits | {"parameters": before["parameters"] | {"max_tiers": 2}, "work_pool_name": "idle"})
    # Prefect's UI gives a schedule a copy of all the parameters.
    nightly = {"schedule": {"cron": "0 2 * * *"}, "parameters": before["parameters"] | {"max_tiers": 3}}
    prefect("POST", f"{route}/schedules", [nightly, {"schedule": {"interval": 3600}, "active": False}])
    waiting = prefect.trigger(first.id, max_tiers=4)

    second = deploy("recipes.lr=0.2")

    after = prefect("GET", route)
    assert sorted(each["active"] for each in after["schedules"]) == [False, True]
    assert lr_and_limit(after["parameters"]) == (0.2, 2)
    assert (after["work_pool_name"], after["work_queue_name"], after["tags"]) == ("idle", "night", ["lab"])
    assert (after["job_variables"], after["global_concurrency_limit"]["limit"]) == (variables, 1)
    prefect("POST", f"{route}/schedule", {})
    runs = {run["id"]: lr_and_limit(run["parameters"]) for run in prefect.runs_of(first.id)}
    assert runs.pop(waiting) == (0.2, 4) and set(runs.values()) == {(0.2, 3)}
    assert "0 2 * * * (max_tiers 3)" in second.schedule and second.each_run == {"max_tiers": 2}

    prefect("POST", f"{route}/pause_deployment")
    third = deploy("recipes.lr=0.2", cron="0 2 * * *", pool="rlscale")
    assert (third.paused, third.pool, third.each_run) == (True, "rlscale", {"max_tiers": 2})
    assert len(prefect("GET", route)["schedules"]) == 2


@pytest.mark.parametrize("has_slug", [True, False])
def test_a_new_cron_replaces_only_the_schedule_that_deploy_gave(prefect, deploy, has_slug):
    route = f"/deployments/{deploy(f'name=cron-{has_slug}', cron='0 1 * * *', pool='idle').id}"
    before = prefect("GET", route)
    prefect("PATCH", f"{route}/schedules/{before['schedules'][0]['id']}", {} if has_slug else {"slug": None})
    prefect("POST", f"{route}/schedules", [{"schedule": {"cron": "0 2 * * *"}, "parameters": before["parameters"]}])

    deploy(f"name=cron-{has_slug}", cron="0 3 * * *", max_tiers=5)

    after = prefect("GET", route)
    limits = {
        each["schedule"]["cron"]: (after["parameters"] | each["parameters"])["max_tiers"] for each in after["schedules"]
    }
    assert before["parameters"]["max_tiers"] == 1 and limits == {"0 2 * * *": 5, "0 3 * * *": 5}


def test_a_schedule_climbs_one_tier_though_the_form_has_saved_empty_limits(prefect, deploy):
    route = f"/deployments/{deploy(pool='idle').id}"
    prefect("PATCH", route, {"parameters": prefect("GET", route)["parameters"] | {"max_device_hours": None}})
    assert deploy(cron="0 2 * * *").each_run == {"max_tiers": 1}


def test_a_second_file_of_the_same_name_takes_neither_the_deployment_nor_the_results(prefect, tmp_path):
    a, b = (tmp_path / folder / "twin.yaml" for folder in "ab")
    for file, seed in ((a, 0), (b, 1)):
        file.parent.mkdir()
        text = find_study_file("smoke").read_text().replace("name: smoke\n", "")
        file.write_text(f"{text}seeds: [{seed}]\nstore: {tmp_path / 'store'}\n")
    deployment = rlscale.deploy(a, SMALL, flow="data").id
    with pytest.raises(rlscale.UserError, match="would share a deployment"):
        rlscale.deploy(b, SMALL, flow="data")
    assert prefect.outcome(prefect.trigger(deployment))["type"] == "COMPLETED"
    with pytest.raises(rlscale.UserError, match=f"last run from {a}"):
        rlscale.status(b, SMALL)


def test_a_run_takes_overrides_or_a_study_of_its_own_and_the_server_checks_its_limits(prefect, deploy, monkeypatch):
    deployment = deploy(pool="idle").id
    changed = prefect.trigger(deployment, overrides="recipes.algorithm=dapo", stop_if_changed=False)
    assert (
        study_of_run(changed, monkeypatch).recipes
        == rlscale.load_study("smoke", [*SMALL, "recipes.algorithm=dapo"]).recipes
    )
    own = rlscale.load_study("smoke", ["seeds=7"]).model_dump(mode="json")
    assert study_of_run(prefect.trigger(deployment, study=own), monkeypatch).seeds == [7]
    with pytest.raises(rlscale.UserError, match="not given as text"):
        study_of_run(prefect.trigger(deployment, study=own, overrides="seeds=8"), monkeypatch)
    with pytest.raises(httpx.HTTPStatusError, match="409"):
        prefect.trigger(deployment, max_tiers=0)


def test_a_deployment_that_held_its_study_twice_still_runs_and_then_holds_it_once(prefect, deploy, monkeypatch):
    route = f"/deployments/{(deployment := deploy(pool='idle').id)}"
    today = prefect("GET", route)["parameters"]
    spelt_out = read_study(today["study"]).model_dump(mode="json")
    spelt_out["hardware"] |= {"micro_batch_tokens": 2048, "automatic": ["micro_batch_tokens"]}
    spelt_out["hardware"]["vllm"]["host"] = "127.0.0.1"
    earlier = today | {"study": spelt_out, "study_file": today["study"]}
    prefect("PATCH", route, {"parameters": earlier, "enforce_parameter_schema": False})
    prefect("POST", f"{route}/schedules", [{"schedule": {"cron": "0 2 * * *"}, "parameters": earlier, "active": False}])
    assert study_of_run(prefect.trigger(deployment), monkeypatch).hardware.micro_batch_tokens is None
    waiting = prefect.trigger(deployment)

    deploy()

    after = prefect("GET", route)
    copies = [after, after["schedules"][0], prefect("GET", f"/flow_runs/{waiting}")]
    assert [each["parameters"] for each in copies] == [today] * 3


def test_a_grid_of_900_recipes_deploys_and_reaches_the_flow_whole(prefect, deploy):
    deployment = deploy(*GRID, pool="idle")
    parameters = prefect("GET", f"/flow_runs/{prefect.trigger(deployment.id)}")["parameters"]
    study = flows.run_study.validate_parameters(parameters)["study"]
    assert len(study.recipes) == 900 and study == rlscale.load_study("smoke", [*SMALL, f"name={study.name}", *GRID])
    with pytest.raises(rlscale.UserError, match="makes its recipes with `grid`"):
        rlscale.deploy(study)


def test_a_grid_of_900_recipes_runs(stack):
    result = rlscale.run("smoke", [*SMALL, "name=large", "budget.flops=1", *GRID])
    assert len(result.arms) == 900 and result.mlflow_url


def test_the_watch_for_crashes_is_named_after_its_deployment_and_goes_after_it(prefect, deploy):
    first = deploy(pool="idle")
    assert watch_of(prefect, first.id)["name"] == f"rlscale: crashed runs of {first.name}"
    prefect("DELETE", f"/deployments/{first.id}")
    second = deploy("name=another", pool="idle")
    assert watch_of(prefect, first.id) is None and watch_of(prefect, second.id)


def test_a_wrong_override_is_one_sentence_and_the_forms_that_people_type_are_taken(prefect, deploy, monkeypatch):
    deployment = deploy(pool="idle").id
    typed = prefect.trigger(deployment, overrides="recipes.lr: 3e-4\n--set seeds=[4]", stop_if_changed=False)
    study = study_of_run(typed, monkeypatch)
    assert (study.recipes[0].lr, study.seeds) == (3e-4, [4])
    with pytest.raises(rlscale.UserError) as mistake:
        study_of_run(wrong := prefect.trigger(deployment, overrides="recipes.lrr=1"), monkeypatch)
    log = prefect.log_of(wrong, until="Finished in state")
    assert str(mistake.value) in log and "Traceback" not in " ".join(log)


def test_a_cancelled_run_says_where_it_stopped_and_its_retry_where_it_goes_on(prefect, deploy, tmp_path):
    run = prefect.trigger(deploy(f"store={tmp_path}", "tiers.budgets=[100000]").id)

    def progress():
        return [each["description"] for each in prefect.artifacts_of(run) if each["type"] == "progress"]

    wait_for(lambda: "About" in str(progress()), pause=1)
    prefect("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING", "name": "Cancelling"}})
    assert prefect.outcome(run)["type"] == "CANCELLED"
    log = " ".join(prefect.log_of(run, until="Finished in state"))
    [step] = re.findall(r"was stopped. It is stored up to step (\d+)", log)
    assert "Crash detected" not in log and "stopped early" in progress()[0]

    limited = prefect("GET", f"/flow_runs/{run}")["parameters"] | {"max_device_hours": 1e-6}
    prefect("PATCH", f"/flow_runs/{run}", {"parameters": limited})
    prefect("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "SCHEDULED"}, "force": True})
    assert prefect.outcome(run)["type"] == "COMPLETED"
    prefect.log_of(run, until=f"goes on from step {step},")
    assert progress() == ["This run's work is done."]


def test_a_suspended_run_ends_its_heartbeats_with_an_event_that_the_watch_for_crashes_expects(
    prefect, deploy, monkeypatch
):
    deployment = deploy(flow="report", pool="idle").id

    def watch():
        return watch_of(prefect, deployment)

    older = {"name": f"rlscale: crashed runs of {deployment}", "actions": watch()["actions"]}
    older["trigger"] = watch()["trigger"] | {"expect": ["prefect.flow-run.heartbeat"]}
    prefect("PUT", f"/automations/{watch()['id']}", older)
    run = prefect.trigger(deploy(flow="report").id)
    monkeypatch.setattr(flows, "load_manifest", lambda _: suspend_flow_run())
    with pytest.raises(Pause):
        start_here(flows.report_study, run)

    trigger = watch()["trigger"]
    assert prefect.state(run)["name"] == "Suspended" and "prefect.flow-run.Suspended" in trigger["expect"]
    ours = {"event": {"prefix": ["rlscale."]}, "resource": {"id": [f"prefect.flow-run.{run}"]}}
    [event] = wait_for(lambda: prefect("POST", "/events/filter", {"filter": ours})["events"], 60, pause=0.5)
    assert event["event"] in trigger["expect"]
    assert trigger["match_related"]["prefect.resource.id"] in [each["prefect.resource.id"] for each in event["related"]]
