"""What the tasks of one run share and Prefect cannot pass between them: the workers, the display and the budget."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Lock

from prefect import get_run_logger
from prefect.exceptions import MissingContextError

from rlscale.components.config.schema import Study
from rlscale.components.home import quiet_libraries
from rlscale.components.storage.store import Store, open_store
from rlscale.components.study.manifest import Manifest
from rlscale.components.tracking.background import BackgroundSync
from rlscale.components.worker.client import Worker
from rlscale.components.worker.protocol import Command, Progress
from rlscale.tasks.display import Display

_own_worker: ContextVar[Worker | None] = ContextVar("rlscale_worker", default=None)


@dataclass
class Session:
    store: Store
    display: Display
    prepared: Manifest | None = None
    """This run's own, since another run may replace the stored one at any time."""
    notes: list[str] = field(default_factory=list)
    tracking: BackgroundSync = field(default_factory=BackgroundSync)
    workers: list[Worker] = field(default_factory=lambda: [Worker()])
    warm_start_locks: dict[str, Lock] = field(default_factory=dict)
    most_device_hours: float | None = None
    has_trained: bool = False
    spent: list[float] = field(default_factory=list)
    """Device-hours of each command so far, loading and evaluation included."""

    @property
    def manifest(self) -> Manifest:
        assert self.prepared, "data preparation comes first"
        return self.prepared

    @property
    def worker(self) -> Worker:
        return _own_worker.get() or self.workers[0]

    @property
    def device_hours_left(self) -> float | None:
        return None if self.most_device_hours is None else max(0.0, self.most_device_hours - sum(self.spent))

    def take_own_worker(self) -> None:
        """For a thread that trains arms beside others."""
        self.workers.append(worker := Worker())
        _own_worker.set(worker)

    def call_worker(self, command: Command, show: Callable[[Progress], None]) -> None:
        started = time.monotonic()

        def on_progress(progress: Progress) -> None:
            nonlocal started
            if progress.warning:
                self.note(progress.warning)
                started = time.monotonic() if progress.is_waiting else started
            else:
                show(progress)

        try:
            self.worker.call(command, on_progress)
        finally:
            devices = command.hardware.ranks[0] + command.hardware.vllm.gpus
            self.spent.append((time.monotonic() - started) * devices / 3600)

    def say(self, message: str) -> None:
        self.display.say(message)
        with suppress(MissingContextError):
            get_run_logger().info("%s", message)

    def note(self, message: str) -> None:
        """Say it now, and keep it for the result."""
        if message not in self.notes:
            self.notes.append(message)
            self.say(message)


_current: ContextVar[Session] = ContextVar("rlscale_session")


def session() -> Session:
    return _current.get()


@contextmanager
def open_session(study: Study) -> Iterator[Session]:
    """A flow that runs inside another shares its session."""
    if outer := _current.get(None):
        yield outer
        return
    quiet_libraries()
    with Display() as display:
        opened = Session(open_store(study.store, study.name, writable=True), display)
        token = _current.set(opened)
        try:
            yield opened
        finally:
            _current.reset(token)
            opened.workers[0].close()
