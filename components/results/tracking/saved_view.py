"""The table and the charts that a link to MLflow opens on, made from the runs that it shows.

MLflow keeps a shared view as JSON in a tag of the experiment. Its keys are those that MLflow's own Share button writes.
It draws one metric against another by matching their steps, so the step of a chart's metric stands for the compute.
"""

import base64
import colorsys
import json
import math
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from mlflow.entities import Metric

from rlscale.components.core.hashing import content_id
from rlscale.components.results.tracking.connection import OVERLAY_KEY, VIEW_KEY, VIEW_TAG_PREFIX, every_page
from rlscale.components.results.tracking.experiment import Experiment, metrics_at
from rlscale.components.scaling.chart import Series

CURRENT_TAG = "rlscale.current"
"""It is `yes` on imported logs and on the arms of a study as it was last run, and a view shows only those."""
DRIVER_TAG, OUTLOOK_TAG = "rlscale.driver", "rlscale.outlook"
# MLflow's side panels leave room for only the first two.
_WIDTHS = {"metrics.`score`": 75, "tags.`forecast at 10x`": 175, "tags.`status`": 140}
_WIDTHS |= {"tags.`compute`": 130, "tags.`ceiling`": 180}
_MOST_SETTINGS = 6
_NAMES = {VIEW_KEY: "rlscale: scores and forecasts", OVERLAY_KEY: "rlscale: beside the imported logs"}
_GOLDEN_TURN = 0.382


def _folder(unit: str) -> str:
    return "scaling" if unit == "flops" else f"scaling_by_{unit.removesuffix('s')}"


def chart_point(unit: str, compute: float, values: Mapping[str, float]) -> list[Metric]:
    """Place values on a unit's chart. Each unit has metrics of its own, so that no two ever share an axis."""
    if unit == "flops":
        step = min(round(compute / 1e6), 2**63 - 1)
    elif unit == "steps":
        step = compute = max(1, round(compute))
    else:
        step = round(1e6 * math.log10(compute))
    # The place comes first, so that a sync cut short leaves no value without one.
    placed = {f"log10_{unit}": math.log10(compute), **values}
    return metrics_at({f"{_folder(unit)}/{name}": value for name, value in placed.items()}, step, time.time())


def outlook_tag(charts: Mapping[str, Sequence[Series]]) -> str:
    """Write a run's forecast in each unit as rows. It is a tag, since a metric can be neither changed nor deleted."""
    rows = {
        unit: [
            [float(f"{value:.7g}") for value in row] for row in zip(each.x, each.y, each.low, each.high, strict=True)
        ]
        for unit, series in charts.items()
        for each in series
        if each.role == "forecast"
    }
    return json.dumps(rows, separators=(",", ":"))


def save_view(writer: Experiment, key: str, experiment_ids: Sequence[str]) -> None:
    """Save, in the first of some experiments, a view of all their current runs."""
    client, search = writer.client, f"tags.`{CURRENT_TAG}` = 'yes'"
    runs = list(every_page(client.search_runs, experiment_ids, search))
    units = _units_to_chart(runs)
    outlooks = {run.info.run_id: json.loads(run.data.tags.get(OUTLOOK_TAG, "{}")) for run in runs}

    drawn_tag, content = f"rlscale.forecasts.{key}", content_id([outlooks, units])
    experiment = client.get_experiment(experiment_ids[0])
    drawn, _, forecast = experiment.tags.get(drawn_tag, "").partition(" ")
    if drawn != content:
        forecast = _draw_forecasts(writer, runs, outlooks, units)
        client.set_experiment_tag(experiment_ids[0], drawn_tag, f"{content} {forecast}")

    widths = _WIDTHS | {f"params.`{name}`": max(90, 9 * len(name)) for name in _differing_settings(runs)}
    charts = [_line_chart(unit, forecast) for unit in units]
    # MLflow ignores the title of a chart with several metrics, so its section carries it.
    section = {"display": True, "isReordered": True, "columns": 1, "cardHeight": 480}
    view = {
        # With a filter or an order, MLflow lists child runs by themselves instead of folded under their parent.
        "searchFilter": search,
        "orderByKey": "metrics.`score`",
        "orderByAsc": False,
        "selectedColumns": list(widths),
        "columnOrder": list(widths),
        "columnWidths": widths,
        "runsHiddenMode": "SHOW_ALL",
        "compareRunCharts": charts,
        "compareRunSections": [{"uuid": c["metricSectionId"], "name": c["displayName"], **section} for c in charts],
        "isAccordionReordered": True,
    }
    # Newer releases of MLflow list a view under Views only if it comes with these too. Older ones ignore them.
    packed = base64.b64encode(zlib.compress(json.dumps(view).encode())).decode()
    listing = {"name": _NAMES[key], "createdAt": experiment.creation_time, "state": f"deflate;{packed}"}
    client.set_experiment_tag(
        experiment_ids[0], VIEW_TAG_PREFIX + key, json.dumps(view | listing, separators=(",", ":"))
    )


def run_colour(number: int) -> dict[str, str]:
    """Return the tag that gives one of many runs a colour of its own. MLflow would deal out only 13."""
    hue, lightness = number * _GOLDEN_TURN % 1, (0.42, 0.28, 0.6)[number % 3]
    red, green, blue = (round(255 * each) for each in colorsys.hls_to_rgb((0.57 + hue) % 1, lightness, 0.75))
    return {"mlflow.runColor": f"#{red:02x}{green:02x}{blue:02x}"}


def _units_to_chart(runs: Sequence[Any]) -> list[str]:
    """Choose the unit that most runs have, and then another for as long as any run is on no chart."""
    left = [set(re.findall(r"^scaling\w*/log10_(\w+)$", "\n".join(run.data.metrics), re.MULTILINE)) for run in runs]
    units = []
    while candidates := sorted(set().union(*left), key=lambda unit: (unit != "flops", unit != "steps", unit)):
        units.append(max(candidates, key=lambda unit: sum(unit in own for own in left)))
        left = [own for own in left if units[-1] not in own]
    return units


def _draw_forecasts(writer: Experiment, runs: Sequence[Any], outlooks: Mapping[str, Any], units: list[str]) -> str:
    """Log the runs' forecasts under a name that none of them has had. Return it, or nothing if they have none."""
    if not any(outlooks.values()):
        return ""
    numbers = re.findall(r"/forecast_v(\d+)", " ".join(name for run in runs for name in run.data.metrics))
    name = f"forecast_v{max(map(int, numbers), default=0) + 1}"
    for run in runs:
        points = []
        for unit in units:
            for compute, score, low, high in outlooks[run.info.run_id].get(unit, []):
                points += chart_point(unit, compute, {name: score, f"{name}_low": low, f"{name}_high": high})
        writer.log_new(run, points)
    return name


def _differing_settings(runs: Sequence[Any]) -> list[str]:
    """List settings in which runs of one driver differ. Another's have other names, and would all seem to."""
    by_driver = defaultdict(list)
    for run in runs:
        by_driver[run.data.tags.get(DRIVER_TAG)].append(run.data.params)
    differing = {
        name
        for settings in by_driver.values()
        for name in set().union(*settings)
        if len({each.get(name) for each in settings}) > 1
    }
    return sorted(differing - {"arm_id", "external", "models.revision"})[:_MOST_SETTINGS]


def _line_chart(unit: str, forecast: str) -> dict[str, Any]:
    names = ["score", forecast, f"{forecast}_low", f"{forecast}_high"] if forecast else ["score"]
    metrics = [f"{_folder(unit)}/{name}" for name in names]
    shown = "Score and forecast" if forecast else "Score"
    return {
        "type": "LINE",
        "uuid": f"rlscale-chart-{unit}",
        "metricSectionId": f"rlscale-section-{unit}",
        "isGenerated": False,
        "deleted": False,
        "displayName": f"{shown} against log10 {'FLOPs' if unit == 'flops' else unit}",
        "metricKey": metrics[0],
        "selectedMetricKeys": metrics,
        "xAxisKey": "metric",
        "selectedXAxisMetricKey": f"{_folder(unit)}/log10_{unit}",
        "useGlobalXaxisKey": False,
        "xAxisScaleType": "linear",
        "scaleType": "linear",
        "yAxisKey": "metric",
        "yAxisExpressions": [],
        "lineSmoothness": 0,
        "displayPoints": False,
        "range": {},
    }
