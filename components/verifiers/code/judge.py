"""The script that runs inside the sandbox. It uses only the standard library, and little of that, to start quickly.

The candidate's code runs in a forked process, which never holds the tests. The tests run here, and see only plain
values that were rebuilt from JSON. So nothing that the candidate prints, patches or returns can pass a test falsely.
"""

from __future__ import annotations

import builtins
import json
import os
import resource
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

STARTED, PASSED = b"started\n", b"passed\n"
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_FROM_TEXT = {"fractions": "Fraction", "decimal": "Decimal"}
_PR_SET_DUMPABLE = 4


def encode(value: Any, handle: Callable[[Any], int]) -> Any:
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [[encode(key, handle), encode(item, handle)] for key, item in value.items()]]
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [encode(item, handle) for item in value]]
    if _FROM_TEXT.get(type(value).__module__) == type(value).__name__:
        return [type(value).__module__, str(value)]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), handle)
    return ["handle", handle(value)]


def decode(value: Any, resolve: Callable[[int], Any]) -> Any:
    if not isinstance(value, list):
        return value
    tag, body = value
    if tag == "dict":
        return {decode(key, resolve): decode(item, resolve) for key, item in body}
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](decode(item, resolve) for item in body)
    if tag in _FROM_TEXT:
        return getattr(__import__(tag), _FROM_TEXT[tag])(body)
    simple: dict[str, Callable[[Any], Any]] = {
        "int": lambda digits: int(digits, 16),
        "complex": lambda parts: complex(*parts),
        "bytes": bytes.fromhex,
        "handle": resolve,
    }
    return simple[tag](body)


class Candidate:
    """The tests' side of the two pipes."""

    def __init__(self, requests: int, replies: int) -> None:
        self._requests, self._replies = os.fdopen(requests, "w"), os.fdopen(replies)

    def ask(self, action: str, *arguments: Any, **options: Any) -> Any:
        try:
            request = [action, encode([list(arguments), options], lambda remote: remote._number)]
            print(json.dumps(request), file=self._requests, flush=True)
            error, result, after = decode(json.loads(self._replies.readline()), lambda number: Remote(self, number))
        except Exception:
            # Not an exception, which a test could catch.
            os._exit(1)
        for argument, changed in zip(arguments, after):  # noqa: B905
            if type(argument) is type(changed) and isinstance(argument, (list, dict, set)):
                argument.clear()
                (argument.extend if isinstance(argument, list) else argument.update)(changed)
        if error:
            kind = getattr(builtins, error, None)
            is_ordinary = isinstance(kind, type) and issubclass(kind, Exception) and kind is not StopIteration
            raise kind(result) if kind and is_ordinary else RuntimeError(result)
        return result


class Remote:
    """An object that stays with the candidate. It equals nothing but itself."""

    _candidate: Candidate
    _number: int

    def __init__(self, candidate: Candidate, number: int) -> None:
        self.__dict__.update(_candidate=candidate, _number=int(number))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._candidate.ask("call", self, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return self._candidate.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._candidate.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.__getattr__("__getitem__")(key)

    def __iter__(self) -> Any:
        return iter(list.copy(self._candidate.ask("list", self)))

    def __len__(self) -> int:
        return int(self._candidate.ask("len", self))

    def __bool__(self) -> bool:
        return self._candidate.ask("bool", self) is True


def run_sources(sources: list[str], name: str) -> dict[str, Any]:
    module = sys.modules[name] = type(sys)(name)
    builtins.exit = builtins.quit = sys.exit  # type: ignore[assignment]
    for source in sources:
        exec(compile(source, "program", "exec", dont_inherit=True), module.__dict__)
    return module.__dict__


def serve(sources: list[str], requests: int, replies: int) -> None:
    """Run the candidate's code, and answer the tests' requests to it."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 1)
    names = run_sources(sources, "solution")
    objects: list[Any] = []

    def handle(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    actions = {**vars(builtins), "find": names.__getitem__, "call": lambda function, /, *a, **k: function(*a, **k)}
    with os.fdopen(replies, "w") as out:
        for line in os.fdopen(requests):
            action, encoded = json.loads(line)
            arguments, options = decode(encoded, objects.__getitem__)
            try:
                reply = [None, actions[action](*arguments, **options), arguments]
            except Exception as error:
                builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                reply = [builtin.__name__, str(error), arguments]
            print(json.dumps(encode(reply, handle)), file=out, flush=True)


def judge(sources: list[str]) -> None:
    import _signal  # type: ignore[import-not-found]
    import ctypes

    # As process 1 with no handlers, this takes no signal from the candidate; undumpable, it cannot be traced.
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
    verdict = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    tests = json.loads(sys.stdin.buffer.read())
    names = run_sources(tests["setup"], "tests")
    candidate = Candidate(requests_in, replies_out)
    names.update({name: candidate.ask("find", name) for name in tests["names"]})
    for test in tests["tests"]:
        exec(compile(test, "test", "exec", dont_inherit=True), names)
    os.write(verdict, PASSED)
    os._exit(0)


def main() -> None:
    # Unbuffered, so that what follows on standard input stays unread.
    job = json.loads(os.read(0, int(os.read(0, 10))))
    for name, most in job["limits"].items():
        resource.setrlimit(getattr(resource, name), (most, most))
    if job["as_script"]:
        os.write(1, STARTED)
        run_sources(job["sources"], "__main__")
    else:
        judge(job["sources"])


if __name__ == "__main__":
    main()
