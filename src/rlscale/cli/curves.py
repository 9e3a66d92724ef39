"""The commands that work on curves and counts."""

from typing import Any

from rlscale.api import curves as api
from rlscale.cli.command import command
from rlscale.cli.output import Output
from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.backtest import Difference, Section
from rlscale.components.scaling.compare import Comparison


@command(api.fit)
def fit(out: Output, **options: Any) -> None:
    result = api.fit(**options)
    out.data(result.model_dump(mode="json"))
    seeds = f", the mean of {result.seeds} seeds" if result.seeds > 1 else ""
    out.line(f"Read {count_of(result.points, 'point')} ({result.format}{seeds}): '{result.y}' against '{result.x}'.")
    if result.forecast:
        out.line(f"\n{result.sketch}\n")
        out.table(
            [result.x, "Reach", "Forecast (90%)"],
            [[compact(f.compute), f"{compact(f.compute / result.last.compute)}x", str(f)] for f in result.forecast],
        )
    if target := result.target:
        when = "probably never reached:" if target.compute.value is None else f"reached at {target.compute};"
        chance = min(max(target.probability, 0.01), 0.99)
        out.line(f"{target.score:g} is {when} the chance is {chance:.0%} within 1,000 times the compute so far.")
    if result.ceiling:
        out.line(f"The fitted curve levels off at {result.ceiling}.")
    if sigmoid := result.sigmoid:
        caveat = "" if result.ceiling else " (not identified: only for comparison with the paper)"
        out.line(
            f"Least-squares sigmoid: start {sigmoid.start:.3f}, ceiling {sigmoid.ceiling:.3f}{caveat}, "
            f"midpoint {compact(sigmoid.midpoint)}, exponent {sigmoid.exponent:.2f}."
        )
    out.warnings(result.warnings)
    if result.plot:
        out.line(f"Plot: {result.plot}")


@command(api.compare)
def compare(out: Output, **options: Any) -> None:
    result = api.compare(**options)
    out.data(result.model_dump(mode="json"))
    show_comparison(result, out)
    out.warnings(f"{entry.name}: {warning}" for entry in result.entries for warning in entry.warnings)
    if result.plot:
        out.line(f"Plot: {result.plot}")


def show_comparison(result: Comparison, out: Output) -> None:
    out.table(
        ["", "Seeds", "Ceiling (90%)", f"At {compact(result.next_tier_compute)} (90%)", "Chance of being best"],
        [
            [e.name, str(e.seeds), str(e.ceiling or "not identified"), str(e.next_tier), f"{e.probability_best:.0%}"]
            for e in result.entries
        ],
    )
    for pair in result.pairs:
        out.line(pair.answer)
    if result.pairs:
        spans = (f"{each.name} from {compact(each.start)} to {compact(each.end)}" for each in result.frontier)
        out.line(f"The best for each budget: {', then '.join(spans)}.")
    out.line(result.advice, "bold")
    out.line(f"Seeds are taken to differ by {result.seed_spread:g} in ceiling, until they show otherwise.")
    out.warnings(result.warnings)


@command(api.backtest)
def backtest(out: Output, **options: Any) -> None:
    result = api.backtest(**options)
    out.data(result.model_dump(mode="json"))
    out.line(f"{count_of(result.runs, 'run')}. Each is forecast at its last tenth, from its beginning.")
    for section in filter(None, [result.protocol, *result.by_reach]):
        _show_section(section, out)
    out.line("\nDifferences are ours less the baseline's, with 90% intervals over groups; below 0 is better.")
    out.warnings(result.warnings)


def _show_section(section: Section, out: Output) -> None:
    shown = " and ".join(f"{share:.0%}" for share in section.shown)
    reach = f" (a reach of {section.reach:.1f}x)" if len(section.shown) == 1 else ""
    out.line(f"\nFrom {shown}{reach}: {count_of(section.cases, 'case')} in {count_of(section.groups, 'group')}", "bold")
    rows = []
    for skill in section.methods:
        covered = "" if skill.coverage is None else f"{skill.coverage:.0%}"
        score = "" if skill.interval_score is None else f"{skill.interval_score:.3f}"
        gaps = map(_difference, (skill.error_difference, skill.interval_score_difference))
        rows.append([skill.method, f"{skill.error:.4f}", covered, score, *gaps])
    out.table(["Method", "Error", "Covered", "Interval score", "Error difference", "Score difference"], rows)


def _difference(gap: Difference | None) -> str:
    if gap is None:
        return ""
    return f"{gap.value:+.3f}" + ("" if gap.low is None else f" ({gap.low:+.3f} to {gap.high:+.3f})")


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
