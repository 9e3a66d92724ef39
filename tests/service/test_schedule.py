"""The operator's guide, from an empty folder."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rlscale.components.system.child import free_port
from servers import ENDED, Prefect, family, listening_addresses, mlflow_runs
from support import RLSCALE, all_gone, call_cli, cli_json, run_cli, wait_for

PREFECT_FILE = Path(__file__).parents[2] / "infra/prefect.yaml"


@pytest.fixture
def up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ports = [f"--{name}-port={free_port()}" for name in ("prefect", "mlflow", "s3")]
    with psutil.Popen([*RLSCALE, "up", "--json", *ports], stdout=subprocess.PIPE, text=True) as process:
        try:
            links = json.loads(process.stdout.readline())
            for line in Path(links["environment_file"]).read_text().splitlines():
                monkeypatch.setenv(*line.removeprefix("export ").split("="))
            yield links
            everything = family(process.pid)
            assert listening_addresses(everything) == {"127.0.0.1"}
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    wait_for(lambda: all_gone(everything), 60)


def test_a_schedule_climbs_a_tier_a_run_and_it_all_shows(up, home):
    prefect = Prefect(f"{up['prefect_url']}/api")
    cli_json("init", "study.yaml", "--preset", "smoke")
    with Path("study.yaml").open("a") as file:
        file.write("store: s3://rlscale/studies\n")
    deployment = cli_json("deploy", "study.yaml", "--cron", "* * * * *")["id"]

    def started():
        return [run for run in prefect.runs_of(deployment) if run["state_type"] != "SCHEDULED"]

    def tiers_reached():
        status = call_cli("status", "study.yaml", "--json")
        return status.returncode == 0 and sum(
            tier["score"] is not None for tier in json.loads(status.stdout)["arms"][0]["tiers"]
        )

    wait_for(lambda: tiers_reached() >= 2, 600, pause=10)
    prefect("POST", f"/deployments/{deployment}/pause_deployment")
    wait_for(lambda: all(run["state_type"] in ENDED for run in started()), pause=2)
    [arm] = cli_json("status", "study.yaml")["arms"]
    assert {run["state_type"] for run in started()} == {"COMPLETED"}
    assert 2 <= tiers_reached() <= len(started()) and arm["tiers"][1]["forecast"]

    client, parent, [child] = mlflow_runs(up["mlflow_url"], "smoke")
    steps = [point.step for point in client.get_metric_history(child.info.run_id, "train/reward")]
    assert sorted(steps) == list(range(1, arm["ledger"]["steps"] + 1))
    assert child.data.tags["checkpoint/step32"].startswith("s3://rlscale/studies/smoke/arms/")
    assert len(child.inputs.dataset_inputs) == 2 and parent.data.tags["rlscale.prefect_url"].startswith(
        up["prefect_url"]
    )
    artifacts = prefect("POST", "/artifacts/latest/filter", {})
    [summary] = [each["data"] for each in artifacts if each["key"] == "rlscale-smoke"]
    assert up["mlflow_url"] in summary and "Forecast" in summary

    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    shown = [
        prefect("GET", f"/deployments/{deployment}"),
        prefect("POST", "/logs/filter", {}),
        artifacts,
        child,
        parent,
    ]
    files = [*home.glob("logs/*"), *home.glob("views/*/report.html")]
    assert secret not in str(shown) + "".join(path.read_text(errors="replace") for path in files)

    deployed = run_cli(
        "--no-prompt",
        "deploy",
        "--prefect-file",
        PREFECT_FILE,
        "--all",
        command=[sys.executable, "-m", "prefect"],
        PREFECT_HOME=str(home / "client"),
    )
    assert deployed.returncode == 0, deployed.stdout + deployed.stderr
    assert [each["name"] for each in prefect("POST", "/deployments/filter", {})].count("example") == 4
    example = prefect("GET", "/deployments/name/rlscale-prepare-data/example")["id"]
    assert prefect.outcome(prefect.trigger(example))["type"] == "COMPLETED"
