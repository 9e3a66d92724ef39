"""A temporary Prefect server for runs that have no server of their own.

It is Prefect's ephemeral application. Prefect's own launcher would leave it running after a kill -9.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from filelock import FileLock

from rlscale.components.home import home_folder
from rlscale.components.processes.child import LOOPBACK, Child, free_port


@contextmanager
def prefect_api() -> Iterator[Callable[[], str]]:
    """Gives a function that waits for the server in PREFECT_API_URL, or for ours, and returns its address."""
    if address := os.environ.get("PREFECT_API_URL"):
        yield lambda: address
        return
    port = free_port()
    arguments = ["--factory", "prefect.server.api.server:create_app", f"--host={LOOPBACK}", f"--port={port}"]
    environment = {
        "PREFECT_HOME": str(home_folder("prefect")),
        "PREFECT_UI_ENABLED": "0",
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT__SERVER_EPHEMERAL": "1",
        "PREFECT__SERVER_FINAL": "1",
    }
    # Two servers must not migrate the same database at once.
    with FileLock(home_folder("prefect") / "start.lock") as starting:
        server = Child("prefect", "uvicorn", [*arguments, "--log-level=error"], environment)

        def wait_for_address() -> str:
            server.wait_until_serving(port, "/api/health")
            starting.release()
            return f"http://{LOOPBACK}:{port}/api"

        try:
            yield wait_for_address
        finally:
            server.stop(grace_seconds=10)
