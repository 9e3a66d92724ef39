"""Verifiers that only look at text."""

import re
from decimal import Decimal

from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.verifiers.markup import after_thinking
from rlscale.components.verifiers.verifier import QuickVerifier

# A minus sign after a digit or a word is subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?:(?<![\w)\]])[-\u2212])?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII
)


def _number(text: str) -> str:
    """Write a number so that equal numbers give equal text."""
    plain = f"{Decimal(text.replace(',', '').replace('$', '').replace(chr(0x2212), '-')):f}"
    plain = plain.rstrip("0").rstrip(".") if "." in plain else plain
    return "0" if plain == "-0" else plain


class Exact(QuickVerifier):
    def quick_grade(self, *, problem: Problem, response: Response) -> Grade:
        answer = (after_thinking(response.text) or "").strip()
        return Grade(float(answer == problem.answer.strip()), answer or None)


class LastNumber(QuickVerifier):
    def quick_grade(self, *, problem: Problem, response: Response) -> Grade:
        numbers = _NUMBER.findall(after_thinking(response.text) or "")
        answer = _number(numbers[-1]) if numbers else None
        return Grade(float(answer == _number(problem.answer)), answer)

    def fault(self, problem: Problem) -> str | None:
        unreadable = None if _NUMBER.fullmatch(problem.answer) else "an answer that is not a number"
        return super().fault(problem) or unreadable


class Contains(QuickVerifier):
    """Passes any response that holds the answer. It is weak on purpose: listing many answers beats it."""

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade:
        return Grade(float(problem.answer in response.text))
