"""Reading a log again and again while it is written, rotated and restarted."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from rlscale.components.core.errors import UserError
from rlscale.components.drivers.log.driver import LoggedRun, Reading
from rlscale.components.scaling.curve import Curve, mean_of_seeds
from rlscale.components.scaling.logs.names import score_rank
from rlscale.components.scaling.logs.runs import ReadTable, read_series
from rlscale.components.scaling.logs.series import Selection, Series
from rlscale.components.scaling.logs.totals import is_at_the_start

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
        return Reading(path.name, self._source, self.series, modified)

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
        selection, pieces = replace(self._selection, x=seen.x, y=seen.y, header=seen.header), []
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
