"""The servers that rlscale can start on this machine, alone or as a stack: Prefect, a worker, MLflow and S3."""

import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import httpx
from filelock import FileLock, Timeout

from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.system.child import LOOPBACK, Child, free_port
from rlscale.components.system.home import home, home_folder, prefect_password, write_private

POOL = "rlscale"
BUCKET = "rlscale"
_SHORTEST_HEALTHY_LIFE = 60.0
_INNER_PORTS = (
    "master.port",
    "master.port.grpc",
    "volume.port",
    "volume.port.grpc",
    "filer.port",
    "filer.port.grpc",
    "s3.port.grpc",
)
_PARTS = ("MASTER", "VOLUME", "FILER", "S3", "CLIENT")
_TOKENS = ("SIGNING", "SIGNING_READ", "FILER_SIGNING", "FILER_SIGNING_READ")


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


@dataclass(frozen=True)
class Stack:
    services: dict[str, Server]
    environment: dict[str, str]
    """The variables that a client needs. They hold passwords, so they go only into a private file."""
    environment_file: Path

    def supervise(self, say: Callable[[str], None]) -> None:
        """Restart any process that ends, until interrupted."""
        restarted: dict[str, float] = {}
        while True:
            time.sleep(1)
            for name, service in self.services.items():
                if service.child and not service.child.alive:
                    if time.monotonic() - restarted.get(name, float("-inf")) < _SHORTEST_HEALTHY_LIFE:
                        raise RlscaleError(f"The {name} process keeps ending. Its log is {service.child.log}.")
                    say(f"The {name} process ended, and is started again. Its log is {service.child.log}.")
                    service.stop()
                    service.start()
                    restarted[name] = time.monotonic()


@contextmanager
def local_stack(prefect_port: int, mlflow_port: int, s3_port: int | None) -> Iterator[Stack]:
    with ExitStack() as running:
        try:
            running.enter_context(FileLock(home_folder("stack") / "lock", timeout=0))
        except Timeout:
            raise UserError(f"A stack is already up in {home()}. Use it, or stop it with Ctrl-C.") from None
        servers = [_prefect_server(prefect_port), mlflow_server(mlflow_port)]
        environment = {
            "PREFECT_API_URL": f"{servers[0].url}/api",
            "PREFECT_API_AUTH_STRING": prefect_password(),
            "MLFLOW_TRACKING_URI": servers[1].url,
        }
        if s3_port and (s3 := _s3_server(s3_port)):
            servers.append(s3)
            environment |= {"AWS_ENDPOINT_URL": s3.url, "AWS_EC2_METADATA_DISABLED": "true", **_s3_keys()}
        for server in servers:
            require_free(server.port or 0, f"--{server.name}-port")
        for server in servers:
            running.callback(server.stop)
            server.start()
        for server in servers:
            server.wait()
        if "AWS_ENDPOINT_URL" in environment:
            _create_bucket(environment)
        worker = _prefect_worker(environment)
        running.callback(worker.stop, 3)
        worker.start()
        file = home_folder("stack") / "env"
        write_private(file, "".join(f"export {name}={shlex.quote(value)}\n" for name, value in environment.items()))
        running.callback(file.unlink, missing_ok=True)
        yield Stack({each.name: each for each in [*servers, worker]}, environment, file)


def _create_bucket(environment: dict[str, str]) -> None:
    import boto3

    keys = {name.lower(): environment[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    client = boto3.client("s3", "us-east-1", endpoint_url=environment["AWS_ENDPOINT_URL"], **keys)  # type: ignore[call-overload]
    if BUCKET not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
        client.create_bucket(Bucket=BUCKET)


def _prefect_server(port: int) -> Server:
    environment = {
        "PREFECT_HOME": str(home_folder("prefect")),
        "PREFECT_API_URL": f"http://{LOOPBACK}:{port}/api",
        "PREFECT_SERVER_API_AUTH_STRING": prefect_password(),
        "PREFECT_UI_STATIC_DIRECTORY": str(home_folder("prefect", "ui")),
        # In memory, a restart would end every run that holds a concurrency slot.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }
    command = ["prefect", "server", "start", f"--host={LOOPBACK}", f"--port={port}", "--analytics-off"]
    return Server("prefect", command, environment, port, "/api/health")


def _prefect_worker(environment: Mapping[str, str]) -> Server:
    command = ["prefect", "worker", "start", f"--pool={POOL}", "--type=process", "--install-policy=never"]
    own = {"PREFECT_HOME": str(home_folder("prefect")), "RLSCALE_HOME": str(home())}
    return Server("worker", command, {**environment, **own, "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO"})


def _s3_keys() -> dict[str, str]:
    """Return the local S3 server's keys, which are made at random once and kept beside its data."""
    path = home_folder("stack") / "keys.json"
    if not path.is_file():
        keys = {"AWS_ACCESS_KEY_ID": secrets.token_hex(10), "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20)}
        write_private(path, json.dumps(keys))
    return dict(json.loads(path.read_text()))


def _s3_server(port: int) -> Server | None:
    """Describe a SeaweedFS or MinIO server, whichever is installed."""
    if weed := shutil.which("weed"):
        return _seaweed(weed, port)
    if minio := shutil.which("minio"):
        key, secret = _s3_keys().values()
        command = ["--command", minio, "server", str(home_folder("stack", "minio")), f"--address={LOOPBACK}:{port}"]
        command += [
            f"--console-address={LOOPBACK}:{free_port()}",
            f"--certs-dir={home_folder('stack', 'certs')}",
            "--quiet",
        ]
        keys = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret}
        quiet = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        return Server("s3", command, keys | quiet, port, "/minio/health/ready")
    return None


def _seaweed(program: str, port: int) -> Server:
    (key, secret), folder = _s3_keys().values(), home_folder("stack")
    identity = {"name": "rlscale", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    write_private(folder / "s3.json", json.dumps({"identities": [identity]}))
    # A port that is free now can be drawn twice, since nothing listens on it yet.
    inner_ports: set[int] = set()
    while len(inner_ports) < len(_INNER_PORTS):
        inner_ports |= {free_port()} - {port}
    options = {
        "dir": home_folder("stack", "seaweed"),
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        # The master's HTTP routes would hand out tokens to anyone.
        "disableHttp": "true",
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
        **dict(zip(_INNER_PORTS, inner_ports, strict=True)),
    }
    command = ["--command", program, "server", *(f"-{name}={value}" for name, value in options.items())]
    return Server("s3", command, _inner_keys(folder), port, "/healthz")


def _inner_keys(folder: Path) -> dict[str, str]:
    """Return new settings with which gRPC needs a certificate from a private file, and HTTP a signed token.

    By default SeaweedFS's inner ports let any user of the machine read and change what it holds.
    """
    certificate, key = folder / "inner.crt", folder / "inner.key"
    _write_certificate(certificate, key)
    return {
        "WEED_GRPC_CA": str(certificate),
        **{f"WEED_GRPC_{part}_CERT": str(certificate) for part in _PARTS},
        **{f"WEED_GRPC_{part}_KEY": str(key) for part in _PARTS},
        **{f"WEED_JWT_{token}_KEY": secrets.token_hex(32) for token in _TOKENS},
    }


def _write_certificate(certificate_file: Path, key_file: Path) -> None:
    """Write one certificate that is its own authority, and serves for both ends of a connection."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=rlscale")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(LOOPBACK))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    write_private(certificate_file, certificate.public_bytes(Encoding.PEM).decode())
    write_private(key_file, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode())
