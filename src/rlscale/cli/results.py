"""Printing a study's results, so that they end on the answer and what to do next."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlscale.cli.output import Output
from rlscale.components.core.units import compact

if TYPE_CHECKING:
    from rlscale.components.results.study_result import ArmResult, StudyResult, TierResult
    from rlscale.components.scaling.sizes import Sizes

_MOST_ARMS_IN_FULL = 4


def show_result(result: "StudyResult", out: Output) -> None:
    from rlscale.cli.curves import show_comparison

    is_large = len(result.arms) > _MOST_ARMS_IN_FULL
    if is_large:
        out.line()
        out.table(
            ["Arm", "Status", "Step", "Score", "Forecast at 10x (90% interval)"], map(_arm_row, result.best_first())
        )
        out.line("The report and --json have each arm's tiers and warnings.")
    for arm in result.arms:
        if not is_large or arm.name == result.best or arm.fault:
            _show_arm(arm, out)
    if result.comparison and not result.decisions:
        out.line()
        show_comparison(result.comparison, out, with_pairs=True)
    out.line()
    for decision in result.decisions:
        out.line(decision.answer)
    show_sizes(result.sizes, out)
    for setting in result.settings:
        out.line(f"\n{setting.answer}")
        out.table(*setting.table())
    if result.settings:
        out.line()
    out.line(result.spending.answer)
    out.warnings(result.alarms)
    out.line(f"\n{result.answer}", "bold")
    out.line(f"What to do next: {result.next_step}")


def show_sizes(laws: Sequence["Sizes"], out: Output) -> None:
    for law in laws:
        out.line("\n".join(law.sentences()))


def figure(value: float | None) -> str:
    return "-" if value is None else compact(value)


def _arm_row(arm: "ArmResult") -> list[str]:
    score = f"{arm.curve[-1].score:.3f}" if arm.curve else "-"
    return [arm.name, arm.label, figure(arm.ledger.steps), score, arm.forecast_in_words]


def _show_arm(arm: "ArmResult", out: Output) -> None:
    out.line(f"\n{arm.name}: {arm.label}", "bold")
    if arm.status_in_words:
        out.line(arm.status_in_words, "red" if arm.fault else None)
    if arm.parking:
        return
    if not arm.is_trained_here:
        rows = ([str(point.step), figure(point.flops), str(point)] for point in arm.curve)
        out.table(["Checkpoint", "FLOPs", f"Score on {arm.suite} (90% interval)"], rows)
        out.line()
    headings = [f"Tier ({arm.tier_unit})", "Step", "FLOPs", "Forecast (90% interval)", f"Score on {arm.suite}"]
    out.table(headings, map(_tier_row, arm.tiers))
    for suite in arm.suites:
        out.line(suite.answer if suite is arm else f"On {suite.suite}: {suite.answer}")
        for sentence in suite.remarks:
            out.line(sentence)
        out.warnings(suite.warnings)
    if arm.ledger.usage:
        out.line(f"Training used {arm.ledger.usage}.")


def _tier_row(tier: "TierResult") -> list[str]:
    score = "-" if tier.score is None else f"{tier.score:.3f}"
    return [compact(tier.budget), figure(tier.step), figure(tier.flops), str(tier.forecast or "-"), score]
