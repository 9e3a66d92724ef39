"""Forecasts for one run. docs/forecasts.md describes the model and how well it does."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.units import first_few
from rlscale.components.scaling.estimate import TAILS, Estimate, Floats
from rlscale.components.scaling.future import ForecastSettings, Mixture, collapse_risk, forecast_mixture
from rlscale.components.scaling.related import LOG_SPEEDS, Matches, RelatedRun, match_runs
from rlscale.components.scaling.trend import Trend

METHOD = "mixture-1"
TESTED_REACH = 10
_LEAST_WEIGHT_NAMED = 0.05
_MOST_NAMED_IN_WORDS = 5


class LeanedOn(BaseModel):
    name: str
    weight: float
    """The share of the forecast that follows this related run."""
    speed: float
    """How many times as fast as that run this one seems to be."""


class Forecaster:
    def __init__(self, trend: Trend, related: Sequence[RelatedRun] = ()) -> None:
        self.trend = trend
        self.related = [run for run in related if run.can_inform(trend.curve)]

    def matches(self, compute: Floats) -> Matches | None:
        span = (float(self.trend.kept.compute[0]), self.trend.end)
        return match_runs(self.trend.smoothed, span, self.related, compute) if self.related else None

    def mixture(self, compute: Floats) -> Mixture:
        return forecast_mixture(self.trend.signs(compute), self.matches(compute), ForecastSettings())

    def band(self, compute: Floats) -> Floats:
        """Return the forecast as [(median, low, high), compute]."""
        return self.mixture(compute).quantiles([0.5, *TAILS]).T

    def predict(self, compute: Floats) -> list[Estimate]:
        return [Estimate(score=score, low=low, high=high) for score, low, high in self.band(compute).T]

    def collapse_risk(self, compute: Floats) -> Floats:
        return collapse_risk(self.trend.signs(compute), self.matches(compute), ForecastSettings())

    def leaned_on(self, compute: float) -> list[LeanedOn]:
        """List the related runs that matter to the forecast at a compute, the weightiest first."""
        if not self.related:
            return []
        parts = len(self.related) * len(LOG_SPEEDS)
        weights = self.mixture(np.array([compute])).weight[0, -parts:].reshape(len(self.related), -1)
        # Many runs may share the weight, so each is judged beside the weightiest.
        shares = weights.sum(axis=1)
        named = [
            LeanedOn(name=run.name, weight=share, speed=np.exp(np.average(LOG_SPEEDS, weights=weight)))
            for run, share, weight in zip(self.related, shares, weights, strict=True)
            if shares.sum() >= _LEAST_WEIGHT_NAMED and share >= _LEAST_WEIGHT_NAMED * shares.max()
        ]
        return sorted(named, key=lambda each: -each.weight)

    def borrowed_share(self, compute: float) -> float:
        """Return the share of the forecast at a compute that follows the runs that it leans on."""
        return sum(each.weight for each in self.leaned_on(compute))


def describe_leaning(leaned_on: Sequence[LeanedOn]) -> str:
    shares = first_few([f"{each.name} ({each.weight:.0%})" for each in leaned_on], _MOST_NAMED_IN_WORDS)
    return f"The forecast leans on these related runs, each with its weight: {shares}."
