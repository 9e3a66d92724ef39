"""The driver of a run whose checkpoints another trainer writes to a folder. It is scored, and never trained."""

from collections.abc import Sequence

from rlscale.components.core.arm import Arm
from rlscale.components.core.settings.schema import MAX_TIERS, Tiers
from rlscale.components.drivers.driver import Description
from rlscale.components.drivers.folder.history import ExternalHistory
from rlscale.components.drivers.folder.records import ExternalRun, external_arms, run_key, trainer_log
from rlscale.components.drivers.folder.weights import SavedElsewhere
from rlscale.components.models.external.finding import find_checkpoints
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.manifest import Manifest, flatten
from rlscale.components.storage.store import Store
from rlscale.components.storage.trainer_folder import open_folder
from rlscale.components.training.schedule import Limit


class FolderDriver(SavedElsewhere):
    log: str | None = None
    """The trainer's log, if the user has named one."""
    steps_present: set[int] | None = None
    """The steps that the folder held when it was last read."""

    @classmethod
    def arms_in(cls, store: Store, manifest: Manifest) -> list[Arm]:
        return external_arms(store, manifest)

    def tiers(self, line: Sequence[Checkpoint]) -> Tiers:
        """Another trainer stops where it likes, so its ladder goes on doubling past its end."""
        if len(line) < 2:
            return self.study.tiers
        unit, ladder, last = self.study.tiers.unit, list(self.study.tiers.ladder), line[-1].ledger
        if not last.spent(unit):
            unit, ladder = "steps", [float(line[1].step)]
        while ladder[-1] <= last.spent(unit):
            ladder.append(2 * ladder[-1])
        return Tiers(unit=unit, budgets=ladder[-MAX_TIERS:])

    def advance(self, limit: Limit) -> None:
        """Take in all that the trainer has saved since the last look, which costs nothing."""
        display = self.commands.display
        display.begin("Looking for checkpoints")
        folder = open_folder(self.store.get(run_key(self.arm.id), ExternalRun).folder)
        findings = find_checkpoints(folder)
        ExternalHistory(self.history, self.arm, folder, display.note).update(self.lease, findings, self.log)
        self.steps_present = {found.step for found in findings.whole}
        self._keep_the_best()

    def _is_present(self, checkpoint: Checkpoint) -> bool:
        return self.steps_present is None or checkpoint.step in (0, *self.steps_present)

    def describe(self) -> Description:
        log, reached = trainer_log(self.store, self.arm), self.history.ledger()
        planned = log.settings.get("max_steps", "")
        has_more_steps = planned.isdecimal() and int(planned) > reached.steps
        caveats = []
        if reached.flops:
            caveats.append("The FLOPs are estimated from the trainer's own count of tokens.")
        elif reached.steps:
            caveats.append(
                "Compute is in steps, since no count of tokens was found. Name a log that has one with --log."
            )
        settings = {"trainer": log.settings, "external": self.arm.folder, "models.source": self.arm.model.source}
        return Description(
            settings=flatten(settings),
            source=self.arm.folder,
            log=log,
            has_ended=reached.steps > 0 and not has_more_steps,
            caveats=caveats,
        )
