"""Forecasting the end of finished runs from their beginnings, beside simpler methods."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.estimate import TAILS, Floats
from rlscale.components.scaling.forecast import Forecaster
from rlscale.components.scaling.sigmoid import bootstrap_sigmoid, fit_sigmoid

OURS = "rlscale"
PROTOCOL_SHARES = (0.25, 0.5)
ALL_SHARES = (0.5, 0.25, 0.1)
_MISS_PENALTY = 2 / (1 - (TAILS[1] - TAILS[0]))
_RESAMPLES = 4000


@dataclass(frozen=True)
class Run:
    name: str
    group: str
    """Runs of one group, such as a repository, are not independent."""
    curve: Curve


@dataclass(frozen=True)
class Case:
    run: Run
    share: float
    shown: Curve
    compute: float
    truth: float


class Difference(BaseModel):
    """Our figure less a baseline's, so below 0 is better. The 90% interval resamples groups, and needs three."""

    value: float
    low: float | None
    high: float | None


class Skill(BaseModel):
    method: str
    error: float
    coverage: float | None
    interval_score: float | None
    error_difference: Difference | None = None
    interval_score_difference: Difference | None = None


class Section(BaseModel):
    shown: list[float]
    """The shares of each run's compute that were shown."""
    reach: float
    cases: int
    groups: int
    methods: list[Skill]


class Backtest(BaseModel):
    runs: int
    protocol: Section | None
    by_reach: list[Section]
    warnings: list[str] = []


def cases_of(runs: Sequence[Run], shares: Sequence[float]) -> Iterator[Case]:
    for run in runs:
        compute, score = run.curve.compute, run.curve.score
        last_tenth = compute >= 0.9 * compute[-1]
        for share in shares:
            if len(shown := run.curve.up_to(share * compute[-1])) >= MIN_POINTS:
                yield Case(run, share, shown, float(compute[last_tenth].mean()), float(score[last_tenth].mean()))


def _ours(case: Case) -> Sequence[float]:
    [level] = Forecaster(case.shown).predict(np.array([case.compute]))
    return level.score, level.low, level.high


def _no_change(case: Case) -> Sequence[float]:
    shown = case.shown
    return float(shown.score[shown.compute >= 0.8 * shown.compute[-1]].mean()), np.nan, np.nan


def _least_squares(case: Case) -> Sequence[float]:
    low, high = np.quantile(bootstrap_sigmoid(case.shown, case.compute), TAILS)
    return float(fit_sigmoid(case.shown)(np.array(case.compute))), low, high


_METHODS: dict[str, Callable[[Case], Sequence[float]]] = {
    OURS: _ours,
    "no change": _no_change,
    "least-squares sigmoid": _least_squares,
}


def grade_forecasts(forecasts: Floats, truth: Floats) -> Floats:
    """Grade forecasts [case, (score, low, high)] as [case, (absolute error, covered, interval score)]."""
    score, low, high = forecasts.T
    miss = np.maximum(0, np.maximum(low - truth, truth - high))
    covered = np.where(np.isnan(miss), np.nan, miss == 0)
    return np.column_stack([abs(score - truth), covered, high - low + _MISS_PENALTY * miss])


def backtest_runs(runs: Sequence[Run]) -> Backtest:
    cases = list(cases_of(runs, ALL_SHARES))
    if not cases:
        raise UserError(f"No run has {MIN_POINTS} points in its first half. Use runs with more evaluations.")
    truth = np.array([case.truth for case in cases])
    grades = {name: grade_forecasts(np.array(list(map(method, cases))), truth) for name, method in _METHODS.items()}
    by_reach = (_section(cases, grades, [share]) for share in ALL_SHARES)
    return Backtest(
        runs=len(runs), protocol=_section(cases, grades, PROTOCOL_SHARES), by_reach=[*filter(None, by_reach)]
    )


def _section(cases: Sequence[Case], grades: dict[str, Floats], shares: Sequence[float]) -> Section | None:
    rows = [index for index, case in enumerate(cases) if case.share in shares]
    if not rows:
        return None
    groups = [cases[row].run.group for row in rows]
    methods = []
    for name, graded in grades.items():
        error, coverage, interval_score = (None if np.isnan(mean) else mean for mean in graded[rows].mean(axis=0))
        skill = Skill(method=name, error=error or 0.0, coverage=coverage, interval_score=interval_score)
        if name != OURS:
            gaps = (grades[OURS] - graded)[rows]
            skill.error_difference = _difference(gaps[:, 0], groups)
            skill.interval_score_difference = None if interval_score is None else _difference(gaps[:, 2], groups)
        methods.append(skill)
    reach = float(np.median([cases[row].compute / cases[row].shown.compute[-1] for row in rows]))
    return Section(shown=list(shares), reach=reach, cases=len(rows), groups=len(set(groups)), methods=methods)


def _difference(gaps: Floats, groups: Sequence[str]) -> Difference:
    names, group = np.unique(groups, return_inverse=True)
    if len(names) < 3:
        return Difference(value=gaps.mean(), low=None, high=None)
    picks = np.random.default_rng(0).integers(len(names), size=(_RESAMPLES, len(names)))
    low, high = np.quantile(np.bincount(group, gaps)[picks].sum(1) / np.bincount(group)[picks].sum(1), TAILS)
    return Difference(value=gaps.mean(), low=low, high=high)
