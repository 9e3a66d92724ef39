"""An arm's results as MLflow metrics. MLflow refuses '@' in a name, and FLOPs overflow its step."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from time import time as now

import numpy as np
from mlflow.entities import Metric

from rlscale.components.core.ledger import USAGE, Ledger
from rlscale.components.drivers.driver import TrainerLog
from rlscale.components.results.study_result import ArmResult, StudyResult, SuiteResult
from rlscale.components.scaling.estimate import Floats
from rlscale.components.storage.history import Checkpoint

LAST_STEP_METRIC = "ledger/steps"
# MLflow's own database takes about 10,000 values a second.
_MOST_SCORES, _MOST_OF_OTHER_METRICS = 500, 100
_UNTHINNED_STEPS, _VALUES_A_DOUBLING = 256, 32


def metrics_at(values: dict[str, float], step: int, time: float) -> Iterator[Metric]:
    # With the stored time, sending a point again changes nothing.
    return (Metric(name, float(value), int(time * 1000), step) for name, value in values.items())


def thinned(name: str, steps: Floats, values: Floats, time: float, skip: int = 0) -> Iterator[Metric]:
    """Yield another trainer's metric, less its first `skip` values. Of a long one, yield the means of even blocks."""
    most = _MOST_SCORES if name in ("score", "compute", "train/reward") else _MOST_OF_OTHER_METRICS
    size = max(1, math.ceil(len(values) / most))
    for start in range(skip, len(values), size):
        last = min(start + size, len(values)) - 1
        value = values[last] if name == "compute" else np.mean(values[start : last + 1])
        yield from metrics_at({name: float(value)}, int(steps[last]), time)


def training_metrics(line: Sequence[Checkpoint], after_step: int) -> Iterator[Metric]:
    """Yield what training logged after a step. Later in a long run, each value is the mean of a block of steps."""
    for parent, checkpoint in pairwise(line):
        if checkpoint.step <= after_step or not checkpoint.steps:
            continue
        yield from metrics_at({"train/seconds_checkpoint": checkpoint.seconds}, checkpoint.step, checkpoint.time)
        ledger, block = parent.ledger, defaultdict[str, list[float]](list)
        for record in checkpoint.steps:
            if (ledger := ledger + record.cost).steps <= after_step:
                continue
            for name, value in record.metrics.items():
                block[name].append(value)
            if ends_block(ledger.steps) or ledger.steps == checkpoint.step:
                means = {f"train/{name}": fmean(values) for name, values in block.items()}
                yield from metrics_at(means | _ledger_values(ledger), ledger.steps, record.time)
                block.clear()


def ends_block(step: int) -> bool:
    """Say whether MLflow gets a value at this step. A run's length plays no part, so it can always be extended."""
    return step <= _UNTHINNED_STEPS or step % (2 ** (step - 1).bit_length() // (2 * _VALUES_A_DOUBLING)) == 0


def _ledger_values(ledger: Ledger) -> dict[str, float]:
    return {
        **{f"ledger/flops_{name}": value for name, value in ledger.flops_by_pass.items()},
        **{f"ledger/{name}": getattr(ledger, name) for name in ("flops", "flops_saved", "tokens", "device_hours")},
        **{f"ledger/{name}": value for name in USAGE if (value := getattr(ledger, name))},
        # Last, since the next sync goes on from it.
        LAST_STEP_METRIC: ledger.steps,
    }


def external_metrics(log: TrainerLog, line: Sequence[Checkpoint], after_step: int) -> Iterator[Metric]:
    """Yield what another trainer logged after a step, and its ledger at each checkpoint."""
    for name, stored in (log.signals | ({"reward": log.reward} if log.reward else {})).items():
        signal = stored.signal().up_to(line[-1].step)
        skipped = int(np.sum(signal.compute <= after_step))
        yield from thinned(f"train/{name}", signal.compute, signal.values, line[-1].time, skipped)
    for checkpoint in (each for each in line if each.step > after_step):
        counted = {f"ledger/{name}": value for name in ("flops", "tokens") if (value := checkpoint.ledger.spent(name))}
        yield from metrics_at(counted | {LAST_STEP_METRIC: checkpoint.step}, checkpoint.step, checkpoint.time)


def result_metrics(result: ArmResult, line: Sequence[Checkpoint]) -> Iterator[Metric]:
    times = {checkpoint.step: checkpoint.time for checkpoint in line}
    for point in result.curve:
        yield from metrics_at(
            point.model_dump(include={"score", "flops"}, exclude_none=True), point.step, times[point.step]
        )
    for suite in result.suites:
        for step, values in _suite_values(suite):
            yield from metrics_at(values, step, times[step])


def analysis_metrics(result: StudyResult) -> Iterator[Metric]:
    """Yield the analyses' figures, at the last step that all of a recipe's seeds have reached."""
    for group in result.analyses:
        step = min(arm.ledger.steps for arm in result.arms if arm.name.startswith(f"{group.name}/"))
        values = {
            f"analysis/{group.name}/{key}/{name}{suffix}": getattr(figure, field)
            for key, section in group.sections.items()
            for name, figure in section.figures.items()
            for field, suffix in (("score", ""), ("low", "_low"), ("high", "_high"))
            if field == "score" or figure.low < figure.high
        }
        yield from metrics_at(values, step, now())


def _suite_values(suite: SuiteResult) -> Iterator[tuple[int, dict[str, float]]]:
    def named(group: str, values: dict[str, float]) -> dict[str, float]:
        return {f"{group}/{suite.suite}/{name}": value for name, value in values.items()}

    for point in suite.curve:
        values = point.model_dump(include={"score", "low", "high", "mean_length", "truncation_rate"})
        values |= {"mean_turns": point.mean_turns} if point.endings else {}
        yield (point.step, named("eval", values | {f"pass_at_{each.k}": each.score for each in point.pass_at_k}))
    for decay in suite.decays:
        yield decay.from_step, named("decayed", decay.model_dump(include={"score", "low", "high"}))
    for tier in suite.tiers:
        if tier.forecast and tier.step and tier.score is not None:
            values = tier.forecast.model_dump(include={"score", "low", "high"})
            yield tier.step, named("forecast", {**values, "error": tier.score - tier.forecast.score})
    if suite.sigmoid and suite.outlook:
        far = suite.outlook[-1]
        values = {f"sigmoid_{name}": value for name, value in suite.sigmoid} if suite.ceiling else {}
        values |= {"score_at_10x": far.score, "score_at_10x_low": far.low, "score_at_10x_high": far.high}
        values |= {"collapse_risk_at_10x": suite.collapse_risk or 0.0}
        yield (suite.curve[-1].step, named("fit", {**values, "ceiling_identified": float(suite.ceiling is not None)}))
