"""Calling the worker from a task."""

import time
from typing import Any

from prefect.cache_policies import NO_CACHE

from rlscale.components.units import count_of, duration
from rlscale.components.worker.node import WorkerDied
from rlscale.components.worker.protocol import Command, Progress
from rlscale.tasks.session import session


def _worker_died(_task: Any, _run: Any, state: Any) -> bool:
    return isinstance(state.data, WorkerDied)


RETRY_A_CRASH: dict[str, Any] = {"retries": 2, "retry_condition_fn": _worker_died, "cache_policy": NO_CACHE}


def call_with_progress(activity: str, command: Command, counted: str = "problem") -> None:
    display, started = session().display, time.monotonic()

    def show(progress: Progress) -> None:
        left = duration((time.monotonic() - started) * (progress.total / progress.done - 1))
        done = f"{progress.done:.0f} of {count_of(int(progress.total), counted)}"
        display.advance(progress.done, progress.total, f"{done}, {left} left")

    display.begin(activity)
    session().call_worker(command, show)
