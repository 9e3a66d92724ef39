"""The commands that run a study as a service."""

import signal
from argparse import Namespace
from contextlib import suppress

from rlscale.api import service as api
from rlscale.cli.output import Output
from rlscale.components.core.units import byte_size, count_of
from rlscale.components.runtime.services import BUCKET
from rlscale.components.runtime.stack import local_stack
from rlscale.components.system.home import quiet_libraries


def up(arguments: Namespace, out: Output) -> None:
    quiet_libraries()
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    out.line("Starting the servers, which takes up to a minute.")
    with local_stack(
        arguments.prefect_port, arguments.mlflow_port, None if arguments.no_s3 else arguments.s3_port
    ) as stack:
        urls = {
            f"{name}_url": stack.services[name].url if name in stack.services else None
            for name in ("prefect", "mlflow", "s3")
        }
        out.data({**urls, "environment_file": str(stack.environment_file)})
        out.line(f"Prefect: {urls['prefect_url']}")
        out.line(f"MLflow:  {urls['mlflow_url']}/#/experiments?workflowType=machine_learning")
        if urls["s3_url"]:
            out.line(f"S3:      {urls['s3_url']} (in a study: `store: s3://{BUCKET}/studies`)")
        elif not arguments.no_s3:
            out.line("S3:      none, since neither SeaweedFS (weed) nor MinIO is installed. Local stores work.")
        out.line(f"In another terminal: source {stack.environment_file}")
        out.line("Press Ctrl-C to stop it all.")
        with suppress(KeyboardInterrupt):
            stack.supervise(out.line)


def deploy(arguments: Namespace, out: Output) -> None:
    result = api.deploy(
        arguments.study,
        arguments.overrides,
        flow=arguments.flow,
        cron=arguments.cron,
        every_seconds=arguments.every,
        timezone=arguments.timezone,
        pool=arguments.pool,
        max_tiers=arguments.max_tiers,
        max_device_hours=arguments.max_device_hours,
    )
    out.data(result.model_dump(mode="json"))
    out.line(f"Deployed {result.name} to the pool {result.pool}, {result.schedule or 'with no schedule'}: {result.url}")
    out.line(f"To start a run now: prefect deployment run '{result.name}'")


def sync(arguments: Namespace, out: Output) -> None:
    url = api.sync(arguments.study, arguments.overrides)
    out.data({"mlflow_url": url})
    out.line(f"MLflow: {url}")


def gc(arguments: Namespace, out: Output) -> None:
    result = api.gc(arguments.study, arguments.overrides, keep_states=arguments.keep_states, dry_run=arguments.dry_run)
    out.data(result.model_dump(mode="json"))
    for removal in result.removed:
        out.line(f"{byte_size(removal.bytes):>8}  {removal.address}")
    verb = "Would remove" if result.dry_run else "Removed"
    out.line(f"{verb} {count_of(len(result.removed), 'folder')}, {byte_size(result.bytes)}.")
    out.warnings(f"Arm {arm} is training, and was left alone." for arm in result.busy_arms)
