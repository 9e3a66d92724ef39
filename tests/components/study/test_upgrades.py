"""What a fix to a verifier or a reader does to the arms in a store."""

import json

import pytest

from rlscale.components.core.problem import Grade
from rlscale.components.environments import pools
from rlscale.components.study.planning.plan import plan_study
from rlscale.components.verifiers.matching import Format
from rlscale.components.verifiers.math.answers import Math
from support import climb, prepare, small_study

UNSEEDED = """
import random

def problems():
    return [{"question": f"Say {random.SystemRandom().random()}", "answer": 1} for _ in range(30)]
"""


def go_back(patch, verifier, version):
    patch.setattr(verifier, "version", version)
    patch.setattr(verifier, "former_versions", ())


@pytest.mark.parametrize(("version", "changes_rewards"), [("1", False), ("2", False), ("2", True)])
def test_an_arm_goes_on_after_a_fix_only_if_its_stored_rewards_stay(store, monkeypatch, version, changes_rewards):
    study = small_study("environments.verifier=[math, {name: format, weight: 0.2}]", "tiers.budgets=[1]")
    quick_grade = Math().quick_grade

    def former_grade(_, **sample):
        return Grade(1.0) if changes_rewards else quick_grade(**sample) or Grade(0.0)

    with monkeypatch.context() as before_the_fix:
        go_back(before_the_fix, Math, version)
        go_back(before_the_fix, Format, "1")
        before_the_fix.setattr(Math, "quick_grade", former_grade)
        [old] = climb(store, study).arms
    plan = plan_study(store, study)
    assert (plan.arms[0].id != old.id) == changes_rewards
    assert any("(the verifier was edited or mended" in note for note in plan.notes) == changes_rewards


def test_problems_that_were_drawn_at_random_outlast_a_new_version(store, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(UNSEEDED)
    environment = {"source": f"{tmp_path}/mine.py:problems", "verifier": ["math", "format"], "held_out": 4}
    study = small_study(f"environments={json.dumps(environment)}")
    with monkeypatch.context() as before_the_fix:
        go_back(before_the_fix, Math, "2")
        go_back(before_the_fix, Format, "1")
        before_the_fix.setattr(pools, "DATA_VERSION", 2)
        [old] = prepare(store, study).arms
    assert prepare(store, study).arms[0].id == old.id
