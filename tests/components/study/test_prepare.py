import random
import shutil

import pytest
from transformers import AutoTokenizer

from rlscale import UserError
from rlscale.components.core.hashing import content_id, seed_for
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.environments.pools import prepare_pools
from rlscale.components.models.locking import base_folder
from rlscale.components.storage.manifest import load_manifest, register, stored_arms
from rlscale.components.study.preparing.prepare import prepare_arms
from support import prepare, small_study, write_jsonl

ROWS = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(60)]


def ids(store, graded):
    return {problem.id for problem in ProblemTable(store, graded.problems).problems()}


def from_file(tmp_path, rows, *overrides, name="p.jsonl"):
    return small_study(f"environments.source={write_jsonl(tmp_path / name, rows)}", *overrides)


def test_what_is_dropped_is_counted_and_the_suite_shares_nothing_with_training(store, tmp_path):
    extra = [
        {"question": "  WHAT is 3  + 1?", "answer": 4},
        {"question": "What is 5 + 1?", "answer": 7},
        {"question": "", "answer": 1},
        {"question": "No answer?", "answer": None},
        {"question": "Colour?", "answer": "red"},
    ]
    manifest = prepare(store, from_file(tmp_path, ROWS + extra))
    assert {drop.reason: drop.count for drop in manifest.data[0].dropped} == {
        "a duplicate": 1,
        "the same question with different answers": 2,
        "no question": 1,
        "no answer": 1,
        "an answer that is not a number": 1,
    }
    training, suite = ids(store, manifest.arms[0].environments[0]), ids(store, manifest.arms[0].suites[0])
    assert (manifest.data[0].rows_read, len(training), len(suite), training & suite) == (65, 35, 24, set())


def test_row_order_and_file_name_do_not_change_the_arm(store, tmp_path):
    shuffled = random.Random(0).sample(ROWS, len(ROWS))
    first = prepare(store, from_file(tmp_path, ROWS))
    assert prepare(store, from_file(tmp_path, shuffled, name="other.jsonl")).arms[0].id == first.arms[0].id


def test_a_first_suite_is_removed_from_training_and_a_later_one_yields(store, tmp_path):
    def with_suite(name, rows):
        path = write_jsonl(tmp_path / f"{name}.jsonl", rows)
        return prepare(store, from_file(tmp_path, ROWS, "environments.held_out=0", f"suites.data={path}"))

    first = with_suite("first", ROWS[:10])
    assert (first.data[0].kept, first.data[0].dropped[0].reason, first.data[1].kept) == (50, "also in a suite", 10)
    later = with_suite("later", ROWS[5:15])
    assert later.arms[0].id == first.arms[0].id
    assert (later.data[1].kept, later.data[1].dropped[0].reason) == (5, "also in the training data")


RECIPE_CHANGES = {
    "stages": "[{at: 2, lr: 0.5}]",
    "lr": 2e-3,
    "warmup_steps": 3,
    "weight_decay": 0.1,
    "max_grad_norm": 2,
    "prompts_per_step": 6,
    "samples_per_prompt": 3,
    "max_new_tokens": 5,
    "temperature": 0.7,
    "updates_per_batch": 2,
    "clip_low": 0.1,
    "clip_high": 0.3,
    "kl": 0.1,
    "kl_in": "reward",
    "adam_epsilon": 1e-6,
    "epochs": 2,
    "staleness": 1,
    "reward": "random",
    "advantage": "group_mean",
    "objective": "cispo",
    "normaliser": "token",
    "ratio_cap": 4,
    "old_policy": "sampler",
    "importance_cap": 2,
    "equal_groups": "drop",
    "max_refill": 3,
    "retire_at": 0.9,
    "overlong_share": 0.5,
    "overlong_penalty": 1,
    "interrupt": {},
    "fp32_head": True,
    "lora": {},
    "critic": {"gamma": 0.9},
}


def test_all_that_changes_training_changes_the_identity_and_nothing_else_does(store):
    def arm_id(*overrides):
        return prepare(store, small_study(*overrides)).arms[0].id

    # A command's identity is tested beside its driver.
    of_a_command = {"command", "options", "merge", "working_folder"}
    assert set(RECIPE_CHANGES) == set(Recipe.model_fields) - {"name", "algorithm"} - of_a_command
    changes = [f"recipes.{key}={value}" for key, value in RECIPE_CHANGES.items()] + [
        "seeds=1",
        "precision=bfloat16",
        "models.scratch.layers=1",
        "environments.verifier=exact",
        "environments.prompt=Q: {question}",
        "environments.system=Be brief.",
        "environments.held_out=25",
        "environments.options.seed=1",
    ]
    assert len({arm_id(), *map(arm_id, changes)}) == len(changes) + 1
    neutral = ["tiers.budgets=[9]", "suites.samples=2", "hardware.sampling_batch=3", "checkpoints.keep_states=5"]
    assert arm_id(*neutral, "recipes.name=other", "environments.name=other", "environments.weight=3") == arm_id()


def test_hashes_are_fixed_for_good():
    """Stored arms are found by these, so a change here would train every study again."""
    assert content_id({"b": [1, 2.5], "a": "é"}) == "1d5aa48ef9cd2b6be14e"
    assert seed_for("train", 0, 1, 2, 3) == 7817300034230334314


def test_a_changed_setting_or_file_is_named(store, tmp_path):
    def changes(study):
        return register(store, prepare_arms(store, study, prepare_pools(store, study)))

    assert changes(from_file(tmp_path, ROWS)) == changes(from_file(tmp_path, ROWS)) == []
    assert "recipes.lr changed from 0.001 to 0.002" in changes(from_file(tmp_path, ROWS, "recipes.lr=2e-3"))[0]
    assert "environments.0.data changed" in changes(from_file(tmp_path, ROWS[1:], "recipes.lr=2e-3"))[0]


def test_long_prompts_are_refused_until_a_limit_drops_them(store, tmp_path):
    rows = [*ROWS, {"question": "9" * 300, "answer": 9}, {"question": "Stop <|end|> here", "answer": 1}]
    with pytest.raises(UserError, match=r"301 tokens.*longer than the context.*max_prompt_tokens to 253"):
        prepare(store, from_file(tmp_path, rows))
    notes = prepare(store, from_file(tmp_path, rows, "environments.max_prompt_tokens=253")).data
    assert {drop.reason for note in notes for drop in note.dropped} == {
        "a prompt of over 253 tokens",
        "text that the model would read as a control token",
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("environments.held_out=5000", "Lower held_out"),
        ("environments.verifier=last_numbr", "Did you mean 'last_number'"),
        ("environments.source=generator:arithmetics", "Did you mean 'arithmetic'"),
        ("environments.options.digit=3", "Did you mean 'digits'"),
        ("environments.source=absent.jsonl", "There is no file"),
        ("models=./absent", "not a model folder"),
        ("models.template=chat", "has no chat template"),
        ("recipes=[{name: a, max_new_tokens: 2}, {name: b, max_new_tokens: 2}]", "have the same settings"),
    ],
)
def test_mistakes_are_refused_before_any_arm_exists(store, override, message):
    with pytest.raises(UserError, match=message):
        prepare(store, small_study(override))
    assert store.backend.children("arms") == []


def test_pickled_weights_are_never_loaded(store, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin").write_bytes(b"pickle")
    with pytest.raises(UserError, match="Pickled weights are never loaded"):
        prepare(store, small_study(f"models={tmp_path}"))


def test_a_real_chat_template_gives_the_tokenizers_own_ids(store):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    arm = prepare(store, small_study(f"models={name}", "environments.prompt=Put it in {}: {question}")).arms[0]
    table = ProblemTable(store, arm.environments[0].problems)
    chat = [{"role": "user", "content": "Put it in {}: " + table.problem(0).question}]
    expected = AutoTokenizer.from_pretrained(name).apply_chat_template(chat, add_generation_prompt=True)
    assert table.prompt(0) == expected["input_ids"]
    assert (arm.model.parameters, arm.model.end_tokens, len(arm.model.revision)) == (134_515_008, [2], 40)


def test_a_model_folder_is_known_by_its_content(store, tmp_path):
    scratch = base_folder(store, prepare(store, small_study()).arms[0].model)
    first, second = (shutil.copytree(scratch, tmp_path / name) for name in ("first", "second"))
    arm = prepare(store, small_study(f"models={first}")).arms[0]
    assert prepare(store, small_study(f"models={second}")).arms[0].id == arm.id
    (second / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    changed = prepare(store, small_study(f"models={second}")).arms[0]
    assert changed.id != arm.id and changed.model.end_tokens == [0, 7]


def test_the_recipes_defaults_are_fixed_for_good():
    """An identity leaves defaults out, so a changed default would go on with an old arm. Exclude a new field here."""
    assert content_id(Recipe(lora={}, interrupt={}).model_dump()) == "8ee745cbcbf227f59524"


def test_a_scheduled_run_stops_at_a_changed_setting_but_takes_a_new_seed(store):
    def scheduled(*overrides):
        study = small_study(*overrides)
        register(store, prepare_arms(store, study, prepare_pools(store, study)), stop_if_changed=True)

    prepare(store, small_study())
    scheduled("seeds=[0, 1]")
    with pytest.raises(UserError, match=r"recipes\.lr changed from 0\.001 to 0\.002"):
        scheduled("recipes.lr=2e-3")
    assert len(stored_arms(store)) == 2 and load_manifest(store).study.recipes[0].lr == 1e-3


def test_a_damaged_lock_does_not_start_a_new_arm_unnoticed(store, tmp_path):
    def with_suite(rows):
        suite = write_jsonl(tmp_path / "suite.jsonl", rows)
        return prepare(store, from_file(tmp_path, ROWS, "environments.held_out=0", f"suites.data={suite}"))

    with_suite(ROWS[:10])
    next(store.backend.root.glob("data/training-*.json")).write_text("{")
    with pytest.raises(UserError, match=r"would start again as a new arm.*Restore .*data/training-"):
        with_suite(ROWS[5:15])
