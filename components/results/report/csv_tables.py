"""The report's tables as CSV."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlscale.components.core.arm import Arm
from rlscale.components.evaluation.measurements import measurements
from rlscale.components.evaluation.stored import first_samples
from rlscale.components.results.analyses.section import Cell, Table
from rlscale.components.results.study_result import StudyResult
from rlscale.components.storage.damage import DamagedStore
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import Store
from rlscale.components.study.manifest import Manifest

SAMPLE_FIELDS = ("step", "question", "gold", "response", "verdict", "finish_reason")
_SAMPLE_PROBLEMS = 200
_FORMULA = re.compile(r"[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


def sample_rows(store: Store, arm: Arm, problems: int) -> list[dict[str, Any]]:
    """Not picked by outcome: the first sample of the main suite's first problems, at the first and last step."""
    points = measurements(store, arm, arm.suites[0], ArmHistory(store, arm.id).checkpoints())
    by_checkpoint = []
    for checkpoint, evaluation in points[:1] + points[1:][-1:]:
        with suppress(DamagedStore):
            by_checkpoint.append(
                [{**row, "step": checkpoint.step} for row in first_samples(store, evaluation, problems)]
            )
    return [{name: row[name] for name in SAMPLE_FIELDS} for rows in zip(*by_checkpoint, strict=True) for row in rows]


def as_csv(table: Table) -> bytes:
    """Text that a spreadsheet would run gets an apostrophe first. The mark at the start tells Excel it is UTF-8."""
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
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in _tables(store, manifest, result):
        (folder / name).write_bytes(as_csv(table))


def _tables(store: Store, manifest: Manifest, result: StudyResult) -> Iterator[tuple[str, Table]]:
    point_fields = ["step", "flops", "tokens", "device_hours", "score", "low", "high", "mean_length", "truncation_rate"]
    suites = [(arm.name, suite) for arm in result.arms for suite in arm.suites]
    spending = [
        "steps",
        "flops",
        "tokens",
        "device_hours",
        "flops_saved",
        "flops_lost",
        "warm_start_flops",
        "evaluation_flops",
    ]
    data = ["role", "name", "model", "source", "rows_read", "held_out", "kept"]
    tables: dict[str, tuple[list[str], list[list[Cell]]]] = {
        "checkpoints": (
            ["arm", "suite", *point_fields],
            [
                [name, suite.suite, *(getattr(point, field) for field in point_fields)]
                for name, suite in suites
                for point in suite.curve
            ],
        ),
        "forecasts": (
            ["arm", "suite", "budget", "flops", "score", "forecast", "low", "high"],
            [
                [
                    name,
                    suite.suite,
                    tier.budget,
                    tier.flops,
                    tier.score,
                    *(getattr(tier.forecast, f, None) for f in ("score", "low", "high")),
                ]
                for name, suite in suites
                for tier in suite.tiers
            ],
        ),
        "compute": (
            ["arm", *spending],
            [[arm.name, *(getattr(arm.ledger, field) for field in spending)] for arm in result.arms],
        ),
        "data": (data, [[getattr(note, field) for field in data] for note in result.data]),
        "samples": (
            ["arm", *SAMPLE_FIELDS],
            [[arm.name, *row.values()] for arm in manifest.arms for row in sample_rows(store, arm, _SAMPLE_PROBLEMS)],
        ),
    }
    for name, (headings, rows) in tables.items():
        yield file_name(name), Table(name=name, headings=headings, rows=rows)
    for group in result.analyses:
        for section in group.sections.values():
            yield from ((file_name(group.name, table.name), table) for table in section.tables)
