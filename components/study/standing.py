"""How arms stand: whether one has collapsed or stopped, its best checkpoint, and which arm is the best."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from pydantic import BaseModel

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.settings.schema import Study
from rlscale.components.drivers.checkpoints import CheckpointDriver, tier_ends
from rlscale.components.evaluation.measurements import Measured, best_checkpoint, curve_of, measurements, problem_scores
from rlscale.components.scaling.level import has_surely_collapsed
from rlscale.components.storage.history import ArmHistory, Checkpoint
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store
from rlscale.components.study.decisions import latest_decision, parked_arms


class Collapse(BaseModel):
    step: int
    peak: float
    score: float

    def __str__(self) -> str:
        return f"collapsed from {self.peak:.3f} to {self.score:.3f} by step {self.step}"


class BestCheckpoint(BaseModel):
    arm: str
    """The name of the arm itself, or of one of its branches."""
    step: int
    score: float

    def __str__(self) -> str:
        return f"{self.arm} at step {self.step}"


def collapse_of(points: Sequence[Measured]) -> Collapse | None:
    """Return the evidence if an arm has surely collapsed by its latest score."""
    curve = curve_of(points)
    if not has_surely_collapsed(curve):
        return None
    return Collapse(step=points[-1][0].step, peak=curve.score.max(), score=curve.score[-1])


def has_stopped(history: ArmHistory, study: Study, arm: Arm, line: Sequence[Checkpoint]) -> bool:
    """Say whether a fault has ended an arm's training, or a collapse has where the study asks for that."""
    if history.head().stopped:
        return True
    if arm.parent or not study.stops_on_collapse:
        return False
    return collapse_of(measurements(history.store, arm, arm.suites[0], line)) is not None


def branch_ends(
    driver: CheckpointDriver, suite: SuiteProblems, line: Sequence[Checkpoint]
) -> Iterator[tuple[Arm, Measured]]:
    """Yield each of an arm's branches that has been trained to its end, with its score there."""
    for branch in driver.branches(line):
        own_line = ArmHistory(driver.store, branch.id).checkpoints()
        if branch.tiers and tier_ends(branch.tiers, own_line)[-1]:
            for end in measurements(driver.store, branch, suite, own_line[-1:]):
                yield branch, end


def best_checkpoint_of(driver: CheckpointDriver) -> tuple[Arm, Checkpoint, BestCheckpoint] | None:
    """Find the trained checkpoint with the highest main score, among an arm's own and the ends of its branches."""
    line, suite = driver.history.checkpoints(), driver.arm.suites[0]
    own = [(driver.arm, point) for point in measurements(driver.store, driver.arm, suite, line)]
    candidates = [*branch_ends(driver, suite, line), *own]
    best = best_checkpoint([point for _, point in candidates])
    for arm, (checkpoint, evaluation) in candidates:
        if checkpoint is best:
            return arm, best, BestCheckpoint(arm=arm.name, step=best.step, score=problem_scores(evaluation).mean())
    return None


def best_arm(store: Store, manifest: Manifest) -> Arm | None:
    """Return the best seed of the recipe whose seeds' latest scores have the highest mean.

    A recipe whose seeds are all parked or collapsed counts only if no other has a score.
    """
    standings = []
    parked = parked_arms(latest_decision(store)) if manifest.study.budget else set()
    for seeds in manifest.seeds().values():
        scores, is_out = {}, True
        for arm in seeds:
            points = measurements(store, arm, arm.suites[0], ArmHistory(store, arm.id).checkpoints())
            if points and points[-1][0].step:
                scores[arm.name] = float(problem_scores(points[-1][1]).mean())
                is_out &= arm.id in parked or collapse_of(points) is not None
        if scores:
            standings.append((not is_out, fmean(scores.values()), max(scores, key=scores.__getitem__)))
    return manifest.arm(max(standings, key=lambda each: each[:2])[2]) if standings else None
