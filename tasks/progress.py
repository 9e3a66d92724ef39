"""Showing a flow run's progress and time left in Prefect: as a progress artifact, and now and then in its log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from threading import Event, Thread
from typing import Any

from prefect import get_client
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.client.schemas.filters import ArtifactFilter
from prefect.runtime import flow_run

from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.study.scheduling.time_left import TimeLeft
from rlscale.tasks.publishing import artifact_key
from rlscale.tasks.run_log import log_to_prefect

_LEAST_SECONDS_BETWEEN_UPDATES = 5.0
_WORK_PER_UPDATE = 100
_SECONDS_BETWEEN_LOG_LINES = 60.0


@contextmanager
def showing_progress(run: StudyRun, max_tiers: int | None) -> Iterator[None]:
    """Keep the progress up to date in the background, and say how it ended. A run with nothing to do shows none."""
    time_left, has_ended = TimeLeft(run, max_tiers), Event()
    key = f"{artifact_key(run.study.name)}-progress"
    artifact: Any = None
    share = 0.0

    def show(sentence: str) -> None:
        nonlocal artifact
        if artifact := artifact or _of_an_earlier_try(key):
            update_progress_artifact(artifact, 100 * share, sentence)
        else:
            artifact = create_progress_artifact(100 * share, key, sentence)

    def follow() -> None:
        nonlocal share
        pause, next_line = _LEAST_SECONDS_BETWEEN_UPDATES, 0.0
        while not has_ended.wait(pause):
            started = time.thread_time()
            # It is only a view, so a failure here must not stop the run.
            with suppress(Exception):
                if run.has_begun_work:
                    share, sentence = time_left.estimate()
                    # With its time, it stays true if the run is killed.
                    show(f"{sentence} That is as of {time.strftime('%H:%M UTC on %d %b', time.gmtime())}.")
                    if share and time.monotonic() >= next_line:
                        log_to_prefect(f"{share:.0%} done. {sentence}")
                        next_line = time.monotonic() + _SECONDS_BETWEEN_LOG_LINES
            pause = max(_LEAST_SECONDS_BETWEEN_UPDATES, _WORK_PER_UPDATE * (time.thread_time() - started))

    thread = Thread(target=copy_context().run, args=(follow,), daemon=True)
    thread.start()
    try:
        yield
    except BaseException:
        has_ended.set()
        if run.has_begun_work:
            # A server that has gone away is tried for minutes, and must not hold up a run that is told to stop.
            def show_last() -> None:
                thread.join()
                with suppress(Exception):
                    show("This run stopped early. The next one goes on from what is stored.")

            last = Thread(target=copy_context().run, args=(show_last,), daemon=True)
            last.start()
            last.join(_LEAST_SECONDS_BETWEEN_UPDATES)
        raise
    has_ended.set()
    thread.join()
    share = 1.0
    with suppress(Exception):
        if run.has_begun_work or _of_an_earlier_try(key):
            show("This run's work is done.")


def _of_an_earlier_try(key: str) -> Any:
    """Return the id of the artifact that this flow run made before it was retried, if there is one."""
    of_this_run = ArtifactFilter.model_validate({"key": {"any_": [key]}, "flow_run_id": {"any_": [flow_run.id]}})
    with get_client(sync_client=True) as client:
        return next((each.id for each in client.read_artifacts(artifact_filter=of_this_run, limit=1)), None)
