"""The `code` verifiers."""

import ast
import builtins
import json
import re
import sys
import textwrap
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.core.rows import Row, by_key, structured
from rlscale.components.verifiers.code.judge import PASSED
from rlscale.components.verifiers.code.sandbox import require_sandbox, run_program
from rlscale.components.verifiers.markup import after_thinking
from rlscale.components.verifiers.verifier import Limits, Verifier

_FENCE = re.compile(r"^[ \t]*```[ \t]*(\w*)[ \t]*$|```(python3?|py)[ \t]*$", re.MULTILINE)
_PYTHON = ("", "python", "python3", "py")
_TIMEOUT = Grade(0.0, failure="timeout")


@dataclass(frozen=True)
class Task:
    tests: list[Any]
    """Python statements, or [input, output] pairs."""
    visible: list[Any]
    names: list[str] = field(default_factory=list)
    """What the candidate must define. Empty for a script."""
    setup: list[str] = field(default_factory=list)
    stub: str = ""
    """The start of the program, which the response may continue."""


def read_task(row: Row) -> Task | None:
    """Read a row's tests, or return None if it has none that can be run."""
    try:
        if row.get("entry_point") and row.get("test"):
            return _humaneval(row)
        shown, hidden = (_tests(row, names) for names in (("visible_tests", "public_tests"), _TEST_COLUMNS))
        tests = shown + [test for test in hidden if test not in shown]
        if tests and all(isinstance(test, str) for test in tests):
            return _asserts(row, tests, shown or tests[:1])
        pairs = [_pair(test) for test in tests]
        return Task(pairs, pairs[: len(shown) or 1]) if pairs else None
    except (SyntaxError, ValueError, TypeError, KeyError, AttributeError, StopIteration, RecursionError):
        return None


_TEST_COLUMNS = ("test_list", "tests", "test_cases", "hidden_tests", "private_tests", "input_output")


def _tests(row: Row, columns: tuple[str, ...]) -> list[Any]:
    found: list[Any] = []
    for value in [structured(row.get(name)) for name in columns] + ([row] if columns is _TEST_COLUMNS else []):
        if isinstance(value, dict):
            inputs, outputs = (structured(value.get(f"{name}s", value.get(name))) for name in ("input", "output"))
            if isinstance(inputs, list) and isinstance(outputs, list) and not value.get("fn_name"):
                found += [{"input": i, "output": o} for i, o in zip(inputs, outputs, strict=True)]
        elif value:
            found += value if isinstance(value, list) else [value]
    return found


def _pair(test: Any) -> list[str]:
    pair = [test.get("input", test.get("stdin")), test.get("output", test.get("stdout", test.get("expected_output")))]
    if not all(isinstance(side, str) for side in pair):
        raise TypeError("a case needs text for its input and its output")
    return pair


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _humaneval(row: Row) -> Task:
    module, entry = _parse(row["test"]), row["entry_point"].strip()
    check = next(node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "check")
    everything = ast.unparse(module)
    first = next(
        number
        for number, statement in enumerate(check.body)
        if any(isinstance(node, ast.Assert) and not isinstance(node.test, ast.Constant) for node in ast.walk(statement))
    )
    check.body = check.body[: first + 1]
    stub = row["prompt"].replace("\r\n", "\n").rstrip() + "\n"
    _parse(stub)
    # The stub is run for its helpers, which tests may call and the candidate must not replace.
    return Task([everything, f"check({entry})"], [ast.unparse(module), f"check({entry})"], [entry], [stub], stub)


def _asserts(row: Row, tests: list[str], visible: list[str]) -> Task | None:
    setup = [*(structured(row.get("test_imports")) or [])]
    preparation = [row["test_setup_code"]] if row.get("test_setup_code") else []
    nodes = [node for source in setup + preparation + tests for node in ast.walk(_parse(source))]
    used = {node.id for node in nodes if isinstance(node, ast.Name)} - set(_bound(nodes))
    reference = _parse(row["code"]).body if isinstance(row.get("code"), str) else []
    defined = {node.name for node in reference if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    modules = (used & sys.stdlib_module_names) - defined - called
    names = sorted((used - set(vars(builtins)) - modules) | (used & defined))
    setup += [f"import {module}" for module in sorted(modules)]
    return Task(preparation + tests, preparation + visible, names, setup) if names else None


def _bound(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.alias):
            yield (node.asname or node.name).partition(".")[0]
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            yield node.name


class Code(Verifier):
    needs_answer = False
    runs_programs = True

    def __init__(self, *, visible_only: bool = False) -> None:
        self._visible_only = visible_only

    def complete(self, read: Iterable[tuple[Problem, Row]]) -> Iterator[Problem]:
        for problem, row in read:
            task = read_task(row := by_key(row))
            if task is None:
                yield problem
                continue
            question = problem.question and _question(problem.question, task)
            solution = row.get("canonical_solution" if task.stub else "code")
            trace = f"```python\n{(task.stub + solution).strip()}\n```" if isinstance(solution, str) else ""
            yield Problem(question, "", problem.history, json.dumps(asdict(task)), trace)

    def fault(self, problem: Problem) -> str | None:
        return None if "tests" in problem.facts else "no tests that can be run"

    def get_ready(self, limits: Limits) -> None:
        require_sandbox(limits)

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade | None:
        return None if (after_thinking(response.text) or "").strip() else Grade(0.0)

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        task = Task(**problem.facts)
        sources = _sources(after_thinking(response.text) or "", task)
        tests = task.visible if self._visible_only else task.tests
        if not task.names:
            return _grade_script(sources, tests, limits)
        given = json.dumps({"setup": task.setup, "names": task.names, "tests": tests})
        outcome = run_program(sources, given, limits, as_script=False)
        return _TIMEOUT if outcome.timed_out else Grade(float(outcome.output == PASSED))


def _grade_script(sources: list[str], cases: list[list[str]], limits: Limits) -> Grade:
    deadline = time.monotonic() + limits.seconds
    for given, expected in cases:
        left = deadline - time.monotonic()
        if left <= 0 or (run := run_program(sources, given, replace(limits, seconds=left), as_script=True)).timed_out:
            return _TIMEOUT
        if not run.clean_exit or _lines(run.output.decode(errors="replace")) != _lines(expected):
            return Grade(0.0)
    return Grade(1.0)


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().splitlines()]


def _question(text: str, task: Task) -> str:
    if task.stub:
        return f"Complete this Python function.\n\n```python\n{task.stub.lstrip()}```"
    if task.names:
        return f"{text}\n\nYour code should pass:\n\n```python\n{chr(10).join(task.visible)}\n```"
    return text


def _sources(text: str, task: Task) -> list[str]:
    """Pick the last code block that defines what the tests need, since the blocks after it are usually examples."""
    text = text.replace("\r\n", "\n")
    blocks = _blocks(text)
    defines = re.compile(rf"^[ \t]*(?:def|class) (?:{'|'.join(map(re.escape, task.names))})\b", re.MULTILINE)
    code = ([block for block in blocks if defines.search(block)] or blocks)[-1]
    if not task.stub:
        return [textwrap.dedent(code)]
    return [task.stub, textwrap.dedent(code)] if defines.search(code) else [task.stub + code]


def _blocks(text: str) -> list[str]:
    fences = list(_FENCE.finditer(text))
    if len(fences) == 1 and not any(fences[0].groups()):
        # The response closes a block that the prompt opened.
        return [text[: fences[0].start()] if text[: fences[0].start()].strip() else text[fences[0].end() :]]
    ends = [fence.start() for fence in fences[1::2]] + [len(text)]
    blocks = [
        text[opening.end() : end]
        for opening, end in zip(fences[::2], ends, strict=False)
        if (opening[1] or "").lower() in _PYTHON
    ]
    return blocks or [text]
