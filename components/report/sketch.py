"""A plot in characters, for the terminal."""

import numpy as np

from rlscale.components.scaling.diagnosis import TESTED_REACH
from rlscale.components.scaling.estimate import TAILS
from rlscale.components.scaling.forecast import Forecaster
from rlscale.components.units import compact

_WIDTH, _HEIGHT = 66, 13


def sketch(forecaster: Forecaster) -> str:
    curve = forecaster.curve
    grid = forecaster.grid(TESTED_REACH, _WIDTH)
    level, low, high = np.quantile(forecaster.draws(grid), [0.5, *TAILS], axis=0)
    shown = curve.compute > 0
    position = np.interp(np.log(curve.compute[shown]), np.log(grid), np.arange(_WIDTH)).round().astype(int)
    counts = np.bincount(position, minlength=_WIDTH)
    measured = np.bincount(position, curve.score[shown], _WIDTH) / np.maximum(counts, 1)
    bottom, top = min(low.min(), measured[counts > 0].min()), max(high.max(), measured.max())

    def row(score: float) -> int:
        return round(float((top - score) / max(top - bottom, 1e-9)) * (_HEIGHT - 1))

    canvas = np.full((_HEIGHT, _WIDTH), " ")
    for column in range(_WIDTH):
        if grid[column] > curve.compute[-1]:
            canvas[row(high[column]) : row(low[column]) + 1, column] = ":"
        canvas[row(level[column]), column] = "-"
        if counts[column]:
            canvas[row(measured[column]), column] = "o"
    labels = [f"{top:.2f}", *[""] * (_HEIGHT - 2), f"{bottom:.2f}"]
    lines = [f"{label:>5} |{''.join(cells)}".rstrip() for label, cells in zip(labels, canvas, strict=True)]
    key = "(log scale; o measured, - fit, : 90% interval)"
    first, last = compact(grid[0]), compact(grid[-1])
    return "\n".join([*lines, f"{'':>6}+{'-' * _WIDTH}", f"{'':>7}{first}{key:^{_WIDTH - len(first + last)}}{last}"])
