"""An evaluation as the store keeps it: counts in a record, and every sample in Parquet."""

from typing import Any

import pyarrow
import pyarrow.parquet

from rlscale.components.storage.store import Files, Record, Store
from rlscale.components.training.ledger import Ledger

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


def evaluation_key(suite_id: str, weights_id: str) -> str:
    return f"evaluations/{suite_id}/{weights_id}.json"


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
