"""Arms, imported logs and studies, each described as a run of MLflow. Nothing is worked out here.

MLflow refuses '@' in a metric's name, and FLOPs overflow its step.
"""

import json
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import numpy as np
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric

from rlscale.components.core.ledger import Ledger
from rlscale.components.core.units import compact
from rlscale.components.drivers.checkpoints import CheckpointDriver
from rlscale.components.drivers.driver import TrainerLog
from rlscale.components.drivers.log.driver import LogDriver
from rlscale.components.results.analyses.section import TITLES, Cell, Table
from rlscale.components.results.report.charts import MOST_GROUPS_PLOTTED, arm_series, scaling_chart, section_chart
from rlscale.components.results.report.csv_tables import SAMPLE_FIELDS, file_name, sample_rows
from rlscale.components.results.study_result import ArmResult, StudyResult, SuiteResult
from rlscale.components.results.tracking.experiment import NOTE_TAG, Run, metrics_at
from rlscale.components.results.tracking.saved_view import (
    CURRENT_TAG,
    DRIVER_TAG,
    OUTLOOK_TAG,
    chart_point,
    outlook_tag,
)
from rlscale.components.scaling.chart import Series, curve_series
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.estimate import FRACTIONS, Estimate, Floats
from rlscale.components.scaling.fit import summarise_fit
from rlscale.components.scaling.health import changes_in, health_warnings
from rlscale.components.scaling.logs.names import counts_steps, metric_of, words_of
from rlscale.components.scaling.plots import picture
from rlscale.components.storage.history import Checkpoint

COMPUTE_TAG = "rlscale.compute"
# MLflow has no status for a run that waits for nothing but can go on. The least false is that somebody ended it.
_STATUS = {"finished": "FINISHED", "running": "RUNNING", "parked": "KILLED", "stopped": "FAILED"}
_SAMPLE_PROBLEMS = 32
# MLflow's own database takes about 10,000 values a second, and its charts read 320 of a metric.
_MOST_SCORES, _MOST_OF_OTHER_METRICS, _MOST_ON_A_CHART = 500, 100, 60
_UNTHINNED_STEPS, _VALUES_A_DOUBLING = 256, 32
_LARGEST_STEP = 2**53


def describe_arm(driver: CheckpointDriver, line: Sequence[Checkpoint], result: ArmResult, *, is_best: bool) -> Run:
    arm, described = driver.arm, driver.describe()
    charts = {unit: list(arm_series(arm.name, result, unit)) for unit in ("flops", "steps", "tokens", "device_hours")}
    places = {f"checkpoint/step{each.step}": driver.weights_address(each) for each in line if each.evaluated}
    samples = [list(row.values()) for row in sample_rows(driver.store, arm, _SAMPLE_PROBLEMS, line)]
    fit = _fit_values({"score_at_10x": result.forecast, "ceiling": result.ceiling}, result.collapse_risk)
    for suite in result.suites:
        fit |= _fit_of_suite(suite)
    return Run(
        status="FAILED" if result.collapsed else _STATUS.get(result.status, "SCHEDULED"),
        tags={
            "mlflow.runName": arm.name,
            NOTE_TAG: " ".join(filter(None, [result.status_in_words, result.answer, *result.warnings])),
            **_cells(f"best, {result.label}" if is_best else result.label, result.forecast_in_words, result.ceiling),
            "parked": _when_parked(result),
            **_facts(arm.driver, result.status, result.compute_unit, is_collapsed=result.collapsed),
            "compute": _amount(result.curve[-1].compute if result.curve else 0, result.compute_unit),
            "rlscale.best_checkpoint": str(result.best_checkpoint or "none"),
            OUTLOOK_TAG: outlook_tag({} if result.status == "parked" else charts),
            **{name: place for name, place in places.items() if place},
        },
        settings=described.settings | {"seed": arm.seed, "models.revision": arm.model.revision, "arm_id": arm.id},
        history=_trainers_metrics(described.log, line) if described.log else training_metrics(line),
        scores=[*_measured(result, line), *_on_charts(charts)],
        fit=fit,
        last_step=result.curve[-1].step if result.curve else 0,
        device_hours=result.ledger.device_hours or 0.0,
        datasets=list(_datasets(driver)),
        files={
            "result.json": result.model_dump_json(indent=1).encode(),
            "scaling.png": picture(scaling_chart([result], result.compute_unit)),
            "samples.json": Table(name="Samples", headings=list(SAMPLE_FIELDS), rows=samples),
        },
    )


def describe_log(driver: LogDriver, charted_to: float) -> Run:
    """Describe an imported log, whose chart has its scores up to a compute already."""
    log, curve, signals = driver.run, driver.curve(), driver.signals()
    unit, diagnosed = _unit_of(log.x), diagnose(curve)
    fit, is_collapsed = summarise_fit(curve, diagnosed, (), None), "collapsed" in diagnosed.diagnoses
    known = [each for each in fit.forecast if isinstance(each, Estimate)]
    levels = dict(zip(("score_at_2x", "score_at_10x"), known, strict=False))
    forecast = str(levels.get("score_at_10x", "none: too few points"))
    charts = {unit: curve_series(replace(curve, units=FRACTIONS), diagnosed.forecaster, most=_MOST_ON_A_CHART)}

    columns: dict[str, tuple[Floats, Floats]] = {
        f"train/{name}": (each.compute, each.values) for name, each in signals.items()
    }
    columns["score"] = curve.compute, curve.score
    if unit == "flops":
        columns["flops"] = curve.compute, curve.compute
    # MLflow's steps are whole numbers, so any other compute is a metric beside each point's position.
    if curve.compute[-1] >= _LARGEST_STEP or (curve.compute % 1).any():
        columns["compute"] = curve.compute, curve.compute
        columns = {
            name: (np.searchsorted(curve.compute, at).astype(float) + 1, values)
            for name, (at, values) in columns.items()
        }
    note = [f"'{log.y}' against '{log.x}', to {compact(log.last_compute)}.", fit.advice.reason, *fit.warnings]
    return Run(
        status="FAILED" if is_collapsed else "FINISHED",
        tags={
            NOTE_TAG: " ".join(note + health_warnings(changes_in(signals))),
            **_cells("imported, collapsed" if is_collapsed else "imported", forecast, fit.ceiling),
            **_facts("log", "imported", unit, is_collapsed=is_collapsed),
            "compute": _amount(log.last_compute, unit),
            OUTLOOK_TAG: outlook_tag(charts),
            COMPUTE_TAG: repr(log.last_compute),
            CURRENT_TAG: "yes",
        },
        settings=driver.describe().settings,
        history=[metric for name, column in columns.items() for metric in _thinned(name, *column, log.time)],
        scores=list(_on_charts(charts, after=charted_to)),
        fit=_fit_values({**levels, "ceiling": fit.ceiling}, fit.collapse_risk),
        last_step=int(columns["score"][0][-1]),
    )


def describe_study(result: StudyResult, tags: Mapping[str, str], given_files: Mapping[str, bytes]) -> Run:
    files: dict[str, bytes | Table] = dict(given_files)
    files["scaling.png"] = picture(scaling_chart(result.best_first(), result.compute_unit))
    answers: list[list[Cell]] = []
    unanswered: dict[tuple[str, str], list[str]] = defaultdict(list)
    figures: list[Metric] = []
    tables: dict[str, Table] = {}
    for number, group in enumerate(result.analyses_best_first()):
        folder = f"analyses/{group.name}"
        files[f"{folder}/answers.json"] = group.model_dump_json(indent=1).encode()
        # The last step that all of the recipe's seeds have reached.
        step = min(arm.ledger.steps for arm in result.arms if arm.name_without_seed == group.name)
        for key, section in group.sections.items():
            answer = " ".join([section.answer, *section.warnings])
            if section.verdict != "no data":
                answers.append([TITLES[key], group.name, section.verdict, answer])
            else:
                unanswered[TITLES[key], answer].append(group.name)
            for name, figure in section.figures.items():
                figures += metrics_at(_with_bounds(f"analysis/{group.name}/{key}/{name}", figure), step, time.time())
            if number >= MOST_GROUPS_PLOTTED:
                continue
            if section.plot:
                files[f"{folder}/{key}.png"] = picture(section_chart(section.plot))
            tables |= {
                f"{folder}/{file_name(key, each.name).removesuffix('.csv')}.json": each for each in section.tables
            }
    for (title, answer), names in unanswered.items():
        which = "all" if len(names) == len(result.analyses) > 1 else ", ".join(names)
        answers.append([title, which, "no data", answer])
    headings = ["Question", "Model and recipe", "Verdict", "Answer"]
    files |= {"analyses.json": Table(name="Answers", headings=headings, rows=answers), **tables}
    # Parking an arm, or stopping one that has collapsed, is the study working as it should.
    statuses = {arm.status for arm in result.arms if arm.status != "stopped" or arm.fault}
    status = next((each for each in ("running", "stopped", "paused", "waiting") if each in statuses), "finished")
    hours = result.spending.device_hours
    return Run(status=_STATUS.get(status, "SCHEDULED"), tags=tags, scores=figures, device_hours=hours, files=files)


def _when_parked(result: ArmResult) -> str:
    """Say it briefly in a tag too, since a narrow window puts a run's description below all its tags."""
    if not (parking := result.parking):
        return "no"
    return f"after tier {parking.tier}" + (f", when {parking.leader} led" if parking.leader else "")


def _amount(compute: float, unit: str) -> str:
    return f"{compact(compute)} {'FLOPs' if unit == 'flops' else unit.replace('_', ' ')}"


def _cells(status: str, forecast: str, ceiling: Estimate | None) -> dict[str, str]:
    """Return a run's cells in the saved view. They are tags, since a metric would outlive its forecast."""
    return {"status": status, "forecast at 10x": forecast, "ceiling": str(ceiling or "not identified")}


def _facts(driver: str, status: str, unit: str, *, is_collapsed: bool) -> dict[str, str]:
    collapsed = "yes" if is_collapsed else "no"
    return {DRIVER_TAG: driver, "rlscale.status": status, "rlscale.collapsed": collapsed, "rlscale.compute_unit": unit}


def _with_bounds(name: str, level: Estimate) -> dict[str, float]:
    bounds = {f"{name}_low": level.low, f"{name}_high": level.high} if level.low < level.high else {}
    return {name: level.score, **bounds}


def _fit_values(
    levels: Mapping[str, Estimate | None], collapse_risk: float | None, folder: str = "fit"
) -> dict[str, float]:
    values = {} if collapse_risk is None else {f"{folder}/collapse_risk_at_10x": collapse_risk}
    for name, level in levels.items():
        if level:
            values |= _with_bounds(f"{folder}/{name}", level)
    return values


def _fit_of_suite(suite: SuiteResult) -> dict[str, float]:
    if not suite.forecast:
        return {}
    folder = f"fit/{suite.suite}"
    values = _fit_values({"score_at_10x": suite.forecast}, suite.collapse_risk, folder)
    if suite.sigmoid and suite.ceiling:
        values |= {f"{folder}/sigmoid_{name}": value for name, value in suite.sigmoid}
    return values | {f"{folder}/ceiling_identified": float(suite.ceiling is not None)}


def _unit_of(column: str) -> str:
    """Name the unit of a log's compute as an arm's is named, or else after its column."""
    words = words_of(metric_of(column))
    if counts_steps(column):
        return "steps"
    known = {
        "flops": "(total |training )?flops?",
        "tokens": "(num |total )?tokens",
        "device_hours": "(gpu|device) hours",
    }
    own_name = words.replace(" ", "_")[:100] or "compute"
    return next((unit for unit, pattern in known.items() if re.fullmatch(pattern, words)), own_name)


def _on_charts(charts: Mapping[str, Sequence[Series]], after: float = 0) -> Iterator[Metric]:
    for unit, series in charts.items():
        for measured in series[:1]:
            for compute, score in zip(measured.x, measured.y, strict=True):
                if compute > after:
                    yield from chart_point(unit, compute, {"score": score})


def _datasets(driver: CheckpointDriver) -> Iterator[DatasetInput]:
    training = driver.arm.environments if driver.knows_recipe else []
    for context, sets in (("training", training), ("evaluation", driver.arm.suites)):
        for each in sets:
            uri = driver.store.backend.address(each.problems.files.prefix)
            source = "s3" if "://" in uri else "local", json.dumps({"uri": uri})
            dataset = Dataset(each.name, each.problems.fingerprint, *source)
            yield DatasetInput(dataset, [InputTag("mlflow.data.context", context)])


def _measured(result: ArmResult, line: Sequence[Checkpoint]) -> Iterator[Metric]:
    """Yield each checkpoint's scores, those of its decay, and the forecast that was stored before it."""
    times = {checkpoint.step: checkpoint.time for checkpoint in line}

    def at(step: int, folder: str, values: Mapping[str, float]) -> list[Metric]:
        return metrics_at({folder + name: value for name, value in values.items()}, step, times[step])

    for point in result.curve:
        yield from at(point.step, "", point.model_dump(include={"score", "flops"}, exclude_none=True))
    level = {"score", "low", "high"}
    for suite in result.suites:
        for point in suite.curve:
            values = point.model_dump(include={*level, "mean_length", "truncation_rate"})
            values |= {f"pass_at_{each.k}": each.score for each in point.pass_at_k}
            if point.endings:
                values["mean_turns"] = point.mean_turns
            yield from at(point.step, f"eval/{suite.suite}/", values)
        for decay in suite.decays:
            yield from at(decay.from_step, f"decayed/{suite.suite}/", decay.model_dump(include=level))
        for tier in suite.tiers:
            if tier.forecast and tier.step and tier.score is not None:
                values = tier.forecast.model_dump(include=level) | {"error": tier.score - tier.forecast.score}
                yield from at(tier.step, f"forecast/{suite.suite}/", values)


def training_metrics(line: Sequence[Checkpoint]) -> Iterator[Metric]:
    """Yield what the checkpoints record of each step. Later in a long run, each value is the mean of a block."""
    for parent, checkpoint in pairwise(line):
        if not checkpoint.steps:
            continue
        yield from metrics_at({"train/seconds_checkpoint": checkpoint.seconds}, checkpoint.step, checkpoint.time)
        ledger, block = parent.ledger, defaultdict[str, list[float]](list)
        for record in checkpoint.steps:
            ledger += record.cost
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
    used = {"environment_tokens": ledger.environment_tokens, **ledger.resources}
    totals = ("flops", "flops_saved", "tokens", "device_hours", "steps")
    return {
        **{f"ledger/flops_{name}": value for name, value in ledger.flops_by_pass.items()},
        **{f"ledger/{name}": getattr(ledger, name) for name in totals},
        **{f"ledger/{name}": amount for name, amount in used.items() if amount},
    }


def _trainers_metrics(log: TrainerLog, line: Sequence[Checkpoint]) -> Iterator[Metric]:
    """Yield what another trainer logged, and its ledger at each checkpoint."""
    for name, stored in {**log.signals, "reward": log.reward}.items():
        if stored:
            signal = stored.signal().up_to(line[-1].step)
            yield from _thinned(f"train/{name}", signal.compute, signal.values, line[-1].time)
    for checkpoint in line[1:]:
        spent = {f"ledger/{unit}": checkpoint.ledger.spent(unit) for unit in ("flops", "tokens", "steps")}
        yield from metrics_at({name: value for name, value in spent.items() if value}, checkpoint.step, checkpoint.time)


def _thinned(name: str, steps: Floats, values: Floats, time: float) -> Iterator[Metric]:
    """Yield another trainer's metric. Of a long one, yield the means of even blocks, or of a total their ends."""
    is_total = name in ("compute", "flops")
    most = _MOST_SCORES if is_total or name in ("score", "train/reward") else _MOST_OF_OTHER_METRICS
    size = max(1, math.ceil(len(values) / most))
    for start in range(0, len(values), size):
        block = values[start : start + size]
        yield from metrics_at({name: block[-1] if is_total else block.mean()}, int(steps[start + len(block) - 1]), time)
