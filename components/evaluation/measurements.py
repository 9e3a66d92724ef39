"""The stored results of evaluations and probes, which are named by their content, and what is read from them."""

from collections.abc import Iterable, Sequence
from statistics import mode
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from rlscale.components.core.arm import Arm, SuiteProblems, TrainingProblems, suite_id
from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import ComputeUnit, Ledger, shared_unit
from rlscale.components.core.problem import Grade
from rlscale.components.core.records import Dropped, Files, Record
from rlscale.components.core.settings.fields import optional
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.schema import Unit
from rlscale.components.core.stages import start_of
from rlscale.components.scaling.curve import Curve
from rlscale.components.scaling.estimate import Floats
from rlscale.components.storage.history import Checkpoint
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
        "extra": pyarrow.string(),
    }
)
AGENT_COLUMNS = pyarrow.schema(
    {
        "conversation": pyarrow.string(),
        "observation": pyarrow.string(),
        "mask": pyarrow.list_(pyarrow.bool_()),
        "turns": pyarrow.int32(),
        "ending": pyarrow.string(),
    }
)
PROBE_VERSION = 1


class Evaluation(Record):
    weights_id: str
    suite_id: str
    time: float
    samples_per_problem: int
    correct: list[int]
    """The number of correct samples of each problem, in the suite's order."""
    answered: list[int]
    """The number of samples of each problem with an answer that the verifier could read."""
    tokens: list[int]
    truncated: int
    timeouts: int
    errors: int
    ledger: Ledger
    files: Files
    left_out: list[int] = optional([])
    """The number of samples of each problem that could not be judged. It is empty if there are none."""
    turns: int = optional(0)
    endings: dict[str, int] = optional({})
    """How many of an agent's episodes ended for each reason."""

    @property
    def correct_of_all(self) -> Floats:
        return as_if_all_judged(self.correct, self.left_out, self.samples_per_problem)


def as_if_all_judged(counts: Sequence[int], left_out: Sequence[int], samples: int) -> Floats:
    """Scale each problem's count from its judged samples up to all of them. A problem with none gets the mean."""
    if not any(left_out):
        return np.array(counts, dtype=float)
    judged = samples - np.array(left_out)
    scaled = np.array(counts) * samples / np.maximum(judged, 1)
    return np.where(judged > 0, scaled, scaled[judged > 0].mean() if judged.any() else 0.0)


def evaluation_key(arm: Arm, suite: SuiteProblems, weights_id: str) -> str:
    return f"evaluations/{suite_id(suite, arm)}/{weights_id}.json"


def read_samples(store: Store, evaluation: Evaluation, columns: list[str] | None = None) -> Any:
    """Return an evaluation's samples as an Arrow table, in the order of its problems."""
    return pyarrow.parquet.ParquetFile(store.open_files(evaluation.files) / SAMPLES_FILE).read(columns)


def put_samples(store: Store, key: str, table: Any) -> Files:
    """Store an Arrow table of samples beside the record that has this key."""
    return store.put_files(
        key.removesuffix(".json"), lambda folder: pyarrow.parquet.write_table(table, folder / SAMPLES_FILE)
    )


def first_samples(store: Store, evaluation: Evaluation, problems: int) -> list[dict[str, Any]]:
    """Return the first sample of each of the suite's first problems."""
    file = pyarrow.parquet.ParquetFile(store.open_files(evaluation.files) / SAMPLES_FILE)
    rows: list[dict[str, Any]] = []
    columns = [name for name in file.schema_arrow.names if name not in ("tokens", "extra", "mask")]
    for batch in file.iter_batches(512, columns=columns):
        rows += [row for row in batch.to_pylist() if row["sample"] == 0]
        if len(rows) >= problems:
            break
    return rows[:problems]


class BudgetProbe(Record):
    """The scores at each thinking budget. The last budget is no limit."""

    correct: list[list[int]]
    """Correct samples, by budget and then by problem."""
    mean_tokens: list[float]
    ledger: Ledger
    files: Files
    left_out: list[list[int]] = optional([])

    def correct_of(self, samples: int) -> Floats:
        left_out = self.left_out or [[]] * len(self.correct)
        return np.array([as_if_all_judged(*each, samples) for each in zip(self.correct, left_out, strict=True)])


class TextProbe(Record):
    loss: list[float]
    """For each passage, in nats a token."""
    ledger: Ledger


class Regrade(Record):
    """A suite's samples under its strict verifier. Counts are for each problem."""

    correct: list[int]
    hacked: list[int]
    answered: list[int]
    offenders: list[tuple[str, str, str]]
    left_out: list[int] = optional([])
    """The samples that the strict verifier could not judge."""
    not_compared: list[int] = optional([])
    """Those that either verifier could not judge."""
    ledger: Ledger = optional(Ledger())
    timeouts: int = optional(0)
    errors: int = optional(0)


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


def regrade_key(arm: Arm, suite: SuiteProblems, weights_id: str) -> str:
    assert suite.strict
    return _key("strict", [suite_id(suite, arm), suite.strict[1]], weights_id)


def score_id(suite: SuiteProblems, arm: Arm) -> str:
    """Identify what a suite's score measures. Forecasts and collapses of one score say nothing of another."""
    return content_id([suite_id(suite, arm), suite.strict[1]]) if suite.strict else suite_id(suite, arm)


def as_rewarded(suite: SuiteProblems) -> SuiteProblems:
    """Return a suite that is scored by the verifier which gives the rewards, even if it has a strict one."""
    return suite.model_copy(update={"strict": None})


def as_strict(suite: SuiteProblems) -> SuiteProblems:
    """Return a suite whose samples go straight to its strict verifier, if it has one."""
    if not suite.strict:
        return suite
    name, identity = suite.strict
    return suite.model_copy(update={"verifier": name, "verifier_id": identity, "terms": [], "strict": None})


def as_graded_so_far(store: Store, arm: Arm, suite: SuiteProblems) -> SuiteProblems:
    """Return a suite without its strict verifier if that has yet to grade the stored samples, so that they show."""
    if not suite.strict or store.find(regrade_key(arm, suite, arm.start_id), Record):
        return suite
    return as_rewarded(suite) if store.find(evaluation_key(arm, suite, arm.start_id), Record) else suite


Measured = tuple[Checkpoint, Evaluation]


def find_evaluation(store: Store, arm: Arm, suite: SuiteProblems, checkpoint: Checkpoint) -> Evaluation | None:
    """Return a checkpoint's evaluation as it was stored, with the grades of the verifier that gives the rewards."""
    return store.find(evaluation_key(arm, suite, checkpoint.weights_id), Evaluation)


def find_scored(store: Store, arm: Arm, suite: SuiteProblems, checkpoint: Checkpoint) -> Evaluation | None:
    """Return a checkpoint's evaluation with the grades that make its score: the strict verifier's, if there is one."""
    evaluation = find_evaluation(store, arm, suite, checkpoint)
    if evaluation is None or not suite.strict:
        return evaluation
    if (strict := store.find(regrade_key(arm, suite, checkpoint.weights_id), Regrade)) is None:
        return None
    grades = ("correct", "answered", "left_out", "timeouts", "errors")
    return evaluation.model_copy(update={name: getattr(strict, name) for name in grades})


def measurements(store: Store, arm: Arm, suite: SuiteProblems, line: Sequence[Checkpoint]) -> list[Measured]:
    """Pair each checkpoint that has a score on a suite with the evaluation that gives that score."""
    found = ((each, find_scored(store, arm, suite, each)) for each in line if each.evaluated)
    return [(checkpoint, evaluation) for checkpoint, evaluation in found if evaluation]


def problem_scores(evaluation: Evaluation) -> Floats:
    return np.asarray(evaluation.correct_of_all / evaluation.samples_per_problem)


def sampling_error(evaluation: Evaluation) -> float:
    """Estimate how far the score would move if the same problems were sampled again."""
    scores, samples = problem_scores(evaluation), evaluation.samples_per_problem
    if samples == 1:
        # One sample cannot tell hard problems from bad luck, so this is an upper bound.
        variance = scores.mean() * (1 - scores.mean()) / len(scores)
    else:
        variance = np.sum(scores * (1 - scores)) / (samples - 1) / len(scores) ** 2
    return float(max(np.sqrt(variance), 0.5 / (samples * len(scores))))


def best_checkpoint(points: Sequence[Measured]) -> Checkpoint | None:
    """Return the trained checkpoint with the highest score, and of equals the latest."""
    trained = [point for point in reversed(points) if point[0].step]
    return max(trained, key=lambda point: point[1].correct_of_all.sum())[0] if trained else None


def stage_starts(recipe: Recipe, points: Sequence[Measured], unit: Unit) -> tuple[float, ...]:
    """Return the compute at which each stage began, or should begin at the pace so far."""
    ledgers = [checkpoint.ledger for checkpoint, _ in points]
    if not ledgers or not (last := ledgers[-1]).steps:
        return ()
    return tuple(
        next(
            (each.spent(unit) for each in ledgers if start.is_reached_by(each)),
            last.spent(unit) * start.amount / last.spent(start.unit),
        )
        for start in map(start_of, recipe.stages)
        if start.amount
    )


def unit_of(*runs: Sequence[Measured]) -> ComputeUnit:
    return shared_unit(points[-1][0].ledger for points in runs if points)


def curve_of(points: Sequence[Measured], recipe: Recipe | None = None, unit: Unit | None = None) -> Curve:
    """Make a curve of measurements, by default in FLOPs if it has them. Given the recipe, it knows of its stages."""
    unit = unit or unit_of(points)
    last = problem_scores(points[-1][1]) if points else np.zeros(0)
    # The spread between problems, less the part that is only sampling luck.
    between = last.var(ddof=1) / len(last) - sampling_error(points[-1][1]) ** 2 if len(last) > 1 else 0.0
    return Curve(
        compute=np.array([checkpoint.ledger.spent(unit) for checkpoint, _ in points]),
        score=np.array([problem_scores(evaluation).mean() for _, evaluation in points]),
        sampling_error=np.array([sampling_error(evaluation) for _, evaluation in points]),
        suite_error=float(np.sqrt(max(between, 0))),
        stages=stage_starts(recipe, points, unit) if recipe else (),
    )


def causes_of_gaps(grades: Iterable[Grade]) -> list[str]:
    """Return why each sample that was left out could not be graded."""
    return [str(grade.cause) for grade in grades if grade.failure == "left out"]


def require_graded(suite: str, causes: list[str], samples: int, most_share: float) -> None:
    """Stop before a score is stored, if too many of its own samples were left out. The next run makes it again."""
    if len(causes) == samples:
        raise RlscaleError(f"No sample of '{suite}' could be graded: {mode(causes)}. Correct that.")
    if len(causes) > most_share * samples:
        raise RlscaleError(
            f"{len(causes):,} of {samples:,} samples of '{suite}' could not be graded, so the run stopped without "
            f"using their score. The commonest cause: {mode(causes)}. Correct that, or raise "
            "grading.max_failure_share, and run again."
        )


def find_screening(store: Store, arm: Arm, environment: TrainingProblems) -> Evaluation | None:
    """Return the evaluation by which the difficulty filter leaves out what the base model always or never solves."""
    if environment.screen is None:
        return None
    return store.find(evaluation_key(arm, environment.screen, arm.start_id), Evaluation)


def screened_out(screening: Evaluation, environment: TrainingProblems) -> list[Dropped]:
    counts = screening.correct_of_all.tolist()
    return [
        Dropped(reason=f"the base model {kind} solves it", count=counts.count(correct), example="")
        for kind, correct in _dropped_counts(screening, environment).items()
    ]


def rows_to_train_on(store: Store, arm: Arm, environment: TrainingProblems) -> list[int]:
    """Return the rows of an environment's problems that its filter keeps."""
    if environment.screen is None:
        return list(range(environment.problems.count))
    screening = store.get(evaluation_key(arm, environment.screen, arm.start_id), Evaluation)
    dropped = _dropped_counts(screening, environment).values()
    rows = [row for row, correct in enumerate(screening.correct_of_all) if correct not in dropped]
    if not rows:
        counts = " and ".join(f"{each.count:,} because {each.reason}" for each in screened_out(screening, environment))
        raise UserError(
            f"The filter leaves no problem of '{environment.name}': it dropped {counts}. "
            "Raise filter.samples, or use problems that suit the model."
        )
    return rows


def _dropped_counts(screening: Evaluation, environment: TrainingProblems) -> dict[str, int]:
    return {kind: {"always": screening.samples_per_problem, "never": 0}[kind] for kind in environment.drop}
