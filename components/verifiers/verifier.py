"""The interface of a verifier."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rlscale.components.core.problem import Answered, Grade, Problem, Progress, Response
from rlscale.components.verifiers.markup import final_gold

Need = Literal["answer", "final answer", "choices", "tests", "row", "raw gold", "state", "conversation"]
"""What a verifier wants read from each row. "answer" is the gold whole; "final answer" is what a solution ends in.

An environment with tools adds "conversation", for traces of many turns, and one with a reset adds "state".
"""


@dataclass(frozen=True)
class Limits:
    seconds: float = 10.0
    memory_mb: int = 512
    sandbox: bool = True


def marked_answers(solutions: Sequence[str]) -> list[str]:
    return [final for text in solutions if (final := final_gold(text)) != text]


class Verifier(ABC):
    version = "1"
    """Changes whenever a verdict can: it is part of every arm's and evaluation's identity."""
    former_versions: tuple[str, ...] = ()
    """Its released versions, newest first. Arms that have one go on if the fixes since change no stored reward."""
    needs: frozenset[Need] = frozenset({"final answer"})
    takes_batches = False
    """If true, it is given a whole batch at once, with the tokens."""
    asks_for_tokens = False
    knows_answers = True
    """False for one that sees no gold, such as a reward for brevity, which may rightly favour an empty answer."""
    reads_environment = False
    """If true, and an episode has an environment, it grades in the process that holds that, with `grade_episode`."""
    runs_programs = False
    """If true, it enforces its own time limit, and its sandbox is tried before any work starts."""

    @property
    def needs_answer(self) -> bool:
        return bool(self.needs & {"answer", "final answer", "choices"})

    @abstractmethod
    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        """Grade a response. This runs in a process that is killed if it takes too long."""

    def grade_batch(self, batch: Sequence[Answered], progress: Progress, limits: Limits) -> list[Grade]:
        return [self.grade(problem=problem, response=response, limits=limits) for problem, response in batch]

    def grade_episode(self, environment: Any, problem: Problem, response: Response, progress: Progress) -> Grade:
        """Grade an episode from the state in which it left its environment."""
        raise NotImplementedError

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade | None:
        """Return the grade if it can be had at once, with no risk of a hang, and otherwise None."""
        return None

    def references(self, problem: Problem) -> list[str]:
        """Return responses made from the problem's own solution or gold, of which one should be correct."""
        gold = [problem.answer] if problem.answer else []
        return marked_answers(problem.solutions) or gold

    def blank(self, problem: Problem) -> str:
        """Return a response that answers nothing."""
        return ""

    def fault(self, problem: Problem) -> str | None:
        """Return the reason why a problem must be dropped, if there is one."""
        return "no answer" if self.needs_answer and not problem.answer else None

    def doubt(self, problem: Problem) -> str | None:
        """Return a reason for the user to look at a problem that is kept, if there is one."""
        return None

    def chance(self, problem: Problem) -> float:
        """Return the score of a blind guess."""
        return 0.0

    def get_ready(self, limits: Limits) -> None:  # noqa: B027
        """Do slow imports, and refuse if this machine cannot grade."""


class QuickVerifier(Verifier):
    """A verifier that always answers at once, and so needs no process of its own."""

    @abstractmethod
    def quick_grade(self, *, problem: Problem, response: Response) -> Grade: ...

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        return self.quick_grade(problem=problem, response=response)
