"""What a log says of its cost: the seconds and the tokens that a run had taken at each point of its curve."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rlscale.components.core.errors import UserError
from rlscale.components.core.units import count_of
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.logs.choosing import is_clock, seconds_since_start
from rlscale.components.scaling.logs.names import counts_steps, is_amount_of_a_step, metric_of, run_of, words_of
from rlscale.components.scaling.logs.table import Column, Table, is_numeric, to_numbers
from rlscale.components.scaling.logs.totals import (
    RunningTotal,
    add_up,
    grows_with_steps,
    has_rows_in_a_row,
    last_run,
    values_by_row,
)

Resource = Literal["seconds", "tokens"]

_SECONDS_IN = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_TIME_UNIT = "(s|secs?|seconds|mins?|minutes|h|hrs?|hours)"
# Best first. Each must match the whole name. A bare "time" could be in any unit, and is not among them.
_NAMES: dict[Resource, tuple[str, ...]] = {
    "seconds": (
        rf"(train )?((elapsed|total)( time)? {_TIME_UNIT}|elapsed( time)?)|runtime( {_TIME_UNIT})?"
        r"|seconds|minutes|hours|relative time process",
        r"timing s step|(train |perf )?(time|seconds) per (step|iter|iteration)|(time|timing) (step|total)|total time"
        rf"|(train |timing train )?(total )?step (time|duration|seconds)( {_TIME_UNIT})?",
        rf"relative time( wall)?|wall( ?clock)?( ?time)?( {_TIME_UNIT})?",
    ),
    "tokens": (
        r"(train |progress )?(num input tokens seen|(num|total) tokens|tokens (seen|so far)|cumulative tokens)",
        r"perf total num tokens|(train |progress )?(tokens( per step)?|step tokens)|\w+ actor n tokens",
    ),
}
_INCLUDES_PAUSES = re.compile(r"relative time( wall)?|wall.*")
_BETWEEN_STEPS = re.compile(r"timing s (testing|save checkpoint)|eval seconds")
# Tinker counts prompts and answers apart.
_PARTS_OF_THE_TOKENS = ("env/all/total_ob_tokens", "env/all/total_ac_tokens")
_DURATION = re.compile(
    r"(?:(?P<d>\d+) ?d(?:ays?,)? ?)?(?:(?P<h>\d+)(?:h ?|:(?=\d+:)))?(?:(?P<m>\d+)[m:] ?)?(?:(?P<s>\d+(?:\.\d+)?)s?)?"
)
_NEIGHBOURS = 5
_SHORTEST_PAUSE = 300
_TIMES_THE_USUAL = 3
# Rows that follow each other faster were copied into the log after the run.
_LEAST_SECONDS_A_ROW = 0.05


@dataclass(frozen=True)
class Spent:
    """A run's running total of seconds or of tokens, from its first step."""

    column: str
    compute: Floats
    """That of the curve's points."""
    totals: Floats
    notes: tuple[str, ...] = ()
    """What had to be estimated. They matter only where the totals are used."""

    def along(self, compute: Floats) -> "Spent":
        """Put the points on another axis, where some may fall together."""
        distinct, from_end = np.unique(compute[::-1], return_index=True)
        return replace(self, compute=distinct, totals=self.totals[::-1][from_end])


def cost_rank(name: str, resource: Resource) -> int | None:
    words = words_of(metric_of(name))
    return next((rank for rank, pattern in enumerate(_NAMES[resource]) if re.fullmatch(pattern, words)), None)


def tells_cost(name: str) -> bool:
    is_a_part = name in _PARTS_OF_THE_TOKENS or _BETWEEN_STEPS.fullmatch(words_of(name))
    return bool(is_a_part) or any(cost_rank(name, resource) is not None for resource in _NAMES)


def read_spent(table: Table, resource: Resource, axis: str, y: str, places: Floats) -> Spent | None:
    """Return what the one run in a table had spent at some places along the column `axis`, if the table tells."""
    for name, is_wall_clock, beside in _candidates(table, resource, y):
        # A column that nobody asked for must not make a log unreadable.
        with suppress(UserError):
            own = replace(table, columns=table.columns | {name: beside})
            step, steps = _steps_at(own, name, axis, y, places)
            notes: list[str] = []
            if total := _total(own, name, step, y, resource, notes, is_wall_clock=is_wall_clock):
                return Spent(name, places, total.at(steps), tuple(notes))
    return None


def _candidates(table: Table, resource: Resource, y: str) -> Iterator[tuple[str, bool, Column]]:
    """Yield the columns that may tell, best first, as seconds or tokens, and whether each runs on in a pause."""
    names = [name for name in table.columns if run_of(name) in ("", run_of(y)) and name != y]
    ranks = {name: rank for name in names if (rank := cost_rank(name, resource)) is not None}
    if resource == "seconds":
        ranks |= {name: len(_NAMES[resource]) for name in names if _is_clock(table, name)}
    for name in sorted(ranks, key=ranks.__getitem__):
        with suppress(UserError):
            if _is_clock(table, name):
                column, is_wall_clock = seconds_since_start(table, name), True
            else:
                column = _as_numbers(table, name)
                is_wall_clock = bool(_INCLUDES_PAUSES.fullmatch(words_of(metric_of(name))))
            # In a W&B export, the runs share a column of time, and each has its own rows of it.
            yield name, is_wall_clock, column.on(table.columns[y].rows) if run_of(y) != run_of(name) else column
    if resource == "tokens" and all(name in table.columns for name in _PARTS_OF_THE_TOKENS):
        prompts, answers = (table.columns[name] for name in _PARTS_OF_THE_TOKENS)
        if np.array_equal(prompts.rows, answers.rows) and not (prompts.is_text or answers.is_text):
            yield " + ".join(_PARTS_OF_THE_TOKENS), False, Column(prompts.rows, prompts.cells + answers.cells)


def _is_clock(table: Table, name: str) -> bool:
    if name in table.clocks:
        return True
    with suppress(UserError):
        return is_clock(table, name) and not re.search(r"\b(eta|remaining|end|finish)\b", words_of(name))
    return False


def _as_numbers(table: Table, name: str) -> Column:
    column = table.columns[name]
    if not is_numeric(column):
        return Column(column.rows, np.array([_seconds_in(text) for text in column.cells.tolist()]))
    unit = re.search(rf"\b{_TIME_UNIT}$", words_of(name))
    values = to_numbers(table, name, whole="tokens" in name.casefold())
    return Column(column.rows, values * (_SECONDS_IN[unit[0][0]] if unit else 1))


def _seconds_in(text: str) -> float:
    """Read a duration such as 2h 53m 37s or 1 day, 2:30:48."""
    if not (match := _DURATION.fullmatch(text)):
        return np.nan
    return sum(float(amount) * _SECONDS_IN[unit] for unit, amount in match.groupdict().items() if amount)


def _steps_at(table: Table, name: str, axis: str, y: str, places: Floats) -> tuple[str, Floats]:
    """Return the column that counts the steps beside a cost, and its values at some places. The axis may stand in."""
    rows, found = table.columns[name].rows, {}
    for step, column in table.columns.items():
        is_beside = counts_steps(step) and run_of(step) in ("", run_of(y)) and len(column.on(rows).rows) > len(rows) / 2
        if is_beside and step != axis and is_numeric(column):
            along, steps, _ = _last_values(*values_by_row(table, step, y, axis)[1:])
            if len(steps) > 1 and (np.diff(steps) >= 0).all() and steps[-1] > steps[0]:
                found[step] = np.interp(places, np.r_[0, along], np.r_[0, steps])
    if counts_steps(axis) or not found:
        found[axis] = places
    # W&B's own step counts the calls that logged. Of the others, a faster one counts samples or updates.
    step = min(found, key=lambda each: (metric_of(each) in ("_step", "Step"), found[each][-1], each != axis))
    return step, found[step]


def _last_values(steps: Floats, values: Floats) -> tuple[Floats, Floats, NDArray[np.bool_]]:
    """Return the steps in order, the last value at each, and whether the run was resumed on the way to the next."""
    run = last_run(steps, values, is_growing=False)
    distinct, from_end = np.unique(steps[run.kept][::-1], return_index=True)
    return distinct, values[run.kept][::-1][from_end], np.isin(distinct[1:], steps[run.resumed])


def _total(
    table: Table, name: str, step: str, y: str, resource: Resource, notes: list[str], *, is_wall_clock: bool
) -> RunningTotal | None:
    _, logged_steps, logged = values_by_row(table, name, y, step)
    steps, values, resumes = _last_values(logged_steps, logged)
    if len(steps) < 2 or values.min() < 0 or values.max() == 0:
        return None
    is_named_so = is_amount_of_a_step(name)
    if not is_named_so and _keeps_rising(steps, values):
        if resource == "seconds" and np.median(np.diff(values)) < _LEAST_SECONDS_A_ROW:
            return None
        return _mended(name, steps, values, resumes, notes, is_wall_clock=is_wall_clock)
    # With gaps, an amount that is not named for a step could as well be that of the whole gap.
    is_of_a_step = (counts_steps(step) or step == "position") and (is_named_so or np.median(np.diff(steps)) == 1)
    is_of_a_sample = has_rows_in_a_row(logged_steps) and not np.isin(logged, values).all()
    is_a_mean = resource == "tokens" and not is_named_so and bool((values % 1).any())
    if is_wall_clock or not is_of_a_step or is_of_a_sample or is_a_mean:
        return None
    totals, missing = add_up(steps, values)
    if missing:
        notes.append(f"'{name}' has no value for {count_of(missing, 'step')}, where the nearest values stand in.")
    if resource == "seconds":
        totals = totals + _seconds_between_steps(table, step, y, steps, values)
    return RunningTotal.from_zero(steps, totals, float(np.median(values[-_NEIGHBOURS:])))


def _keeps_rising(steps: Floats, values: Floats) -> bool:
    """Tell a running total, which may start again a few times, from amounts, which waver or creep up."""
    rises = np.diff(values) > 0
    if np.count_nonzero(np.diff(values) < 0) > np.count_nonzero(rises) / 4 or not rises.any():
        return False
    return grows_with_steps(steps, values[0] + np.r_[0, np.cumsum(np.diff(values) * rises)]) and bool(
        np.ptp(values) > values.max() / 4 or rises.all()
    )


def _mended(
    name: str, steps: Floats, values: Floats, resumes: NDArray[np.bool_], notes: list[str], *, is_wall_clock: bool
) -> RunningTotal | None:
    """Join a total's parts. Across a restart or a pause, the steps count as those around them do."""
    gaps, gains = np.diff(steps), np.diff(values)
    # After a value that is missing, and logged as 0, the next is as high as before.
    comes_back = np.r_[False, (gains[:-1] < 0) & (values[2:] >= values[:-2])]
    broken = resumes | (gains < 0) | comes_back
    if broken.all():
        return None
    if broken.any():
        notes.append(f"'{name}' is joined across {count_of(int(np.sum(broken & ~comes_back)), 'restart')}.")
    pace = _usual_pace(steps[1:], gains / gaps, ~broken)
    if is_wall_clock and (pauses := _pauses(steps[1:], gains, pace * gaps) & ~broken).any():
        hours = np.sum((gains - pace * gaps)[pauses]) / 3600
        notes.append(f"Left out of '{name}': {count_of(int(pauses.sum()), 'pause')}, of {hours:.1f} hours in all.")
        broken |= pauses
    start = pace[0] * steps[0]
    # A counter that is far too low at the log's first step began at a resume.
    if values[0] > start / _TIMES_THE_USUAL:
        start = values[0]
    elif steps[0] > 2 * gaps[0]:
        notes.append(f"'{name}' begins late, so the steps before it count as its first ones do.")
    totals = start + np.r_[0, np.cumsum(np.where(broken, pace * gaps, gains))]
    return RunningTotal.from_zero(steps, totals, pace[-1])


def _usual_pace(steps: Floats, paces: Floats, sound: NDArray[np.bool_]) -> Floats:
    """Return, at each step, the median of the sound paces around it."""
    from scipy.ndimage import median_filter

    usual = median_filter(paces[sound], size=min(2 * _NEIGHBOURS + 1, int(sound.sum())) - 1 | 1, mode="mirror")
    return np.asarray(np.interp(steps, steps[sound], usual))


def _pauses(steps: Floats, seconds: Floats, usual: Floats) -> NDArray[np.bool_]:
    """Find the long waits, but for those that come at even intervals, as evaluations and checkpoints do."""
    waits = seconds - usual
    is_long = (seconds > _TIMES_THE_USUAL * usual) & (waits > _SHORTEST_PAUSE)
    if is_long.sum() < 2:
        return is_long
    intervals, long = np.diff(steps[is_long]), waits[is_long]
    if len(long) == 2:
        recur = long.max() < 1.5 * long.min()
    else:
        recur = np.mean(np.isclose(intervals, np.median(intervals), rtol=0.1)) > 0.5
    return is_long & (waits > _TIMES_THE_USUAL * np.median(long)) if recur else is_long


def _seconds_between_steps(table: Table, step: str, y: str, steps: Floats, seconds: Floats) -> Floats:
    """Return the running total of evaluations and saves, as far as a step's own time leaves them out."""
    totals = np.zeros(len(steps))
    for name, column in table.columns.items():
        if run_of(name) == run_of(y) and _BETWEEN_STEPS.fullmatch(words_of(metric_of(name))) and is_numeric(column):
            at, extra, _ = _last_values(*values_by_row(table, name, y, step)[1:])
            has_it = np.isin(steps, at)
            if not has_it.any():
                continue
            # Some releases of verl count them in the step, and others do not.
            others = np.interp(steps[has_it], steps[~has_it], seconds[~has_it]) if not has_it.all() else 0
            if np.median(seconds[has_it] - others - extra[np.isin(at, steps)] / 2) < 0:
                totals += np.r_[0, np.cumsum(extra)][np.searchsorted(at, steps, side="right")]
    return totals
