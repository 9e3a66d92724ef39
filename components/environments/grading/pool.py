"""Grading in the background, from any thread."""

import os
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from rlscale.components.config.schema import Grading
from rlscale.components.environments.grading.process import GradingProcess
from rlscale.components.environments.problem import Grade, Problem, Response
from rlscale.components.environments.verifier import Limits, Verifier
from rlscale.components.environments.verifiers import find_verifier
from rlscale.components.errors import RlscaleError, first_line

_MOST_WORKERS = 16
_REMEMBERED = 4096


def limits_of(grading: Grading) -> Limits:
    return Limits(grading.seconds, grading.memory_mb, grading.sandbox)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class GradingPool:
    """Processes start when they are first needed. Each has one thread here, which waits for it."""

    def __init__(self, limits: Limits, workers: int | None = None) -> None:
        self._limits = limits
        self._threads = ThreadPoolExecutor(workers or min(usable_cores(), _MOST_WORKERS), "rlscale-grading")
        self._lock = threading.Lock()
        self._verifiers: dict[str, Verifier] = {}
        self._recent: OrderedDict[tuple[str, Problem, Response], Future[Grade]] = OrderedDict()
        self._processes: dict[int, GradingProcess] = {}
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def verifier(self, name: str) -> Verifier:
        with self._lock:
            if name not in self._verifiers:
                self._verifiers[name] = find_verifier(name)
            return self._verifiers[name]

    def submit(self, name: str, *, problem: Problem, response: Response) -> Future[Grade]:
        """A response that was seen since the last `forget` is not graded again."""
        verifier = self.verifier(name)
        if response.tokens and not verifier.reads_tokens:
            response = replace(response, tokens=())
        key = (name, problem, response)
        with self._lock:
            if key not in self._recent:
                self._recent[key] = self._start(name, verifier, problem, response)
                if len(self._recent) > _REMEMBERED:
                    self._recent.popitem(last=False)
            return self._recent[key]

    def forget(self) -> None:
        """Between batches, so that one unlucky timeout does not stick."""
        with self._lock:
            self._recent.clear()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            process.close()

    def _start(self, name: str, verifier: Verifier, problem: Problem, response: Response) -> Future[Grade]:
        try:
            grade = verifier.quick_grade(problem=problem, response=response)
        except Exception as error:
            grade = Grade(0.0, failure="error", cause=f"{type(error).__name__}: {first_line(error)[:300]}")
        if grade is None:
            return self._threads.submit(lambda: self._process().grade(name, verifier, problem, response, self._limits))
        done: Future[Grade] = Future()
        done.set_result(grade)
        return done

    def _process(self) -> GradingProcess:
        with self._lock:
            if self._closed:
                raise RlscaleError("Grading was stopped.")
            process = self._processes.get(threading.get_ident())
            if process is None or not process.alive:
                if process:
                    process.close()
                process = self._processes[threading.get_ident()] = GradingProcess()
            return process
