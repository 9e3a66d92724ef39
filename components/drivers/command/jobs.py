"""The store's record of an arm's jobs, and what their endings mean for it."""

from dataclasses import dataclass

from rlscale.components.core.records import Record
from rlscale.components.core.units import count_of, duration
from rlscale.components.runtime.jobs.job import Ending

_MOST_FRUITLESS_JOBS = 3
_MOST_OVERSHOOT = 1.25
_LEAST_SECONDS = 5.0


class StoredJob(Record):
    """This is stored before the job is submitted, and brought up to date from its journal."""

    name: str
    launcher: str
    devices: int
    from_step: int
    until_step: int
    allowed_seconds: float | None
    until_flops: float = 0.0
    """What the arm's ledger should show at `until_step`."""
    seconds: float = 0.0
    """How long it has held its devices."""
    seconds_to_save: float = 0.0
    """How long it took to make its first checkpoint."""
    step: int
    """That of the arm's newest whole checkpoint."""
    sizes: dict[str, int] = {}
    ending: Ending | None = None
    """None until it is known to be over."""
    detail: str = ""
    is_blameless: bool = False
    """Whether rlscale itself ended it or never got to submit it, which is no sign of a fault in the command."""

    @property
    def has_saved(self) -> bool:
        return self.step > self.from_step


class Jobs(Record):
    jobs: list[StoredJob] = []
    excused: int = 0
    """How many came before the user last asked for another try."""

    @property
    def device_seconds(self) -> float:
        return sum(job.seconds * job.devices for job in self.jobs)

    @property
    def under_way(self) -> StoredJob | None:
        return self.jobs[-1] if self.jobs and self.jobs[-1].ending is None else None

    @property
    def step(self) -> int:
        return self.jobs[-1].step if self.jobs else 0

    @property
    def least_seconds(self) -> float:
        """How long another job would need to make a checkpoint, going by the earlier ones."""
        needed = [job.seconds_to_save for job in self.jobs]
        cut_short = [
            1.5 * (job.allowed_seconds or 0) for job in self.jobs if job.ending == "limit" and not job.has_saved
        ]
        return 1.25 * max([_LEAST_SECONDS, *needed, *cut_short])


def jobs_key(arm_id: str) -> str:
    return f"arms/{arm_id}/jobs.json"


@dataclass(frozen=True)
class Fault:
    cause: str
    advice: str
    is_the_commands: bool = False
    """Whether other arms with the same command would meet it too."""
    shows_log: bool = False


def fault_of(record: Jobs, first_tier: int) -> Fault | None:
    """Say why an arm should get no more jobs, if there is a reason."""
    jobs = record.jobs[record.excused :]
    if not jobs or (job := jobs[-1]).ending is None:
        return None
    saving = "Make it save into {folder}, in folders such as checkpoint-100"
    if job.ending == "restarted":
        advice = "Make it resume from the newest checkpoint in {folder}"
        return Fault(f"its command started again from the beginning: it saved {job.detail}", advice, True)
    if job.ending == "lost":
        return Fault(f"its folder no longer holds step {job.from_step} to go on from", "Put that checkpoint back")
    if job.ending == "unmerged":
        return Fault(f"its `merge` command failed on {job.detail}", "Correct that command", shows_log=True)
    if job.ending == "silent":
        advice = f"{saving}, and more often. If it is only slow, raise checkpoints.every_minutes or the budget"
        when = f"after step {job.step}" if job.step else f"in {duration(job.seconds)}"
        return Fault(f"its command saved no checkpoint {when}", advice, not job.step, shows_log=True)
    if job.ending == "exited" and job.detail == "0" and not job.step:
        return Fault("its command ended without saving a checkpoint", saving, True, shows_log=True)
    if job.ending == "exited" and job.detail == "0" and not job.has_saved:
        cause = f"its command ends by itself with a checkpoint at step {job.step}, short of step {job.until_step}"
        return Fault(cause, "Let it train to {last_step}, and save at each tier's end", shows_log=True)
    if job.from_step < first_tier and job.step > _MOST_OVERSHOOT * first_tier:
        cause = f"its command saves too seldom: the first tier ends at step {first_tier}, and it saved at {job.step}"
        return Fault(cause, "Make it save at each tier's end, and several times in the first tier")
    counted = [each for each in jobs if not each.is_blameless and each.ending not in ("limit", "changed")]
    latest = counted[-_MOST_FRUITLESS_JOBS:]
    if job in latest and len(latest) == _MOST_FRUITLESS_JOBS and not any(each.has_saved for each in latest):
        cause = f"{count_of(len(latest), 'job')} in a row ended with no new checkpoint"
        if job.detail:
            cause += f", the last with {'exit code' if job.ending == 'exited' else 'the state'} {job.detail}"
        return Fault(cause, "Mend the cause", shows_log=True)
    return None
