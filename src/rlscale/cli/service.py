"""The commands that run a study as a service."""

import signal
import time
import webbrowser
from contextlib import suppress
from typing import Any

from rlscale.api import service as api
from rlscale.api.studies import load_study
from rlscale.cli.command import command
from rlscale.cli.output import Output
from rlscale.components.core.errors import RlscaleError
from rlscale.components.core.units import byte_size, count_of
from rlscale.components.drivers.log.driver import LOGS_STORE
from rlscale.components.runtime.services import BUCKET, local_stack
from rlscale.components.storage.store import stored_study_names
from rlscale.components.system.home import prefect_password_file, quiet_libraries


@command()
def ui(out: Output, study: str | None = None, port: int = 5000, browser: bool = True) -> None:
    """Serve MLflow, and open it on a study's runs. By default that is the study with the newest run."""
    quiet_libraries()
    from rlscale.components.results.tracking.connection import serve_ui

    name = load_study(study).name if study and study not in (LOGS_STORE, *stored_study_names()) else study
    with serve_ui(name, port) as (url, server):
        out.data({"mlflow_url": url})
        out.line(f"MLflow: {url}")
        if browser:
            webbrowser.open(url)
        if server:
            out.line("Press Ctrl-C to stop it.")
            try:
                # Once Polars is imported, as it is by MLflow, Ctrl-C no longer ends a wait that has no limit.
                while server.alive:
                    time.sleep(0.2)
            except KeyboardInterrupt:
                return
            raise RlscaleError(f"The MLflow server ended by itself. Its log is {server.log}.")


@command()
def up(out: Output, prefect_port: int = 4200, mlflow_port: int = 5000, s3_port: int = 9000, s3: bool = True) -> None:
    """Start Prefect, a worker, MLflow and S3 on this machine, until Ctrl-C.

    Args:
        s3: Start an S3 server. With --no-s3 the worker keeps your own AWS settings.
    """
    quiet_libraries()
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    out.line("Starting the servers, which takes up to a minute.")
    with local_stack(prefect_port, mlflow_port, s3_port if s3 else None) as stack:
        urls = {
            f"{name}_url": stack.services[name].url if name in stack.services else None
            for name in ("prefect", "mlflow", "s3")
        }
        out.data({**urls, "environment_file": str(stack.environment_file)})
        out.line(f"Prefect: {urls['prefect_url']} (the password is in {prefect_password_file()})")
        out.line(f"MLflow:  {urls['mlflow_url']}/#/experiments?workflowType=machine_learning")
        if urls["s3_url"]:
            out.line(f"S3:      {urls['s3_url']} (in a study: `store: s3://{BUCKET}/studies`)")
        elif s3:
            out.line("S3:      none, since neither SeaweedFS (weed) nor MinIO is installed. Local stores work.")
        out.line(f"In another terminal: source {stack.environment_file}")
        out.line("Press Ctrl-C to stop it all.")
        with suppress(KeyboardInterrupt):
            stack.supervise(out.line)


@command(api.deploy)
def deploy(out: Output, **options: Any) -> None:
    result = api.deploy(**options)
    out.data(result.model_dump(mode="json"))
    out.line(f"Deployed {result.name} to the pool {result.pool}, {result.schedule or 'with no schedule'}: {result.url}")
    if result.each_run:
        out.line(f"Each run has {', '.join(f'{name} {value}' for name, value in result.each_run.items())}.")
    if result.paused:
        out.line("It is paused, so no schedule starts a run. Switch it on again on its page.")
    out.line(f"To start a run now: prefect deployment run '{result.name}'")


@command(api.sync)
def sync(out: Output, **options: Any) -> None:
    url = api.sync(**options)
    out.data({"mlflow_url": url})
    out.line(f"MLflow: {url}")


@command(api.gc)
def gc(out: Output, **options: Any) -> None:
    result = api.gc(**options)
    out.data(result.model_dump(mode="json"))
    for removal in result.removed:
        out.line(f"{byte_size(removal.bytes):>8}  {removal.address}")
    verb = "Would remove" if result.dry_run else "Removed"
    out.line(f"{verb} {count_of(len(result.removed), 'folder')}, {byte_size(result.bytes)}.")
    out.warnings(f"Arm {arm} is training, and was left alone." for arm in result.busy_arms)
