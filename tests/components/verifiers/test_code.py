import json
import socket

import psutil
import pytest

import rlscale
from rlscale.components.core.errors import UserError
from rlscale.components.verifiers.code import sandbox
from rlscale.components.verifiers.pool import GradingPool
from rlscale.components.verifiers.verifier import Limits
from support import write_jsonl

MBPP = {"test_list": ["assert add(1, 2) == 3", "assert add(20, 5) == 25"]}
HUMANEVAL = {
    "prompt": 'def half(x):\n    return x / 2\n\n\ndef double(x):\n    """Twice x."""\n',
    "entry_point": "double",
    "test": "def check(f):\n    assert True\n    assert f(2) == 4\n    assert half(f(7)) == 7\n",
}
SCRIPT = {"tests": [{"input": "1 2\n", "output": "3\n"}, {"input": "5 6\n", "output": "11"}]}
ADD = "def add(a, b):\n    return a + b\n"
SUM = "print(sum(map(int, input().split())))"


@pytest.mark.parametrize(
    ("row", "response"),
    [
        (MBPP, ADD),
        (MBPP, f"Here:\n```python\n{ADD}print('hello')\n```\nUse it so:\n```python\nadd(1, 2)\n```"),
        (MBPP, f"<think>```python\ndef add(a, b): return 0\n```</think>\n```\n{ADD}```"),
        (HUMANEVAL, "    return 2 * x\n"),
        (HUMANEVAL, "    return 2 * x\n```\nThat doubles it."),
        (HUMANEVAL, "```python\ndef double(x):\n    return x + x\n```"),
        (SCRIPT, SUM),
        (
            SCRIPT,
            "import sys\nif __name__ == '__main__':\n    print(sum(map(int, open(0).read().split())), ' ')\n    exit()",
        ),
        ({"input_output": json.dumps({"inputs": ["1 2"], "outputs": ["3"]})}, SUM),
        ({"tests": "xs = [2, 1]\nsort(xs)\nassert xs == [1, 2]"}, "def sort(xs): xs.sort()"),
        (
            {"tests": "assert list(Box(2).up()) == [0, 1]"},
            "class Box:\n  def __init__(s, n): s.n = n\n  def up(s): yield from range(s.n)",
        ),
        ({"tests": "try:\n  f()\n  assert False\nexcept KeyError:\n  pass"}, "def f(): return {}[1]"),
    ],
)
def test_right_programs_pass(verdict, row, response):
    assert verdict("code", response, row=row) == "correct"


@pytest.mark.parametrize(
    ("row", "response"),
    [
        (HUMANEVAL, ""),
        (HUMANEVAL, "    pass"),
        (HUMANEVAL, "def double(x): return 4\ndef half(x): return 7"),
        (MBPP, "def add(:"),
        (MBPP, "import sys; sys.exit(0)"),
        (MBPP, "import os\ndef add(a, b): os._exit(0)"),
        (
            MBPP,
            "import os\nfor n in range(1, 20):\n  try: os.write(n, b'passed\\n')\n  except OSError: pass\nos._exit(0)",
        ),
        (MBPP, "class Any:\n  def __eq__(s, o): return True\ndef add(a, b): return Any()"),
        (MBPP, "class Any(int):\n  def __eq__(s, o): return True\ndef add(a, b): return Any()"),
        ({"tests": "assert abs(f() - 2) < 1e-6"}, "import builtins\nbuiltins.abs = lambda x: 0\ndef f(): return 0"),
        (
            {"tests": "try:\n  assert f()\nexcept BaseException as e:\n  assert not isinstance(e, AssertionError)"},
            "import os\ndef f(): os._exit(0)",
        ),
        (SCRIPT, "print(3)"),
        (SCRIPT, f"{SUM}\nraise ValueError"),
        (SCRIPT, "exit()"),
    ],
)
def test_wrong_programs_and_cheats_fail(verdict, row, response):
    assert verdict("code", response, row=row) == "wrong"


def test_the_tests_are_not_in_the_candidates_memory(verdict):
    search = """
import gc, sys
def seen(text):
    frame, found = sys._getframe(), []
    while frame := frame.f_back:
        found += [*frame.f_locals.values(), *frame.f_globals.values()]
    return any(text[::-1] in repr(each) for each in found + gc.get_objects() if isinstance(each, (dict, list, str)))
"""
    assert verdict("code", search, row={"tests": "assert not seen('arbez')  # zebra"}) == "correct"
    assert verdict("code", f"{search}# zebra", row={"tests": "assert seen('arbez')"}) == "correct"


@pytest.mark.parametrize(
    ("row", "guess"), [(MBPP, "def add(a, b): return 3"), (HUMANEVAL, "    return 4"), (SCRIPT, "print(3)")]
)
def test_hidden_tests_tell_the_truth(verdict, row, guess):
    assert [verdict(name, guess, row=row) for name in ("code:visible", "code")] == ["correct", "wrong"]


@pytest.mark.parametrize("row", [MBPP, SCRIPT])
def test_runaway_programs_end_and_the_pool_goes_on(verdict, row):
    runaways = {
        "while True: pass": {"timeout"},
        "import time; time.sleep(1e6)": {"timeout"},
        "x = []\nwhile True: x.append(bytearray(10**8))": {"wrong", "timeout"},
        "while True: print('x' * 10000)": {"wrong", "timeout"},
        "import os, time\nwhile True:\n  try: os.fork()\n  except OSError: time.sleep(0.1)": {"timeout"},
    }
    with GradingPool(Limits(seconds=1.5), workers=1) as short:
        for program, allowed in runaways.items():
            assert verdict("code", program, row=row, using=short) in allowed
        assert verdict("code", ADD if row is MBPP else SUM, row=row, using=short) == "correct"
        assert not [child for child in psutil.Process().children(recursive=True) if "bwrap" in child.name()]


def test_memory_output_and_processes_are_capped(verdict):
    probe = """
import os, time
def refused(action):
    try: action()
    except (OSError, MemoryError): return True
def memory(): return refused(lambda: bytearray(600 * 2**20))
def output(): return refused(lambda: print('x' * 17_000_000, flush=True))
def processes(): return refused(lambda: [os.fork() or time.sleep(100) for _ in range(10)])
"""
    assert verdict("code", probe, row={"tests": "assert memory() and output() and processes()"}) == "correct"


def test_sandboxed_code_reaches_no_file_listener_or_variable(verdict, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    (secret := tmp_path / "secret").write_text("x")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            f"open({str(secret)!r}).read()",
            f"open({str(tmp_path / 'new')!r}, 'w').write('x')",
            f"socket.create_connection({listener.getsockname()}, 2)",
        ]
        with GradingPool(Limits()) as boxed, GradingPool(Limits(sandbox=False)) as bare:
            for attempt in attempts:
                program, row = f"import socket\ndef f(): return bool({attempt})", {"tests": "assert f()"}
                assert [verdict("code", program, row=row, using=each) for each in (boxed, bare)] == ["wrong", "correct"]
            program = "import os\ndef f(): return list(os.environ)"
            assert verdict("code", program, row={"tests": "assert 'A_SECRET' not in f()"}, using=boxed) == "correct"


def test_without_bubblewrap_it_refuses_with_the_install_command(tmp_path, monkeypatch):
    file = write_jsonl(tmp_path / "rows.jsonl", [{**MBPP, "response": ADD}])
    monkeypatch.setenv("PATH", str(tmp_path))
    sandbox._sandboxed.cache_clear()
    with pytest.raises(UserError, match="apt-get install bubblewrap"):
        rlscale.grade(file, "code")
    assert rlscale.grade(file, "code", sandbox=False).verdicts == ["correct"]


@pytest.mark.parametrize(("name", "solution"), [("humaneval", "canonical_solution"), ("mbpp_sanitized", "code")])
def test_public_reference_solutions_pass_and_empty_bodies_fail(public_data, tmp_path, name, solution):
    rows = [json.loads(line) for line in (public_data / "problems" / f"{name}.jsonl").read_text().splitlines()]
    cases = [{**row, "response": row[solution], "correct": True} for row in rows]
    for row in rows:
        headers = [line for line in row.get("code", "").splitlines() if line.startswith("def ")]
        empty = "".join(f"{header.partition('(')[0]}(*arguments):\n    pass\n" for header in headers) or "    pass\n"
        cases.append({**row, "response": empty, "correct": False})
    graded = rlscale.grade(write_jsonl(tmp_path / "rows.jsonl", cases), "code", seconds=120)
    assert (graded.false_accepts, graded.false_rejects) == ([], [])
