"""Updating MLflow during a run, in such a way that a slow or dead server holds nothing up."""

import time
from collections.abc import Callable
from contextvars import copy_context
from pathlib import Path
from threading import Lock, Thread

from rlscale.components.core.arm import Arm
from rlscale.components.results.study_result import StudyResult
from rlscale.components.results.tracking.view import MlflowView
from rlscale.components.study.scheduling.runner import StudyRun

_LEAST_SECONDS_BETWEEN_UPDATES = 60.0
_MOST_SECONDS_BETWEEN_UPDATES = 600.0
_WORK_PER_UPDATE = 50
_SECONDS_TO_WAIT_WHEN_INTERRUPTED = 10


class MlflowUpdater:
    """MLflow is only a view of the store, so a failure here becomes a note and never stops the run."""

    def __init__(self, run: StudyRun) -> None:
        self.lock = Lock()
        """Held during an update. Whoever else draws plots must take it too, since Matplotlib is not thread-safe."""
        self._run, self._next_update = run, 0.0

    def update_arm_if_due(self, arm: Arm) -> None:
        """Update an arm's run in the background. A skipped update is no loss, since the next one catches up."""

        def update() -> None:
            started = time.monotonic()
            try:
                self._in_mlflow(lambda view: view.sync_running_arm(arm))
            finally:
                pause = min(_MOST_SECONDS_BETWEEN_UPDATES, _WORK_PER_UPDATE * (time.monotonic() - started))
                self._next_update = time.monotonic() + max(_LEAST_SECONDS_BETWEEN_UPDATES, pause)
                self.lock.release()

        if time.monotonic() >= self._next_update and self.lock.acquire(blocking=False):
            Thread(target=copy_context().run, args=(update,), daemon=True).start()

    def update_study(self, result: StudyResult, report: Path, flow_run_url: str | None) -> str | None:
        """Bring the whole study up to date, and return its link if that worked."""

        def update(view: MlflowView) -> None:
            for note in view.sync_study(result, report, flow_run_url):
                self._run.display.note(note)

        with self.lock:
            return self._in_mlflow(update)

    def mark_interrupted(self, arm: Arm) -> None:
        if self.lock.acquire(timeout=_SECONDS_TO_WAIT_WHEN_INTERRUPTED):
            try:
                self._in_mlflow(lambda view: view.mark_interrupted(arm))
            finally:
                self.lock.release()

    def _in_mlflow(self, action: Callable[[MlflowView], object]) -> str | None:
        try:
            action(view := MlflowView(self._run.store, self._run.manifest))
            return view.url
        except Exception as error:
            # Only the type: the text of a connection error can hold a password.
            self._run.display.note(
                f"MLflow could not be updated ({type(error).__name__}); check MLFLOW_TRACKING_URI and the server. "
                "Nothing is lost: the next run, or `rlscale sync`, brings it up to date from the store."
            )
            return None
