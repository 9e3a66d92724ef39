"""Rows of HumanEval, MBPP and stdin/stdout data sets, as one kind of task."""

import ast
import builtins
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rlscale.components.environments.verifier import Row
from rlscale.components.tables.cells import structured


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
    """None if the row has no tests that can be run."""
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
