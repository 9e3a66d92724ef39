"""Chooses the forecaster's settings on real curves, and scores that choice on repositories that it did not see.

python benchmarks/forecasts.py FOLDER_OF_CURVES
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np

from rlscale.components.scaling.backtest import ALL_SHARES, PROTOCOL_SHARES, Case, cases_of, grade_forecasts
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.estimate import TAILS, Floats
from rlscale.components.scaling.families import CurvePrior, FutureDrift
from rlscale.components.scaling.forecast import Forecaster
from rlscale.components.scaling.logs.runs import read_runs
from rlscale.components.scaling.logs.series import Selection

PRIORS = [CurvePrior(*each) for each in product([(1.0, 1.0, 0.3), (1.0, 0.3, 0.1)], [1.0, 3.0, 8.0], [0.35, 0.5])]
DRIFTS = [FutureDrift(*each) for each in product([0.02, 0.035], [0.5, 1.0], [0.0, 0.2], [0.0, 0.3])]


def grade_all(cases: list[Case]) -> Floats:
    """[setting, case, (error, covered, interval score)]"""
    truth = np.array([case.truth for case in cases])
    grades = []
    for prior in PRIORS:
        forecasters = [Forecaster(case.shown, prior) for case in cases]
        for drift in DRIFTS:
            draws = [f.draws(np.array([c.compute]), drift=drift)[:, 0] for f, c in zip(forecasters, cases, strict=True)]
            grades.append(grade_forecasts(np.quantile(draws, [0.5, *TAILS], axis=1).T, truth))
    return np.array(grades)


def describe(grades: Floats) -> str:
    error, coverage, interval_score = grades.mean(axis=0)
    return f"{len(grades)} cases: error {error:.4f}, coverage {coverage:.0%}, interval score {interval_score:.3f}"


def main(folder: Path) -> None:
    cases = list(cases_of(read_runs(folder, Selection())[0], ALL_SHARES))
    grades = grade_all(cases)
    groups = np.array([case.run.group for case in cases])
    in_protocol = np.array([case.share in PROTOCOL_SHARES for case in cases])

    def best_on(rows: np.ndarray) -> int:
        return int(grades[:, rows, 2].mean(axis=1).argmin())

    print("Best on all repositories:", *list(product(PRIORS, DRIFTS))[best_on(np.full(len(cases), True))])
    low, high = (extreme(grades[:, in_protocol].mean(axis=1), axis=0) for extreme in (np.min, np.max))
    print(
        f"Over all {len(grades)} settings, from 25% and 50%: (error, coverage, score) {low.round(3)} to {high.round(3)}"
    )
    unseen = np.array([grades[best_on(groups != group), row] for row, group in enumerate(groups)])
    print("Leaving out one repository at a time")
    print("  from 25% and 50%,", describe(unseen[in_protocol]))
    print("  from 10%,", describe(unseen[~in_protocol]))

    ceilings = [(ceiling, case.truth) for case in cases if (ceiling := diagnose(case.shown).ceiling)]
    excess = np.array([truth - ceiling.high for ceiling, truth in ceilings])
    print(
        f"The ceiling was called identified in {len(ceilings)} of {len(cases)} cases. "
        f"In {np.sum(excess > 0)} the run ended above its interval, by at most {max(excess.max(), 0):.3f}."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
