"""Reading a study's results from the store: its curves, tiers, forecasts and spending."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlscale.components.budget.account import StoredCost
from rlscale.components.budget.prices import money_for
from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.ledger import UNIT_NAMES, Budget, ComputeUnit, Ledger, shared_unit
from rlscale.components.core.settings.schema import Study, Tiers
from rlscale.components.core.stages import start_of
from rlscale.components.drivers.checkpoints import CheckpointDriver, tier_ends
from rlscale.components.drivers.registry import driver_of, with_all_arms
from rlscale.components.drivers.usage import Usage, has_tools_or_judges
from rlscale.components.evaluation.measurements import (
    Evaluation,
    Measured,
    as_graded_so_far,
    as_rewarded,
    find_screening,
    measurements,
    problem_scores,
    screened_out,
)
from rlscale.components.models.locking import warm_start_key
from rlscale.components.results.analyses.questions import run_analyses
from rlscale.components.results.analyses.samples import ks_up_to
from rlscale.components.results.sentences import answer_for, stages_and_decays, warnings_for, warnings_for_external
from rlscale.components.results.spending import study_spending
from rlscale.components.results.study_result import (
    ArmResult,
    CurvePoint,
    DecayResult,
    EarlierArm,
    Forecast,
    PassAtK,
    Rewarded,
    Spending,
    StageResult,
    Status,
    StudyResult,
    SuiteResult,
    TierResult,
)
from rlscale.components.results.summary import next_step, study_answer
from rlscale.components.scaling.advice import advise
from rlscale.components.scaling.compare import compare_entries
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.estimate import Estimate
from rlscale.components.scaling.forecast import TESTED_REACH, StoredForecast, is_within_reach
from rlscale.components.scaling.grids import compare_settings
from rlscale.components.scaling.scores import mean_score, paired_gain, pass_at_k
from rlscale.components.storage.history import ArmHistory, Checkpoint
from rlscale.components.storage.manifest import DataNote, Manifest, load_manifest, stored_arms
from rlscale.components.storage.store import Store
from rlscale.components.study.decisions import Parking, current_parkings, stored_decisions
from rlscale.components.study.forecasting.entries import arm_entries, comparison_unit, grid_cells, next_tier_factor
from rlscale.components.study.forecasting.forecasts import StoredRuns, curve_with_misses, stored_forecasts
from rlscale.components.study.forecasting.model_sizes import size_laws
from rlscale.components.study.ladder import work_called_for
from rlscale.components.study.standing import best_arm, best_checkpoint_of, branch_ends, collapse_of, has_stopped

_OUTLOOK_POINTS = 40
_TOKENS_OF_A_BARE_ANSWER = 2


def analyse_study(store: Store, manifest: Manifest | None = None) -> StudyResult:
    """Read and fit everything that a study has measured. By default the study is the one that was last run."""
    manifest = manifest or load_manifest(store)
    study, stored, decisions = manifest.study, StoredRuns(store), stored_decisions(store)
    shown = with_all_arms(store, manifest)
    parked = current_parkings(study, decisions)
    arms = [analyse_arm(store, arm, study, stored, parked) for arm in shown.arms]
    entries, left_out = arm_entries(store, shown, stored=stored)
    best, unit = best_arm(store, shown), comparison_unit(store, shown.arms)
    comparison = None
    if entries and len(arms) > 1:
        comparison = compare_entries(
            entries,
            next_tier_factor=next_tier_factor(store, shown),
            unit=UNIT_NAMES[unit],
            score_name=study.suites[0].name,
        )
        comparison.warnings = left_out
    leading = (each for each in entries if best and each.name == best.name_without_seed)
    diagnosed = next((diagnose(each.curve, each.related) for each in leading), None)
    result = StudyResult(
        study=study.name,
        store=store.address,
        advice=advise(diagnosed) if diagnosed else None,
        tier_unit=study.tiers.unit,
        arms=arms,
        compute_unit=unit,
        comparison=comparison,
        best=best.name if best else None,
        decisions=decisions,
        spending=study_spending(store, manifest, arms, best, diagnosed if unit == "flops" else None),
        sizes=size_laws(store, manifest.arms) if len(study.models) > 1 and shown.arms[0] in manifest.arms else [],
        settings=compare_settings(grid_cells(manifest, entries)) if unit == "flops" else [],
        analyses=run_analyses(store, shown),
        earlier_arms=[
            EarlierArm(name=entry.name, id=arm_id, steps=ArmHistory(store, arm_id).ledger().steps)
            for arm_id, entry in stored_arms(store, but={arm.id for arm in manifest.arms}).items()
        ],
        data=[_with_filter(store, manifest, note) for note in manifest.data],
        damage=[str(damage) for damage in list(store.damage.values())],
    )
    result.answer, result.next_step = study_answer(result), next_step(result, study)
    return result


def _with_filter(store: Store, manifest: Manifest, note: DataNote) -> DataNote:
    """Add the difficulty filter's drops to a note, as the model's first arm saw them."""
    arm = next(arm for arm in manifest.arms if arm.model_name == note.model)
    for environment in arm.environments if note.role == "training" else []:
        if environment.name == note.name and (screening := find_screening(store, arm, environment)):
            dropped = [each for each in screened_out(screening, environment) if each.count]
            kept = note.kept - sum(each.count for each in dropped)
            return note.model_copy(update={"dropped": note.dropped + dropped, "kept": kept})
    return note


def analyse_arm(
    store: Store, arm: Arm, study: Study, runs: StoredRuns | None = None, parked: Mapping[str, Parking] | None = None
) -> ArmResult:
    """Work out all that is shown of one arm. A caller with many arms passes what they share."""
    driver, runs = driver_of(store, study, arm), runs or StoredRuns(store)
    parked = current_parkings(study, stored_decisions(store)) if parked is None else parked
    head, line, description = driver.history.head(), driver.history.checkpoints(), driver.describe()
    main, *others = (_suite_result(driver, suite, line, runs) for suite in arm.suites)
    spending, is_scored = _spending(driver, line)
    collapse = collapse_of(measurements(store, arm, arm.suites[0], line))
    status: Status
    if driver.trains and main.tiers[-1].reached and is_scored:
        status = "finished"
    elif driver.trains and has_stopped(driver.history, study, arm, line):
        status = "stopped"
    elif head.lease and head.lease.is_live():
        status = "running"
    elif not driver.trains:
        status = "finished" if description.has_ended else "waiting"
    elif arm.id in parked:
        status = "parked"
    else:
        status = "paused" if head.checkpoint else "waiting"
    best = best_checkpoint_of(driver)
    if description.source:
        main.remarks.append(f"Another trainer saved its checkpoints, in {description.source}.")
    return ArmResult(
        **dict(main),
        name=arm.name,
        id=arm.id,
        status=status,
        fault=head.stopped if status == "stopped" else None,
        collapse=collapse,
        parking=parked[arm.id] if status == "parked" else None,
        best_checkpoint=best[2] if best else None,
        external=description.source,
        is_trained_here=driver.trains,
        ledger=spending,
        other_suites=others,
    )


def _spending(driver: CheckpointDriver, line: Sequence[Checkpoint]) -> tuple[Spending, bool]:
    """Add up an arm's work, and say whether all its checkpoints have their scores."""
    store, arm = driver.store, driver.arm
    warm_start, is_scored = Ledger(), True
    paid_for: dict[str, Ledger] = {}
    for work in work_called_for(arm, driver.tiers(line), line):
        if (stored := store.find(work.key, StoredCost)) is None:
            is_scored &= work.kind not in ("evaluate", "regrade") or not driver.can_score(work.checkpoint)
        elif work.kind == "warm_start":
            warm_start = stored.ledger
        else:
            # Checkpoints with equal weights share an evaluation, which was paid for once.
            paid_for[work.key] = stored.ledger
    training = line[-1].ledger if line else Ledger()
    evaluation = sum(paid_for.values(), Ledger())
    spending = Spending(
        **training.model_dump(include={"steps", "flops_by_pass", "flops_saved"}),
        **_recorded(training, driver, line),
        flops_lost=driver.history.head().lost.flops,
        warm_start_flops=warm_start.flops,
        evaluation_flops=evaluation.flops,
        evaluation_device_hours=evaluation.device_hours,
    )
    if has_tools_or_judges(arm):
        spending.usage = Usage.of_ledger(training) if driver.knows_recipe else None
        spending.evaluation_usage = Usage.of_ledger(evaluation)
    if arm.warm_start and training.steps and not warm_start.steps:
        store.note_missing(warm_start_key(arm))
    return spending, is_scored


def _recorded(ledger: Ledger, driver: CheckpointDriver, line: Sequence[Checkpoint]) -> dict[str, Any]:
    """Return a ledger's FLOPs, tokens and time, with None for what another trainer did not record."""
    has_tokens = shared_unit(each.ledger for each in line[-1:]) == "flops"
    return {
        "flops": ledger.flops if has_tokens else None,
        "tokens": ledger.tokens if has_tokens else None,
        "device_hours": ledger.device_hours if driver.trains else None,
    }


def _suite_result(
    driver: CheckpointDriver, wanted: SuiteProblems, line: Sequence[Checkpoint], runs: StoredRuns
) -> SuiteResult:
    store, study, arm = driver.store, driver.study, driver.arm
    suite = as_graded_so_far(store, arm, wanted)
    points = measurements(store, arm, suite, line)
    unit = shared_unit(each.ledger for each in line[-1:])
    curve = [_curve_point(point, driver, line) for point in points]
    has_base_and_more = len(curve) > 1 and curve[0].step == 0
    gain = paired_gain(problem_scores(points[0][1]), problem_scores(points[-1][1])) if has_base_and_more else None
    diagnosed = diagnose(curve_with_misses(store, arm, suite, points), runs.related_to([arm], suite.name, [points]))
    rose = gain is not None and gain.low > 0 and diagnosed.rose
    forecaster, is_down = diagnosed.forecaster, diagnosed.is_down
    outlook = []
    farthest = TESTED_REACH * curve[-1].compute if curve else 0.0
    if rose and forecaster:
        ahead = np.geomspace(curve[1].compute, farthest, _OUTLOOK_POINTS)
        levels = zip(ahead, forecaster.predict(ahead), strict=True)
        outlook = [_forecast(level, at, unit, curve[-1].step) for at, level in levels]
    result = SuiteResult(
        suite=suite.name,
        verifier=suite.strict[0] if suite.strict else suite.verifier,
        problems=suite.problems.count,
        samples=suite.samples,
        chance=suite.chance,
        compute_unit=unit,
        tier_unit=driver.tiers(line).unit,
        curve=curve,
        tiers=tier_results(driver.tiers(line), line, points, stored_forecasts(store, arm, suite, line)),
        gain=gain,
        sigmoid=diagnosed.sigmoid if rose else None,
        ceiling=diagnosed.ceiling if rose else None,
        outlook=outlook,
        collapse_risk=forecaster.collapse_risk(np.array([farthest]))[0] if forecaster and not is_down else None,
        leaned_on=forecaster.leaned_on(farthest) if forecaster and outlook else [],
        diagnoses=list(diagnosed.diagnoses),
        rewarded=_rewarded(driver, as_rewarded(suite), line) if suite.strict else None,
        stages=list(_stages(arm, line)),
        decays=list(_decays(driver, suite, line, points)),
    )
    result.answer = answer_for(result, diagnosed.diagnoses)
    result.remarks = stages_and_decays(result)
    result.warnings = warnings_for(result, diagnosed.diagnoses, _cut_short(suite, points))
    if wanted.strict and not suite.strict:
        result.warnings.append(
            f"These scores are by {suite.verifier}, since {wanted.strict[0]} has yet to grade the samples. "
            "Run the study again for the strict scores."
        )
    result.warnings += driver.describe().caveats
    if not driver.trains:
        stated = next(each for each in study.suites if each.name == suite.name)
        is_held_out = stated.data is None and not stated.unseen
        result.warnings += warnings_for_external(result, line, is_held_out=is_held_out)
    return result


def _cut_short(suite: SuiteProblems, points: Sequence[Measured]) -> float:
    """Return the share of the last checkpoint's samples that the limit on length may have kept from answering."""
    # A limit this low has room for an answer alone, so if that ever fitted, no sample needs more.
    is_enough = suite.max_new_tokens <= _TOKENS_OF_A_BARE_ANSWER and any(any(each.correct) for _, each in points)
    if not points or is_enough:
        return 0.0
    _, last = points[-1]
    return last.truncated / last.ledger.samples


def _rewarded(driver: CheckpointDriver, suite: SuiteProblems, line: Sequence[Checkpoint]) -> Rewarded:
    store, arm = driver.store, driver.arm
    points = measurements(store, arm, suite, line)
    return Rewarded(
        curve=[_curve_point(point, driver, line) for point in points],
        tiers=tier_results(driver.tiers(line), line, points, stored_forecasts(store, arm, suite, line)),
    )


def _stages(arm: Arm, line: Sequence[Checkpoint]) -> Iterator[StageResult]:
    for stage in arm.recipe.stages:
        if at := next((each.ledger for each in line if start_of(stage).is_reached_by(each.ledger)), None):
            changes = stage.model_dump(exclude={"at", "unit"}, exclude_defaults=True)
            yield StageResult(
                step=at.steps, flops=at.flops, tokens=at.tokens, device_hours=at.device_hours, changes=changes
            )


def _decays(
    driver: CheckpointDriver, suite: SuiteProblems, line: Sequence[Checkpoint], points: Sequence[Measured]
) -> Iterator[DecayResult]:
    for branch, end in branch_ends(driver, suite, line):
        assert branch.tiers
        from_step = int(branch.recipe.stages[-1].at)
        start = next((evaluation for each, evaluation in points if each.step == from_step), None)
        yield DecayResult(
            **dict(_curve_point(end, driver, line)),
            name=branch.name,
            tier=len(branch.tiers.ladder),
            from_step=from_step,
            gain=paired_gain(problem_scores(start), problem_scores(end[1])) if start else None,
        )


def _curve_point(point: Measured, driver: CheckpointDriver, line: Sequence[Checkpoint]) -> CurvePoint:
    checkpoint, evaluation = point
    ledger = checkpoint.ledger
    passes = [_pass_at(k, evaluation) for k in ks_up_to(evaluation.samples_per_problem)]
    return CurvePoint(
        **passes[0].model_dump(exclude={"k"}),
        step=checkpoint.step,
        compute=ledger.flops or checkpoint.step,
        **_recorded(ledger, driver, line),
        money=money_for(driver.study.prices, ledger.device_hours, ledger.fees) if driver.trains else None,
        pass_at_k=passes,
        mean_length=evaluation.ledger.completion_tokens / evaluation.ledger.samples,
        truncation_rate=evaluation.truncated / evaluation.ledger.samples,
        ungraded=evaluation.timeouts + evaluation.errors,
        left_out=sum(evaluation.left_out),
        mean_turns=evaluation.turns / evaluation.ledger.samples if evaluation.endings else 1.0,
        endings={name: count / sum(evaluation.endings.values()) for name, count in evaluation.endings.items()},
    )


def _pass_at(k: int, evaluation: Evaluation) -> PassAtK:
    samples = evaluation.samples_per_problem
    return PassAtK(k=k, **dict(mean_score(pass_at_k(samples, evaluation.correct_of_all, k), samples / k)))


def _forecast(level: Estimate, compute: float, unit: ComputeUnit, from_step: int) -> Forecast:
    return Forecast(**dict(level), compute=compute, flops=compute if unit == "flops" else None, from_step=from_step)


def tier_results(
    tiers: Tiers, line: Sequence[Checkpoint], points: Sequence[Measured], forecasts: Sequence[StoredForecast]
) -> list[TierResult]:
    """Set each tier's measured score beside the forecast that was stored before it."""
    unit = shared_unit(each.ledger for each in line[-1:])
    return [
        _tier_result(line, Budget(tiers.unit, amount), end, points, forecasts, unit)
        for amount, end in zip(tiers.ladder, tier_ends(tiers, line), strict=True)
    ]


def _tier_result(
    line: Sequence[Checkpoint],
    budget: Budget,
    end: Ledger | None,
    points: Sequence[Measured],
    forecasts: Sequence[StoredForecast],
    unit: ComputeUnit,
) -> TierResult:
    compute: float | None = None
    if end:
        compute = end.spent(unit)
    elif line and line[-1].step:
        compute = line[-1].ledger.spent(unit) * budget.amount / line[-1].ledger.spent(budget.unit)
    score = next((_pass_at(1, each).score for at, each in points if end and at.step == end.steps), None)
    earlier = [forecast for forecast in forecasts if end is None or forecast.from_step < end.steps]
    forecast = None
    if earlier and compute and (estimate := earlier[-1].at(compute)):
        from_step = earlier[-1].from_step
        # The reach is in the tiers' own unit, so that a forecast which was shown is checked, whatever the tier cost.
        spent = max(each.ledger.spent(budget.unit) for each in line if each.step <= from_step)
        forecast = _forecast(estimate, compute, unit, from_step) if is_within_reach(budget.amount, spent) else None
    return TierResult(
        budget=budget.amount,
        reached=end is not None,
        step=end.steps if end else None,
        compute=compute,
        flops=compute if unit == "flops" else None,
        score=score,
        forecast=forecast,
        forecast_held=forecast.low <= score <= forecast.high if forecast and score is not None else None,
    )
