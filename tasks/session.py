"""What the tasks of one run share and Prefect cannot pass between them: the worker and the display."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from prefect import get_run_logger
from prefect.exceptions import MissingContextError

from rlscale.components.config.schema import Study
from rlscale.components.storage.store import Store, open_store
from rlscale.components.study.manifest import Manifest
from rlscale.components.worker.client import Worker
from rlscale.components.worker.protocol import Command, Progress
from rlscale.tasks.display import Display


@dataclass
class Session:
    store: Store
    display: Display
    worker: Worker = field(default_factory=Worker)
    prepared: Manifest | None = None
    """This run's own, since another run may replace the stored one at any time."""
    notes: list[str] = field(default_factory=list)
    next_tracking: float = 0.0

    @property
    def manifest(self) -> Manifest:
        assert self.prepared, "data preparation comes first"
        return self.prepared

    def call_worker(self, command: Command, show: Callable[[Progress], None]) -> None:
        self.worker.call(command, lambda progress: self.note(progress.warning) if progress.warning else show(progress))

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
    with Display() as display:
        opened = Session(open_store(study.store, study.name), display)
        token = _current.set(opened)
        try:
            yield opened
        finally:
            _current.reset(token)
            opened.worker.close()
