"""The result of `rlscale fit`, and its plot in characters for the terminal."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field

from rlscale.components.core.units import compact
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.diagnosis import TESTED_REACH, Diagnosed, Kind, check_reach
from rlscale.components.scaling.estimate import TAILS, Estimate
from rlscale.components.scaling.forecast import Forecaster, Target
from rlscale.components.scaling.sigmoid import Sigmoid

_WIDTH, _HEIGHT = 66, 13


class LevelAt(Estimate):
    compute: float


class Point(BaseModel):
    compute: float
    score: float


class Fit(BaseModel):
    format: str = ""
    x: str = "compute"
    y: str = "score"
    points: int
    first: Point
    last: Point
    seeds: int
    sigmoid: Sigmoid | None
    """The least-squares fit, for comparison with ScaleRL. None unless the run rose."""
    ceiling: Estimate | None
    """None unless it is identified."""
    forecast: list[LevelAt]
    target: Target | None
    diagnoses: list[Kind]
    warnings: list[str]
    plot: str | None = None
    sketch: str = Field(default="", exclude=True, repr=False)
    """The curve drawn in characters."""


def summarise_fit(curve: Curve, diagnosed: Diagnosed, at: Sequence[float], target: float | None) -> Fit:
    forecaster, diagnoses = diagnosed.forecaster, diagnosed.diagnoses
    forecast, reached = [], None
    if forecaster:
        computes = np.array(at or [2 * curve.compute[-1], TESTED_REACH * curve.compute[-1]], dtype=float)
        levels = forecaster.predict(computes)
        forecast = [LevelAt(compute=compute, **dict(level)) for compute, level in zip(computes, levels, strict=True)]
        reached = None if target is None else forecaster.target(target)
        diagnoses = diagnoses | check_reach(curve, max(*computes, (reached and reached.compute.value) or 0))
    return Fit(
        points=len(curve),
        first=Point(compute=curve.compute[0], score=curve.score[0]),
        last=Point(compute=curve.compute[-1], score=curve.score[-1]),
        seeds=curve.seeds,
        sigmoid=diagnosed.sigmoid,
        ceiling=diagnosed.ceiling,
        forecast=forecast,
        target=reached,
        diagnoses=list(diagnoses),
        warnings=list(diagnoses.values()),
    )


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
