"""A study's report."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from markupsafe import Markup, escape

from rlscale.components.core import units
from rlscale.components.core.ledger import UNIT_NAMES
from rlscale.components.drivers.registry import arms_by_id
from rlscale.components.results.analyses.section import TITLES, Analyses, Cell, Section
from rlscale.components.results.report.charts import AXIS_LABELS, MOST_GROUPS_PLOTTED, scaling_chart, section_chart
from rlscale.components.results.report.csv_tables import as_csv, file_name, sample_rows
from rlscale.components.results.report.page import data_address, render_page
from rlscale.components.results.study_result import StudyResult
from rlscale.components.scaling.estimate import percent
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store
from rlscale.components.storage.study_file import as_yaml

REPORT_KEY = "report.html"
_SAMPLE_PROBLEMS = 4


@dataclass(frozen=True)
class Question:
    key: str
    title: str
    answers: list[tuple[Analyses, Section]]
    """Those of the recipes that have something to say, the best recipe's first."""
    needs: list[str]
    """The settings that would provide the data which some recipes lack."""


def write_report(store: Store, manifest: Manifest, result: StudyResult) -> str:
    """Store the report, and return a local path to it."""
    return store.put_view(REPORT_KEY, render_report(store, manifest, result).encode())


def render_report(store: Store, manifest: Manifest, result: StudyResult) -> str:
    arms = arms_by_id(store, manifest)
    samples = {arm.id: sample_rows(store, arms[arm.id], _SAMPLE_PROBLEMS) for arm in result.arms}
    return render_page(
        "report.html",
        scaling_chart(result.best_first(), result.compute_unit),
        _FILTERS,
        result=result,
        # Reading the samples may have met more damage.
        alarms=list(dict.fromkeys([*result.alarms, *map(str, list(store.damage.values()))])),
        scaling_charts=partial(_scaling_charts, result),
        unit_names=UNIT_NAMES,
        questions=_questions(result),
        most_plotted=MOST_GROUPS_PLOTTED,
        samples=samples,
        settings=as_yaml(manifest.study.model_dump(exclude_none=True)),
    )


def _scaling_charts(result: StudyResult, suite: int) -> dict[str, Any]:
    """Describe the arms' scores on one suite, against each unit of compute that some arm has."""
    charts = {axis: scaling_chart(result.best_first(), axis, suite) for axis in AXIS_LABELS}
    return {axis: chart.model_dump() for axis, chart in charts.items() if chart.groups or axis == result.compute_unit}


def _questions(result: StudyResult) -> list[Question]:
    groups, questions = result.analyses_best_first(), []
    for key, title in TITLES.items():
        sections = [(group, group.sections[key]) for group in groups if key in group.sections]
        answers = [(group, section) for group, section in sections if section.finding]
        needs = list(dict.fromkeys(section.needs for _, section in sections if section.needs))
        questions.append(Question(key, title, answers, needs))
    return questions


def _with_code(sentence: str) -> Markup:
    """Set what one of our own sentences has in backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(sentence))))


def _known(value: float | None) -> str:
    return "not known" if value is None else units.compact(value)


def _cell(value: Cell) -> str:
    if isinstance(value, float):
        return units.compact(value) if abs(value) >= 10 or value.is_integer() else f"{value:.3f}"
    return "" if value is None else str(value)


_FILTERS: dict[str, Callable[..., Any]] = {
    "compact": _known,
    "duration": units.duration,
    "percent": percent,
    "cell": _cell,
    "file_name": file_name,
    "with_code": _with_code,
    "chart": section_chart,
    "download": lambda table: data_address("text/csv", as_csv(table)),
}
