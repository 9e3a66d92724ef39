"""Readers of programming problems, and the task that the code verifier runs, made from what they find.

Each reader adds the tests that it finds, so a row's program must pass them all.
"""

import ast
import base64
import json
import pickletools
import re
import sys
import zlib
from typing import Any

from rlscale.components.core.rows import structured, text_of
from rlscale.components.data.readers.columns import Cells, Draft
from rlscale.components.verifiers.code import python_tests
from rlscale.components.verifiers.code.python_tests import (
    GIVEN_NAMES,
    Task,
    UnusableTests,
    collected_tests,
    parse,
    reaches_a_check,
)

_MOST_UNPACKED_BYTES = 500_000_000
_MOST_SOLUTIONS = 3
_PYTHON_3_IN_CODE_CONTESTS = 3

_JUDGES_MODULES = ("typing", "collections", "itertools", "functools", "heapq", "bisect", "math", "string", "builtins")
# LeetCode and the graders of APPS and LiveCodeBench import these for a solution. `builtins` undoes math's `pow`.
_USUAL_IMPORTS = "".join(f"import {name}\nfrom {name} import *\n" for name in _JUDGES_MODULES) + "import re, sys\n"


def humaneval(cells: Cells, draft: Draft) -> None:
    """Read a `test` with an `entry_point`, as in HumanEval, HumanEval+, BigCodeBench and LeetCodeDataset."""
    if not (cells.peek("entry_point") and cells.peek("test")):
        return
    if cells.peek("plus_input"):
        raise UnusableTests("test inputs with no outputs (plus_input); the hub's copies of EvalPlus have both")
    draft.entry_point, draft.tests = text_of(cells.take("entry_point")), _tests_in(cells.take("test"), draft)
    if "." in draft.entry_point and (question := cells.take("query", "problem_description", "question", "problem")):
        draft.question, draft.prefix = text_of(question), cells.take("prompt") or ""
        draft.starter = cells.take("starter_code") or ""
    elif (stub := cells.peek("complete_prompt") or cells.peek("prompt")) and _is_stub(stub):
        draft.stub = cells.take("complete_prompt", "prompt").replace("\r\n", "\n").rstrip() + "\n"
        draft.reference = draft.stub + body if isinstance(body := cells.take("canonical_solution"), str) else ""


def mbpp(cells: Cells, draft: Draft) -> None:
    """Read tests written in Python, as in MBPP, MBPP+ and KodCode, or any list of tests under a plain name."""
    draft.visible_tests += _tests_in(cells.take("visible_tests"), draft)
    for name in ("test_list", "tests", "test_cases", "hidden_tests", "challenge_test_list", "unit_tests"):
        draft.tests += _tests_in(cells.take(name), draft)
    for name in ("test_code",) if cells.peek("entry_point") else ("test", "test_code"):
        if not isinstance(cell := cells.peek(name), str | int | float) or re.search(r"assert|[(\[{]", str(cell)):
            draft.tests += _tests_in(cells.take(name), draft)
    draft.imports += structured(cells.take("test_imports")) or []
    draft.preparation += filter(None, [cells.take("test_setup_code")])
    if not draft.stub and isinstance(cells.peek("code"), str):
        draft.reference = cells.take("code") or ""


def code_contests(cells: Cells, draft: Draft) -> None:
    """Read public, private and generated cases, as in CodeContests and Codeforces."""
    is_codeforces = cells.peek("official_tests") is not None
    examples = _tests_in(cells.take("examples"), draft) if is_codeforces else []
    draft.visible_tests += _tests_in(cells.take("public_tests"), draft) + examples
    for name in ("private_tests", "generated_tests", "official_tests"):
        # In Codeforces, generated_tests only counts tests that are kept elsewhere.
        if not str(cells.peek(name)).isdecimal():
            draft.tests += _tests_in(cells.take(name), draft)
    if cells.take("interaction_format", "generated_checker"):
        raise UnusableTests("tests that need an interactor or a checker of their own")
    if cells.take("input_file", "output_file") or cells.peek("input_mode") == "file":
        raise UnusableTests("tests that use files in place of standard input and output")
    if is_codeforces:
        _require_python(cells.take("language"))
    if is_codeforces and draft.question == text_of(cells.peek("description")) and cells.peek("input_format"):
        parts = [("Input", cells.take("input_format")), ("Output", cells.take("output_format"))]
        parts += [(f"Example {side}", each.get(side)) for each in examples for side in ("input", "output")]
        draft.question += "".join(
            f"\n\n{title}\n{text_of(text)}" for title, text in [*parts, ("Note", cells.take("note"))] if text
        )


def apps(cells: Cells, draft: Draft) -> None:
    """Read cases for standard input or for a function, as in APPS, TACO, LiveCodeBench and sets drawn from them."""
    draft.visible_tests += _tests_in(cells.take("public_test_cases"), draft)
    draft.tests += _tests_in(_unpacked(cells.take("private_test_cases")), draft)
    # LeetCodeDataset repeats its `test` under this name, in a form that only people read.
    if not (cells.peek("test") and draft.entry_point):
        draft.tests += _tests_in(cells.take("input_output"), draft)
    draft.tests += _tests_in(cells.take("verification_info"), draft)
    if all(isinstance(structured(cells.peek(f"{side}s") or cells.peek(side)), list) for side in ("input", "output")):
        draft.tests += _tests_in({side: cells.take(f"{side}s", side) for side in ("input", "output")}, draft)
    if isinstance(metadata := structured(cells.peek("metadata")), dict) and metadata.get("func_name"):
        cells.take("metadata")
        draft.entry_point = metadata["func_name"]
    draft.entry_point = draft.entry_point or text_of(cells.take("fn_name", "func_name", "entry_point"))
    if draft.entry_point:
        draft.starter = draft.starter or cells.take("starter_code") or ""


def verl(cells: Cells, draft: Draft) -> None:
    """Read the tests that verl's rows keep as JSON in `reward_model.ground_truth`."""
    for name in ("reward_model.ground_truth", "ground_truth"):
        truth = structured(cell := cells.peek(name))
        items = truth if isinstance(truth, list) else [truth]
        if cell and all(isinstance(each, dict) or "assert" in str(each) for each in items):
            cells.take(name)
            draft.tests += _tests_in(truth, draft)


def nemo_gym(cells: Cells, draft: Draft) -> None:
    """Read the cases that NeMo Gym's rows keep in `verifier_metadata.unit_tests`."""
    if isinstance(metadata := structured(cells.peek("verifier_metadata")), dict) and metadata.get("unit_tests"):
        cells.take("verifier_metadata")
        draft.tests += _tests_in(metadata["unit_tests"], draft)


def solutions(cells: Cells, draft: Draft) -> None:
    """Read the row's own programs, which should pass its tests."""
    found = draft.reference or structured(
        cells.take(
            "solutions",
            "gold_standard_solution",
            "canonical_solution",
            "solution",
            "extra_info.reference",
            "completion",
        )
    )
    if isinstance(found, dict):
        pairs = zip(found.get("language") or [], found.get("solution") or [], strict=False)
        found = [program for language, program in pairs if language == _PYTHON_3_IN_CODE_CONTESTS]
    programs = [each for each in (found if isinstance(found, list) else [found]) if isinstance(each, str)]
    draft.solutions = [each if "```" in each else f"```python\n{each}\n```" for each in programs[:_MOST_SOLUTIONS]]


def _is_stub(prompt: Any) -> bool:
    return (
        isinstance(prompt, str)
        and bool(re.search(r"^(?:def|class|async def) \w+[(:]", prompt, re.MULTILINE))
        and "```" not in prompt
    )


def _tests_in(cell: Any, draft: Draft) -> list[Any]:
    """Return the tests that a cell holds in any of the usual forms, and note in the draft what they call."""
    value = structured(cell)
    if isinstance(value, list):
        return [test for item in value for test in ([item] if isinstance(item, str) else _case_or_tests(item, draft))]
    if not isinstance(value, dict):
        return [value] if value else []
    value = {key: item for key, item in value.items() if item is not None}
    _require_python(value.get("language"))
    draft.entry_point = value.get("fn_name") or value.get("entry_point") or draft.entry_point
    draft.prefix = value.get("import_prefix") or draft.prefix
    inputs, outputs = (
        structured(next((value[name] for name in names if name in value), None))
        for names in (("inputs", "input", "stdin"), ("outputs", "output", "stdout"))
    )
    if isinstance(inputs, list) and isinstance(outputs, list):
        if len(inputs) != len(outputs):
            raise UnusableTests("tests with unequal numbers of inputs and outputs")
        return [{"input": given, "output": wanted} for given, wanted in zip(inputs, outputs, strict=True)]
    inner = ("test_cases", "assert_case", "functional", "pytest", "test_code")
    if value and not value.keys() & {*inner, "fn_name", "language"} and inputs is None:
        raise UnusableTests(f"tests in an unknown form, with the keys {', '.join(map(str, list(value)[:3]))}")
    return [value] if inputs is not None else [test for name in inner for test in _tests_in(value.get(name), draft)]


def _case_or_tests(item: Any, draft: Draft) -> list[Any]:
    if isinstance(item, dict) and item.keys() & {"input", "stdin"}:
        draft.entry_point = item.get("fn_name") or (item.get("metadata") or {}).get("func_name") or draft.entry_point
        return [item]
    if isinstance(item, list) and len(item) == 2:
        return [{"input": item[0], "output": item[1]}]
    return _tests_in(item, draft)


def _require_python(language: Any) -> None:
    if isinstance(language, str) and not language.lower().startswith("py"):
        raise UnusableTests(f"tests for {language[:20]}, where only Python is run")


def _unpacked(cell: Any) -> Any:
    """Read LiveCodeBench's packed tests, a pickled string, by listing the pickle's instructions and running none."""
    if not isinstance(cell, str) or cell.lstrip().startswith("["):
        return cell
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(cell), _MOST_UNPACKED_BYTES)
        framing = ("PROTO", "FRAME", "MEMOIZE", "BINPUT", "PUT", "STOP")
        [text] = [argument for opcode, argument, _ in pickletools.genops(pickled) if opcode.name not in framing]
        return json.loads(str(text))
    except (ValueError, zlib.error) as error:
        raise UnusableTests("private tests that are packed as something other than JSON text") from error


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
