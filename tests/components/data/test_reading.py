import csv
import io
import json
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlscale import UserError
from rlscale.components.core.problem import Problem
from rlscale.components.core.settings.schema import Source
from rlscale.components.data.readers.problems import RowReader
from rlscale.components.data.sources import MAX_DATA_BYTES
from rlscale.components.environments.pools import read_problems
from rlscale.components.verifiers.matching import Contains
from support import write_jsonl

TWO = [Problem("Café: 1, 2; or 3?", "025"), Problem('Say "four"\nplease', "4")]
CLEAN = 'question,answer\n"Café: 1, 2; or 3?",025\n"Say ""four""\nplease",4\n'


def read(path, **settings):
    source = Source(source=str(path), **settings)
    return list(read_problems(None, source, RowReader([Contains()], source.columns)))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        ("My problems\nExported,today\n\n" + CLEAN + ",\n\n").encode(),
        ("sep=;\n" + CLEAN.replace('",', '";').replace("question,answer", " Question ;ANSWER")).encode(),
        CLEAN.replace('",', '"\t').replace("question,", "question\t").encode(),
        CLEAN.replace("025\n", "025\nquestion,answer\n").encode(),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "p.csv").write_bytes(content)
    assert read(tmp_path / "p.csv") == TWO


@given(
    st.lists(st.text('ab ,;|\t"\né', min_size=1).map(lambda text: f"x{text}x"), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
)
def test_any_text_survives_any_delimiter(questions, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("question", "answer"), *((q, "1") for q in questions)])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "p.csv")
        path.write_bytes(text.getvalue().encode())
        assert [problem.question for problem in read(path)] == questions


def test_json_lines_arrays_and_indented_objects_agree(tmp_path):
    rows = [{"question": problem.question, "answer": problem.answer} for problem in TWO]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    (tmp_path / "b.jsonl").write_text("\n\n".join(json.dumps(row, indent=1) for row in rows))
    assert read(tmp_path / "a.json") == read(tmp_path / "b.jsonl") == read(write_jsonl(tmp_path / "c", rows)) == TWO


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "Q", "answer": "2 + 2 = <<4>>\n#### 1,204"}, "1,204"),
        ({"problem": "Q", "solution": r"So $\boxed{\frac{1}{\{2\}}}$."}, r"\frac{1}{\{2\}}"),
        ({"problem": "Q", "solution": "ignored", "answer": 70}, "70"),
        ({"question": "Q", "answer": 0}, "0"),
        ({"question": "Q", "answer": 100.0}, "100"),
        ({"question": "Q", "answer": 1e-7}, "0.0000001"),
        ({"question": "Q", "answer": None}, ""),
    ],
)
def test_usual_columns_are_recognised(tmp_path, row, answer):
    [problem] = read(write_jsonl(tmp_path / "p.jsonl", [row]))
    assert (problem.question, problem.answer) == ("Q", answer)


def test_verl_parquet_keeps_its_system_message(tmp_path):
    system = {"role": "system", "content": "Be brief."}
    row = {
        "prompt": [system, {"role": "user", "content": "Q"}],
        "reward_model": {"style": "rule", "ground_truth": "7"},
        "extra_info": {"question": "other", "answer": "other"},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "p.parquet")
    assert read(tmp_path / "p.parquet") == [Problem("Q", "7", json.dumps([system]))]


def test_columns_can_be_mapped_and_a_wrong_one_is_named(tmp_path):
    path = write_jsonl(tmp_path / "p.jsonl", [{"text": "Q", "meta": {"label": "A"}}])
    assert read(path, columns={"question": "text", "answer": "meta.label"}) == [Problem("Q", "A")]
    with pytest.raises(UserError, match=r"Set columns\.answer to one of its columns: text, meta\.label"):
        read(path)
    with pytest.raises(UserError, match=r"no column 'txt'\. Did you mean 'text'"):
        read(path, columns={"question": "txt"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", b"", "is empty"),
        ("p.jsonl", b'{"question": "a", "answer": "1"}\n{"question": "b", "ans', "line 2: not valid JSON"),
        ("p.jsonl", b"[1, 2]", "not a JSON object"),
        ("p.csv", b"question,answer\n", "has no rows"),
        ("p.csv", b"question,answer\nIs 1,000 big?,no\n", "line 2: 3 cells under a header of 2"),
        ("p.csv", b'question,answer\n"open,1\nb,2\n', "line 2: a quote opens and never closes"),
        ("p.csv", b"question,answer,answer\na,1,2\n", "two columns named 'answer'"),
        ("p.csv", b"PK\x03\x04\x00\x00\x81\x8d" + b"x" * 40, "not text"),
        ("p.parquet", b"PAR1 cut short", "not readable Parquet"),
    ],
)
def test_unreadable_files_say_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "p.jsonl").open("wb") as sparse:
        sparse.truncate(MAX_DATA_BYTES + 1)
    with pytest.raises(UserError, match="past the limit of 2,000 MB"):
        read(tmp_path / "p.jsonl")


@pytest.mark.parametrize(("name", "count", "first"), [("gsm8k_train", 7473, "72"), ("aime2025", 30, "70")])
def test_public_data_sets(public_data, name, count, first):
    problems = read(public_data / "problems" / f"{name}.jsonl")
    assert (len(problems), problems[0].answer) == (count, first)
    assert all(problem.answer.lstrip("-").replace(",", "").isdigit() for problem in problems)
