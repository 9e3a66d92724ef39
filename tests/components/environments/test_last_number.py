import pytest

from rlscale.components.environments.grading import grade
from rlscale.components.environments.problem import Problem


@pytest.mark.parametrize(
    ("response", "gold", "verdict"),
    [
        ("35 + 10 = 45.", "45", "correct"),
        ("45, or else 46", "45", "wrong"),
        ("It costs $1,204.50", "1204.5", "correct"),
        ("50-5", "5", "correct"),
        ("It is -5", "5", "wrong"),
        ("It is \u22125", "-5", "correct"),
        ("1,2,3", "3", "correct"),
        ("about .5", "0.5", "correct"),
        ("9007199254740993", "9007199254740992", "wrong"),
        ("9" * 10_000, "9", "wrong"),
        ("none", "0", "wrong"),
    ],
    ids=lambda text: text[:24],
)
def test_the_last_number_is_the_answer(response, gold, verdict):
    assert grade("last_number", [(Problem("Q", gold), response)]) == [verdict]
