import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlscale
from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.schema import Study
from support import prepare, small_study

GRID = "grid={recipes.lr: [1e-6, 3e-6], recipes.samples_per_prompt: [4, 16]}"


def test_a_grid_makes_a_named_recipe_for_each_combination_and_survives_being_written_out():
    study = small_study(GRID)
    assert [(each.name, each.lr, each.samples_per_prompt) for each in study.recipes] == [
        ("grpo-lr_1e-6-samples_per_prompt_4", 1e-6, 4),
        ("grpo-lr_1e-6-samples_per_prompt_16", 1e-6, 16),
        ("grpo-lr_3e-6-samples_per_prompt_4", 3e-6, 4),
        ("grpo-lr_3e-6-samples_per_prompt_16", 3e-6, 16),
    ]
    assert Study.model_validate(study.model_dump(mode="json")) == study
    assert small_study("grid={recipes: {lr: [1e-6, 3e-6], samples_per_prompt: [4, 16]}}") == study


def test_a_grids_arm_is_the_arm_that_was_written_by_hand(store):
    [by_hand] = prepare(store, small_study("recipes.lr=3e-6", "recipes.samples_per_prompt=4")).arms
    assert prepare(store, small_study(GRID)).arms[2].id == by_hand.id


def test_an_algorithm_in_a_grid_brings_its_settings_but_not_over_the_recipes_own():
    grpo, ppo = small_study("grid.recipes.algorithm=[grpo, ppo]").recipes
    assert (grpo.name, ppo.name, grpo.advantage, ppo.advantage, ppo.kl) == ("grpo", "ppo", "group_std", "gae", 0)


def test_an_override_of_a_key_in_the_grid_takes_its_place():
    assert [each.lr for each in small_study(GRID, "recipes.lr=0.5").recipes] == [0.5, 0.5]
    assert len(small_study(GRID, "grid.recipes.lr=[1, 2, 3]").recipes) == 6


def test_a_grid_reaches_models_and_stages():
    study = small_study(
        "recipes.stages=[{at: 2, lr: 1}]", "grid={models.scratch.width: [32, 64], recipes.stages.0.at: [2, 3]}"
    )
    assert [(each.name, each.scratch.width) for each in study.models] == [
        ("scratch-width_32", 32),
        ("scratch-width_64", 64),
    ]
    assert [each.stages[0].at for each in study.recipes] == [2, 3]


def test_paths_in_a_grid_and_in_a_models_recipe_are_relative_to_the_file(tmp_path):
    (tmp_path / "mine.py").write_text("def f(): ...\n")
    (file := tmp_path / "s.yaml").write_text(
        "models: {recipe: {advantage: mine.py:f}}\nenvironments: gsm8k\ntiers: {unit: steps, budgets: 1}\n"
        "grid: {recipes.objective: [clip, mine.py:f], models.source: [./a, org/b]}\n"
    )
    study = rlscale.load_study(file)
    assert [(each.name, each.source) for each in study.models] == [("a", str(tmp_path / "a")), ("b", "org/b")]
    assert study.recipes[1].objective == study.models[0].recipe["advantage"] == f"{tmp_path}/mine.py:f"


@given(
    st.dictionaries(
        st.sampled_from(["lr", "clip_high", "max_grad_norm", "adam_epsilon", "temperature", "overlong_penalty"]),
        st.lists(st.floats(1e-30, 1e30), min_size=1, max_size=2, unique=True),
        min_size=1,
    )
)
def test_any_grid_gives_valid_and_distinct_names(axes):
    plain = {"name": "s", "models": "scratch", "environments": "gsm8k", "tiers": {"unit": "steps", "budgets": 1}}
    recipes = Study.model_validate(plain | {"grid": {"recipes": axes}}).recipes
    assert len({each.name for each in recipes}) == len(recipes) == 2 ** sum(len(v) == 2 for v in axes.values())


def test_a_model_carries_its_own_recipe_settings(store):
    models = "models=[{name: a, source: scratch}, {name: b, source: scratch, recipe: {lr: 0.5, lora: {rank: 2}}}]"
    a, b = (arm.recipe for arm in prepare(store, small_study(models, "recipes.lora={alpha: 7}")).arms)
    assert (a.lr, a.lora.rank, b.lr, b.lora.rank, b.lora.alpha, b.prompts_per_step) == (1e-3, 16, 0.5, 2, 7, 4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"grid.recipes.{key}={list(range(1, 101))}" for key in ("lr", "kl", "epochs")], "1,000,000 arms, past the"),
        (["grid={seeds: [0, 1]}"], "cannot vary 'seeds'"),
        (["grid={recipes.lr: []}"], "no value for recipes.lr"),
        (["grid={recipes.lr: [1, 1]}"], "twice"),
        (["grid={recipes.learning_rate: [1, 2]}"], "Did you mean 'lr'"),
        (["grid={recipes.lr.x: [1]}"], "leads to no setting"),
        (["grid=[1]"], "list of values for each key"),
        ([GRID, "models.recipe={lr: 1}"], "varies recipes.lr, but a model's own"),
        (["models.recipe={lrr: 1}"], "recipe of model 'scratch': Unknown key 'lrr'"),
        (["models.recipe={algorithm: ppo}"], "cannot set name or algorithm"),
        (["budget=5"], "needs its unit"),
        (["budget={flops: 1, money: 2}"], "exactly one"),
        (["budget={money: 2}"], "set prices.gpu_hour"),
        (["decay={tiers: 3}"], "from 1 to 2"),
        (["recipes.stages=[{at: 2}]"], "changes nothing"),
        (["recipes.stages=[{at: 2, lr: 1}, {at: 2, lr: 2}]"], "above the one before"),
        (["recipes.stages=[{at: 2, reset_reference: true}]"], "no reference model"),
        (["recipes.stages=[{at: 2, samples_per_prompt: 1}]"], "2 or more"),
        (["recipes.stages=[{at: 2, mixture: {other: 1}}]"], "choose from: largest_digit"),
        (["recipes.stages=[{at: 2, mixture: {largest_digit: 0}}]"], "no environment to train on"),
        (["recipes.stages=[{at: 2, decay_steps: 1}]"], "set decay instead"),
        (["recipes.stages=[{at: 2, lr: 1}]", "tiers.unit=flops"], "needs a unit"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(overrides, message):
    with pytest.raises(UserError, match=message):
        small_study(*overrides)
