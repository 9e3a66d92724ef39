"""The processes that run tools. One imports the user's files, and forks a worker for each episode under way.

A worker keeps its environment from one episode to the next, as TRL does.
"""

import hashlib
import inspect
import os
import random
import re
import signal
import socket
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from datetime import date
from enum import Enum
from functools import cache
from itertools import islice
from numbers import Number
from pathlib import PurePath
from types import ModuleType
from typing import Any

from rlscale.components.core.agent import ROUTE, Toolbox, ToolSchema
from rlscale.components.core.errors import RlscaleError, first_line
from rlscale.components.core.plugins import Plugin, is_plugin, load_factories, load_plugin, result_of
from rlscale.components.core.problem import Grade, Problem, Progress, Response
from rlscale.components.core.settings.tools import OWN_REWARD, ToolUse
from rlscale.components.environments.tools.built_in import OutOfTime, TreasureHunt, calculator, python_tool
from rlscale.components.environments.tools.openenv import EnvironmentLost, OpenEnvClient
from rlscale.components.system.child import Channel, channel_to_parent
from rlscale.components.verifiers.code.sandbox import require_sandbox
from rlscale.components.verifiers.registry import find_verifier
from rlscale.components.verifiers.verifier import Limits

# No tokenizer has tokens this long on average, so text past it is surely over the limit, and need not be sent.
_MOST_CHARACTERS_A_TOKEN = 64
# These differ between two draws of the same problem.
_LABEL = re.compile(r"(?:^|_)(?:seed|uuid|episode_id)$", re.IGNORECASE)
_PLAIN = (str, bytes, bytearray, Number, Enum, date, PurePath, range, type(None))
# An attribute may be a whole data set, or refer to itself.
_MOST_VALUES = 5000
_DEEPEST = 8


def code_identities(settings: ToolUse, limits: Limits) -> list[str]:
    """Identify the source of each tool and of the environment. Raise a built-in one's version when it changes."""
    built_in = {"calculator": "v1", "python": f"v1, {limits.memory_mb} MB"}
    code = [load_plugin(name).identity if is_plugin(name) else f"{name} {built_in[name]}" for name in settings.tools]
    if settings.openenv:
        code.append(f"openenv v1, {settings.openenv.reward} of rewards")
    return code + list({each.identity for each in _factories(settings).values()})


def _factories(settings: ToolUse) -> dict[str, Plugin]:
    if settings.environment_factory == "treasure_hunt":
        return {"": Plugin(TreasureHunt, "treasure_hunt v1")}
    return load_factories(settings.environment_factory) if settings.environment_factory else {}


def _public_methods(environment: object) -> list[Callable[..., Any]]:
    """List the methods that are bound to something, by name. A static one is a helper, and no property is run."""
    names = [
        name
        for name, member in inspect.getmembers_static(environment)
        if not name.startswith("_") and name not in ("reset", "get_reward")
        if callable(member) or isinstance(member, classmethod)
    ]
    return list(dict.fromkeys(filter(inspect.ismethod, (getattr(environment, name) for name in names))))


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    for module, name in (("numpy.random", "seed"), ("torch", "manual_seed")):
        if module in sys.modules:
            getattr(sys.modules[module], name)(seed % 2**32)


def _generator_states() -> list[object]:
    states: list[object] = [random.getstate()]
    if numpy := sys.modules.get("numpy.random"):
        _, key, *place = numpy.get_state()
        states += [key.tobytes(), place]
    if torch := sys.modules.get("torch"):
        states.append(torch.get_rng_state().numpy().tobytes())
    return states


class Worker:
    """Its public methods are the requests that it serves."""

    def __init__(self, toolbox: Toolbox, limits: Limits) -> None:
        self._toolbox, self._settings = toolbox, toolbox.settings
        if code_identities(self._settings, limits) != toolbox.code:
            raise RlscaleError("a tool's file was edited during the run")
        if "python" in self._settings.tools:
            require_sandbox(limits)
        built_in: dict[str, Callable[..., Any]] = {"calculator": calculator, "python": python_tool(limits)}
        self._functions = [built_in.get(name) or load_plugin(name).function for name in self._settings.tools]
        self._factories = _factories(self._settings)
        self._find_verifier = cache(find_verifier)
        self._made: dict[str, tuple[Any, list[Callable[..., Any]]]] = {}
        self._environment: Any = None
        self._own_tools: list[Callable[..., Any]] = []

    def identify(self) -> dict[str, Any]:
        return {"pid": os.getpid()}

    def describe(self) -> dict[str, Any]:
        routes, unrewarded = {}, []
        for route in self._factories or [""]:
            self._choose(route)
            routes[route] = self._own_schemas()
            if not hasattr(self._environment, "get_reward"):
                unrewarded.append(route)
        has_reward = len(unrewarded) < len(routes)
        if "" not in routes:
            every = {each["function"]["name"]: each for schemas in routes.values() for each in schemas}
            return {"schemas": [*every.values()], "has_reward": has_reward, "routes": routes, "unrewarded": unrewarded}
        served, server = self._environment.describe() if self._settings.openenv else ([], [])
        return {"schemas": routes[""] + served, "has_reward": has_reward, "server": server}

    def reset(self, row: dict[str, Any], seed: int) -> dict[str, Any]:
        self._choose(str(row.pop(ROUTE)) if self._toolbox.routes else "")
        environment = self._environment
        if isinstance(environment, OpenEnvClient):
            environment.require_version(self._toolbox.server)
            row = {"seed": seed % 2**31} | row
        _seed_generators(seed)
        seeded = _generator_states()
        observation = None if environment is None else result_of(environment.reset(**row))
        return {
            "text": "" if observation is None else self._as_text(observation),
            "drew": _generator_states() != seeded,
        }

    def state(self) -> dict[str, Any]:
        """Tell what the environment holds after its reset, by which two of its problems can be compared."""
        environment = self._environment
        return {"parts": state_of(environment.state() if isinstance(environment, OpenEnvClient) else environment)}

    def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Run a tool. As in TRL, an exception that it raises is a result, which the model reads."""
        tools, started = self._tools(), time.perf_counter()
        try:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            text, failed = self._as_text(result_of(tools[name](**arguments))), False
        except OutOfTime:
            return {"is_late": True}
        except RlscaleError:
            raise
        except Exception as error:
            text, failed = self._as_text({"error": str(error)}), True
        is_late = time.perf_counter() - started > self._settings.tool_seconds
        done = isinstance(self._environment, OpenEnvClient) and self._environment.done
        return {"text": text, "failed": failed, "done": done, "is_late": is_late}

    def grade(
        self, name: str, problem: list[Any], response: dict[str, Any], progress: dict[str, Any]
    ) -> dict[str, Any]:
        if name == OWN_REWARD and not hasattr(self._environment, "get_reward"):
            return asdict(Grade(0.0, applies=False))
        sample = Problem(*problem), Response(**response), Progress(**progress)
        return asdict(self._find_verifier(name).grade_episode(self._environment, *sample))

    def finish(self) -> dict[str, Any]:
        if isinstance(self._environment, OpenEnvClient):
            self._environment.close()
        return {}

    def _choose(self, route: str) -> None:
        """Take up an environment and its tools, and make it if this is its first episode here."""
        if route not in self._made:
            if self._factories:
                environment = self._factories[route].function()
                if not callable(getattr(environment, "reset", None)):
                    kind = type(environment).__name__
                    raise RlscaleError(f"{kind} has no method `reset`, which every environment needs")
                self._made[route] = environment, self._functions + _public_methods(environment)
            else:
                server = self._settings.openenv
                self._made[route] = OpenEnvClient(server) if server else None, self._functions
        self._environment, self._own_tools = self._made[route]

    def _own_schemas(self) -> list[ToolSchema]:
        from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

        try:
            return list(map(get_json_schema, self._own_tools))
        except (DocstringParsingException, TypeHintParsingException) as error:
            needs = "a tool needs type hints, and a docstring whose Args section describes every argument"
            if self._factories:
                needs += "; a method whose name begins with an underscore is no tool"
            raise RlscaleError(f"{first_line(error)}; {needs}") from error

    def _tools(self) -> dict[str, Callable[..., Any]]:
        is_served = isinstance(self._environment, OpenEnvClient)
        served = self._environment.tools(self._toolbox.schemas) if is_served else {}
        return served | {tool.__name__: tool for tool in self._own_tools}

    def _as_text(self, result: Any) -> str:
        # TRL takes a list as the parts of a message.
        is_parts = isinstance(result, list) and all(isinstance(each, dict) and "type" in each for each in result)
        if is_parts and any(part["type"] in ("image", "image_url", "audio", "video") for part in result):
            raise RlscaleError("a tool returned a picture or a sound, and only text can be trained on")
        is_text = is_parts and result and all(part["type"] == "text" for part in result)
        text = "".join(part["text"] for part in result) if is_text else str(result)
        return text[: _MOST_CHARACTERS_A_TOKEN * (self._settings.max_tool_tokens + 1)]


def state_of(environment: object) -> dict[str, str]:
    """Return a hash of each attribute, by its dotted name. Generators, files and connections have none."""
    found: dict[str, Any] = defaultdict(hashlib.sha256)
    for name, attribute in _named_parts(environment):
        for path, text in islice(_values(attribute, name, _DEEPEST), _MOST_VALUES):
            found[path].update(text.encode(errors="replace") + b"\0")
    return {path: each.hexdigest()[:20] for path, each in found.items()}


def _values(value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    if hasattr(type(value), "reshape") and hasattr(type(value), "tolist"):
        yield path, repr(value.reshape(-1)[:_MOST_VALUES].tolist())
    elif isinstance(value, _PLAIN):
        yield path, repr(value)
    elif not depth or callable(value) or isinstance(value, ModuleType):
        yield path, ""
    elif isinstance(value, set | frozenset):
        yield path, repr(sorted(_whole(each, depth - 1) for each in islice(value, _MOST_VALUES)))
    elif isinstance(value, list | tuple | deque):
        yield path, str(len(value))
        for each in value:
            yield from ((path, inner + text) for inner, text in _values(each, "", depth - 1))
    else:
        parts = sorted(_named_parts(value), key=lambda part: part[0])
        yield path, repr([name for name, _ in parts])
        for name, each in parts:
            yield from _values(each, f"{path}.{name}", depth - 1)


def _whole(value: Any, depth: int) -> str:
    return repr(list(islice(_values(value, "", depth), _MOST_VALUES)))


def _named_parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        parts = dict(islice(value.items(), _MOST_VALUES))
    else:
        # Not the class's own method, which may refuse, or hand over a generator's state.
        state: Any = object.__getstate__(value)
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        parts = (attributes or {}) | (slots or {})
    return [(str(name), each) for name, each in parts.items() if not _LABEL.search(str(name))]


def _cause(error: BaseException) -> str:
    if isinstance(error, RlscaleError | EnvironmentLost):
        return first_line(error)[:500]
    return f"{type(error).__name__}: {first_line(error)}"[:500]


def _serve(channel: Channel, worker: Worker | str) -> None:
    """Answer requests until the channel closes. In place of a worker there may be the reason why there is none."""
    for request in channel:
        try:
            reply = {"crash": worker} if isinstance(worker, str) else getattr(worker, request.pop("do"))(**request)
            channel.send(reply)
        except BaseException as error:
            channel.send({"crash": _cause(error)})


def main() -> None:
    control = channel_to_parent()
    given = control.recv()
    worker: Worker | str
    try:
        worker = Worker(Toolbox.model_validate(given["toolbox"]), Limits(**given["limits"]))
    except Exception as error:
        worker = _cause(error)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control.socket, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _serve(Channel(connection), worker)
                finally:
                    os._exit(0)
    # The owner is gone. Without waiting for the user's threads, so that the tether ends the workers.
    os._exit(0)


if __name__ == "__main__":
    main()
