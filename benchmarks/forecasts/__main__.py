"""Chooses the forecaster's settings on real curves, and scores each family with settings chosen without it.

python benchmarks/forecasts FOLDER_OF_CURVES
"""

import sys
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
    sweeps_of,
)
from rlscale.components.scaling.estimate import TAILS, Floats
from rlscale.components.scaling.forecast import ForecastSettings, collapse_risk
from rlscale.components.scaling.logs.runs import read_runs
from rlscale.components.scaling.logs.series import Selection


def left_out(stack: Stack, settings: dict[str, ForecastSettings]) -> Floats:
    """Return [case, (score, low, high, collapse risk)], each from the settings chosen without its family."""
    families, found = np.array([case.run.family for case in stack.cases]), np.zeros((len(stack.cases), 4))
    for family in np.unique(families):
        part = stack.where(lambda case, family=family: case.run.family == family)
        band = part.mixture(settings[family]).quantiles([0.5, *TAILS])
        found[families == family] = np.column_stack([band, collapse_risk(part.own, part.matches, settings[family])])
    return found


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


def tune_without_each_family(alone: Stack, related: Stack, unrelated: Stack) -> dict[str, ForecastSettings]:
    return {family: tune(alone, related, unrelated, family) for family in {case.run.family for case in alone.cases}}


def main(folder: Path) -> None:
    runs = read_runs(folder, Selection())[0]
    alone, related, unrelated, ceilings = prepare(runs)
    print("Best on all families:", tune(alone, related, unrelated), flush=True)
    settings = tune_without_each_family(alone, related, unrelated)

    print(f"Alone. {alone.where(lambda case: case.share == 0.5).collapsed.sum():.0f} runs collapsed.")
    ours, simple = left_out(alone, settings), simple_methods(alone)
    show_skill(alone, {"rlscale": ours} | {name: each for name, each in simple.items() if name != BORROWED_GAIN})
    show_risks(alone, ours[:, 3])
    show_advice(alone, ours[:, 0])

    print("With related runs")
    rows, with_related = [bool(case.related) for case in alone.cases], left_out(related, settings)
    others = {"alone": ours[rows], "given unrelated runs": left_out(unrelated, settings)}
    show_skill(related, {"rlscale": with_related} | others | {name: each[rows] for name, each in simple.items()})
    show_risks(related, with_related[:, 3])

    excess = np.array([truth - high for high, truth in ceilings])
    print(
        f"The ceiling was identified in {len(ceilings)} of {len(alone.cases)} cases. "
        f"In {np.sum(excess > 0)} the run ended above its interval, by at most {excess.max(initial=0):.3f}."
    )
    show_sweeps(sweeps_of(runs), settings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
