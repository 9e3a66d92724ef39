"""A programming task, and what its tests in Python ask for and check, found without running them."""

import ast
import builtins
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any, Self

LIBRARIES = ("numpy", "sortedcontainers", "pytest")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
GIVEN_NAMES = frozenset({*vars(builtins), "__file__", "exit", "quit"})
_IMPORTABLE = frozenset({*sys.stdlib_module_names, *LIBRARIES, "solution"})
_CHECKING_CALL = re.compile(r"assert(?:[A-Z_]\w*)|raises|warns")
_STARTS_A_RUNNER = re.compile(r"(?:(?:sys\.)?exit\()?(?:unittest|pytest)\.main\(")
# The program runs in a process of its own, which these do not reach.
_SAME_PROCESS = re.compile(
    r"\b(?:patch(?:\.\w+)?\(|(?:monkeypatch|capsys|capfd|caplog|mocker)\."
    r"|redirect_std(?:out|err)\()|sys\.std(?:in|out) *="
)


class UnusableTests(Exception):
    """A row's tests cannot grade a program. The message follows the words "the row has"."""


@dataclass(frozen=True)
class Task:
    tests: list[Any]
    """Python sources, or [input, output] pairs: a script's text, or a function's arguments and result as JSON."""
    visible: list[Any]
    names: list[str] = field(default_factory=list)
    """What the candidate must define. Empty for a script."""
    setup: list[str] = field(default_factory=list)
    stub: str = ""
    """The start of the program, which the response may continue."""
    prefix: str = ""
    """Imports and classes that the program may take for granted."""
    function: str = ""
    """The function, or the method of Solution, that the pairs are given to."""

    def facts(self) -> dict[str, Any]:
        # Empty optional parts are left out, so that adding one changes no stored problem.
        return {name: value for name, value in vars(self).items() if value or name not in ("prefix", "function")}

    @classmethod
    def of(cls, facts: dict[str, Any]) -> Self:
        return cls(**{each.name: facts[each.name] for each in fields(cls) if each.name in facts})


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                yield node.id
        elif isinstance(node, ast.alias):
            yield (node.asname or node.name).partition(".")[0]
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler)) and node.name:
            yield node.name


def free_names(nodes: Sequence[ast.AST]) -> set[str]:
    """Return the names that code uses and never binds, builtins among them."""
    return {node.id for node in nodes if isinstance(node, ast.Name)} - set(bound_names(nodes))


def names_from_solution(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield what tests take from the module `solution`, which stands for the program."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            yield from (alias.name for alias in node.names if alias.name != "*")
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "solution":
            yield node.attr


def require_usable(sources: Sequence[str], statements: list[ast.stmt], nodes: Sequence[ast.AST]) -> None:
    """Refuse tests that would pass any program, or fail every one."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or "."] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
            if missing := [name for name in modules if name.partition(".")[0] not in _IMPORTABLE]:
                raise UnusableTests(f"tests that import {missing[0].partition('.')[0]}, which the sandbox lacks")
    if any(_SAME_PROCESS.search(source) for source in sources):
        raise UnusableTests("tests that patch the program or capture its output, which the sandbox keeps from them")
    in_tests = [line for test in collected_tests(statements) for line in test.body]
    if not reaches_a_check([*statements, *in_tests], statements):
        raise UnusableTests("tests that check nothing")


def collected_tests(statements: Sequence[ast.stmt]) -> list[ast.FunctionDef]:
    """Return the test functions and methods that nothing calls, and so wait for pytest or unittest."""
    found = []
    for node in statements:
        is_test_class = isinstance(node, ast.ClassDef) and (node.name.startswith("Test") or node.bases)
        for each in node.body if isinstance(node, ast.ClassDef) and is_test_class else [node]:
            if isinstance(each, ast.FunctionDef) and each.name.startswith("test"):
                found.append(each)
    if not found:
        return []
    called = {_called(node) for top in statements if not _is_main_guard(top) for node in ast.walk(top)}
    return [each for each in found if each.name not in called]


def reaches_a_check(start: Sequence[ast.AST], statements: Sequence[ast.stmt]) -> bool:
    """Say whether running `start` can meet a check, itself or in a function among the statements that it names."""
    waiting, seen = [node for node in start if not isinstance(node, DEFINITIONS)], set()
    while waiting:
        node = waiting.pop()
        if is_check(node):
            return True
        if (name := getattr(node, "id", None) or getattr(node, "attr", None)) and name not in seen:
            seen.add(name)
            waiting += [line for each in _functions(statements) if each.name == name for line in each.body]
        hidden = node.body if isinstance(node, ast.Try) and _swallows_failures(node) else []
        waiting += [each for each in ast.iter_child_nodes(node) if each not in hidden]
    return False


def is_check(node: ast.AST) -> bool:
    """Say whether a statement fails the tests for some programs and not for others."""
    if isinstance(node, ast.Assert):
        return any(isinstance(each, ast.Name) for each in ast.walk(node.test))
    if isinstance(node, ast.Expr | ast.With):
        calls = [node.value] if isinstance(node, ast.Expr) else [item.context_expr for item in node.items]
        return any(_CHECKING_CALL.fullmatch(_called(call)) for call in calls)
    if isinstance(node, ast.Try):
        body = [] if _swallows_failures(node) else node.body
        return any(map(_fails, [*body, *node.orelse, *_handling(node)]))
    return isinstance(node, ast.If) and not _is_main_guard(node) and any(map(_fails, node.body + node.orelse))


def _functions(statements: Sequence[ast.stmt]) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef]:
    for node in statements:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node.body)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node


def _called(node: ast.AST) -> str:
    return getattr(node.func, "id", getattr(node.func, "attr", "")) if isinstance(node, ast.Call) else ""


def _fails(node: ast.stmt) -> bool:
    is_false = isinstance(node, ast.Assert) and isinstance(node.test, ast.Constant) and not node.test.value
    return is_false or isinstance(node, ast.Raise) or _called(getattr(node, "value", node)) in ("fail", "exit")


def _handling(node: ast.Try) -> list[ast.stmt]:
    return [line for handler in node.handlers for line in handler.body]


def _swallows_failures(node: ast.Try) -> bool:
    caught = " ".join(ast.unparse(each.type) if each.type else "Exception" for each in node.handlers)
    acts = any(_fails(line) or is_check(line) for line in _handling(node))
    return bool(re.search(r"\b(?:AssertionError|(?:Base)?Exception)\b", caught)) and not acts


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and getattr(getattr(node.test, "left", None), "id", "") == "__name__"


class _CountChecks(ast.NodeTransformer):
    """Makes each check announce itself to the judge, and takes out any call that would start a test runner."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr):
            return node
        if isinstance(node, ast.Expr) and _STARTS_A_RUNNER.match(ast.unparse(node)):
            return ast.Pass()
        if is_check(node):
            return [ast.Expr(ast.Call(ast.Name("__checked__"), [], [])), self.generic_visit(node)]
        return self.generic_visit(node)


@lru_cache(maxsize=32)
def for_the_judge(setup: tuple[str, ...], tests: tuple[str, ...], names: tuple[str, ...]) -> dict[str, Any]:
    """Describe tests to the judge, which has no time to analyse them."""
    modules = [parse(source) for source in tests]
    statements = [statement for module in modules for statement in module.body]
    everything = [*(statement for source in setup for statement in parse(source).body), *statements]
    return {
        "setup": setup,
        "names": names,
        "undefined": sorted(free_names([node for each in everything for node in ast.walk(each)]) - {*names}),
        "classes": [each.name for each in everything if isinstance(each, ast.ClassDef) and each.name not in names],
        "needs_pytest": bool(collected_tests(statements)),
        "tests": [ast.unparse(_CountChecks().visit(module)) for module in modules],
    }
