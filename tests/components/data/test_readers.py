"""Chats, choices, containers and prompt templates, from a study's file to its problems."""

import gzip
import json
import zipfile

import datasets
import pytest

from rlscale import UserError
from rlscale.components.core.problem import Response
from rlscale.components.core.settings.template import fill
from rlscale.components.data import sources
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.environments.pools import prepare_pools
from rlscale.components.environments.prompts import Prompting
from rlscale.components.verifiers.registry import find_verifier
from rlscale.components.verifiers.verifier import Limits
from support import small_study, write_jsonl

ROWS = [{"question": f"What is {n} + 1?", "answer": f"0{n + 1}"} for n in range(6)]


@pytest.fixture
def pools(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def prepare(source, *overrides, **settings):
        source = write_jsonl(tmp_path / "rows.jsonl", source) if isinstance(source, list) else source
        environment = json.dumps({"source": str(source), "held_out": 2, **settings})
        return prepare_pools(store, small_study(f"environments={environment}", *overrides))

    return prepare


@pytest.fixture
def problems(store, pools):
    def read(*arguments, **settings):
        found = [
            each for pool in pools(*arguments, **settings) for each in ProblemTable(store, pool.problems).problems()
        ]
        return sorted(found, key=lambda problem: (problem.question, problem.history, problem.context))

    return read


def test_every_container_gives_the_same_problems(problems, tmp_path):
    expected, table, other = problems(ROWS), datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[:1])
    (tmp_path / "p.jsonl.gz").write_bytes(gzip.compress((tmp_path / "rows.jsonl").read_bytes()))
    (tmp_path / "p.csv.gz").write_bytes(gzip.compress(table.to_pandas().to_csv(index=False).encode("utf-16")))
    (tmp_path / "wrapped.json").write_text(json.dumps({"description": "Sums", "examples": ROWS}))
    (tmp_path / "splits.json").write_text(json.dumps({"test": ROWS[:1], "train": ROWS}))
    table.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(train=table, test=other).save_to_disk(tmp_path / "both")
    for n in range(2):
        table.shard(2, n).to_parquet(tmp_path / f"hub/data/train-0000{n}-of-00002.parquet")
    other.to_parquet(tmp_path / "hub/data/test-00000-of-00001.parquet")
    for source in ("p.jsonl.gz", "p.csv.gz", "wrapped.json", "splits.json", "saved", "./both", "hub"):
        assert problems(source) == expected, source
    assert len(expected) == 6
    with pytest.raises(UserError, match="no split 'tset'"):
        problems("hub", split="tset")


def test_containers_that_cannot_be_read_say_what_they_are(problems, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "p.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "<workbook/>")
    packed = gzip.compress(b'{"question": "a", "answer": "1"}\n' * 1000)
    (tmp_path / "cut.jsonl.gz").write_bytes(packed[:-20])
    (tmp_path / "large.jsonl.gz").write_bytes(packed)
    (tmp_path / "empty").mkdir()
    for source, message in [
        ("p.xlsx", "Save a workbook as CSV"),
        ("cut.jsonl.gz", "copied whole"),
        ("./empty", "folder"),
    ]:
        with pytest.raises(UserError, match=message):
            problems(source)
    monkeypatch.setattr(sources, "MAX_DATA_BYTES", 1000)
    with pytest.raises(UserError, match="unpacks to over"):
        problems("large.jsonl.gz")


def verl_row(question, truth):
    return {"data_source": "x", "prompt": turns(question), "reward_model": {"style": "rule", "ground_truth": truth}}


MATH_SETS = {
    "DeepScaleR": lambda q, a: {"problem": q, "answer": a, "solution": ""},
    "NuminaMath-1.5": lambda q, a: {"problem": q, "solution": "Add.", "answer": a, "question_type": "word"},
    "NuminaMath-TIR": lambda q, a: {"problem": q, "solution": rf"\boxed{{{a}}}", "messages": turns(q, "Add.")},
    "OpenR1-Math": lambda q, a: {"problem": q, "answer": a, "generations": ["1"], "messages": turns(q, "1")},
    "DeepMath": lambda q, a: {"question": q, "final_answer": a, "difficulty": 4.5, "r1_solution_1": "Add."},
    "Big-Math": lambda q, a: {"problem": q, "answer": a, "domain": ["Algebra"], "llama8b_solve_rate": 0.5},
    "DAPO": verl_row,
    "Skywork-OR1": lambda q, a: verl_row(q, json.dumps([a])),
    "RLVR-GSM": lambda q, a: {"messages": turns(q), "ground_truth": a, "dataset": "gsm8k", "constraint": None},
}
CHOICE_SETS = {
    "MMLU": lambda q, options, n: {"question": q, "subject": "sums", "choices": options, "answer": n},
    "MMLU-Pro": lambda q, options, n: {"question": q, "options": options, "answer": "ABCD"[n], "answer_index": n},
}


def rewards_of(name, problem, *texts):
    return [find_verifier(name).grade(problem=problem, response=Response(t), limits=Limits()).reward for t in texts]


@pytest.mark.parametrize("shape", MATH_SETS.values(), ids=MATH_SETS)
def test_public_math_sets_need_no_settings(problems, shape):
    found = problems([shape(f"What is {n} + 1?", str(n + 1)) for n in range(6)], verifier="math")
    assert [each.question for each in found] == [row["question"] for row in ROWS]
    assert rewards_of("math", found[4], r"\boxed{5}", r"\boxed{4}") == [1, 0]


@pytest.mark.parametrize("shape", CHOICE_SETS.values(), ids=CHOICE_SETS)
def test_public_choice_sets_need_no_settings(problems, shape):
    rows = [shape(f"What is {n} + 1?", list("1234"), n) for n in range(4)]
    found = problems(rows, verifier="choice", decontaminate="exact")
    assert [each.answer for each in found] == list("ABCD")
    assert rewards_of("choice", found[1], "The answer is B.", "The answer is A.") == [1, 0]


@pytest.mark.parametrize(("verifier", "word"), [("math", "Add"), ("code", "Echo")])
def test_a_set_of_math_and_code_gives_each_verifier_its_own_rows(problems, verifier, word):
    tests = json.dumps({"inputs": ["1"], "outputs": ["1"]})
    rows = [row for n in range(4) for row in (verl_row(f"Add {n}.", str(n)), verl_row(f"Echo {n}.", tests))]
    assert [each.question for each in problems(rows, verifier=verifier)] == [f"{word} {n}." for n in range(4)]


def turns(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[n % 2], text), strict=True)) for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    "shape",
    [
        lambda q, a: {"messages": turns(q), "ground_truth": a},
        lambda q, a: {"messages": turns(q, "Some reply."), "answer": a},
        lambda q, a: {"messages": json.dumps(turns(q)), "answer": a},
        lambda q, a: {"prompt": turns([{"type": "text", "text": q}]), "answer": a},
        lambda q, a: {"conversations": turns(q, rf"\boxed{{{a}}}", roles=("human", "gpt"), keys=("from", "value"))},
    ],
)
def test_a_chat_gives_its_question_and_never_its_reply(problems, shape):
    found = problems([shape(row["question"], row["answer"]) for row in ROWS])
    assert [(each.question, each.answer, each.history) for each in found] == [(*row.values(), "") for row in ROWS]


@pytest.mark.parametrize(
    "earlier", [lambda n: turns(f"Think of {n}.", "Done."), lambda n: turns(f"Use {n}.", roles=["system"])]
)
def test_chats_that_differ_before_their_last_turn_are_different_problems(problems, earlier):
    rows = [{"prompt": earlier(n) + turns("Now double it."), "answer": n // 2} for n in (*range(6), 0)]
    assert len({problem.id for problem in problems(rows)}) == 6


def test_a_system_message_that_a_whole_data_set_has_hides_no_copy(pools, tmp_path):
    def rows(system, numbers):
        return [{"prompt": turns(system, roles=["system"]) + turns(f"{n} + 1?"), "answer": n + 1} for n in numbers]

    suite = write_jsonl(tmp_path / "suite.jsonl", rows("Be brief.", [1, 99]))
    training, _ = pools(rows("Be kind.", range(30)), f"suites.data={suite}", held_out=0)
    assert training.problems.count == 29


def test_one_right_and_several_wrong_answers_become_shuffled_choices(problems, pools):
    wrong = {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
    rows = [
        {"Question": f"Q{n}?", "Correct Answer": "A", "Pre-Revision Incorrect Answer 1": "old", **wrong}
        for n in range(20)
    ]
    found = problems(rows, verifier="choice")
    assert all(f"{each.answer}. A" in each.question and "old" not in each.question for each in found)
    assert {each.answer for each in found} == set("ABCD")
    assert found == problems(rows[::-1], verifier="choice")
    assert pools(rows, verifier="choice")[1].chance == 0.25


def test_a_users_reader_turns_rows_into_a_known_shape(problems, tmp_path):
    source = "def read(row):\n  if (n := row['n']) != 3:\n    return {'question': f'{n} + 1?', 'answer': n + 1}"
    (tmp_path / "mine.py").write_text(source)
    rows = [{"n": n} for n in range(6)]
    assert [each.answer for each in problems(rows, reader="mine.py:read")] == ["1", "2", "3", "5", "6"]
    with pytest.raises(UserError, match=r"failed on row 7 \(KeyError"):
        problems([*rows, {}], reader="mine.py:read")


def shown(problem, prompt):
    return Prompting(None, prompt, None, None).messages(problem)[-1]["content"]


def test_any_column_fills_the_prompt_but_the_gold_only_on_request(problems):
    rows = [{"question": "Who {is} it?", "passage": f"{{question}} is {n}.", "answer": n} for n in range(6)]
    prompt = r"{passage} {question} Write {answer} as \boxed{passage}, not {other}. {row.answer}"
    found = problems(rows, prompt=prompt)
    assert len(found) == 6
    assert shown(found[0], prompt) == r"{question} is 0. Who {is} it? Write {answer} as \boxed{passage}, not {other}. 0"
    assert fill(r"\text{question} {}", "Q", {}) == r"\textQ {}"


def test_a_prompt_can_be_made_of_columns_alone(problems):
    rows, prompt = [{"nums": [n, 2], "target": 2 * n} for n in range(6)], "Make {target} from {nums}."
    assert shown(problems(rows, prompt=prompt)[0], prompt) == "Make 0 from [0, 2]."
    with pytest.raises(UserError, match=r"\{num\}.*Did you mean 'nums'"):
        problems(rows, prompt="Make {target} from {num}.")


def test_a_suite_that_lacks_a_column_of_the_prompt_is_refused(pools, tmp_path):
    rows, suite = [{**row, "hint": "Add."} for row in ROWS], write_jsonl(tmp_path / "suite.jsonl", ROWS[:1])
    with pytest.raises(UserError, match=r"\{hint\}, which its problems lack"):
        pools(rows, f"suites.data={suite}", prompt="{question} {hint}")
    with pytest.raises(UserError, match=r"\{hint\}, which its problems lack"):
        pools(rows, "suites.prompt={question} {hint}")


def gym_row(question, **columns):
    return {"responses_create_params": {"input": turns(question)}, **columns}


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
def test_nemo_gyms_choices_are_shown_once_as_their_text(problems, tmp_path, container):
    options = [{"A": "oak"}, {"B": "tin"}, {"C": "wool"}]
    asked = ["1. Which is a metal?\nA: oak\nB: tin\nC: wool", "2. Which is no tree?", "3. Which is a metal?"]
    rows = [gym_row(question, options=options, expected_answer="B") for question in asked]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    found = problems(rows if container == "jsonl" else "rows.parquet", verifier="choice", decontaminate="exact")
    assert [each.question for each in found] == [asked[0], *(f"{q}\n\nA. oak\nB. tin\nC. wool" for q in asked[1:])]
    assert {(each.answer, *each.facts["choices"]) for each in found} == {("B", "oak", "tin", "wool")}


def test_choices_that_carry_their_labels_are_shown_as_their_text(problems):
    options = [{"label": "1", "text": "oak"}, {"label": "2", "text": "tin"}]
    rows = [{"question": f"Metal {n}?", "choices": options, "answer": "2"} for n in range(3)]
    first = problems(rows, verifier="choice", decontaminate="exact")[0]
    assert (first.question, first.answer) == ("Metal 0?\n\nA. oak\nB. tin", "B")


def test_nemo_gyms_programs_keep_their_tests(problems):
    rows = [
        gym_row(f"Multiply by {n}.", verifier_metadata={"unit_tests": {"inputs": ["2\n"], "outputs": [f"{2 * n}\n"]}})
        for n in range(3)
    ]
    assert [each.facts["tests"] for each in problems(rows, verifier="code")] == [
        [["2\n", f"{2 * n}\n"]] for n in range(3)
    ]


def test_a_spreadsheets_totals_are_dropped_and_its_scientific_notation_is_read(pools, problems, tmp_path):
    lines = ["question,answer", "sum,3", "Two?,1.527E+03", "Three?,1.23457E+11", "Total,47678", "Average:,15892.7"]
    (tmp_path / "p.csv").write_text("\n".join(lines))
    found = problems("p.csv", verifier="last_number")
    assert [each.question for each in found] == ["Three?", "Two?", "sum"]
    grades = [find_verifier("last_number").quick_grade(problem=found[1], response=Response(r)) for r in ("1527", "3")]
    assert [grade.reward for grade in grades] == [1, 0]
    training = pools("p.csv", verifier="last_number")[0]
    assert [(each.count, each.example) for each in training.dropped] == [(2, "Total 47678")]
    assert [(each.count, each.example) for each in training.flagged] == [(1, "1.23457E+11")]


def test_a_sources_encoding_is_asked_for_and_then_used(problems, tmp_path):
    question = "Łucja ma {} jabłka i dostała jeszcze dwa. Odpowiedź podaj słownie."
    text = "question;answer\n" + "".join(f"{question.format(n)};pięć\n" for n in range(3))
    (tmp_path / "p.csv").write_bytes(text.encode("cp1250"))
    with pytest.raises(UserError, match="seems to be in the cp1250 encoding"):
        problems("p.csv", verifier="exact", decontaminate="exact")
    for encoding, answer in (("cp1250", "pięć"), ("cp1252", "piêæ")):
        assert problems("p.csv", verifier="exact", decontaminate="exact", encoding=encoding)[0].answer == answer


@pytest.mark.parametrize("source", ["p.csv", "rows.parquet"])
def test_too_many_rows_are_refused_before_any_is_made_a_problem(problems, tmp_path, monkeypatch, source):
    # These columns would be refused too, as soon as the first problem was made.
    (tmp_path / "p.csv").write_text("a,b\n" + '"1\n2",3\n' * 6)
    datasets.Dataset.from_list([{"a": 1}] * 6).to_parquet(tmp_path / "rows.parquet")
    monkeypatch.setattr(sources, "MAX_PROBLEMS", 5)
    with pytest.raises(UserError, match="gives over 5 problems"):
        problems(source)
    monkeypatch.setattr(sources, "MAX_PROBLEMS", 6)
    with pytest.raises(UserError, match="no question column"):
        problems(source)
