"""The command that grades a file."""

from typing import Any

from rlscale.api import grading as api
from rlscale.cli.command import command
from rlscale.cli.output import Output
from rlscale.components.core.units import count_of

_MOST_LISTED = 20


@command(api.grade)
def grade(out: Output, **options: Any) -> None:
    result = api.grade(**options)
    out.data(result.model_dump(mode="json"))
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in result.counts.items())
    out.line(f"{count_of(len(result.verdicts), 'response')}: {counts}.")
    if result.labelled:
        agreement = 1 - (len(result.false_accepts) + len(result.false_rejects)) / result.labelled
        out.line(f"Agreement with {count_of(result.labelled, 'label')}: {agreement:.2%}.")
        for name, positions in (("false accept", result.false_accepts), ("false reject", result.false_rejects)):
            rows = ", ".join(str(position + 1) for position in positions[:_MOST_LISTED])
            more = ", ..." if len(positions) > _MOST_LISTED else ""
            out.line(count_of(len(positions), name) + (f" (rows {rows}{more})." if rows else "."))
    out.warnings(result.warnings)
