"""The report's tables as CSV."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlscale.components.core.arm import Arm
from rlscale.components.drivers.registry import arms_by_id
from rlscale.components.drivers.usage import Usage
from rlscale.components.evaluation.measurements import first_samples, measurements
from rlscale.components.results.analyses.section import Cell, Table
from rlscale.components.results.sentences import transcript
from rlscale.components.results.study_result import Spending, StudyResult
from rlscale.components.storage.history import ArmHistory, Checkpoint
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import DamagedStore, Store

SAMPLE_FIELDS = ("step", "question", "gold", "response", "verdict", "finish_reason")
_SAMPLE_PROBLEMS = 200
_FORMULA = re.compile(r"[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


def sample_rows(store: Store, arm: Arm, problems: int, line: Sequence[Checkpoint] = ()) -> list[dict[str, Any]]:
    """Return the first sample of the main suite's first problems, before and after training, whatever its grade."""
    points = measurements(store, arm, arm.suites[0], line or ArmHistory(store, arm.id).checkpoints())
    by_checkpoint = []
    for checkpoint, evaluation in points[:1] + points[1:][-1:]:
        with suppress(DamagedStore):
            by_checkpoint.append(
                [
                    {**row, "step": checkpoint.step, "response": _response(row)}
                    for row in first_samples(store, evaluation, problems)
                ]
            )
    return [{name: row[name] for name in SAMPLE_FIELDS} for rows in zip(*by_checkpoint, strict=True) for row in rows]


def _response(row: dict[str, Any]) -> str:
    return transcript(row["conversation"], row["ending"]) if "conversation" in row else str(row["response"])


def as_csv(table: Table) -> bytes:
    """Write a table for Excel: marked as UTF-8, with an apostrophe before any text that would run as a formula."""
    text = io.StringIO()
    # Quoted, so that a program that splits on semicolons cannot find a formula inside a cell.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(table.headings)
    for row in table.rows:
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row)
    return text.getvalue().encode("utf-8-sig", "replace")


def file_name(*parts: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "-", "-".join(parts)).strip("-") + ".csv"


def write_tables(store: Store, manifest: Manifest, result: StudyResult, folder: Path) -> None:
    def write(name: str, headings: list[str], rows: list[list[Cell]], *prefix: str) -> None:
        (folder / file_name(*prefix, name)).write_bytes(as_csv(Table(name=name, headings=headings, rows=rows)))

    def cells(record: object, fields: list[str]) -> list[Cell]:
        return [getattr(record, field, None) for field in fields]

    folder.mkdir(parents=True, exist_ok=True)
    suites = [(arm.name, suite) for arm in result.arms for suite in arm.suites]
    fields = ["step", "flops", "tokens", "device_hours", "score", "low", "high", "mean_length", "truncation_rate"]
    rows: list[list[Cell]] = [
        [arm, suite.suite, *cells(point, fields)] for arm, suite in suites for point in suite.curve
    ]
    write("checkpoints", ["arm", "suite", *fields], rows)
    rows = [
        [arm, suite.suite, tier.budget, tier.flops, tier.score, *cells(tier.forecast, ["score", "low", "high"])]
        for arm, suite in suites
        for tier in suite.tiers
    ]
    write("forecasts", ["arm", "suite", "budget", "flops", "score", "forecast", "low", "high"], rows)
    apart = ("flops_by_pass", "evaluation_device_hours", "usage", "evaluation_usage")
    fields = [name for name in Spending.model_fields if name not in apart]
    write("compute", ["arm", *fields], [[arm.name, *cells(arm.ledger, fields)] for arm in result.arms])
    fields = list(Usage.model_fields)
    used = [(arm.name, *each) for arm in result.arms for each in arm.ledger.usages.items()]
    if used:
        write("usage", ["arm", "work", *fields], [[arm, work, *cells(usage, fields)] for arm, work, usage in used])
    fields = ["role", "name", "model", "source", "rows_read", "held_out", "kept"]
    write("data", fields, [cells(note, fields) for note in result.data])
    arms = map(arms_by_id(store, manifest).__getitem__, (arm.id for arm in result.arms))
    rows = [[arm.name, *row.values()] for arm in arms for row in sample_rows(store, arm, _SAMPLE_PROBLEMS)]
    write("samples", ["arm", *SAMPLE_FIELDS], rows)
    for group in result.analyses:
        for table in (table for section in group.sections.values() for table in section.tables):
            write(table.name, table.headings, table.rows, group.name)
