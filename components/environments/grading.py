"""Grading a batch of responses."""

from collections.abc import Sequence

from rlscale.components.environments.problem import Problem, Verdict
from rlscale.components.environments.verifiers import find_verifier


def grade(verifier: str, answers: Sequence[tuple[Problem, str]]) -> list[Verdict]:
    """One verdict for each (problem, response); repeated answers are graded once."""
    verdicts = {answer: _verdict(verifier, *answer) for answer in dict.fromkeys(answers)}
    return [verdicts[answer] for answer in answers]


def _verdict(verifier: str, problem: Problem, response: str) -> Verdict:
    from math_verify.errors import TimeoutException

    try:
        return "correct" if find_verifier(verifier).check(response=response, gold=problem.answer) else "wrong"
    except TimeoutException:
        return "timeout"
    except Exception:
        return "error"
