"""From the tests that the readers found to a task that the code verifier can run."""

import ast
import json
import re
import sys
from typing import Any

from rlscale.components.data.readers.columns import Draft
from rlscale.components.verifiers.code import python_tests
from rlscale.components.verifiers.code.python_tests import (
    GIVEN_NAMES,
    Task,
    UnusableTests,
    collected_tests,
    parse,
    reaches_a_check,
)

_JUDGES_MODULES = ("typing", "collections", "itertools", "functools", "heapq", "bisect", "math", "string", "builtins")
# LeetCode and the graders of APPS and LiveCodeBench import these for a solution. `builtins` undoes math's `pow`.
_USUAL_IMPORTS = "".join(f"import {name}\nfrom {name} import *\n" for name in _JUDGES_MODULES) + "import re, sys\n"


def task_of(draft: Draft) -> Task:
    tests = draft.visible_tests + [test for test in draft.tests if test not in draft.visible_tests]
    if not tests:
        raise UnusableTests("no tests that can be run")
    if all(isinstance(test, str) for test in tests):
        return _python_task(draft, tests)
    shown = len(draft.visible_tests) or 1
    given = [test.get("input", test.get("stdin")) for test in tests]
    wanted = [test.get("output", test.get("stdout", test.get("expected_output"))) for test in tests]
    if draft.entry_point:
        calls = _calls(draft, given, wanted)
        function = draft.entry_point.rpartition(".")[2]
        return Task(calls, calls[:shown], prefix=draft.prefix or _USUAL_IMPORTS, function=function)
    if any("func" in str(test.get("testtype") or test.get("type")) for test in tests):
        raise UnusableTests("tests that call a function, and no name for it in fn_name or metadata.func_name")
    pairs = [[_stream(text), _stream(output)] for text, output in zip(given, wanted, strict=True)]
    if not any(output.strip() for _, output in pairs):
        raise UnusableTests("tests that check nothing")
    return Task(pairs, pairs[:shown])


def question_for(draft: Draft, task: Task, *, is_chat: bool) -> str:
    """Add to a question what the model must know to pass the tests. A chat that names it all is left as it is."""
    text, names = draft.question, [task.function] if task.function else task.names
    if task.stub:
        return f"Complete this Python function.\n\n```python\n{task.stub.lstrip()}```"
    is_named = all(re.search(rf"\b{re.escape(name)}\b", text) for name in names)
    if not names or (is_named and is_chat and not draft.reference):
        return text
    if starter := draft.starter.strip():
        return text if starter in text else f"{text}\n\nStart from this code:\n\n```python\n{starter}\n```"
    if task.function or "." in draft.entry_point:
        return text if is_named else f"{text}\n\nYour code will be called as `{draft.entry_point}`."
    return f"{text}\n\nYour code should pass:\n\n```python\n{chr(10).join(task.visible)}\n```"


def _stream(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_stream, value))
    if not isinstance(value, str | int | float):
        raise TypeError("a case needs text for its input and its output")
    return str(value)


def _calls(draft: Draft, given: list[Any], wanted: list[Any]) -> list[list[str]]:
    """Write each case as a list of arguments and a result, both in JSON."""
    if all(isinstance(each, str) for each in given):
        given = [[_value(line) for line in text.split("\n") if line.strip()] for text in given]
        wanted = list(map(_value, wanted)) if all(isinstance(each, str) for each in wanted) else wanted
    elif not all(isinstance(each, list) for each in given):
        raise TypeError("a case needs a list of arguments")
    elif all(isinstance(each, list) and len(each) == 1 for each in wanted):
        # Codewars' results are wrapped in a list. LeetCode's are not, so there a list of one may be the result.
        shown = draft.starter or draft.question
        if "class Solution" not in shown or re.search(r"->\s*(?:int|str|bool|float)\b", shown):
            wanted = [each[0] for each in wanted]
    return [[json.dumps(arguments), json.dumps(result)] for arguments, result in zip(given, wanted, strict=True)]


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text.strip())


def _python_task(draft: Draft, tests: list[str]) -> Task:
    setup = [*filter(None, [draft.prefix, draft.stub]), *draft.imports]
    modules, shown = [parse(test) for test in tests], draft.visible_tests
    check = next((node for node in modules[0].body if isinstance(node, ast.FunctionDef) and node.name == "check"), None)
    is_checked_by_entry = bool(check and draft.entry_point)
    if is_checked_by_entry:
        tests = [ast.unparse(modules[0]), call := f"check({draft.entry_point})", *tests[1:]]
        modules.insert(1, parse(call))
    statements = [node for module in [*map(parse, draft.preparation), *modules] for node in module.body]
    before = [node for source in setup for statement in parse(source).body for node in ast.walk(statement)]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    python_tests.require_usable(tests, statements, before + nodes)

    used = python_tests.free_names(before + nodes)
    reference = parse(draft.reference).body if draft.reference and not draft.stub else []
    defined = {node.name for node in reference if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    libraries = (used & {*sys.stdlib_module_names, "pytest"}) - defined - called
    if draft.entry_point:
        names = {re.split(r"\W", draft.entry_point)[0]}
    else:
        names = (used - GIVEN_NAMES - libraries - _star_imported(before + nodes)) | (used & defined)
    if not (names := names | set(python_tests.names_from_solution(nodes))):
        raise UnusableTests("tests that check nothing")
    # A stub is run for its imports and helpers, which the tests may use and the program must not replace.
    setup += [] if draft.stub else [f"import {library}" for library in sorted(libraries)]
    if not shown and check and is_checked_by_entry:
        shown = [_first_check(modules[0], check), tests[1]]
    visible = shown or [_first_test(modules[0], tests[0])]
    return Task(draft.preparation + tests, draft.preparation + visible, sorted(names), setup, draft.stub, draft.prefix)


def _star_imported(nodes: list[ast.AST]) -> set[str]:
    """Return the names that `from MODULE import *` gives, for the modules that tests take names from in that way."""
    starred = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.names[0].name == "*"}
    return {name for module in starred.intersection(_JUDGES_MODULES) for name in dir(__import__(str(module)))}


def _first_check(module: ast.Module, check: ast.FunctionDef) -> str:
    """Cut HumanEval's `check` after its first check. EvalPlus has them all in one loop, so that runs once."""
    first = next((n for n, line in enumerate(check.body) if reaches_a_check([line], module.body)), len(check.body) - 1)
    check.body = check.body[: first + 1]
    if isinstance(loop := check.body[-1], ast.For) and not reaches_a_check([loop], []):
        loop.body.append(ast.Break())
    return ast.unparse(module)


def _first_test(module: ast.Module, source: str) -> str:
    """Leave a file of test functions with only its first."""
    if not (later := collected_tests(module.body)[1:]):
        return source
    scopes: list[ast.Module | ast.ClassDef] = [module]
    scopes += [node for node in module.body if isinstance(node, ast.ClassDef)]
    for scope in scopes:
        scope.body = [node for node in scope.body if node not in later] or [ast.Pass()]
    return ast.unparse(module)
