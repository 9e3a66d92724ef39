"""The servers that rlscale can start on this machine: Prefect and MLflow."""

import os
import signal
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx
from filelock import FileLock

from rlscale.components.core.errors import UserError
from rlscale.components.system.child import LOOPBACK, Child, free_port
from rlscale.components.system.home import home, home_folder, prefect_password

POOL = "rlscale"
BUCKET = "rlscale"


@dataclass
class Server:
    name: str
    command: list[str]
    """A module, or `--command`, and its arguments."""
    environment: Mapping[str, str]
    port: int | None = None
    health: str = "/health"
    child: Child | None = field(default=None, repr=False)

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    def start(self) -> None:
        self.child = Child(self.name, self.command[0], self.command[1:], self.environment)

    def wait(self) -> None:
        if self.child and self.port:
            self.child.wait_until_serving(self.url + self.health)

    def stop(self, grace_seconds: float = 10) -> None:
        if self.child:
            self.child.stop(grace_seconds)
            self.child = None


def require_free(port: int, flag: str) -> None:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Port {port} is taken or not allowed. Choose another with {flag}.") from error


def local_mlflow_uri() -> str:
    return f"sqlite:///{home() / 'mlflow' / 'mlflow.db'}"


def mlflow_server(port: int, database: str | None = None) -> Server:
    environment = {
        "MLFLOW_BACKEND_STORE_URI": database or local_mlflow_uri(),
        "MLFLOW_ARTIFACTS_DESTINATION": str(home_folder("mlflow", "artifacts")),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    command = ["mlflow", "server", f"--host={LOOPBACK}", f"--port={port}", "--workers=1"]
    command.append("--uvicorn-opts=--http=rlscale.components.runtime.own_user:OwnUserOnly")
    return Server("mlflow", command, environment, port)


def require_prefect(address: str) -> None:
    """Refuse a Prefect server that does not answer within seconds. Prefect's own client would wait for minutes."""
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
    """Yield a function that returns the address of the server in PREFECT_API_URL, or of a temporary one.

    The temporary server is Prefect's ephemeral application. Prefect's own launcher would leave it running after a kill
    -9.
    """
    if address := os.environ.get("PREFECT_API_URL"):
        require_prefect(address)
        yield lambda: address
        return
    port = free_port()
    environment = {
        "PREFECT_HOME": str(home_folder("prefect")),
        "PREFECT_SERVER_API_AUTH_STRING": prefect_password(),
        "PREFECT_UI_ENABLED": "0",
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT__SERVER_EPHEMERAL": "1",
        "PREFECT__SERVER_FINAL": "1",
    }
    # Two servers must not migrate the same database at once.
    with FileLock(home_folder("prefect") / "start.lock") as starting:
        server = Child("prefect", "rlscale.components.runtime.temporary_prefect", [str(port)], environment)

        def wait_for_address() -> str:
            server.wait_until_serving(f"http://{LOOPBACK}:{port}/api/health")
            starting.release()
            return f"http://{LOOPBACK}:{port}/api"

        try:
            yield wait_for_address
        finally:
            server.stop(grace_seconds=10, request=signal.SIGINT)
