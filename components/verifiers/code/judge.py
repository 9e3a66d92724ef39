"""Running tests against a program, inside the sandbox.

The program runs in a forked process, which never holds the tests. The tests run here, and see only values that were
rebuilt from JSON. So nothing that the program prints, patches or returns can pass a test falsely.
"""

from __future__ import annotations

import _operator
import builtins
import json
import os
import sys

from rlscale.components.verifiers.code.channel import Channel, Remote
from rlscale.components.verifiers.code.start import STARTED, run_sources

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

PASSED, BROKEN = b"passed\n", b"broken: "
TOLERANCE = 1e-6
_PR_SET_DUMPABLE = 4


def serve(sources: list[str], requests: int, replies: int) -> None:
    """Run the program, and answer the tests' requests to it."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 1)
    names: dict[str, Any] = run_sources(sources, "solution")

    def method(name: str) -> Any:
        return getattr(names["Solution"](), name) if hasattr(names.get("Solution"), name) else names[name]

    def share(classes: list[str]) -> None:
        channel.classes = classes

    own = {"find": names.__getitem__, "method": method, "share": share}
    channel = Channel(requests, replies, {**vars(_operator), **vars(builtins), **own}, names)
    channel.serve()


class Tests(Channel):
    """The tests' end of the channel, which keeps track of whether the program was put to any check."""

    def __init__(self, replies: int, requests: int, verdict: int) -> None:
        self.module = type(sys)("tests")
        super().__init__(replies, requests, {"call": _operator.call, "iter": iter, "next": next}, vars(self.module))
        self._verdict = verdict
        self._used_program = self._checked = False
        self._undefined: list[str] = []

    def end(self, verdict: bytes) -> NoReturn:
        os.write(self._verdict, verdict)
        os._exit(0)

    def lend(self, value: Any) -> int:
        if not (callable(value) or hasattr(value, "__iter__") or type(value) is object):
            self.end(BROKEN + f"they pass a {type(value).__name__}, which cannot be sent to the program".encode())
        return super().lend(value)

    def ask(self, action: str, /, *arguments: Any, **options: Any) -> Any:
        self._used_program |= action not in ("share", "find")
        result = super().ask(action, *arguments, **options)
        self._used_program |= action == "find" and type(result) is not Remote
        return result

    def fail(self, error: BaseException) -> NoReturn:
        """End the run at an exception, blaming the tests if no program could have avoided it."""
        lacks_a_part = (
            isinstance(error, ImportError)
            or (isinstance(error, NameError) and error.name in self._undefined)
            or (isinstance(error, AttributeError) and type(error.obj) is type(sys))
        )
        is_theirs = "from_other_side" not in vars(error) and (lacks_a_part or not self._used_program)
        self.end(BROKEN + f"{type(error).__name__}: {error}".encode(errors="replace") if is_theirs else b"")

    def run_cases(self, function: str, cases: list[list[str]]) -> NoReturn:
        for arguments, expected in cases:
            if not same_value(self.ask("method", function)(*json.loads(arguments)), json.loads(expected)):
                self.end(b"")
        self.end(PASSED)

    def run_python(self, job: dict[str, Any]) -> NoReturn:
        names, self.classes, self._undefined = vars(self.module), job["classes"], job["undefined"]
        names["__checked__"] = lambda: setattr(self, "_checked", True)
        names["__name__"] = "tests" if job["needs_pytest"] else "__main__"
        for source in job["setup"]:
            exec(compile(source, "setup", "exec", dont_inherit=True), names)
        self.ask("share", self.classes)
        found = {name: self.ask("find", name) for name in job["names"]}
        vars(sys.modules.setdefault("solution", type(sys)("solution"))).update(found)
        names.update(found)
        for source in job["tests"]:
            try:
                exec(compile(source, "test", "exec", dont_inherit=True), names)
            except SystemExit as stop:
                if stop.code:
                    raise
        if job["needs_pytest"]:
            self._run_pytest()
        self.end(PASSED if self._checked and self._used_program else BROKEN + b"no check of the program ran")

    def _run_pytest(self) -> None:
        import pytest

        fail, module = self.fail, self.module

        class Collected(pytest.Module):
            def _getobj(self) -> Any:
                return module

        class Plugin:
            # The tests are collected from memory: the program shares this folder, and could read or change a file.
            def pytest_collection(self, session: Any) -> bool:
                root = Collected.from_parent(session, path=session.config.rootpath / "tests.py")
                session.items = list(session.genitems(root))
                return True

            def pytest_exception_interact(self, call: Any) -> None:
                fail(call.excinfo.value)

        module.__file__ = "tests.py"
        options = [
            "--noconftest",
            "--config-file=/dev/null",
            "--rootdir=/dev",
            "--assert=plain",
            "--capture=no",
            "--tb=no",
        ]
        options += [
            "--no-header",
            *(f"-pno:{name}" for name in ("cacheprovider", "faulthandler", "junitxml", "pastebin")),
        ]
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        if pytest.main(options, [Plugin()]) not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            fail(RuntimeError("pytest did not pass"))


def same_value(value: Any, expected: Any) -> bool:
    """Compare a function's result with one that was stored as JSON, which has no tuples and only text as keys."""
    if type(value).__name__ == "ndarray":
        value = value.tolist()
    if isinstance(expected, list):
        is_as_long = isinstance(value, (list, tuple)) and len(value) == len(expected)
        return is_as_long and all(map(same_value, value, expected))
    if isinstance(expected, dict) and isinstance(value, dict):
        items = {key if isinstance(key, str) else json.dumps(key): item for key, item in value.items()}
        return items.keys() == expected.keys() and all(same_value(items[key], expected[key]) for key in expected)
    if isinstance(expected, float) and type(value) in (int, float) and abs(expected) < float("inf"):
        return bool(abs(value - expected) <= TOLERANCE * max(1, abs(expected)))
    return bool(value == expected)


def judge(sources: list[str]) -> None:
    import _signal  # type: ignore[import-not-found]
    import ctypes

    # As process 1 with no handlers, this takes no signal from the program; undumpable, it cannot be traced.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0) != 0:
        raise OSError("prctl failed")
    os.write(1, STARTED)
    (requests_out, requests_in), (replies_out, replies_in) = os.pipe(), os.pipe()
    if os.fork() == 0:
        try:
            os.close(requests_in)
            os.close(replies_out)
            serve(sources, requests_out, replies_in)
        finally:
            os._exit(0)
    os.close(requests_out)
    os.close(replies_in)
    tests = Tests(replies_out, requests_in, verdict=os.dup(1))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    job = json.loads(sys.stdin.buffer.read())
    try:
        if "cases" in job:
            tests.run_cases(**job)
        else:
            tests.run_python(job)
    except BaseException as error:
        tests.fail(error)
