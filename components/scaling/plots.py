"""A chart as a still picture, drawn with Matplotlib."""

import io
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from rlscale.components.core.units import compact
from rlscale.components.scaling.chart import Chart, Role, Series

# Names come from users, and a dollar sign in one is no formula.
_SETTINGS: dict[Any, Any] = {"svg.hashsalt": "rlscale", "text.parse_math": False}
_HOLLOW = {"linestyle": "", "markerfacecolor": "white", "zorder": 4}
_STYLES: dict[Role, dict[str, Any]] = {
    "measured": {"linestyle": "", "marker": "o", "markersize": 4.5, "zorder": 3},
    "logged": {"linestyle": "", "marker": ".", "alpha": 0.4},
    "faint": {"linewidth": 1, "zorder": 1},
    "fit": {},
    "forecast": {"linestyle": "--"},
    "stored": {"marker": "D", **_HOLLOW},
    "base": {"linestyle": ":"},
    "stage": {"linestyle": "", "marker": "|", "markersize": 24},
    "decay": {"marker": "^", **_HOLLOW},
    "solid": {"marker": "o", "markersize": 3.5},
    "dashed": {"linestyle": "--"},
    "stop": {"linestyle": "", "marker": "x", "markersize": 7},
}
_KEY: dict[Role, str] = {
    "measured": "Measured, with 90% interval",
    "base": "Base model",
    "forecast": "Forecast, with 90% interval",
    "stored": "Forecast stored before the tier",
    "stage": "A stage begins",
    "decay": "After learning-rate decay",
}


class Picture(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        return self.as_bytes("png")

    def as_bytes(self, kind: Literal["svg", "png"]) -> bytes:
        image = io.BytesIO()
        with matplotlib.rc_context(_SETTINGS):
            self.savefig(image, format=kind, dpi=140, metadata={"Date": None})
        return image.getvalue()


def picture(chart: Chart, kind: Literal["svg", "png"] = "png") -> bytes:
    return figure_of(chart).as_bytes(kind)


@matplotlib.rc_context(_SETTINGS)
def figure_of(chart: Chart) -> Picture:
    figure = Picture(figsize=(7.2, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=chart.x_label, ylabel=_shortened(chart.y_label), axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6", linewidth=0.8)
    key = []
    for group in chart.groups:
        for series in group.series:
            _draw(axes, series, group.colour)
        is_dashed = any(series.role == "dashed" for series in group.series)
        key.append(
            Line2D([], [], color=group.colour, linestyle="--" if is_dashed else "-", label=_shortened(group.name))
        )
    roles = {series.role for group in chart.groups for series in group.series}
    key += [
        Line2D([], [], color="#555555", label=label, **_STYLES[role]) for role, label in _KEY.items() if role in roles
    ]
    is_narrow = all(len(group.name) <= 40 for group in chart.groups)
    figure.legend(handles=key, loc="outside lower center", ncols=2 if is_narrow else 1, frameon=False)
    if chart.log_x and any(x > 0 for line in axes.lines for x in np.ravel(line.get_xdata())):
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: compact(value)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    if chart.from_zero:
        axes.set_ylim(bottom=0)
    return figure


def _draw(axes: Axes, series: Series, colour: str) -> None:
    style = _STYLES[series.role]
    axes.plot(series.x, series.y, color=colour, **style)
    if series.low and style.get("linestyle") == "":
        axes.vlines(series.x, series.low, series.high, color=colour, linewidth=1)
    elif series.low:
        axes.fill_between(series.x, series.low, series.high, color=colour, alpha=0.13, linewidth=0)


def _shortened(name: str) -> str:
    """Keep the end of a long name, which is what tells a path or a metric from its neighbours."""
    return name if len(name) <= 60 else f"...{name[-57:]}"
