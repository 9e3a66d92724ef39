"""The guide to a scheduled sweep, and what a user then finds in Prefect and in MLflow with a browser."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

import rlscale
from guides import follow
from rlscale.components.storage.study_file import as_yaml, parse_yaml
from servers import Prefect, mlflow_runs
from support import as_flags, cli_json, run_cli, simulated_curve, wait_for, write_curve

SMALL_SWEEP = {
    "models": "scratch",
    "environments": {"source": "generator:largest_digit", "verifier": "last_number", "held_out": 128, "limit": 2000},
    "recipes": {"prompts_per_step": 16, "samples_per_prompt": 8, "max_new_tokens": 1, "kl": 0},
    "grid": {"recipes.lr": [1e-8, 3e-3]},
    "tiers": {"unit": "steps", "budgets": [16, 24]},
    "checkpoints": {"per_doubling": 2},
    "decay": None,
}
PREFECTS_OWN_LINES = re.compile("Worker|Process|Flow run|Downloading|Beginning|Finished|Completed|Opening|Starting| >")
EVENTS = {"filter": {"resource": {"id": ["rlscale.study.sweep"]}}}


@pytest.fixture(scope="module")
def sweep(running_stack, tmp_path_factory):
    """The guide's sweep, made small, after the one run that the guide starts."""
    folder = tmp_path_factory.mktemp("sweep")

    def shrink():
        study = folder / "sweep.yaml"
        study.write_text(as_yaml(parse_yaml(study.read_text(), "") | SMALL_SWEEP | {"store": str(folder / "store")}))

    with pytest.MonkeyPatch.context() as patch:
        for name, value in (running_stack.environment | {"PREFECT_HOME": str(folder / "prefect")}).items():
            patch.setenv(name, value)
        steps = follow("scheduled-sweep.md", folder, shrink)
        prefect = Prefect(running_stack.environment["PREFECT_API_URL"])
    deployment = prefect("GET", "/deployments/name/rlscale-study/sweep")["id"]
    [link] = re.findall(r"http\S+", next(printed for command, _, printed in steps if " deploy " in command))
    return SimpleNamespace(file=folder / "sweep.yaml", prefect=prefect, deployment=deployment, link=link)


@pytest.fixture
def screen(page, running_stack):
    # Where Prefect's sign-in page keeps the password.
    password = running_stack.environment["PREFECT_API_AUTH_STRING"]
    page.add_init_script(f"localStorage.setItem('prefect-password', btoa('{password}'))")
    page.set_viewport_size({"width": 1440, "height": 900})
    page.set_default_timeout(120_000)
    expect.set_options(timeout=120_000)
    return page


def keep_picture(page, name):
    if folder := os.environ.get("RLSCALE_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, name))


def artifacts_of(prefect, run_id):
    return prefect("POST", "/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run_id]}}})


def test_a_run_shows_its_progress_and_sends_its_milestones_once(sweep):
    [run] = [each for each in sweep.prefect.runs_of(sweep.deployment) if each["state_type"] == "COMPLETED"]
    [progress] = [each for each in artifacts_of(sweep.prefect, run["id"]) if each["type"] == "progress"]
    assert progress["data"] == 100

    def events():
        return sweep.prefect("POST", "/events/filter", EVENTS)["events"]

    wait_for(lambda: len(events()) >= 3, pause=1)
    assert sorted((each["event"], each["payload"]["arm"]) for each in events()) == [
        ("rlscale.study.arm-parked", "scratch/grpo-lr_1e-8/seed0"),
        ("rlscale.study.tier-finished", "scratch/grpo-lr_1e-8/seed0"),
        ("rlscale.study.tier-finished", "scratch/grpo-lr_3e-3/seed0"),
    ]


def test_the_mlflow_link_shows_the_best_arm_and_its_forecast_and_one_click_every_curve(sweep, stack, screen):
    result = rlscale.status(sweep.file)
    screen.goto(cli_json("sync", sweep.file)["mlflow_url"])

    first = screen.locator(".ag-row[row-index='0']")
    for text in (result.best, "best, paused", str(result.best_arm.outlook[-1])):
        expect(first.get_by_text(text)).to_be_in_viewport(ratio=0.99 if text != result.best else 0.5)
    expect(screen.get_by_text(result.answer)).to_be_in_viewport()
    keep_picture(screen, "mlflow-arms.png")

    screen.locator("label:has(input[value=CHART])").click()
    chart = screen.locator(".js-plotly-plot").first
    # Two scores and a forecast's three lines. MLflow draws each twice.
    expect(chart.locator(".scatterlayer .trace")).to_have_count(2 * (2 + 3))
    expect(chart).to_be_in_viewport(ratio=0.7)
    keep_picture(screen, "mlflow-chart.png")
    drawn = [trace for trace in chart.evaluate("each => each.data.map(({x, y}) => ({x, y}))") if trace["x"]]
    for arm in result.arms:
        trace = next(each for each in drawn if each["y"] == [point.score for point in arm.curve[1:]])
        assert [10**x for x in trace["x"]] == pytest.approx([point.flops for point in arm.curve[1:]])
    far = result.best_arm.outlook[-1]
    assert any((10 ** each["x"][-1], each["y"][-1]) == pytest.approx((far.flops, far.score)) for each in drawn)


def test_the_link_of_an_import_shows_its_log_and_our_arms_in_one_table_and_one_chart(sweep, stack, screen, tmp_path):
    curve = simulated_curve(np.random.default_rng(0), midpoint=10, end=30)
    log = write_curve(tmp_path / "theirs.csv", curve)
    log.write_text(log.read_text().replace("compute,", "step,"))
    rlscale.import_logs([log])
    [link] = re.findall(r"beside the imported logs at (\S+)", run_cli("sync", sweep.file).stderr)
    result = rlscale.status(sweep.file)
    screen.goto(link)

    for name in ("theirs.csv", *(arm.name for arm in result.arms)):
        expect(screen.locator(".ag-row").get_by_text(name).first).to_be_visible()
    screen.locator("label:has(input[value=CHART])").click()
    chart = screen.locator(".js-plotly-plot").first
    expect(chart.locator(".scatterlayer .trace").nth(5)).to_be_attached()
    drawn = chart.evaluate("each => each.data.map(trace => trace.y)")
    assert curve.score.tolist() in drawn and [point.score for point in result.best_arm.curve[1:]] in drawn


@pytest.mark.parametrize("interface", ["", "/v2"])
def test_the_form_opens_on_its_inputs_and_holds_the_study_in_both_of_prefects_interfaces(sweep, screen, interface):
    screen.goto(f"{sweep.link}/run".replace("/deployments/", f"{interface}/deployments/"))
    for name in ("max_tiers", "max_device_hours", "overrides"):
        expect(screen.get_by_text(name).first).to_be_in_viewport(ratio=1)
    expect(screen.locator("textarea").nth(1)).to_have_value(re.compile("name: sweep"))


def test_a_run_started_from_the_form_takes_its_override_and_an_idle_one_publishes_nothing(sweep, stack, screen):
    prefect, known = sweep.prefect, {each["id"] for each in sweep.prefect.runs_of(sweep.deployment)}
    screen.goto(f"{sweep.link}/run".replace("/deployments/", "/v2/deployments/"))
    screen.locator("textarea").first.fill("recipes.lr=2e-3")
    keep_picture(screen, "prefect-form.png")
    screen.get_by_role("button", name="Submit").click()
    [run] = wait_for(
        lambda: [each for each in prefect.runs_of(sweep.deployment) if each["parameters"].get("overrides")]
    )

    assert run["id"] not in known and run["parameters"]["stop_if_changed"] is True
    assert prefect.outcome(run["id"])["type"] == "COMPLETED"
    _, _, children = mlflow_runs(stack.environment["MLFLOW_TRACKING_URI"], "sweep")
    shown = [each.data.params["recipes.lr"] for each in children if each.data.tags["rlscale.current"] == "yes"]
    assert (len(children), shown) == (3, ["0.002"])

    assert prefect.outcome(prefect.trigger(sweep.deployment))["type"] == "COMPLETED"
    written = (report := sweep.file.with_name("store") / "sweep/report.html").stat().st_mtime_ns
    idle = prefect.trigger(sweep.deployment)
    assert prefect.outcome(idle)["type"] == "COMPLETED"
    logs = prefect("POST", "/logs/filter", {"logs": {"flow_run_id": {"any_": [idle]}}})
    ours = [each["message"] for each in logs if not PREFECTS_OWN_LINES.match(each["message"])]
    assert ours == [
        "Nothing to do: of the study's arms, 1 is parked and 1 is finished, and the results are published already."
    ]
    assert artifacts_of(prefect, idle) == [] and report.stat().st_mtime_ns == written


def test_the_documented_automation_pauses_a_deployment_whose_arm_collapses(sweep, stack, tmp_path):
    settings = [
        "name=reckless",
        f"store={tmp_path}",
        "environments.limit=2000",
        "recipes.lr=3e-3",
        # Their product is 1, so each step of the stage wipes the model.
        "recipes.weight_decay=10",
        "recipes.stages=[{at: 12, lr: 0.1}]",
        "tiers.budgets=[12, 32]",
        "checkpoints={first_step: 3, per_doubling: 4}",
    ]
    deployment = cli_json("deploy", "smoke", *as_flags(settings))["id"]
    # As a program written for the release would: with the whole study as a parameter.
    study = rlscale.load_study("smoke", settings).model_dump(mode="json")
    run = sweep.prefect.trigger(deployment, study=study, max_tiers=None, stop_if_changed=False)
    assert sweep.prefect.outcome(run)["type"] == "COMPLETED"

    wait_for(lambda: sweep.prefect("GET", f"/deployments/{deployment}")["paused"], 120, pause=1)

    def kinds():
        found = sweep.prefect("POST", "/events/filter", {"filter": {"resource": {"id": ["rlscale.study.reckless"]}}})
        return sorted(each["event"].removeprefix("rlscale.study.") for each in found["events"])

    wait_for(lambda: len(kinds()) >= 4, 120, pause=1)
    assert kinds() == ["collapse", "forecast-missed", "tier-finished", "tier-finished"]
