"""An arm's curve on a suite, read from the store."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rlscale.components.config.schema import Tiers, Unit
from rlscale.components.evaluation.records import Evaluation, evaluation_key
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.estimate import Floats
from rlscale.components.storage.arms import Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.study.arm import Arm, SuiteProblems, suite_id
from rlscale.components.training.ledger import Ledger

Measured = tuple[Checkpoint, Evaluation]


def find_evaluation(store: Store, arm: Arm, suite: SuiteProblems, checkpoint: Checkpoint) -> Evaluation | None:
    return store.find(evaluation_key(suite_id(suite, arm), checkpoint.weights_id), Evaluation)


def measurements(store: Store, arm: Arm, suite: SuiteProblems, line: Sequence[Checkpoint]) -> list[Measured]:
    found = ((each, find_evaluation(store, arm, suite, each)) for each in line if each.evaluated)
    return [(checkpoint, evaluation) for checkpoint, evaluation in found if evaluation]


def missing_evaluations(store: Store, arm: Arm, line: Sequence[Checkpoint]) -> list[tuple[Checkpoint, SuiteProblems]]:
    return [
        (checkpoint, suite)
        for checkpoint in line
        for suite in arm.suites
        if checkpoint.evaluated and not find_evaluation(store, arm, suite, checkpoint)
    ]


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


def tier_end(line: Sequence[Checkpoint], unit: Unit, budget: float) -> Ledger | None:
    """The ledger at the first step that reached the budget."""
    for parent, checkpoint in pairwise(line):
        if checkpoint.ledger.spent(unit) >= budget:
            ledger = parent.ledger
            for step in checkpoint.steps:
                if (ledger := ledger + step.cost).spent(unit) >= budget:
                    return ledger
    return None


def stage_checkpoints(line: Sequence[Checkpoint], tiers: Tiers) -> list[Checkpoint]:
    """The base model, and the end of each tier that has been reached."""
    ends = {end.steps for budget in tiers.ladder if (end := tier_end(line, tiers.unit, budget))}
    return [each for each in line if each.evaluated and (each.step == 0 or each.step in ends)]
