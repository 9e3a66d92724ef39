"""A study's results as Markdown, for Prefect's UI. It holds none of the data's or the model's text."""

from rlscale.components.core.units import compact
from rlscale.components.results.study_result import StudyResult


def markdown_summary(result: StudyResult) -> str:
    lines = [f"# {result.study}", ""]
    if result.mlflow_url:
        lines += [f"[Curves and the report in MLflow]({result.mlflow_url})", ""]
    if result.comparison:
        lines += [f"**{result.comparison.advice}**", ""]
    for arm in result.arms:
        lines += [f"## {arm.name}: {arm.status}", "", " ".join(filter(None, [arm.answer, arm.reason])), ""]
        lines += [f"| Tier ({result.tier_unit}) | FLOPs | Forecast (90%) | Score on {arm.suite} |", "|---|---|---|---|"]
        for tier in arm.tiers:
            score = "" if tier.score is None else f"{tier.score:.3f}"
            cells = [compact(tier.budget), compact(tier.flops) if tier.flops else "", str(tier.forecast or ""), score]
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)
