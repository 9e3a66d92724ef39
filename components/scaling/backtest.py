"""Trying the forecasts on finished runs, beside simpler methods."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.curve import MIN_POINTS, Curve, last_tenth
from rlscale.components.scaling.estimate import TAILS, Floats
from rlscale.components.scaling.forecast import Forecaster
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.sigmoid import bootstrap_sigmoid, fit_sigmoid
from rlscale.components.scaling.trend import Trend

OURS, OURS_ALONE, BORROWED_GAIN = "rlscale", "rlscale, run alone", "borrowed gain"
PROTOCOL_SHARES = (0.25, 0.5)
ALL_SHARES = (0.5, 0.25, 0.1)
NEARLY_AS_FAR = 0.9
_FEWEST_RELATED = 2
_MISS_PENALTY = 2 / (1 - (TAILS[1] - TAILS[0]))
_RESAMPLES = 4000


@dataclass(frozen=True)
class Run:
    name: str
    family: str
    """Runs of one family share code or authors, and so are not independent."""
    curve: Curve
    group: str = ""
    """Runs of one group are one sweep, and are each other's related runs."""

    @cached_property
    def as_related(self) -> RelatedRun:
        return RelatedRun(self.name, self.curve)


@dataclass(frozen=True)
class ForecastCase:
    run: Run
    share: float
    shown: Curve
    compute: float
    truth: float
    related: list[RelatedRun]


class Difference(BaseModel):
    """Our figure less a baseline's, so below 0 is better. The 90% interval resamples families, and needs three."""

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
    """The number of families."""
    methods: list[Skill]


class SweepSkill(BaseModel):
    method: str
    budget: float | None
    """The share that it might spend of the compute that running everything takes."""
    regret: float
    """The best final level less that of the best run that reached its end, as a mean over sweeps."""
    worst_regret: float
    compute: float
    """The share that it spent."""
    regret_difference: Difference | None = None
    """For halving, beside our rule on the same budget."""


class Sweeps(BaseModel):
    sweeps: int
    runs: int
    methods: list[SweepSkill]


class Backtest(BaseModel):
    runs: int
    protocol: Section | None
    """From a quarter and a half of each run together. This and `by_reach` forecast each run alone."""
    by_reach: list[Section]
    related: list[Section]
    """Of the cases that have related runs; empty unless asked for."""
    sweeps: Sweeps | None = None
    warnings: list[str] = []
    plot: str | None = None


def present_level(curve: Curve) -> float:
    """Return the mean score of a curve's last fifth."""
    return float(curve.score[curve.compute >= 0.8 * curve.compute[-1]].mean())


def cases_of(runs: Sequence[Run], shares: Sequence[float]) -> Iterator[ForecastCase]:
    for run in runs:
        end = run.curve.compute[-1]
        related = [
            other.as_related
            for other in runs
            if other is not run and other.group == run.group and other.curve.compute[-1] >= NEARLY_AS_FAR * end
        ]
        if len(related) < _FEWEST_RELATED:
            related = []
        for share in shares:
            if len(shown := run.curve.up_to(share * end)) >= MIN_POINTS:
                yield ForecastCase(run, share, shown, *last_tenth(run.curve), related)


def family_weights(families: Sequence[str]) -> Floats:
    """Weigh cases so that a family of n counts as the square root of n, and all of them as 1."""
    sizes = Counter(families)
    weights = np.array([sizes[family] for family in families]) ** -0.5
    return np.asarray(weights / weights.sum())


def borrowed_gain(case: ForecastCase) -> float:
    """Add to the run's present level what its related runs went on to gain, the most alike counting most."""
    shown, gains, weights = case.shown, [], []
    for other in (run.curve for run in case.related):
        theirs = Curve(shown.compute, np.interp(shown.compute, other.compute, other.score))
        late = np.linspace(0.95, 1.05, 21) * case.compute
        gains.append(np.interp(late, other.compute, other.score).mean() - present_level(theirs))
        weights.append(1 / (np.mean((shown.score - theirs.score) ** 2) + 1e-4))
    return float(np.clip(present_level(shown) + np.average(gains, weights=weights), 0, 1))


def baselines(case: ForecastCase) -> dict[str, Sequence[float]]:
    """Return the simpler methods' forecasts as (score, low, high)."""
    low, high = np.quantile(bootstrap_sigmoid(case.shown, case.compute), TAILS)
    return {
        "no change": (present_level(case.shown), np.nan, np.nan),
        "least-squares sigmoid": (float(fit_sigmoid(case.shown)(np.array(case.compute))), low, high),
        BORROWED_GAIN: (borrowed_gain(case) if case.related else np.nan, np.nan, np.nan),
    }


def grade_forecasts(forecasts: Floats, truth: Floats) -> Floats:
    """Grade forecasts [case, (score, low, high)] as [case, (absolute error, covered, interval score)]."""
    score, low, high = forecasts.T
    miss = np.maximum(0, np.maximum(low - truth, truth - high))
    covered = np.where(np.isnan(miss), np.nan, miss == 0)
    return np.column_stack([abs(score - truth), covered, high - low + _MISS_PENALTY * miss])


def backtest_runs(runs: Sequence[Run], *, with_related: bool) -> Backtest:
    """Forecast the end of each run from its beginning."""
    cases = list(cases_of(runs, ALL_SHARES))
    if not cases:
        raise UserError(f"No run has {MIN_POINTS} points in its first half. Use runs with more evaluations.")
    if with_related and not any(case.related for case in cases):
        raise UserError(
            f"No run has {_FEWEST_RELATED} others in its group that went {NEARLY_AS_FAR:g} times as far. "
            "Give the runs of one sweep the same `group` in INDEX.csv, or leave out --related."
        )
    forecasts = [_forecasts(case, with_related) for case in cases]
    truth = np.array([case.truth for case in cases])
    grades = {name: grade_forecasts(np.array([each[name] for each in forecasts]), truth) for name in forecasts[0]}
    alone = {OURS: grades[OURS_ALONE]} | {n: grades[n] for n in grades if n not in (OURS, OURS_ALONE, BORROWED_GAIN)}
    by_reach = (_section(cases, alone, [share], False) for share in ALL_SHARES)
    related = (_section(cases, grades, [share], True) for share in ALL_SHARES if with_related)
    return Backtest(
        runs=len(runs),
        protocol=_section(cases, alone, PROTOCOL_SHARES, False),
        by_reach=list(filter(None, by_reach)),
        related=list(filter(None, related)),
    )


def _forecasts(case: ForecastCase, with_related: bool) -> dict[str, Sequence[float]]:
    trend, compute = Trend(case.shown), np.array([case.compute])
    alone = Forecaster(trend).band(compute)[:, 0].tolist()
    ours = Forecaster(trend, case.related).band(compute)[:, 0].tolist() if with_related else alone
    return {OURS: ours, OURS_ALONE: alone, **baselines(case)}


def _section(
    cases: Sequence[ForecastCase], grades: dict[str, Floats], shares: Sequence[float], only_related: bool
) -> Section | None:
    rows = [index for index, case in enumerate(cases) if case.share in shares and (case.related or not only_related)]
    if not rows:
        return None
    families = [cases[row].run.family for row in rows]
    methods = []
    for name, graded in grades.items():
        means = family_weights(families) @ graded[rows]
        error, coverage, interval_score = (None if np.isnan(mean) else mean for mean in means)
        skill = Skill(method=name, error=error or 0.0, coverage=coverage, interval_score=interval_score)
        if name != OURS:
            gaps = (grades[OURS] - graded)[rows]
            skill.error_difference = difference(gaps[:, 0], families)
            skill.interval_score_difference = None if interval_score is None else difference(gaps[:, 2], families)
        methods.append(skill)
    reach = float(np.median([cases[row].compute / cases[row].shown.compute[-1] for row in rows]))
    return Section(shown=list(shares), reach=reach, cases=len(rows), groups=len(set(families)), methods=methods)


def difference(gaps: Floats, families: Sequence[str], weights: Floats | None = None) -> Difference:
    names, family = np.unique(families, return_inverse=True)
    weights = family_weights(families) if weights is None else weights
    if len(names) < 3:
        return Difference(value=weights @ gaps, low=None, high=None)
    picks = np.random.default_rng(0).integers(len(names), size=(_RESAMPLES, len(names)))
    totals, sizes = (np.bincount(family, each)[picks].sum(axis=1) for each in (weights * gaps, weights))
    low, high = np.quantile(totals / sizes, TAILS)
    return Difference(value=weights @ gaps, low=low, high=high)
