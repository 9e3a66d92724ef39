"""The driver of the arms that rlscale trains itself."""

from collections.abc import Sequence

from rlscale.components.core.arm import Arm
from rlscale.components.drivers.builtin.branching import Siblings, decay_branch, take_over
from rlscale.components.drivers.checkpoints import CannotAdvance, CheckpointDriver, budget_of, tier_ends
from rlscale.components.drivers.driver import Description
from rlscale.components.runtime.protocol import Train
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.manifest import flatten, training_settings
from rlscale.components.storage.retention import prune, roll_back
from rlscale.components.storage.store import DamagedStore
from rlscale.components.training.schedule import Limit


class BuiltinDriver(CheckpointDriver):
    trains = True
    knows_recipe = True

    def begin(self) -> None:
        self.commands.may_share_gpu = True
        self._siblings = Siblings(self.store, self.commands.manifest)
        if self.arm.parent and not self._siblings.can_start(self.arm):
            tier, parent = len(self.tiers([]).ladder), self.arm.name.rpartition("/")[0]
            raise CannotAdvance(f"Tier {tier} of {parent} gets no decay: it ended before `decay` was set.")
        super().begin()
        if self.history.needs_repair():
            self.roll_back()
        prune(self.history, self.lease, self.study.checkpoints.keep_states)

    def advance(self, limit: Limit) -> None:
        """Go on to the next checkpoint: from a sibling's work if it has any that this arm would only repeat."""
        if not self.history.uploading:
            self.history.write_off_unsaved(self.lease)
            if self._take_shared_work():
                return
        line = self.history.checkpoints()
        tiers = self.tiers(line)
        ends = tier_ends(tiers, line)
        # A try that crashed may have stored the last step.
        if all(ends) or limit.is_reached_by(line[-1].ledger):
            return
        tier = ends.index(None) + 1
        branch_points = self._siblings.branch_points(self.arm, line[-1].ledger)
        if tier in self.study.decayed_tiers and not self.arm.parent:
            branch_points.append(budget_of(tiers, tier))
        command = Train(
            **self.commands.fields(line[-1], tier),
            lease=self.lease,
            budget=budget_of(tiers, tier),
            limit=limit,
            branch_points=branch_points,
            checkpoints=self.study.checkpoints,
        )
        activity = "Decaying from" if self.arm.parent else "Training"
        self.commands.send(f"{activity} tier {tier} of {len(self.study.tiers.ladder)}", command)

    def _take_shared_work(self) -> bool:
        if not (shared := self._siblings.shared_work(self.arm, self.history.checkpoints())):
            return False
        try:
            take_over(self.history, self.lease, shared)
        except DamagedStore:
            return False
        step = shared.checkpoints[-1].step
        self.commands.display.say(f"{self.arm.name} shares its training up to step {step} with {shared.source.name}.")
        return True

    def roll_back(self) -> bool:
        if not self.lease or not (sound := roll_back(self.history, self.lease, self.study.checkpoints.keep_states)):
            return False
        note = f"The newest checkpoint of {self.arm.name} is damaged, so it goes on from step {sound.step}."
        self.commands.display.note(note)
        return True

    def branches(self, line: Sequence[Checkpoint]) -> list[Arm]:
        if self.arm.parent or not self.study.decay:
            return []
        ends = [end.steps for end in tier_ends(self.study.tiers, line) if end]
        by_step = {checkpoint.step: checkpoint for checkpoint in line if checkpoint.evaluated and checkpoint.steps}
        branches = []
        for tier in self.study.decayed_tiers:
            if tier <= len(ends) and (end := by_step.get(ends[tier - 1])):
                before_last_step = end.ledger - end.steps[-1].cost
                branches.append(decay_branch(self.study, self.arm, ends[:tier], before_last_step))
        return branches

    def describe(self) -> Description:
        return Description(settings=flatten(training_settings(self.study, self.arm)))
