"""The defaults that depend on the recipe, for new arms and for those that were stored under the former ones."""

import pytest

from rlscale.components.core.hashing import content_id
from rlscale.components.environments.pools import prepare_pools
from rlscale.components.evaluation.measurements import measurements
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import register
from rlscale.components.study.planning.plan import plan_study
from rlscale.components.study.preparing.prepare import prepare_arms
from support import last_checkpoint, prepare, run_of, small_study

LONGER = "recipes.stages=[{at: 1, max_new_tokens: 9}, {at: 2, max_new_tokens: 5}]"


def arm_of(store, *overrides):
    return prepare(store, small_study(*overrides)).arms[-1]


def stored_as(store, overrides, change):
    """Store a study's one arm with a change that makes it what an earlier release would have stored."""
    study = small_study(*overrides)
    manifest = prepare_arms(store, study, prepare_pools(store, study))
    arm = manifest.arms[0].model_copy(update=change(manifest.arms[0]))
    arm = arm.model_copy(update={"id": content_id(arm.identity())})
    register(store, manifest.model_copy(update={"arms": [arm]}))
    return arm


@pytest.mark.parametrize(
    ("overrides", "cap"),
    [
        (["recipes.staleness=1"], 2),
        (["precision=bfloat16"], 2),
        (["models.recipe={staleness: 1}"], 2),
        (["recipes={algorithm: rloo, staleness: 1, old_policy: sampler, max_new_tokens: 3}"], 2),
        (["recipes.staleness=1", "recipes.importance_cap=3"], 3),
        (["recipes.staleness=1", "recipes.importance_cap=0"], 0),
        (["recipes={algorithm: scalerl, max_new_tokens: 3}", "precision=bfloat16"], None),
        ([], None),
    ],
)
def test_a_new_arm_whose_sampler_differs_from_its_trainer_is_corrected(store, overrides, cap):
    assert arm_of(store, *overrides).recipe.importance_cap == cap


@pytest.mark.parametrize("recipe", [[], ["recipes.objective=reinforce", "recipes.old_policy=sampler"]])
def test_the_default_correction_changes_a_stale_update_and_can_be_turned_off(store, recipe):
    def last_gradient(*overrides):
        settings = ["recipes.staleness=1", "recipes.reward=random", "tiers.budgets=[2]", "checkpoints.first_step=9"]
        [arm] = run_of(store, small_study(*settings, *recipe, *overrides)).manifest.arms
        return last_checkpoint(store, arm.id).steps[-1].metrics

    corrected = last_gradient()
    assert "importance_capped_share" in corrected
    assert corrected["grad_norm"] != pytest.approx(last_gradient("recipes.importance_cap=0")["grad_norm"], rel=1e-3)


def test_the_default_cap_is_the_same_arm_as_the_written_one_and_returns_after_being_turned_off(store):
    off = arm_of(store, "recipes.staleness=1", "recipes.importance_cap=0")
    written = arm_of(store, "recipes.staleness=1", "recipes.importance_cap=2")
    assert arm_of(store, "recipes.staleness=1").id == written.id != off.id


def test_an_arm_that_was_stored_with_no_correction_goes_on_so_with_its_seeds_and_branches(store):
    stale = "recipes.staleness=1"
    old = stored_as(store, [stale], lambda arm: {"recipe": arm.recipe.model_copy(update={"importance_cap": None})})
    assert arm_of(store, stale) == old and arm_of(store, stale, "recipes.importance_cap=0").id == old.id
    assert arm_of(store, stale, "seeds=[0, 1]").recipe == old.recipe
    assert arm_of(store, stale, LONGER).recipe.importance_cap is None
    assert arm_of(store, stale, "recipes.lr=0.5").recipe.importance_cap == 2


def test_a_suite_allows_the_longest_answer_of_any_stage_unless_it_sets_a_limit(store):
    suites = "suites=[{name: usual}, {name: short, max_new_tokens: 2}]"
    arm = arm_of(store, LONGER, suites, "probes.budgets=[6]")
    assert [suite.max_new_tokens for suite in (*arm.suites, arm.probes.suite)] == [9, 2, 9]


def test_after_a_longer_stage_is_added_the_whole_curve_is_scored_with_its_limit(store):
    run_of(store, small_study("tiers.budgets=[1]"))
    study = small_study("tiers.budgets=[1, 2]", LONGER)
    plan, run = plan_study(store, study), run_of(store, study)
    [arm] = run.manifest.arms
    points = measurements(store, arm, arm.suites[0], ArmHistory(store, arm.id).checkpoints())
    assert run.steps_trained == 1 and [checkpoint.step for checkpoint, _ in points] == [0, 1, 2]
    assert all(max(each.tokens) > 3 * each.samples_per_problem for _, each in points)
    assert plan.arms[0].evaluation_flops_left == pytest.approx(sum(each.ledger.flops for _, each in points), rel=0.25)


def test_a_suite_that_was_stored_with_the_first_limit_keeps_its_scores_and_says_how_to_raise_it(store):
    old = stored_as(store, [LONGER], lambda arm: {"suites": [arm.suites[0].model_copy(update={"max_new_tokens": 3})]})
    assert "Set suites.max_new_tokens to 9" in plan_study(store, small_study(LONGER)).notes[0]
    assert arm_of(store, LONGER) == old
    more = arm_of(store, LONGER, "seeds=[0, 1]", "suites=[{name: held-out}, {name: added}]")
    assert [suite.max_new_tokens for suite in more.suites] == [3, 9]
    raised = arm_of(store, LONGER, "suites.max_new_tokens=9")
    assert (raised.id, raised.suites[0].max_new_tokens) == (old.id, 9)


def test_the_base_model_is_priced_once_for_each_limit_that_it_is_scored_with(store):
    def first_prices(*stages):
        study = small_study("tiers.budgets=[1]", f"grid.recipes.stages=[{', '.join(stages)}]")
        return [arm.evaluation_flops_left for arm in plan_study(store, study).arms]

    longer = "[{at: 0, max_new_tokens: 9}]"
    assert first_prices("[]", longer) == first_prices("[]") + first_prices(longer)
