"""Advancing an arm by starting its command as a job, and taking in each checkpoint as it lands."""

import math
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from uuid import uuid4

from rlscale.components.budget.prices import OVERHEAD_KEY, Overhead
from rlscale.components.core.errors import ArmStopped, RlscaleError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Budget, Ledger
from rlscale.components.core.units import duration
from rlscale.components.drivers.checkpoints import CannotAdvance, Work, tier_ends
from rlscale.components.drivers.command.intake import next_to_score, seconds_a_step, take_in
from rlscale.components.drivers.command.jobs import Fault, Jobs, StoredJob, fault_of, jobs_key
from rlscale.components.drivers.command.orders import order_for
from rlscale.components.drivers.driver import NO_LIMIT, Description, JobStatus
from rlscale.components.drivers.folder.records import trainer_log
from rlscale.components.drivers.folder.weights import SavedElsewhere
from rlscale.components.runtime.jobs.job import Job, Standing
from rlscale.components.runtime.node import require_a_gpu_if_asked_for
from rlscale.components.runtime.slurm import SlurmUnavailable
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.manifest import flatten, training_settings
from rlscale.components.training.schedule import Limit

_STOPPED_FILE = "stopped.txt"
_POLL_SECONDS, _MOST_SECONDS_BETWEEN_QUESTIONS = 0.25, 30.0
_SECONDS_TO_CANCEL = 20.0


class CommandDriver(SavedElsewhere):
    trains = True

    @cached_property
    def _home(self) -> Path:
        """The arm's folder holds the trainer's own, and its jobs' files."""
        assert self.arm.folder
        return Path(self.arm.folder).parent

    @property
    def _jobs(self) -> Jobs:
        return self.store.find(jobs_key(self.arm.id), Jobs) or Jobs()

    def _job(self, stored: StoredJob) -> Job:
        return Job(self._home / "jobs", stored.name, stored.launcher)

    def _save(self, job: StoredJob) -> None:
        # It raises if another run has taken the arm.
        self.history.change(self.lease)

        def with_job(record: Jobs | None) -> Jobs:
            record = record or Jobs()
            return record.model_copy(update={"jobs": [*(each for each in record.jobs if each.name != job.name), job]})

        self.store.update(jobs_key(self.arm.id), Jobs, with_job)

    def job_status(self) -> JobStatus:
        record, promised = self._jobs, None
        if job := record.under_way:
            seconds = max(0.0, (job.allowed_seconds or 0.0) - job.seconds)
            flops = max(0, round(job.until_flops - self.history.ledger().flops))
            promised = Ledger(device_seconds=seconds * job.devices, flops_by_pass={"update": flops})
        devices = record.jobs[-1].devices if record.jobs else self.study.hardware.ranks[0]
        return JobStatus(
            program=content_id(self.arm.recipe.command),
            started=len(record.jobs),
            promised=promised,
            hours_to_start=max((each.seconds_to_save for each in record.jobs), default=0.0) * devices / 3600,
            least_device_hours=record.least_seconds * devices / 3600,
        )

    def needs_attention(self) -> bool:
        return super().needs_attention() or self._jobs.under_way is not None or self._is_excused()

    def _is_excused(self) -> bool:
        return bool(self.history.head().stopped) and not (self._home.parent / _STOPPED_FILE).exists()

    def begin(self) -> None:
        super().begin()
        if self._is_excused():
            record = self._jobs
            self.store.update(jobs_key(self.arm.id), Jobs, lambda _: Jobs(jobs=record.jobs, excused=len(record.jobs)))
            self.history.change(self.lease, stopped=None)
        if job := self._jobs.under_way:
            try:
                self._catch_up(self._ask(job))
            except ArmStopped as fault:
                self.stop(fault, self.history.checkpoints()[-1])

    def stop(self, fault: ArmStopped, checkpoint: Checkpoint) -> None:
        if self.lease and not self.history.head().stopped:
            listing = self._home.parent / _STOPPED_FILE
            reason = f"{fault.cause}. {fault.advice}. To try again with the same settings, delete {listing}."
            listing.parent.mkdir(parents=True, exist_ok=True)
            with listing.open("a") as file:
                print(f"{self.arm.name}: {reason}", file=file)
            self.history.change(self.lease, stopped=reason)
            self.commands.display.say(f"{self.arm.name} stopped: {reason}")

    def score(self, work: Work) -> None:
        try:
            super().score(work)
        except ArmStopped:
            if self.can_score(work.checkpoint):
                raise
            self.commands.display.note(f"{self.arm.name} deleted step {work.checkpoint.step} before it was scored.")

    def _is_present(self, checkpoint: Checkpoint) -> bool:
        files = checkpoint.external.files.values() if checkpoint.external else []
        return all(Path(self.arm.folder or "", path).is_file() for path in files)

    def advance(self, limit: Limit) -> None:
        """Start a job if there is none, and return once it has a checkpoint to score or has ended."""
        if not self._jobs.under_way:
            assert limit != NO_LIMIT
            self._refuse_a_known_fault()
            self._submit(limit)
        self._wait()
        job = self._jobs.jobs[-1]
        if job.ending == "changed":
            raise CannotAdvance(f"{self.arm.name} was left alone, since {job.detail} has changed. Run the study again.")
        self._refuse_a_known_fault()

    def end_jobs(self) -> None:
        if not (job := self._jobs.under_way):
            return
        self._save(job.model_copy(update={"is_blameless": True}))
        deadline = time.monotonic() + _SECONDS_TO_CANCEL
        with suppress(SlurmUnavailable):
            self._job(job).cancel()
        while not (standing := self._ask(job)).has_ended and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        with suppress(ArmStopped):
            self._catch_up(standing)

    def _refuse_a_known_fault(self) -> None:
        first_tier = math.ceil(self.study.tiers.ladder[0])
        if fault := fault_of(self._jobs, first_tier):
            raise self._as_error(fault)
        if self._jobs.under_way or self._jobs.step >= first_tier:
            return
        for other in self.commands.manifest.arms:
            if other.recipe.command == self.arm.recipe.command and other.id != self.arm.id:
                theirs = fault_of(self.store.find(jobs_key(other.id), Jobs) or Jobs(), first_tier)
                if theirs and theirs.is_the_commands:
                    raise ArmStopped(f"{other.name} has the same command, and {theirs.cause}", theirs.advice)

    def _as_error(self, fault: Fault) -> ArmStopped:
        job = self._job(self._jobs.jobs[-1])
        if not fault.shows_log:
            return ArmStopped(fault.cause, fault.advice)
        lines = job.end_of_log()
        log = f"Its log, {job.log}, ends:\n{lines}\n" if lines else f"Its log, {job.log}, is empty. "
        return ArmStopped(fault.cause, log + fault.advice)

    def _submit(self, limit: Limit) -> None:
        record, line = self._jobs, self.history.checkpoints()
        tier = tier_ends(self.study.tiers, line).index(None) + 1
        hardware = self.study.hardware.for_tier(tier)
        if hardware.launcher == "local":
            require_a_gpu_if_asked_for(hardware)
        order = order_for(self, record, limit, tier)
        _, until_flops = self.pace(line).reaches(Budget("steps", order.until_step)) or (0, 0.0)
        stored = StoredJob(
            name=f"rlscale-{self.arm.id[:8]}-{len(record.jobs) + 1}-{uuid4().hex[:6]}",
            launcher=hardware.launcher,
            devices=hardware.ranks[0],
            from_step=record.step,
            until_step=order.until_step,
            allowed_seconds=order.seconds,
            until_flops=until_flops,
            step=record.step,
            sizes=order.sizes,
        )
        # The job may need the devices that scoring holds.
        self.commands.lane.release()
        self._save(stored)
        self._job(stored).submit(order, hardware)

    def _ask(self, job: StoredJob) -> Standing:
        try:
            return self._job(job).standing()
        except SlurmUnavailable as silence:
            self.commands.display.note(f"Slurm does not answer ({silence}), so rlscale waits for it.")
            return Standing(has_ended=False)

    def _wait(self) -> None:
        lane, display, job = self.commands.lane, self.commands.display, self._jobs.under_way
        assert job
        display.begin(f"Training {self.arm.name} to step {job.until_step}")
        scored_step = self.history.ledger().steps
        seconds_to_start = 3600 * (self.store.find(OVERHEAD_KEY, Overhead) or Overhead()).to_start / job.devices
        started = last_news = last_ran = next_question = time.monotonic()
        standing, seen = Standing(has_ended=False), None
        while not lane.worker.cancelled:
            now, journal = time.monotonic(), self._job(job).journal()
            is_news = (len(journal.saves), journal.ending) != seen
            if is_news:
                seen, last_news = (len(journal.saves), journal.ending), now
            # Slurm is shared, so it is asked less often the longer that nothing happens.
            if now >= next_question or (is_news and journal.ending):
                standing = self._ask(job)
                next_question = now + min((now - last_news) / 5, _MOST_SECONDS_BETWEEN_QUESTIONS)
            if is_news or standing.has_ended:
                self._catch_up(standing)
            # After its last checkpoint the job is about to end, and only then is its cost known.
            if standing.has_ended or scored_step < self.history.ledger().steps < job.until_step:
                return
            newest = journal.saves[-1].step if journal.saves else job.from_step
            seconds_to_go = (next_to_score(self.study, scored_step) - newest) * (seconds_a_step(journal.saves) or 0)
            # The ranks that score stay only if waiting costs less than starting them again.
            if standing.waiting or max(now - started, seconds_to_go) > seconds_to_start:
                lane.release()
            if standing.waiting:
                detail = f"{standing.waiting}, for {duration(now - last_ran)} so far, which costs nothing"
            else:
                last_ran = now
                detail = f"{f'step {newest} is' if newest else 'nothing is'} saved, after {duration(journal.seconds)}"
            display.advance(newest, job.until_step, detail)
            time.sleep(_POLL_SECONDS)
        raise RlscaleError("The run was interrupted.")

    def _catch_up(self, standing: Standing) -> None:
        """Store what the job under way has done and cost. Both are totals, so a repeat charges nothing twice."""
        record = self._jobs
        assert record.under_way
        before = record.under_way
        job = self._job(before)
        if standing.has_ended:
            job.give_up()
        journal = job.journal()
        news: dict[str, object] = {"seconds": max(journal.seconds, standing.seconds, before.seconds)}
        if journal.saves:
            news |= {
                "step": journal.saves[-1].step,
                "sizes": journal.sizes,
                "seconds_to_save": journal.saves[0].seconds,
            }
        if standing.has_ended:
            news["ending"] = journal.ending or "interrupted"
            news["detail"] = standing.state if news["ending"] == "interrupted" else journal.detail
            # With no trace of it anywhere, it was never submitted.
            news["is_blameless"] = before.is_blameless or not (standing.state or job.log.exists())
        now = before.model_copy(update=news)
        earlier_seconds = record.device_seconds - before.seconds * before.devices
        try:
            take_in(self, now, journal.saves, earlier_seconds)
        finally:
            # Starting, failing, and the time past the last checkpoint.
            rest = earlier_seconds + now.seconds * now.devices - self.history.ledger().device_seconds
            self.history.change(self.lease, lost=Ledger(device_seconds=max(0.0, rest)))
            self.commands.lane.device_hours += (now.seconds - before.seconds) * now.devices / 3600
            self._save(now)

    def describe(self) -> Description:
        log, recipe, caveats = trainer_log(self.store, self.arm), self.arm.recipe, []
        newest = next((each.external for each in self.history.checkpoints()[-1:] if each.external), None)
        if newest and not (newest.tokens or log.tokens):
            caveats.append(
                f"The command logs no count of tokens, so its FLOPs assume {recipe.prompts_per_step} prompts a step, "
                f"with {recipe.samples_per_prompt} samples of {recipe.max_new_tokens} tokens each, as the recipe says. "
                "Its time is measured."
            )
        if job := self._jobs.under_way:
            caveats.append(f"Its job {job.name} was not over when last seen. A run of the study takes it up.")
        settings = training_settings(self.study, self.arm) | {"trainer": log.settings}
        return Description(flatten(settings), source=self.arm.folder, log=log, caveats=caveats)
