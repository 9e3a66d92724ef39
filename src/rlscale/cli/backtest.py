"""The command that tries the forecaster on finished runs."""

from typing import Any

from rlscale.api import backtest as api
from rlscale.cli.command import command
from rlscale.cli.output import Output
from rlscale.components.core.units import count_of
from rlscale.components.scaling.backtest import Difference, Section, Sweeps
from rlscale.components.scaling.sweeps import HALVINGS


@command(api.backtest)
def backtest(out: Output, **options: Any) -> None:
    result = api.backtest(**options)
    out.data(result.model_dump(mode="json"))
    out.line(f"{count_of(result.runs, 'run')}. Each is forecast at its last tenth, from its beginning.")
    for section in filter(None, [result.protocol, *result.by_reach]):
        _show_section(section, "Alone", out)
    for section in result.related:
        _show_section(section, "With related runs", out)
    out.line("\nRuns that share code are one family, and a family of n cases counts as much as the square root of n.")
    out.line("Differences are ours less the baseline's, with 90% intervals over families; below 0 is better.")
    if result.sweeps:
        _show_sweeps(result.sweeps, out)
    out.warnings(result.warnings)
    if result.plot:
        out.line(f"Plot: {result.plot}")


def _show_sweeps(result: Sweeps, out: Output) -> None:
    out.line(f"\nStopping runs early in {count_of(result.sweeps, 'sweep')} of {result.runs} runs", "bold")
    rows = []
    for skill in result.methods:
        budget = "none" if skill.budget is None else f"{skill.budget:.0%}"
        regrets = f"{skill.regret:.3f}", f"{skill.worst_regret:.3f}", _difference(skill.regret_difference)
        rows.append([budget, skill.method, f"{skill.compute:.0%}", *regrets])
    out.table(["Budget", "Method", "Spent", "Mean regret", "Worst regret", "Regret difference"], rows)
    out.line("Regret is how far the best run that was finished ends below the best run of all.")
    out.line(f"At each budget, halving has whichever of {len(HALVINGS)} schedules turned out best on these sweeps.")


def _show_section(section: Section, title: str, out: Output) -> None:
    shown = " and ".join(f"{share:.0%}" for share in section.shown)
    reach = f" (a reach of {section.reach:.1f}x)" if len(section.shown) == 1 else ""
    families = f"{section.groups} {'family' if section.groups == 1 else 'families'}"
    out.line(f"\n{title}, from {shown}{reach}: {count_of(section.cases, 'case')} in {families}", "bold")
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
