"""Advancing an arm by starting its command as a job, and taking in each checkpoint as it lands."""

import math
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from uuid import uuid4

from rlscale.components.budget.prices import OVERHEAD_KEY, Overhead
from rlscale.components.core.errors import ArmStopped, RlscaleError, UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Budget, Ledger
from rlscale.components.core.settings.command import filled, names_in
from rlscale.components.core.units import duration
from rlscale.components.drivers.checkpoints import CannotAdvance, Work, tier_ends
from rlscale.components.drivers.command.inputs import FILE_PREFIX, values_for
from rlscale.components.drivers.command.jobs import Fault, Jobs, StoredJob, fault_of, jobs_key
from rlscale.components.drivers.driver import Description, JobStatus
from rlscale.components.drivers.folder.history import ExternalHistory
from rlscale.components.drivers.folder.records import assumed_batch, estimated_ledger, logged_tokens, trainer_log
from rlscale.components.drivers.folder.weights import SavedElsewhere
from rlscale.components.drivers.pace import full_length_step
from rlscale.components.models.external.finding import find_checkpoints
from rlscale.components.runtime.jobs.job import CHECKPOINT, Job, Order, Save, Standing
from rlscale.components.runtime.slurm import SlurmUnavailable
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.manifest import flatten, training_settings
from rlscale.components.storage.trainer_folder import open_folder
from rlscale.components.system.devices import visible_gpus
from rlscale.components.training.schedule import Limit, next_grid_step

_STOPPED_FILE = "stopped.txt"
_POLL_SECONDS, _MOST_SECONDS_BETWEEN_QUESTIONS = 0.25, 30.0
_SECONDS_TO_CANCEL = 20.0
_MOST_OF_THE_ESTIMATE = 3.0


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
        least = record.least_seconds * record.jobs[-1].devices if record.jobs else 0.0
        return JobStatus(content_id(self.arm.recipe.command), len(record.jobs), promised, least / 3600)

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
        self._save(job.model_copy(update={"is_ours_to_blame": True}))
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
        arm, recipe, record = self.arm, self.arm.recipe, self._jobs
        assert recipe.command and arm.folder
        line = self.history.checkpoints()
        tier = tier_ends(self.study.tiers, line).index(None) + 1
        hardware = self.study.hardware.for_tier(tier)
        devices, until = hardware.ranks[0], self._until_step(limit, tier)
        _, until_flops = self.pace(line).reaches(Budget("steps", until)) or (0, 0.0)
        seconds = self._seconds_allowed(limit, devices, until)
        is_pause = not self.study.budget
        values = values_for(self.store, self.study, arm, devices) | {"until_step": until, "checkpoint": CHECKPOINT}
        here = recipe.working_folder or str(Path.cwd())
        named = {name: each for name, each in arm.plugins.items() if name.startswith(FILE_PREFIX)}
        if hardware.launcher == "local" and hardware.device == "gpu" and not visible_gpus():
            raise UserError("hardware.device is gpu, but this machine shows none. Check nvidia-smi, or set it to auto.")
        order = Order(
            command=filled(recipe.command, values),
            merge=filled(recipe.merge, values),
            working_folder=here,
            folder=arm.folder,
            files={str(Path(here, name.removeprefix(FILE_PREFIX))): each for name, each in named.items()},
            from_step=record.step,
            sizes=record.jobs[-1].sizes if record.jobs else {},
            until_step=until,
            stops_itself="until_step" in names_in(recipe.command),
            seconds=None if is_pause else seconds,
            pause_seconds=seconds if is_pause else None,
            quiet_seconds=self._quiet_seconds(devices),
            gpus_to_claim=devices if hardware.launcher == "local" and hardware.device != "cpu" else 0,
        )
        stored = StoredJob(
            name=f"rlscale-{arm.id[:8]}-{len(record.jobs) + 1}-{uuid4().hex[:6]}",
            launcher=hardware.launcher,
            devices=devices,
            from_step=record.step,
            until_step=until,
            allowed_seconds=order.seconds,
            until_flops=until_flops,
            step=record.step,
            sizes=order.sizes,
        )
        # The job may need the devices that scoring holds.
        self.commands.lane.count_time()
        self.commands.lane.close()
        self._save(stored)
        self._job(stored).submit(order, hardware)

    def _until_step(self, limit: Limit, tier: int) -> int:
        until = math.ceil(self.study.tiers.ladder[tier - 1])
        alike = (each for each in self.commands.manifest.arms if each.recipe.command == self.arm.recipe.command)
        # One arm of each command is stopped half way through the first tier, to see that it resumes.
        if not self._jobs.step and next(alike, None) == self.arm:
            until = math.ceil(until / 2)
        if limit.unit == "flops" and (end := self.pace(self.history.checkpoints()).reaches(limit)):
            until = min(until, max(end[0], self.history.ledger().steps + 1))
        return until

    def _seconds_allowed(self, limit: Limit, devices: int, until: int) -> float | None:
        """Return the job's share of the time. It takes no more than it could well need, so that others can start."""
        if limit.unit != "device_hours":
            return None
        done = self.history.ledger()
        seconds = (3600 * limit.amount - done.device_seconds) / devices
        if self.study.budget and done.steps:
            estimate = done.device_seconds / devices * (until - done.steps) / done.steps + self._jobs.least_seconds
            return min(seconds, max(_MOST_OF_THE_ESTIMATE * estimate, 60.0))
        return seconds

    def _quiet_seconds(self, devices: int) -> float:
        """Say how long a job may go with no checkpoint. A command that has never saved gets little of a budget."""
        study, usual = self.study, 2 * 60 * self.study.checkpoints.every_minutes
        if self._jobs.step:
            return max(usual, 2 * self._jobs.device_seconds / devices)
        if not study.budget or study.budget.unit == "flops":
            return usual
        hours = study.budget.total / ((study.prices.gpu_hour or 1.0) if study.budget.unit == "money" else 1.0)
        return min(usual, 3600 * hours / devices / max(5, len(self.commands.manifest.arms)))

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
        started, step, saves = time.monotonic(), self.history.ledger().steps, -1
        standing, next_question, waiting_since = Standing(has_ended=False), 0.0, started
        seconds_to_start = 3600 * (self.store.find(OVERHEAD_KEY, Overhead) or Overhead()).to_start / job.devices
        while True:
            if lane.worker.cancelled:
                raise RlscaleError("The run was interrupted.")
            now, journal = time.monotonic(), self._job(job).journal()
            if now >= next_question or (journal.ending and not standing.waiting):
                standing = self._ask(job)
                next_question = now + min(max((now - started) / 10, 1.0), _MOST_SECONDS_BETWEEN_QUESTIONS)
            if standing.has_ended or len(journal.saves) != saves:
                saves = len(journal.saves)
                self._catch_up(standing)
            # After its last checkpoint the job is about to end, and only then is its cost known.
            if standing.has_ended or step < self.history.ledger().steps < job.until_step:
                return
            # The ranks that score stay only if waiting costs less than starting them again.
            if (
                standing.waiting
                or max(now - started, self._seconds_to_next_score(journal.saves, step)) > seconds_to_start
            ):
                lane.count_time()
                lane.close()
            newest = journal.saves[-1].step if journal.saves else job.from_step
            detail = f"step {newest} is saved, after {duration(journal.seconds)}"
            if standing.waiting:
                detail = f"{standing.waiting} for {duration(now - waiting_since)} so far, which costs nothing"
            else:
                waiting_since = now
            display.advance(newest, job.until_step, detail)
            time.sleep(_POLL_SECONDS)

    def _seconds_to_next_score(self, saves: list[Save], scored_step: int) -> float:
        if len(saves) < 2:
            return 0.0
        before, last = saves[-2:]
        return (
            (self._next_to_score(scored_step) - last.step) * (last.seconds - before.seconds) / (last.step - before.step)
        )

    def _next_to_score(self, step: int) -> float:
        tier_end = next((each for each in self.study.tiers.ladder if each > step), math.inf)
        return min(next_grid_step(self.study.checkpoints, step), tier_end)

    def _catch_up(self, standing: Standing) -> None:
        """Store what the job under way has done and cost. Both are totals, so a repeat charges nothing twice."""
        record = self._jobs
        assert record.under_way
        job = self._job(before := record.under_way)
        if standing.has_ended:
            job.give_up()
        journal = job.journal()
        now = before.model_copy(update={"seconds": max(journal.seconds, standing.seconds, before.seconds)})
        if journal.saves:
            saved = {
                "step": journal.saves[-1].step,
                "sizes": journal.sizes,
                "seconds_to_save": journal.saves[0].seconds,
            }
            now = now.model_copy(update=saved)
        if standing.has_ended:
            detail = journal.detail if journal.ending != "interrupted" else ""
            ended = {
                "ending": journal.ending or "interrupted",
                "detail": detail or (f"Slurm's state {standing.state}" if standing.state else ""),
                "is_ours_to_blame": before.is_ours_to_blame or not (standing.state or job.log.exists()),
            }
            now = now.model_copy(update=ended)
        earlier_seconds = record.device_seconds - before.seconds * before.devices
        try:
            self._take_in(now, journal.saves, earlier_seconds)
        finally:
            # Failed starts, and the time past the last checkpoint.
            rest = earlier_seconds + now.seconds * now.devices - self.history.ledger().device_seconds
            self.history.change(self.lease, lost=Ledger(device_seconds=max(0.0, rest)))
            self.commands.lane.device_hours += (now.seconds - before.seconds) * now.devices / 3600
            self._save(now)

    def _take_in(self, job: StoredJob, saves: list[Save], earlier_seconds: float) -> None:
        """Commit the first checkpoint at or past each step of the grid and each tier's end, and a job's last."""
        assert self.arm.folder
        parent, wanted = self.history.checkpoints()[-1], []
        step = parent.step
        for save in (each for each in saves if each.step > parent.step):
            is_last = save is saves[-1] and job.ending in ("limit", "reached") and self.study.budget is not None
            if save.step >= self._next_to_score(step) or is_last:
                wanted.append(save)
                step = save.step
        if not wanted:
            return
        folder = open_folder(self.arm.folder)
        findings, reader = (
            find_checkpoints(folder),
            ExternalHistory(self.history, self.arm, folder, self.commands.display.note),
        )
        whole = {found.step: found for found in findings.whole}
        if not whole.keys() & {save.step for save in wanted} and findings.unreadable:
            advice = "Have it save safetensors too, or give the recipe that command as `merge`, with {checkpoint}"
            raise ArmStopped(f"its checkpoints cannot be scored: {findings.unreadable[-1]}\n".rstrip(), advice)
        for save in wanted:
            try:
                saved = reader.read(whole[save.step])
            except (KeyError, FileNotFoundError):
                if save.step >= job.until_step:
                    advice = "Have it save the model as safetensors, as save_pretrained does"
                    raise ArmStopped(f"its checkpoint at step {save.step} holds no whole model", advice) from None
                self.commands.display.note(f"{self.arm.name} deleted step {save.step} before it was scored.")
                continue
            log = reader.stored_log([saved], findings, None)
            steps = save.step - parent.step
            tokens = (saved.weights.tokens or logged_tokens(log, save.step)) - parent.ledger.tokens
            if tokens <= 0:
                a_step = (
                    parent.ledger.tokens / parent.step
                    if parent.step
                    else full_length_step(self.arm, self.arm.recipe)[0]
                )
                tokens = round(steps * a_step)
            cost = estimated_ledger(
                self.arm.model.shape, assumed_batch(self.arm), log, save.step, tokens, lora=whole[save.step].is_adapter
            )
            totals = {"steps": save.step, "device_seconds": earlier_seconds + save.seconds * job.devices}
            parent = reader.checkpoint(saved, (parent.ledger + cost).model_copy(update=totals), parent)
            self.history.commit(self.lease, parent)
            self.commands.lane.steps_trained += steps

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
