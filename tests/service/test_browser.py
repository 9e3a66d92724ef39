"""The guide to a scheduled sweep, and what a user then finds in Prefect and in MLflow with a browser."""

import json
import os
import re
import signal
import subprocess
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect

import rlscale
from guides import ROOT, follow
from rlscale.components.results.tracking.connection import VIEW_TAG, runs_url
from rlscale.components.storage.study_file import as_yaml, parse_yaml
from servers import Prefect, mlflow_runs
from support import RLSCALE, SMALL, as_flags, cli_json, run_cli, simulated_curve, wait_for, write_curve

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
IS_IN_SIGHT = """(element, text) => {
    const node = document.createTreeWalker(element, NodeFilter.SHOW_TEXT).nextNode(), range = document.createRange();
    range.setStart(node, node.data.indexOf(text));
    range.setEnd(node, node.data.indexOf(text) + text.length);
    const isOnTop = box => element.contains(document.elementFromPoint(box.right - 1, box.bottom - 2));
    return [...range.getClientRects()].every(isOnTop);
}"""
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
    page.set_viewport_size({"width": 1280, "height": 800})
    page.set_default_timeout(120_000)
    expect.set_options(timeout=120_000)
    return page


def keep_picture(page, name):
    if folder := os.environ.get("RLSCALE_TEST_SCREENSHOTS"):
        size = page.viewport_size
        page.screenshot(path=Path(folder, name))
        page.set_viewport_size(size | {"width": 390})
        page.wait_for_timeout(1000)
        page.screenshot(path=Path(folder, f"phone-{name}"))
        page.set_viewport_size(size)


def first_run(sweep):
    return min(sweep.prefect.runs_of(sweep.deployment), key=lambda run: run["start_time"] or "later")["id"]


def open_in_prefect(sweep, route, expected):
    expected.page.goto(f"{sweep.link.partition('/deployments/')[0]}/v2/{route}")
    expected.first.wait_for()


def test_a_run_shows_its_progress_steps_scores_and_ranking(sweep, screen):
    run, result = first_run(sweep), rlscale.status(sweep.file)
    artifacts = {each["key"]: each for each in sweep.prefect.artifacts_of(run)}
    assert artifacts["rlscale-sweep-progress"]["data"] == 100
    log = sweep.prefect.log_of(run, until="Decision 1")
    assert f"{result.best} goes on from step 0, in tier 1." in log
    assert f"{result.best}, step 16: {result.best_arm.curve[-1].score:.3f} on held-out" in log
    assert sum(line.startswith("Finished in state") for line in log) <= 1

    open_in_prefect(sweep, f"runs/flow-run/{run}", screen.get_by_text("goes on from step 0, in tier 1."))
    keep_picture(screen, "prefect-run.png")
    ranking = screen.locator("table").first.locator("tbody tr td:first-child")
    open_in_prefect(sweep, f"artifacts/artifact/{artifacts['rlscale-sweep']['id']}", ranking)
    expect(ranking).to_have_text([arm.name for arm in result.best_first()])
    keep_picture(screen, "prefect-answer.png")


def test_each_milestone_is_sent_once_and_its_card_says_what_happened(sweep, screen):
    def events():
        return sweep.prefect("POST", "/events/filter", EVENTS)["events"]

    wait_for(lambda: len(events()) >= 3, pause=1)
    assert sorted((each["event"], each["payload"]["arm"]) for each in events()) == [
        ("rlscale.study.arm-parked", "scratch/grpo-lr_1e-8/seed0"),
        ("rlscale.study.tier-finished", "scratch/grpo-lr_1e-8/seed0"),
        ("rlscale.study.tier-finished", "scratch/grpo-lr_3e-3/seed0"),
    ]
    card = screen.get_by_text("scratch/grpo-lr_1e-8/seed0 was parked")
    open_in_prefect(sweep, 'events?resource=["rlscale.study.sweep"]', card)
    keep_picture(screen, "prefect-events.png")


def test_an_arms_page_leads_back_to_the_view_which_is_listed_and_outlasts_a_restart(sweep, stack, screen):
    result, link = rlscale.status(sweep.file), cli_json("sync", sweep.file)["mlflow_url"]
    server = stack.services["mlflow"]
    server.stop(grace_seconds=0)
    server.start()
    server.wait()
    parked = next(arm for arm in result.arms if arm.parking)
    screen.goto(link)
    screen.locator(".ag-row").get_by_text(parked.name).click()

    expect(screen.get_by_text(f"after tier 1, when {result.best_arm.name_without_seed} led")).to_be_in_viewport()
    expect(screen.get_by_text("choose Model training at the top left")).to_be_visible()
    keep_picture(screen, "mlflow-arm.png")
    with screen.expect_popup() as opened:
        screen.get_by_role("link", name="Open the table and the chart of all runs").click()
    view = opened.value
    expect(view.locator(".ag-row[row-index='0']").get_by_text(str(result.best_arm.forecast))).to_be_visible()
    expect(view.get_by_text("rlscale: scores and forecasts").first).to_be_visible()


def test_the_mlflow_link_shows_the_best_arm_and_its_forecast_and_one_click_every_curve(sweep, stack, screen):
    result = rlscale.status(sweep.file)
    screen.goto(cli_json("sync", sweep.file)["mlflow_url"])

    first = screen.locator(".ag-row[row-index='0']")
    forecast, advice = str(result.best_arm.forecast), result.next_step.partition(".")[0]
    expect(first.get_by_text(result.best)).to_be_in_viewport(ratio=0.5)
    expect(first.get_by_text("best, paused")).to_be_attached()
    description = screen.get_by_text(result.next_step)
    for element, text in ((first.get_by_text(forecast), forecast), (description, forecast), (description, advice)):
        wait_for(partial(element.evaluate, IS_IN_SIGHT, text), 60)
    keep_picture(screen, "mlflow-arms.png")

    screen.locator("label:has(input[value=CHART])").click()
    chart = screen.locator(".js-plotly-plot").first
    # Two scores and a forecast's three lines. MLflow draws each twice.
    expect(chart.locator(".scatterlayer .trace")).to_have_count(2 * (2 + 3))
    expect(chart).to_be_in_viewport(ratio=0.5)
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
    # This column shows that the saved view has loaded.
    expect(screen.locator(".ag-row").get_by_text(str(result.best_arm.forecast)).first).to_be_attached()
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
    screen.locator("textarea").first.fill("recipes.lr: 2e-3")
    screen.get_by_label("Run Name").fill("a lower rate")
    keep_picture(screen, "prefect-form.png")
    screen.get_by_role("button", name="Submit").click()
    [run] = wait_for(
        lambda: [each for each in prefect.runs_of(sweep.deployment) if each["parameters"].get("overrides")]
    )

    assert run["id"] not in known and run["parameters"]["stop_if_changed"] is True
    assert prefect.outcome(run["id"])["type"] == "COMPLETED"
    assert prefect("GET", f"/flow_runs/{run['id']}")["name"] == "a lower rate"
    prefect.log_of(run["id"], until="For this run, the study is changed by recipes.lr=2e-3.")
    assert any("recipes.lr=2e-3" in str(each["data"]) for each in prefect.artifacts_of(run["id"]))
    _, _, children = mlflow_runs(stack.environment["MLFLOW_TRACKING_URI"], "sweep")
    shown = [each.data.params["recipes.lr"] for each in children if each.data.tags["rlscale.current"] == "yes"]
    assert (len(children), shown) == (3, ["0.002"])

    assert prefect.outcome(prefect.trigger(sweep.deployment))["type"] == "COMPLETED"
    written = (report := sweep.file.with_name("store") / "sweep/report.html").stat().st_mtime_ns
    idle = prefect.trigger(sweep.deployment)
    assert prefect.outcome(idle)["type"] == "COMPLETED"
    ours = [line for line in prefect.log_of(idle, until="Finished in state") if not PREFECTS_OWN_LINES.match(line)]
    assert ours == [
        "Nothing to do: of the study's arms, 1 is parked and 1 is finished, and the results are published already."
    ]
    assert prefect.artifacts_of(idle) == [] and report.stat().st_mtime_ns == written


@pytest.fixture
def notifications(sweep):
    """The messages that an automation, set up as the manual says, sends to a chat server on loopback."""
    received, prefect = [], sweep.prefect

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Chat) as chat:
        Thread(target=chat.serve_forever, daemon=True).start()
        kind = prefect("GET", "/block_types/slug/custom-webhook")["id"]
        [schema, *_] = prefect("POST", "/block_schemas/filter", {"block_schemas": {"block_type_id": {"any_": [kind]}}})
        data = {"name": "chat", "url": f"http://127.0.0.1:{chat.server_port}", "json_data": {"text": "{{body}}"}}
        block = {"name": "chat", "data": data, "block_type_id": kind, "block_schema_id": schema["id"]}
        action = {"type": "send-notification", "body": "{{ event.payload.message }}"}
        action["block_document_id"] = prefect("POST", "/block_documents/", block)["id"]
        automation = parse_yaml((ROOT / "infra/automation.yaml").read_text(), "") | {
            "name": "tell",
            "actions": [action],
        }
        made = prefect("POST", "/automations/", automation)
        yield received
        prefect("DELETE", f"/automations/{made['id']}")
        chat.shutdown()


def test_mlflow_shows_an_arm_while_it_trains(stack, screen, tmp_path):
    flags = as_flags([*SMALL, "name=live", f"store={tmp_path}", "tiers.budgets=[100000]"])
    with subprocess.Popen([*RLSCALE, "run", "smoke", *flags]) as run:
        try:
            client = MlflowClient(stack.environment["MLFLOW_TRACKING_URI"])
            live = wait_for(
                lambda: (found := client.get_experiment_by_name("live")) and VIEW_TAG in found.tags and found
            )
            screen.goto(runs_url(live.experiment_id))
            row = screen.locator(".ag-row[row-index='0']")
            expect(row.get_by_text("running", exact=True)).to_be_visible()
            expect(row.get_by_text("scratch/grpo/seed0")).to_be_visible()
        finally:
            run.send_signal(signal.SIGINT)


def test_the_documented_automation_pauses_a_deployment_whose_arm_collapses(sweep, stack, notifications, tmp_path):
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
    wait_for(lambda: any("scratch/grpo/seed0 collapsed from" in each for each in notifications), 120, pause=1)
