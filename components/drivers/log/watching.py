"""Watching a log: reading it while it is written, rotated and restarted, and storing its forecasts and alerts.

A forecast is stored at each doubling, and each alert once. Both are named by the points that they were made from. They
therefore stay with a run that is resumed later on, and are left behind by one that starts again.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from itertools import pairwise
from pathlib import Path

import numpy as np
from cachetools import LRUCache, cached

from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.drivers.log.driver import LogDriver, LoggedRun, Reading
from rlscale.components.scaling.advice import Advice, AlertKind
from rlscale.components.scaling.curve import MIN_POINTS, Curve, Miss, last_tenth, mean_of_seeds
from rlscale.components.scaling.forecast import CheckedForecast, StoredForecast, make_forecast
from rlscale.components.scaling.logs.names import score_rank
from rlscale.components.scaling.logs.runs import ReadTable, read_series
from rlscale.components.scaling.logs.series import Selection, Series
from rlscale.components.scaling.logs.totals import is_at_the_start
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.storage.events import Event

# As logrotate and Python's logging name them: train.log.1, train.log.2.gz, train.log-20260301.
_ROTATED = r"[.-]\d[\d_-]*(\.gz|\.bz2|\.zst)?"


class GrowingLog:
    def __init__(self, source: str, selection: Selection, read_table: ReadTable) -> None:
        self._source, self._read_table = source, read_table
        self._selection = replace(selection, is_growing=True)
        self.series: Series | None = None
        """The run as it was last read, with the reader's notes."""

    def read(self, seen: LoggedRun | None, before: Curve) -> Reading:
        """Return the run that is being logged now as one curve, with any of its points that the file has lost."""
        path = Path(self._source)
        modified = path.stat().st_mtime if path.is_file() else 0.0
        if seen is None or len(before) == 0:
            series = self._read(self._selection)
            curve = mean_of_seeds(series.seeds)
        else:
            series = self._read_same_score(seen, before)
            curve = self._with_lost_points(series, seen, before)
        self.series = replace(series, seeds=[curve])
        # Only the curve has to outlast the file. The signs of health are read anew at each look.
        return Reading(path.name, self._source, replace(self.series, signals=[{}]), modified)

    def _read(self, selection: Selection) -> Series:
        return read_series(self._source, selection, self._read_table)

    def _read_same_score(self, seen: LoggedRun, before: Curve) -> Series:
        """Keep to the score that was read last time, unless the log now has a better one, such as a held-out one."""
        selection = replace(self._selection, header=seen.header)
        try:
            series = self._read(selection)
        except UserError:
            return self._read(replace(selection, y=seen.y))
        ranks = [np.inf if (rank := score_rank(name)) is None else rank for name in (series.y, seen.y)]
        has_start = is_at_the_start(before.compute, series.seeds[0].compute[0])
        return series if ranks[0] <= ranks[1] or has_start else self._read(replace(selection, y=seen.y))

    def _with_lost_points(self, series: Series, seen: LoggedRun, before: Curve) -> Curve:
        curve = mean_of_seeds(series.seeds)
        is_same_measure = (seen.x, seen.y, seen.is_summed) == (series.x, series.y, series.is_summed)
        if not is_same_measure or series.starts_again or is_at_the_start(before.compute, curve.compute[0]):
            return curve
        if curve.compute[0] > before.compute[-1]:
            before = self._with_rotated_points(before, seen)
        return _joined(before, curve)

    def _with_rotated_points(self, curve: Curve, seen: LoggedRun) -> Curve:
        """Add what was written after the last look and then rotated away, from the files beside the log."""
        path = Path(self._source)
        beside = path.parent.iterdir() if path.is_file() else ()
        rotated = [each for each in beside if re.fullmatch(re.escape(path.name) + _ROTATED, each.name)]
        selection = replace(self._selection, x=seen.x, y=seen.y, header=seen.header)
        pieces = []
        for file in rotated:
            # It may hold no score, or be compressed and removed just now.
            with suppress(UserError, OSError):
                if file.stat().st_mtime >= seen.modified:
                    pieces.append(mean_of_seeds(read_series(str(file), selection, self._read_table).seeds))
        for piece in sorted(pieces, key=lambda piece: piece.compute[0]):
            # A file that contradicts what was seen is of another run.
            if piece.compute[-1] > curve.compute[-1] and curve.contains(piece.up_to(curve.compute[-1])):
                curve = _joined(curve, piece)
        return curve


def _joined(earlier: Curve, later: Curve) -> Curve:
    """Put before a curve those points of an earlier one that come before its first."""
    lost = earlier.compute < later.compute[0]
    compute, score = np.r_[earlier.compute[lost], later.compute], np.r_[earlier.score[lost], later.score]
    return replace(later, compute=compute, score=score)


class Alert(Event):
    """An event of a watch, with the place in the run at which it was raised."""

    compute: float
    points: int
    run: str
    """This identifies the points that the alert was raised on."""
    target: float | None


def with_misses(log: LogDriver, curve: Curve) -> Curve:
    """Give a log's curve the misses of its stored forecasts that have come due."""
    misses = []
    for stored, due in _due_forecasts(log):
        if (size := stored.size_of_miss(*last_tenth(due))) is not None:
            misses.append(Miss(stored.compute[0], due.compute[-1], size))
    return replace(curve, misses=tuple(misses))


def check_forecasts(log: LogDriver, related: Sequence[RelatedRun]) -> list[CheckedForecast]:
    """Store the forecast of the latest doubling, and check each that was stored before it came due."""
    curve = log.curve()
    checked = [stored.check(*last_tenth(due)) for stored, due in _due_forecasts(log)]
    for end in list(_doublings(curve))[-1:]:
        key, start = _forecast_key(log, end), curve.compute[end]
        latest = log.store.find(key, StoredForecast)
        latest = latest or log.store.create(key, make_forecast(with_misses(log, curve).up_to(start), related, end + 1))
        checked.append(latest.check(2 * start, None))
    return [each for each in checked if each]


def _due_forecasts(log: LogDriver) -> Iterator[tuple[StoredForecast, Curve]]:
    """Pair each stored forecast with the run up to the next doubling, whose last tenth it is checked against."""
    curve = log.curve()
    for end, due in pairwise(_doublings(curve)):
        if stored := log.store.find(_forecast_key(log, end), StoredForecast):
            yield stored, curve.up_to(curve.compute[due])


def _forecast_key(log: LogDriver, end: int) -> str:
    return f"{log.folder}/forecasts/{_name_of(log.curve(), end + 1)}.json"


def stored_alerts(log: LogDriver) -> list[Alert]:
    """Return the alerts that were raised on the run's present points, oldest first."""
    curve, folder = log.curve(), f"{log.folder}/alerts"
    found = filter(None, (log.store.find(f"{folder}/{name}", Alert) for name in log.store.backend.children(folder)))
    own = (each for each in found if each.points <= len(curve) and each.run == _name_of(curve, each.points))
    return sorted(own, key=lambda each: each.points)


def raise_alerts(log: LogDriver, advice: Advice, target: float | None) -> list[AlertKind]:
    """Store those of the advice's alerts that this run has not had before, and return their kinds."""
    curve = log.curve()
    new: list[AlertKind] = []
    had = {(each.kind, each.target) for each in stored_alerts(log)}
    for kind, message in advice.alerts.items():
        about = target if kind.startswith("target") else None
        if (kind, about) in had:
            continue
        run = _name_of(curve, len(curve))
        alert = Alert(
            id=content_id([log.folder, run, kind, about]),
            kind=kind,
            message=message,
            details={"compute": log.run.last_compute},
            compute=log.run.last_compute,
            points=len(curve),
            run=run,
            target=about,
        )
        log.store.create(f"{log.folder}/alerts/{alert.id}.json", alert)
        new.append(kind)
    return new


def _doublings(curve: Curve) -> Iterator[int]:
    """Yield the first point that allows a forecast, and then each first point with twice the compute of the last."""
    index = MIN_POINTS - 1
    while index < len(curve):
        yield index
        index = int(np.searchsorted(curve.compute, 2 * curve.compute[index]))


def _bytes_of(curve: Curve, points: int) -> bytes:
    return sha256(curve.compute[:points].tobytes() + curve.score[:points].tobytes()).digest()


# Writing a long run out as JSON takes a hundred times as long as hashing its bytes.
@cached(LRUCache(256), key=_bytes_of)
def _name_of(curve: Curve, points: int) -> str:
    # The last score is left out, since more rows of the same step may yet be averaged into it.
    return content_id([curve.compute[:points].tolist(), curve.score[: points - 1].tolist()])
