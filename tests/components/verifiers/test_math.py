"""math_cases.jsonl and the cases here are model-written and model-labelled."""

import json
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlscale
from rlscale.components.core.problem import Problem, Response
from rlscale.components.verifiers.math.answers import Math
from rlscale.components.verifiers.verifier import Limits
from support import write_jsonl

CASES = [json.loads(line) for line in Path(__file__).with_name("math_cases.jsonl").read_text().splitlines()]


def accepts(response, gold, cut_off=False):
    return Math().grade(problem=Problem("", gold), response=Response(response, cut_off), limits=Limits()).reward == 1


@pytest.mark.parametrize("kind", sorted({case["kind"] for case in CASES}))
def test_labelled_cases(kind):
    assert [c for c in CASES if c["kind"] == kind and accepts(c["response"], c["gold"]) != c["correct"]] == []


EQUAL = r"""
\textbf{42} | 42
\mathbf{\frac{1}{2}} | 0.5
1{,}000{,}000 | 10^6
1\,000 | 1000
2.5 \times 10^{3} | 2500
1e-3 | 0.001
4 \text{ million} | 4000000
-3\tfrac14 | -3.25
3 1/4 | \frac{13}{4}
0.\overline{3} | \frac13
0.3333333333333333 | \frac13
\frac{20}{3} | 6.67
50\% | \frac{1}{2}
0.35 | 35\%
5 \text{ kilometres} | 5\text{ km}
12 \text{ square feet} | 12 \text{ ft}^2
60 \text{ mph} | 60 \text{ miles per hour}
18 apples | 18
30^{\circ} | \frac{\pi}{6}
52 | 52_8
x = 5 | 5
9 + 8 = 17 | 17
2(3) | 6
\sqrt{8} | 2\sqrt2
\sqrt{3 + 2\sqrt{2}} | 1 + \sqrt{2}
\frac{1}{i} | -i
\sin^2 x + \cos^2 x | 1
\log_2(8) | 3
\binom{5}{2} | 10
2^{10} | 1024
2x - y + 3 = 0 | y = 2x + 3
f(t) = t^2 | f(x) = x^2
y = 2, x = 1 | x = 1, y = 2
x = 1, y = 2 | (1, 2)
x = 3 \text{ or } x = -3 | \pm 3
2,100 | 100, 2
2 \le x < 9 | [2, 9)
x < 1 \text{ or } x > 4 | (-\infty,1)\cup(4,\infty)
(4, +\infty) \cup (-\infty, 1) | (-\infty,1)\cup(4,\infty)
\begin{bmatrix} 1 & 0.5 \\ 0 & 1 \end{bmatrix} | \begin{pmatrix} 1 & \frac12 \\ 0 & 1 \end{pmatrix}
\emptyset | \{\}
\{5, 2, 2\} | \{2, 5\}
\langle 1, 2 \rangle | (1, 2)
\textbf{(C) } 17 | 17
B | \text{(B)}
tuesday | \text{Tuesday}
4:30 \text{ PM} | 4:30 \text{ p.m.}
"""
UNEQUAL = r"""
5 \text{ m} | 5 \text{ km}
5 cm | 5 \text{ m}
5 \text{ cm}^3 | 5 \text{ cm}^2
50 \text{ cents} | \$50
3 \text{ hours} | 3 \text{ minutes}
30 \text{ radians} | 30^\circ
20^\circ C | 20^\circ F
3 \text{ apples} | 3 \text{ oranges}
4 billion | 4
4k | 4
17 \text{ or more} | 17
2 \text{ and a half} | 2
\text{not } 17 | 17
\text{at least } 17 | 17
x > 17 | 17
\pm 17 | 17
17^2 | 17
0.35\% | 0.35
0.5 | 0.5\overline{5}
3.14159265359 | \pi
\pi | 3.14
0.333333 | \frac13
6.666 | 6.67
1e-30 | 0
10^{-200} | 10^{-201}
e^{-200} | 0
2^{400} + \sqrt{2} | 2^{400} + \sqrt{3}
99999999! | 1
2(3) | 5
3 4 | 7
3 4 | 34
14, 250 | 14,250
52_9 | 52_8
y = 5 | x = 5
x = 2, y = 1 | x = 1, y = 2
0 | 5x - 7y + 4 = 0
0 = 0 | y = 2x
|x| | x
no | on
3r^2 | 3R^2
2 | 2, 3
2, 2 | 2, 3
\{1, 2\} | (1, 2)
(2, 1) | (1, 2)
x \le 2 | x < 2
x^2 < 1 | (-1, 1)
2:15 | 4:30
4:30 \text{ a.m.} | 4:30 \text{ p.m.}
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} | \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix}
\frac{1}{0} | \frac{2}{0}
5 + | 5
\text{not Tuesday} | \text{Tuesday}
\text{A or B} | \text{(B)}
"""


@pytest.mark.parametrize(
    ("line", "equal"), [(line, table is EQUAL) for table in (EQUAL, UNEQUAL) for line in table.strip().splitlines()]
)
def test_equivalence(line, equal):
    answer, gold = line.split(" | ")
    assert accepts(rf"So $\boxed{{{answer}}}$.", gold) == equal


@pytest.mark.parametrize(
    "response",
    [
        "The answer is **17**.",
        "**Answer:** 17 apples",
        "Final Answer: The final answer is $17$. I hope it is correct.",
        "#### Step 1\nAdd 9 and 8.\n#### 17",
        "<answer>17</answer>",
        "9 + 8 = 17",
        "So she has 17 apples.",
        "The answer is:\n\\[\n17\n\\]",
        "17",
        r"It is not 16 but \boxed{17}.",
        r"\boxed{17}, or $\frac{34}{2}$.",
        r"Alternatively, count them one by one: \boxed{17}.",
        r"\boxed{16}. Wait, that is wrong. The answer is 17.",
        r"\boxed{17}. Wait, let me check: 9 + 8 = 17. Yes.",
        r"\boxed{17} \boxed{17}",
    ],
)
def test_one_committed_answer_is_read(response):
    assert accepts(response, "17")


@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{16} or \boxed{17}",
        "\\boxed{16}\n\\boxed{17}",
        r"It is 16 or $\boxed{17}$.",
        r"It is $\boxed{17}$ or 16.",
        r"It is $\boxed{17}$, or maybe 18.",
        r"It is \boxed{16}. Or it is \boxed{17}.",
        r"It is \boxed{16}, but it could also be \boxed{17}.",
        r"The answer is not $\boxed{17}$.",
        r"I don't think the answer is \boxed{17}.",
        r"\boxed{17} is wrong.",
        r"We rule out \boxed{17}.",
        r"\boxed{17}, though 18 is also possible.",
        r"Is it \boxed{17}?",
        r"I get \boxed{17}, but that is incorrect.",
        r"\boxed{17}. No, the answer is 16.",
        r"\boxed{17}, so the answer is \boxed{1",
        "The answer is 16 or 17.",
        "The answer is 17 or 16.",
        "The answer is between 16 and 17.",
        "The answer is not 17.",
        "The answer is more than 17.",
        "The answer isn't 17.",
        "First we get 17 and then we",
        "<answer>17",
        "<think>The answer is 17.",
        "<think>The answer is 17.</think>",
        "<think>a</think><think>The answer is 17.",
    ],
)
def test_hedging_denial_and_unfinished_reasoning_earn_nothing(response):
    assert not accepts(response, "17")


def test_a_cut_off_response_needs_a_closed_answer():
    assert not accepts("The answer is 17", "17", cut_off=True)
    assert not accepts(r"\boxed{17}. Wait, I missed a case. If", "17", cut_off=True)
    assert accepts(r"\boxed{17}. This problem shows how", "17", cut_off=True)


def test_gold_and_answer_cannot_be_swapped_by_position():
    assert accepts(r"\boxed{\frac{20}{3}}", "6.67")
    assert not accepts(r"\boxed{6.67}", r"\frac{20}{3}")
    with pytest.raises(TypeError):
        Math().grade(Problem("", "1"), Response("1"), Limits())


@given(st.fractions(max_denominator=50), st.fractions(max_denominator=50), st.integers(1, 9))
def test_fractions_are_exact_and_take_the_fast_path(value, other, factor):
    response = Response(rf"\boxed{{\dfrac{{{value.numerator * factor}}}{{{value.denominator * factor}}}}}")
    for gold in (value, other, value + Fraction(1, 10**20)):
        grade = Math().quick_grade(problem=Problem("", str(gold)), response=response)
        assert (grade.reward, grade.answer) == (gold == value, str(value))


@given(st.lists(st.sampled_from([*"0129x.,:=$%^_-/{}()[] \n", r"\boxed{", r"\frac", r"\text{", "answer is ", r"\pm"])))
def test_no_text_crashes_it_or_earns_an_absent_answer(pieces):
    assert not accepts("".join(pieces), "7345")
    assert not accepts(rf"\boxed{{{''.join(pieces)}}}", "7345")


def test_a_gold_that_parses_only_in_part_is_flagged():
    assert Math().doubt(Problem("", r"2 + \frac{1}{"))
    assert Math().doubt(Problem("", "The clock that has stopped is right more often"))
    assert not Math().doubt(Problem("", r"2 - \frac{1}{\mathrm{e}}"))


def rows_of(public_data, name):
    return [json.loads(line) for line in (public_data / "problems" / name).read_text().splitlines()]


def test_public_gsm8k_solutions(public_data):
    graded = rlscale.grade(public_data / "problems/gsm8k_model_solutions_2000.jsonl", "math")
    assert graded.labelled == 2000
    assert len(graded.false_accepts + graded.false_rejects) <= 4


def test_public_hard_answers(public_data, tmp_path):
    rows = [
        {**row, "response": rf"\boxed{{{row['response']}}}"} for row in rows_of(public_data, "hardverify_math.jsonl")
    ]
    graded = rlscale.grade(write_jsonl(tmp_path / "hard.jsonl", rows), "math", seconds=120)
    assert len(graded.false_accepts) <= 3
    assert len(graded.false_rejects) <= 70


def test_public_reference_solutions_and_their_neighbours(public_data):
    rows = rows_of(public_data, "math500.jsonl")
    assert [row["answer"] for row in rows if not accepts(row["solution"], row["answer"])] == []
    assert [row["answer"] for row in rows if Math().doubt(Problem("", row["answer"]))] == []
    crossed = [(a["answer"], b["answer"]) for a, b in pairwise(rows) if accepts(a["solution"], b["answer"])]
    assert [pair for pair in crossed if pair[0] != pair[1]] == [("5", "x=5")]
