"""Sampling a suite with one set of weights."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rlscale.components.data.sets import ProblemTable
from rlscale.components.environments.rollouts import Assignment, Group, Roller
from rlscale.components.evaluation.records import SAMPLE_COLUMNS, SAMPLES_FILE, Evaluation, evaluation_key
from rlscale.components.hashing import seed_for
from rlscale.components.sampling.interface import Request
from rlscale.components.storage.store import Store
from rlscale.components.study.arm import Arm, SuiteProblems, suite_id
from rlscale.components.training.ledger import GroupLengths, Ledger, sampling_cost


def evaluate(
    store: Store,
    arm: Arm,
    suite: SuiteProblems,
    weights_id: str,
    roller: Roller,
    batch_size: int,
    devices: int,
    on_progress: Callable[[int, int], None],
) -> None:
    """All of the roller's team sample, and its leader writes."""
    started = time.perf_counter()
    identity = suite_id(suite, arm)
    table = ProblemTable(store, suite.problems)
    correct: list[int] = []
    answered: list[int] = []
    lengths: list[GroupLengths] = []
    outcomes: Counter[str] = Counter()

    batches = _batches(table, suite, weights_id, max(1, batch_size // suite.samples))
    sampled = (roller.roll_out(assignments, suite.max_new_tokens, suite.temperature) for assignments in batches)
    if not roller.team.leads:
        deque(sampled, maxlen=0)
        return

    def write(folder: Path) -> None:
        with pyarrow.parquet.ParquetWriter(folder / SAMPLES_FILE, SAMPLE_COLUMNS) as writer:
            for groups in sampled:
                rows = [row for group in groups for row in _rows(group)]
                writer.write_table(pyarrow.Table.from_pylist(rows, SAMPLE_COLUMNS))
                correct.extend(group.verdicts.count("correct") for group in groups)
                answered.extend(sum(grade.answer is not None for grade in group.grades) for group in groups)
                lengths.extend(group.lengths for group in groups)
                outcomes.update(row[column] for row in rows for column in ("finish_reason", "verdict"))
                on_progress(len(correct), len(table))

    files = store.put_files(f"evaluations/{identity}/{weights_id}", write)
    evaluation = Evaluation(
        weights_id=weights_id,
        suite_id=identity,
        time=time.time(),
        samples_per_problem=suite.samples,
        correct=correct,
        answered=answered,
        tokens=[sum(completions) for _, completions in lengths],
        truncated=outcomes["length"],
        timeouts=outcomes["timeout"],
        errors=outcomes["error"],
        ledger=sampling_cost(arm.model.shape, lengths)
        + Ledger(device_seconds=devices * (time.perf_counter() - started)),
        files=files,
    )
    store.create(evaluation_key(identity, weights_id), evaluation)


def _batches(table: ProblemTable, suite: SuiteProblems, weights_id: str, size: int) -> Iterator[list[Assignment]]:
    for start in range(0, len(table), size):
        batch = []
        for row in range(start, min(start + size, len(table))):
            problem = table.problem(row)
            # Keyed by the weights too, so that sampling noise is independent between checkpoints.
            seeds = [seed_for("evaluate", weights_id, problem.id, n) for n in range(suite.samples)]
            batch.append(Assignment(problem, suite, Request(table.prompt(row), seeds)))
        yield batch


def _rows(group: Group) -> Iterator[dict[str, Any]]:
    for number, (sample, verdict) in enumerate(zip(group.samples, group.verdicts, strict=True)):
        yield {
            "problem_id": group.assignment.problem.id,
            "sample": number,
            "question": group.assignment.problem.question,
            "gold": group.assignment.problem.answer,
            "response": group.texts[number],
            "tokens": sample.tokens,
            "finish_reason": sample.finish_reason,
            "verdict": verdict,
            "reward": group.grades[number].reward,
            "answer": group.grades[number].answer,
        }
