"""Logs that have been put into the store, and their use as related runs."""

import time
from collections.abc import Sequence
from typing import Literal

import numpy as np

from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.hashing import content_id
from rlscale.components.core.records import Record
from rlscale.components.core.rows import column_key
from rlscale.components.core.settings.fields import optional
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.estimate import ScoreRange
from rlscale.components.scaling.health import StoredSignal
from rlscale.components.scaling.logs.names import metric_of
from rlscale.components.scaling.logs.runs import MOST_RUNS
from rlscale.components.scaling.logs.series import Series
from rlscale.components.scaling.related import LEAST_LEAD, RelatedRun
from rlscale.components.storage.store import Store

LOGS_STORE = "imported"
"""The name under which logs are kept beside the studies, and of their experiment in MLflow."""
_SCORES_THAT_TELL_A_RUN = 3

Outcome = Literal["added", "extended", "labelled", "unchanged"]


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
    task: str | None = optional(None)
    """The user's name for the run's task, which a log does not tell."""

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

    def add(self, name: str, source: str, series: Series, task: str | None) -> tuple[ImportedRun, Outcome]:
        """Store a run of one seed, unless it is there already. One that has grown since is extended.

        With no `task`, a run that is there already keeps its own.
        """
        [curve], [signals] = series.seeds, series.signals
        first = float(curve.compute[0]), float(curve.score[0])
        alike = [run for run in self._runs.values() if run.measures(series) and run.first == first]
        known = next((run for run in alike if self._is_same_run(run, (source, name), curve)), None)
        task = task or (known.task if known else None)
        if known and known.last_compute >= curve.compute[-1]:
            if task == known.task:
                return known, "unchanged"
            return self._save(known.model_copy(update={"task": task})), "labelled"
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
        self._store.update(f"runs/{run.id}/points.json", Points, lambda _: points)
        run = self._save(run.model_copy(update={"last_compute": points.compute[-1], "task": task}))
        return run, "extended" if known else "added"

    def _save(self, run: ImportedRun) -> ImportedRun:
        self._runs[run.id] = run
        return self._store.update(f"runs/{run.id}/run.json", ImportedRun, lambda _: run)

    def _is_same_run(self, run: ImportedRun, origin: tuple[str, str], curve: Curve) -> bool:
        stored = self.curve(run)
        return bool(stored and _begin_alike(stored, curve, is_same_file=(run.source, run.name) == origin))

    def task_of(self, series: Series, curves: Sequence[Curve]) -> str | None:
        """Return the task under which these runs themselves were imported, if there is one and no other."""
        firsts = [(curve.compute[0], curve.score[0]) for curve in curves]
        alike = [run for run in self._runs.values() if run.task and run.first in firsts and run.measures(series)]
        tasks = {run.task for run in alike if (own := self._as_related(run)) and _is_one_of(own, curves)}
        return tasks.pop() if len(tasks) == 1 else None

    def related_to(self, series: Series, curves: Sequence[Curve], task: str | None) -> list[RelatedRun]:
        """Return a task's newest runs that measure what a log does and went further, but for the given runs."""
        lead = LEAST_LEAD * min(curve.compute[-1] for curve in curves)
        own_task = (run for run in self._runs.values() if run.task == task)
        further = [run for run in own_task if run.measures(series) and run.last_compute > lead]
        found = filter(None, map(self._as_related, further[-MOST_RUNS:]))
        return [run for run in found if not _is_one_of(run, curves)]

    def why_none_counts(self, series: Series, task: str) -> str | None:
        """Say why no run of a task can be related to a log, whatever their lengths."""
        runs = [run for run in self._runs.values() if run.task == task]
        if not runs:
            tasks = sorted({run.task for run in self._runs.values() if run.task})
            fix = suggest(task, tasks) if tasks else "Import them with the same --task."
            return f"No imported run is of the task '{task}'. {fix}"
        if not any(run.measures(series) for run in runs):
            return f"No imported run of the task '{task}' has this log's columns and range. {_measure_of(runs[-1])}"
        return None

    def named(self, name: str, series: Series, curves: Sequence[Curve]) -> list[RelatedRun]:
        """Return the runs with a name or an id, but for the given runs themselves."""
        runs = [run for run in self._runs.values() if name in (run.name, run.id)]
        if not runs:
            names = [run.name for run in self._runs.values()]
            raise UserError(f"No imported run is named '{name}'. {suggest(name, names) if names else 'Import it.'}")
        if len(runs) > 1:
            listed = "".join(f"\n  imported:{run.id} ({run.source})" for run in runs)
            raise UserError(f"Several imported runs are named '{name}'. Choose by the id:{listed}")
        if not runs[0].measures(series):
            raise UserError(
                f"A related run needs this log's columns and range. {_measure_of(runs[0])} "
                "Read both with the same --x, --y and --range."
            )
        return [run for run in filter(None, map(self._as_related, runs)) if not _is_one_of(run, curves)]

    def _as_related(self, run: ImportedRun) -> RelatedRun | None:
        if run.id not in self._related and (curve := self.curve(run)):
            self._related[run.id] = RelatedRun(f"imported {run.name}", curve)
        return self._related.get(run.id)


def _measure_of(run: ImportedRun) -> str:
    low, high = run.score_range.low, run.score_range.high
    return f"The imported {run.name} has '{metric_of(run.y)}', from {low:g} to {high:g}, against '{run.x}'."


def _is_one_of(run: RelatedRun, curves: Sequence[Curve]) -> bool:
    return any(_begin_alike(run.curve, own, is_same_file=False) for own in curves)


def _begin_alike(one: Curve, other: Curve, *, is_same_file: bool) -> bool:
    """Say whether one curve is the beginning of the other. Two runs that never scored can be so by chance."""
    shared = min(len(one), len(other))
    pairs = (one.compute, other.compute), (one.score, other.score)
    is_equal = all(np.array_equal(ours[:shared], theirs[:shared]) for ours, theirs in pairs)
    return is_equal and (is_same_file or len(np.unique(one.score[:shared])) >= _SCORES_THAT_TELL_A_RUN)
