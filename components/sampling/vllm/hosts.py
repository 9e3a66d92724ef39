"""Where one of vLLM's servers runs: on this machine, or behind a relay on another.

Anyone who reaches vLLM can replace its weights, so it has a private socket, and the relay asks for a secret.
"""

import json
import os
import secrets
import shutil
import sys
import threading
import weakref
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote, unquote

import httpx

from rlscale.components.core.errors import RlscaleError
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.sampling.sampler import vllm_python
from rlscale.components.system.child import LOOPBACK, Child
from rlscale.components.system.scratch import new_socket_folder

# vLLM starts a process group of its own, and must not take torchrun's for it.
_TORCHRUNS = ("TORCHELASTIC_", "MASTER_", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "GROUP_", "ROLE_")
_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    # Triton's attention would round float32 to TF32, which alone can fail the check for drift.
    "TRITON_F32_DEFAULT": "ieee",
}
RELAYS_VARIABLE = "RLSCALE_WORKER_RELAYS"
"""Holds, as JSON, the address and the secret of each server that is set aside on a cluster."""
_SECRET = "X-Rlscale-Secret"
_BLOCK = 2**20


class ServerDown(RlscaleError):
    pass


def new_client(url: str, *, headers: dict[str, str] | None = None, socket: str | None = None) -> httpx.Client:
    key = os.environ.get("VLLM_API_KEY")
    # No proxy, and no kept connection: one that the server had just closed would look like a crash.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(
        base_url=url,
        headers=({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {}),
        transport=httpx.HTTPTransport(limits=limits, uds=socket),
        follow_redirects=True,
    )


class Host(Protocol):
    url: str
    """What messages call the server."""
    client: httpx.Client

    def start(self, arguments: list[str]) -> None:
        """Start the server, in place of any that is running."""

    def stop(self) -> None: ...

    def is_alive(self) -> bool: ...

    def log(self) -> str: ...

    def receive(self, folder: Path) -> str:
        """Make a folder's files readable to the server, and return their path there."""


class LocalHost:
    """Whoever reaches a server can replace its weights, or have it unpickle, so its socket is in a private folder."""

    def __init__(self, hardware: Hardware, gpus: str) -> None:
        self.socket = new_socket_folder() / "vllm"
        weakref.finalize(self, shutil.rmtree, self.socket.parent, ignore_errors=True)
        self.url = f"unix:{self.socket}"
        self.client = new_client("http://localhost", socket=str(self.socket))
        self.child: Child | None = None
        self._command = [vllm_python(hardware), "-m", "vllm.entrypoints.launchers.api_server.entry"]
        self._command += ["--served-model-name=policy", f"--uds={self.socket}"]
        self._gpus = gpus

    def start(self, arguments: list[str]) -> None:
        self.stop()
        self.socket.unlink(missing_ok=True)
        environment: dict[str, str | None] = {name: None for name in os.environ if name.startswith(_TORCHRUNS)}
        environment |= _ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": self._gpus}
        # The sockets between a server's own processes carry pickles too.
        environment["VLLM_RPC_BASE_PATH"] = str(self.socket.parent)
        if "--enable-lora" in arguments:
            environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if transfer_argument("ipc") in arguments:
            environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
        if transfer_argument("nccl") in arguments:
            # NCCL refuses a peer of another version, and vLLM's environment may have another torch than ours.
            environment["VLLM_NCCL_SO_PATH"] = os.environ.get("VLLM_NCCL_SO_PATH") or _our_nccl()
        self.child = Child("vllm", "--command", [*self._command, *arguments], environment)

    def stop(self) -> None:
        if self.child and self.child.alive:
            self.child.stop()

    def is_alive(self) -> bool:
        return bool(self.child and self.child.alive)

    def log(self) -> str:
        return str(self.child and self.child.log)

    def receive(self, folder: Path) -> str:
        return str(folder)


def _our_nccl() -> str | None:
    """Return the NCCL that was installed with torch, or None if torch uses the system's."""
    libraries = (Path(folder, "nvidia/nccl/lib/libnccl.so.2").absolute() for folder in sys.path)
    return next((str(library) for library in libraries if library.is_file()), None)


def transfer_argument(backend: str) -> str:
    return f'--weight-transfer-config={{"backend": "{backend}"}}'


class Relay(ThreadingHTTPServer):
    """Starts and stops a server, takes files for it, and passes every other request on to it."""

    request_queue_size = 1024

    def __init__(self, address: str, host: LocalHost, folder: Path) -> None:
        super().__init__((address, 0), _Handler)
        self.url, self.secret = f"http://{address}:{self.server_port}", secrets.token_hex(16)
        self.host, self.folder = host, folder
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        self.host.stop()


class _Handler(BaseHTTPRequestHandler):
    server: Relay

    def _handle(self) -> None:
        if not secrets.compare_digest(self.headers.get(_SECRET, "").encode(), self.server.secret.encode()):
            return self._reply(HTTPStatus.FORBIDDEN, b"")
        host, size = self.server.host, int(self.headers.get("Content-Length", 0))
        match self.path.split("/")[1:]:
            case ["relay", "start"]:
                host.start(json.loads(self.rfile.read(size)))
            case ["relay", "stop"]:
                host.stop()
            case ["relay", "files", folder, name]:
                self._store(Path(unquote(folder)).name, Path(unquote(name)).name, size)
            case ["relay", "state"]:
                pass
            case _:
                return self._pass_on(self.rfile.read(size))
        state = {"is_alive": host.is_alive(), "log": host.log(), "folder": str(self.server.folder)}
        return self._reply(HTTPStatus.OK, json.dumps(state).encode())

    do_GET = do_POST = _handle

    def _store(self, folder: str, name: str, size: int) -> None:
        """Write a file. A folder named KIND-… replaces the earlier ones of its kind."""
        if not (place := self.server.folder / folder).exists():
            for older in self.server.folder.glob(f"{folder.partition('-')[0]}-*"):
                shutil.rmtree(older)
            place.mkdir()
        with (place / name).open("wb") as file:
            for start in range(0, size, _BLOCK):
                file.write(self.rfile.read(min(_BLOCK, size - start)))

    def _pass_on(self, body: bytes) -> None:
        headers = {"Content-Type": "application/json"}
        try:
            reply = self.server.host.client.request(
                self.command, self.path, content=body, headers=headers, timeout=None
            )
        except httpx.TransportError:
            return self._reply(HTTPStatus.BAD_GATEWAY, b"")
        return self._reply(reply.status_code, reply.content)

    def _reply(self, status: int, body: bytes) -> None:
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Log nothing, since vLLM logs each request itself."""


class RelayedHost:
    def __init__(self, url: str, secret: str) -> None:
        self.url, self.client = url, new_client(url, headers={_SECRET: secret})

    def start(self, arguments: list[str]) -> None:
        self._ask("start", json=arguments)

    def stop(self) -> None:
        with suppress(ServerDown):
            self._ask("stop")

    def is_alive(self) -> bool:
        return bool(self._ask("state")["is_alive"])

    def log(self) -> str:
        return f"{self._ask('state')['log']} on {httpx.URL(self.url).host}"

    def receive(self, folder: Path) -> str:
        for path in filter(Path.is_file, folder.iterdir()):
            with path.open("rb") as file:
                self._ask(f"files/{quote(folder.name)}/{quote(path.name)}", content=file)
        return f"{self._ask('state')['folder']}/{folder.name}"

    def _ask(self, route: str, **body: Any) -> Any:
        try:
            return self.client.post(f"/relay/{route}", timeout=120, **body).raise_for_status().json()
        except httpx.HTTPError as error:
            raise ServerDown(f"The node of the vLLM server at {self.url} is lost, or its disk is full.") from error
