"""Training, evaluating and forecasting one arm."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from rlscale.components.errors import ArmStopped
from rlscale.components.storage.arms import ArmHistory
from rlscale.components.storage.lease import hold_lease
from rlscale.components.storage.repair import roll_back
from rlscale.components.storage.store import DamagedStore
from rlscale.components.study.curves import find_evaluation, missing_evaluations, problem_scores, tier_end
from rlscale.components.study.forecasts import forecasts_due, store_forecasts
from rlscale.components.study.screening import find_screening, rows_to_train_on
from rlscale.components.study.start import find_warm_start
from rlscale.components.units import count_of, duration
from rlscale.components.worker.node import WorkerDied
from rlscale.components.worker.protocol import Evaluate, Progress, Train, WarmUp
from rlscale.tasks.session import session


class ArmRun:
    """One arm within a session: what is left to do for it."""

    def __init__(self, arm_id: str) -> None:
        self.study = session().manifest.study
        self.arm = session().manifest.arm(arm_id)
        self.history = ArmHistory(session().store, arm_id)

    @contextmanager
    def lease(self) -> Iterator[str]:
        """While it is held, a fault that would only repeat stops the arm for good and ends the block."""
        with hold_lease(self.history) as token:
            self.history.begin(token, self.arm.start_id)
            self.history.prune(token, self.study.checkpoints.keep_states)
            try:
                yield token
            except ArmStopped as fault:
                reason = (
                    f"{fault}. Its last good checkpoint, at step {self.history.ledger().steps}, is kept. "
                    f"{fault.advice}."
                )
                self.history.stop(token, reason)
                session().say(f"{self.arm.name} stopped: {reason}")

    def repair(self) -> bool:
        """Whether the head was damaged and has been moved back."""
        with hold_lease(self.history) as token:
            sound = roll_back(self.history, token, self.study.checkpoints.keep_states)
        if sound:
            session().note(
                f"The newest checkpoint of {self.arm.name} is damaged, so it goes on from step {sound.step}."
            )
        return sound is not None

    def tiers_done(self) -> int:
        """A stopped arm holds no other back."""
        try:
            spent = self.history.ledger().spent(self.study.tiers.unit)
        except DamagedStore:
            if not self.repair():
                raise
            return self.tiers_done()
        stopped = self.history.head().stopped
        return sum(bool(stopped) or spent >= budget for budget in self.study.tiers.ladder)

    def has_work(self, tiers: int) -> bool:
        top = self.study.tiers.ladder[tiers - 1]
        if self.can_train_to(top) or self.unevaluated():
            return True
        return self.stands_at_end_of(top) and bool(forecasts_due(self.history, self.arm))

    def can_train_to(self, budget: float) -> bool:
        # Every run takes at least one step, or a small budget could go wholly on loading, time after time.
        if session().device_hours_left == 0 and session().has_trained:
            return False
        return self.history.ledger().spent(self.study.tiers.unit) < budget and not self.history.head().stopped

    def unevaluated(self) -> list[tuple[int, str, str]]:
        """The step, checkpoint id and suite name of each evaluation still to do."""
        missing = missing_evaluations(session().store, self.arm, self.history.checkpoints())
        return [(checkpoint.step, checkpoint.id, suite.name) for checkpoint, suite in missing]

    def unscreened(self) -> list[str]:
        return [e.name for e in self.arm.environments if e.screen and not find_screening(session().store, self.arm, e)]

    def stands_at_end_of(self, budget: float) -> bool:
        line = self.history.checkpoints()
        end = tier_end(line, self.study.tiers.unit, budget)
        return end is not None and end.steps == line[-1].step and line[-1].evaluated

    def needs_warm_start(self) -> bool:
        return bool(self.arm.warm_start) and not find_warm_start(session().store, self.arm)

    def command_fields(self, tier: int | None = None) -> dict[str, Any]:
        """Evaluations use the hardware of the tier that the head belongs to, so that the worker can stay."""
        spent = self.history.ledger().spent(self.study.tiers.unit)
        before = self.history.ledger().steps and spent - self.history.checkpoints()[-1].steps[-1].cost.spent(
            self.study.tiers.unit
        )
        hardware = self.study.hardware.for_tier(tier or 1 + sum(budget <= before for budget in self.study.tiers.ladder))
        return {
            "store": session().store.address,
            "arm": self.arm,
            "hardware": hardware,
            "grading": self.study.grading,
        }


def _worker_died(_task: Any, _run: Any, state: Any) -> bool:
    return isinstance(state.data, WorkerDied)


_RETRY_A_CRASH: dict[str, Any] = {"retries": 2, "retry_condition_fn": _worker_died, "cache_policy": NO_CACHE}


@task(name="Train", task_run_name="Train tier {tier} from step {step}", **_RETRY_A_CRASH)
def train_to_checkpoint(arm_id: str, lease: str, tier: int, step: int) -> int:
    """Returns the number of steps trained."""
    run, display = ArmRun(arm_id), session().display
    tiers = run.study.tiers

    def show(progress: Progress) -> None:
        left = duration(progress.seconds_left or 0)
        display.advance(
            progress.done, progress.total, f"step {progress.step}, reward {progress.reward:.2f}, {left} left"
        )

    display.begin(f"Training tier {tier} of {len(tiers.ladder)}")
    run.history.write_off_unsaved(lease)
    command = Train(
        **run.command_fields(tier),
        lease=lease,
        unit=tiers.unit,
        budget=tiers.ladder[tier - 1],
        checkpoints=run.study.checkpoints,
        pause_after=None if (left := session().device_hours_left) is None else left / run.study.hardware.parallel_arms,
    )
    session().call_worker(command, show)
    session().has_trained = True
    return run.history.ledger().steps - step


def _call(activity: str, command: Evaluate | WarmUp, counted: str = "problem") -> None:
    display, started = session().display, time.monotonic()

    def show(progress: Progress) -> None:
        left = duration((time.monotonic() - started) * (progress.total / progress.done - 1))
        done = f"{progress.done:.0f} of {count_of(int(progress.total), counted)}"
        display.advance(progress.done, progress.total, f"{done}, {left} left")

    display.begin(activity)
    session().call_worker(command, show)


@task(name="Warm start", task_run_name="Warm start", **_RETRY_A_CRASH)
def warm_start(arm_id: str) -> None:
    run = ArmRun(arm_id)
    _call(f"Warm start of {run.arm.model_name}", WarmUp(**run.command_fields()), "step")


@task(name="Filter problems", task_run_name="Filter {name} by difficulty", **_RETRY_A_CRASH)
def screen_problems(arm_id: str, name: str) -> None:
    run, store = ArmRun(arm_id), session().store
    environment = next(each for each in run.arm.environments if each.name == name)
    assert environment.screen
    base = run.history.checkpoints()[0].id
    _call(f"Filtering {name}", Evaluate(**run.command_fields(), checkpoint=base, suite=environment.screen))
    kept = len(rows_to_train_on(store, run.arm, environment))
    session().say(f"The filter keeps {kept:,} of {count_of(environment.problems.count, 'problem')} of '{name}'.")


@task(name="Evaluate", task_run_name="Evaluate step {step} on {suite_name}", **_RETRY_A_CRASH)
def evaluate_checkpoint(arm_id: str, step: int, checkpoint_id: str, suite_name: str) -> float:
    """Returns the score."""
    run = ArmRun(arm_id)
    suite = next(suite for suite in run.arm.suites if suite.name == suite_name)
    _call(f"Evaluating step {step}", Evaluate(**run.command_fields(), checkpoint=checkpoint_id, suite=suite))
    evaluation = find_evaluation(session().store, run.arm, suite, run.history.checkpoint(checkpoint_id))
    assert evaluation
    score = float(problem_scores(evaluation).mean())
    session().say(f"{run.arm.name}, step {step}: {score:.3f} on {suite_name}")
    return score


@task(name="Forecast", task_run_name="Fit and forecast from tier {tier}", cache_policy=NO_CACHE)
def forecast_from(arm_id: str, tier: int) -> None:
    run = ArmRun(arm_id)
    session().display.begin(f"Forecasting from tier {tier}")
    store_forecasts(run.history, run.arm)
