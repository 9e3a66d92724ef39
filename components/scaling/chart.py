"""The one description of a chart, which Plotly, Matplotlib, MLflow and the terminal each draw."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.units import compact
from rlscale.components.scaling.curve import Curve, bin_curve
from rlscale.components.scaling.estimate import Estimate
from rlscale.components.scaling.forecast import TESTED_REACH, Forecaster, is_within_reach

# Okabe and Ito's palette, which stays distinct under colour blindness, with a purple for its faint yellow.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#6a3d9a")
GREY = "#a8a8a8"
# Those of a sketch. A fit has a point for each of its columns.
_WIDTH, _HEIGHT = 66, 13

Role = Literal[
    "measured", "logged", "faint", "fit", "forecast", "stored", "base", "stage", "decay", "solid", "dashed", "stop"
]
"""What a series shows. Whatever draws a chart has a style for each role that it shows, and leaves out the others."""


class Series(BaseModel):
    role: Role
    x: list[float]
    y: list[float]
    low: list[float] = []
    """This and `high` are empty if the values have no interval."""
    high: list[float] = []
    notes: list[str] = []
    """What hovering over each point says."""

    @classmethod
    def of(cls, role: Role, x: Sequence[float], levels: Sequence[Estimate], notes: Sequence[str] = ()) -> Self:
        y = [level.score for level in levels]
        low = [level.low for level in levels]
        high = [level.high for level in levels]
        return cls(role=role, x=list(x), y=y, low=low, high=high, notes=list(notes))


class Group(BaseModel):
    """The series that share a name in the legend."""

    name: str
    colour: str
    series: list[Series]


class Chart(BaseModel):
    x_label: str
    y_label: str
    groups: list[Group]
    log_x: bool = True
    from_zero: bool = True
    limits: tuple[float, float, float, float] | None = None
    """The least and the most of x and then of y that must be in view, so that several charts share their axes."""


def curve_series(
    curve: Curve, forecaster: Forecaster | None, up_to: float = np.inf, most: int = 1500, *, from_start: bool = False
) -> list[Series]:
    """Describe a log in its own units: at most `most` means of its points, its fit, and its forecast if that is due.

    The forecast ends at `up_to`, or else at the tested reach. A point at 0 is left out unless `from_start`.
    """
    now, units = curve.compute[-1], curve.units
    if now == 0:
        return []
    bins = bin_curve(curve, most)
    shown = (bins.x > 0) | from_start
    scores = units.low + units.width * bins.score[shown]
    series = [Series(role="logged", x=list(bins.x[shown] * now), y=list(scores))]
    if not forecaster:
        return series
    reach = max(up_to / now, 1) if is_within_reach(up_to, now) else TESTED_REACH
    grid = np.union1d(forecaster.trend.grid(reach, _WIDTH), [now])
    if from_start:
        grid = np.union1d(np.linspace(curve.compute[0], reach * now, _WIDTH), [now])
    levels = [units.estimate(level) for level in forecaster.predict(grid)]
    last = int(np.searchsorted(grid, now))
    series.append(Series.of("fit", list(grid[: last + 1]), levels[: last + 1]))
    if reach > 1:
        series.append(Series.of("forecast", list(grid[last:]), levels[last:]))
    return series


def sketch(forecaster: Forecaster) -> str:
    """Draw a curve and its forecast in characters, for the terminal."""
    logged, fit, forecast = curve_series(forecaster.trend.curve, forecaster)
    first, last = fit.x[0], forecast.x[-1]

    def columns(series: Series) -> list[int]:
        return [round((_WIDTH - 1) * np.log(x / first) / np.log(last / first)) for x in np.maximum(series.x, first)]

    counts = np.bincount(columns(logged))
    filled = np.flatnonzero(counts)
    means = np.bincount(columns(logged), logged.y)[filled] / counts[filled]
    bottom, top = min(*fit.low, *forecast.low, *means), max(*fit.high, *forecast.high, *means)

    def row(score: float) -> int:
        return round((top - score) / max(top - bottom, 1e-9) * (_HEIGHT - 1))

    canvas = np.full((_HEIGHT, _WIDTH), " ")
    for column, low, high in zip(columns(forecast)[1:], forecast.low[1:], forecast.high[1:], strict=True):
        canvas[row(high) : row(low) + 1, column] = ":"
    for line in (fit, forecast):
        canvas[list(map(row, line.y)), columns(line)] = "-"
    canvas[list(map(row, means)), filled] = "o"
    labels = [f"{top:#.3g}", *[""] * (_HEIGHT - 2), f"{bottom:#.3g}"]
    lines = [f"{label:>5} |{''.join(cells)}".rstrip() for label, cells in zip(labels, canvas, strict=True)]
    left, right = compact(first), compact(last)
    key = f"{'(log scale; o measured, - fit, : 90% interval)':^{_WIDTH - len(left + right)}}"
    return "\n".join([*lines, f"{'':>6}+{'-' * _WIDTH}", f"{'':>7}{left}{key}{right}"])
