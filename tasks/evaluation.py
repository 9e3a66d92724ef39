"""Scoring and probing checkpoints."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from rlscale.components.environments.grading.failures import FailureWatch
from rlscale.components.environments.grading.pool import GradingPool, limits_of
from rlscale.components.evaluation.regrade import regrade
from rlscale.components.study.curves import find_evaluation, problem_scores
from rlscale.components.study.probing import Kind
from rlscale.components.study.screening import rows_to_train_on
from rlscale.components.units import count_of
from rlscale.components.worker.protocol import Evaluate, Probe
from rlscale.tasks.arm_run import ArmRun
from rlscale.tasks.calls import RETRY_A_CRASH, call_with_progress
from rlscale.tasks.session import session


@task(name="Filter problems", task_run_name="Filter {name} by difficulty", **RETRY_A_CRASH)
def screen_problems(arm_id: str, name: str) -> None:
    run, store = ArmRun(arm_id), session().store
    environment = next(each for each in run.arm.environments if each.name == name)
    assert environment.screen
    base = run.history.checkpoints()[0].id
    call_with_progress(f"Filtering {name}", Evaluate(**run.command_fields(), checkpoint=base, suite=environment.screen))
    kept = len(rows_to_train_on(store, run.arm, environment))
    session().say(f"The filter keeps {kept:,} of {count_of(environment.problems.count, 'problem')} of '{name}'.")


@task(name="Evaluate", task_run_name="Evaluate step {step} on {suite_name}", **RETRY_A_CRASH)
def evaluate_checkpoint(arm_id: str, step: int, checkpoint_id: str, suite_name: str) -> float:
    """Returns the score."""
    run = ArmRun(arm_id)
    suite = next(suite for suite in run.arm.suites if suite.name == suite_name)
    call_with_progress(
        f"Evaluating step {step}", Evaluate(**run.command_fields(), checkpoint=checkpoint_id, suite=suite)
    )
    evaluation = find_evaluation(session().store, run.arm, suite, run.history.checkpoint(checkpoint_id))
    assert evaluation
    score = float(problem_scores(evaluation).mean())
    session().say(f"{run.arm.name}, step {step}: {score:.3f} on {suite_name}")
    return score


@task(name="Probe", task_run_name="Probe step {step}: {kind}", **RETRY_A_CRASH)
def probe_checkpoint(arm_id: str, step: int, checkpoint_id: str, kind: Kind) -> None:
    run, activity = ArmRun(arm_id), f"Probing step {step}"
    fields = {**run.command_fields(), "checkpoint": checkpoint_id}
    if kind == "samples":
        assert run.arm.probes.suite
        call_with_progress(activity, Evaluate(**fields, suite=run.arm.probes.suite))
    else:
        call_with_progress(activity, Probe(**fields, what=kind), "budget")


@task(name="Regrade", task_run_name="Regrade with the strict verifier", cache_policy=NO_CACHE)
def regrade_checkpoints(arm_id: str, checkpoint_ids: list[str]) -> None:
    run, store = ArmRun(arm_id), session().store
    grading = run.study.grading
    session().display.begin("Regrading")
    with GradingPool(limits_of(grading), grading.workers) as pool:
        for checkpoint in map(run.history.checkpoint, checkpoint_ids):
            evaluation = find_evaluation(store, run.arm, run.arm.suites[0], checkpoint)
            assert evaluation
            regrade(store, run.arm, evaluation, pool, FailureWatch(grading.max_failure_share))
