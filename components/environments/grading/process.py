"""One grading process, and the deadline that it is held to."""

import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from rlscale.components.environments.problem import Grade, Problem, Response
from rlscale.components.environments.verifier import Limits, Verifier
from rlscale.components.processes.tether import kill_descendants

_SECONDS_TO_LOAD = 300.0
_GRACE_SECONDS = 5.0


class GradingProcess:
    def __init__(self) -> None:
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        module = "rlscale.components.environments.grading.worker"
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "rlscale.components.processes.tether",
                module,
                *map(str, (their_requests, their_replies)),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=(their_requests, their_replies),
            env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
            start_new_session=True,
        )
        os.close(their_requests)
        os.close(their_replies)
        self._requests, self._replies = os.fdopen(requests, "w"), os.fdopen(replies)
        self._loaded: set[str] = set()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def grade(self, name: str, verifier: Verifier, problem: Problem, response: Response, limits: Limits) -> Grade:
        request = {"verifier": name, "version": verifier.version, "limits": asdict(limits)}
        if name not in self._loaded:
            # Apart, so that a slow import is not taken for a hang.
            if (loading := self._ask(request, _SECONDS_TO_LOAD)).failure:
                return loading
            self._loaded.add(name)
        seconds = limits.seconds + _GRACE_SECONDS * verifier.runs_programs
        return self._ask({**request, "problem": asdict(problem), "response": asdict(response)}, seconds)

    def kill(self) -> None:
        if self.alive:
            kill_descendants(self._process.pid)
            self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for stream in (self._requests, self._replies, self._process.stdin):
            with suppress(OSError):
                assert stream
                stream.close()

    def _ask(self, request: dict[str, Any], seconds: float) -> Grade:
        poll = select.poll()
        poll.register(self._replies, select.POLLIN)
        with suppress(OSError, ValueError):
            print(json.dumps(request), file=self._requests, flush=True)
            if not poll.poll(1000 * seconds):
                self.kill()
                return Grade(0.0, failure="timeout")
            return Grade(**json.loads(self._replies.readline()))
        self.kill()
        return Grade(0.0, failure="error", cause="the verifier's process died")
