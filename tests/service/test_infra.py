"""No Docker engine is needed: the files are validated, and the compose stack's own commands run natively."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx
import jsonschema
from prefect.client.schemas.actions import WorkPoolCreate

from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.runtime.services import Server
from rlscale.components.system.child import free_port
from servers import Prefect, mlflow_runs
from support import SMALL, as_flags, cli_json, wait_for

INFRA = Path(__file__).parents[2] / "infra"
SECRETS = {
    name: secrets.token_hex(12)
    for name in ("POSTGRES_PASSWORD", "PREFECT_PASSWORD", "MLFLOW_PASSWORD", "S3_ACCESS_KEY", "S3_SECRET_KEY")
}


def compose(variables):
    command = ["docker-compose", "--file", INFRA / "compose.yaml", "--profile=gpu", "config", "--format=json"]
    return subprocess.run(command, env={"PATH": os.environ["PATH"], **variables}, capture_output=True, text=True)


def test_compose_needs_each_secret_and_publishes_only_on_loopback():
    services = json.loads(compose(SECRETS).stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert {name for name, service in services.items() if "healthcheck" not in service} == {"bucket"}
    for missing in SECRETS:
        assert f"set {missing}" in compose({name: value for name, value in SECRETS.items() if name != missing}).stderr


def test_the_kubernetes_template_declares_what_it_uses_and_asks_for_gpus():
    template = json.loads((INFRA / "kubernetes-pool.json").read_text())
    WorkPoolCreate(name="gpu", type="kubernetes", base_job_template=template)
    jsonschema.Draft202012Validator.check_schema(template["variables"])
    assert set(re.findall(r"{{ (\w+) }}", json.dumps(template))) == set(template["variables"]["properties"])
    [container] = template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "{{ gpus }}"


def test_a_run_that_is_stopped_gets_the_time_to_store_7b_parameters_at_150_mb_a_second():
    job = json.loads((INFRA / "kubernetes-pool.json").read_text())["job_configuration"]["job_manifest"]
    notice = job["spec"]["template"]["spec"].get("terminationGracePeriodSeconds", 30)
    assert 12 * 7e9 / 150e6 < Hardware().grace_seconds < notice


def test_the_compose_stacks_mlflow_asks_for_the_password_that_its_worker_has():
    services = json.loads(compose(SECRETS).stdout)["services"]
    server, worker = services["mlflow"], services["worker"]["environment"]
    assert "--app-name=basic-auth" in server["command"]
    for part in ("USERNAME", "PASSWORD"):
        assert server["environment"][f"MLFLOW_AUTH_ADMIN_{part}"] == worker[f"MLFLOW_TRACKING_{part}"]


def start_postgres(running, port, setup):
    folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
    (folder / "password").write_text(SECRETS["POSTGRES_PASSWORD"])
    options = {"cwd": folder, "check": True, "capture_output": True}
    if os.getuid() == 0:
        shutil.chown(folder, "nobody")
        options["user"] = "nobody"
    subprocess.run(["initdb", "-D", "db", "-U", "rlscale", "-A", "scram-sha-256", "--pwfile=password"], **options)
    subprocess.run(["pg_ctl", "-D", "db", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "start"], **options)
    running.callback(subprocess.run, ["pg_ctl", "-D", "db", "-m", "immediate", "stop"], **options)
    address = f"postgresql://rlscale:{SECRETS['POSTGRES_PASSWORD']}@127.0.0.1:{port}/postgres"
    subprocess.run(["psql", address, "-c", "CREATE DATABASE prefect", "-c", setup], **options)


def test_the_compose_commands_run_a_study_natively_on_postgresql(tmp_path, home, monkeypatch):
    # MLflow keeps its users in the working folder.
    monkeypatch.chdir(tmp_path)
    ports = {usual: free_port() for usual in ("5432", "9000", "4200", "5000", "8080")}
    text = re.sub(r"0\.0\.0\.0|\b(?:postgres|s3|prefect|mlflow)(?=:\d{4})", "127.0.0.1", compose(SECRETS).stdout)
    text = re.sub(rf'(?<=[:="])({"|".join(ports)})\b', lambda match: str(ports[match[1]]), text)
    config = json.loads(text.replace("-dir=/data", f"-dir={tmp_path}"))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    image = {"PATH": path, "PREFECT_HOME": str(home / "prefect"), "PREFECT_UI_STATIC_DIRECTORY": str(home / "ui")}
    # In a container, SeaweedFS's inner parts have their usual ports to themselves.
    inner = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    s3 = config["services"]["s3"]
    s3["command"] = ["weed", *s3["command"], *inner, f"-s3.port.grpc={free_port()}"]
    with ExitStack() as running:
        start_postgres(running, ports["5432"], config["configs"]["databases"]["content"])
        for name in ("s3", "bucket", "prefect", "mlflow", "worker"):
            settings = config["services"][name]
            environment = image | settings["environment"]
            if name == "bucket":
                subprocess.run(settings["command"], env=os.environ | environment, check=True)
                continue
            service = Server(name, ["--command", *settings["command"]], environment)
            running.callback(service.stop, 3)
            service.start()
            check = settings["healthcheck"]["test"][1:]
            wait_for(
                lambda check=check: not subprocess.run(check, env=os.environ | image, capture_output=True).returncode,
                pause=1,
            )
        deployment = cli_json("deploy", "smoke", *as_flags(SMALL), **environment)["id"]
        prefect = Prefect(environment["PREFECT_API_URL"], auth=("rlscale", SECRETS["PREFECT_PASSWORD"]))
        assert prefect.outcome(prefect.trigger(deployment))["type"] == "COMPLETED"
        assert cli_json("status", "smoke", **environment)["store"] == "s3://rlscale/studies/smoke"
        assert httpx.get(environment["MLFLOW_TRACKING_URI"]).status_code == 401
        for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"):
            monkeypatch.setenv(name, environment[name])
        assert mlflow_runs(environment["MLFLOW_TRACKING_URI"], "smoke")[1].info.status == "FINISHED"
