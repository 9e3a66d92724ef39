"""Keeping training off the held-out problems of an environment whose reset draws them.

A problem is its row, the text of its reset and, if those do not tell problems apart, what the environment then holds.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import TypeVar

from rlscale.components.core.agent import HeldOut, Toolbox
from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id, seed_for
from rlscale.components.core.problem import Problem
from rlscale.components.core.records import Dropped, ProblemSet, Record
from rlscale.components.core.settings.grading import Grading
from rlscale.components.data.problem_sets import DropTally, ProblemTable, save_problems
from rlscale.components.environments.tools.host import Crashed, Session, ToolHosts
from rlscale.components.storage.store import Store

# Raise this when the same reset would be described differently.
_VERSION = 1
_TRIALS, _REPEATED_TRIALS = 256, 32
# Past this share, training would see only the rare problems that the held-out draws missed.
_MOST_SHARE = 0.5
_MOST_DRAWS = 32
_AT_ONCE = 4
_TEXT = "the text"
_ROW_LABEL = re.compile(r"(?:^|_)(?:seed|id|idx|index|uuid)$", re.IGNORECASE)

Parts = dict[str, str]
Found = TypeVar("Found")


class OnlyHeldOut(Crashed):
    """Every seed that was tried gave a held-out problem."""


class KeptApart(Record):
    """An environment's training problems, and what their resets must not draw."""

    problems: ProblemSet
    held_out: dict[str, HeldOut]
    flagged: list[Dropped]


def reset_for_training(session: Session, problem: Problem, seed: int, held_out: HeldOut | None) -> str:
    """Reset until the problem is not a held-out one. The seeds that follow a seed are always the same."""
    if held_out is None:
        return session.reset(problem, seed)
    for _ in range(_MOST_DRAWS):
        text = session.reset(problem, seed)
        state = session.state() if held_out.state else {}
        if _content(held_out, _row_parts(problem) | {_TEXT: text}, state) not in held_out.problems:
            return text
        seed = seed_for("draw again", seed)
    raise OnlyHeldOut(f"its reset gave a held-out problem with each of {_MOST_DRAWS} seeds")


def reset_failure(name: str, problem: Problem, crash: Crashed) -> UserError:
    columns = ", ".join(problem.facts.get("row", {})) or "none"
    return UserError(
        f"The environment of '{name}' failed in its reset ({crash}). "
        f"Correct it. It is given each column of a row by name, and these are: {columns}."
    )


def keep_apart(
    store: Store,
    name: str,
    toolbox: Toolbox,
    training: ProblemSet,
    scored: Sequence[tuple[Toolbox, ProblemSet]],
    grading: Grading,
) -> KeptApart:
    """Find what the scored problems are, and refuse an environment that leaves too few others to train on."""

    def make() -> KeptApart:
        problems = ProblemTable(store, training).problems()
        others = [(box, problem) for box, each in scored for problem in ProblemTable(store, each).problems()]
        by_route: dict[str, list[Problem]] = defaultdict(list)
        for problem in problems:
            by_route[toolbox.route_of(problem)].append(problem)
        with closing(ToolHosts(grading)) as hosts:
            trials = _Trials(name, toolbox, hosts)
            for route, own in by_route.items():
                trials.compare(route, own, others)
        dropped = DropTally()
        for problem in trials.stuck:
            dropped.add("its reset gives a held-out problem", problem)
        kept = save_problems(store, [each for each in problems if each not in trials.stuck], dropped)
        return KeptApart(problems=kept, held_out=trials.held_out, flagged=trials.flagged.summary())

    inputs = [[box.code, box.server, box.settings.max_tool_tokens, each.fingerprint] for box, each in scored]
    key = content_id([_VERSION, toolbox.code, toolbox.server, training.fingerprint, inputs])
    return store.get_or_create(f"data/apart-{key}.json", KeptApart, make)


@dataclass(frozen=True)
class _Start:
    """How one episode begins."""

    shown: Parts
    state: Parts
    drew: bool


class _Trials:
    """Resets an environment as evaluation and training would, and gathers what that shows."""

    def __init__(self, name: str, toolbox: Toolbox, hosts: ToolHosts) -> None:
        self._name, self._toolbox, self._hosts = name, toolbox, hosts
        self.held_out: dict[str, HeldOut] = {}
        self.stuck: dict[Problem, None] = {}
        self.flagged = DropTally()

    def compare(self, route: str, training: list[Problem], scored: list[tuple[Toolbox, Problem]]) -> None:
        toolbox = self._toolbox
        own = [problem for box, problem in scored if box == toolbox and toolbox.route_of(problem) == route]
        columns = _varying(map(_row_parts, training + own))

        def row_of(problem: Problem) -> tuple[str | None, ...]:
            return tuple(map(_row_parts(problem).get, columns))

        scored_rows = {row_of(problem) for _, problem in scored}
        if not (suspects := [each for each in training if row_of(each) in scored_rows]):
            return
        suspect_rows = set(map(row_of, suspects))
        jobs = [(each, seed_for("trial", n)) for n, each in enumerate(islice(cycle(suspects), _TRIALS))]
        tried, held = self._starts(toolbox, jobs), list[_Start]()
        for box in {box.model_dump_json(): box for box, _ in scored}.values():
            alike = [problem for other, problem in scored if other == box and row_of(problem) in suspect_rows]
            held += self._starts(box, [(each, seed_for("environment", each.id)) for each in alike]).values()
        starts = list(tried.values())
        if self._has_one_problem(starts, training + own):
            example = Problem(training[0].question + starts[0].shown[_TEXT], "")
            for _ in training:
                self.flagged.add("the environment has one problem, so its score is on what it trains on", example)
            return

        again = self._starts(toolbox, list(tried)[:_REPEATED_TRIALS])
        loose = {name for job, start in again.items() for name in _varying([start.state, tried[job].state])}
        is_text_loose = any(start.shown != tried[job].shown for job, start in again.items())
        shown = columns if is_text_loose else [*columns, _TEXT]
        # What is the same in every trial tells nothing, and an episode may change it, as it would a count of calls.
        hidden = [name for name in _varying(each.state for each in starts) if name not in loose]
        # The state comes second, since it may differ in something that makes no problem new.
        for state in ([], hidden):
            held_out = HeldOut(shown=shown, state=state)
            contents = {_content(held_out, each.shown, each.state) for each in held}
            drawn = {job: _content(held_out, each.shown, each.state) for job, each in tried.items()}
            repeats = [job for job, content in drawn.items() if content in contents]
            if (share := len(repeats) / len(tried) * len(suspects) / len(training)) <= _MOST_SHARE:
                break
        else:
            unseeded = [_TEXT, *sorted(loose)] if is_text_loose else sorted(loose)
            raise self._too_few(route, share, len({*drawn.values()}), unseeded)
        passed_over = content_id([seed for _, seed in repeats]) if repeats else ""
        held_out = HeldOut(shown=shown, state=state, problems=sorted(contents), passed_over=passed_over)
        self.held_out[route] = held_out
        if self._stuck(repeats, held_out):
            self.stuck |= dict.fromkeys(self._stuck([(each, seed_for("trial")) for each in suspects], held_out))

    def _has_one_problem(self, starts: list[_Start], problems: list[Problem]) -> bool:
        """Say whether the environment is a single fixed task. What a server draws cannot be seen."""
        rows = {(each.question, each.answer, each.history, each.details) for each in problems}
        is_fixed = all(each == starts[0] and not each.drew for each in starts)
        return is_fixed and len(rows) == 1 and not self._toolbox.settings.openenv

    def _starts(self, toolbox: Toolbox, jobs: list[tuple[Problem, int]]) -> dict[tuple[Problem, int], _Start]:
        """Reset for each problem and seed. One that fails twice is left out, as its episodes would be."""

        def start(session: Session, problem: Problem, seed: int) -> _Start:
            text = session.reset(problem, seed)
            return _Start(_row_parts(problem) | {_TEXT: text}, session.state(), session.drew)

        found = self._each(toolbox, start, jobs)
        found |= self._each(toolbox, start, [job for job, each in found.items() if isinstance(each, Crashed)])
        starts = {job: each for job, each in found.items() if isinstance(each, _Start)}
        if not starts and jobs and isinstance(crash := found[jobs[0]], Crashed):
            raise reset_failure(self._name, jobs[0][0], crash)
        return starts

    def _stuck(self, jobs: list[tuple[Problem, int]], held_out: HeldOut) -> list[Problem]:
        """Return the rows that give a held-out problem whatever the seed."""
        found = self._each(self._toolbox, partial(reset_for_training, held_out=held_out), jobs)
        return [problem for (problem, _), each in found.items() if isinstance(each, OnlyHeldOut)]

    def _each(
        self, toolbox: Toolbox, work: Callable[[Session, Problem, int], Found], jobs: list[tuple[Problem, int]]
    ) -> dict[tuple[Problem, int], Found | Crashed]:
        host, server = self._hosts.of(toolbox), toolbox.settings.openenv

        def run(job: tuple[Problem, int]) -> Found | Crashed:
            try:
                with host.session() as session:
                    return work(session, *job)
            except Crashed as crash:
                return crash

        with ThreadPoolExecutor(min(_AT_ONCE, server.sessions) if server else _AT_ONCE) as threads:
            return dict(zip(jobs, threads.map(run, jobs), strict=True))

    def _too_few(self, route: str, share: float, distinct: int, unseeded: list[str]) -> UserError:
        owner = f"'{route}' in '{self._name}'" if route else f"'{self._name}'"
        if self._toolbox.settings.openenv:
            source, place = "the reset's seed", "its first observation's metadata"
        else:
            source, place = "Python's, NumPy's or torch's global generator", "an attribute"
        fixes = [f"Lower held_out to {distinct // 4}"] if distinct >= 4 else []
        fixes.append("or make more problems." if fixes else "Make more problems.")
        fix = f"{', '.join(fixes)} If they differ in something that is neither shown nor kept, put that in {place}."
        if unseeded:
            fix += (
                f" What differs between two resets with one seed is not compared ({', '.join(unseeded[:5])}); "
                f"if that is the problem, draw it from {source}."
            )
        return UserError(
            f"The environment {owner} has too few distinct problems to hold some out: its trial resets gave "
            f"{distinct:,}, and about {share:.0%} of its training episodes would be on held-out ones. {fix} "
            "To score it on problems that it trains on, set environments.train_on_held_out to true."
        )


def _row_parts(problem: Problem) -> Parts:
    """Return a problem's question and columns, without any that only numbers or seeds the row."""
    row = problem.facts.get("row", {})
    columns = {f"row.{name}": repr(cell) for name, cell in row.items() if not _ROW_LABEL.search(name)}
    return {"question": problem.question, "answer": problem.answer, "history": problem.history} | columns


def _varying(each: Iterable[Parts]) -> list[str]:
    first: Parts = {}
    return sorted({name for parts in each for name, value in parts.items() if first.setdefault(name, value) != value})


def _content(held_out: HeldOut, shown: Parts, state: Parts) -> str:
    return content_id([list(map(shown.get, held_out.shown)), list(map(state.get, held_out.state))])
