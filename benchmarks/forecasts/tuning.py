"""Fitting each case once, and searching for the settings that forecast the cases best."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np
from scipy.optimize import approx_fprime, minimize

from rlscale.components.scaling.backtest import (
    ALL_SHARES,
    NEARLY_AS_FAR,
    ForecastCase,
    Run,
    cases_of,
    family_weights,
)
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.forecast import (
    CollapseSettings,
    Forecaster,
    ForecastSettings,
    Mixture,
    OwnSettings,
    RelatedSettings,
    collapse_risk,
    forecast_mixture,
)
from rlscale.components.scaling.level import has_collapsed
from rlscale.components.scaling.related import LOG_SPEEDS, Matches, RelatedRun
from rlscale.components.scaling.trend import OwnSigns, Trend

# Every search starts from these round guesses and is pulled gently towards them, never towards the shipped settings.
GUESS = ForecastSettings(
    CollapseSettings(odds=0.1, per_share_lost=5, runs_worth=5, usual_share=0.1),
    OwnSettings(0.1, 0.2, 1, 0.5, 1, 2, optimism=0.1, collapse_weight=0.7),
    RelatedSettings(
        0.01, 0.1, 5, 5, 0.1, odds=60, match_power=0.5, kinship_power=3, closing=0.5, width=0.04, width_per_gain=0.2
    ),
)
PULL = 2e-3
# The 5% and 95% points are left out of the loss, since a few collapses would decide them.
CHANCES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
Arrays = TypeVar("Arrays", OwnSigns, Matches)


@dataclass(frozen=True)
class Stack:
    """Many cases as rows of the arrays that the model takes, so that trying a setting needs no new fit."""

    cases: list[ForecastCase]
    own: OwnSigns
    matches: Matches | None

    def where(self, keep: Callable[[ForecastCase], object]) -> "Stack":
        rows = [row for row, case in enumerate(self.cases) if keep(case)]
        own, matches = (
            each and type(each)(*(array[rows] for array in astuple(each))) for each in (self.own, self.matches)
        )
        return Stack([self.cases[row] for row in rows], own, matches)

    @property
    def truth(self) -> Floats:
        return np.array([case.truth for case in self.cases])

    @property
    def collapsed(self) -> Floats:
        return 1.0 * has_collapsed(self.truth, np.array([c.run.as_related.smoothed.level.max() for c in self.cases]))

    @property
    def weights(self) -> Floats:
        """Weigh each share shown alike, and within it a family of n cases as the square root of n."""
        shares, weights = np.array([case.share for case in self.cases]), np.zeros(len(self.cases))
        for share in np.unique(shares):
            weights[shares == share] = family_weights([c.run.family for c in self.cases if c.share == share])
        return weights / weights.sum()

    def mixture(self, settings: ForecastSettings) -> Mixture:
        return forecast_mixture(self.own, self.matches, settings)


def stacked(rows: Sequence[Arrays]) -> Arrays:
    return type(rows[0])(*(np.concatenate(arrays) for arrays in zip(*map(astuple, rows), strict=True)))


def padded(matches: Matches | None, runs: int) -> Matches:
    arrays = np.array(astuple(matches)) if matches else np.zeros((len(fields(Matches)), 1, 0, len(LOG_SPEEDS)))
    return Matches(*np.pad(arrays, [(0, 0), (0, 0), (0, runs - arrays.shape[2]), (0, 0)]))


def strangers(case: ForecastCase, runs: Sequence[Run], rng: np.random.Generator) -> list[RelatedRun]:
    """Pick as many runs of other families as the case has related runs."""
    far_enough = NEARLY_AS_FAR * case.run.curve.compute[-1]
    others = [run for run in runs if run.family != case.run.family and run.curve.compute[-1] >= far_enough]
    return [others[index].as_related for index in rng.permutation(len(others))[: len(case.related)]]


def prepare(runs: Sequence[Run]) -> tuple[Stack, Stack, Stack, Stack, list[tuple[float, float]]]:
    """Fit each case once. Return them alone, with their sweep, with unrelated runs and with their family.

    The last result is the identified ceilings beside the truths.
    """
    cases, rng = list(cases_of(runs, ALL_SHARES)), np.random.default_rng(0)
    of_strangers = [replace(case, related=strangers(case, runs, rng)) for case in cases]
    of_families = list(cases_of([replace(run, group=run.family) for run in runs], ALL_SHARES))
    kinds = cases, of_strangers, of_families
    own, matches, ceilings = [], [], []
    for case, *others in zip(*kinds, strict=True):
        trend, compute = Trend(case.shown), np.array([case.compute])
        own.append(trend.signs(compute))
        matches.append([Forecaster(trend, each.related).matches(compute) for each in (case, *others)])
        if not trend.fall and trend.ceiling_is_identified:
            ceilings.append((trend.ceiling.high, case.truth))
    stacks = []
    for kind, found in zip(kinds, zip(*matches, strict=True), strict=True):
        most = max(len(case.related) for case in kind)
        stacks.append(Stack(kind, stacked(own), stacked([padded(each, most) for each in found])))
    sweeps, unrelated, families = stacks
    sweeps, unrelated = (each.where(lambda case: case.related) for each in (sweeps, unrelated))
    return Stack(cases, stacked(own), None), sweeps, unrelated, families, ceilings


Loss = Callable[[ForecastSettings], float]


def quantile_loss(stack: Stack) -> Callable[[ForecastSettings], Loss]:
    """Return the pinball loss near some settings. Quantiles are found once there, then moved by the density."""
    truth, weights = stack.truth[:, None], stack.weights

    def near(settings: ForecastSettings) -> Loss:
        mixture = stack.mixture(settings)
        quantiles = mixture.quantiles(CHANCES)
        below = mixture.chance_below(quantiles)
        density = (mixture.chance_below(quantiles + 1e-4) - below) / 1e-4 + 1e-3
        inside = (quantiles > 0) & (quantiles < 1)

        def loss(other: ForecastSettings) -> float:
            miss = truth - quantiles + inside * (stack.mixture(other).chance_below(quantiles) - below) / density
            return float(weights @ (np.hypot(miss, 0.003) / 2 + (CHANCES - 0.5) * miss).sum(axis=1))

        return loss

    return near


def collapse_loss(stack: Stack) -> Callable[[ForecastSettings], Loss]:
    collapsed, weights = stack.collapsed, stack.weights

    def loss(settings: ForecastSettings) -> float:
        risk = collapse_risk(stack.own, stack.matches, settings).clip(1e-6, 1 - 1e-6)
        return float(-weights @ np.log(np.where(collapsed, risk, 1 - risk)))

    return lambda _: loss


def search(
    settings: ForecastSettings, part: str, losses: Sequence[tuple[float, Callable[[ForecastSettings], Loss]]]
) -> ForecastSettings:
    """Minimise a weighted sum of losses over the logarithms of one part of the settings."""
    guess = getattr(GUESS, part)

    def changed(logs: Floats) -> ForecastSettings:
        return replace(settings, **{part: type(guess)(*(np.exp(logs) * astuple(guess)).tolist())})

    def value_and_slope(logs: Floats) -> tuple[float, Any]:
        local = [(weight, near(changed(logs))) for weight, near in losses]

        def total(nearby: Floats) -> float:
            return 100 * (sum(weight * loss(changed(nearby)) for weight, loss in local) + PULL * nearby @ nearby)

        return total(logs), approx_fprime(logs, total, 1e-5)

    start = np.zeros(len(fields(guess)))
    bounds, limits = [(-3, 3)] * len(start), {"maxfun": 20, "ftol": 1e-4}
    return changed(minimize(value_and_slope, start, jac=True, method="L-BFGS-B", bounds=bounds, options=limits).x)


def tune(alone: Stack, related: Stack, unrelated: Stack, without: str | None = None) -> ForecastSettings:
    alone, related, unrelated = (s.where(lambda c: c.run.family != without) for s in (alone, related, unrelated))
    settings = search(GUESS, "collapse", [(1, collapse_loss(alone)), (1, collapse_loss(related))])
    settings = search(settings, "own", [(1, quantile_loss(alone))])
    return search(settings, "related", [(1, quantile_loss(related)), (1, quantile_loss(unrelated))])
