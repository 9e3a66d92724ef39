"""Logs that have been put into the store, and their use as related runs."""

import time
from collections.abc import Sequence
from typing import Literal

import numpy as np

from rlscale.components.core.hashing import content_id
from rlscale.components.core.records import Record
from rlscale.components.core.rows import column_key
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.estimate import ScoreRange
from rlscale.components.scaling.health import StoredSignal
from rlscale.components.scaling.logs.names import metric_of
from rlscale.components.scaling.logs.series import Series
from rlscale.components.scaling.logs.several_runs import MOST_RUNS
from rlscale.components.scaling.related import LEAST_LEAD, RelatedRun
from rlscale.components.storage.store import Store

LOGS_STORE = "imported"
"""The name under which logs are kept beside the studies, and of their experiment in MLflow."""
_SCORES_THAT_TELL_A_RUN = 3

Outcome = Literal["added", "extended", "unchanged"]


class ImportedRun(Record):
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

    def measures(self, series: Series) -> bool:
        """Say whether a log has the same compute and score as this run, by their names and their range."""
        own, theirs = ([column_key(each.x), column_key(metric_of(each.y))] for each in (self, series))
        return own == theirs and self.score_range == series.seeds[0].units


class Points(Record):
    """These are kept apart from their run's record, so that listing runs is quick."""

    compute: list[float]
    score: list[float]
    signals: dict[str, StoredSignal]

    def curve(self, units: ScoreRange) -> Curve:
        return Curve(np.array(self.compute), np.array(self.score), units=units)


class ImportedRuns:
    def __init__(self, store: Store) -> None:
        self._store = store
        found = (store.find(f"runs/{name}/run.json", ImportedRun) for name in store.backend.children("runs"))
        self._runs = {run.id: run for run in sorted(filter(None, found), key=lambda run: run.time)}
        self._related: dict[str, RelatedRun] = {}

    @property
    def damage(self) -> list[str]:
        return list(map(str, self._store.damage.values()))

    def points(self, run: ImportedRun) -> Points | None:
        return self._store.find(f"runs/{run.id}/points.json", Points)

    def curve(self, run: ImportedRun) -> Curve | None:
        points = self.points(run)
        return points.curve(run.score_range) if points else None

    def add(self, name: str, source: str, series: Series) -> tuple[ImportedRun, Outcome]:
        """Store a run of one seed, unless it is there already. One that has grown since is extended."""
        [curve], [signals] = series.seeds, series.signals
        first = float(curve.compute[0]), float(curve.score[0])
        alike = [run for run in self._runs.values() if run.measures(series) and run.first == first]
        known = next((run for run in alike if self._is_same_run(run, (source, name), curve)), None)
        if known and known.last_compute >= curve.compute[-1]:
            return known, "unchanged"
        stored = {measure: StoredSignal.of(signal) for measure, signal in signals.items()}
        points = Points(compute=curve.compute.tolist(), score=curve.score.tolist(), signals=stored)
        run = known or ImportedRun(
            id=content_id([source, name, series.x, series.y, points.compute, points.score]),
            time=time.time(),
            name=name,
            source=source,
            format=series.format,
            x=series.x,
            y=series.y,
            score_range=curve.units,
            settings=series.settings,
            first=first,
            last_compute=0,
        )
        run = self._runs[run.id] = run.model_copy(update={"last_compute": points.compute[-1]})
        self._store.update(f"runs/{run.id}/points.json", Points, lambda _: points)
        self._store.update(f"runs/{run.id}/run.json", ImportedRun, lambda _: run)
        return run, "extended" if known else "added"

    def _is_same_run(self, run: ImportedRun, origin: tuple[str, str], curve: Curve) -> bool:
        stored = self.curve(run)
        return bool(stored and _begin_alike(stored, curve, is_same_file=(run.source, run.name) == origin))

    def related_to(self, series: Series, curves: Sequence[Curve]) -> list[RelatedRun]:
        """Return the newest runs that measure what a log does and went further, but for the given runs themselves."""
        lead = LEAST_LEAD * min(curve.compute[-1] for curve in curves)
        further = [run for run in self._runs.values() if run.measures(series) and run.last_compute > lead]
        for run in further[-MOST_RUNS:]:
            if run.id not in self._related and (curve := self.curve(run)):
                self._related[run.id] = RelatedRun(f"imported {run.name}", curve)
        found = filter(None, (self._related.get(run.id) for run in further[-MOST_RUNS:]))
        return [run for run in found if not any(_begin_alike(run.curve, own, is_same_file=False) for own in curves)]


def _begin_alike(one: Curve, other: Curve, *, is_same_file: bool) -> bool:
    """Say whether one curve is the beginning of the other. Two runs that never scored can be so by chance."""
    shared = min(len(one), len(other))
    pairs = (one.compute, other.compute), (one.score, other.score)
    is_equal = all(np.array_equal(ours[:shared], theirs[:shared]) for ours, theirs in pairs)
    return is_equal and (is_same_file or len(np.unique(one.score[:shared])) >= _SCORES_THAT_TELL_A_RUN)
