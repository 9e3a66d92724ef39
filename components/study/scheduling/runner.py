"""Doing the work that the ladder asks for. The flows wrap each piece in a Prefect task, and add nothing else."""

import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cached_property
from threading import Lock
from typing import Any

from rlscale.components.budget.account import Account, Allowance, BudgetGuard
from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.errors import ArmStopped, OutOfMemory, RlscaleError
from rlscale.components.core.records import Record
from rlscale.components.core.stages import in_stage
from rlscale.components.core.units import count_of, duration
from rlscale.components.drivers.builtin.branching import Siblings, take_over
from rlscale.components.drivers.folder.records import tiers_of
from rlscale.components.evaluation.measurements import find_evaluation, find_scored, problem_scores
from rlscale.components.evaluation.regrade import regrade
from rlscale.components.evaluation.screening import rows_to_train_on
from rlscale.components.runtime.protocol import Command, Evaluate, FinishStoring, Probe, Progress, Train, TrainOnTraces
from rlscale.components.runtime.worker import Worker
from rlscale.components.storage.damage import DamagedStore
from rlscale.components.storage.history import ArmBusy, ArmHistory, Checkpoint, LeaseLost, hold_lease
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.repair import roll_back
from rlscale.components.storage.retention import prune
from rlscale.components.storage.store import Store
from rlscale.components.study.collapse import check_for_collapse
from rlscale.components.study.forecasting.forecasts import store_forecast
from rlscale.components.study.forecasting.model_sizes import store_size_forecast
from rlscale.components.study.ladder import Work, budget_of, next_work, read_state
from rlscale.components.study.preparing.prepare import remake_prepared_file
from rlscale.components.system.display import Display
from rlscale.components.verifiers.pool import FailureWatch, GradingPool


class StudyRun:
    """What the arms of one run share."""

    def __init__(
        self, store: Store, manifest: Manifest, display: Display, max_device_hours: float | None = None
    ) -> None:
        # The manifest is this run's own, since another run may replace the stored one at any time.
        self.store, self.manifest, self.study, self.display = store, manifest, manifest.study, display
        self.warm_start_locks = {arm.start_id: Lock() for arm in manifest.arms if arm.warm_start}
        self.steps_trained: list[int] = []
        self.device_hours: list[float] = []
        """Those of each command so far, with loading and evaluation, and of each wait between two."""
        self.idle: dict[Worker, tuple[float, int]] = {}
        """For each worker, the time up to which its devices are counted, and how many it has."""
        self.blocked_by: dict[str, DamagedStore] = {}
        """The damage that keeps an arm from training, by the arm's id."""
        self.has_begun_work = False
        self.work_done = 0
        """How many pieces of work have ended."""
        self.tried: set[str] = set()
        """The keys of the work that this run has tried, whether or not it came to a result."""
        self.impossible: set[str] = set()
        """The keys of the work that needs weights which another trainer has deleted."""
        self._max_device_hours = max_device_hours
        self._account: Account | None = None
        self._reading_account = Lock()

    @cached_property
    def siblings(self) -> Siblings:
        return Siblings(self.store, self.manifest)

    @cached_property
    def guard(self) -> BudgetGuard | None:
        return BudgetGuard(self.store, self.manifest) if self.study.budget else None

    def account(self) -> Account:
        """Return what the store has spent. The first call must come before any work, which is charged to it."""
        with self._reading_account:
            if self._account is None:
                self._account = self.guard.account if self.guard else Account(self.store, self.manifest).read_store()
            return self._account

    @property
    def device_hours_left(self) -> float | None:
        return None if self._max_device_hours is None else max(0.0, self._max_device_hours - sum(self.device_hours))


class Training:
    """Gets an arm's checkpoints by training it, for as long as the run's device-hours last."""

    def __init__(self, runner: "ArmRunner") -> None:
        self._runner, self._run = runner, runner.run

    def has_more(self) -> bool:
        # Every run takes at least one step, or a small budget could go wholly on loading, time after time.
        return self._run.device_hours_left != 0 or not any(self._run.steps_trained)

    def commit_next(self, work: Work, lease: str) -> None:
        runner, study, left = self._runner, self._run.study, self._run.device_hours_left
        if not runner.history.uploading:
            runner.history.write_off_unsaved(lease)
        ledger, budget, allowance = work.checkpoint.ledger, budget_of(runner.tiers, work.tier), runner.allowance
        is_decayed = work.tier in study.decayed_tiers and not runner.arm.branch_tiers
        command = Train(
            **runner.command_fields(work),
            lease=lease,
            budget=budget,
            branch_points=self._run.siblings.branch_points(runner.arm, ledger) + [budget] * is_decayed,
            allowance=allowance.limit if allowance and allowance.is_last else None,
            pause_at=allowance.limit if allowance else None,
            checkpoints=study.checkpoints,
            pause_after=None if left is None else left / study.hardware.parallel_arms,
        )
        activity = "Decaying from" if runner.arm.branch_tiers else "Training"
        runner.call(f"{activity} tier {work.tier} of {len(study.tiers.ladder)}", command)


class ArmRunner:
    """Takes one arm up the ladder."""

    def __init__(self, run: StudyRun, arm: Arm, worker: Worker) -> None:
        self.run, self.arm, self.history = run, arm, ArmHistory(run.store, arm.id)
        self.tiers = tiers_of(run.study, arm, self.history.checkpoints() if arm.external else [])
        self.allowance: Allowance | None = None
        self._stops_on_collapse = run.study.stops_on_collapse and not arm.branch_tiers
        self._uncharged_hours = 0.0
        self.source = Training(self)
        self._worker, self._note = worker, run.display.note
        self._lease = ""
        self._most_tokens: int | None = None
        self._last_command: Command | None = None
        self._lost: set[str] = set()
        """The checkpoints that a crash took before they were stored."""
        self._settled = set(run.impossible)
        """The keys of the work that is stored, or that this run has given up on."""

    def has_work(self, last_tier: int) -> bool:
        work = self.next_work(last_tier)
        return bool((work and self._is_within_budget(work)) or (last_tier and self.history.needs_repair()))

    def next_work(self, last_tier: int) -> Work | None:
        state = read_state(self.history, self.arm, self.tiers, self._settled, stop_on_collapse=self._stops_on_collapse)
        self._settled |= state.done
        for damage in list(self.run.store.damage.values()):
            self._note(str(damage))
        may_train = self.source.has_more() and self.arm.id not in self.run.blocked_by
        return next_work(self.arm, self.tiers, state, last_tier, may_train)

    def advance(self, last_tier: int, perform: Callable[[Work], None] | None = None) -> None:
        """Train and evaluate the arm until it has finished `last_tier` tiers. With 0, only evaluate what exists.

        `perform` must call `do`, and lets the caller wrap each piece of work.
        """
        try:
            # Evaluations are named by their content, so any number of runs can make them without the lease.
            with hold_lease(self.history) if last_tier else nullcontext("") as self._lease:
                if self._lease:
                    self.history.begin(self._lease, self.arm.start_id)
                    if self.history.needs_repair():
                        self._roll_back()
                    prune(self.history, self._lease, self.run.study.checkpoints.keep_states)
                try:
                    self._climb(last_tier, perform or self.do)
                except Exception:
                    with suppress(RlscaleError):
                        self._finish_storing()
                    raise
                except BaseException:
                    # While the lease is still held, since the ranks need it to commit.
                    self._worker.wind_down()
                    raise
        except (ArmBusy, LeaseLost) as other_run:
            self._note(f"{self.arm.name} was left alone: {other_run}.")
        finally:
            if self.run.guard:
                self.run.guard.release(self.arm)

    def _climb(self, last_tier: int, perform: Callable[[Work], None]) -> None:
        may_roll_back = bool(self._lease)
        while work := self.next_work(last_tier):
            if work.kind == "train" and (self._has_collapsed() or self._take_shared_work()):
                continue
            if not self._is_within_budget(work):
                break
            self.run.has_begun_work = True
            self.run.account()
            try:
                perform(work)
            except ArmStopped as fault:
                self._stop(fault, work.checkpoint.step)
            except OutOfMemory as shortage:
                self._most_tokens = tokens = shortage.micro_batch_tokens
                self._note(f"{self.arm.name} ran out of memory, and goes on with micro-batches of {tokens:,} tokens.")
                continue
            except DamagedStore as damage:
                self._note(str(damage))
                self._finish_storing()
                if remake_prepared_file(self.run.store, self.run.study, damage):
                    continue
                if may_roll_back and self._roll_back():
                    may_roll_back = False
                    continue
                if work.kind == "train":
                    self.run.blocked_by[self.arm.id] = damage
            finally:
                self._charge(work.key)
            if work.checkpoint.id not in self._lost:
                self._settled.add(work.key)
                self.run.tried.add(work.key)
                self.run.work_done += self.arm.id not in self.run.blocked_by
                if work.kind == "train":
                    self.run.steps_trained.append(self.history.ledger().steps - work.checkpoint.step)
            # After one loss, no more work is staked on a checkpoint that is not stored.
            if self._lost:
                self._finish_storing()
        self._finish_storing()
        self._charge("")

    def _has_collapsed(self) -> bool:
        if self._stops_on_collapse and (
            found := check_for_collapse(self.run.store, self.arm, self.history.checkpoints())
        ):
            self.run.display.say(f"{self.arm.name} stopped: {found.sentence()}")
            return True
        return False

    def _take_shared_work(self) -> bool:
        """Go on from a sibling's checkpoints if it has any that this arm would only repeat."""
        if self.history.uploading or not self.run.siblings.of(self.arm):
            return False
        if not (shared := self.run.siblings.shared_work(self.arm, self.history.checkpoints())):
            return False
        try:
            take_over(self.history, self._lease, shared)
        except DamagedStore:
            return False
        step = shared.checkpoints[-1].step
        self.run.display.say(f"{self.arm.name} shares its training up to step {step} with {shared.source.name}.")
        return True

    def _is_within_budget(self, work: Work) -> bool:
        if not (guard := self.run.guard):
            return True
        self.allowance = guard.allowance(self.arm, work) if work.kind == "train" else None
        is_within = self.allowance is not None if work.kind == "train" else guard.approves(self.arm, work)
        guard.has_refused |= not is_within
        return is_within

    def _charge(self, key: str) -> None:
        self._count_idle_time()
        hours, self._uncharged_hours = self._uncharged_hours, 0.0
        self.run.account().charge(self.history, key, hours)

    def _count_idle_time(self) -> None:
        """Count the time for which the worker has held its devices since its last command, since that is paid for."""
        if self._worker.holds_devices and (idle := self.run.idle.get(self._worker)):
            self._count_time(*idle)

    def _count_time(self, since: float, devices: int) -> None:
        now = time.monotonic()
        self.run.device_hours.append(hours := (now - since) * devices / 3600)
        self._uncharged_hours += hours
        self.run.idle[self._worker] = now, devices

    def do(self, work: Work) -> None:
        """Do one piece of work. It is safe to call again after a crash."""
        if work.checkpoint.id in self._lost:
            return
        arm, store, display, grading = self.arm, self.run.store, self.run.display, self.run.study.grading
        step, fields = work.checkpoint.step, {**self.command_fields(work), "checkpoint": work.checkpoint.id}
        match work.kind, work.suite:
            case "train", _:
                if step == 0:
                    store_size_forecast(store, self.run.manifest.arms, arm)
                self.source.commit_next(work, self._lease)
            case "warm_start", _:
                # Arms that run side by side share it, so one waits for the other.
                with self.run.warm_start_locks[arm.start_id]:
                    if not store.find(work.key, Record):
                        command = TrainOnTraces(**self.command_fields(work), checkpoints=self.run.study.checkpoints)
                        self.call(f"Warm start of {arm.model_name}", command, "step")
            case "filter", SuiteProblems() as suite:
                self.call(f"Filtering {suite.name}", Evaluate(**fields, suite=suite))
                kept = rows_to_train_on(store, arm, next(each for each in arm.environments if each.screen == suite))
                display.say(
                    f"The filter keeps {len(kept):,} of {count_of(suite.problems.count, 'problem')} of '{suite.name}'."
                )
            case "evaluate", SuiteProblems() as suite:
                self.call(f"Evaluating step {step}", Evaluate(**fields, suite=suite))
                self._say_score(suite, work.checkpoint)
            case "probe_samples" | "probe_limits", SuiteProblems() as suite:
                self.call(f"Probing step {step}", Evaluate(**fields, suite=suite))
            case "probe_budgets", _:
                self.call(f"Probing step {step}", Probe(**fields, what="budgets"), "budget")
            case "probe_text", _:
                self.call(f"Probing step {step}", Probe(**fields, what="text"))
            case "regrade", SuiteProblems() as suite:
                display.begin(f"Grading step {step} with the strict verifier")
                if evaluation := find_evaluation(store, arm, suite, work.checkpoint):
                    with GradingPool.of_study(store, grading) as pool:
                        regrade(store, arm, suite, evaluation, pool, FailureWatch(grading.max_failure_share))
                    self._say_score(suite, work.checkpoint)
            case "forecast", SuiteProblems() as suite:
                self._finish_storing()
                display.begin(f"Forecasting from tier {work.tier}")
                store_forecast(store, arm, suite)

    def _say_score(self, suite: SuiteProblems, checkpoint: Checkpoint) -> None:
        if scored := find_scored(self.run.store, self.arm, suite, checkpoint):
            score = problem_scores(scored).mean()
            self.run.display.say(f"{self.arm.name}, step {checkpoint.step}: {score:.3f} on {suite.name}")

    def command_fields(self, work: Work) -> dict[str, Any]:
        study = self.run.study
        hardware = study.hardware.for_tier(work.tier)
        if self._most_tokens:
            left_open = [name for name in hardware.automatic if name != "micro_batch_tokens"]
            hardware = hardware.model_copy(update={"micro_batch_tokens": self._most_tokens, "automatic": left_open})
        arm = in_stage(self.arm, work.checkpoint.ledger)
        return {"store": self.run.store.address, "arm": arm, "hardware": hardware, "grading": study.grading}

    def call(self, activity: str, command: Command, counted: str = "problem") -> None:
        """Send the worker a command, show its progress, and count its time against the run's budget."""
        if self._last_command and self._last_command.hardware != command.hardware:
            self._finish_storing()
        self._count_idle_time()
        display, started, self._last_command = self.run.display, time.monotonic(), command

        def show(progress: Progress) -> None:
            nonlocal started
            if progress.uploading or progress.is_stored:
                self.history.uploading = progress.uploading
                return
            if progress.warning:
                self._note(progress.warning)
                started = time.monotonic() if progress.is_waiting else started
                return
            if progress.step is None:
                done = f"{progress.done:.0f} of {count_of(int(progress.total), counted)}"
                left = (time.monotonic() - started) * (progress.total / progress.done - 1)
            else:
                done, left = f"step {progress.step}, reward {progress.reward:.2f}", progress.seconds_left or 0
            display.advance(progress.done, progress.total, f"{done}, {duration(left)} left")

        display.begin(activity)
        try:
            self._worker.call(command, show)
        except BaseException:
            uploading, self.history.uploading = self.history.uploading, None
            if uploading and self.history.ledger().steps < uploading.step:
                self._lost.add(uploading.id)
                self.run.steps_trained.append(self.history.ledger().steps - uploading.step)
            raise
        finally:
            self._count_time(started, command.hardware.ranks[0] + command.hardware.vllm.gpus)

    def _finish_storing(self) -> None:
        if self.history.uploading and (last := self._last_command):
            command = FinishStoring(store=last.store, arm=last.arm, hardware=last.hardware)
            self.call(f"Storing step {self.history.uploading.step}", command)

    def _stop(self, fault: ArmStopped, step: int) -> None:
        """End the arm's training for good, after a fault that would only repeat."""
        if not self._lease:
            self._note(f"Step {step} of {self.arm.name} cannot be evaluated: {fault}.")
        elif not self.history.head().stopped:
            reason = (
                f"{fault}. Its last good checkpoint, at step {self.history.ledger().steps}, is kept. {fault.advice}."
            )
            self.history.change(self._lease, stopped=reason)
            self.run.display.say(f"{self.arm.name} stopped: {reason}")

    def _roll_back(self) -> bool:
        if sound := roll_back(self.history, self._lease, self.run.study.checkpoints.keep_states):
            self._note(f"The newest checkpoint of {self.arm.name} is damaged, so it goes on from step {sound.step}.")
        return sound is not None
