"""One arm within a session."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlscale.components.errors import ArmStopped
from rlscale.components.storage.arms import ArmHistory
from rlscale.components.storage.lease import hold_lease
from rlscale.components.storage.repair import roll_back
from rlscale.components.storage.store import DamagedStore
from rlscale.components.study.curves import missing_evaluations, tier_end
from rlscale.components.study.forecasts import forecasts_due
from rlscale.components.study.probing import Kind, missing_probes, missing_regrades
from rlscale.components.study.screening import find_screening
from rlscale.components.study.start import find_warm_start
from rlscale.tasks.session import session


class ArmRun:
    """What is left to do for it."""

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
        if self.can_train_to(top) or self.unevaluated() or self.unprobed() or self.unregraded():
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

    def unprobed(self) -> list[tuple[int, str, Kind]]:
        missing = missing_probes(session().store, self.arm, self.history.checkpoints(), self.study.tiers)
        return [(checkpoint.step, checkpoint.id, kind) for checkpoint, kind in missing]

    def unregraded(self) -> list[str]:
        return [each.id for each in missing_regrades(session().store, self.arm, self.history.checkpoints())]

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
