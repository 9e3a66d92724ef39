"""The result of `rlscale fit`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.advice import Advice, Target, advise, approach
from rlscale.components.scaling.brief import Brief, Fact, expected_score, table_of, way_to_target
from rlscale.components.scaling.chart import Chart
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.diagnosis import Diagnosed, Kind, check_reach
from rlscale.components.scaling.estimate import Estimate, ScoreRange, percent
from rlscale.components.scaling.forecast import TESTED_REACH, LeanedOn, describe_leaning, is_within_reach
from rlscale.components.scaling.health import Change
from rlscale.components.scaling.measure import Cost, Measure, dollars
from rlscale.components.scaling.shown import Shown
from rlscale.components.scaling.sigmoid import Sigmoid


class LevelAt(Estimate):
    compute: float
    collapse_risk: float
    money: float | None = None
    """What one seed has cost by then, from its start."""


class UnknownAt(BaseModel):
    """Stands for a forecast that was asked for past the tested reach."""

    compute: float
    money: float | None = None
    score: None = None
    low: None = None
    high: None = None
    collapse_risk: None = None


class Point(BaseModel):
    compute: float
    score: float


class FitInLogUnits(BaseModel):
    """A fit's scores as the log has them. They equal the fractions unless a range was stated."""

    first: float
    last: float
    ceiling: Estimate | None
    forecast: list[Estimate | None]
    target: float | None


class Fit(Shown):
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    name: str = ""
    format: str = ""
    x: str = "compute"
    y: str = "score"
    points: int
    first: Point
    last: Point
    seeds: int
    money: float | None = None
    """What one seed has cost so far."""
    sigmoid: Sigmoid | None
    """The least-squares fit, for comparison with ScaleRL. None unless the run rose."""
    ceiling: Estimate | None
    """None unless it is identified."""
    forecast: list[LevelAt | UnknownAt]
    target: Target | None
    advice: Advice
    collapse_risk: float | None
    """The chance that the run is collapsed at the farthest compute that is forecast."""
    leaned_on: list[LeanedOn]
    """The related runs that matter at that compute."""
    score_range: ScoreRange
    """Scores outside `in_log_units` are fractions of this."""
    in_log_units: FitInLogUnits
    diagnoses: list[Kind]
    warnings: list[str]
    health: list[dict[str, Change]] = []
    """For each seed, how its entropy, KL and lengths have changed, as far as the log has them."""
    basis: list[str] = []
    """Where the costs and the intervals come from."""
    plot_file: str | None = Field(default=None, alias="plot")
    report: str | None = None
    sketch: str = Field(default="", exclude=True)
    """The curve drawn in characters."""
    drawn: Chart | None = Field(default=None, exclude=True)

    @property
    def brief(self) -> Brief:
        seeds = f", the mean of {self.seeds} seeds" if self.seeds > 1 else ""
        name = self.name or "this run"
        headings, rows = table_of([self._cells(*each) for each in self._forecasts()])
        return Brief(
            title=f"Keep {name} going" if self.advice.action == "continue" else f"Stop {name}",
            scope=f"Read {count_of(self.points, 'point')} ({self.format}{seeds}): '{self.y}' against '{self.x}'.",
            verdict=f"{self.advice.action.capitalize()}. {self.advice.reason}",
            facts=list(self._facts()),
            chart=self.drawn,
            headings=headings,
            rows=rows,
            basis=self.basis,
            details=list(self._details()),
        )

    def headline(self) -> str:
        return self.brief.paragraph

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"compute": at.compute} | at.model_dump() | (shown.model_dump() if shown else {})
            for at, shown in self._forecasts()
        ]

    def chart(self) -> Chart | None:
        return self.drawn

    def _forecasts(self) -> list[tuple[LevelAt | UnknownAt, Estimate | None]]:
        return list(zip(self.forecast, self.in_log_units.forecast, strict=True))

    def _cells(self, at: LevelAt | UnknownAt, shown: Estimate | None) -> dict[str, str]:
        return {
            self.x: compact(at.compute),
            "Times as far": f"{compact(at.compute / self.last.compute)}x",
            "Forecast (90% interval)": str(shown or "unknown"),
            "Risk of collapse": "" if at.collapse_risk is None else percent(at.collapse_risk),
            "Cost from the start": "" if at.money is None else dollars(at.money),
        }

    def _facts(self) -> Iterator[Fact]:
        measure = Measure(self.x)
        if self.target and not self.advice.has_reached_target:
            yield way_to_target(self.target, self.score_range, measure)
        known = [(at, shown) for at, shown in self._forecasts() if isinstance(at, LevelAt)]
        if not known:
            return
        at, shown = known[0]
        place, risk = measure.place(at.compute), percent(at.collapse_risk)
        yield expected_score(shown, place)
        if "collapsed" not in self.diagnoses:
            yield Fact(
                label="Risk of collapse", figure=risk, sentence=f"The risk that it has collapsed by then is {risk}."
            )
        if at.money is None or self.money is None or at.money <= self.money:
            return
        more, each = dollars(at.money - self.money), " for each seed" if self.seeds > 1 else ""
        sentence = f"Going on to {place} costs {more}{each}, on top of the {dollars(self.money)} so far."
        yield Fact(
            label=f"Saved by not going on to {place}" if self.advice.action == "stop" else f"To go on to {place}",
            figure=more,
            sentence=sentence,
        )

    def _details(self) -> Iterator[str]:
        if self.leaned_on:
            yield describe_leaning(self.leaned_on)
        if self.in_log_units.ceiling:
            yield f"If the run keeps to its trend, it levels off at {self.in_log_units.ceiling}."
        if self.ceiling and (sigmoid := self.sigmoid):
            start, ceiling = map(self.score_range.of, (sigmoid.start, sigmoid.ceiling))
            yield (
                f"For comparison with the ScaleRL paper, a least-squares sigmoid has start {start:.3f}, "
                f"ceiling {ceiling:.3f}, midpoint {compact(sigmoid.midpoint)} and exponent {sigmoid.exponent:.2f}."
            )


def summarise_fit(
    curve: Curve,
    diagnosed: Diagnosed,
    at: Sequence[float],
    target: float | None,
    horizon: float | None = None,
    cost: Cost | None = None,
) -> Fit:
    """Forecast a curve at some computes. A target must be reached by `horizon`, which by default is the largest."""
    forecaster, diagnoses, units, now = diagnosed.forecaster, diagnosed.diagnoses, curve.units, curve.compute[-1]
    computes = np.array(at or [2 * now, TESTED_REACH * now], dtype=float)
    forecast: list[LevelAt | UnknownAt] = []
    reached = None
    if forecaster:
        columns = zip(computes, forecaster.predict(computes), forecaster.collapse_risk(computes), strict=True)
        for compute, level, risk in columns:
            money = float(cost.of(compute)) if cost else None
            if is_within_reach(compute, now):
                forecast.append(LevelAt(compute=compute, collapse_risk=risk, money=money, **dict(level)))
            else:
                forecast.append(UnknownAt(compute=compute, money=money))
        reached = None if target is None else approach(diagnosed, target).summary()
        diagnoses = diagnoses | check_reach(curve, computes.max())
    if reached and cost:
        reached.money = cost.of_amount(reached.compute)
    known = [each for each in forecast if isinstance(each, LevelAt)]
    farthest = max(known, key=lambda each: each.compute, default=None)
    return Fit(
        points=len(curve),
        first=Point(compute=curve.compute[0], score=curve.score[0]),
        last=Point(compute=curve.compute[-1], score=curve.score[-1]),
        seeds=curve.seeds,
        money=float(cost.of(now)) if cost else None,
        sigmoid=diagnosed.sigmoid,
        ceiling=diagnosed.ceiling,
        forecast=forecast,
        target=reached,
        advice=advise(diagnosed, target, horizon or computes.max()),
        collapse_risk=farthest.collapse_risk if farthest else None,
        leaned_on=forecaster.leaned_on(farthest.compute) if forecaster and farthest else [],
        score_range=units,
        in_log_units=FitInLogUnits(
            first=units.of(curve.score[0]),
            last=units.of(curve.score[-1]),
            ceiling=units.estimate(diagnosed.ceiling) if diagnosed.ceiling else None,
            forecast=[units.estimate(each) if isinstance(each, LevelAt) else None for each in forecast],
            target=None if target is None else units.of(target),
        ),
        diagnoses=list(diagnoses),
        warnings=list(diagnoses.values()),
    )
