"""Chooses the forecaster's settings on real curves, and scores each family with settings chosen without it.

python benchmarks/forecasts FOLDER_OF_CURVES
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from stopping import show_sweeps
from tuning import Stack, prepare, tune

from rlscale.components.scaling.advice import LEAST_GAIN_OF_A_DOUBLING
from rlscale.components.scaling.backtest import (
    ALL_SHARES,
    BORROWED_GAIN,
    baselines,
    difference,
    family_weights,
    grade_forecasts,
)
from rlscale.components.scaling.estimate import TAILS, Floats
from rlscale.components.scaling.forecast import (
    ForecastSettings,
    allowed_factor,
    collapse_risk,
    cuts_to_check,
    stretched,
)
from rlscale.components.scaling.logs.runs import read_runs
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.misses import factor_for
from rlscale.components.scaling.sweeps import sweeps_of

SPREADS = (0.3, 0.5, 0.8, 1.2)
Settings = dict[str, ForecastSettings]
"""For each family, those that were chosen without it."""


def left_out(stack: Stack, settings: Settings, alone: Stack | None = None) -> Floats:
    """Return [case, (score, low, high, collapse risk)], each from the settings chosen without its family.

    Given every case `alone`, the intervals learn their width from the misses of the related runs.
    """
    families, found = np.array([case.run.family for case in stack.cases]), np.zeros((len(stack.cases), 4))
    for family in np.unique(families):
        part, chosen = stack.where(lambda case, family=family: case.run.family == family), settings[family]
        mixture = part.mixture(chosen)
        if alone:
            mixture = stretched(mixture, part.own, learned_factors(part, alone, chosen))
        band = mixture.quantiles([0.5, *TAILS])
        found[families == family] = np.column_stack([band, collapse_risk(part.own, part.matches, chosen)])
    return found


def learned_factors(stack: Stack, alone: Stack, settings: ForecastSettings) -> Floats:
    cuts = [(case.run.name, case.share) for case in alone.cases]
    sizes = dict(zip(cuts, alone.mixture(settings).sizes_of_misses(alone.truth), strict=True))
    factors = []
    for case in stack.cases:
        checked = cuts_to_check([run for run in case.related if run.can_inform(case.shown)], case.shown.compute[-1])
        factors.append(factor_for([sizes[run.name, share] for run, share in checked], settings.spread_between_labs))
    return allowed_factor(stack.own, np.array(factors))


def with_spreads(stack: Stack, alone: Stack, settings: Settings) -> Settings:
    """Give each family the spread between labs that has the best interval score on the others."""
    scores = {}
    for spread in SPREADS:
        tried = {family: replace(each, spread_between_labs=spread) for family, each in settings.items()}
        scores[spread] = stack.weights * grade_forecasts(left_out(stack, tried, alone)[:, :3], stack.truth)[:, 2]
    print("Interval score by the spread between labs:", {s: round(float(each.sum()), 4) for s, each in scores.items()})
    families = np.array([case.run.family for case in stack.cases])
    best = {family: min(SPREADS, key=lambda s: scores[s][families != family].sum()) for family in settings}
    return {family: replace(each, spread_between_labs=best[family]) for family, each in settings.items()}


def show_skill(stack: Stack, methods: dict[str, Floats]) -> None:
    """Print each method's figures at each share, and how the first method's error differs from the others'."""
    grades = {name: grade_forecasts(forecasts[:, :3], stack.truth) for name, forecasts in methods.items()}
    for share in ALL_SHARES:
        rows = [row for row, case in enumerate(stack.cases) if case.share == share]
        families = [stack.cases[row].run.family for row in rows]
        print(f"  From {share:.0%}, {len(rows)} cases: error, coverage, interval score; the first's error less this")
        for name, graded in grades.items():
            error, coverage, interval_score = family_weights(families) @ graded[rows]
            gap = difference((next(iter(grades.values())) - graded)[rows, 0], families)
            print(f"    {name:24} {error:.4f} {coverage:5.1%} {interval_score:.3f}; {gap.value:+.4f}", end="")
            print("" if gap.low is None else f" ({gap.low:+.4f} to {gap.high:+.4f})")


def show_risks(stack: Stack, risk: Floats) -> None:
    for low, high in [(0, 0.05), (0.05, 0.3), (0.3, 1.01)]:
        if (rows := (risk >= low) & (risk < high)).any():
            given, happened = (np.average(each[rows], weights=stack.weights[rows]) for each in (risk, stack.collapsed))
            print(f"  Collapse risk from {low:.0%}: {rows.sum()} cases, given {given:.1%}, collapsed {happened:.1%}")


def show_advice(stack: Stack, forecast: Floats) -> None:
    """Print what runs went on to gain from their halfway point, by what `fit` would have advised there."""
    halfway = np.array([case.share == 0.5 for case in stack.cases])
    goes_on = forecast - stack.own.level >= LEAST_GAIN_OF_A_DOUBLING
    for action, rows in (("continue", halfway & goes_on), ("stop", halfway & ~goes_on)):
        gain, weights = (stack.truth - stack.own.level)[rows], stack.weights[rows]
        mean, large = (np.average(each, weights=weights) for each in (gain, gain > 0.05))
        print(f"  Told to {action} halfway: {rows.sum()} runs, which gained {mean:+.3f}, and {large:.0%} over 0.05")


def simple_methods(stack: Stack) -> dict[str, Floats]:
    found = [baselines(case) for case in stack.cases]
    return {name: np.array([each[name] for each in found]) for name in found[0]}


def tune_without_each_family(alone: Stack, related: Stack, unrelated: Stack) -> Settings:
    return {family: tune(alone, related, unrelated, family) for family in {case.run.family for case in alone.cases}}


def main(folder: Path) -> None:
    runs = read_runs(folder, Selection())[0]
    alone, related, unrelated, families, ceilings = prepare(runs)
    print("Best on all families:", tune(alone, related, unrelated), flush=True)
    settings = with_spreads(families, alone, tune_without_each_family(alone, related, unrelated))

    print(f"Alone. {alone.where(lambda case: case.share == 0.5).collapsed.sum():.0f} runs collapsed.")
    ours, simple = left_out(alone, settings), simple_methods(alone)
    show_skill(alone, {"rlscale": ours} | {name: each for name, each in simple.items() if name != BORROWED_GAIN})
    show_risks(alone, ours[:, 3])
    show_advice(alone, ours[:, 0])

    print("With related runs")
    rows, with_related = [bool(case.related) for case in alone.cases], left_out(related, settings, alone)
    others = {
        "with the usual width": left_out(related, settings),
        "alone": ours[rows],
        "given unrelated runs": left_out(unrelated, settings, alone),
    }
    show_skill(related, {"rlscale": with_related} | others | {name: each[rows] for name, each in simple.items()})
    show_risks(related, with_related[:, 3])

    print("With the family's finished runs, where it has any")
    learned, usual = left_out(families, settings, alone), left_out(families, settings)
    show_skill(families, {"rlscale": learned, "with the usual width": usual, "alone": ours})

    excess = np.array([truth - high for high, truth in ceilings])
    print(
        f"The ceiling was identified in {len(ceilings)} of {len(alone.cases)} cases. "
        f"In {np.sum(excess > 0)} the run ended above its interval, by at most {excess.max(initial=0):.3f}."
    )
    show_sweeps(sweeps_of(runs), settings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
