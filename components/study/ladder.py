"""Where one arm stands, and the work that its checkpoints call for. Runs, `plan` and the results all ask here."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from rlscale.components.core.arm import Arm
from rlscale.components.core.records import Record
from rlscale.components.core.settings.schema import Tiers
from rlscale.components.drivers.checkpoints import CheckpointDriver, Work, tier_ends
from rlscale.components.drivers.driver import JobStatus
from rlscale.components.evaluation.measurements import budget_key, evaluation_key, regrade_key, text_key
from rlscale.components.models.locking import warm_start_key
from rlscale.components.scaling.curve import MIN_POINTS
from rlscale.components.storage.history import Checkpoint, base_checkpoint
from rlscale.components.study.forecasting.forecasts import forecast_key
from rlscale.components.study.standing import has_stopped


@dataclass(frozen=True)
class ArmState:
    """A snapshot of all that the scheduler knows of an arm."""

    arm: Arm
    tiers: Tiers
    checkpoints: Sequence[Checkpoint] = ()
    """The head's ancestry, oldest first. It is empty until the arm has begun."""
    done: frozenset[str] = frozenset()
    """The keys of the work that is stored."""
    stopped: bool = False
    trains: bool = True
    """Whether its driver trains it, as opposed to reading what another trainer has done."""
    unscorable: frozenset[str] = frozenset()
    """The ids of the checkpoints whose weights are gone."""
    jobs: JobStatus | None = None

    @property
    def has_job(self) -> bool:
        return self.jobs is not None and self.jobs.promised is not None

    def advance_towards(self, tier: int) -> Work:
        newest, started = self.line[-1], self.jobs.started if self.jobs else 0
        key = f"{self.arm.id} from step {newest.step}, after {started} jobs, {'in' if self.has_job else 'for'} another"
        return Work("advance", key, newest, min(tier, len(self.tiers.ladder)))

    @cached_property
    def line(self) -> Sequence[Checkpoint]:
        """The checkpoints or, for an arm that has not begun, the one that it will begin with."""
        return self.checkpoints or [base_checkpoint("", self.arm.start_id)]

    @cached_property
    def tiers_reached(self) -> int:
        return sum(end is not None for end in tier_ends(self.tiers, self.checkpoints))

    @property
    def tiers_finished(self) -> int:
        """How many tiers need no more training. A stopped arm needs none, and so holds no other arm back."""
        return len(self.tiers.ladder) if self.stopped else self.tiers_reached

    @cached_property
    def pending(self) -> list[Work]:
        """All that is still to do for the checkpoints that exist, in order."""
        arm = self.arm
        # A second warm start need not give the first one's weights, so none is made once anything rests on those.
        is_warm = len(self.line) > 1 or evaluation_key(arm, arm.suites[0], arm.start_id) in self.done
        pending = []
        for work in work_called_for(arm, self.tiers, self.line):
            needs_weights_that_are_gone = work.checkpoint.id in self.unscorable and work.kind != "regrade"
            if not (work.key in self.done or needs_weights_that_are_gone or (work.kind == "warm_start" and is_warm)):
                pending.append(work)
        for equals in self.forecasts_called_for():
            if not any(work.key in self.done for work in equals):
                pending.append(equals[-1])
        return pending

    def forecasts_called_for(self) -> list[list[Work]]:
        """List, for each suite, the forecasts of the next tier. One of them is enough, and only the last can be made.

        An arm that the study trains stops at each tier's end, and is forecast there, before it moves on.
        """
        arm, line = self.arm, self.line
        last_end = max((end.steps for end in tier_ends(self.tiers, line) if end), default=0)
        since = [each for each in line if each.step >= last_end]
        if arm.parent or not line[-1].evaluated or sum(each.evaluated for each in line) < MIN_POINTS:
            return []
        if self.trains and line[-1].step != last_end:
            return []
        tier = _tier_of_newest(self.tiers, line)
        return [
            [Work("forecast", forecast_key(arm, suite, each), each, tier, suite) for each in since]
            for suite in arm.suites
        ]

    def next_work(self, last_tier: int, given_up: Container[str] = ()) -> Work | None:
        """Return the next piece of work on the way to the end of a tier. With 0, only score what exists.

        Training comes last, so each checkpoint is scored, and each tier's forecast is stored, before the arm moves on.
        Reading another trainer's work comes first, and once.
        """
        tier, newest = self.tiers_finished + 1, self.line[-1]
        works = [work for work in self.pending if last_tier or work.kind != "forecast"]
        if self.trains and (tier <= last_tier or (last_tier and self.has_job and not self.stopped)):
            works.append(self.advance_towards(tier))
        elif last_tier and not self.trains:
            works.insert(0, Work("advance", f"{self.arm.id} read", newest, tier))
        elif not self.checkpoints:
            return None
        return next((work for work in works if work.key not in given_up), None)


def work_called_for(arm: Arm, tiers: Tiers, line: Sequence[Checkpoint]) -> Iterator[Work]:
    """Yield, in order, all the work with a model that a line of checkpoints calls for, whether it is done or not."""
    if not line:
        return
    probed = {0, *(end.steps for end in tier_ends(tiers, line) if end)}
    tier = _tier_of_newest(tiers, line)
    if arm.warm_start:
        yield Work("warm_start", warm_start_key(arm), line[0], tier)
    for screen in filter(None, (environment.screen for environment in arm.environments)):
        yield Work("filter", evaluation_key(arm, screen, arm.start_id), line[0], tier, screen)
    for checkpoint in (each for each in line if each.evaluated):
        weights = checkpoint.weights_id
        for suite in arm.suites:
            yield Work("evaluate", evaluation_key(arm, suite, weights), checkpoint, tier, suite)
            if suite.strict:
                yield Work("regrade", regrade_key(arm, suite, weights), checkpoint, tier, suite)
        if checkpoint.step not in probed:
            continue
        if many_samples := arm.probes.suite:
            yield Work("probe_samples", evaluation_key(arm, many_samples, weights), checkpoint, tier, many_samples)
        for suite in arm.limited_suites:
            yield Work("probe_limits", evaluation_key(arm, suite, weights), checkpoint, tier, suite)
        if arm.probes.budgets:
            yield Work("probe_budgets", budget_key(arm, weights), checkpoint, tier)
        if arm.probes.text:
            yield Work("probe_text", text_key(arm, weights), checkpoint, tier)


def _tier_of_newest(tiers: Tiers, line: Sequence[Checkpoint]) -> int:
    """Return the newest checkpoint's tier, so that the processes which trained it can stay for the rest of its work."""
    return 1 + sum(end.steps < line[-1].step for end in tier_ends(tiers, line) if end)


def read_state(driver: CheckpointDriver, known_done: Container[str] = ()) -> ArmState:
    """Read an arm's state from the store. Stored work never changes, so keys that were seen are not read again."""
    arm, line = driver.arm, driver.history.checkpoints()
    tiers = driver.tiers(line)
    unread = ArmState(arm, tiers, line, trains=driver.trains)
    works = [*work_called_for(arm, tiers, unread.line), *chain(*unread.forecasts_called_for())]
    return replace(
        unread,
        done=frozenset(each.key for each in works if each.key in known_done or driver.store.find(each.key, Record)),
        stopped=driver.trains and has_stopped(driver.history, driver.study, arm, line),
        unscorable=frozenset(each.id for each in line if not driver.can_score(each)),
        jobs=driver.job_status(),
    )
