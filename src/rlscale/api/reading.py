"""The function that hands back the curve that a log is read as."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from pydantic import Field, InstanceOf

from rlscale.api.logs import read_table
from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.chart import COLOURS, Chart, Group, curve_series
from rlscale.components.scaling.estimate import FRACTIONS
from rlscale.components.scaling.logs.runs import read_series
from rlscale.components.scaling.logs.series import Selection, Series
from rlscale.components.scaling.logs.sources import Source
from rlscale.components.scaling.shown import Shown


class LoggedCurve(Shown):
    """A log as it was read. It can stand for that log wherever one is taken."""

    name: str
    format: str
    x: str
    y: str
    warnings: list[str]
    series: InstanceOf[Series] = Field(exclude=True)

    def headline(self) -> str:
        seeds = self.series.seeds
        points = count_of(sum(map(len, seeds)), "point")
        if len(seeds) > 1:
            points += f" in {len(seeds)} seeds"
        first, last = min(seed.compute[0] for seed in seeds), max(seed.compute[-1] for seed in seeds)
        return f"{self.name} has {points} of '{self.y}', from {compact(first)} to {compact(last)} of '{self.x}'."

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for index, curve in enumerate(self.series.seeds):
            columns = {"compute": curve.compute, "score": curve.score}
            if curve.units != FRACTIONS:
                columns["in_log_units"] = curve.units.low + curve.units.width * curve.score
            for name, spent in (("seconds", self.series.seconds), ("tokens", self.series.tokens)):
                if spent:
                    columns[name] = spent[index].totals
            seed = {"seed": index + 1} if len(self.series.seeds) > 1 else {}
            points = zip(*(column.tolist() for column in columns.values()), strict=True)
            rows += [seed | dict(zip(columns, point, strict=True)) for point in points]
        return rows

    def chart(self) -> Chart:
        seeds = self.series.seeds
        names = [f"seed {number}" for number in range(1, len(seeds) + 1)] if len(seeds) > 1 else [self.name]
        groups = [
            Group(name=name, colour=colour, series=curve_series(curve, None))
            for name, curve, colour in zip(names, seeds, cycle(COLOURS))
        ]
        return Chart(x_label=self.x, y_label=self.y, groups=groups, log_x=False, from_zero=False)


def read_log(
    source: Source,
    *,
    x: str | None = None,
    y: str | None = None,
    where: Sequence[str] = (),
    score_range: tuple[float, float] | None = None,
    pattern: str | None = None,
    encoding: str | None = None,
) -> LoggedCurve:
    """Read a log as `fit` does, and return its curve, with its seconds and tokens so far where it tells them.

    Args:
        source: Anything that `fit` takes.
    """
    series = read_series(source, Selection(x, y, where, score_range, pattern=pattern, encoding=encoding), read_table)
    estimated = [note for spent in (series.seconds or []) + (series.tokens or []) for note in spent.notes]
    warnings = list(dict.fromkeys(series.notes + estimated))
    return LoggedCurve(name=series.name, format=series.format, x=series.x, y=series.y, warnings=warnings, series=series)
