"""Updating MLflow beside the training, so that a slow or dead server holds nothing up."""

import time
from collections.abc import Callable
from contextvars import copy_context
from threading import Lock, Thread

_LEAST_SECONDS_BETWEEN_SYNCS = 60.0
_WORK_PER_SYNC = 50


class BackgroundSync:
    def __init__(self) -> None:
        self.lock = Lock()
        """Held during a sync. Others who talk to MLflow or draw plots take it too."""
        self._next = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next and not self.lock.locked()

    def start(self, sync: Callable[[], object]) -> None:
        """Skipped while another is running: the next one catches up."""

        def run() -> None:
            started = time.monotonic()
            try:
                sync()
            finally:
                now = time.monotonic()
                self._next = now + max(_LEAST_SECONDS_BETWEEN_SYNCS, min(600, _WORK_PER_SYNC * (now - started)))
                self.lock.release()

        if self.lock.acquire(blocking=False):
            Thread(target=copy_context().run, args=(run,), daemon=True).start()
