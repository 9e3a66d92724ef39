"""How many real runs a study would have stopped for a collapse, and how many of those went on to pass their peak.

python benchmarks/collapses.py FOLDER_OF_CURVES
"""

import sys
from pathlib import Path

import numpy as np

from rlscale.components.scaling.curve import Curve, last_tenth
from rlscale.components.scaling.level import Smoothed, has_surely_collapsed
from rlscale.components.scaling.logs.runs import read_runs
from rlscale.components.scaling.logs.series import Selection

MOST_POINTS = 40


def as_a_study_sees_it(curve: Curve) -> Curve:
    """Thin a dense log to two points for each doubling."""
    if len(curve) <= MOST_POINTS:
        return curve
    kept = np.round(np.geomspace(1, len(curve), int(2 * np.log2(len(curve))) + 1)) - 1
    return curve.without(np.setdiff1d(np.arange(len(curve)), kept))


runs, _ = read_runs(Path(sys.argv[1]), Selection(None, None, (), None))
recovered = []
for run in runs:
    curve = as_a_study_sees_it(run.curve)
    if shown := next(filter(has_surely_collapsed, map(curve.up_to, curve.compute[:-1])), None):
        recovered.append(last_tenth(run.curve)[1] > Smoothed(shown).level.max())
print(
    f"{len(recovered)} of {len(runs)} runs would have been stopped; {sum(recovered)} of those ended above their peak."
)
