"""Compute that does not simply rise in a log: steps that go back, amounts for each step, counts that start again."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rlscale.components.core.errors import UserError
from rlscale.components.core.units import count_of
from rlscale.components.scaling.curve import MIN_POINTS
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.logs.choosing import likeliest_compute
from rlscale.components.scaling.logs.labels import split_seeds
from rlscale.components.scaling.logs.names import counts_steps, is_amount_of_a_step, metric_of, words_of
from rlscale.components.scaling.logs.table import (
    Column,
    Rows,
    Table,
    finite_pairs,
    is_numeric,
    without_closing_rows,
)

_MOST_RESTARTS = 1000
_SHARE_THAT_IS_THE_START = 0.05

_POSITION = "position in the log"
_FEWEST_VALUES = 3
# A run's first step is often slow. More would move a growing log's compute after its first forecast.
_FIRST_VALUES = 5
_SO_FAR = re.compile(r"\b(seen|cumulative|cum|so far|consumed)\b")


@dataclass(frozen=True)
class LastRun:
    kept: Rows
    """The positions of the last run's points, less those that it went back on."""
    new_runs: list[int]
    """The positions at which each run after the first begins."""
    resumed: list[int]
    """The positions at which the last run was resumed."""


def is_at_the_start(compute: Floats, landing: float) -> bool:
    """Say whether going back to some compute starts a run again, as opposed to resuming it."""
    first, second = compute[0], compute[min(1, len(compute) - 1)]
    return bool(landing <= max(second, first + _SHARE_THAT_IS_THE_START * (compute[-1] - first)))


def last_run(compute: Floats, score: Floats, *, is_growing: bool) -> LastRun:
    """Follow a log's points in the order in which they were written. Rows in any other order are all kept."""
    falls = (np.flatnonzero(np.diff(compute) < 0) + 1).tolist()
    if not 0 < len(falls) <= min(max(1, len(compute) // 4), _MOST_RESTARTS) or _is_sorted_as_text(compute):
        return LastRun(np.arange(len(compute)), [], [])
    kept, new_runs, resumed = np.arange(falls[0]), list[int](), list[int]()
    for begin, end in pairwise([*falls, len(compute)]):
        new, before = np.arange(begin, end), np.sort(compute[kept])
        repeated = np.isin(compute[new], before)
        copied = np.isin(compute[new] + 1j * score[new], compute[kept] + 1j * score[kept])
        # One row alone is more likely a corrected score, unless more are about to be written.
        disagrees = (repeated & ~copied).any() and (is_growing or len(new) > 1)
        interleaves = not repeated.any() and len(kept) >= MIN_POINTS and len(new) > 2 and compute[end - 1] > before[0]
        if (disagrees or interleaves) and is_at_the_start(before, compute[begin]):
            kept, new_runs, resumed = new, [*new_runs, begin], []
        elif disagrees:
            kept, resumed = np.r_[kept[compute[kept] < compute[begin]], new], [*resumed, begin]
        else:
            kept = np.r_[kept, new]
    return LastRun(kept, new_runs, resumed)


def has_rows_in_a_row(compute: Floats) -> bool:
    """Say whether most steps have several rows, one after the other, as where each sample or minibatch has one."""
    distinct = len(np.unique(compute))
    return bool(np.sum(np.diff(compute) == 0) == len(compute) - distinct >= distinct / 2)


def _is_sorted_as_text(compute: Floats) -> bool:
    return all(f"{earlier:.15g}" <= f"{later:.15g}" for earlier, later in pairwise(compute))


@dataclass(frozen=True)
class RunningTotal:
    steps: Floats
    totals: Floats
    last_amount: float

    @classmethod
    def from_zero(cls, steps: Floats, totals: Floats, last_amount: float) -> "RunningTotal":
        if steps[0] > 0:
            steps, totals = np.r_[0, steps], np.r_[0, totals]
        return cls(steps, totals, last_amount)

    def at(self, steps: Floats) -> Floats:
        beyond = np.maximum(steps - self.steps[-1], 0)
        return np.asarray(np.interp(steps, self.steps, self.totals) + beyond * self.last_amount)


@dataclass(frozen=True)
class Summing:
    """How the column `x` becomes a running total along the column `step`."""

    table: Table
    """The log's table, with a column of positions if it has no steps."""
    x: str
    step: str
    kind: Literal["amounts", "broken total"]

    def total_of(self, seed: Rows, y: str, notes: list[str], *, is_growing: bool) -> RunningTotal:
        """Add up the last run among a seed's rows that has a score in the column `y`."""
        rows, steps, values = values_by_row(self.table.on(seed), self.x, y, self.step)
        if not len(rows):
            raise UserError(f"{self.table.origin} has a seed with no '{self.x}'. Choose another column with --x.")
        if values.min() < 0:
            where = self.table.where(rows[values.argmin()])
            raise UserError(f"{where}: the compute '{self.x}' is negative. Choose another with --x.")
        steps, values = _by_step(steps, values, is_growing=is_growing, adds=self.kind == "amounts")
        if self.kind == "amounts":
            totals, rate = self._summed(steps, values, notes), values[-1]
        else:
            steps, totals = self._mended(steps, values, notes)
            rate = totals[-1] / max(steps[-1], 1)
        return RunningTotal.from_zero(steps, totals, rate)

    def _mended(self, steps: Floats, values: Floats, notes: list[str]) -> tuple[Floats, Floats]:
        resets = np.r_[False, _is_reset(values)]
        if resets.any():
            notes.append(f"'{self.x}' starts again while the steps go on, as after a restart. Its parts are added up.")
        totals = values + np.cumsum(np.where(resets, np.r_[0, values[:-1]], 0))
        sound = totals >= np.maximum.accumulate(totals)
        if dips := int(np.sum(~sound)):
            notes.append(f"'{self.x}' dips for {count_of(dips, 'step')}, where the values on either side stand in.")
        return steps[sound], totals[sound]

    def _summed(self, steps: Floats, amounts: Floats, notes: list[str]) -> Floats:
        totals, missing = add_up(steps, amounts)
        note = f"'{self.x}' holds an amount for each step, so the compute is its sum."
        if missing:
            note += f" It has no value for {count_of(missing, 'step')}, where the nearest values stand in."
        notes.append(note)
        return totals


def add_up(steps: Floats, amounts: Floats) -> tuple[Floats, int]:
    """Return the running total of an amount for each step, and for how many steps the nearest amounts stood in."""
    before, skipped = max(steps[0] - 1, 0), np.maximum(np.diff(steps) - 1, 0)
    start = before * np.median(amounts[:_FIRST_VALUES])
    totals = start + np.cumsum(amounts + np.r_[0, skipped * (amounts[:-1] + amounts[1:]) / 2])
    return totals, round(before + skipped.sum())


def summing_for(table: Table, x: str, y: str, *, is_growing: bool) -> Summing | None:
    """Say how a column of compute must be added up, or return None if it is a running total as it stands."""
    if counts_steps(x) or re.search(r"\b(epochs?|position)\b", words_of(x)):
        return None
    rows = table.columns[x].rows
    beside = (name for name, each in table.columns.items() if counts_steps(name) and len(each.on(rows).rows))
    step = likeliest_compute(table, [name for name in beside if is_numeric(table.columns[name])])
    if step is None or table.columns[step].is_constant:
        step, table = _POSITION, replace(table, columns=table.columns | {_POSITION: _positions(table, rows)})
    if is_amount_of_a_step(x):
        return Summing(table, x, step, "amounts")
    _, steps, values = values_by_row(table.on(split_seeds(table, rows)[0]), x, y, step)
    if len(values) < _FEWEST_VALUES:
        return None
    if step == _POSITION:
        return Summing(table, x, step, "amounts") if _stay_level(values) else None
    if (np.diff(values) > 0).all() and (np.diff(steps) < 0).any():
        # It is the steps that start again, as at each epoch.
        return None
    steps, values = _by_step(steps, values, is_growing=is_growing, adds=False)
    if len(values) < _FEWEST_VALUES:
        return None
    rises, falls = np.count_nonzero(np.diff(values) > 0), np.count_nonzero(np.diff(values) < 0)
    resets = np.count_nonzero(_is_reset(values))
    wavers = falls > rises / 4 or falls - resets > rises / 10
    if wavers or (not rises and values[0] > 0):
        return Summing(table, x, step, "amounts")
    if falls:
        return Summing(table, x, step, "broken total")
    words = words_of(metric_of(x))
    may_creep_up = "tokens" in words and not _SO_FAR.search(words)
    return Summing(table, x, step, "amounts") if may_creep_up and not grows_with_steps(steps, values) else None


def grows_with_steps(steps: Floats, tokens: Floats) -> bool:
    """Tell a running total from one step's count, which can rise too as answers get longer."""
    return bool(tokens[-1] - tokens[0] >= 0.1 * (steps[-1] - steps[0]) * tokens[0] / max(steps[0], 1))


def _stay_level(values: Floats) -> bool:
    """Tell amounts from totals in rows of any order: they go up and down, and none is far below the others."""
    changes = np.diff(values)
    are_sorted = min(np.sum(changes > 0), np.sum(changes < 0)) < np.count_nonzero(changes) / 4
    return bool(not are_sorted and np.quantile(values, 0.1) > np.median(values) / 2)


def _is_reset(totals: Floats) -> NDArray[np.bool_]:
    # A value that is missing for one step, and logged as 0, is followed by one that is as high as before.
    stays_lower = np.r_[totals[2:] < totals[:-2], True]
    return np.asarray((totals[1:] < totals[:-1] / 2) & stays_lower[: len(totals) - 1])


def _positions(table: Table, rows: Rows) -> Column:
    positions = np.zeros(len(rows))
    for seed in split_seeds(table, rows):
        own = np.isin(rows, seed)
        positions[own] = np.arange(1, own.sum() + 1)
    return Column(rows, positions)


def values_by_row(table: Table, x: str, y: str, step: str) -> tuple[Rows, Floats, Floats]:
    """Return the rows that have a step and a number in `x`, with those two."""
    if not {x, step} <= table.columns.keys():
        return np.empty(0, np.intp), np.empty(0), np.empty(0)
    rows = np.intersect1d(table.columns[x].rows, table.columns[step].rows, assume_unique=True)
    if not len(rows := without_closing_rows(table, (x, step), rows, [])):
        return rows, np.empty(0), np.empty(0)
    rows, steps, values = finite_pairs(table, step, x, rows)
    falls, end = np.flatnonzero(np.diff(steps) < 0) + 1, len(rows)
    if y in table.columns and len(falls) <= len(rows) / 4:
        # Steps that go back after the last score are those of a run that has not been scored yet.
        end = min(falls[rows[falls] > table.columns[y].rows[-1]], default=end)
    return rows[:end], steps[:end], values[:end]


def _by_step(steps: Floats, values: Floats, *, is_growing: bool, adds: bool) -> tuple[Floats, Floats]:
    """Return the last run's value at each step. With `adds`, a step that is logged in parts gets their sum."""
    kept = last_run(steps, values, is_growing=is_growing).kept
    steps, values = steps[kept], values[kept]
    distinct, from_end, group = np.unique(steps[::-1], return_index=True, return_inverse=True)
    if adds and has_rows_in_a_row(steps):
        return distinct, np.bincount(group, values[::-1]).astype(float)
    return distinct, values[::-1][from_end]
