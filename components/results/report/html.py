"""The report: one HTML file that needs no network and runs no script."""

import base64
import io

import jinja2
from matplotlib.figure import Figure
from ruamel.yaml import YAML

from rlscale.components.core import units
from rlscale.components.core.ledger import UNIT_NAMES
from rlscale.components.results.analyses.section import TITLES, Cell
from rlscale.components.results.report.csv_tables import as_csv, file_name, sample_rows
from rlscale.components.results.report.plots import (
    AXIS_LABELS,
    MOST_GROUPS_PLOTTED,
    has_axis,
    render,
    scaling_plot,
    section_plot,
)
from rlscale.components.results.sentences import headline, size_sentences, stages_and_decays
from rlscale.components.results.study_result import StudyResult
from rlscale.components.storage.store import Store
from rlscale.components.study.external import arms_by_id
from rlscale.components.study.manifest import Manifest

_SAMPLE_PROBLEMS = 4


def write_report(store: Store, manifest: Manifest, result: StudyResult) -> str:
    """Store the report, and return a local path to it."""
    return store.put_view("report.html", render_report(store, manifest, result).encode())


def render_report(store: Store, manifest: Manifest, result: StudyResult) -> str:
    def plot(suite: int, axis: str = result.compute_unit) -> str:
        return _image(scaling_plot([(arm.name, arm.suites[suite]) for arm in result.arms], axis))

    arms = arms_by_id(store, manifest)
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(compact=_known, duration=units.duration, cell=_cell, file_name=file_name)
    templates.filters["drawn"] = lambda plot: _image(section_plot(plot))
    templates.filters["download"] = lambda table: f"data:text/csv;base64,{base64.b64encode(as_csv(table)).decode()}"
    return templates.get_template("report.html").render(
        result=result,
        headline=headline(result),
        size_sentences=size_sentences,
        stages_and_decays=stages_and_decays,
        main_plot=plot(0),
        suite_plots=[plot(index) for index in range(1, len(manifest.study.suites))],
        axis_plots={
            label: plot(0, axis)
            for axis, label in AXIS_LABELS.items()
            if axis != result.compute_unit and any(has_axis(arm, axis) for arm in result.arms)
        },
        samples={arm.id: sample_rows(store, arms[arm.id], _SAMPLE_PROBLEMS) for arm in result.arms},
        damage=list(store.damage.values()),
        settings=study_as_yaml(manifest),
        titles=TITLES,
        unit_names=UNIT_NAMES,
        most_plotted=MOST_GROUPS_PLOTTED,
    )


def study_as_yaml(manifest: Manifest) -> str:
    YAML().dump(manifest.study.model_dump(exclude_none=True), text := io.StringIO())
    return text.getvalue()


def _image(figure: Figure) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(render(figure, 'svg')).decode()}"


def _known(value: float | None) -> str:
    return "not known" if value is None else units.compact(value)


def _cell(value: Cell) -> str:
    if isinstance(value, float):
        return units.compact(value) if abs(value) >= 10 or value.is_integer() else f"{value:.3f}"
    return "" if value is None else str(value)
