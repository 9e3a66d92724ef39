"""The `code` verifiers."""

import json
import re
import textwrap
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace

from rlscale.components.environments.code.judge import PASSED
from rlscale.components.environments.code.sandbox import require_sandbox, run_program
from rlscale.components.environments.code.tasks import Task, read_task
from rlscale.components.environments.problem import Grade, Problem, Response
from rlscale.components.environments.thinking import after_thinking
from rlscale.components.environments.verifier import Limits, Row, Verifier
from rlscale.components.tables.rows import by_key

_FENCE = re.compile(r"^[ \t]*```[ \t]*(\w*)[ \t]*$|```(python3?|py)[ \t]*$", re.MULTILINE)
_PYTHON = ("", "python", "python3", "py")
_TIMEOUT = Grade(0.0, failure="timeout")


class Code(Verifier):
    needs_answer = False
    runs_programs = True

    def __init__(self, *, visible_only: bool = False) -> None:
        self._visible_only = visible_only

    def complete(self, read: Iterable[tuple[Problem, Row]]) -> Iterator[Problem]:
        for problem, row in read:
            task = read_task(row := by_key(row))
            if task is None:
                yield problem
                continue
            question = problem.question and _question(problem.question, task)
            yield Problem(question, "", problem.history, json.dumps(asdict(task)), _trace(row, task))

    def fault(self, problem: Problem) -> str | None:
        return None if "tests" in problem.facts else "no tests that can be run"

    def get_ready(self, limits: Limits) -> None:
        require_sandbox(limits)

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade | None:
        return None if (after_thinking(response.text) or "").strip() else Grade(0.0)

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        task = Task(**problem.facts)
        sources = _sources(after_thinking(response.text) or "", task)
        tests = task.visible if self._visible_only else task.tests
        if not task.names:
            return _grade_script(sources, tests, limits)
        given = json.dumps({"setup": task.setup, "names": task.names, "tests": tests})
        outcome = run_program(sources, given, limits, as_script=False)
        return _TIMEOUT if outcome.timed_out else Grade(float(outcome.output == PASSED))


def _grade_script(sources: list[str], cases: list[list[str]], limits: Limits) -> Grade:
    deadline = time.monotonic() + limits.seconds
    for given, expected in cases:
        left = deadline - time.monotonic()
        if left <= 0 or (run := run_program(sources, given, replace(limits, seconds=left), as_script=True)).timed_out:
            return _TIMEOUT
        if not run.clean_exit or _lines(run.output.decode(errors="replace")) != _lines(expected):
            return Grade(0.0)
    return Grade(1.0)


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().splitlines()]


def _question(text: str, task: Task) -> str:
    if task.stub:
        return f"Complete this Python function.\n\n```python\n{task.stub.lstrip()}```"
    if task.names:
        return f"{text}\n\nYour code should pass:\n\n```python\n{chr(10).join(task.visible)}\n```"
    return text


def _trace(row: Row, task: Task) -> str:
    solution = row.get("canonical_solution" if task.stub else "code")
    return f"```python\n{(task.stub + solution).strip()}\n```" if isinstance(solution, str) else ""


def _sources(text: str, task: Task) -> list[str]:
    """The last block that defines what the tests need; blocks after it are usually examples."""
    text = text.replace("\r\n", "\n")
    blocks = _blocks(text)
    defines = re.compile(rf"^[ \t]*(?:def|class) (?:{'|'.join(map(re.escape, task.names))})\b", re.MULTILINE)
    code = ([block for block in blocks if defines.search(block)] or blocks)[-1]
    if not task.stub:
        return [textwrap.dedent(code)]
    return [task.stub, textwrap.dedent(code)] if defines.search(code) else [task.stub + code]


def _blocks(text: str) -> list[str]:
    fences = list(_FENCE.finditer(text))
    if len(fences) == 1 and not any(fences[0].groups()):
        # The response closes a block that the prompt opened.
        return [text[: fences[0].start()] if text[: fences[0].start()].strip() else text[fences[0].end() :]]
    ends = [fence.start() for fence in fences[1::2]] + [len(text)]
    blocks = [
        text[opening.end() : end]
        for opening, end in zip(fences[::2], ends, strict=False)
        if (opening[1] or "").lower() in _PYTHON
    ]
    return blocks or [text]
