"""A temporary Prefect server for runs that have no server of their own.

It is Prefect's ephemeral application. Prefect's own launcher would leave it running after a kill -9.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from filelock import FileLock

from rlscale.components.errors import UserError
from rlscale.components.home import home_folder
from rlscale.components.processes.child import LOOPBACK, Child, free_port


def require_prefect(address: str) -> None:
    """Within seconds; Prefect's own client would wait and retry for minutes."""
    import httpx

    try:
        # Any answer shows that it is there. Prefect's client knows how to sign in.
        httpx.get(f"{address.rstrip('/')}/health", timeout=5)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        if "CERTIFICATE" in str(error):
            return
        raise UserError(
            "The Prefect server in PREFECT_API_URL does not answer. Start it, or unset that variable."
        ) from None


@contextmanager
def prefect_api() -> Iterator[Callable[[], str]]:
    """Gives a function that waits for the server in PREFECT_API_URL, or for ours, and returns its address."""
    if address := os.environ.get("PREFECT_API_URL"):
        require_prefect(address)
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
