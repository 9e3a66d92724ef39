"""Naming a study's best arm."""

from statistics import fmean

from rlscale.components.core.arm import Arm
from rlscale.components.evaluation.measurements import find_scored, problem_scores
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store
from rlscale.components.study.collapse import collapse_of
from rlscale.components.study.scheduling.decisions import latest_decision, parked_arms


def best_arm(store: Store, manifest: Manifest) -> Arm | None:
    """Return the best seed of the recipe whose seeds' latest scores have the highest mean.

    A recipe that is parked, or whose seeds have all been stopped by a collapse, counts only if no other has a score.
    """
    study, standings = manifest.study, []
    parked = parked_arms(latest_decision(store)) if study.budget else {}
    for seeds in manifest.seeds().values():
        scores, is_out = {}, True
        for arm in seeds:
            line = ArmHistory(store, arm.id).checkpoints()
            found = (find_scored(store, arm, arm.suites[0], each) for each in line[:0:-1] if each.evaluated)
            if latest := next(filter(None, found), None):
                scores[arm.name] = float(problem_scores(latest).mean())
                is_out &= arm.id in parked or bool(study.stops_on_collapse and collapse_of(store, arm, line))
        if scores:
            standings.append((not is_out, fmean(scores.values()), max(scores, key=scores.__getitem__)))
    return manifest.arm(max(standings, key=lambda each: each[:2])[2]) if standings else None
