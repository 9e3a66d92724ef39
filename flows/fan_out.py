"""Doing the same for every arm, one after another or side by side."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from rlscale.tasks.session import session

T = TypeVar("T")


def for_each_arm(work: Callable[..., T], *arguments: Any) -> list[T]:
    run = session()
    lanes = min(run.manifest.study.hardware.parallel_arms, len(run.manifest.arms))
    if lanes == 1:
        return [work(arm.id, *arguments) for arm in run.manifest.arms]
    waiting: SimpleQueue[str] = SimpleQueue()
    for arm in run.manifest.arms:
        waiting.put(arm.id)

    def lane() -> list[T]:
        run.take_own_worker()
        results = []
        with closing(run.worker), suppress(Empty):
            while not run.worker.cancelled:
                results.append(work(waiting.get_nowait(), *arguments))
        run.display.end()
        return results

    with ThreadPoolExecutor(lanes) as threads:
        futures = [threads.submit(copy_context().run, lane) for _ in range(lanes)]
        try:
            return [result for future in as_completed(futures) for result in future.result()]
        except BaseException:
            # A signal reaches only this thread.
            for worker in run.workers:
                worker.cancelled = True
            raise
