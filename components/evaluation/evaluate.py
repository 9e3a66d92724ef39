"""Sampling a suite with one set of weights."""

import json
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rlscale.components.core.arm import Arm, SuiteProblems, suite_id
from rlscale.components.core.episode import lengths_of
from rlscale.components.core.hashing import seed_for
from rlscale.components.core.ledger import Ledger, sampling_cost
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.evaluation.measurements import (
    AGENT_COLUMNS,
    SAMPLE_COLUMNS,
    SAMPLES_FILE,
    Evaluation,
    causes_of_gaps,
    evaluation_key,
    require_graded,
)
from rlscale.components.rollouts.collector import RolloutCollector
from rlscale.components.rollouts.episodes import Assignment, Course, Group
from rlscale.components.sampling.sampler import Request
from rlscale.components.storage.store import Store


def evaluate(
    store: Store,
    arm: Arm,
    suite: SuiteProblems,
    weights_id: str,
    collector: RolloutCollector,
    batch_size: int,
    devices: int,
    on_progress: Callable[[int, int], None],
) -> None:
    """Sample and grade a suite, and store the result. Every rank of the collector samples, and its leader writes."""
    started = time.perf_counter()
    key = evaluation_key(arm, suite, weights_id)
    table = ProblemTable(store, suite.problems)
    correct: list[int] = []
    answered: list[int] = []
    tokens: list[int] = []
    left_out: list[int] = []
    causes: list[str] = []
    costs: list[Ledger] = []
    outcomes: Counter[str] = Counter()
    courses: list[Course] = []
    columns = pyarrow.unify_schemas([SAMPLE_COLUMNS, AGENT_COLUMNS]) if suite.agent else SAMPLE_COLUMNS

    batches = _batches(table, suite, weights_id, max(1, batch_size // suite.samples))
    sampled = (collector.roll_out(assignments, suite.max_new_tokens, suite.temperature) for assignments in batches)
    if not collector.ranks.is_leader:
        deque(sampled, maxlen=0)
        return

    def write(folder: Path) -> None:
        with pyarrow.parquet.ParquetWriter(folder / SAMPLES_FILE, columns) as writer:
            for groups in sampled:
                rows = [row for group in groups for row in _rows(group)]
                writer.write_table(pyarrow.Table.from_pylist(rows, columns))
                correct.extend(group.verdicts.count("correct") for group in groups)
                answered.extend(sum(grade.answer is not None for grade in group.grades) for group in groups)
                tokens.extend(sum(len(episode.completion) for episode in group.episodes) for group in groups)
                left_out.extend(group.verdicts.count("left out") for group in groups)
                causes.extend(causes_of_gaps(grade for group in groups for grade in group.grades))
                courses.extend(course for group in groups for course in group.courses)
                costs.append(cost_of(arm, groups))
                outcomes.update(row[column] for row in rows for column in ("finish_reason", "verdict"))
                on_progress(len(correct), len(table))
        require_graded(suite.name, causes, suite.samples * len(table), collector.watch.most_share)

    files = store.put_files(key.removesuffix(".json"), write)
    evaluation = Evaluation(
        weights_id=weights_id,
        suite_id=suite_id(suite, arm),
        time=time.time(),
        samples_per_problem=suite.samples,
        correct=correct,
        answered=answered,
        tokens=tokens,
        truncated=outcomes["length"],
        timeouts=outcomes["timeout"],
        errors=outcomes["error"],
        ledger=sum(costs, Ledger(device_seconds=devices * (time.perf_counter() - started))),
        files=files,
        left_out=left_out if any(left_out) else [],
        turns=sum(course.turns for course in courses),
        endings=Counter(course.ending for course in courses),
    )
    store.create(key, evaluation)


def cost_of(arm: Arm, groups: Sequence[Group]) -> Ledger:
    """Return what it took to sample and grade some groups."""
    sampling = sampling_cost(arm.model.shape, lengths_of(group.episodes for group in groups))
    return sampling.with_usage(sum((group.usage for group in groups), Ledger()))


def _batches(table: ProblemTable, suite: SuiteProblems, weights_id: str, size: int) -> Iterator[list[Assignment]]:
    for start in range(0, len(table), size):
        batch = []
        for row in range(start, min(start + size, len(table))):
            problem = table.problem(row)
            # Keyed by the weights too, so that sampling noise is independent between checkpoints.
            seeds = [seed_for("evaluate", weights_id, problem.id, n) for n in range(suite.samples)]
            request = Request(table.prompt(row), seeds, suite.top_p, suite.top_k)
            # But an environment that draws its own problem must give every checkpoint the same.
            batch.append(Assignment(problem, suite, request, environment_seed=seed_for("environment", problem.id)))
        yield batch


def _rows(group: Group) -> Iterator[dict[str, Any]]:
    for number, (episode, verdict) in enumerate(zip(group.episodes, group.verdicts, strict=True)):
        response = group.responses[number]
        course = group.courses[number] if group.courses else Course()
        yield {
            "problem_id": group.assignment.problem.id,
            "sample": number,
            "question": group.assignment.problem.question + response.observation,
            "gold": group.assignment.problem.answer,
            "response": response.text,
            "tokens": episode.completion,
            "finish_reason": episode.finish_reason,
            "verdict": verdict,
            "reward": None if verdict == "left out" else episode.reward,
            "answer": group.grades[number].answer,
            "extra": json.dumps(extra) if (extra := group.grades[number].extra) else None,
            "conversation": response.conversation,
            "observation": response.observation,
            "mask": episode.mask,
            "turns": course.turns,
            "ending": course.ending,
        }
