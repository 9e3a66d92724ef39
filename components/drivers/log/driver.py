"""The driver of a run that is known only by its log. `import` advances it once, and `watch` again and again."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlscale.components.core.records import PackedFloats, Record
from rlscale.components.drivers.driver import NO_LIMIT, Description, Driver, TrainerLog
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.estimate import ScoreRange
from rlscale.components.scaling.health import Signal, StoredSignal
from rlscale.components.scaling.logs.series import Series
from rlscale.components.storage.migration import former_log_key
from rlscale.components.storage.store import R, Store
from rlscale.components.training.schedule import Limit

LOGS_STORE = "imported"
"""The name under which logs are kept beside the studies, and of their experiment in MLflow."""


class LoggedRun(Record):
    """A run as its log was last read. It outlasts the file."""

    id: str
    time: float
    name: str
    source: str
    format: str
    x: str
    y: str
    score_range: ScoreRange
    settings: dict[str, str]
    first: tuple[float, float]
    """The compute and the score of the first point."""
    last_compute: float
    task: str | None = None
    """The user's name for the run's task, which a log does not tell."""
    header: str = ""
    """The line of column names, which a rotated file may lack."""
    is_summed: bool = False
    modified: float = 0.0
    """The file's time when the run last changed."""


class Points(Record):
    """These are kept apart from their run's record, so that listing runs is quick."""

    compute: PackedFloats
    score: PackedFloats
    signals: dict[str, StoredSignal] = {}


@dataclass(frozen=True)
class Reading:
    """What a log holds of one run, with one seed."""

    name: str
    source: str
    series: Series
    modified: float = 0.0


Read = Callable[[LoggedRun | None, Curve], Reading]
"""Reads a log, given the run and the curve that are stored of it."""


class LogDriver(Driver):
    """Keeps a log's run in a folder of the store. With nothing to `read`, it only gives what is stored."""

    def __init__(self, store: Store, folder: str, read: Read | None = None) -> None:
        self.store, self.folder, self._read = store, folder, read
        self.id = folder.rpartition("/")[2]
        self.stored = self._find("run.json", LoggedRun)
        """None until the log has been read."""
        self._curve: Curve | None = None

    @property
    def run(self) -> LoggedRun:
        assert self.stored
        return self.stored

    def advance(self, limit: Limit = NO_LIMIT) -> None:
        """Read the log to its end, which costs nothing and so needs no limit, and store what has changed."""
        if self._read is None:
            return
        before, earlier = self.stored, self.curve()
        reading = self._read(before, earlier)
        series, [curve] = reading.series, reading.series.seeds
        run = LoggedRun(
            id=self.id,
            time=before.time if before else time.time(),
            name=reading.name,
            source=reading.source,
            format=series.format,
            x=series.x,
            y=series.y,
            score_range=curve.units,
            settings=series.settings,
            first=(curve.compute[0], curve.score[0]),
            last_compute=curve.compute[-1],
            task=before.task if before else None,
            header=series.header,
            is_summed=series.is_summed,
            modified=reading.modified,
        )
        has_same_points = np.array_equal(earlier.compute, curve.compute) and np.array_equal(earlier.score, curve.score)
        if before and has_same_points and run == before.model_copy(update={"modified": run.modified}):
            return
        signals = {name: StoredSignal.of(signal) for name, signal in series.signals[0].items()}
        points = Points(compute=curve.compute.tolist(), score=curve.score.tolist(), signals=signals)
        # The points go first, so that no run is listed without them.
        self.store.update(f"{self.folder}/points.json", Points, lambda _: points)
        self._curve = Curve(curve.compute, curve.score, units=curve.units)
        self._save(run)

    def curve(self) -> Curve:
        """Return the stored curve, which is empty if the log has not been read or its points are damaged."""
        if self.stored is None:
            return Curve(np.zeros(0), np.zeros(0))
        if self._curve is None:
            points = self._points()
            self._curve = Curve(np.array(points.compute), np.array(points.score), units=self.run.score_range)
        return self._curve

    def signals(self) -> dict[str, Signal]:
        return {name: each.signal() for name, each in self._points().signals.items()}

    def describe(self) -> Description:
        units = self.run.score_range
        read_as = {"log.x": self.run.x, "log.y": self.run.y, "log.range": f"{units.low:g} to {units.high:g}"}
        log = TrainerLog(signals=self._points().signals, settings=self.run.settings)
        return Description(self.run.settings | read_as, source=self.run.source, log=log)

    def set_task(self, task: str) -> None:
        self._save(self.run.model_copy(update={"task": task}))

    def _save(self, run: LoggedRun) -> None:
        self.stored = self.store.update(f"{self.folder}/run.json", LoggedRun, lambda _: run)

    def _points(self) -> Points:
        return self._find("points.json", Points) or Points(compute=[], score=[])

    def _find(self, name: str, kind: type[R]) -> R | None:
        return self.store.find(f"{self.folder}/{name}", kind) or self.store.find(former_log_key(self.folder), kind)
