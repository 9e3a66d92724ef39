"""What every judge has in common as a verifier, and what it is shown of a sample."""

import json
from dataclasses import dataclass
from typing import Any

from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.verifiers.markup import after_thinking
from rlscale.components.verifiers.verifier import Limits, Verifier


class Judged(Verifier):
    """A judge as the readers of data know it. It takes a gold where a row has one, and needs none."""

    needs = frozenset({"row"})

    def references(self, problem: Problem) -> list[str]:
        if problem.worked_solutions:
            return problem.worked_solutions[:1]
        return [problem.answer] if problem.answer else []

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        raise ValueError("a judge works only inside a study, whose grading.judges describes it")


@dataclass(frozen=True)
class Case:
    """A sample as a judge sees it, which is without the model's thinking."""

    history: list[dict[str, str]]
    question: str
    gold: str
    tool_use: list[dict[str, Any]]
    answer: str

    @classmethod
    def of(cls, problem: Problem, response: Response) -> "Case":
        turns = json.loads(response.conversation or "[]")
        shown = [text for text in problem.prompt_columns.values() if text not in problem.question]
        return cls(
            history=json.loads(problem.history or "[]"),
            question="\n".join([*shown, problem.question]) + response.observation,
            gold=problem.answer,
            tool_use=[
                {name: each for name, each in turn.items() if name != "reasoning_content"}
                for turn in turns
                if turn["role"] == "tool" or "tool_calls" in turn
            ],
            answer=(after_thinking(response.text) or "").strip(),
        )


@dataclass(frozen=True)
class Ruling:
    """What came of asking a judge once or several times. Without a reward, `reason` says what went wrong."""

    reward: float | None
    reason: str = ""
    calls: int = 1
    input_tokens: int = 0
    output_tokens: int = 0
    estimated_calls: int = 0
    """The calls whose tokens the endpoint did not report."""
    model: str = ""
    """What the endpoint called the model that gave the verdict."""
