"""The commands that work on curves and counts."""

from typing import Any

from rlscale.api import curves as api
from rlscale.cli.command import command
from rlscale.cli.output import Output
from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.advice import Target
from rlscale.components.scaling.compare import Comparison, Standing
from rlscale.components.scaling.estimate import FRACTIONS, ScoreRange, percent
from rlscale.components.scaling.fit import Fit
from rlscale.components.scaling.forecast import describe_leaning


@command(api.fit)
def fit(out: Output, **options: Any) -> None:
    result = api.fit(**options)
    out.data(result.model_dump(mode="json"))
    show_fit(result, out)


def show_fit(result: Fit, out: Output) -> None:
    units, shown = result.score_range, result.in_log_units
    seeds = f", the mean of {result.seeds} seeds" if result.seeds > 1 else ""
    out.line(f"Read {count_of(result.points, 'point')} ({result.format}{seeds}): '{result.y}' against '{result.x}'.")
    _show_units(units, out)
    if result.forecast:
        out.line(f"\n{result.sketch}\n")
        rows = []
        for at, level in zip(result.forecast, shown.forecast, strict=True):
            times = f"{compact(at.compute / result.last.compute)}x"
            rows.append([compact(at.compute), times, str(level), percent(at.collapse_risk)])
        out.table([result.x, "Times the compute", "Forecast (90% interval)", "Risk of collapse"], rows)
    if result.leaned_on:
        out.line(describe_leaning(result.leaned_on))
    if target := result.target:
        out.line(f"The target of {shown.target:g} is {_when(target)}. The chance of reaching it is {_chance(target)}.")
    if shown.ceiling:
        out.line(f"If the run keeps to its trend, it levels off at {shown.ceiling}.")
    if sigmoid := result.sigmoid:
        caveat = "" if result.ceiling else " The curve does not yet identify that ceiling, so do not plan on it."
        out.line(
            f"For comparison with the ScaleRL paper, a least-squares sigmoid has start {units.of(sigmoid.start):.3f}, "
            f"ceiling {units.of(sigmoid.ceiling):.3f}, midpoint {compact(sigmoid.midpoint)} and exponent "
            f"{sigmoid.exponent:.2f}.{caveat}"
        )
    out.line(f"{result.advice.action.capitalize()}. {result.advice.reason}", "bold")
    out.warnings(result.warnings)
    if result.plot:
        out.line(f"Plot: {result.plot}")


def _show_units(units: ScoreRange, out: Output) -> None:
    if units != FRACTIONS:
        out.line(f"Scores are in the log's own units, from {units.low:g} to {units.high:g}.")


def _when(target: Target) -> str:
    if not target.has_ground:
        return "not in sight"
    return "likelier missed than met" if target.compute.value is None else f"expected at {target.compute}"


def _chance(target: Target) -> str:
    return f"{percent(target.probability)} by {compact(target.within)}" if target.has_ground else "unknown"


@command(api.compare)
def compare(out: Output, **options: Any) -> None:
    result = api.compare(**options)
    out.data(result.model_dump(mode="json"))
    show_comparison(result, out)
    for law in result.sizes:
        out.line(" ".join(law.sentences()), "bold")
    out.warnings(f"{entry.name}: {warning}" for entry in result.entries for warning in entry.warnings)
    if result.plot:
        out.line(f"Plot: {result.plot}")


def _standing_row(entry: Standing) -> dict[str, str]:
    """Return an entry's cells by their headings, leaving out what was not asked for."""
    row = {"": entry.name, "Seeds": str(entry.seeds)}
    if entry.in_log_units and entry.probability_best is not None and entry.collapse_risk is not None:
        row["Ceiling (90%)"] = str(entry.in_log_units.ceiling or "not identified")
        row["At {at} (90%)"] = str(entry.in_log_units.forecast)
        row["Chance of being best"] = percent(entry.probability_best)
        row["Risk of collapse"] = percent(entry.collapse_risk)
    return row | ({"Advice": entry.action} if entry.action else {})


def show_comparison(result: Comparison, out: Output) -> None:
    _show_units(result.score_range, out)
    out.line(f"Compute is counted in '{result.unit}'.")
    rows = list(map(_standing_row, result.entries))
    headings = list(sorted(rows, key=len)[-1])
    out.table([h.format(at=compact(result.at)) for h in headings], [[row.get(h, "") for h in headings] for row in rows])
    for entry in result.entries:
        if entry.leaned_on:
            out.line(f"{entry.name}: {describe_leaning(entry.leaned_on)}")
    if racing := [(e.name, e.target, e.probability_first or 0) for e in result.entries if e.target]:
        out.table(
            ["", f"{result.score_range.of(racing[0][1].score):g} is", "Chance", "Chance of being first"],
            [[name, _when(target), _chance(target), percent(first)] for name, target, first in racing],
        )
    for pair in result.pairs:
        out.line(pair.answer)
    if result.pairs:
        spans = (f"{each.name} from {compact(each.start)} to {compact(each.end)}" for each in result.frontier)
        out.line(f"For a given amount of '{result.unit}', the best is {', then '.join(spans)}.")
    spread = result.seed_spread * result.score_range.width
    out.line(
        f"Until seeds show otherwise, their ceilings are taken to differ by about {spread:g}, and at times by far more."
    )
    out.warnings(result.warnings)
    out.line(result.advice, "bold")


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
