"""Running each episode's tools in a process of its own, which can be killed when a tool hangs."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import psutil

from rlscale.components.core.agent import Toolbox
from rlscale.components.core.errors import UserError
from rlscale.components.core.problem import Grade, Problem, Progress, Response
from rlscale.components.core.settings.grading import Grading
from rlscale.components.core.settings.schema import Environment
from rlscale.components.core.settings.tools import ToolUse
from rlscale.components.environments.calls import Call, has_text_unions
from rlscale.components.environments.tools.worker import code_identities
from rlscale.components.system.child import Channel, ServingChild
from rlscale.components.system.devices import raise_open_file_limit
from rlscale.components.system.tether import kill_descendants
from rlscale.components.verifiers.code.sandbox import require_sandbox
from rlscale.components.verifiers.pool import limits_of

# Importing the user's files, making an environment and resetting it may each start a container or a browser.
_SECONDS_TO_START = 600.0
_GRACE_SECONDS = 2.0


class Crashed(Exception):
    """The environment raised outside a tool, or its process died."""


class TooSlow(Exception):
    """A request ran past its time limit."""


@dataclass(frozen=True)
class ToolResult:
    text: str
    failed: bool
    done: bool = False
    """Whether the environment says that the episode is over."""


class Session:
    """A worker process, as the episode that has it sees it."""

    def __init__(self, channel: Channel, settings: ToolUse, grading_seconds: float) -> None:
        self._channel, self._settings, self._grading_seconds = channel, settings, grading_seconds
        self._process: psutil.Process | None = None
        self.is_sound = True
        self.seconds = 0.0
        """The time that the episode has spent in its reset and its tools."""
        self.drew = False
        """Whether the last reset drew from a seeded generator."""

    def describe(self) -> dict[str, Any]:
        return self._start({"do": "describe"})

    def reset(self, problem: Problem, seed: int) -> str:
        """Begin an episode, and return what the environment adds to the prompt."""
        reply = self._start({"do": "reset", "row": problem.facts.get("row", {}), "seed": seed})
        self.drew = reply["drew"]
        return str(reply["text"])

    def state(self) -> dict[str, str]:
        """Return a hash of each thing that the environment holds, by its name."""
        return dict(self._start({"do": "state"})["parts"])

    def call(self, call: Call) -> ToolResult:
        if call.fault:
            return ToolResult(str({"error": call.fault}), failed=True)
        request = {"do": "call", "name": call.name, "arguments": call.arguments}
        reply = self._ask_timed(request, self._settings.tool_seconds + _GRACE_SECONDS)
        if reply.pop("is_late"):
            raise TooSlow
        return ToolResult(**reply)

    def grade(self, verifier: str, problem: Problem, response: Response, progress: Progress) -> Grade:
        """Grade with a verifier that reads the environment."""
        sample = {"problem": astuple(problem), "response": asdict(response), "progress": asdict(progress)}
        try:
            return Grade(**self._ask({"do": "grade", "name": verifier, **sample}, self._grading_seconds))
        except Crashed as crash:
            return Grade(0.0, failure="error", cause=str(crash))
        except TooSlow:
            return Grade(0.0, failure="timeout")

    def finish(self) -> None:
        if self._settings.openenv and self.is_sound:
            with suppress(Crashed, TooSlow):
                self._ask({"do": "finish"}, _SECONDS_TO_START)

    def kill(self) -> None:
        """End the process. Any thread may call this, and a request that waits for it then fails."""
        self.is_sound = False
        if self._process and self._process.is_running():
            kill_descendants(self._process.pid)
            with suppress(psutil.NoSuchProcess):
                self._process.kill()
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.kill()
        self._channel.close()

    def _start(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            if self._process is None:
                self._process = psutil.Process(self._ask({"do": "identify"}, _SECONDS_TO_START)["pid"])
            return self._ask_timed(request, _SECONDS_TO_START)
        except TooSlow:
            raise Crashed(f"it did not start in {_SECONDS_TO_START:.0f} seconds") from None

    def _ask_timed(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        started = time.perf_counter()
        try:
            return self._ask(request, seconds)
        finally:
            self.seconds += time.perf_counter() - started

    def _ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        try:
            reply: dict[str, Any] = self._channel.ask(request, seconds)
        except TimeoutError:
            self.kill()
            raise TooSlow from None
        except EOFError:
            self.kill()
            raise Crashed("the environment's process died") from None
        if "crash" in reply:
            # Its state is not known, so the next episode gets a new one.
            self.is_sound = False
            raise Crashed(reply["crash"])
        return reply


class ToolHost(ServingChild):
    """Lends out the workers of one toolbox, and starts more as they are needed."""

    def __init__(self, toolbox: Toolbox, grading: Grading) -> None:
        self._settings, self._grading = toolbox.settings, grading
        self._lock = threading.Lock()
        self._idle: list[Session] = []
        self._lent: set[Session] = set()
        raise_open_file_limit()
        super().__init__("rlscale.components.environments.tools.worker")
        limits = replace(limits_of(grading), seconds=self._settings.tool_seconds)
        # If the host is dead, a session's first request says so.
        with suppress(OSError):
            self.channel.send({"toolbox": toolbox.model_dump(), "limits": asdict(limits)})

    @contextmanager
    def session(self) -> Iterator[Session]:
        with self._lock:
            session = self._idle.pop() if self._idle else self._fork()
            self._lent.add(session)
        session.seconds = 0.0
        try:
            yield session
        finally:
            session.finish()
            with self._lock:
                self._lent.discard(session)
                if session.is_sound:
                    self._idle.append(session)
                else:
                    session.close()

    def interrupt(self) -> None:
        """End the episodes that are under way."""
        with self._lock:
            for session in self._lent:
                session.kill()

    def close(self) -> None:
        self.interrupt()
        with self._lock:
            super().close()
            while self._idle:
                self._idle.pop().close()

    def _fork(self) -> Session:
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):
            socket.send_fds(self.channel.socket, [b"+"], [theirs.fileno()])
        return Session(Channel(ours), self._settings, self._grading.seconds)


class ToolHosts:
    """Keeps a host for each toolbox that has been used, so that its workers last from step to step."""

    def __init__(self, grading: Grading) -> None:
        self._grading = grading
        self._hosts: dict[str, ToolHost] = {}

    def of(self, toolbox: Toolbox) -> ToolHost:
        key = toolbox.model_dump_json(exclude={"held_out"})
        if key in self._hosts and not self._hosts[key].alive:
            self._hosts.pop(key).close()
        if key not in self._hosts:
            self._hosts[key] = ToolHost(toolbox, self._grading)
        return self._hosts[key]

    def close(self) -> None:
        while self._hosts:
            self._hosts.popitem()[1].close()


def describe_tools(environment: Environment, grading: Grading) -> Toolbox:
    """Load an environment's tools, and ask them for their schemas."""
    settings = ToolUse(**{name: getattr(environment, name) for name in ToolUse.model_fields})
    if "python" in settings.tools:
        require_sandbox(limits_of(grading))
    bare = Toolbox(settings=settings, code=code_identities(settings, limits_of(grading)))
    try:
        with closing(ToolHost(bare, grading)) as host, host.session() as session:
            toolbox = bare.model_copy(update=session.describe())
    except Crashed as crash:
        fix = "Start the server, or correct openenv.url." if settings.openenv else "Correct that."
        raise UserError(f"The tools of '{environment.name}' cannot be used ({crash}). {fix}") from None
    offers = list(toolbox.routes.values()) or [toolbox.schemas]
    for names in ([each["function"]["name"] for each in schemas] for schemas in offers):
        if twin := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"Two tools of '{environment.name}' are both named {twin}. Rename one.")
    return toolbox.model_copy(update={"has_text_unions": any(map(has_text_unions, offers))})
