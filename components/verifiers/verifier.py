"""The interface of a verifier."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.core.rows import Row


@dataclass(frozen=True)
class Limits:
    seconds: float = 10.0
    memory_mb: int = 512
    sandbox: bool = True


class Verifier(ABC):
    version = "1"
    """Changes whenever a verdict can: it is part of every arm's and evaluation's identity."""
    needs_answer = True
    reads_tokens = False
    runs_programs = False
    """If true, it enforces its own time limit, and its sandbox is tried before any work starts."""

    @abstractmethod
    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        """Grade a response. This runs in a process that is killed if it takes too long."""

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade | None:
        """Return the grade if it can be had at once, with no risk of a hang, and otherwise None."""
        return None

    def complete(self, read: Iterable[tuple[Problem, Row]]) -> Iterator[Problem]:
        """Add to each problem what this verifier needs from its row."""
        return (problem for problem, _ in read)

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
