"""The result of `rlscale compare`."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from rlscale.components.scaling.advice import Action, Target
from rlscale.components.scaling.allocation import LeftOver
from rlscale.components.scaling.brief import Brief
from rlscale.components.scaling.chart import Chart
from rlscale.components.scaling.diagnosis import Kind
from rlscale.components.scaling.estimate import Estimate, ScoreRange
from rlscale.components.scaling.forecast import LeanedOn
from rlscale.components.scaling.measure import MONEY, Measure
from rlscale.components.scaling.pairs import Pair
from rlscale.components.scaling.shown import Shown
from rlscale.components.scaling.sizes import Sizes


class StandingInLogUnits(BaseModel):
    ceiling: Estimate | None
    next_tier: Estimate | None
    forecast: Estimate | None


class Standing(BaseModel):
    """A forecast is None if the entry has too few points or has fallen deep, and past the tested reach."""

    name: str
    seeds: int
    compute: float
    """How far the entry has come."""
    score: float
    """Its level there, or with too few points its last score."""
    money: float | None = None
    """What its seeds have cost so far."""
    at: float
    """The entry's own compute at the comparison's `at`. At equal cost it differs between entries."""
    ceiling: Estimate | None = None
    next_tier: Estimate | None = None
    forecast: Estimate | None = None
    """At `at`, as are the next three."""
    probability_best: float | None = None
    """Among the entries that can be forecast."""
    collapse_risk: float | None = None
    leaned_on: list[LeanedOn] = []
    action: Action | None = None
    """None, as are the next two, if only a target or a study's next tier was asked about."""
    until: float | None = None
    """The compute to go on to, which for an entry that stops is where it is."""
    planned: float | None = None
    """What that costs for all its seeds, in money if there is a price and otherwise in compute."""
    look_again: float | None = None
    """With a budget, the compute at which to compare again."""
    target: Target | None = None
    probability_first: float | None = None
    """The chance of reaching the target with the least compute, or at equal cost for the least money."""
    in_log_units: StandingInLogUnits | None = None
    diagnoses: list[Kind] = []
    warnings: list[str] = []


class BudgetRange(BaseModel):
    name: str
    start: float
    end: float


class Comparison(Shown):
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    seed_spread: float
    unit: str = "compute"
    """What compute is counted in: a study's unit, or the logs' column."""
    at_equal_cost: bool = False
    """If so, the next two, the pairs and the frontier are in dollars for one seed, and not in `unit`."""
    next_tier_compute: float
    at: float
    advice: str = ""
    leader: str | None = None
    budget: float | None = None
    planned: float | None = None
    """What the advice costs. This, the budget and `saved` are money if there is a price, and otherwise compute."""
    saved: float | None = None
    """How much more it would cost to take every entry to `at`."""
    left_over: LeftOver | None = None
    """Why some of the budget is not planned, if any is not."""
    first_to_target: str | None = None
    """None if no target was given, or probably no entry reaches it."""
    entries: list[Standing]
    pairs: list[Pair] = []
    frontier: list[BudgetRange] = []
    """Which is expected to score best at each compute, as far as all can be forecast."""
    score_range: ScoreRange
    """Scores outside `in_log_units` are fractions of this."""
    sizes: list[Sizes] = []
    """Filled in by `rlscale compare`, where the entries' model sizes are known."""
    warnings: list[str] = []
    plot_file: str | None = Field(default=None, alias="plot")
    report: str | None = None
    brief: Brief = Field(default_factory=Brief, exclude=True)

    @property
    def measure(self) -> Measure:
        """What the entries are made equal in."""
        return MONEY if self.at_equal_cost else Measure(self.unit)

    @property
    def currency(self) -> Measure:
        """What costs are counted in."""
        return Measure(self.unit) if self.entries[0].money is None else MONEY

    def headline(self) -> str:
        return self.advice

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for entry in self.entries:
            forecast = entry.in_log_units.forecast if entry.in_log_units else None
            row = entry.model_dump(include={"name", "seeds", "compute", "money", "at"})
            row["score"] = self.score_range.of(entry.score)
            row["forecast"] = forecast.score if forecast else None
            row["low"] = forecast.low if forecast else None
            row["high"] = forecast.high if forecast else None
            rows.append(row | entry.model_dump(include={"probability_best", "action", "until", "planned"}))
        return rows

    def chart(self) -> Chart | None:
        return self.brief.chart
