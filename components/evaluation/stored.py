"""What the probes store, and under which names. Like evaluations, they are named by their content."""

from typing import Any

import pyarrow
import pyarrow.parquet

from rlscale.components.core.arm import Arm, SuiteProblems, suite_id
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.records import Files, Record
from rlscale.components.storage.store import Store

SAMPLES_FILE = "samples.parquet"
SAMPLE_COLUMNS = pyarrow.schema(
    {
        "problem_id": pyarrow.string(),
        "sample": pyarrow.int32(),
        "question": pyarrow.string(),
        "gold": pyarrow.string(),
        "response": pyarrow.string(),
        "tokens": pyarrow.list_(pyarrow.int32()),
        "finish_reason": pyarrow.string(),
        "verdict": pyarrow.string(),
        "reward": pyarrow.float64(),
        "answer": pyarrow.string(),
    }
)
PROBE_VERSION = 1


class Evaluation(Record):
    weights_id: str
    suite_id: str
    time: float
    samples_per_problem: int
    correct: list[int]
    """For each of the suite's problems, in its order."""
    answered: list[int]
    """Samples with an answer that the verifier could read."""
    tokens: list[int]
    truncated: int
    timeouts: int
    errors: int
    ledger: Ledger
    files: Files


def evaluation_key(arm: Arm, suite: SuiteProblems, weights_id: str) -> str:
    return f"evaluations/{suite_id(suite, arm)}/{weights_id}.json"


def read_samples(store: Store, evaluation: Evaluation, columns: list[str]) -> Any:
    """An Arrow table, problem by problem."""
    return pyarrow.parquet.ParquetFile(store.open_files(evaluation.files) / SAMPLES_FILE).read(columns)


def first_samples(store: Store, evaluation: Evaluation, problems: int) -> list[dict[str, Any]]:
    """The first sample of each of the suite's first problems."""
    file = pyarrow.parquet.ParquetFile(store.open_files(evaluation.files) / SAMPLES_FILE)
    rows: list[dict[str, Any]] = []
    for batch in file.iter_batches(512, columns=[name for name in SAMPLE_COLUMNS.names if name != "tokens"]):
        rows += [row for row in batch.to_pylist() if row["sample"] == 0]
        if len(rows) >= problems:
            break
    return rows[:problems]


class BudgetProbe(Record):
    """The last budget is no limit."""

    correct: list[list[int]]
    """[budget][problem]"""
    mean_tokens: list[float]
    ledger: Ledger
    files: Files


class TextProbe(Record):
    loss: list[float]
    """For each passage, in nats a token."""
    ledger: Ledger


class Regrade(Record):
    """The main suite's samples under its strict verifier. Counts are for each problem."""

    correct: list[int]
    hacked: list[int]
    answered: list[int]
    offenders: list[tuple[str, str, str]]


def _key(kind: str, inputs: object, weights_id: str) -> str:
    return f"evaluations/{kind}-{content_id([PROBE_VERSION, inputs])}/{weights_id}.json"


def budget_key(arm: Arm, weights_id: str) -> str:
    probes = arm.probes
    assert probes.suite
    settings = [probes.budgets, probes.budget_samples, probes.force, probes.answer_tokens]
    return _key("budgets", [suite_id(probes.suite, arm), settings], weights_id)


def text_key(arm: Arm, weights_id: str) -> str:
    assert arm.probes.text
    return _key("text", [arm.probes.text.fingerprint, arm.precision, arm.recipe.fp32_head], weights_id)


def regrade_key(arm: Arm, weights_id: str) -> str:
    assert arm.suites[0].strict
    return _key("strict", [suite_id(arm.suites[0], arm), arm.suites[0].strict[1]], weights_id)
