"""The commands that work on curves and counts."""

from typing import Any

from rlscale.api import curves as api
from rlscale.cli.command import command
from rlscale.cli.output import Output
from rlscale.components.core.units import count_of
from rlscale.components.scaling.brief import once_each
from rlscale.components.scaling.comparison import Comparison
from rlscale.components.scaling.estimate import FRACTIONS, ScoreRange
from rlscale.components.scaling.fit import Fit


@command(api.fit)
def fit(out: Output, **options: Any) -> None:
    result = api.fit(**options)
    out.data(result.model_dump(mode="json"))
    show_fit(result, out)
    _show_files(result, out)


def show_fit(result: Fit, out: Output) -> None:
    brief = result.brief
    out.line(brief.scope)
    _show_units(result.score_range, out)
    if result.forecast:
        out.line(f"\n{result.sketch}\n")
        out.table(brief.headings, brief.rows)
        out.line()
    out.line(brief.paragraph, "bold")
    for sentence in (*brief.details, *brief.basis):
        out.line(sentence)
    out.warnings(result.warnings)


@command(api.compare)
def compare(out: Output, *, pairs: bool = False, **options: Any) -> None:
    result = api.compare(**options)
    out.data(result.model_dump(mode="json"))
    show_comparison(result, out, with_pairs=pairs)
    for law in result.sizes:
        out.line(" ".join(law.sentences()), "bold")
    if pairs:
        out.warnings(once_each({entry.name: entry.warnings for entry in result.entries}))
    if result.brief.hint:
        out.line(result.brief.hint)
    _show_files(result, out)


def show_comparison(result: Comparison, out: Output, *, with_pairs: bool) -> None:
    brief = result.brief
    out.line(brief.scope)
    _show_units(result.score_range, out)
    out.line()
    out.table(brief.headings, brief.rows)
    out.line()
    for sentence in brief.details if with_pairs else ():
        out.line(sentence)
    out.line(result.advice, "bold")
    for sentence in brief.basis:
        out.line(sentence)
    out.warnings(result.warnings)


def _show_units(units: ScoreRange, out: Output) -> None:
    if units != FRACTIONS:
        out.line(f"Scores are in the log's own units, from {units.low:g} to {units.high:g}.")


def _show_files(result: Fit | Comparison, out: Output) -> None:
    if result.plot_file:
        out.line(f"Plot: {result.plot_file}")
    if result.report:
        out.line(f"Report: {result.report}")


@command(api.passk)
def passk(out: Output, **options: Any) -> None:
    result = api.passk(**options)
    out.data(result.model_dump(mode="json"))
    out.line(f"{count_of(result.problems, 'problem')}, each with at least {count_of(result.n, 'sample')}.")
    out.table(
        ["k", "pass@k (90%)", ""],
        [[f"{each.k:,}", str(each), "extrapolated" if each.extrapolated else ""] for each in result.pass_at_k],
    )
    out.warnings(result.warnings)
