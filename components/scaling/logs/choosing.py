"""Choosing the columns of the score and the compute, and reading columns as fractions, counts or clock times."""

import re
import shlex
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
from numpy.dtypes import StringDType

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.curve import MIN_POINTS
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.logs.labels import choose_one
from rlscale.components.scaling.logs.names import (
    compute_rank,
    is_diagnostic,
    is_held_out_score,
    is_loss,
    may_be_a_suite,
    metric_of,
    run_of,
    score_rank,
    words_of,
)
from rlscale.components.scaling.logs.table import (
    Column,
    NoSuchColumn,
    Rows,
    Table,
    has_no_values,
    is_numeric,
    to_numbers,
)

_REWARD_OF_SLIME = "rollout/raw_reward"
_WANDB_STEP = "_step"
_TRAINERS_STEP = re.compile(r"(.* )?(global|train|training|trainer) step")

# A small m is left out, since it is as likely to mean minutes.
_POWERS = {"k": "e3", "K": "e3", "M": "e6", "B": "e9"}
_SHORTENED = re.compile(r"(\d[\d.,]*)\s*(?:([kKMB])|/\s*\d[\d.,]*)")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}([T ].*)?")
_CLOCK_NAME = re.compile(r"\b(time|timestamp|date|datetime|clock|created|epoch|ts?)\b")
# Unix time from 2001 to 2096, in seconds or in any thousandth of them.
_EARLIEST, _LATEST, _TICKS_A_SECOND = 1e9, 4e9, (1, 1e3, 1e6, 1e9)

_ROUNDING = 1e-6
# A KL term that is folded into a reward takes it a little past 1.
_SURELY_OVER_ONE = 1.05
# Two samples, of 0 and 1, have a standard deviation of 0.707.
_WIDEST_SPREAD = 0.71
_PART_OF_A_REWARD = re.compile(r"rewards ?/ ?[^/]+( ?/ ?mean)?")
_THE_RANGE = (
    "the lowest and highest values that are possible, whether or not the run has reached them, "
    "as --range LOWEST HIGHEST."
)


def choose_score(table: Table, x: str | None, notes: list[str]) -> str:
    y = _only(table, score_candidates(table, x), "score", "--y")
    short = (name for name, each in table.columns.items() if len(each.rows) < MIN_POINTS and is_held_out_score(name))
    if not is_held_out_score(y) and not may_be_a_suite(y) and (held_out := next(short, None)):
        notes.append(f"The held-out '{held_out}' has fewer than {MIN_POINTS} points, so '{y}' is read in its place.")
    return y


def score_candidates(table: Table, x: str | None, *, of_any_length: bool = False) -> list[str]:
    """List the columns that are equally likely to be the score."""
    numeric = [name for name, column in table.columns.items() if name != x and is_numeric(column)]
    ranks = {name: rank for name in numeric if (rank := score_rank(name)) is not None}
    suites = [name for name in numeric if may_be_a_suite(name) and len(table.columns[name].rows) >= MIN_POINTS]
    if suites and _REWARD_OF_SLIME in map(metric_of, numeric):
        return suites
    if not ranks:
        blank = [*table.empty, *(name for name, column in table.columns.items() if has_no_values(column))]
        if unfilled := next((name for name in blank if score_rank(name) is not None), None):
            raise table.left_empty(unfilled)
        return _candidates_with_no_telling_name(table, numeric, needs_compute=x is None)
    # A score logged once or twice, such as verl's first validation, is not the curve.
    long_enough = [name for name in ranks if len(table.columns[name].rows) >= MIN_POINTS] or list(ranks)
    best = min(ranks[name] for name in long_enough)
    candidates = [name for name in (ranks if of_any_length else long_enough) if ranks[name] == best]
    if is_held_out_score(candidates[0]):
        return candidates
    return [name for name in suites if _holds_fractions(table, name)] + candidates


def _holds_fractions(table: Table, name: str) -> bool:
    values = to_numbers(table, name)
    return not table.columns[name].is_constant and not ((values < 0) | (values > 1)).any()


def _candidates_with_no_telling_name(table: Table, numeric: list[str], *, needs_compute: bool) -> list[str]:
    rest = [name for name in numeric if compute_rank(name) is None and not name.endswith(("__MIN", "__MAX"))]
    rest = [name for name in rest if name != table.axis and not is_clock(table, name)]
    diagnostics, others = list(filter(is_diagnostic, rest)), [name for name in rest if not is_diagnostic(name)]
    # If no name tells the compute either, the first of two columns is taken for it.
    one_is_compute = needs_compute and rest == numeric
    if one_is_compute and len(rest) == 2 and rest[1] in others:
        return rest[1:]
    if diagnostics and len(others) <= one_is_compute:
        raise no_score(table, diagnostics)
    return others or numeric


def no_score(table: Table, names: list[str]) -> UserError:
    has = f"a loss, '{loss}'," if (loss := next(filter(is_loss, names), None)) else f"'{names[0]}'"
    return NoSuchColumn(
        f"{table.origin} has {has} and no score. A forecast needs a column where higher is better, such as a reward "
        "or an accuracy. Log one, or name it with --y."
    )


def choose_compute(table: Table, y: str) -> str:
    if table.axis:
        return table.axis
    rows = table.columns[y].rows
    beside = [n for n, each in table.columns.items() if np.isin(rows, each.rows, assume_unique=True).mean() > 0.5]
    numeric = [name for name in beside if name != y and is_numeric(table.columns[name])]
    if named := likeliest_compute(table, numeric):
        return named
    clocks = [name for name in beside if is_clock(table, name)]
    return _only(table, clocks or [name for name in numeric if not is_loss(name)], "compute", "--x")


def likeliest_compute(table: Table, names: list[str]) -> str | None:
    """Return the column that is most like compute by its name, if any is named so."""
    ranks = {name: rank for name in names if (rank := compute_rank(name)) is not None}
    if _WANDB_STEP in ranks and any(_counts_otherwise(table, name) for name in ranks):
        del ranks[_WANDB_STEP]
    # A column such as total_steps is named like compute, and never changes.
    return min(ranks, key=lambda name: (table.columns[name].is_constant, ranks[name]), default=None)


def _counts_otherwise(table: Table, name: str) -> bool:
    """Say whether a column is the trainer's own step, while W&B's counts the calls that logged."""
    if not _TRAINERS_STEP.fullmatch(words_of(name)):
        return False
    own = table.columns[name]
    return bool(own.cells.tolist() != table.columns[_WANDB_STEP].on(own.rows).cells.tolist())


def _only(table: Table, names: list[str], role: str, flag: str) -> str:
    if not names:
        present = ", ".join(list(table.columns)[:30])
        raise UserError(f"{table.origin} has no column of numbers for the {role}. Its columns are: {present}.")
    first = table.columns[names[0]]
    copies = (table.columns[name] for name in names[1:])
    if all(np.array_equal(c.rows, first.rows) and c.cells.tolist() == first.cells.tolist() for c in copies):
        return names[0]
    options = choose_one(f"{flag} {shlex.quote(name)}" for name in names)
    raise UserError(f"{table.origin} has several columns that could be the {role}. {options}")


def with_plain_counts(table: Table, x: str | None) -> Table:
    """Spell out counts such as 1.5k and 10/2500, in the column `x` and in those that are named like compute."""
    chosen, columns = x and table.find(x), dict(table.columns)
    for name, column in table.columns.items():
        is_compute = column.is_text and (name == chosen or compute_rank(name) is not None)
        if is_compute and any((np.strings.find(column.cells, mark) > 0).any() for mark in (*_POWERS, "/")):
            cells = [
                match[1] + _POWERS.get(match[2], "") if (match := _SHORTENED.fullmatch(text)) else text
                for text in column.cells.tolist()
            ]
            columns[name] = Column(column.rows, np.array(cells, dtype=StringDType()))
    return replace(table, columns=columns)


def is_clock(table: Table, name: str) -> bool:
    column = table.columns[name]
    if _holds_dates(column):
        return True
    return bool(_CLOCK_NAME.search(words_of(name))) and is_numeric(column) and _ticks_a_second(table, name) is not None


def seconds_since_start(table: Table, name: str) -> Column:
    """Turn a column of clock times into the seconds since the earliest."""
    column = table.columns[name]
    if _holds_dates(column):
        seconds = np.array([_unix_time(table, name, *cell) for cell in zip(column.rows, column.cells, strict=True)])
    else:
        seconds = to_numbers(table, name) / (_ticks_a_second(table, name) or 1)
    return Column(column.rows, seconds - np.nanmin(seconds))


def _holds_dates(column: Column) -> bool:
    return column.is_text and bool(_DATE.fullmatch(column.cells[0]))


def _ticks_a_second(table: Table, name: str) -> float | None:
    first = to_numbers(table.on(table.columns[name].rows[:20]), name)[0]
    return next((ticks for ticks in _TICKS_A_SECOND if _EARLIEST <= first / ticks <= _LATEST), None)


def _unix_time(table: Table, name: str, row: int, text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise UserError(
            f"{table.where(row)}: '{name}' holds clock times, and '{text[:40]}' is not in the one form that is the "
            "same in every country. Write times as 2026-03-01T08:00:00, or add a column of steps."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def as_fractions(table: Table, y: str, rows: Rows, score: Floats, stated: tuple[float, float] | None) -> Floats:
    column = table.columns[y]
    has_signs = column.is_text and bool(np.strings.endswith(column.cells, "%").any())
    if stated is None and not has_signs and re.search(r"%|(?<![a-z])(percent|pct)", y.casefold()):
        if score.max() <= 1:
            raise UserError(
                f"'{y}' is named as a percentage, but no value is above 1. State --range 0 1 or --range 0 100."
            )
        stated = (0, 100)
    low, high = (0, 1) if stated is None or (has_signs and stated == (0, 100)) else stated
    if not (low < high and np.isfinite(high - low)):
        raise UserError(f"--range {low:g} {high:g} is empty. Give the lowest possible reward, then the highest.")
    fractions = (score - low) / (high - low)
    worst = int(np.maximum(-fractions, fractions - 1).argmax())
    if not -_ROUNDING <= fractions[worst] <= 1 + _ROUNDING:
        if stated is None and is_loss(y):
            raise no_score(table, [y])
        # The largest value seen says nothing of the largest possible, so only a percentage's range is guessed.
        is_percent = score.min() >= 0 and score.max() <= 100 and "reward" not in y.casefold()
        example = "If it is in percent, add --range 0 100. Otherwise state" if is_percent else "State"
        raise UserError(
            f"{table.where(rows[worst])}: '{y}' is {score[worst]:g}, outside {low:g}..{high:g}; it runs from "
            f"{score.min():g} to {score.max():g}. {example} {_THE_RANGE}"
        )
    if stated is None and not has_signs and (sign := _sign_of_a_wider_range(table, y)):
        raise UserError(
            f"{table.origin}: '{y}' may go past 1, since {sign}. A forecast that is held under 1 would level off "
            f"too soon. State {_THE_RANGE}"
        )
    return np.asarray(np.clip(fractions, 0, 1))


def _sign_of_a_wider_range(table: Table, y: str) -> str | None:
    """Say what in a log shows that a reward, whose mean has stayed within 0..1, is not bound to that."""
    own = set(words_of(metric_of(y)).split()) - {"mean", "avg"}
    if own.isdisjoint({"reward", "rewards", "score", "scores"}):
        return None
    beside = [name for name, each in table.columns.items() if run_of(name) == run_of(y) and is_numeric(each)]
    for name in beside:
        words = set(words_of(metric_of(name)).split())
        # verl grades its validation with the function that gives the scores in training.
        is_highest = words == own | {"max"} or words == {"critic", "score", "max"}
        if is_highest or words == own | {"std"}:
            largest = np.nanmax(to_numbers(table, name), initial=0)
            if largest > (_SURELY_OVER_ONE if is_highest else _WIDEST_SPREAD):
                return f"'{name}' reaches {largest:g}"
    return _sum_of_parts(table, y, beside) if metric_of(y).endswith("reward") else None


def _sum_of_parts(table: Table, y: str, beside: list[str]) -> str | None:
    """TRL adds up its reward functions, each of which may reach 1."""
    prefix, rows = y.removesuffix("reward"), table.columns[y].rows
    named = (name for name in beside if name.startswith(prefix) and _PART_OF_A_REWARD.fullmatch(name[len(prefix) :]))
    parts = [name for name in named if np.array_equal(table.columns[name].rows, rows)]
    if len(parts) < 2:
        return None
    values = np.nan_to_num([to_numbers(table, name) for name in parts])
    adds_up = np.allclose(values.sum(axis=0), np.nan_to_num(to_numbers(table, y)), atol=0.005)
    # A penalty adds nothing to the highest reward.
    gains = [name for name, each in zip(parts, values, strict=True) if each.min() >= 0 or each.max() > 0]
    return f"it is the sum of {', '.join(gains)}" if adds_up and len(gains) > 1 else None


def read_counts(table: Table) -> tuple[Floats, Floats]:
    """Return each problem's number of samples, and its number of correct ones."""
    names = [table.find(name) for name in ("problem_id", "n", "correct")]
    rows = np.unique(np.concatenate([table.columns[name].rows for name in names]))
    for name in names:
        if len(blank := np.setdiff1d(rows, table.columns[name].rows)):
            raise UserError(f"{table.where(blank[0])}: '{name}' is empty. Fill it in, or remove the row.")
    ids = table.columns[names[0]].cells.tolist()
    if str(ids[-1]).casefold() in ("total", "totals", "sum"):
        ids, rows, table = ids[:-1], rows[:-1], table.on(rows[:-1])
    if not ids:
        raise UserError(f"{table.origin} has no problems. Give it one row for each.")
    n, correct = (to_numbers(table, name, whole=True) for name in names[1:])
    are_whole = np.isfinite(n) & (n == n.round()) & (correct == correct.round())
    valid = are_whole & (n >= 1) & (correct >= 0) & (correct <= n)
    if not valid.all():
        bad = int(valid.argmin())
        raise UserError(
            f"{table.where(rows[bad])}: {correct[bad]:g} correct of {n[bad]:g}. "
            "Both must be whole numbers, with n at least 1 and correct between 0 and n."
        )
    problem, count = Counter(ids).most_common(1)[0]
    if count > 1:
        label = f"{problem:g}" if isinstance(problem, float) else problem
        raise UserError(f"{table.origin} has {count} rows for the problem '{label}'. Add them up into one row.")
    return n, correct
