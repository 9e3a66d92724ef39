"""Showing a flow run's progress and time left in Prefect: as a progress artifact, and now and then in its log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from threading import Event, Thread
from typing import Any

from prefect.artifacts import create_progress_artifact, update_progress_artifact

from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.study.scheduling.time_left import TimeLeft
from rlscale.tasks.prefect_client import log_to_prefect

_LEAST_SECONDS_BETWEEN_UPDATES = 5.0
_WORK_PER_UPDATE = 30
_SECONDS_BETWEEN_LOG_LINES = 60.0


@contextmanager
def showing_progress(run: StudyRun, max_tiers: int | None) -> Iterator[None]:
    """Keep the progress up to date in the background. A run that finds nothing to do shows none."""
    time_left, has_ended = TimeLeft(run, max_tiers), Event()
    artifact: Any = None
    share = 0.0

    def show(sentence: str) -> None:
        nonlocal artifact
        if artifact:
            update_progress_artifact(artifact, 100 * share, sentence)
        else:
            artifact = create_progress_artifact(100 * share, description=sentence)

    def follow() -> None:
        nonlocal share
        pause, next_line = _LEAST_SECONDS_BETWEEN_UPDATES, 0.0
        while not has_ended.wait(pause):
            started = time.thread_time()
            # It is only a view, so a failure here must not stop the run.
            with suppress(Exception):
                if run.has_begun_work:
                    share, sentence = time_left.estimate()
                    show(sentence)
                    if share and time.monotonic() >= next_line:
                        log_to_prefect(f"{share:.0%} done. {sentence}")
                        next_line = time.monotonic() + _SECONDS_BETWEEN_LOG_LINES
            pause = max(_LEAST_SECONDS_BETWEEN_UPDATES, _WORK_PER_UPDATE * (time.thread_time() - started))

    thread = Thread(target=copy_context().run, args=(follow,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
    thread.join()
    share = 1.0
    with suppress(Exception):
        if run.has_begun_work:
            show("This run's work is done.")
