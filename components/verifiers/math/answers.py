"""The `math` verifier."""

import re
from functools import lru_cache

from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.verifiers.markup import final_gold
from rlscale.components.verifiers.math.equivalence import parses, same_answer, same_number
from rlscale.components.verifiers.math.extract import final_answer, stated_solutions
from rlscale.components.verifiers.math.notation import (
    LONGEST_ANSWER,
    plain_number,
    read_quantity,
    rounded_gold,
    squeezed,
    tidy,
    with_decimal_point,
)
from rlscale.components.verifiers.verifier import Limits, Verifier

_LONGEST_PARSED_AT_PREP = 400
# "None", "undefined" and "no solution" are real answers, and are not listed.
_PLACEHOLDER = re.compile(
    r"(?:\\text\{|[\s$<(\[])*(?:proof|proved|proven|q\.?e\.?d|not[ _-]?(?:found|provided|given|available)|n/a|nan|null"
    r"|no[ _]answer|unknown|missing|todo|tbd|see (?:the )?(?:solution|proof|below|above)|\?+|-+)[\s$>)\]}.]*",
    re.IGNORECASE,
)
_TESTS = re.compile(
    r"""\[?\s*\{\s*["'](?:inputs?|outputs?|fn_name|functional|pytest|assert_case|import_prefix|test_code)["']"""
)


class Math(Verifier):
    version = "3"
    former_versions = ("2", "1")

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade | None:
        gold, answer = _gold_and_answer(problem, response)
        if not answer:
            return Grade(0.0)
        if answer.isdecimal() and gold.isdecimal():
            return Grade(float(int(answer) == int(gold)), str(int(answer)))
        same = squeezed(gold) == squeezed(answer) or same_number(gold=gold, answer=answer)
        return None if same is None else Grade(float(same), _standard_form(answer))

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        if quick := self.quick_grade(problem=problem, response=response):
            return quick
        gold, answer = _gold_and_answer(problem, response)
        return Grade(float(same_answer(gold=gold, answer=answer)), _standard_form(answer))

    def references(self, problem: Problem) -> list[str]:
        return stated_solutions(problem) or [f"\\boxed{{{problem.answer}}}"]

    def fault(self, problem: Problem) -> str | None:
        gold = final_gold(problem.answer)
        if _TESTS.match(gold):
            return "a program's tests as its answer, which need the code verifier"
        if len(gold) > LONGEST_ANSWER:
            return f"an answer of over {LONGEST_ANSWER} characters"
        if _PLACEHOLDER.fullmatch(gold):
            return 'a placeholder such as "proof" or "notfound" as its answer'
        return super().fault(problem)

    def doubt(self, problem: Problem) -> str | None:
        if not _gold_parses(problem.answer):
            return "an answer that does not parse, so only its exact text matches"
        return rounded_gold(problem.answer)

    def get_ready(self, limits: Limits) -> None:
        same_answer(gold="x + 1", answer="1 + x")


def _gold_and_answer(problem: Problem, response: Response) -> tuple[str, str]:
    written = final_answer(response) or ""
    gold, answer = tidy(final_gold(problem.answer)), tidy(written) if len(written) <= LONGEST_ANSWER else ""
    # Alone, 2,5 may be a list. It is a decimal if the other side is one number.
    if "," not in gold and plain_number(read_quantity(gold).value) is not None and not _is_whole(gold, answer):
        answer = with_decimal_point(answer)
    elif "," not in answer and plain_number(read_quantity(answer).value) is not None and not _is_whole(answer, gold):
        gold = with_decimal_point(gold)
    return gold, answer


def _is_whole(number: str, other: str) -> bool:
    """Say whether the other side could be a list that holds this whole number, as 2,0 holds 2."""
    return number.lstrip("-").isdecimal() and other.endswith(",0")


def _standard_form(answer: str) -> str:
    quantity = read_quantity(answer)
    number = plain_number(quantity.value)
    return squeezed(answer) if number is None else str(number * quantity.scale)


@lru_cache(maxsize=100_000)
def _gold_parses(gold: str) -> bool:
    return gold.isdigit() or (len(gold) <= _LONGEST_PARSED_AT_PREP and parses(tidy(gold)))
