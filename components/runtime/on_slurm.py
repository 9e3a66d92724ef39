"""Running an arm's ranks in a Slurm job. On each node this module relays their messages through srun, a line each.

The ranks take their commands from the run, so this kind of job ends with it.
"""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.runtime import slurm
from rlscale.components.runtime.node import LocalNode, Node, NodeSpec, Waiting, WorkerDied, gloo_interface, launch_here
from rlscale.components.system.child import free_port, new_log
from rlscale.components.system.home import quiet_libraries

# Its standard input closes however the run dies. Until then it writes a sign of life, for the case of a lost machine.
_WATCHDOG = 'while date +%s >"$0"; read -r -t 30; [ $? -gt 128 ]; do :; done; rm -f "$0"; exec "$@"'
_HOLD_NODES = 'while now=$(cat "$0") && [ "$now" != "$before" ]; do before=$now; sleep 180; done'
_LONGEST_PAUSE = 30.0


def _lines_of(stream: IO[str]) -> "queue.SimpleQueue[Any]":
    """Read lines of JSON in the background. The last item is None."""
    lines: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        with suppress(ValueError, OSError):
            for line in stream:
                lines.put(json.loads(line))
        lines.put(None)

    threading.Thread(target=read, daemon=True).start()
    return lines


class _SlurmNode:
    def __init__(self, job: slurm.JobState, host: str, hardware: Hardware, log: Path) -> None:
        script = slurm.after_setup(hardware.slurm, [sys.executable, "-P", "-m", __name__])
        step = [f"--jobid={job.id}", f"--nodelist={host}", "--nodes=1", "--ntasks=1", "--overlap", "--whole"]
        self._job, self._log = job, log
        with log.open("ab") as errors:
            self._srun = subprocess.Popen(
                ["srun", *step, "--cpu-bind=none", "bash", "-c", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=slurm.environment(),
                text=True,
                start_new_session=True,
            )
        assert self._srun.stdout
        self._lines = _lines_of(self._srun.stdout)

    def send(self, message: Any) -> None:
        assert self._srun.stdin
        with suppress(BrokenPipeError):
            print(json.dumps(message), file=self._srun.stdin, flush=True)

    def receive(self, seconds: float) -> list[Any]:
        try:
            line = self._lines.get(timeout=seconds)
        except queue.Empty:
            return []
        if line is None:
            self._lines.put(None)
            raise WorkerDied(f"Slurm job {self._job.id} was ended, or could not start rlscale. Its log is {self._log}.")
        if "died" in line:
            raise WorkerDied(line["died"])
        if "refused" in line:
            raise UserError(line["refused"])
        return [line["message"]]

    def log(self) -> str:
        return f"named in {self._log}"

    def stop(self) -> None:
        with suppress(OSError, subprocess.TimeoutExpired):
            assert self._srun.stdin
            self._srun.stdin.close()
            self._srun.wait(10)


def launch_on_slurm(hardware: Hardware, resources: ExitStack, waiting: Waiting) -> list[Node]:
    name, log = f"rlscale-ranks-{uuid4().hex[:12]}", new_log("slurm")
    sign_of_life = log.with_suffix(".alive")
    sign_of_life.write_text("submitted")
    watchdog = ["bash", "-c", _WATCHDOG, str(sign_of_life), *slurm.cancel_command(name)]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    resources.enter_context(subprocess.Popen(watchdog, stdin=subprocess.PIPE, env=slurm.environment(), **quiet))
    holder = slurm.after_setup(
        hardware.slurm.model_copy(update={"setup": []}), ["bash", "-c", _HOLD_NODES, str(sign_of_life)]
    )
    slurm.submit(name, hardware, holder, log, None, ["--no-requeue"])
    job = _once_running(name, waiting)
    nodes = [_SlurmNode(job, host, hardware, log) for host in slurm.host_names(job.nodes)]
    for node in nodes:
        resources.callback(node.stop)
    while not (places := nodes[0].receive(1.0)):
        pass
    for index, node in enumerate(nodes):
        if index:
            while not node.receive(1.0):
                pass
        node.send({"hardware": hardware.model_dump(mode="json"), "index": index, "leader": places[0]})
    return list(nodes)


def _once_running(name: str, waiting: Waiting) -> slurm.JobState:
    submitted, next_look, reason = time.monotonic(), 0.0, "Slurm has yet to start the job"
    while True:
        if time.monotonic() >= next_look:
            with suppress(slurm.SlurmUnavailable):
                job = slurm.find(name)
                if job is None or job.has_ended:
                    raise WorkerDied("A Slurm job ended before rlscale could use it. The nodes must see RLSCALE_HOME.")
                if job.state == "RUNNING":
                    return job
                reason = job.waiting or reason
            next_look = time.monotonic() + min((time.monotonic() - submitted) / 10, _LONGEST_PAUSE)
        # Most jobs are pending for a moment, which is no news.
        waiting(f"{reason}, which costs nothing." if time.monotonic() - submitted > 3 else "")
        time.sleep(0.25)


def _start_ranks(order: dict[str, Any], address: str, resources: ExitStack) -> Node:
    hardware = Hardware.model_validate(order["hardware"])
    if hardware.nodes == 1:
        return launch_here(hardware.model_copy(update={"parallel_arms": 1}), resources, lambda _: None)[0]
    host, port = order["leader"]
    arguments = [f"--node-rank={order['index']}", f"--master-addr={host}", f"--master-port={port}"]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if hardware.device == "cpu" else {}
    node = LocalNode(NodeSpec(hardware, arguments, "env://", gloo_interface(address) | hidden))
    resources.callback(node.stop)
    return node


def main() -> None:
    """Run this node's ranks, and relay their messages until standard input closes."""

    def send(**line: Any) -> None:
        print(json.dumps(line), flush=True)

    # Slurm tells the ranks too, and they need this process to report that their last step is stored.
    signal.signal(signal.SIGTERM, lambda *_: None)
    quiet_libraries()
    address, incoming = socket.gethostbyname(socket.gethostname()), _lines_of(sys.stdin)
    send(message=[address, free_port()])
    if (order := incoming.get()) is None:
        return
    with ExitStack() as resources:
        try:
            node = _start_ranks(order, address, resources)
            print(f"The trainer's log on {socket.gethostname()} is {node.log()}.", file=sys.stderr)
            while True:
                while not incoming.empty():
                    if (message := incoming.get()) is None:
                        return
                    node.send(message)
                for reply in node.receive(0.02):
                    send(message=reply)
        except WorkerDied as death:
            send(died=str(death))
        except RlscaleError as error:
            send(refused=str(error))


if __name__ == "__main__":
    main()
    # The thread that reads standard input would keep the interpreter from ending in order.
    os._exit(0)
