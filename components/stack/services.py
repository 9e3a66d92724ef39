"""The servers' commands. All listen on loopback and send no telemetry."""

import json
import os
import secrets
import shutil
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rlscale.components.errors import UserError
from rlscale.components.home import home, home_folder
from rlscale.components.processes.child import LOOPBACK, Child, free_port
from rlscale.components.tracking.location import local_uri

POOL = "rlscale"
BUCKET = "rlscale"


@dataclass
class Service:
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
            self.child.wait_until_serving(self.port, self.health)

    def stop(self, grace_seconds: float = 10) -> None:
        if self.child:
            self.child.stop(grace_seconds)
            self.child = None


def require_free(port: int, flag: str) -> None:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Port {port} is taken or not allowed. Choose another with {flag}.") from error


def prefect_server(port: int) -> Service:
    environment = {
        "PREFECT_HOME": str(home_folder("prefect")),
        "PREFECT_API_URL": f"http://{LOOPBACK}:{port}/api",
        "PREFECT_UI_STATIC_DIRECTORY": str(home_folder("prefect", "ui")),
        # In memory, a restart would end every run that holds a concurrency slot.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }
    command = ["prefect", "server", "start", f"--host={LOOPBACK}", f"--port={port}", "--analytics-off"]
    return Service("prefect", command, environment, port, "/api/health")


def prefect_worker(environment: Mapping[str, str]) -> Service:
    command = ["prefect", "worker", "start", f"--pool={POOL}", "--type=process", "--install-policy=never"]
    own = {"PREFECT_HOME": str(home_folder("prefect")), "RLSCALE_HOME": str(home())}
    return Service("worker", command, {**environment, **own, "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO"})


def mlflow_server(port: int, database: str | None = None) -> Service:
    environment = {
        "MLFLOW_BACKEND_STORE_URI": database or local_uri(),
        "MLFLOW_ARTIFACTS_DESTINATION": str(home_folder("mlflow", "artifacts")),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    return Service(
        "mlflow", ["mlflow", "server", f"--host={LOOPBACK}", f"--port={port}", "--workers=1"], environment, port
    )


def write_private(path: Path, text: str) -> None:
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)


def s3_keys() -> dict[str, str]:
    """Made at random the first time, and kept beside the data that they open."""
    path = home_folder("stack") / "keys.json"
    if not path.is_file():
        keys = {"AWS_ACCESS_KEY_ID": secrets.token_hex(10), "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20)}
        write_private(path, json.dumps(keys))
    return dict(json.loads(path.read_text()))


def s3_server(port: int) -> Service | None:
    """SeaweedFS or MinIO, whichever is installed."""
    if weed := shutil.which("weed"):
        return _seaweed(weed, port)
    if minio := shutil.which("minio"):
        key, secret = s3_keys().values()
        command = ["--command", minio, "server", str(home_folder("stack", "minio")), f"--address={LOOPBACK}:{port}"]
        command += [
            f"--console-address={LOOPBACK}:{free_port()}",
            f"--certs-dir={home_folder('stack', 'certs')}",
            "--quiet",
        ]
        quiet = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        return Service(
            "s3", command, {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, **quiet}, port, "/minio/health/ready"
        )
    return None


def _seaweed(program: str, port: int) -> Service:
    (key, secret), folder = s3_keys().values(), home_folder("stack")
    identity = {"name": "rlscale", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    write_private(folder / "s3.json", json.dumps({"identities": [identity]}))
    options = {
        "dir": home_folder("stack", "seaweed"),
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 0,
        "volume.preStopSeconds": 0,
        "s3": "true",
        "s3.port": port,
        "s3.port.iceberg": 0,
        "s3.config": folder / "s3.json",
        "filer.localSocket": folder / "f.sock",
        "s3.localSocket": folder / "s.sock",
        **{f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer") for kind in ("", ".grpc")},
        "s3.port.grpc": free_port(),
    }
    command = ["--command", program, "server", *(f"-{name}={value}" for name, value in options.items())]
    return Service("s3", command, {}, port, "/healthz")
