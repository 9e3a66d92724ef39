"""Turning rows into problems. Every reader that the verifiers need looks at each row, and adds what it knows."""

import json
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from rlscale.components.core.chats import messages_in, worked_turns
from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.problem import Problem
from rlscale.components.core.records import Reading
from rlscale.components.core.rows import Row, column_key, text_of
from rlscale.components.core.settings.schema import Columns
from rlscale.components.core.settings.template import placeholders
from rlscale.components.data.readers import choices, code
from rlscale.components.data.readers.columns import (
    ANSWERS,
    QUESTIONS,
    Cells,
    Draft,
    Layout,
    choose_layout,
    column_names,
)
from rlscale.components.verifiers.code.python_tests import UnusableTests
from rlscale.components.verifiers.markup import final_gold
from rlscale.components.verifiers.verifier import Need, Verifier

Reader = Callable[[Cells, Draft], None]
CHOICE_READERS: tuple[Reader, ...] = (choices.mmlu, choices.gpqa)
CODE_READERS: tuple[Reader, ...] = (code.humaneval, code.mbpp, code.code_contests, code.apps, code.verl, code.nemo_gym)
_ROWS_TO_SEE_COLUMNS = 100
_MOST_DIGITS = 100_000
_TOTAL = re.compile(r"(?:(?:grand )?totals?|sum|average|mean|summe|gesamt|итого|合计|总计|合計) ?:?", re.IGNORECASE)
_AMOUNT = re.compile(r"\W*\d[\d\W]*(?:E[-+]\d+)?")
_TEST_LIKE = re.compile(r"test|assert|checker|(?:^|_)(?:cases|inputs?|outputs?|stdin|stdout|examples)(?:_|$)")


class RowReader:
    """Reads one data set for its verifiers, of which the first decides what is correct, and for its prompt."""

    def __init__(
        self,
        verifiers: Sequence[Verifier],
        columns: Columns | None = None,
        prompt: str = "{question}",
        needs: Collection[Need] = (),
    ) -> None:
        self._verifiers, self._columns, self._prompt = verifiers, columns or Columns(), prompt
        self._needs = {need for verifier in verifiers for need in verifier.needs} | {*needs}
        self._layout = Layout("", "")
        self._present: list[str] = []
        self._shown: dict[str, str] = {}
        self._used: dict[str, None] = {}
        self._readers: dict[str, None] = {}

    @property
    def needs_answer(self) -> bool:
        return any(verifier.needs_answer for verifier in self._verifiers)

    def data_set(self, rows: Iterable[Row], origin: str) -> Iterator[Problem]:
        """Yield a problem for each row. A question or answer that is absent, or is not text, comes back empty."""
        rows = iter(rows)
        if not (first := list(islice(rows, _ROWS_TO_SEE_COLUMNS))):
            raise UserError(f"{origin} has no rows. Choose a data set with problems in it.")
        self._present = list(dict.fromkeys(name for row in first for name in column_names(row, with_mappings=True)))
        self._layout = layout = choose_layout(
            first,
            self._columns,
            origin,
            needs_question="{question}" in self._prompt and "state" not in self._needs,
            needs_answer=self.needs_answer,
            any_gold="row" in self._needs,
        )
        self._shown = self._prompt_columns(origin)
        return _without_totals(self._problems((row, layout) for row in chain(first, rows)))

    def each_row(self, rows: Iterable[Row]) -> Iterator[Problem]:
        """Yield a problem for each of some rows that need not have the same columns, nor a question."""

        def first(row: Row, names: Sequence[str]) -> str:
            return next((name for name in names if Cells(row).peek(name) is not None), "")

        return self._problems((row, Layout(first(row, QUESTIONS), first(row, ("gold", *ANSWERS)))) for row in rows)

    def generated(self, problems: Iterable[Problem]) -> Iterator[Problem]:
        """Give generated problems, which have no rows, what the verifiers need."""
        details = json.dumps({"row": {}}) if "row" in self._needs else ""
        return (replace(each, details=each.details or details) for each in problems)

    def reading(self) -> Reading:
        """Say how the rows that have been read so far were understood."""
        used = {column_key(name.partition(".")[0]) for name in self._used}
        unused = [name for name in self._present if "." not in name and column_key(name) not in used]
        like_tests = [name for name in unused if _TEST_LIKE.search(column_key(name))]
        return Reading(
            readers=list(self._readers),
            question=self._layout.question if self._layout.question in self._used else "",
            answer=self._layout.answer if self._layout.answer in self._used else "",
            used=list(self._used),
            ignored_tests=[] if "row" in self._needs else like_tests,
            in_prompt=list(self._shown),
            columns=self._present[:200],
        )

    def _prompt_columns(self, origin: str) -> dict[str, str]:
        """Match the prompt's placeholders to columns. The gold is shown only if it is asked for as {row.NAME}."""
        by_key, layout, shown = {column_key(name): name for name in self._present}, self._layout, {}
        is_whole_prompt = "{question}" not in self._prompt
        # Countdown's `target` is both the gold and part of the question.
        secret = {layout.answer, layout.trace} - ({"target"} if is_whole_prompt or "row" in self._needs else set())
        for name in placeholders(self._prompt):
            column = by_key.get(column_key(name.removeprefix("row.")))
            if name != "question" and column and (name.startswith("row.") or column not in secret):
                shown[name] = column
            elif name.startswith("row.") or (is_whole_prompt and not column):
                raise UserError(
                    f"The prompt has {{{name}}}, but {origin} has no such column. "
                    f"{suggest(name.removeprefix('row.'), self._present)}"
                )
        if is_whole_prompt and not shown:
            raise UserError(f"The prompt shows nothing of {origin} but its answer. Put {{question}} in it.")
        return shown

    def _problems(self, rows: Iterable[tuple[Row, Layout]]) -> Iterator[Problem]:
        read: Iterable[tuple[Cells, Draft, Layout]] = (
            (cells := Cells(row), self._draft(cells, layout), layout) for row, layout in rows
        )
        if "choices" in self._needs:
            read = list(read)
            choices.list_choices([draft for _, draft, _ in read])
        return (self._problem(*each) for each in read)

    def _draft(self, cells: Cells, layout: Layout) -> Draft:
        wants_gold = bool(self._needs - {"tests"})
        asked = cells.take(layout.question)
        draft = Draft(question=text_of(asked), gold=cells.take(layout.answer) if wants_gold else None)
        if layout.answer.startswith("reward_model"):
            self._readers["verl"] = None
        if messages := messages_in(asked):
            self._readers["chat"] = None
            _read_chat(messages, cells, draft, has_gold=bool(layout.answer))
        if wants_gold:
            written, worked = text_of(draft.gold), text_of(cells.take(layout.trace))
            if worked and layout.trace != layout.answer:
                draft.solutions.append(worked)
            if usual := text_of(cells.peek(layout.passed_over)):
                draft.solutions.append(usual if final_gold(usual) != usual or " " in usual else f"\\boxed{{{usual}}}")
            worked = worked or draft.trace or written
            draft.trace = "" if worked == final_gold(written) and not self._columns.trace else worked
        if "choices" in self._needs:
            self._run(CHOICE_READERS, cells, draft)
        return draft

    def _run(self, readers: Sequence[Reader], cells: Cells, draft: Draft) -> None:
        for reader in readers:
            before = len(draft.tests) + len(draft.visible_tests) + len(draft.choices)
            reader(cells, draft)
            if len(draft.tests) + len(draft.visible_tests) + len(draft.choices) > before:
                self._readers[reader.__name__] = None

    def _problem(self, cells: Cells, draft: Draft, layout: Layout) -> Problem:
        facts: dict[str, Any] = {"choices": draft.choices} if draft.choices else {}
        answer = text_of(draft.gold)
        if "tests" in self._needs:
            facts |= self._task(cells, draft, is_chat=bool(messages_in(cells.peek(layout.question))))
        if "row" in self._needs:
            gold = cells.peek(layout.answer) if layout.answer else draft.gold
            is_plain = gold == answer or (isinstance(gold, int | float) and "raw gold" not in self._needs)
            facts |= {"row": cells.row} | ({} if is_plain or gold is None else {"gold": gold})
            if isinstance(draft.gold, list | dict) and not (answer or self.needs_answer):
                answer = json.dumps(gold, default=str)
        if "conversation" in self._needs and (turns := worked_turns(cells.take(layout.trace))):
            facts["conversation"], draft.trace = turns, turns[-1]["content"] or "..."
        if self._needs & {"final answer", "choices"} and "answer" not in self._verifiers[0].needs:
            answer = final_gold(answer)
        shown = {
            name: draft.question if column == layout.question else _cell_text(cells.take(column))
            for name, column in self._shown.items()
        }
        is_whole = all(cells.peek(column) is not None for column in self._shown.values())
        question = draft.question if layout.question else "\n".join(shown.values())
        self._used |= dict.fromkeys(cells.used)
        return Problem(
            question if is_whole else "",
            answer,
            history=json.dumps(draft.history) if draft.history else "",
            details=json.dumps(facts, default=str) if facts else "",
            trace=draft.trace,
            context=json.dumps({"columns": shown}) if shown else "",
            solutions=tuple(draft.solutions),
        )

    def _task(self, cells: Cells, draft: Draft, *, is_chat: bool) -> dict[str, Any]:
        try:
            with _long_integers():
                self._run(CODE_READERS, cells, draft)
                task = code.task_of(draft)
        except UnusableTests as reason:
            return {"unusable": str(reason)}
        except (SyntaxError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return {"unusable": "no tests that can be run, since they are malformed"}
        code.solutions(cells, draft)
        if draft.question:
            draft.question = code.question_for(draft, task, is_chat=is_chat)
        draft.trace = f"```python\n{draft.reference.strip()}\n```" if draft.reference else ""
        return task.facts()


def _without_totals(problems: Iterable[Problem]) -> Iterator[Problem]:
    """Take the question from the rows with which a spreadsheet ends, such as `Total,47678`, so they are dropped."""
    held: list[Problem] = []
    for problem in problems:
        held.append(problem)
        if not (_TOTAL.fullmatch(problem.question) and _AMOUNT.fullmatch(problem.answer)):
            yield from held
            held.clear()
    yield from (Problem("", f"{each.question} {each.answer}") for each in held)


def _read_chat(messages: list[dict[str, str]], cells: Cells, draft: Draft, *, has_gold: bool) -> None:
    """Take the last user's message as the question. A reply after it is a solution, and stays out of the prompt."""
    if messages[-1]["role"] == "assistant":
        draft.trace = messages.pop()["content"]
        if has_gold:
            draft.solutions.append(draft.trace)
        else:
            draft.gold = draft.trace
    if cells.peek("conversations") and messages and messages[0]["role"] != "system" and cells.peek("system"):
        messages.insert(0, {"role": "system", "content": text_of(cells.take("system"))})
    draft.question = messages[-1]["content"] if messages and messages[-1]["role"] == "user" else ""
    draft.history = messages[:-1]


def _cell_text(cell: Any) -> str:
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else text_of(cell)


@contextmanager
def _long_integers() -> Iterator[None]:
    """Lift Python's limit of 4,300 digits, which some tests of APPS and TACO pass."""
    before = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(_MOST_DIGITS)
    try:
        yield
    finally:
        sys.set_int_max_str_digits(before)
