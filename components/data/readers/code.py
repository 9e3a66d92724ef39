"""Readers of programming problems. Each adds the tests that it finds, so a row's program must pass them all."""

import base64
import json
import pickletools
import re
import zlib
from typing import Any

from rlscale.components.core.rows import structured, text_of
from rlscale.components.data.readers.columns import Cells, Draft
from rlscale.components.verifiers.code.python_tests import UnusableTests

_MOST_UNPACKED_BYTES = 500_000_000
_MOST_SOLUTIONS = 3
_PYTHON_3_IN_CODE_CONTESTS = 3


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
