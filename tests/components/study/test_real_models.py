"""Chat templates, adapters and mixtures of experts, on tiny random models."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

from rlscale import UserError
from rlscale.components.core.arm import suite_id
from rlscale.components.evaluation.measurements import find_evaluation, read_samples
from rlscale.components.models.weights import load_policy
from rlscale.components.sampling.decoding import truncated
from rlscale.components.study.export import export_checkpoint
from rlscale.components.study.planning.plan import plan_study
from support import TEMPLATE_TOKENS, chat_model, climb, last_checkpoint, prepare, small_study

TOKENS = torch.tensor([[5, 9, 20, 31]])


def samples_of(store, arm, suite=0):
    evaluation = find_evaluation(store, arm, arm.suites[suite], last_checkpoint(store, arm.id))
    return read_samples(store, evaluation, ["problem_id", "tokens", "finish_reason", "response"]).to_pylist()


@pytest.mark.parametrize("template", TEMPLATE_TOKENS)
def test_a_turn_ends_where_the_template_ends_it_and_training_runs(store, tmp_path, template):
    folder = chat_model(tmp_path / "model", template)
    study = small_study(f"models={folder}", "recipes.max_new_tokens=40", "recipes.reward=random", "tiers.budgets=[2]")
    [arm] = climb(store, study).arms
    tokenizer = AutoTokenizer.from_pretrained(folder)
    end, *others = tokenizer.convert_tokens_to_ids(list(TEMPLATE_TOKENS[template]))
    samples = samples_of(store, arm)
    assert arm.model.end_tokens == sorted([tokenizer.eos_token_id, end])
    assert {each["finish_reason"] for each in samples if each["tokens"][-1] == end} == {"stop"}
    assert not any(end in each["tokens"][:-1] for each in samples)
    assert any(set(others) & set(each["tokens"][:-1]) for each in samples)
    trained = load_policy(store, arm, checkpoint := last_checkpoint(store, arm.id))
    assert checkpoint.step == 2
    assert not torch.equal(trained.model(TOKENS).logits, load_policy(store, arm, None).model(TOKENS).logits)
    assert bool(arm.model.thinking_tags) == (template == "gptoss")


def test_a_tokeniser_saved_with_padding_and_truncation_gives_whole_prompts(store, tmp_path):
    plain, cut = (chat_model(tmp_path / name, "qwen2_5") for name in ("plain", "cut"))
    tokenizer = Tokenizer.from_file(str(cut / "tokenizer.json"))
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=300)
    tokenizer.save(str(cut / "tokenizer.json"))
    ours, whole = (prepare(store, small_study(f"models={each}")).arms[0].suites[0].problems for each in (cut, plain))
    assert ours.fingerprint == whole.fingerprint and 5 < ours.longest_prompt < 300


def test_a_new_end_of_turn_renames_arms_and_evaluations_only_where_it_is_used(store, tmp_path):
    folder = chat_model(tmp_path / "model", "qwen2_5")
    chat, plain = (
        prepare(store, small_study(f"models={{source: {folder}, template: {each}}}")).arms[0]
        for each in ("chat", "plain")
    )
    assert "turn_end" in chat.identity() and "turn_end" not in plain.identity()
    assert suite_id(chat.suites[0], chat) != suite_id(chat.suites[0], plain)


def first_prompt(store, folder, *overrides):
    [preview] = plan_study(store, small_study(f"models={folder}", *overrides)).previews
    return next(iter(preview.prompts.values()))[0]


@pytest.mark.parametrize(
    ("template", "usual", "set_day"),
    [("llama3_2", "01 Jan 2025", "05 Mar 2024"), ("gptoss", "2025-01-01", "2024-03-05")],
)
def test_the_clock_never_reaches_a_prompt(store, tmp_path, template, usual, set_day):
    folder = chat_model(tmp_path / "model", template)
    assert usual in first_prompt(store, folder)
    assert set_day in first_prompt(store, folder, "models.template_date=2024-03-05")


def test_arguments_reach_the_chat_template_and_a_misspelt_one_is_refused(store, tmp_path):
    folder = chat_model(tmp_path / "model", "qwen3")
    assert first_prompt(store, folder).endswith("<|im_start|>assistant\n")
    assert first_prompt(store, folder, "models.template_arguments.enable_thinking=false").endswith("</think>\n\n")
    with pytest.raises(UserError, match="Did you mean 'enable_thinking'"):
        first_prompt(store, folder, "models.template_arguments.enable_thinkin=false")


@pytest.mark.parametrize(
    ("architecture", "targets"),
    [("mixtral", "[all-linear]"), ("gpt2", "[all-linear]"), ("qwen2", "[embed_tokens, q_proj]")],
)
def test_an_exported_adapter_gives_the_trained_logits(store, tmp_path, architecture, targets):
    folder = chat_model(tmp_path / "model", "qwen2_5", architecture)
    lora = f"recipes.lora={{rank: 4, alpha: 8, targets: {targets}}}"
    [arm] = climb(
        store, small_study(f"models={folder}", lora, "recipes.reward=random", "recipes.lr=0.05", "tiers.budgets=[2]")
    ).arms
    export_checkpoint(store, tmp_path / "out", None, None)
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    trained = load_policy(store, arm, last_checkpoint(store, arm.id)).model(TOKENS).logits
    torch.testing.assert_close(exported(TOKENS).logits, trained, atol=1e-4, rtol=1e-4)
    assert (trained - load_policy(store, arm, None).model(TOKENS).logits).abs().max() > 0.01


@pytest.fixture
def adapter(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(chat_model(tmp_path / "base", "qwen2_5"))
    model = get_peft_model(base, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", model(TOKENS).logits


def test_rl_can_start_from_a_peft_adapter(store, tmp_path, adapter):
    folder, logits = adapter
    [arm] = climb(store, small_study(f"models={folder}", "tiers.budgets=[1]")).arms
    torch.testing.assert_close(load_policy(store, arm, None).model(TOKENS).logits, logits, atol=1e-4, rtol=1e-4)
    assert last_checkpoint(store, arm.id).step == 1
    assert arm.id != prepare(store, small_study(f"models={tmp_path / 'base'}")).arms[0].id


def test_an_adapter_that_does_not_fit_or_has_lost_its_base_is_refused(store, adapter):
    folder, _ = adapter
    weights = folder / "adapter_model.safetensors"
    save_file(
        {name.replace("layers", "blocks"): tensor.clone() for name, tensor in load_file(weights).items()}, weights
    )
    with pytest.raises(UserError, match="does not fit its base model"):
        load_policy(store, prepare(store, small_study(f"models={folder}")).arms[0], None)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/gone"}))
    with pytest.raises(UserError, match="Set base_model_name_or_path"):
        prepare(store, small_study(f"models={folder}"))


@pytest.mark.parametrize(("top_p", "top_k"), [(0.9, 0), (1.0, 5), (0.5, 20), (1e-9, 0), (0.95, 1000)])
def test_top_p_and_top_k_keep_the_tokens_that_transformers_keeps(top_p, top_k):
    logits = torch.randn(50, 200, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 200)(None, logits / 0.6))
    torch.testing.assert_close(truncated(logits, 0.6, top_p, top_k) / 0.6, expected)


def test_a_suite_samples_with_its_own_top_p_and_top_k(store):
    suites = "suites=[{name: all}, {name: k, top_k: 1}, {name: p, top_p: 1e-6}, {name: greedy, temperature: 0}]"
    [arm] = climb(store, small_study(suites, "tiers.budgets=[1]")).arms
    everything, *narrowed = ([each["tokens"] for each in samples_of(store, arm, suite)] for suite in range(4))
    assert everything != narrowed[0] == narrowed[1] == narrowed[2]
    assert arm.id == prepare(store, small_study()).arms[0].id
