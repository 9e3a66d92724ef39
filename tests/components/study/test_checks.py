"""What `plan` shows and checks before a run, and what a change to grading does to an arm."""

import json

import pytest

from rlscale.components.study.planning.plan import plan_study
from support import as_flags, call_cli, prepare, small_study, write_jsonl

SUMS = [
    {"question": f"{n} + 1?", "answer": n + 1, "solution": rf"It is \boxed{{{n + 1}}}.", "row": n} for n in range(40)
]
PROGRAMS = [
    {
        "question": f"Add {n}.",
        "tests": [f"assert add(1) == {n + 1}"],
        "solution": f"def add(x): return x + {n}",
        "extra_checks_output": 1,
    }
    for n in range(6)
]
REWARDS = """
def lenient(response, gold): return float(response in gold)
def tagged(response, gold): return float(f"<answer>{gold}</answer>" in response)
def picky(response, gold): return float(response == f"FINAL {gold}")
def brief(completions, **kwargs): return [float(len(text) < 5) for text in completions]
"""


@pytest.fixture
def study_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(REWARDS)

    def study(rows, *overrides, **settings):
        environment = {
            "source": str(write_jsonl(tmp_path / "rows.jsonl", rows)),
            "held_out": 2,
            "decontaminate": "exact",
        } | settings
        return small_study(f"environments={json.dumps(environment)}", *overrides)

    return study


def without(rows, column):
    return [{name: cell for name, cell in row.items() if name != column} for row in rows]


@pytest.mark.parametrize("verifier", ["math", "last_number", "exact", "mine.py:tagged"])
@pytest.mark.parametrize("rows", [SUMS, without(SUMS, "solution")])
def test_a_wrong_answer_column_is_caught(store, study_of, verifier, rows):
    right = plan_study(store, study_of(rows, verifier=verifier))
    assert (right.refusal, right.notes, right.checks[0].references) == (None, [], 38)
    wrong = plan_study(store, study_of(rows, verifier=verifier, columns={"answer": "row"}))
    assert "fails 38 of 38 reference answers" in wrong.refusal


def test_a_few_failures_are_reported_and_the_share_can_be_set(store, study_of):
    rows = [{**row, "answer": row["answer"] + (row["row"] < 6)} for row in SUMS]
    plan = plan_study(store, study_of(rows))
    assert plan.refusal is None and "+ 1?' (gold" in plan.notes[0]
    assert plan_study(store, study_of(rows, "grading.max_check_share=0.05")).refusal


@pytest.mark.parametrize(
    ("name", "note", "is_refused"),
    [
        ("lenient", "rewards 38 of 38 empty", True),
        ("brief", "rewards 38 of 38 empty", False),
        ("picky", "fails 38", False),
    ],
)
def test_a_function_is_refused_only_for_a_certain_fault(store, study_of, name, note, is_refused):
    plan = plan_study(store, study_of(without(SUMS, "solution"), verifier=f"mine.py:{name}"))
    assert note in plan.notes[0]
    assert bool(plan.refusal) == is_refused


def test_programs_are_checked_against_their_rows_own(store, study_of):
    plan = plan_study(store, study_of(PROGRAMS, verifier="code"))
    assert (plan.checks[0].references, plan.refusal) == (4, None)
    assert (plan.data[0].reading.readers, plan.data[0].reading.ignored_tests) == (["mbpp"], ["extra_checks_output"])
    weak = [{**row, "tests": ["assert add(1) != 'x'"], "solution": "def other(): pass"} for row in PROGRAMS]
    refusal = plan_study(store, study_of(weak, verifier="code")).refusal
    assert "fails 4 of 4 reference" in refusal and "rewards 4 of 4 empty" in refusal


def test_the_command_shows_prompts_columns_and_end_tokens_before_it_refuses(tmp_path):
    source = write_jsonl(tmp_path / "rows.jsonl", SUMS)
    settings = (
        f"environments={{source: {source}, held_out: 2, prompt: 'Q: {{question}} {{hint}}', columns: {{answer: row}}}}"
    )
    done = call_cli("plan", "smoke", *as_flags([settings]))
    assert (done.returncode, done.stdout.count("\n| Q: ")) == (2, 3)
    for part in ("row (the answer)", "ends at: <", "shows {hint} as it is written"):
        assert part in done.stdout
    assert "so the study is refused" in done.stderr


def test_a_programs_limits_are_part_of_the_arm_and_workers_are_not(store, study_of):
    first = prepare(store, study_of(PROGRAMS, verifier="code")).arms[0]
    for key, value in (("seconds", 5), ("memory_mb", 256)):
        plan = plan_study(store, study_of(PROGRAMS, f"grading.{key}={value}", verifier="code"))
        assert f"grading.{key} changed" in plan.notes[0]
    assert prepare(store, study_of(PROGRAMS, "grading.workers=1", verifier="code")).arms[0].id == first.id
    assert prepare(store, study_of(SUMS, "grading.seconds=5")).arms[0].id == prepare(store, study_of(SUMS)).arms[0].id
