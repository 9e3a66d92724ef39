"""Puzzles, multiple choice and the user's own environments."""

import re
from pathlib import Path

import pytest

from rlscale.components.core.errors import UserError
from rlscale.components.core.problem import Response
from rlscale.components.data.readers.problems import RowReader
from rlscale.components.environments.generators import draw_puzzles
from rlscale.components.evaluation.measurements import find_screening, rows_to_train_on
from rlscale.components.results.reading import analyse_study
from rlscale.components.storage.history import ArmHistory
from rlscale.components.verifiers import puzzles
from rlscale.components.verifiers.matching import Choice
from support import climb, prepare, small_study, write_jsonl

DOCS = Path(__file__).parents[3] / "docs/environments.md"


@pytest.mark.parametrize(
    "task",
    [
        "leg_counting",
        "countdown",
        "n_queens",
        "simple_integration",
        "rearc",
        "game_of_life_halting",
        "prime_factorization",
    ],
)
def test_a_puzzle_accepts_its_answer_and_not_a_text_that_holds_it(pool, task):
    for problem in draw_puzzles(f"puzzle:{task}", {}, 3):
        texts = (f"So <answer>{problem.answer}</answer>", f"<answer>1 2 {problem.answer}</answer>", "")
        grades = [pool.submit("puzzle", problem=problem, response=Response(text)).result() for text in texts]
        assert [grade.verdict() for grade in grades] == ["correct", "wrong", "wrong"]


def test_puzzle_options_set_the_difficulty_and_are_checked():
    options = {"min_terms": 5, "max_terms": 5, "min_digits": 1, "max_digits": 1}
    assert all(len(re.findall(r"\d", each.question)) == 5 for each in draw_puzzles("puzzle:chain_sum", options, 5))
    for source, wrong, message in [
        ("puzzle:chain_sums", {}, "Did you mean 'chain_sum'"),
        ("puzzle:chain_sum", {"min_term": 2}, "Did you mean 'min_terms'"),
        ("puzzle:chain_sum", {"min_terms": 9, "max_terms": 2}, "max_terms must be"),
    ]:
        with pytest.raises(UserError, match=message):
            list(draw_puzzles(source, wrong, 1))


@pytest.mark.parametrize("task", sorted(puzzles._EVALUATED | puzzles._PARSED_BY_SYMPY))
def test_a_puzzles_answer_is_never_run_as_code(pool, task, tmp_path):
    [problem] = draw_puzzles(f"puzzle:{task}", {}, 1)
    response = Response(f"<answer>open({str(tmp_path / 'ran')!r}, 'w')</answer>")
    assert pool.submit("puzzle", problem=problem, response=response).result().verdict() == "wrong"
    assert not (tmp_path / "ran").exists()


COLOURS = ["red", "green", "blue", "a dark grey"]


def choice_problems(rows):
    return list(RowReader([Choice()]).data_set(({"question": "Which?", **row} for row in rows), "rows"))


@pytest.mark.parametrize(
    "answers", [["B", "A", "D"], ["green", "red", "a dark grey"], ["1", "0", "3"], ["2", "1", "4"]]
)
def test_choices_may_be_answered_by_letter_text_or_position(answers):
    problems = choice_problems({"answer": answer, "choices": COLOURS} for answer in answers)
    assert [problem.answer for problem in problems] == ["B", "A", "D"]
    assert problems[0].question.endswith("C. blue\nD. a dark grey")
    assert Choice().chance(problems[0]) == 0.25


@pytest.mark.parametrize("row", [{"a": "x", "b": "y"}, {"A": "x", "B": "y"}, {"Choices": "['x', 'y']"}])
def test_choices_are_found_however_their_columns_are_written(row):
    assert [each.question for each in choice_problems([{"answer": "B", **row}])] == ["Which?\n\nA. x\nB. y"]


def test_positions_that_could_count_from_0_or_1_are_refused():
    with pytest.raises(UserError, match="from 0 or from 1"):
        choice_problems([{"answer": "2", "choices": COLOURS}])


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        *(
            (text, "correct")
            for text in ("B", "(B)", "B. green", "Green.", "A leaf. Answer: **B**", r"\boxed{\text{B}}")
        ),
        *((text, "wrong") for text in ("A", "B or C", "B. blue", "The answer is not B.", "B. green\nC. blue", "")),
    ],
)
def test_one_choice_must_be_made(verdict, response, expected):
    assert verdict("choice", response, "B", row={"choices": COLOURS}) == expected


TRL_STYLE = """
def as_text(completions, level, **kwargs):
    return [len(text) * each for text, each in zip(completions, level)]

def as_messages(prompts, completions, solution, **kwargs):
    assert prompts[0][-1]["role"] == "user"
    return [float(c[0]["content"] == s) for c, s in zip(completions, solution)]

async def later(completions, completion_ids, **kwargs):
    return [len(ids) for ids in completion_ids]
"""


@pytest.mark.parametrize(("name", "reward"), [("as_text", 6), ("as_messages", 1), ("later", 2)])
def test_trl_reward_functions_work_unchanged(pool, tmp_path, name, reward):
    (tmp_path / "rewards.py").write_text(TRL_STYLE)
    reference = f"{tmp_path / 'rewards.py'}:{name}"
    [problem] = RowReader([pool.verifier(reference)]).each_row([{"question": "q", "level": 2, "solution": "abc"}])
    assert pool.submit(reference, problem=problem, response=Response("abc", tokens=(5, 6))).result().reward == reward


def test_the_documented_environment_trains_and_its_source_names_the_arm(store, tmp_path, monkeypatch):
    source = re.search(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
    assert len(source.splitlines()) < 20
    arms = []
    for folder, text in [("first", source), ("moved", source), ("edited", source.replace("0.1", "0.2"))]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "reverse.py").write_text(text)
        monkeypatch.chdir(tmp_path / folder)
        study = small_study("environments={source: 'reverse.py:problems', verifier: 'reverse.py:reward', held_out: 8}")
        arms += (prepare if arms else climb)(store, study).arms
    assert arms[0].id == arms[1].id != arms[2].id
    rewards = [step.metrics["reward"] for each in ArmHistory(store, arms[0].id).checkpoints() for step in each.steps]
    assert 0 < max(rewards) <= 0.2


def test_the_filter_drops_what_the_base_model_never_solves(store):
    manifest = climb(store, small_study("environments.filter={samples: 8}"))
    [arm] = manifest.arms
    counts = find_screening(store, arm, arm.environments[0]).correct
    rows = rows_to_train_on(store, arm, arm.environments[0])
    assert rows == [row for row, correct in enumerate(counts) if 0 < correct < 8]
    note = analyse_study(store, manifest).data[0]
    assert (note.kept, note.dropped[-1].count) == (len(rows), counts.count(0))
    assert arm.id != prepare(store, small_study()).arms[0].id


STORIES = [
    "Maya plants 14 rows of beans, and each row takes 3 hours to weed. How long does she weed in all?",
    "A ferry leaves the harbour every 25 minutes from dawn until noon. How many ferries have left by 9 o'clock?",
    "Tom pays $1,200 for a bicycle and sells it a year later for three quarters of that. What does he lose?",
]
INSTRUCTION = "Solve the following problem step by step, and give only the final number at the end of the reply. "


def test_retyped_and_padded_copies_of_a_suite_leave_the_training_data(store, tmp_path):
    copies = [
        STORIES[0].upper().replace(",", ""),
        f"Problem 7. {STORIES[1]} Show your work.",
        STORIES[2].replace("1,200", "1200"),
    ]
    training = (
        [INSTRUCTION + text for text in copies[1:]] + copies[:1] + [f"{INSTRUCTION}What is {n} + 1?" for n in range(20)]
    )
    suite = [*STORIES, f"{INSTRUCTION}What is 3 - 1?"]
    train, test = (
        write_jsonl(tmp_path / f"{name}.jsonl", [{"question": text, "answer": r"\frac{1}{"} for text in texts])
        for name, texts in (("train", training), ("test", suite))
    )
    study = small_study(f"environments={{source: {train}, held_out: 0}}", f"suites.data={test}")
    note = prepare(store, study).data[0]
    assert {drop.reason: drop.count for drop in note.dropped} == {
        "also in a suite": 1,
        "a near copy of a problem in a suite": 2,
    }
    assert note.flagged[0].count == 23


def test_data_presets_name_their_place_and_prompt():
    study = small_study("environments=gsm8k", "suites=[{name: a, data: math500}, {name: b, data: aime2025}]")
    [environment] = study.environments
    assert (environment.name, environment.source, environment.subset) == ("gsm8k", "openai/gsm8k", "main")
    assert r"\boxed" in environment.prompt
    assert [suite.data.split for suite in study.suites] == ["test", "test"]
    assert small_study("environments=aime2024").environments[0].name == "aime2024"
