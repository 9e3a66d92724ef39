"""Plots of curves from other tools' logs."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.lines import Line2D

from rlscale.components.report.plots import COLOURS, new_axes, render, use_log_x
from rlscale.components.scaling.curve import Curve, bin_curve
from rlscale.components.scaling.diagnosis import TESTED_REACH, diagnose
from rlscale.components.scaling.estimate import TAILS

_MOST_POINTS = 1500


def write_curve_plot(path: Path, curves: Sequence[tuple[str, Curve]], x: str, y: str, up_to: float = 0) -> None:
    figure, axes = new_axes(x, y if len(y) <= 50 else f"...{y[-47:]}")
    for (_, curve), colour in zip(curves, cycle(COLOURS)):
        if curve.compute[-1] == 0:
            continue
        bins = bin_curve(curve, _MOST_POINTS)
        shown = bins.x > 0
        alpha = 0.9 if len(bins.x) < 80 else 0.3
        axes.plot(bins.x[shown] * curve.compute[-1], bins.score[shown], ".", color=colour, alpha=alpha)
        if forecaster := diagnose(curve).forecaster:
            grid = forecaster.grid(max(TESTED_REACH, up_to / curve.compute[-1]))
            level, low, high = np.quantile(forecaster.draws(grid), [0.5, *TAILS], axis=0)
            seen = int(np.searchsorted(grid, curve.compute[-1]))
            axes.plot(grid[: seen + 1], level[: seen + 1], color=colour)
            axes.plot(grid[seen:], level[seen:], color=colour, linestyle="--")
            axes.fill_between(grid, low, high, color=colour, alpha=0.15, linewidth=0)
    if axes.has_data():
        use_log_x(axes)
    key = [
        Line2D([], [], color=c, label=name[-60:].replace("$", r"\$")) for (name, _), c in zip(curves, cycle(COLOURS))
    ]
    key.append(Line2D([], [], color="#555555", linestyle="--", label="Forecast, with 90% interval"))
    figure.legend(handles=key, loc="outside lower center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(render(figure, "svg" if path.suffix.lower() == ".svg" else "png"))
