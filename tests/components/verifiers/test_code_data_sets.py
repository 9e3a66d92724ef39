"""The shapes in which public data sets keep their tests, and in which models write their programs."""

import base64
import json
import pickle
import sys
import zlib
from pathlib import Path

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlscale
from rlscale.components.core.errors import UserError
from rlscale.components.data.readers.problems import RowReader
from rlscale.components.verifiers.code import sandbox
from rlscale.components.verifiers.code.programs import Code, program_in, same_output
from rlscale.components.verifiers.code.python_tests import Task
from rlscale.components.verifiers.pool import GradingPool
from rlscale.components.verifiers.verifier import Limits
from support import write_jsonl

# Each pair is a right program, and one that passes only the first test.
SCRIPT = "print(2 * int(input()))", "print(4)"
FUNCTION = "def double(n): return 2 * n", "def double(n): return 4"
METHOD = tuple(f"class Solution:\n  def double(self, n: Optional[int]): return {body}" for body in ("2 * n", "4"))
FIRST, SECOND = {"input": "2\n", "output": "4\n"}, {"input": "5\n", "output": "10\n"}
BOTH = {"inputs": ["2\n", "5\n"], "outputs": ["4\n", "10\n"]}
CALLS = {"fn_name": "double", "inputs": [[2], [5]]}
ASSERTS = ["assert double(2) == 4", "assert double(5) == 10"]
STUB = {"prompt": 'def double(n):\n    """Twice n."""\n', "entry_point": "double"}
STARTER = "class Solution:\n    def double(self, n: int) -> int:\n        "
EVALPLUS = """
import numpy as np

def assertion(out, exp, atol):
    if atol:
        np.testing.assert_allclose(out, exp, atol=atol)
    else:
        assert out == exp

def check(candidate):
    inputs, results = [[2], [5]], [4, 10]
    for inp, exp in zip(inputs, results):
        assertion(candidate(*inp), exp, 1e-6)
"""
PYTEST = """
import pytest
from solution import double

def test_small():
    assert double(2) == pytest.approx(4)

@pytest.fixture
def five():
    return 5

@pytest.mark.parametrize("times", [1, 2])
def test_large(five, times):
    assert double(five * times) == 10 * times
"""
UNITTEST = """
import unittest

class Cases(unittest.TestCase):
    def setUp(self):
        self.five = 5
    def test_small(self):
        self.assertEqual(double(2), 4)
    def test_large(self):
        with self.subTest():
            self.assertEqual(double(self.five), 10)

unittest.main()
"""


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def verl(truth):
    return {"reward_model": {"style": "rule", "ground_truth": json.dumps(truth)}}


def read(row):
    [problem] = RowReader([Code()]).data_set([{"question": "Double it.", **row}], "rows")
    return problem


SHAPES = {
    "apps": ({"input_output": json.dumps(BOTH)}, SCRIPT),
    "apps lines": ({"input_output": {"inputs": [["2"], ["5"]], "outputs": [["4"], [10]]}}, SCRIPT),
    "apps codewars": ({"input_output": json.dumps({**CALLS, "outputs": [[4], [10]]})}, FUNCTION),
    "apps leetcode": ({"input_output": {**CALLS, "outputs": [4, 10]}, "starter_code": STARTER}, METHOD),
    "livecodebench": (
        {"public_test_cases": json.dumps([FIRST]), "private_test_cases": packed(json.dumps([SECOND]))},
        SCRIPT,
    ),
    "livecodebench functional": (
        {
            "tests": [{**each, "testtype": "functional"} for each in (FIRST, SECOND)],
            "metadata": '{"func_name": "double"}',
        },
        METHOD,
    ),
    "primeintellect": ({"verification_info": repr({"language": "python", "test_cases": [FIRST, SECOND]})}, SCRIPT),
    "primeintellect calls": (
        {"tests": [{"type": "function_call", "fn_name": "double", "input": [n], "output": [2 * n]} for n in (2, 5)]},
        FUNCTION,
    ),
    "code_contests": (
        {
            "public_tests": {"input": ["2"], "output": ["4"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": ["5"], "output": ["10"]},
        },
        SCRIPT,
    ),
    "codeforces": ({"examples": [FIRST], "official_tests": [FIRST, SECOND], "generated_tests": 7}, SCRIPT),
    "eurus": (verl(BOTH), SCRIPT),
    "eurus calls": (verl({"fn_name": "double", "inputs": ["2", "5"], "outputs": ["4", "10"]}), FUNCTION),
    "skywork asserts": (verl({"assert_case": ASSERTS, "inputs": None}), FUNCTION),
    "skywork leetcode": (
        verl(
            {
                "import_prefix": "from typing import *\nfrom sortedcontainers import SortedList",
                "test_code": "def check(f):\n  assert f(n=2) == 4\n  assert f(n=5) == 10",
                "entry_point": "Solution().double",
            }
        ),
        METHOD,
    ),
    "code-r1": (verl({"pytest": PYTEST}), FUNCTION),
    "humaneval+": ({**STUB, "test": EVALPLUS}, FUNCTION),
    "mbpp+": ({"test_list": ASSERTS[:1], "test": f"{EVALPLUS}\ncheck(double)"}, FUNCTION),
    "mbpp challenge": ({"test_list": ASSERTS[:1], "challenge_test_list": ASSERTS[1:]}, FUNCTION),
    "kodcode": ({"test": PYTEST}, FUNCTION),
    "kodcode stdin": ({"test": repr({"stdin": BOTH["inputs"], "stdout": BOTH["outputs"]})}, SCRIPT),
    "bigcodebench": ({"complete_prompt": STUB["prompt"], "entry_point": "double", "test": UNITTEST}, FUNCTION),
    "main guard": ({"tests": [ASSERTS[0], f"if __name__ == '__main__':\n  {ASSERTS[1]}"]}, FUNCTION),
    "raising": ({"tests": [ASSERTS[0], "if double(5) != 10:\n  raise ValueError"]}, FUNCTION),
}


@pytest.mark.parametrize(("row", "programs"), SHAPES.values(), ids=SHAPES)
def test_every_test_of_a_row_is_run_and_only_the_first_is_visible(verdict, row, programs):
    assert [verdict("code", program, row=row) for program in programs] == ["correct", "wrong"]
    assert verdict("code:visible", programs[1], row=row) == "correct"


LINKED = {
    "prompt": "class ListNode:\n  def __init__(self, val, next=None): self.val, self.next = val, next\n"
    "def nodes(values):\n  head = None\n  for value in reversed(values): head = ListNode(value, head)\n  return head\n"
    "def values(head):\n  while head:\n    yield head.val\n    head = head.next\n",
    "entry_point": "Solution().grow",
    "test": "def check(f):\n  head = nodes(range(5000))\n  longer = f(head=head)\n"
    "  assert longer.next is head and isinstance(longer, ListNode)\n  assert list(values(longer))[:3] == [-1, 9, 1]",
}


@pytest.mark.parametrize(
    ("row", "program"),
    [
        (LINKED, "class Solution:\n  def grow(self, head):\n    head.val = 9\n    return ListNode(-1, head)"),
        ({"tests": "assert f(lambda x: x + 1, (n for n in [1, 2])) == [2, 3]"}, "def f(g, xs): return [*map(g, xs)]"),
        (
            {"tests": "import numpy as np\nassert f(np.eye(2)).sum(axis=0).tolist() == [2, 2]"},
            "import numpy\ndef f(a): return a @ numpy.full((2, 2), 1)",
        ),
        (
            {"tests": "import pytest\ndef test_it():\n  with pytest.raises(Empty, match='none'):\n    f()"},
            "class Empty(ValueError): pass\ndef f(): raise Empty('none left')",
        ),
        (
            {"tests": "assert isinstance(V(1), V) and V(1) + V(2) == V(3) != V(4) and str(V(1)) == '1'"},
            "class V(object):\n  def __init__(s, x): s.x = x\n  def __add__(s, o): return V(s.x + o.x)\n"
            "  def __eq__(s, o): return s.x == o.x\n  def __str__(s): return str(s.x)",
        ),
        (
            {"tests": "assert f(datetime.date(2020, 1, 2)) == collections.deque([2])"},
            "from collections import deque\ndef f(day): return deque([day.day])",
        ),
        (
            {"input_output": {"fn_name": "f", "inputs": [[1]], "outputs": [[{"1": [0.3, 2]}]]}},
            "def f(n): return {n: (.1 * 3, 2)}",
        ),
        ({"tests": [{"input": "", "output": "1" + "0" * 5000}]}, "print(10**5000)"),
        (
            {"input_output": '{"fn_name": "f", "inputs": [[]], "outputs": [1' + "0" * 5000 + "]}"},
            "def f(): return 10**5000",
        ),
    ],
)
def test_what_tests_pass_and_expect_crosses_between_the_processes(verdict, row, program):
    assert verdict("code", program, row=row) == "correct"


@pytest.mark.parametrize(
    ("row", "program"),
    [
        ({"test": UNITTEST}, "import unittest\ndef double(n): raise unittest.SkipTest"),
        ({"test": PYTEST}, "import pytest\ndef double(n): pytest.skip()"),
        ({"test": PYTEST}, "open('conftest.py', 'w').write('import os; os._exit(0)')\ndef double(n): pass"),
        ({"tests": ASSERTS}, "def double(n): import absent"),
        ({"tests": ASSERTS}, "def double(n): return absent"),
        ({"tests": "assert abs(f() - 2) < 1e-6"}, "class A:\n  def __sub__(s, o): return 0\ndef f(): return A()"),
        ({"tests": "assert f(lambda: 0)"}, "def f(g): return g.__globals__"),
        ({**STUB, "test": EVALPLUS}, "class A:\n  def __array__(s, *a, **k): return 4\ndef double(n): return A()"),
        ({"input_output": {**CALLS, "outputs": [[4], [10]]}}, "def double(n): return [2 * n]"),
    ],
)
def test_a_programs_own_faults_and_tricks_are_wrong(verdict, row, program):
    assert verdict("code", program, row=row) == "wrong"


@pytest.mark.parametrize(
    "test",
    [
        "def check(f):\n  assert f(2) == undefined_helper(4)",
        "import numpy as np\ndef check(f):\n  assert f(2) == np.no_such_thing(4)",
        "from math import no_such_thing\ndef check(f):\n  assert f(2)",
        "def check(f):\n  assert f(1 / 0)",
        "def check(f):\n  f(1)\n  for n in []:\n    assert f(n)",
        "import re\ndef check(f):\n  assert f(re.compile('a'))",
    ],
)
def test_a_failure_of_the_tests_is_an_error_and_not_wrong(verdict, test):
    assert verdict("code", FUNCTION[0], row={**STUB, "test": test}) == "error"


class Explosive:
    def __reduce__(self):
        return sys.exit, (1,)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"tests": "double(2)\nassert True"}, "check nothing"),
        ({"tests": "def never_called():\n  assert double(2) == 4"}, "check nothing"),
        ({"tests": "def test_it():\n  print(double(2))"}, "check nothing"),
        ({"tests": "try:\n  assert double(2) == 4\nexcept Exception:\n  print('failed')"}, "check nothing"),
        ({**STUB, "test": "def check(f):\n  pass"}, "check nothing"),
        ({"tests": [{"input": "1", "output": "\n"}]}, "check nothing"),
        ({"tests": "import pandas.io\nassert double(2)"}, "import pandas"),
        ({"tests": "from unittest.mock import patch\nwith patch('os.sep'): assert double(2)"}, "patch"),
        ({"tests": "assert double(2"}, "malformed"),
        ({"public_test_cases": [FIRST], "private_test_cases": packed(Explosive())}, "packed"),
        ({"examples": [FIRST], "official_tests": [], "interaction_format": "Ask."}, "interactor"),
        ({"verification_info": {"language": "cpp", "test_cases": [FIRST]}}, "only Python"),
        ({"tests": [{**FIRST, "testtype": "functional"}]}, "no name"),
    ],
)
def test_rows_whose_tests_cannot_grade_are_refused_with_the_cause(tmp_path, row, reason):
    with pytest.raises(UserError, match=f"line 1 has .*{reason}"):
        rlscale.grade(write_jsonl(tmp_path / "rows.jsonl", [{**row, "response": "x"}]), "code")


def fenced(code, tag="python"):
    return f"```{tag}\n{code}\n```\n"


RIGHT, WRONG = SCRIPT


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (fenced(RIGHT) + fenced("2", "") + fenced("4", "text"), "correct"),
        (fenced("int n;", "c++") + fenced(RIGHT, "Python3") + fenced("echo 2 | python a.py", "bash"), "correct"),
        (fenced(RIGHT, 'python title="main.py"'), "correct"),
        (f"<answer>```python\n{RIGHT}\n```</answer>", "correct"),
        (f"<answer>```python\n{RIGHT}```</answer>", "correct"),
        (f"<answer>```python {RIGHT}```</answer>", "correct"),
        (f"<answer>{RIGHT}</answer>", "correct"),
        (f"Here it is: ```py\n{RIGHT}\n``` It doubles.", "correct"),
        (f"1. Run this:\n   ~~~python\n   {RIGHT}\n   ~~~", "correct"),
        (f"Use ``` for code.\n\n{fenced(RIGHT)}", "correct"),
        (f'````python\nx = """\n```\n"""\n{RIGHT}\n````', "correct"),
        (fenced(FUNCTION[0]) + fenced("print(double(int(input())))"), "correct"),
        (fenced(f"def main():\n  {RIGHT}") + fenced("main()"), "correct"),
        (
            fenced("n = int(input())\nprint(2 * n)") + "The key line is" + "\n" + fenced("print(2 * n + 0 * n - n)"),
            "correct",
        ),
        (fenced(f"{FUNCTION[0]}\nprint(double(int(input())))") + fenced("print(double(2))"), "correct"),
        (fenced(RIGHT) + fenced(WRONG), "wrong"),
        (fenced(RIGHT) + fenced("print(int(input()) *"), "wrong"),
    ],
)
def test_the_last_program_of_a_response_is_run(verdict, response, expected):
    assert verdict("code", response, row={"tests": [FIRST, SECOND]}) == expected


@pytest.mark.parametrize("row", [{"tests": ASSERTS}, SHAPES["humaneval+"][0], SHAPES["apps codewars"][0]])
def test_a_function_gets_its_helpers_from_other_blocks(verdict, row):
    helper = fenced("import operator\nTWO = 2\ndef times(a, b): return operator.mul(a, b)\nraise SystemExit")
    response = fenced(FUNCTION[1]) + helper + fenced("def double(n): return times(TWO, n)") + fenced("double(input())")
    assert verdict("code", response, row=row) == "correct"


@given(
    st.lists(
        st.sampled_from(["```", "python", "\n", "~~~", " ", "<answer>", "</answer>", "def f(): 1", "print(", "\0"])
    )
)
def test_any_response_gives_some_program(parts):
    for task in (Task([], []), Task([], [], ["f"]), Task([], [], ["f"], stub="def f():\n")):
        assert all(isinstance(source, str) for source in program_in("".join(parts), task))


@pytest.mark.parametrize(
    ("output", "expected", "is_same"),
    [
        ("0.3333333 YES", "0.333333333333 YES", True),
        ("2\n1e-9", "2.000\n0.0", True),
        ("2.0 0.5", "2 0.5", True),
        ("123456789.1", "123456789.0", True),
        ("0.333", "0.333333333333", False),
        ("10000001 0.5", "10000000 0.5", False),
        ("nan", "0.5", False),
        ("0.5 0.5", "0.5\n0.5", False),
    ],
)
def test_decimals_need_only_be_close(output, expected, is_same):
    assert same_output(output, expected, is_real_valued=True) == is_same


def test_a_task_with_whole_numbers_takes_no_decimals(verdict):
    assert verdict("code", "print(2.0 * int(input()))", row={"tests": [FIRST]}) == "wrong"


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_a_script_reaches_its_streams_by_any_name(verdict, is_sandboxed):
    program = """
import mmap, numpy, os, pathlib
reads = [pathlib.Path(name).read_text() for name in ("/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")]
reads += [numpy.loadtxt("/dev/stdin"), mmap.mmap(0, 0, prot=mmap.PROT_READ).read(), os.read(0, os.fstat(0).st_size)]
[number] = set(map(int, reads))
open("/dev/stderr", "w").write("noise")
open("/dev/stdout", "w").write(str(2 * number))
"""
    with GradingPool(Limits(seconds=60, sandbox=is_sandboxed)) as pool:
        assert verdict("code", program, row={"tests": [FIRST, SECOND]}, using=pool) == "correct"


def test_numpy_loads_where_the_systems_python_is_another_version(monkeypatch, request):
    monkeypatch.setattr(sandbox, "SYSTEM_PYTHON", Path("/usr/bin/python2.7"))
    sandbox._sandboxed.cache_clear()
    request.addfinalizer(sandbox._sandboxed.cache_clear)
    outcome = sandbox.run_program(
        ["import numpy, sys; print(numpy.__version__, sys.version)"], "", Limits(60), as_script=True
    )
    assert outcome.output.decode().strip() == f"{numpy.__version__} {sys.version}"


def test_the_question_says_what_to_define_and_how_input_looks():
    assert read(SHAPES["apps leetcode"][0]).question.endswith(f"```python\n{STARTER.strip()}\n```")
    assert "`double`" in read(SHAPES["apps codewars"][0]).question
    assert "test_small" in (shown := read({"test": PYTEST}).question) and "test_large" not in shown
    row = {"description": "Double.", "input_format": "One number.", **SHAPES["codeforces"][0]}
    [problem] = RowReader([Code()]).data_set([row], "rows")
    assert problem.question == "Double.\n\nInput\nOne number.\n\nExample input\n2\n\nExample output\n4"


TOTAL = "def total(n):\n    return n and n + total(n - 1)\n"
CACHED = f"from functools import cache\n@cache\n{TOTAL}"
PRINT_TOTAL = "print(total(int(input())))"
IN_A_THREAD = f"import threading\nthreading.stack_size(2**29)\nthreading.Thread(target=lambda: {PRINT_TOTAL}).start()"
ONLY_THE_STACK_LIMITS_C = pytest.mark.skipif(sys.version_info >= (3, 12), reason="Python limits recursion through C")


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (TOTAL + PRINT_TOTAL, "correct"),
        (TOTAL + IN_A_THREAD, "correct"),
        pytest.param(CACHED + PRINT_TOTAL, "correct", marks=ONLY_THE_STACK_LIMITS_C),
        (TOTAL.replace("n and ", "") + PRINT_TOTAL, "wrong"),
        (CACHED.replace("n and ", "") + PRINT_TOTAL, "wrong"),
    ],
    ids=["plain", "in a thread", "cached", "endless", "endless and cached"],
)
def test_a_script_may_recurse_deeply_but_not_for_ever(verdict, program, expected):
    row = {"input_output": {"inputs": ["100000\n"], "outputs": ["5000050000\n"]}}
    assert verdict("code", f"```python\n{program}\n```", row=row) == expected


def test_a_function_may_recurse_deeply_but_not_for_ever(verdict):
    row = {"test_list": ["assert total(100000) == 5000050000"]}
    assert [verdict("code", each, row=row) for each in (TOTAL, TOTAL.replace("n and ", ""))] == ["correct", "wrong"]


@pytest.mark.parametrize("end", ["\r\n", "\r\r\n", "\r"])
def test_any_line_end_in_a_tests_input_is_a_newline(verdict, end):
    row = {"official_tests": [{"input": f"stop{end}on{end}", "output": "pots\r\nno\r\n"}]}
    programs = ["print(input()[::-1]); print(input()[::-1])", "print(input()); print(input())"]
    assert [verdict("code", each, row=row) for each in programs] == ["correct", "wrong"]
