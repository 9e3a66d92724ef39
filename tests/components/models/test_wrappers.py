"""Models that come with a vision tower are trained, scored and exported on text."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from other_trainers import score, unseen_study
from rlscale import UserError
from rlscale.components.models.scratch_model import character_tokenizer
from rlscale.components.models.weights import load_policy
from rlscale.components.sampling.builtin import TorchSampler
from rlscale.components.study.export import export_checkpoint
from support import climb, last_checkpoint, prepare, small_study

TOKENS = torch.tensor([[5, 9, 20, 31]])
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
TEXT = SIZES | {"vocab_size": 98, "num_key_value_heads": 1, "eos_token_id": 0, "bos_token_id": None, "pad_token_id": 0}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
PARTS = {
    "mistral3": ({"model_type": "ministral3"}, SIZES | {"model_type": "pixtral"}),
    "qwen3_5": (HYBRID, TOWER),
    "qwen3_vl": ({"rope_parameters": ROPE | {"mrope_section": [4, 2, 2]}}, TOWER | {"deepstack_visual_indexes": [0]}),
}


def wrapped_model(folder, kind, *, tied=False):
    text, tower = PARTS[kind]
    tying = {"tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(kind, text_config=TEXT | text | tying, vision_config=tower, **tying)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    character_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def whole_export(store, base, out):
    """Export a checkpoint, and check that it is the base model's kind of model, with that one's tower unchanged."""
    export_checkpoint(store, out, None, None)
    exported, report = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    original = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    assert not any(report.values()) and exported.config.architectures == original.config.architectures
    tower = [name for name in original.state_dict() if "language_model" not in name and "lm_head" not in name]
    assert tower and all(torch.equal(exported.state_dict()[name], original.state_dict()[name]) for name in tower)
    assert (out / "preprocessor_config.json").is_file() and (out / "tokenizer.json").is_file()
    assert (exported(TOKENS).logits - original(TOKENS).logits).abs().max() > 0.01
    return exported


@pytest.mark.parametrize(("lora", "tied"), [("null", True), ("{rank: 2}", False)])
@pytest.mark.parametrize("kind", PARTS)
def test_it_trains_resumes_and_is_exported_with_its_tower(store, tmp_path, kind, lora, tied):
    base = wrapped_model(tmp_path / "base", kind, tied=tied)
    recipe = [f"recipes.lora={lora}", "recipes.reward=random", "recipes.lr=0.05", "recipes.weight_decay=0.1"]
    study = small_study(f"models={base}", *recipe, "tiers.budgets=[2]", "environments.held_out=4")
    [arm] = climb(store, study, restart_each_time=True).arms
    trained = load_policy(store, arm, checkpoint := last_checkpoint(store, arm.id))
    assert checkpoint.step == 2 and TorchSampler(trained, [0], 4).uses_cache
    exported = whole_export(store, base, tmp_path / "out")
    torch.testing.assert_close(exported(TOKENS).logits, trained.model(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "loader"), [*((kind, AutoModelForImageTextToText) for kind in PARTS), ("qwen3_5", AutoModelForCausalLM)]
)
def test_another_trainers_adapter_is_merged_whether_of_the_whole_or_of_the_text_part(store, tmp_path, kind, loader):
    base = wrapped_model(tmp_path / "base", kind)
    lora = LoraConfig(r=4, target_modules=r".*model\.layers.*(up|v)_proj", init_lora_weights=False)
    theirs = get_peft_model(loader.from_pretrained(base, dtype=torch.float32), lora).eval()
    theirs.save_pretrained(tmp_path / "run/checkpoint-10")
    result, _, _ = score(store, unseen_study(f"models={base}"), tmp_path / "run")
    assert [point.step for point in result.arms[0].curve] == [0, 10]
    exported = whole_export(store, base, tmp_path / "out")
    torch.testing.assert_close(exported(TOKENS).logits, theirs(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_weights_in_fp8_are_scaled_back_trained_and_exported_as_plain_ones(store, tmp_path):
    base = wrapped_model(tmp_path / "base", "mistral3")
    weights = load_file(base / "model.safetensors")
    for name in [name for name in weights if name.startswith("language_model") and "_proj" in name]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.tensor(1 / 64).bfloat16()
    plain = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    save_file({name: each.clone() for name, each in weights.items()}, base / "model.safetensors", {"format": "pt"})
    kept = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    fp8 = {"quant_method": "fp8", "weight_block_size": None, "modules_to_not_convert": kept}
    (config := base / "config.json").write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": fp8})
    )

    recipe = ["recipes.reward=random", "recipes.lr=0.05", "tiers.budgets=[1]", "environments.held_out=4"]
    [arm] = climb(store, small_study(f"models={base}", *recipe)).arms

    torch.testing.assert_close(
        load_policy(store, arm, None).model.state_dict(), plain.state_dict(), atol=1e-4, rtol=0.07
    )
    export_checkpoint(store, out := tmp_path / "out", None, None)
    assert {each.dtype for each in load_file(out / "model.safetensors").values()} == {torch.float32}
    assert "quantization_config" not in json.loads((out / "config.json").read_text())


def test_a_model_that_needs_an_image_is_refused(store, tmp_path):
    transformers.BlipConfig(text_config=TEXT, vision_config=SIZES).save_pretrained(folder := tmp_path / "captions")
    character_tokenizer().save_pretrained(folder)
    (folder / "model.safetensors").touch()
    with pytest.raises(UserError, match="Choose a causal language model"):
        prepare(store, small_study(f"models={folder}"))
