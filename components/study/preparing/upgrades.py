"""Deciding whether a store's arms can go on after a fix to their verifier."""

import math
from functools import cache

from rlscale.components.core.arm import Arm, GradedProblems
from rlscale.components.core.hashing import content_id
from rlscale.components.core.plugins import is_plugin
from rlscale.components.core.records import Record
from rlscale.components.core.settings.judges import is_judge
from rlscale.components.core.settings.schema import Grading
from rlscale.components.core.settings.tools import OWN_REWARD
from rlscale.components.evaluation.measurements import find_evaluation
from rlscale.components.evaluation.regrade import grade_again
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import ArmEntry, stored_arms
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.judging.verdicts import judge_identity
from rlscale.components.verifiers.pool import GradingPool, limits_of
from rlscale.components.verifiers.registry import find_verifier, former_identities, verifier_identity
from rlscale.components.verifiers.weighted import combine

_MOST_SAMPLES = 4096


class Regraded(Record):
    samples: int
    changed: int


def current_identity(store: Store, name: str, grading: Grading) -> str:
    return judge_identity(store, grading.judge(name)) if is_judge(name) else verifier_identity(name, limits_of(grading))


def identity_in(store: Store, name: str, grading: Grading) -> str:
    """Return a verifier's identity in a store: the one that its arms have, unless a fix changes a stored reward."""
    current = current_identity(store, name, grading)
    entries = cache(lambda: list(stored_arms(store).values()))
    for former in former_identities(name, limits_of(grading)):
        key = f"data/regraded-{content_id([former, current])}.json"
        found = store.find(key, Regraded)
        if not found and (arms := _arms_with(former, name, entries(), grading)):
            found = store.create(key, _regrade(store, name, former, arms, grading))
        if found:
            return current if found.changed else former
    return current


def _arms_with(identity: str, name: str, entries: list[ArmEntry], grading: Grading) -> list[Arm]:
    """Return the arms that were graded by this version of a verifier, under the limits that the study has."""
    arms = []
    for entry in entries:
        [arm], before = entry.manifest.arms, entry.manifest.study.grading
        same_limits = (before.seconds, before.memory_mb) == (grading.seconds, grading.memory_mb)
        is_used = any(identity in _identities(each) for each in (*arm.environments, *arm.suites))
        if is_used and (same_limits or not find_verifier(name).runs_programs):
            arms.append(arm)
    return arms


def _identities(problems: GradedProblems) -> list[str]:
    return [term.identity for term in problems.terms] or [problems.verifier_id]


def _regrade(store: Store, name: str, former: str, arms: list[Arm], grading: Grading) -> Regraded:
    """Grade again an even share of the first and the latest evaluation of each arm."""
    evaluations = []
    for arm in arms:
        line = [each for each in ArmHistory(store, arm.id).checkpoints() if each.evaluated]
        for suite in arm.suites:
            if former in _identities(suite) and all(map(_is_built_in, (term.name for term in suite.terms))):
                stored = list(filter(None, (find_evaluation(store, arm, suite, each) for each in line)))
                evaluations += [(arm, suite, evaluation) for evaluation in stored[:1] + stored[1:][-1:]]
    samples = changed = 0
    with GradingPool(limits_of(grading), grading.workers) as pool:
        for arm, suite, evaluation in evaluations:
            most, grades = math.ceil(_MOST_SAMPLES / len(evaluations)), {}
            for verifier in suite.verifiers if suite.terms else [name]:
                rows, grades[verifier] = grade_again(store, arm, suite, evaluation, verifier, pool, most)
            for index, row in enumerate(rows):
                grade = combine(suite.terms, {verifier: given[index] for verifier, given in grades.items()})
                # A timeout is the machine's luck, and an agent's error may be its environment's.
                is_luck = "timeout" in (row["verdict"], grade.failure) or (suite.agent and row["verdict"] == "error")
                if not is_luck and row["reward"] is not None:
                    samples += 1
                    changed += row["reward"] != grade.reward
    return Regraded(samples=samples, changed=changed)


def _is_built_in(name: str) -> bool:
    """Say whether a verifier needs nothing but a stored sample: no file of the user's, no judge and no environment."""
    return not (is_plugin(name) or is_judge(name) or name == OWN_REWARD)
