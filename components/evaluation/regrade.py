"""Grading stored samples again with a stricter verifier. No model is needed."""

import numpy as np

from rlscale.components.core.arm import Arm
from rlscale.components.core.problem import Response
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.evaluation.measurements import Evaluation, Regrade, read_samples, regrade_key
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.pool import FailureWatch, GradingPool

_OFFENDERS = 10
_LONGEST_SHOWN = 2000


def regrade(store: Store, arm: Arm, evaluation: Evaluation, pool: GradingPool, watch: FailureWatch) -> None:
    suite = arm.suites[0]
    assert suite.strict
    problems = ProblemTable(store, suite.problems).problems()
    rows = read_samples(
        store, evaluation, ["question", "gold", "response", "tokens", "finish_reason", "verdict"]
    ).to_pylist()
    futures = [
        pool.submit(
            suite.strict[0],
            problem=problems[index // suite.samples],
            response=Response(row["response"], row["finish_reason"] == "length", tuple(row["tokens"])),
        )
        for index, row in enumerate(rows)
    ]
    grades = [future.result() for future in futures]
    watch.check(suite.strict[0], grades)
    correct = [grade.verdict(suite.correct_from) == "correct" for grade in grades]
    hacked = [row["verdict"] == "correct" and not passed for row, passed in zip(rows, correct, strict=True)]
    offenders = [row for row, offends in zip(rows, hacked, strict=True) if offends]

    def by_problem(flags: list[bool]) -> list[int]:
        return list(np.reshape(flags, (-1, suite.samples)).sum(axis=1).tolist())

    record = Regrade(
        correct=by_problem(correct),
        hacked=by_problem(hacked),
        answered=by_problem([grade.answer is not None for grade in grades]),
        offenders=[
            (row["question"][:_LONGEST_SHOWN], row["gold"], row["response"][-_LONGEST_SHOWN:])
            for row in offenders[:: max(1, len(offenders) // _OFFENDERS)][:_OFFENDERS]
        ],
    )
    store.create(regrade_key(arm, evaluation.weights_id), record)
