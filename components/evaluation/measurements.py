"""An arm's curve on a suite, read from the store."""

from collections.abc import Sequence

import numpy as np

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.evaluation.stored import Evaluation, evaluation_key
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.estimate import Floats
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store

Measured = tuple[Checkpoint, Evaluation]


def find_evaluation(store: Store, arm: Arm, suite: SuiteProblems, checkpoint: Checkpoint) -> Evaluation | None:
    return store.find(evaluation_key(arm, suite, checkpoint.weights_id), Evaluation)


def measurements(store: Store, arm: Arm, suite: SuiteProblems, line: Sequence[Checkpoint]) -> list[Measured]:
    found = ((each, find_evaluation(store, arm, suite, each)) for each in line if each.evaluated)
    return [(checkpoint, evaluation) for checkpoint, evaluation in found if evaluation]


def problem_scores(evaluation: Evaluation) -> Floats:
    return np.asarray(np.array(evaluation.correct) / evaluation.samples_per_problem)


def sampling_error(evaluation: Evaluation) -> float:
    """How far the score would move if the same problems were sampled again."""
    scores, samples = problem_scores(evaluation), evaluation.samples_per_problem
    if samples == 1:
        # One sample cannot tell hard problems from bad luck, so this is an upper bound.
        variance = scores.mean() * (1 - scores.mean()) / len(scores)
    else:
        variance = np.sum(scores * (1 - scores)) / (samples - 1) / len(scores) ** 2
    return float(max(np.sqrt(variance), 0.5 / (samples * len(scores))))


def curve_of(points: Sequence[Measured]) -> Curve:
    last = problem_scores(points[-1][1]) if points else np.zeros(0)
    # The spread between problems, less the part that is only sampling luck.
    between = last.var(ddof=1) / len(last) - sampling_error(points[-1][1]) ** 2 if len(last) > 1 else 0.0
    return Curve(
        compute=np.array([checkpoint.ledger.flops for checkpoint, _ in points], dtype=float),
        score=np.array([problem_scores(evaluation).mean() for _, evaluation in points]),
        sampling_error=np.array([sampling_error(evaluation) for _, evaluation in points]),
        suite_error=float(np.sqrt(max(between, 0))),
    )
