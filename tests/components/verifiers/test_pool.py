from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rlscale.components.core.errors import RlscaleError
from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.verifiers.pool import FailureWatch, GradingPool
from rlscale.components.verifiers.verifier import Limits
from support import call_cli, cli_json, write_jsonl

UNRULY = """
import os, re

def reward(response):
    with open(os.path.join(os.path.dirname(__file__), "calls"), "a") as calls:
        calls.write(response + "\\n")
    print("noise")
    if response == "hang":
        re.match(r"(a+)+b", "a" * 100)
    if response == "die":
        os._exit(3)
    return float(response)
"""


@pytest.fixture
def unruly(tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY)
    return f"{tmp_path / 'unruly.py'}:reward"


def test_it_grades_from_any_thread(verdict):
    answers = [r"\boxed{\sqrt{8}}", r"\boxed{\sqrt{7}}"] * 2
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda each: verdict("math", each, r"2\sqrt2"), answers)) == ["correct", "wrong"] * 2


def test_after_more_hangs_than_workers_it_still_grades(verdict, unruly):
    before = set(psutil.Process().children(recursive=True))
    with GradingPool(Limits(seconds=1), workers=1) as pool:
        for _ in range(2):
            pool.forget()
            assert verdict(unruly, "hang", using=pool) == "timeout"
        outcomes = [verdict(unruly, each, using=pool) for each in ("die", "not a number", "nan", "0", "1")]
    assert outcomes == ["error", "error", "error", "wrong", "correct"]
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("huge", ["9^{9^{9^{9}}}", "(10^{10})!", r"\binom{10^{12}}{10^{11}}", "x^{10^{12}}"])
def test_a_huge_expression_is_wrong_without_being_worked_out(verdict, huge):
    assert verdict("math", rf"\boxed{{{huge}}}", "3") == "wrong"


def test_repeated_answers_are_graded_once(pool, unruly, tmp_path):
    futures = [pool.submit(unruly, problem=Problem("q", ""), response=Response(text)) for text in "101101"]
    assert [future.result().reward for future in futures] == [1, 0, 1, 1, 0, 1]
    assert sorted((tmp_path / "calls").read_text().split()) == ["0", "1"]


def test_too_many_failures_of_one_verifier_stop_the_run():
    watch, fine, late = FailureWatch(0.25), Grade(0), Grade(0, failure="timeout")
    watch.check("math", [fine] * 200)
    watch.check("code", [late] * 8)
    with pytest.raises(RlscaleError, match=r"code failed on 9 of the last 9 .*grading\.seconds"):
        watch.check("code", [late])
    with pytest.raises(RlscaleError, match="KeyError"):
        watch.check("mine", [Grade(0, failure="error", cause="KeyError: 'x'")] * 2)


def test_the_command_reports_mistakes_against_labels(tmp_path):
    rows = [
        {"response": r"\boxed{2}", "gold": 2, "correct": True},
        {"response": r"\boxed{2}", "gold": "2", "correct": False},
        {"response": None, "gold": "2", "correct": True},
    ]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    assert cli_json("grade", file, "--verifier", "math")["verdicts"] == ["correct", "correct", "wrong"]
    shown = call_cli("grade", file, "--verifier", "math").stdout
    assert "1 false accept (rows 2)" in shown
    assert "1 false reject (rows 3)" in shown
    refused = call_cli("grade", write_jsonl(file, [*rows, {"response": "2"}]), "--verifier", "math")
    assert (refused.returncode, "line 4 has no answer" in refused.stderr) == (2, True)
