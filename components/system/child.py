"""Starting a child process that cannot outlive its parent, talking to it, and stopping it."""

import json
import math
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from uuid import uuid4

from rlscale.components.core.errors import RlscaleError
from rlscale.components.system.home import home_folder
from rlscale.components.system.tether import kill_descendants

LOOPBACK = "127.0.0.1"
_LOG_DAYS = 30
_LONGEST_WAIT = 2_000_000.0


class Channel(Connection):
    """One end of a Unix socket. Its messages are JSON and never pickles, since children run users' and models' code."""

    def __init__(self, end: socket.socket) -> None:
        super().__init__(os.dup(end.fileno()))
        self.socket = end
        end.setblocking(True)
        end.set_inheritable(False)

    def send(self, message: Any) -> None:
        self.send_bytes(json.dumps(message).encode())

    def recv(self) -> Any:
        return json.loads(self.recv_bytes())

    def __iter__(self) -> Iterator[Any]:
        """Yield each message, until the other end closes."""
        with suppress(EOFError):
            while True:
                yield self.recv()

    def ask(self, request: Any, seconds: float) -> Any:
        """Return the reply to a request. Raises TimeoutError if it is late, and EOFError if there can be none."""
        # The kernel keeps the limit, since `poll` would miss a message that stops half way.
        limit = struct.pack("ll", *divmod(math.ceil(min(seconds, _LONGEST_WAIT) * 10**6), 10**6))
        try:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            self.send(request)
            return self.recv()
        except BlockingIOError:
            raise TimeoutError from None
        except (OSError, ValueError):
            raise EOFError from None

    def close(self) -> None:
        self.socket.close()
        super().close()


class Child:
    """Runs `python -m module`, or any program if the module is `--command`, with its output in a log file."""

    def __init__(
        self,
        name: str,
        module: str,
        arguments: Sequence[str],
        environment: Mapping[str, str | None],
        pass_fds: Sequence[int] = (),
    ) -> None:
        """A variable whose value is None is removed from the child's environment."""
        # The safe path keeps files in the user's folder from shadowing libraries.
        variables = {**os.environ, "PYTHONSAFEPATH": "1", **environment}
        self.name = name
        self.log = self._new_log()
        with self.log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rlscale.components.system.tether", module, *arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                env={key: value for key, value in variables.items() if value is not None},
                # Ctrl-C then reaches only the parent, which ends its children in order.
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def wait_until_serving(self, url: str, seconds: float = 300) -> None:
        import httpx

        deadline = time.monotonic() + seconds
        with httpx.Client(trust_env=False) as client:
            while self.alive and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if client.get(url).is_success:
                        return
                time.sleep(0.1)
        raise RlscaleError(f"The {self.name} process did not start. Its log is {self.log}.")

    def stop(self, grace_seconds: float = 0, request: signal.Signals = signal.SIGTERM) -> None:
        if grace_seconds and self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, request)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace_seconds)
        if self.alive:
            kill_descendants(self.process.pid)
            self.process.kill()
        self.process.communicate()

    def _new_log(self) -> Path:
        return new_log(self.name)


class ServingChild(Child):
    """Runs a module that takes requests from `channel_to_parent`. What it prints is dropped."""

    def __init__(self, module: str) -> None:
        # The safe path is not passed on, since programs that the user's code starts may import their neighbours.
        variables = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "PYTHONSAFEPATH": None}
        ours, theirs = socket.socketpair()
        with theirs:
            super().__init__(module, module, [str(theirs.fileno())], variables, [theirs.fileno()])
        self.channel = Channel(ours)

    def close(self) -> None:
        self.stop()
        self.channel.close()

    def _new_log(self) -> Path:
        return Path(os.devnull)


def new_log(name: str) -> Path:
    """Return the path for a new log file, having removed those that are old."""
    logs = home_folder("logs")
    for old in logs.glob("*.log"):
        if old.name < time.strftime("%Y%m%d", time.localtime(time.time() - _LOG_DAYS * 86400)):
            old.unlink(missing_ok=True)
    return logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{uuid4().hex[:6]}.log"


def channel_to_parent() -> Channel:
    return Channel(socket.socket(fileno=int(sys.argv[1])))


def free_port() -> int:
    """Return a port for a server that may take a while to start."""
    with socket.create_server((LOOPBACK, 0)) as probe, socket.create_connection(probe.getsockname()):
        # The end that closes first holds its port for a minute. A server may take it, but nobody is dealt it.
        probe.accept()[0].close()
        return int(probe.getsockname()[1])
