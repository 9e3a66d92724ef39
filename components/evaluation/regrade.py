"""Grading stored samples again, with no model: by a stricter verifier, a mended one, or a judge that left gaps."""

import json
import math
from typing import Any

import numpy as np
import pyarrow

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.plugins import is_plugin
from rlscale.components.core.problem import Grade, Progress, Response
from rlscale.components.core.settings.grading import Grading, is_judge
from rlscale.components.core.settings.tools import OWN_REWARD
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.evaluation.measurements import (
    Evaluation,
    Regrade,
    causes_of_gaps,
    evaluation_key,
    find_evaluation,
    put_samples,
    read_samples,
    regrade_key,
    require_graded,
)
from rlscale.components.models.locking import load_tokenizer
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.migration import Regraded
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.pool import FailureWatch, GradingPool, limits_of
from rlscale.components.verifiers.weighted import combine

_OFFENDERS = 10
_MOST_SAMPLES_COMPARED = 4096
_LONGEST_SHOWN = 2000


def grade_again(
    store: Store,
    arm: Arm,
    suite: SuiteProblems,
    evaluation: Evaluation,
    verifier: str,
    pool: GradingPool,
    most: int | None = None,
) -> tuple[list[dict[str, Any]], list[Grade]]:
    """Return an evaluation's samples, or its first ones, and the grade that a verifier now gives to each."""
    problems = ProblemTable(store, suite.problems).problems()
    columns = ["question", "gold", "response", "tokens", "finish_reason", "verdict", "reward"]
    if suite.agent:
        columns += ["conversation", "observation"]
    rows = read_samples(store, evaluation, columns)[:most].to_pylist()
    tokenizer = load_tokenizer(store, arm.model) if pool.verifier(verifier).takes_batches else None
    batch = []
    for index, row in enumerate(rows):
        plain = tokenizer.decode(row["tokens"], skip_special_tokens=True) if tokenizer else None
        turns = [row.get(name, "") for name in ("conversation", "observation")]
        response = Response(row["response"], row["finish_reason"] == "length", tuple(row["tokens"]), plain, *turns)
        batch.append((problems[index // suite.samples], response))
    return rows, pool.grade_all(verifier, batch, Progress(max_steps=suite.max_steps))


def by_problem(suite: SuiteProblems, flags: list[bool]) -> list[int]:
    """Count, for each of a suite's problems, the samples whose flag is set."""
    return list(np.reshape(flags, (-1, suite.samples)).sum(axis=1).tolist())


def regrade(
    store: Store, arm: Arm, suite: SuiteProblems, evaluation: Evaluation, pool: GradingPool, watch: FailureWatch
) -> None:
    """Grade an evaluation's samples with the suite's strict verifier, and store the result."""
    assert suite.strict
    rows, grades = grade_again(store, arm, suite, evaluation, suite.strict[0], pool)
    watch.check(suite.strict[0], grades)
    require_graded(suite.name, causes_of_gaps(grades), len(grades), watch.most_share)
    verdicts = [grade.verdict(suite.correct_from) for grade in grades]
    correct = [verdict == "correct" for verdict in verdicts]
    # A sample has no tokens if its environment could not start.
    left_out = [grade.failure == "left out" or not row["tokens"] for row, grade in zip(rows, grades, strict=True)]
    not_compared = [row["verdict"] == "left out" or lacks for row, lacks in zip(rows, left_out, strict=True)]
    hacked = [
        row["verdict"] == "correct" and not (passed or lacks)
        for row, passed, lacks in zip(rows, correct, left_out, strict=True)
    ]
    paid = {id(grade): Ledger(resources=grade.judge_cost) for grade in grades if grade.judge_cost}
    offenders = [row for row, offends in zip(rows, hacked, strict=True) if offends]

    record = Regrade(
        correct=by_problem(suite, correct),
        hacked=by_problem(suite, hacked),
        answered=by_problem(suite, [grade.answer is not None for grade in grades]),
        offenders=[
            (row["question"][:_LONGEST_SHOWN], row["gold"], row["response"][-_LONGEST_SHOWN:])
            for row in offenders[:: max(1, len(offenders) // _OFFENDERS)][:_OFFENDERS]
        ],
        left_out=by_problem(suite, left_out) if any(left_out) else [],
        not_compared=by_problem(suite, not_compared) if any(not_compared) else [],
        ledger=sum(paid.values(), Ledger()),
        timeouts=verdicts.count("timeout"),
        errors=verdicts.count("error"),
    )
    store.create(regrade_key(arm, suite, evaluation.weights_id), record)


def count_changed_rewards(
    store: Store, grading: Grading, name: str, suites: list[tuple[Arm, SuiteProblems]]
) -> Regraded:
    """Grade again, with a mended verifier, an even share of each suite's first and latest evaluation."""
    evaluations = []
    for arm, suite in suites:
        # The other parts of such a reward cannot be worked out from a stored sample alone.
        if any(is_plugin(term.name) or is_judge(term.name) or term.name == OWN_REWARD for term in suite.terms):
            continue
        line = [each for each in ArmHistory(store, arm.id).checkpoints() if each.evaluated]
        stored = list(filter(None, (find_evaluation(store, arm, suite, each) for each in line)))
        evaluations += [(arm, suite, evaluation) for evaluation in stored[:1] + stored[1:][-1:]]
    samples = changed = 0
    with GradingPool(limits_of(grading), grading.workers) as pool:
        for arm, suite, evaluation in evaluations:
            most = math.ceil(_MOST_SAMPLES_COMPARED / len(evaluations))
            grades = {}
            for verifier in suite.verifiers if suite.terms else [name]:
                rows, grades[verifier] = grade_again(store, arm, suite, evaluation, verifier, pool, most)
            for index, row in enumerate(rows):
                grade = combine(suite.terms, {verifier: given[index] for verifier, given in grades.items()})
                # A timeout is the machine's luck, and an agent's error may be its environment's.
                is_luck = "timeout" in (row["verdict"], grade.failure) or (suite.agent and row["verdict"] == "error")
                if not is_luck and row["reward"] is not None:
                    samples += 1
                    changed += row["reward"] != grade.reward
    return Regraded(samples=samples, changed=changed)


def mend_evaluations(store: Store, arm: Arm, grading: Grading) -> None:
    """Complete each of an arm's evaluations in which more than `max_failure_share` of the samples have no verdict."""
    judged = [suite for suite in arm.suites if any(map(is_judge, suite.verifiers))]
    if not judged:
        return
    evaluated = [checkpoint for checkpoint in ArmHistory(store, arm.id).checkpoints() if checkpoint.evaluated]
    with GradingPool.of_study(store, grading) as pool:
        for suite in judged:
            most_left_out = grading.max_failure_share * suite.samples * suite.problems.count
            for checkpoint in evaluated:
                stored = find_evaluation(store, arm, suite, checkpoint)
                if stored and sum(stored.left_out) > most_left_out and not _needs_episodes(suite, pool):
                    _mend(store, arm, suite, stored, pool, grading.max_failure_share)


def _needs_episodes(suite: SuiteProblems, pool: GradingPool) -> bool:
    """Say whether a part of the reward is read from an environment's state, which ended with its episode."""
    return suite.has_state and any(pool.verifier(name).reads_environment for name in suite.verifiers)


def _mend(
    store: Store, arm: Arm, suite: SuiteProblems, stored: Evaluation, pool: GradingPool, most_share: float
) -> None:
    table = read_samples(store, stored)
    rows = table.to_pylist()
    # A sample has no tokens if its environment could not start.
    gaps = [index for index, row in enumerate(rows) if row["verdict"] == "left out" and row["tokens"]]
    if not gaps:
        return
    by_verifier = {name: grade_again(store, arm, suite, stored, name, pool)[1] for name in suite.verifiers}
    grades = {gap: combine(suite.terms, {name: each[gap] for name, each in by_verifier.items()}) for gap in gaps}
    require_graded(suite.name, causes_of_gaps(grades.values()), len(rows), most_share)
    for gap, grade in grades.items():
        if grade.failure != "left out":
            rows[gap]["verdict"] = grade.verdict(suite.correct_from)
            rows[gap]["extra"] = json.dumps(grade.extra) if grade.extra else None
            rows[gap] |= {"reward": grade.reward, "answer": grade.answer}
    key = evaluation_key(arm, suite, stored.weights_id)
    left_out = by_problem(suite, [row["verdict"] == "left out" for row in rows])
    paid = {id(grade): grade.judge_cost for each in by_verifier.values() for grade in each}
    changes = {
        "correct": by_problem(suite, [row["verdict"] == "correct" for row in rows]),
        "answered": by_problem(suite, [row["answer"] is not None for row in rows]),
        "left_out": left_out if any(left_out) else [],
        "ledger": sum((Ledger(resources=each) for each in paid.values()), stored.ledger),
        "files": put_samples(store, key, pyarrow.Table.from_pylist(rows, table.schema)),
    }
    store.update(key, Evaluation, lambda _: stored.model_copy(update=changes))
