"""Talking to the servers that the service tests start."""

import os

import httpx
import psutil
from mlflow import MlflowClient

from support import wait_for

ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


class Prefect:
    def __init__(self, api, **options):
        if password := os.environ.get("PREFECT_API_AUTH_STRING"):
            options.setdefault("auth", tuple(password.split(":")))
        self._client = httpx.Client(base_url=api, timeout=120, **options)

    def __call__(self, method, route, body=None):
        # On SQLite, a busy server now and then answers 503.
        def attempt():
            reply = self._client.request(method, route, json=body)
            return reply.status_code != 503 and reply

        reply = wait_for(attempt).raise_for_status()
        return reply.json() if reply.content else None

    def trigger(self, deployment_id, **parameters):
        return self("POST", f"/deployments/{deployment_id}/create_flow_run", {"parameters": parameters})["id"]

    def state(self, run_id):
        return self("GET", f"/flow_runs/{run_id}")["state"]

    def outcome(self, run_id):
        return wait_for(lambda: (state := self.state(run_id))["type"] in ENDED and state, 600, pause=1)

    def artifacts_of(self, run_id):
        return self("POST", "/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run_id]}}})

    def log_of(self, run_id, until):
        """Return a run's log once it holds some text. Its lines reach the server later than its state does."""

        def lines():
            found = self("POST", "/logs/filter", {"logs": {"flow_run_id": {"any_": [run_id]}}})
            return any(until in each["message"] for each in found) and [each["message"] for each in found]

        return wait_for(lines, 120, pause=0.5)

    def runs_of(self, deployment_id):
        return self("POST", "/flow_runs/filter", {"deployments": {"id": {"any_": [deployment_id]}}})


def mlflow_runs(url, study):
    """The client, the study's run, and its arms' runs."""
    client = MlflowClient(url)
    runs = client.search_runs([client.get_experiment_by_name(study).experiment_id])
    [parent] = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    return client, parent, [run for run in runs if run is not parent]


def family(pid):
    return [process := psutil.Process(pid), *process.children(recursive=True)]


def listening_addresses(processes):
    return {
        c.laddr.ip for each in processes if each.is_running() for c in each.net_connections() if c.status == "LISTEN"
    }
