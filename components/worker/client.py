"""Starting the worker under torchrun, and sending it commands."""

import secrets
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TextIO

from rlscale.components.errors import ArmStopped, RlscaleError, UserError
from rlscale.components.processes.child import LOOPBACK, Child
from rlscale.components.storage.arms import LeaseLost
from rlscale.components.worker.protocol import Command, Progress, Reply

_KNOWN_ERRORS: dict[str, type[RlscaleError]] = {
    "ArmStopped": ArmStopped,
    "DamagedStore": RlscaleError,
    "LeaseLost": LeaseLost,
    "RlscaleError": RlscaleError,
    "UserError": UserError,
}


class WorkerDied(RlscaleError):
    """The process ended without a reply. A new one can go on from the last checkpoint."""


class Worker:
    """Starts on first use, and again after a crash."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._running: tuple[Child, TextIO] | None = None

    def call(self, command: Command, on_progress: Callable[[Progress], None]) -> None:
        try:
            child, connection = self._running = self._running or self._start()
            reply = _exchange(child, connection, command, on_progress)
        except BaseException:
            # Otherwise a worker still busy with this command would answer the next one.
            self.close()
            raise
        if reply.error_kind in _KNOWN_ERRORS:
            raise _KNOWN_ERRORS[reply.error_kind](reply.error)
        if reply.error_kind:
            self.close()
            raise RlscaleError(f"The trainer failed: {_diagnose(reply)} Its log is {child.log}.")

    def close(self) -> None:
        self._running = None
        with suppress(OSError):
            self._resources.close()

    def _start(self) -> tuple[Child, TextIO]:
        secret = secrets.token_hex(16)
        scratch = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="rlscale-worker-"))
        with socket.create_server((LOOPBACK, 0)) as listener:
            child = launch_locally(
                scratch, {"RLSCALE_WORKER_PORT": str(listener.getsockname()[1]), "RLSCALE_WORKER_SECRET": secret}
            )
            self._resources.callback(child.stop)
            connection = self._resources.enter_context(_accept(listener, child, secret))
        stream = self._resources.enter_context(connection.makefile("rw", encoding="utf-8"))
        return child, stream


def launch_locally(scratch: str, environment: dict[str, str]) -> Child:
    # torchrun's usual TCP rendezvous listens on every interface; one through a file listens on none.
    arguments = [
        *("--nnodes=1", "--nproc-per-node=1", f"--local-addr={LOOPBACK}", f"--log-dir={scratch}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={scratch}/rendezvous", "--rdzv-conf=store_type=file"),
        *("--module", "rlscale.components.worker.main"),
    ]
    environment = {**environment, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    return Child("trainer", "torch.distributed.run", arguments, environment)


def _accept(listener: socket.socket, child: Child, secret: str) -> socket.socket:
    listener.settimeout(0.2)
    expected = f"{secret}\n".encode()
    while child.alive:
        with suppress(TimeoutError), ExitStack() as unless_ours:
            connection = unless_ours.enter_context(listener.accept()[0])
            connection.settimeout(10)
            if secrets.compare_digest(connection.recv(len(expected)), expected):
                connection.settimeout(None)
                unless_ours.pop_all()
                return connection
    raise WorkerDied(f"The trainer did not start. Its log is {child.log}.")


def _exchange(child: Child, connection: TextIO, command: Command, on_progress: Callable[[Progress], None]) -> Reply:
    with suppress(ConnectionError):
        connection.write(f"{command.model_dump_json()}\n")
        connection.flush()
        while (line := connection.readline()).endswith("\n"):
            reply = Reply.model_validate_json(line)
            if reply.progress is None:
                return reply
            on_progress(reply.progress)
    raise WorkerDied(
        "The trainer was killed, most often for lack of memory. Lower hardware.micro_batch_tokens or "
        f"hardware.sampling_batch and run again. Its log is {child.log}."
    )


def _diagnose(reply: Reply) -> str:
    if "out of memory" in reply.error or "allocate memory" in reply.error:
        return "it ran out of memory. Lower hardware.micro_batch_tokens or hardware.sampling_batch and run again."
    if "No space left" in reply.error:
        return "the disk is full. Free some space and run again."
    return f"{reply.error_kind}: {reply.error.strip().partition(chr(10))[0][:300]}."
