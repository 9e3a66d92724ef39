"""A page: one HTML file that needs no network, and runs no script but its own and Plotly."""

import base64
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from rlscale.components.core.units import count_of
from rlscale.components.scaling.brief import Brief
from rlscale.components.scaling.chart import Chart
from rlscale.components.scaling.plots import picture


def render_page(template: str, chart: Chart | None, filters: Mapping[str, Callable[..., Any]], **values: Any) -> str:
    """Fill in a template. Its main `chart` is also there as a still picture, for a reader whose scripts are off."""
    scripts = [get_plotlyjs(), Path(__file__).with_name("report.js").read_text()]
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(filters)
    templates.globals.update(count_of=count_of)
    return templates.get_template(template).render(
        still_plot=data_address("image/svg+xml", picture(chart, "svg")) if chart else None,
        scripts=[Markup(script) for script in scripts],
        allowed_scripts=Markup(" ").join(
            Markup(f"'sha256-{_base64(hashlib.sha256(each.encode()).digest())}'") for each in scripts
        ),
        **values,
    )


def render_brief(brief: Brief, notes: Sequence[str]) -> str:
    return render_page("brief.html", brief.chart, {}, brief=brief, notes=notes)


def data_address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{_base64(content)}"


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
