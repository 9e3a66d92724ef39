"""The `puzzle` verifier, for reasoning-gym's tasks."""

import ast
import dataclasses
import json
import re
from functools import lru_cache
from importlib.metadata import version
from typing import Any

from rlscale.components.core.errors import UserError, first_line, suggest
from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.verifiers.markup import after_thinking, last_box
from rlscale.components.verifiers.verifier import Limits, Verifier

PUZZLE_PREFIX = "puzzle:"
# reasoning-gym 0.1.25 passes these tasks' answers to eval, or to sympy's parser, which calls it.
_EVALUATED = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
_PARSED_BY_SYMPY = {
    "countdown",
    "intermediate_integration",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
}
_SAFE_NAME = re.compile(r"[A-Za-z]|a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|Abs|pi")


@lru_cache(maxsize=64)
def puzzle_dataset(task: str, options: str) -> Any:
    from reasoning_gym.factory import DATASETS, create_dataset

    tasks = sorted(set(DATASETS) - {"composite"})
    if task not in tasks:
        raise UserError(f"reasoning-gym has no task '{task}'. {suggest(task, tasks)}")
    known = [field.name for field in dataclasses.fields(DATASETS[task][1])]
    settings = json.loads(options)
    if unknown := [name for name in settings if name not in known]:
        raise UserError(f"The puzzle '{task}' has no option '{unknown[0]}'. {suggest(unknown[0], known)}")
    try:
        return create_dataset(task, **settings)
    except (AssertionError, TypeError, ValueError) as error:
        raise UserError(f"In the options of the puzzle '{task}': {first_line(error)}. Correct them.") from error


class Puzzle(Verifier):
    needs = frozenset()

    def __init__(self) -> None:
        library = f"reasoning-gym {version('reasoning-gym')}"
        self.version, self.former_versions = f"2, {library}", (f"1, {library}",)

    def fault(self, problem: Problem) -> str | None:
        if "entry" not in problem.facts:
            return f"no puzzle to check against, which only a {PUZZLE_PREFIX} source gives"
        is_refused = problem.answer and not _solves(problem, problem.answer)
        return "an answer that its own check refuses" if is_refused else None

    def references(self, problem: Problem) -> list[str]:
        return [f"<answer>{problem.answer}</answer>"] if problem.answer else []

    def get_ready(self, limits: Limits) -> None:
        import reasoning_gym  # noqa: F401

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        answer = _final_answer(response)
        return Grade(float(bool(answer) and _solves(problem, answer)), answer or None)


def _final_answer(response: Response) -> str:
    text = after_thinking(response.text) or ""
    if "<answer>" in text:
        answer, closed, _ = text.rpartition("<answer>")[2].partition("</answer>")
        return answer.strip() if closed else ""
    return (last_box(text) or text).strip()


def _solves(problem: Problem, answer: str) -> bool:
    """Say whether an answer earns full marks. Most tasks give partial credit to any text that contains the answer."""
    facts = problem.facts
    if answer != problem.answer and not _safe(facts["task"], answer):
        return False
    dataset = puzzle_dataset(facts["task"], json.dumps({**facts["options"], "seed": 0, "size": 1}))

    def full_marks(text: str) -> bool:
        try:
            return bool(dataset.score_answer(text, ast.literal_eval(facts["entry"])) >= 1)
        except (ValueError, IndexError, KeyError):
            # How some tasks meet a malformed answer. Data prep has seen the check work on the gold.
            return False

    # game_of_life_halting accepts any text at all.
    return full_marks(answer) and (answer.casefold() == problem.answer.casefold() or not full_marks("no_answer"))


def _safe(task: str, answer: str) -> bool:
    if task in _PARSED_BY_SYMPY:
        plain = re.fullmatch(r"[A-Za-z\d\s+\-*/^().]*", answer, re.ASCII) and not re.search(r"\.\s*[A-Za-z]", answer)
        return bool(plain) and all(_SAFE_NAME.fullmatch(name) for name in re.findall(r"[A-Za-z]\w*", answer))
    if task in _EVALUATED:
        try:
            tree = ast.parse(answer, mode="eval")
        except (SyntaxError, ValueError, RecursionError):
            return True
        return not any(isinstance(node, ast.Call | ast.Attribute) for node in ast.walk(tree))
    return True
