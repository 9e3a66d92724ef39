"""Logs that have been imported into the store, and their use as related runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.hashing import content_id
from rlscale.components.core.rows import column_key
from rlscale.components.drivers.log.driver import LogDriver, LoggedRun, Reading
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.logs.names import metric_of
from rlscale.components.scaling.logs.runs import MOST_RUNS
from rlscale.components.scaling.logs.series import Series
from rlscale.components.scaling.related import LEAST_LEAD, RelatedRun
from rlscale.components.storage.store import Store

_SCORES_THAT_TELL_A_RUN = 3

Outcome = Literal["added", "extended", "labelled", "unchanged"]


class ImportedRuns:
    def __init__(self, store: Store) -> None:
        self._store = store
        found = (LogDriver(store, f"runs/{name}") for name in store.backend.children("runs"))
        oldest_first = sorted((log for log in found if log.stored), key=lambda log: log.run.time)
        self.logs = {log.id: log for log in oldest_first}
        self._related: dict[str, RelatedRun] = {}

    @property
    def _runs(self) -> list[LoggedRun]:
        return [log.run for log in self.logs.values()]

    @property
    def damage(self) -> list[str]:
        return list(map(str, self._store.damage.values()))

    def add(self, reading: Reading, task: str | None) -> tuple[LogDriver, Outcome]:
        """Store a run, unless it is there already. One that has grown since is extended.

        With no `task`, a run that is there already keeps its own.
        """
        series, [curve] = reading.series, reading.series.seeds
        known = next((run for run in self._runs if self._is_same_run(run, reading)), None)
        outcome: Outcome
        if known is None:
            origin = [reading.source, reading.name, series.x, series.y]
            run_id = content_id([*origin, curve.compute.tolist(), curve.score.tolist()])
            log, outcome = self._advance(run_id, reading), "added"
        elif known.last_compute < curve.compute[-1]:
            # It keeps its name, even if it has grown in a copy of its file.
            log, outcome = self._advance(known.id, replace(reading, name=known.name, source=known.source)), "extended"
        else:
            log = self.logs[known.id]
            outcome = "labelled" if task and task != known.task else "unchanged"
        if task and task != log.run.task:
            log.set_task(task)
        return log, outcome

    def _advance(self, run_id: str, reading: Reading) -> LogDriver:
        log = self.logs[run_id] = LogDriver(self._store, f"runs/{run_id}", lambda *_: reading)
        log.advance()
        return log

    def _is_same_run(self, run: LoggedRun, reading: Reading) -> bool:
        [curve] = reading.series.seeds
        if run.first != (curve.compute[0], curve.score[0]) or not _measures_alike(run, reading.series):
            return False
        stored = self.logs[run.id].curve()
        is_same_file = (run.source, run.name) == (reading.source, reading.name)
        return len(stored) > 0 and _begin_alike(stored, curve, is_same_file=is_same_file)

    def task_of(self, series: Series, curves: Sequence[Curve]) -> str | None:
        """Return the task under which these runs themselves were imported, if there is one and no other."""
        firsts = [(curve.compute[0], curve.score[0]) for curve in curves]
        alike = [run for run in self._runs if run.task and run.first in firsts and _measures_alike(run, series)]
        tasks = {run.task for run in alike if _is_one_of(self.logs[run.id].curve(), curves)}
        return tasks.pop() if len(tasks) == 1 else None

    def related_to(self, series: Series, curves: Sequence[Curve], task: str | None) -> list[RelatedRun]:
        """Return a task's newest runs that measure what a log does and went further, but for the given runs."""
        lead = LEAST_LEAD * min(curve.compute[-1] for curve in curves)
        own_task = (run for run in self._runs if run.task == task)
        further = [run for run in own_task if _measures_alike(run, series) and run.last_compute > lead]
        return self._as_related(further[-MOST_RUNS:], but_for=curves)

    def why_none_counts(self, series: Series, task: str) -> str | None:
        """Say why no run of a task can be related to a log, whatever their lengths."""
        runs = [run for run in self._runs if run.task == task]
        if not runs:
            tasks = sorted({run.task for run in self._runs if run.task})
            fix = suggest(task, tasks) if tasks else "Import them with the same --task."
            return f"No imported run is of the task '{task}'. {fix}"
        if not any(_measures_alike(run, series) for run in runs):
            return f"No imported run of the task '{task}' has this log's columns and range. {_measure_of(runs[-1])}"
        return None

    def named(self, name: str, series: Series, curves: Sequence[Curve]) -> list[RelatedRun]:
        """Return the runs with a name or an id, but for the given runs themselves."""
        runs = [run for run in self._runs if name in (run.name, run.id)]
        if not runs:
            names = [run.name for run in self._runs]
            raise UserError(f"No imported run is named '{name}'. {suggest(name, names) if names else 'Import it.'}")
        if len(runs) > 1:
            listed = "".join(f"\n  imported:{run.id} ({run.source})" for run in runs)
            raise UserError(f"Several imported runs are named '{name}'. Choose by the id:{listed}")
        if not _measures_alike(runs[0], series):
            raise UserError(
                f"A related run needs this log's columns and range. {_measure_of(runs[0])} "
                "Read both with the same --x, --y and --range."
            )
        return self._as_related(runs, but_for=curves)

    def _as_related(self, runs: Sequence[LoggedRun], but_for: Sequence[Curve]) -> list[RelatedRun]:
        related = []
        for run in runs:
            curve = self.logs[run.id].curve()
            if len(curve) and not _is_one_of(curve, but_for):
                # Each is kept, so that a watch smooths it once and not at every look.
                related.append(self._related.setdefault(run.id, RelatedRun(f"imported {run.name}", curve)))
        return related


def _measures_alike(run: LoggedRun, series: Series) -> bool:
    """Say whether a log has the same compute and score as a run, by their names and their range."""
    own, theirs = ([column_key(each.x), column_key(metric_of(each.y))] for each in (run, series))
    return own == theirs and run.score_range == series.seeds[0].units


def _measure_of(run: LoggedRun) -> str:
    low, high = run.score_range.low, run.score_range.high
    return f"The imported {run.name} has '{metric_of(run.y)}', from {low:g} to {high:g}, against '{run.x}'."


def _is_one_of(curve: Curve, curves: Sequence[Curve]) -> bool:
    return any(_begin_alike(curve, own, is_same_file=False) for own in curves)


def _begin_alike(one: Curve, other: Curve, *, is_same_file: bool) -> bool:
    """Say whether one curve is the beginning of the other. Two runs that never scored can be so by chance."""
    shared = min(len(one), len(other))
    pairs = (one.compute, other.compute), (one.score, other.score)
    is_equal = all(np.array_equal(ours[:shared], theirs[:shared]) for ours, theirs in pairs)
    return is_equal and (is_same_file or len(np.unique(one.score[:shared])) >= _SCORES_THAT_TELL_A_RUN)
