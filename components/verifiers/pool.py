"""Grading in processes that can be killed, and stopping a run whose verifier keeps failing."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, astuple, replace
from functools import partial
from typing import Any, Self

from rlscale.components.core.errors import RlscaleError
from rlscale.components.core.problem import Answered, Grade, Problem, Progress, Response
from rlscale.components.core.settings.grading import Grading, is_judge
from rlscale.components.storage.store import Store
from rlscale.components.system.child import ServingChild
from rlscale.components.system.devices import usable_cores
from rlscale.components.verifiers.judging.verdicts import StudyJudge
from rlscale.components.verifiers.registry import find_verifier
from rlscale.components.verifiers.verifier import Limits, Verifier

_SECONDS_TO_LOAD = 300.0
_GRACE_SECONDS = 5.0
_MOST_WORKERS = 16
_REMEMBERED = 4096
_WINDOW = 256
_FEWEST_TO_JUDGE = 32


class GradingProcess(ServingChild):
    def __init__(self) -> None:
        super().__init__("rlscale.components.verifiers.pool_worker")
        self._loaded: set[str] = set()

    def grade(
        self, name: str, verifier: Verifier, batch: Sequence[Answered], progress: Progress, limits: Limits
    ) -> list[Grade]:
        """Return a grade for each sample. If the call fails, they all have its failure."""
        request = {"verifier": name, "version": verifier.version, "limits": asdict(limits)}
        if name not in self._loaded:
            # Apart, so that a slow import is not taken for a hang.
            if (loading := self._ask(request, _SECONDS_TO_LOAD))[0].failure:
                return loading * len(batch)
            self._loaded.add(name)
        places = {problem: place for place, problem in enumerate(dict.fromkeys(problem for problem, _ in batch))}
        work = {
            "problems": [astuple(replace(problem, trace="", solutions=())) for problem in places],
            "batch": [[places[problem], asdict(response)] for problem, response in batch],
            "progress": asdict(progress),
        }
        seconds = len(batch) * limits.seconds + (_GRACE_SECONDS if verifier.runs_programs else 0)
        grades = self._ask(request | work, seconds)
        return grades if len(grades) == len(batch) else grades * len(batch)

    def _ask(self, request: dict[str, Any], seconds: float) -> list[Grade]:
        try:
            return [Grade(**each) for each in self.channel.ask(request, seconds)]
        except TimeoutError:
            failed = Grade(0.0, failure="timeout")
        except EOFError:
            failed = Grade(0.0, failure="error", cause="the verifier's process died")
        self.stop()
        return [failed]


def limits_of(grading: Grading) -> Limits:
    return Limits(grading.seconds, grading.memory_mb, grading.sandbox)


class GradingPool:
    """Grades in processes that start when they are first needed. A thread here waits for each."""

    def __init__(
        self, limits: Limits, workers: int | None = None, open_judge: Callable[[str], StudyJudge] | None = None
    ) -> None:
        self._limits, self._open_judge = limits, open_judge
        self._threads = ThreadPoolExecutor(workers or min(usable_cores(), _MOST_WORKERS), "rlscale-grading")
        self._lock = threading.Lock()
        self._verifiers: dict[str, Verifier] = {}
        self._recent: OrderedDict[tuple[str, Problem, Response], Future[Grade]] = OrderedDict()
        self._processes: dict[int, GradingProcess] = {}
        self._closed = False

    @classmethod
    def of_study(cls, store: Store, grading: Grading, workers: int | None = None, ranks: int = 1) -> Self:
        """Make a pool that has a study's judges too, with one rank's share of their concurrency."""
        return cls(
            limits_of(grading), workers or grading.workers, lambda name: StudyJudge(store, grading.judge(name), ranks)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def verifier(self, name: str) -> Verifier:
        with self._lock:
            if name not in self._verifiers:
                find = self._open_judge if self._open_judge and is_judge(name) else find_verifier
                self._verifiers[name] = find(name)
            return self._verifiers[name]

    def submit(self, name: str, *, problem: Problem, response: Response) -> Future[Grade]:
        """Start grading a response. One that was seen since the last `forget` is not graded again."""
        verifier = self.verifier(name)
        if response.tokens and not verifier.takes_batches:
            response = replace(response, tokens=(), plain_text=None)
        key = (name, problem, response)
        with self._lock:
            if key not in self._recent:
                self._recent[key] = self._start(name, verifier, problem, response)
                if len(self._recent) > _REMEMBERED:
                    self._recent.popitem(last=False)
            return self._recent[key]

    def grade_all(self, name: str, batch: Sequence[Answered], progress: Progress | None = None) -> list[Grade]:
        """Grade a batch and wait for it: in one call if the verifier takes batches, and otherwise side by side."""
        verifier = self.verifier(name)
        if not (verifier.takes_batches and batch):
            futures = [self.submit(name, problem=problem, response=response) for problem, response in batch]
            return [future.result() for future in futures]
        call = partial(self._in_process, name, verifier, progress or Progress())
        grades = self._threads.submit(call, batch).result()
        if len(batch) == 1 or not grades[0].failure:
            return grades
        # One bad sample must not cost the others their rewards: find which fail alone, and ask again without them.
        alone = [grade for [grade] in self._threads.map(call, ([sample] for sample in batch))]
        sound = [sample for sample, grade in zip(batch, alone, strict=True) if not grade.failure]
        again = iter(self._threads.submit(call, sound).result() if sound else ())
        return [grade if grade.failure else next(again) for grade in alone]

    def forget(self) -> None:
        """Drop the remembered grades between batches, so that one unlucky timeout does not stick."""
        with self._lock:
            self._recent.clear()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.stop()
            for verifier in self._verifiers.values():
                if isinstance(verifier, StudyJudge):
                    verifier.close()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            process.close()

    def _start(self, name: str, verifier: Verifier, problem: Problem, response: Response) -> Future[Grade]:
        if isinstance(verifier, StudyJudge):
            return verifier.submit(problem, response)
        try:
            grade = verifier.quick_grade(problem=problem, response=response)
        except Exception as error:
            grade = Grade.of_error(error)
        if grade is None:
            return self._threads.submit(lambda: self._in_process(name, verifier, Progress(), [(problem, response)])[0])
        done: Future[Grade] = Future()
        done.set_result(grade)
        return done

    def _in_process(self, name: str, verifier: Verifier, progress: Progress, batch: Sequence[Answered]) -> list[Grade]:
        """Grade in the calling thread's own process, which is started again if it has died."""
        with self._lock:
            if self._closed:
                raise RlscaleError("Grading was stopped.")
            process = self._processes.get(threading.get_ident())
            if process is None or not process.alive:
                if process:
                    process.close()
                process = self._processes[threading.get_ident()] = GradingProcess()
        return process.grade(name, verifier, batch, progress, self._limits)


class FailureWatch:
    """Stops a run if a verifier fails too often. Each is watched alone, so a broken one cannot hide in a mixture."""

    def __init__(self, most_share: float) -> None:
        self.most_share = most_share
        self._recent: dict[str, deque[Grade]] = {}

    def check(self, name: str, grades: Sequence[Grade], *, is_environment: bool = False) -> None:
        """Watch a verifier's failures, or an environment's crashes and its tools' timeouts."""
        watched = f"environment '{name}'" if is_environment else f"verifier {name}"
        recent = self._recent[watched] = deque([*self._recent.get(watched, ()), *grades], max(_WINDOW, len(grades)))
        failed = [grade for grade in recent if grade.failure]
        errors = [grade.cause for grade in failed if grade.failure != "timeout"]
        all_crashed = bool(recent) and len(errors) == len(recent) and self.most_share < 1
        if all_crashed or len(failed) > self.most_share * max(len(recent), _FEWEST_TO_JUDGE):
            self._recent.clear()
            fix = _fix(name, errors[-1] if errors else None, is_environment)
            raise RlscaleError(
                f"The {watched} failed on {len(failed)} of the last {len(recent)} samples "
                f"({len(failed) - len(errors)} timeouts, {len(errors)} errors), so the run stopped before using them. "
                f"{fix}, or raise grading.max_failure_share, and run again."
            )


def _fix(name: str, error: str | None, is_environment: bool) -> str:
    if is_environment:
        return f"The last error: {error}. Correct it" if error else "Raise tool_seconds, which starts a new arm"
    if error:
        return f"The last error: {error}. Correct the {'judge' if is_judge(name) else 'verifier'}"
    if find_verifier(name).runs_programs:
        return "Raise grading.seconds, which changes rewards and so starts a new arm"
    return "Raise grading.seconds"
