"""What the drivers of a study's arms share: a line of checkpoints, its tiers, and the scoring of each."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Literal

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.errors import ArmStopped, RlscaleError
from rlscale.components.core.ledger import Budget, Ledger
from rlscale.components.core.records import Files
from rlscale.components.core.settings.schema import Study, Tiers
from rlscale.components.core.units import count_of
from rlscale.components.drivers.commands import Commands
from rlscale.components.drivers.driver import Driver, JobStatus
from rlscale.components.drivers.pace import Pace
from rlscale.components.evaluation.measurements import curve_of, find_evaluation, measurements, rows_to_train_on
from rlscale.components.evaluation.regrade import regrade
from rlscale.components.models.locking import WarmStarted, warm_start_key
from rlscale.components.runtime.protocol import Evaluate, Probe, TrainOnTraces
from rlscale.components.scaling.curve import Curve
from rlscale.components.storage.history import ArmHistory, Checkpoint, hold_lease
from rlscale.components.storage.manifest import Manifest, arm_entry_key
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.pool import FailureWatch, GradingPool

WorkKind = Literal[
    "warm_start",
    "filter",
    "evaluate",
    "probe_samples",
    "probe_limits",
    "probe_budgets",
    "probe_text",
    "regrade",
    "forecast",
    "advance",
]


@dataclass(frozen=True)
class Work:
    kind: WorkKind
    key: str
    """Where the store keeps the result, so the work is done once this key exists. An advance's is only a name."""
    checkpoint: Checkpoint
    tier: int
    """The tier, counted from 1, whose hardware does the work. For an advance, it is also the tier to go towards."""
    suite: SuiteProblems | None = None


class CannotAdvance(RlscaleError):
    """The arm has to be passed over, and the message says why."""


class CheckpointDriver(Driver):
    """Advances an arm of a study. It goes at most to the next tier's end at a time, and commits a checkpoint there."""

    commands: Commands
    """This is set while the arm is `running`."""

    def __init__(self, store: Store, study: Study, arm: Arm) -> None:
        self.store, self.study, self.arm = store, study, arm
        self.history = ArmHistory(store, arm.id)
        self.lease = ""

    @classmethod
    def arms_in(cls, store: Store, manifest: Manifest) -> list[Arm]:
        """Return this driver's arms that the store holds, and the study file does not list."""
        return []

    def tiers(self, line: Sequence[Checkpoint]) -> Tiers:
        return self.arm.tiers or self.study.tiers

    def branches(self, line: Sequence[Checkpoint]) -> list[Arm]:
        """Return the arms that have this one as their parent, and whose starting point it has reached."""
        return []

    def pace(self, line: Sequence[Checkpoint]) -> Pace:
        """Say what the steps after these checkpoints should cost."""
        return Pace(self.arm, line, self.study.prices.answer_tokens)

    def curve(self) -> Curve:
        points = measurements(self.store, self.arm, self.arm.suites[0], self.history.checkpoints())
        return curve_of(points, self.arm.recipe)

    @contextmanager
    def running(self, commands: Commands, *, may_advance: bool) -> Iterator[None]:
        """Give the arm a lane. Evaluations are named by their content, so only advancing needs the lease."""
        self.commands = commands
        if not may_advance:
            yield
            return
        with hold_lease(self.history) as self.lease:
            try:
                self.begin()
                yield
            except Exception:
                with suppress(RlscaleError):
                    commands.finish_storing()
                raise
            except BaseException:
                # While the lease is still held, since the ranks need it to commit.
                commands.lane.worker.wind_down()
                raise

    def begin(self) -> None:
        """Make the arm ready to be advanced, now that its lease is held."""
        self.history.begin(self.lease, self.arm.start_id)

    def needs_attention(self) -> bool:
        """Say whether the store is out of date for the arm, so that it must `begin` before any work is planned."""
        return self.history.needs_repair()

    def job_status(self) -> JobStatus | None:
        return None

    def end_jobs(self) -> None:
        """End any job that is under way, and store what it did and cost."""

    def roll_back(self) -> bool:
        """Go back from a damaged checkpoint to a sound one, and say whether that was done."""
        return False

    def stop(self, fault: ArmStopped, checkpoint: Checkpoint) -> None:
        """End the arm's training for good, after a fault that would only repeat."""
        display = self.commands.display
        if not (self.trains and self.lease):
            display.note(f"Step {checkpoint.step} of {self.arm.name} cannot be evaluated: {fault}.")
        elif not self.history.head().stopped:
            step = self.history.ledger().steps
            reason = f"{fault}. Its last good checkpoint, at step {step}, is kept. {fault.advice}."
            self.history.change(self.lease, stopped=reason)
            display.say(f"{self.arm.name} stopped: {reason}")

    def score(self, work: Work) -> None:
        """Do a piece of work that needs a checkpoint's weights or its samples."""
        arm, commands, step = self.arm, self.commands, work.checkpoint.step
        fields = commands.fields(work.checkpoint, work.tier)
        of_checkpoint = fields | {"checkpoint": work.checkpoint.id}
        match work.kind, work.suite:
            case "warm_start", _:
                command = TrainOnTraces(**fields, checkpoints=self.study.checkpoints)
                commands.send(f"Warm start of {arm.model_name}", command, "step")
            case "filter", SuiteProblems() as suite:
                commands.send(f"Filtering {suite.name}", Evaluate(**of_checkpoint, suite=suite))
                environment = next(each for each in arm.environments if each.screen == suite)
                kept = len(rows_to_train_on(self.store, arm, environment))
                problems = count_of(suite.problems.count, "problem")
                commands.display.say(f"The filter keeps {kept:,} of {problems} of '{suite.name}'.")
            case "evaluate", SuiteProblems() as suite:
                commands.send(f"Evaluating step {step}", Evaluate(**of_checkpoint, suite=suite))
            case "probe_samples" | "probe_limits", SuiteProblems() as suite:
                commands.send(f"Probing step {step}", Evaluate(**of_checkpoint, suite=suite))
            case "probe_budgets", _:
                commands.send(f"Probing step {step}", Probe(**of_checkpoint, what="budgets"), "budget")
            case "probe_text", _:
                commands.send(f"Probing step {step}", Probe(**of_checkpoint, what="text"))
            case "regrade", SuiteProblems() as suite:
                commands.display.begin(f"Grading step {step} with the strict verifier")
                if evaluation := find_evaluation(self.store, arm, suite, work.checkpoint):
                    failures = FailureWatch(self.study.grading.max_failure_share)
                    with GradingPool.of_study(self.store, self.study.grading) as pool:
                        regrade(self.store, arm, suite, evaluation, pool, failures)

    def can_score(self, checkpoint: Checkpoint) -> bool:
        """Say whether the weights of a checkpoint that is to be evaluated are still there."""
        return True

    def weights_address(self, checkpoint: Checkpoint) -> str | None:
        """Say where a checkpoint's weights were saved, or return None if they were not."""
        return self.store.backend.address(checkpoint.weights.prefix) if checkpoint.weights else None

    def write_weights(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Write a checkpoint into a folder, as transformers loads it."""
        assert checkpoint.weights
        if not self.arm.recipe.lora:
            shutil.copytree(self.store.open_files(checkpoint.weights), folder, dirs_exist_ok=True)
            return
        from rlscale.components.models.weights import load_policy, merged, save_model, whole_state

        model = load_policy(self.store, self.arm, checkpoint).model
        save_model(model, merged(model, whole_state(model)), folder, self.arm.model.end_tokens)

    def needed_for(self, checkpoint: Checkpoint) -> tuple[list[str], list[Files | None]]:
        """List the records and the files of the store that `write_weights` reads, besides the arm's history."""
        arm = self.arm
        keys, files = [arm_entry_key(arm.parent or arm.id)], [checkpoint.weights]
        if arm.recipe.lora:
            files += arm.model.stored_weights
        if arm.recipe.lora and arm.warm_start:
            keys.append(warm_start_key(arm))
            files.append(self.store.get(warm_start_key(arm), WarmStarted).weights)
        return keys, files


def budget_of(tiers: Tiers, tier: int) -> Budget:
    return Budget(tiers.unit, tiers.ladder[tier - 1])


def tier_ends(tiers: Tiers, line: Sequence[Checkpoint]) -> list[Ledger | None]:
    """Return, for each tier, the ledger at the first step that reached its budget, or None if no step has."""

    def end_of(budget: Budget) -> Ledger | None:
        for parent, checkpoint in pairwise(line):
            if budget.is_reached_by(checkpoint.ledger):
                ledgers = accumulate((step.cost for step in checkpoint.steps), initial=parent.ledger)
                return next(filter(budget.is_reached_by, ledgers), checkpoint.ledger)
        return None

    return [end_of(Budget(tiers.unit, amount)) for amount in tiers.ladder]
