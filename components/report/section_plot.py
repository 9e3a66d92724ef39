"""The plot of one analysis."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from rlscale.components.analyses.section import Plot
from rlscale.components.report.plots import COLOURS, new_axes, use_log_x

MOST_GROUPS_PLOTTED = 8


def section_plot(plot: Plot) -> Figure:
    figure, axes = new_axes(plot.x_label, plot.y_label)
    figure.set_size_inches(6, 4)
    stages = len({line.name.partition(",")[0] for line in plot.lines} - {"Guessing"})
    shades = matplotlib.colormaps["viridis"](np.linspace(0.8, 0, stages))
    series = list(dict.fromkeys(line.name.removesuffix(", vote").removesuffix(", pass@k") for line in plot.lines))
    for line in plot.lines:
        index = series.index(line.name.removesuffix(", vote").removesuffix(", pass@k"))
        colour = ("#777777" if index >= stages else shades[index]) if plot.ordered else COLOURS[index % len(COLOURS)]
        score, low, high = np.array([(each.score, each.low, each.high) for each in line.y]).T
        axes.plot(line.x, score, "--" if line.dashed else "o-", color=colour, markersize=3.5, label=line.name)
        axes.fill_between(line.x, low, high, color=colour, alpha=0.13, linewidth=0)
    if plot.log_x:
        use_log_x(axes)
    axes.set_ylim(bottom=0)
    figure.legend(
        loc="outside lower center", ncols=2 if max(map(len, series)) > 14 or len(series) < 3 else 3, frameon=False
    )
    return figure
