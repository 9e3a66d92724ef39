"""The `code` verifiers: finding the program that a response commits to among its code blocks, and grading it."""

import ast
import json
import math
import re
import textwrap
import time
from dataclasses import dataclass, replace
from functools import cached_property

from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.verifiers.code.judge import BROKEN, PASSED, TOLERANCE
from rlscale.components.verifiers.code.python_tests import (
    DEFINITIONS,
    Task,
    bound_names,
    for_the_judge,
    free_names,
    parse,
)
from rlscale.components.verifiers.code.sandbox import require_sandbox, run_program
from rlscale.components.verifiers.markup import after_thinking
from rlscale.components.verifiers.verifier import Limits, Verifier

_TIMEOUT = Grade(0.0, failure="timeout")
_OTHER_LINE_END = re.compile(r"\r+\n?")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_DECIMAL = re.compile(r"(?<!\S)[-+]?(?:\d*\.\d+(?:[eE][-+]?\d+)?|\d[eE]-\d+)(?!\S)", re.ASCII)

_OPENING = re.compile(r"(?P<before>[^`]*?)(?P<fence>`{3,}|~{3,})[ \t]*(?P<info>[^`]*)")
_ON_ONE_LINE = re.compile(r"```(python3?|py)[ \t]+([^`\n]+)```")
_ANSWER_TAG = re.compile(r"<answer>|</answer>")
_PYTHON = re.compile(r"[{.]*(?:i?python[\d.]*|py3?|pypy3?)(?![\w+-])|[\w/-]+\.py\b|title=|$", re.IGNORECASE)
_READS = re.compile(r"\binput\b|stdin|\bopen\(0|fileinput|\bread\(0|/fd/0")
_WRITES = re.compile(r"\bprint\b|stdout|\bopen\(1|\bwrite\(")
_DECLARATIONS = (*DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)
_MOST_BLOCKS = 40


class Code(Verifier):
    version = "3"
    former_versions = ("2", "1")
    needs = frozenset({"tests"})
    runs_programs = True

    def __init__(self, *, visible_only: bool = False) -> None:
        self._visible_only = visible_only

    def fault(self, problem: Problem) -> str | None:
        facts = problem.facts
        return None if "tests" in facts else str(facts.get("unusable", "no tests that can be run"))

    def references(self, problem: Problem) -> list[str]:
        return [text for text in problem.solutions if any(block.acts or block.declarations for block in _blocks(text))]

    def blank(self, problem: Problem) -> str:
        task = Task.of(problem.facts)
        names = [task.function] if task.function else task.names
        return "".join(f"def {name}(*arguments, **options): pass\n" for name in names) or "pass"

    def get_ready(self, limits: Limits) -> None:
        require_sandbox(limits)

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade | None:
        return None if (after_thinking(response.text) or "").strip() else Grade(0.0)

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        task = Task.of(problem.facts)
        sources = program_in(after_thinking(response.text) or "", task)
        tests = task.visible if self._visible_only else task.tests
        if task.function:
            given = {"function": task.function, "cases": tests}
        elif task.names:
            given = for_the_judge(tuple(task.setup), tuple(tests), tuple(task.names))
        else:
            return _grade_script(sources, tests, limits)
        outcome = run_program(sources, json.dumps(given), limits, as_script=False, deep_recursion=True)
        if outcome.output.startswith(BROKEN):
            cause = outcome.output.removeprefix(BROKEN).decode(errors="replace")[:300]
            return Grade(0.0, failure="error", cause=f"the tests themselves failed ({cause})")
        return _TIMEOUT if outcome.timed_out else Grade(float(outcome.output == PASSED))


def _grade_script(sources: list[str], cases: list[list[str]], limits: Limits) -> Grade:
    is_real_valued = any(_DECIMAL.search(expected) for _, expected in cases if "." in expected or "-" in expected)
    deadline = time.monotonic() + limits.seconds
    for given, expected in cases:
        if (left := deadline - time.monotonic()) <= 0:
            return _TIMEOUT
        stdin = _OTHER_LINE_END.sub("\n", given)
        run = run_program(sources, stdin, replace(limits, seconds=left), as_script=True, deep_recursion=True)
        if run.timed_out:
            return _TIMEOUT
        if not (run.clean_exit and same_output(run.output.decode(errors="replace"), expected, is_real_valued)):
            return Grade(0.0)
    return Grade(1.0)


def same_output(output: str, expected: str, is_real_valued: bool) -> bool:
    """Compare line by line, without trailing space. Where a task's outputs have decimals, those need only be close."""
    ours, theirs = ([line.rstrip() for line in text.rstrip().splitlines()] for text in (output, expected))
    if ours == theirs or not is_real_valued:
        return ours == theirs
    words, wanted = (re.split(r"(\s+)", "\n".join(lines)) for lines in (ours, theirs))
    return len(words) == len(wanted) and all(a == b or _close(a, b) for a, b in zip(words, wanted, strict=True))


def _close(word: str, wanted: str) -> bool:
    if not (_NUMBER.fullmatch(word) and _NUMBER.fullmatch(wanted)):
        return False
    if wanted.lstrip("+-").isdecimal():
        # A whole number among decimals may be a count, so only its own value matches it, or a float's nearest.
        return not word.lstrip("+-").isdecimal() and len(wanted) < 16 and abs(float(word) - int(wanted)) <= TOLERANCE
    expected = float(wanted)
    return math.isfinite(expected) and math.isclose(float(word), expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


@dataclass(frozen=True)
class Block:
    code: str
    is_tagged: bool = False

    @cached_property
    def statements(self) -> list[ast.stmt]:
        try:
            return parse(textwrap.dedent(self.code)).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return []

    @cached_property
    def needs(self) -> set[str]:
        return free_names([node for statement in self.statements for node in ast.walk(statement)])

    @cached_property
    def declarations(self) -> dict[str, ast.stmt]:
        return {
            name: statement
            for statement in self.statements
            if isinstance(statement, _DECLARATIONS)
            for name in ([statement.name] if isinstance(statement, DEFINITIONS) else bound_names(ast.walk(statement)))
        }

    @property
    def acts(self) -> bool:
        """Say whether it calls anything outside its declarations, as a program does and sample data does not."""
        active = (each for each in self.statements if not isinstance(each, _DECLARATIONS))
        return any(isinstance(node, ast.Call) for each in active for node in ast.walk(each))


def program_in(text: str, task: Task) -> list[str]:
    """Return the sources to run: the last block that is a program, after what it needs from the other blocks."""
    blocks = _blocks(text.replace("\r\n", "\n"))[-_MOST_BLOCKS:]
    wanted = [task.function] if task.function else task.names
    defines = re.compile(rf"^[ \t]*(?:async )?(?:def|class) (?:{'|'.join(map(re.escape, wanted))})\b", re.MULTILINE)
    if wanted:
        # The blocks after the one that defines a function are usually examples of its use.
        defining = [block for block in blocks if defines.search(block.code)]
        code = (block for block in blocks if block.is_tagged or block.acts or re.search(r"\breturn\b", block.code))
        main = (defining or list(code) or blocks)[-1]
    else:
        main = _script(blocks)
    others = [block for block in blocks if block is not main]
    if task.stub and not defines.search(main.code):
        whole = Block(task.stub + main.code)
        return [_helpers(whole, others, []), whole.code]
    return [task.prefix, task.stub, _helpers(main, others, task.names), textwrap.dedent(main.code)]


def _script(blocks: list[Block]) -> Block:
    """Pick the last program. Sample data is none, and nor is an excerpt of the program before it, or an example."""
    chosen, is_whole = blocks[-1], False
    declared: set[str] = set()
    for block in blocks:
        reads, writes = _READS.search(block.code), _WRITES.search(block.code)
        leans_on_others = bool(block.needs & declared)
        is_broken_program = block.is_tagged and not block.statements and (reads or writes) and ">>>" not in block.code
        is_program = block.acts and (reads or (not is_whole if leans_on_others else writes))
        if is_program or is_broken_program or (reads and writes and block.statements):
            chosen, is_whole = block, bool(block.acts and reads)
        declared |= block.declarations.keys()
    return chosen


def _helpers(main: Block, others: list[Block], names: list[str]) -> str:
    """Gather the latest declaration, in other blocks, of each name that the program needs and lacks."""
    if not others:
        return ""
    declared = {name: statement for block in others for name, statement in block.declarations.items()}
    own, waiting, taken = main.declarations.keys(), [*main.needs, *names, "*"], []
    while waiting:
        if (name := waiting.pop()) not in own and (statement := declared.pop(name, None)):
            taken.append(statement)
            waiting += free_names(list(ast.walk(statement)))
    return "\n".join(ast.unparse(each) for block in others for each in block.statements if each in taken)


def _blocks(text: str) -> list[Block]:
    """Return the blocks that may be Python. A response with none is taken to be code as it stands."""
    text = _ON_ONE_LINE.sub(r"\n```\1\n\2\n```\n", text)
    if "```" in text:
        text = re.sub(rf"(?<=```)[ \t]*(?:{_ANSWER_TAG.pattern})|(?:{_ANSWER_TAG.pattern})[ \t]*(?=```)", "\n", text)
    elif tagged := re.search(r"<answer>(.*)</answer>\s*$", text, re.DOTALL):
        text = tagged[1]
    if text.count("```") == 1 and (lone := re.search(r"^[ \t]*```[ \t]*$", text, re.MULTILINE)):
        # The response closes a block that the prompt opened, or opens one and is cut off.
        return [Block(text[: lone.start()] if text[: lone.start()].strip() else text[lone.end() :])]
    found: list[tuple[str, list[str]]] = []
    fence = ""
    for line in text.split("\n"):
        mark = _OPENING.fullmatch(line.rstrip()) if "```" in line or "~~~" in line else None
        if not fence:
            if mark and (not mark["before"].strip() or mark["fence"][0] == "`"):
                fence = mark["fence"]
                found.append((mark["info"], []))
        elif mark and mark["fence"].startswith(fence) and not mark["info"] and "#" not in mark["before"]:
            found[-1][1].append(mark["before"])
            fence = ""
        elif mark and mark["fence"] == fence and not mark["before"].strip():
            # A language opens the next block, though this one was never closed. Other words are prose after it.
            if mark["info"].isalnum():
                found.append((mark["info"], []))
            else:
                fence = ""
        else:
            found[-1][1].append(line)
    python = [Block("\n".join(["", *lines, ""]), bool(info)) for info, lines in found if _PYTHON.match(info)]
    return python or [Block(text)]
