"""Reading a log again and again while it is written, rotated and restarted."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rlscale.components.core.errors import UserError
from rlscale.components.core.records import Record
from rlscale.components.scaling.curve import Curve, mean_of_seeds
from rlscale.components.scaling.logs.names import score_rank
from rlscale.components.scaling.logs.restarts import is_at_the_start
from rlscale.components.scaling.logs.series import Selection, Series
from rlscale.components.storage.store import Store


class Seen(Record):
    """The run as it was last read. It outlasts a file that is rotated."""

    format: str
    x: str
    y: str
    header: str
    compute: list[float]
    score: list[float]


class GrowingLog:
    def __init__(self, store: Store, prefix: str, selection: Selection, read: Callable[[Selection], Series]) -> None:
        self._store, self._key, self._read = store, f"{prefix}/seen.json", read
        self._selection = replace(selection, is_growing=True)
        self._seen = store.find(self._key, Seen)

    def read(self) -> Series:
        """Return the run that is being logged now as one curve, with any of its points that the file has lost."""
        series, seen = self._read_same_score(), self._seen
        curve = mean_of_seeds(series.seeds)
        if seen and (seen.x, seen.y) == (series.x, series.y) and not series.new_runs:
            compute, score = np.array(seen.compute), np.array(seen.score)
            if not is_at_the_start(compute, curve.compute[0]):
                lost = compute < curve.compute[0]
                curve = replace(
                    curve, compute=np.r_[compute[lost], curve.compute], score=np.r_[score[lost], curve.score]
                )
        named = {name: getattr(series, name) for name in ("format", "x", "y", "header")}
        self._seen = now = Seen(**named, compute=curve.compute.tolist(), score=curve.score.tolist())
        if now != seen:
            self._store.update(self._key, Seen, lambda _: now)
        return replace(series, seeds=[curve])

    def last_seen(self) -> Series | None:
        if (seen := self._seen) is None:
            return None
        curve = Curve(np.array(seen.compute), np.array(seen.score), units=self._selection.units)
        return Series(seen.format, seen.x, seen.y, [curve], [])

    def _read_same_score(self) -> Series:
        """Keep to the score that was read last time, unless the log now has a better one, such as a held-out one."""
        if (seen := self._seen) is None:
            return self._read(self._selection)
        selection = replace(self._selection, header=seen.header)
        try:
            series = self._read(selection)
        except UserError:
            return self._read(replace(selection, y=seen.y))
        ranks = [np.inf if (rank := score_rank(name)) is None else rank for name in (series.y, seen.y)]
        has_start = is_at_the_start(np.array(seen.compute), series.seeds[0].compute[0])
        return series if ranks[0] <= ranks[1] or has_start else self._read(replace(selection, y=seen.y))
