"""Doing what the scheduler asks for, in one lane or in several. The flows only wrap it for Prefect."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from threading import Condition
from typing import Literal

from rlscale.components.budget.account import Account
from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import ArmStopped, OutOfMemory
from rlscale.components.core.units import compact
from rlscale.components.drivers.checkpoints import CannotAdvance, CheckpointDriver, Work
from rlscale.components.drivers.commands import Commands, Lane
from rlscale.components.drivers.registry import driver_of
from rlscale.components.evaluation.measurements import find_scored, measurements, problem_scores
from rlscale.components.evaluation.regrade import mend_evaluations
from rlscale.components.runtime.worker import Worker
from rlscale.components.storage.history import ArmBusy, ArmHistory, LeaseLost, hold_lease
from rlscale.components.storage.manifest import Manifest, stored_arms
from rlscale.components.storage.store import DamagedStore, Store
from rlscale.components.study.decisions import latest_decision, store_decision
from rlscale.components.study.forecasting.forecasts import store_forecast
from rlscale.components.study.forecasting.model_sizes import store_size_forecast
from rlscale.components.study.ladder import ArmState, read_state
from rlscale.components.study.planning.costs import Costs
from rlscale.components.study.preparing.prepare import remake_prepared_file
from rlscale.components.study.scheduling.parking import decide
from rlscale.components.study.scheduling.scheduler import Assignment, Bounds, StudyState, next_assignment, within_tiers
from rlscale.components.study.standing import collapse_of
from rlscale.components.system.display import Display

_LEAST_HOURS = 1e-9


class StudyRun:
    """One run of a study. All that it knows and the store does not is what it has tried in vain."""

    def __init__(
        self, store: Store, manifest: Manifest, display: Display, max_device_hours: float | None = None
    ) -> None:
        # The manifest is this run's own, since another run may replace the stored one at any time.
        self.store, self.manifest, self.study, self.display = store, manifest, manifest.study, display
        self.has_begun_work = False
        self.work_done = 0
        self.is_out_of_budget = False
        self.blocked_by: dict[str, DamagedStore] = {}
        """The damage that keeps an arm from training, by the arm's id."""
        self._max_device_hours = max_device_hours or math.inf
        self._has_advanced = False
        self._given_up: set[str] = set()
        self._bounds = Bounds(given_up=self._given_up)
        self._drivers: dict[str, CheckpointDriver] = {}
        self._states: dict[str, ArmState] = {}
        self._lanes: list[Lane] = []
        self._under_way: dict[Lane, Assignment] = {}
        self._scheduling = Condition()

    @property
    def steps_trained(self) -> int:
        return sum(lane.steps_trained for lane in self._lanes)

    @property
    def device_hours(self) -> float:
        """The time for which this run has held devices, with loading, evaluation and the waits between."""
        return sum(lane.device_hours for lane in self._lanes)

    @property
    def device_hours_left(self) -> float:
        return max(0.0, self._max_device_hours - self.device_hours)

    def around_arm(self, arm: Arm, take_turn: Callable[[], None]) -> None:
        """Call `take_turn`, which does an arm's work for as long as the scheduler stays with it. Flows wrap this."""
        take_turn()

    def around_work(self, arm: Arm, work: Work, do: Callable[[], None]) -> None:
        """Call `do`, which does one piece of work, and is safe to call again after a crash. Flows wrap this."""
        do()

    def after_decision(self) -> None:
        """Flows tell of a decision here."""

    def train(self, new_worker: Callable[[], Worker] = Worker, max_tiers: int | None = None) -> None:
        """Take the study's arms as far as its budget goes, or at most `max_tiers` further."""
        if not self.study.budget:
            self._train(new_worker, max_tiers)
            return
        try:
            # Two runs at once would each think that all the rest of the budget was theirs.
            with hold_lease(ArmHistory(self.store, "lease", folder="budget")):
                self._train(new_worker, max_tiers)
        except ArmBusy as other_run:
            self.display.note(f"The study was left alone, since it has a budget and {other_run}.")

    def score(self, new_worker: Callable[[], Worker] = Worker) -> None:
        """Score the stored checkpoints on any suite that they lack. Nothing trains."""
        self._read_store(self._listed_drivers())
        self._bounds = replace(self._bounds, last_tier=0)
        self._work(new_worker)

    def follow(self, driver: CheckpointDriver, new_worker: Callable[[], Worker] = Worker) -> None:
        """Do all the work of one arm that the study file does not list."""
        self._read_store([driver])
        self._work(new_worker)

    def _listed_drivers(self) -> list[CheckpointDriver]:
        return [driver_of(self.store, self.study, arm) for arm in self.manifest.arms]

    def _train(self, new_worker: Callable[[], Worker], max_tiers: int | None) -> None:
        drivers = self._listed_drivers()
        for driver in drivers:
            mend_evaluations(self.store, driver.arm, self.study.grading)
            if driver.needs_attention():
                self._note_damage()
                self._hold(driver, Lane(new_worker()), lambda: None)
        earlier = stored_arms(self.store, but={arm.id for arm in self.manifest.arms}).values()
        self._end_jobs(
            [driver_of(self.store, each.manifest.study, each.manifest.arms[0]) for each in earlier], new_worker
        )
        self._read_store(drivers)
        self._warn_if_budget_is_too_small()
        if max_tiers:
            self._bounds = within_tiers(self._snapshot(), self._bounds, max_tiers)
        self._work(new_worker)

    def _read_store(self, drivers: Sequence[CheckpointDriver]) -> None:
        self._account = Account(self.store, self.manifest).read_store()
        self._costs, self._decision = Costs(self.store, self.manifest), latest_decision(self.store)
        for driver in drivers:
            self._drivers[driver.arm.id] = driver
            self._states[driver.arm.id] = self._costs.states.get(driver.arm.id) or read_state(driver)
            self._add_branches(driver)

    def _add_branches(self, parent: CheckpointDriver) -> None:
        for branch in parent.branches(self._states[parent.arm.id].checkpoints):
            if branch.id not in self._drivers:
                self._drivers[branch.id] = driver_of(self.store, self.study, branch)
                self._states[branch.id] = read_state(self._drivers[branch.id])

    def _read_again(self, arm: Arm) -> ArmState:
        self._states[arm.id] = read_state(self._drivers[arm.id], self._states[arm.id].done)
        self._note_damage()
        return self._states[arm.id]

    def _note_damage(self) -> None:
        for damage in list(self.store.damage.values()):
            self.display.note(str(damage))

    def _snapshot(self) -> StudyState:
        decision = self._decision if self.study.budget else None
        return StudyState(self._states, decision, self._costs, self._account.left)

    def _warn_if_budget_is_too_small(self) -> None:
        if not (budget := self.study.budget):
            return
        cost = self._costs.to_reach(self.manifest.arms, 1)
        if cost.at_least(budget.unit) > (left := max(self._account.left, 0)):
            first_tier = cost.in_unit(budget.unit)
            self.display.note(
                f"The first tier of every arm needs about {compact(first_tier)} more, and budget.{budget.unit} has "
                f"{compact(left)} left, so no choice can be made. Raise it, or lower the first tier."
            )

    def _work(self, new_worker: Callable[[], Worker]) -> None:
        trunks = sum(not driver.arm.parent for driver in self._drivers.values())
        self._lanes = [Lane(new_worker()) for _ in range(min(self.study.hardware.parallel_arms, trunks))]
        try:
            if len(self._lanes) == 1:
                self._work_in(self._lanes[0])
            else:
                self._work_side_by_side()
        finally:
            if self._bounds.last_tier:
                self._end_jobs(list(self._drivers.values()), new_worker)
        endless = replace(self._snapshot(), left=math.inf)
        self.is_out_of_budget = isinstance(next_assignment(endless, self._bounds_now()), Assignment)
        if self.is_out_of_budget:
            self.display.note("The study's budget cannot pay for its next piece of work. Raise it to go on.")

    def _end_jobs(self, drivers: Sequence[CheckpointDriver], new_worker: Callable[[], Worker]) -> None:
        """End the jobs that no lane follows any more, side by side, since a cancelled flow has little time."""

        def end(driver: CheckpointDriver) -> None:
            self._hold(driver, Lane(new_worker()), driver.end_jobs)

        with_jobs = [driver for driver in drivers if (jobs := driver.job_status()) and jobs.promised]
        with ThreadPoolExecutor() as threads:
            list(threads.map(end, with_jobs))

    def _work_side_by_side(self) -> None:
        with ThreadPoolExecutor(len(self._lanes)) as threads:
            try:
                working = {threads.submit(copy_context().run, self._work_in, lane) for lane in self._lanes}
                while working:
                    # Once Polars is imported, as it is by MLflow, Ctrl-C no longer ends a wait that has no limit.
                    ended, working = wait(working, timeout=1, return_when=FIRST_EXCEPTION)
                    for lane in ended:
                        lane.result()
            except BaseException:
                # A signal reaches only this thread.
                for each in self._lanes:
                    each.worker.cancelled = True
                raise

    def _work_in(self, lane: Lane) -> None:
        with closing(lane):
            while assignment := self._wait_for_work(lane):
                driver = self._drivers[assignment.arm.id]
                turn = partial(self._hold, driver, lane, partial(self._take_turn, driver, lane))
                try:
                    self.around_arm(driver.arm, turn)
                finally:
                    with self._scheduling:
                        del self._under_way[lane]
                        self._scheduling.notify_all()
                    self._account.settle()
        self.display.end()

    def _wait_for_work(self, lane: Lane) -> Assignment | None:
        """Return a lane's next work, making any decision that is due. With None, no lane has any more."""
        with self._scheduling:
            while not (len(self._lanes) > 1 and lane.worker.cancelled):
                found = self._ask_scheduler(lane)
                if isinstance(found, Assignment):
                    self._under_way[lane] = found
                    return found
                if found == "decide":
                    self._decide()
                elif self._under_way:
                    # Another lane may be waiting for its devices.
                    lane.close()
                    self._scheduling.wait()
                else:
                    break
            return None

    def _ask_scheduler(self, lane: Lane, just_read: str = "") -> Assignment | Literal["decide"] | None:
        """Read an arm again before it is given work, since another arm may have done that work by now."""
        others = [assignment for other, assignment in self._under_way.items() if other is not lane]
        fresh = {just_read}
        while True:
            found = next_assignment(self._snapshot(), self._bounds_now(), others)
            if not isinstance(found, Assignment) or found.arm.id in fresh:
                return found
            self._read_again(found.arm)
            fresh.add(found.arm.id)

    def _bounds_now(self) -> Bounds:
        # Every run takes at least one step, or a short one could go wholly on loading, time after time.
        least = 0.0 if self._has_advanced else _LEAST_HOURS
        return replace(self._bounds, device_hours=max(self.device_hours_left, least))

    def _decide(self) -> None:
        assert self.study.budget
        self._account.settle()
        self._read_store([driver for driver in self._drivers.values() if not driver.arm.parent])
        spent = self._account.spent(self.study.budget.unit)
        decision = decide(self.store, self.manifest, self._costs, spent, self._decision)
        self._decision = store_decision(self.store, decision)
        self.display.say(self._decision.answer)
        self.after_decision()

    def _hold(self, driver: CheckpointDriver, lane: Lane, action: Callable[[], None]) -> None:
        """Do something while an arm has a lane and its lease, unless the arm has to be left alone."""
        commands = Commands(self.manifest, driver.arm, driver.history, lane, self.display)
        try:
            with driver.running(commands, may_advance=self._bounds.last_tier > 0):
                action()
        except (ArmBusy, LeaseLost) as other_run:
            self._given_up.add(driver.arm.id)
            self.display.note(f"{driver.arm.name} was left alone: {other_run}.")
        except CannotAdvance as cause:
            self._given_up.add(driver.arm.id)
            self.display.note(str(cause))
        except BaseException:
            self._given_up.add(driver.arm.id)
            lane.close()
            raise

    def _take_turn(self, driver: CheckpointDriver, lane: Lane) -> None:
        """Do an arm's work for as long as the scheduler stays with it."""
        arm = driver.arm
        self._read_again(arm)
        while assignment := self._next_for(arm, lane):
            was_stopped = self._states[arm.id].stopped
            self.has_begun_work = True
            try:
                is_over = self._attempt(driver, assignment)
            finally:
                self._charge(driver, lane, assignment.work)
            # After one loss, no more work is staked on a checkpoint that is not stored.
            if driver.commands.has_lost_a_checkpoint:
                driver.commands.finish_storing()
            state = self._read_again(arm)
            if is_over:
                self._after(assignment.work, state, was_stopped)
        driver.commands.finish_storing()
        if self._states[arm.id].stopped:
            driver.end_jobs()
        self._charge(driver, lane)
        with self._scheduling:
            self._read_again(arm)
            self._add_branches(driver)

    def _attempt(self, driver: CheckpointDriver, assignment: Assignment) -> bool:
        """Try a piece of work. Return False if it failed for a cause that is now mended, so that it is still to do."""
        arm, work, commands = assignment.arm, assignment.work, driver.commands
        try:
            self.around_work(arm, work, partial(self._do, driver, assignment))
        except ArmStopped as fault:
            driver.stop(fault, work.checkpoint)
        except OutOfMemory as shortage:
            commands.micro_batch_tokens = tokens = shortage.micro_batch_tokens
            self.display.note(f"{arm.name} ran out of memory, and goes on with micro-batches of {tokens:,} tokens.")
            return False
        except DamagedStore as damage:
            self.display.note(str(damage))
            commands.finish_storing()
            if remake_prepared_file(self.store, self.study, damage):
                return False
            if not commands.has_rolled_back and driver.roll_back():
                commands.has_rolled_back = True
                return False
            if work.kind == "advance":
                self.blocked_by[arm.id] = damage
        return True

    def _next_for(self, arm: Arm, lane: Lane) -> Assignment | None:
        with self._scheduling:
            found = self._ask_scheduler(lane, just_read=arm.id)
            if not isinstance(found, Assignment) or found.arm.id != arm.id:
                return None
            self._under_way[lane] = found
            self._scheduling.notify_all()
            return found

    def _after(self, work: Work, state: ArmState, was_stopped: bool) -> None:
        """Give up on work that is still due after it was done, and say if the arm has just collapsed."""
        self.work_done += 1
        self._has_advanced |= state.line[-1].step > work.checkpoint.step
        still_due = state.next_work(work.tier, self._given_up)
        if still_due and still_due.key == work.key:
            self._given_up.add(work.key)
        if state.stopped and not was_stopped:
            points = measurements(self.store, state.arm, state.arm.suites[0], state.checkpoints)
            if collapse := collapse_of(points):
                self.display.say(f"{state.arm.name} stopped: its score {collapse}.")

    def _charge(self, driver: CheckpointDriver, lane: Lane, work: Work | None = None) -> None:
        key = work.key if work and work.kind != "advance" else ""
        self._account.charge(driver.history, key, lane.take_uncharged_hours())

    def _do(self, driver: CheckpointDriver, assignment: Assignment) -> None:
        arm, work, step = assignment.arm, assignment.work, assignment.work.checkpoint.step
        # A crash may have taken the checkpoint before it was stored.
        if driver.history.ledger().steps < step:
            return
        if work.kind == "advance":
            if step == 0 and driver.trains:
                store_size_forecast(self.store, self.manifest.arms, arm)
            driver.advance(assignment.limit)
        elif work.kind != "forecast":
            driver.score(work)
        if not work.suite or not (scored := find_scored(self.store, arm, work.suite, work.checkpoint)):
            return
        if work.kind == "forecast":
            driver.commands.finish_storing()
            self.display.begin(f"Forecasting from tier {work.tier}")
            store_forecast(self.store, arm, work.suite)
        elif work.kind in ("evaluate", "regrade"):
            self.display.say(f"{arm.name}, step {step}: {problem_scores(scored).mean():.3f} on {work.suite.name}")
