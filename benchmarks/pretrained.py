"""A pretrained time-series model, Chronos-2, on the backtest's cases. rlscale does not depend on it.

pip install chronos-forecasting==3.0.0
python benchmarks/pretrained.py FOLDER_OF_CURVES
"""

import sys
from pathlib import Path

import numpy as np
import torch
from chronos import BaseChronosPipeline

from rlscale.components.scaling.backtest import (
    ALL_SHARES,
    ForecastCase,
    cases_of,
    family_weights,
    grade_forecasts,
    present_level,
)
from rlscale.components.scaling.estimate import TAILS, Floats
from rlscale.components.scaling.forecast import Forecaster
from rlscale.components.scaling.logs.runs import read_runs
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.trend import Trend

MOST_POINTS = 64


def chronos(pipeline: BaseChronosPipeline, case: ForecastCase, in_logs: bool) -> Floats:
    """Forecast from the curve averaged on an even grid, since the model takes no compute values."""
    curve, scale = case.shown, np.log if in_logs else np.asarray
    usable = curve.compute > 0 if in_logs else curve.compute >= 0
    x, score = scale(curve.compute[usable]), curve.score[usable]
    grid, step = np.linspace(x[0], x[-1], min(len(x), MOST_POINTS), retstep=True)
    cell = np.rint((x - x[0]) / step).astype(int)
    count = np.bincount(cell)
    history = np.interp(grid, grid[count > 0], np.bincount(cell, score)[count > 0] / count[count > 0])
    ahead = max(1, round(float(scale(case.compute) - x[-1]) / step))
    [quantiles], _ = pipeline.predict_quantiles(
        [torch.tensor(history, dtype=torch.float32)], prediction_length=ahead, quantile_levels=[TAILS[0], 0.5, TAILS[1]]
    )
    return quantiles[0, -1, [1, 0, 2]].numpy().clip(0, 1)


def main(folder: Path) -> None:
    runs, pipeline = read_runs(folder, Selection())[0], BaseChronosPipeline.from_pretrained("amazon/chronos-2")
    methods = {
        "rlscale, as shipped": lambda case: Forecaster(Trend(case.shown)).band(np.array([case.compute]))[:, 0],
        "no change": lambda case: [present_level(case.shown), np.nan, np.nan],
        "Chronos-2, linear compute": lambda case: chronos(pipeline, case, in_logs=False),
        "Chronos-2, log compute": lambda case: chronos(pipeline, case, in_logs=True),
    }
    for share in ALL_SHARES:
        cases = list(cases_of(runs, [share]))
        weights, truth = family_weights([case.run.family for case in cases]), np.array([case.truth for case in cases])
        print(f"From {share:.0%}, {len(cases)} cases: error, coverage, interval score")
        for name, method in methods.items():
            error, coverage, interval_score = weights @ grade_forecasts(np.array(list(map(method, cases))), truth)
            print(f"  {name:26} {error:.4f} {coverage:5.1%} {interval_score:.3f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
