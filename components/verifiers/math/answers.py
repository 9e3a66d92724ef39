"""The `math` verifier."""

from functools import lru_cache

from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.verifiers.math.equivalence import parses, same_answer, same_number
from rlscale.components.verifiers.math.extract import final_answer
from rlscale.components.verifiers.math.notation import LONGEST_ANSWER, plain_number, squeezed, tidy
from rlscale.components.verifiers.math.quantity import read_quantity
from rlscale.components.verifiers.verifier import Limits, Verifier

_LONGEST_PARSED_AT_PREP = 400


class Math(Verifier):
    def quick_grade(self, *, problem: Problem, response: Response) -> Grade | None:
        answer, gold = _answer(response), tidy(problem.answer)
        if not answer:
            return Grade(0.0)
        if answer.isdecimal() and gold.isdecimal():
            return Grade(float(int(answer) == int(gold)), str(int(answer)))
        same = squeezed(gold) == squeezed(answer) or same_number(gold=gold, answer=answer)
        return None if same is None else Grade(float(same), _standard_form(answer))

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        if quick := self.quick_grade(problem=problem, response=response):
            return quick
        answer = _answer(response)
        return Grade(float(same_answer(gold=tidy(problem.answer), answer=answer)), _standard_form(answer))

    def fault(self, problem: Problem) -> str | None:
        if len(problem.answer) > LONGEST_ANSWER:
            return f"an answer of over {LONGEST_ANSWER} characters"
        return super().fault(problem)

    def doubt(self, problem: Problem) -> str | None:
        return None if _gold_parses(problem.answer) else "an answer that does not parse, so only its exact text matches"

    def get_ready(self, limits: Limits) -> None:
        same_answer(gold="x + 1", answer="1 + x")


def _answer(response: Response) -> str:
    written = final_answer(response) or ""
    return tidy(written) if len(written) <= LONGEST_ANSWER else ""


def _standard_form(answer: str) -> str:
    quantity = read_quantity(answer)
    number = plain_number(quantity.value)
    return squeezed(answer) if number is None else str(number * quantity.scale)


@lru_cache(maxsize=100_000)
def _gold_parses(gold: str) -> bool:
    return gold.isdigit() or (len(gold) <= _LONGEST_PARSED_AT_PREP and parses(tidy(gold)))
