"""The charts of a study's result: its arms' scores against each unit of compute, and the plots of its analyses."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import matplotlib
import numpy as np

from rlscale.components.core.units import compact
from rlscale.components.results.analyses.section import Plot
from rlscale.components.results.study_result import ArmResult, CurvePoint, SuiteResult
from rlscale.components.scaling.chart import COLOURS, GREY, Chart, Group, Role, Series
from rlscale.components.scaling.estimate import Estimate, interpolate

Axis = Literal["flops", "tokens", "device_hours", "money", "steps"]
AXIS_LABELS: dict[Axis, str] = {
    "flops": "Training compute (FLOPs)",
    "tokens": "Training tokens",
    "device_hours": "Training time (device-hours)",
    "money": "Cost of training ($)",
    "steps": "Training steps",
}
MOST_GROUPS_PLOTTED = 8


def scaling_chart(best_first: Sequence[ArmResult], axis: Axis, suite: int = 0) -> Chart:
    """Describe the arms' scores on one suite. The leading recipes get a colour and a name, and the rest are faint."""
    named: dict[str, list[Series]] = defaultdict(list)
    faint: dict[str, list[Series]] = defaultdict(list)
    is_crowded = len({arm.name_without_seed for arm in best_first}) > len(COLOURS)
    for arm in best_first:
        series = list(arm_series(arm.name, arm.suites[suite], axis))
        if not series:
            continue
        measured = series[0].model_copy(update={"role": "faint", "low": [], "high": []})
        is_best, has_room = arm is best_first[0], len(named) < len(COLOURS)
        if arm.name_without_seed in named or (has_room and (is_best or not (arm.collapsed and is_crowded))):
            # A parked arm is going nowhere, and its forecast would hide those of the arms that are.
            named[arm.name_without_seed] += [measured] if arm.status == "parked" and not is_best else series
        else:
            faint["Collapsed arms" if arm.collapsed else "Other arms"].append(measured)
    groups = [Group(name=name, colour=colour, series=named[name]) for name, colour in zip(named, COLOURS, strict=False)]
    groups += [Group(name=name, colour=GREY, series=series) for name, series in faint.items()]
    return Chart(x_label=AXIS_LABELS[axis], y_label=f"Score on {best_first[0].suites[suite].suite}", groups=groups)


def arm_series(name: str, result: SuiteResult, axis: Axis) -> Iterator[Series]:
    """Yield all that a chart shows of one arm, its measured scores first. That is nothing if it lacks the unit."""
    trained = [point for point in result.curve if point.step]
    if not trained or len(_positions(trained, axis)) < len(trained):
        return

    def series_of(role: Role, points: Sequence[CurvePoint], note: str) -> Series:
        notes = [f"{name}\n{note.format(point=point)}" for point in points]
        return Series.of(role, _positions(points, axis), points, notes)

    yield series_of("measured", trained, "Step {point.step:,} scores {point}")
    if result.outlook:
        yield from _outlook(name, result, axis)
    if stored := [tier.forecast for tier in result.tiers if tier.forecast and tier.reached]:
        notes = [f"{name}\nForecast made at step {each.from_step:,}: {each}" for each in stored]
        yield Series.of("stored", converted(result, [each.compute for each in stored], axis), stored, notes)
    if (base := result.curve[0]).step == 0:
        ends = _positions([trained[0], trained[-1]], axis)
        yield Series(role="base", x=ends, y=[base.score] * 2, notes=[f"The base model scores {base}"] * 2)
    begun = {stage.step for stage in result.stages}
    if starts := [point for point in trained if point.step in begun]:
        yield series_of("stage", starts, "A stage begins")
    if result.decays:
        yield series_of("decay", result.decays, "After learning-rate decay: {point}")


def _outlook(name: str, result: SuiteResult, axis: Axis) -> Iterator[Series]:
    """Yield the fit and the forecast, which meet exactly at the last checkpoint."""
    now = result.curve[-1].compute
    levels: dict[float, Estimate] = {each.compute: each for each in result.outlook}
    meeting = {now: interpolate(now, list(levels), result.outlook) or result.outlook[0]}
    behind = {compute: level for compute, level in levels.items() if compute < now} | meeting
    ahead = meeting | {compute: level for compute, level in levels.items() if compute > now}
    yield Series.of("fit", converted(result, list(behind), axis), list(behind.values()))
    notes = [f"{name}\nForecast at {compact(at / now)} times the compute: {level}" for at, level in ahead.items()]
    yield Series.of("forecast", converted(result, list(ahead), axis), list(ahead.values()), notes)


def _positions(points: Sequence[CurvePoint], axis: Axis) -> list[float]:
    """Return where points lie on an axis, leaving out those whose trainer did not record its unit."""
    places = [point.step if axis == "steps" else getattr(point, axis) for point in points]
    return [place for place in places if place is not None]


def converted(result: SuiteResult, computes: Sequence[float], axis: Axis) -> list[float]:
    """Turn amounts of an arm's own compute into another unit.

    Past the last checkpoint, that unit is taken to grow at the rate that it had over the run's second half.
    """
    if axis == result.compute_unit:
        return list(computes)
    trained = [point for point in result.curve if point.step]
    own = [0.0, *(point.compute for point in trained)]
    other = [0.0, *_positions(trained, axis)]
    rate = (other[-1] - np.interp(own[-1] / 2, own, other)) / (own[-1] / 2)
    return [float(np.interp(at, own, other) + rate * max(at - own[-1], 0)) for at in computes]


def section_chart(plot: Plot) -> Chart:
    """Describe the plot of an analysis."""
    groups = []
    for line, colour in zip(plot.lines, _line_colours(plot), strict=True):
        notes = [f"{line.name}\n{y} at {compact(x)}" for x, y in zip(line.x, line.y, strict=True)]
        series = Series.of("dashed" if line.dashed else "solid", line.x, line.y, notes)
        groups.append(Group(name=line.name, colour=colour, series=[series]))
    return Chart(x_label=plot.x_label, y_label=plot.y_label, groups=groups, log_x=plot.log_x)


def _line_colours(plot: Plot) -> list[str]:
    """Choose a colour for each line of an analysis. A model's vote and its pass@k share one."""
    names = [line.name.removesuffix(", vote").removesuffix(", pass@k") for line in plot.lines]
    distinct = list(dict.fromkeys(names))
    if not plot.ordered:
        return [COLOURS[distinct.index(name) % len(COLOURS)] for name in names]
    stages = [name for name in distinct if name != "Guessing"]
    shades = dict(zip(stages, matplotlib.colormaps["viridis"](np.linspace(0.8, 0, len(stages))), strict=True))
    return [matplotlib.colors.to_hex(shades.get(name, "#777777")) for name in names]
