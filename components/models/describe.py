"""Facts about a model, read from its config and tokenizer without its weights."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from rlscale.components.core.arm import LockedModel
from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.ledger import Shape
from rlscale.components.models.loading import is_for_text, read_config, text_class


def describe(folder: Path, source: str) -> tuple[Any, dict[str, Any]]:
    """Return a model's tokenizer, and those fields of a LockedModel that come from its files."""
    try:
        config = read_config(folder)
        with torch.device("meta"):
            model = text_class(config).from_config(config, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        end_tokens = _end_tokens(folder, config.get_text_config(), tokenizer)
    except Exception as error:
        raise UserError(
            f"Cannot use '{source}' as a causal language model ({first_line(error)[:200]}). "
            "Choose one that transformers loads with AutoModelForCausalLM or AutoModelForImageTextToText, without "
            "remote code."
        ) from error
    text_config = config.get_text_config()
    is_encoder = any(name.endswith(("MaskedLM", "PreTraining")) for name in config.architectures or [])
    if config.is_encoder_decoder or is_encoder:
        raise UserError(f"'{source}' is not a decoder-only model. Choose a causal language model.")
    if model.main_input_name != "input_ids":
        raise UserError(f"'{source}' cannot run on text alone. Choose a causal language model.")
    if not tokenizer.encode("1", add_special_tokens=False):
        raise UserError(f"'{source}' has no tokenizer. Save one beside the weights with save_pretrained.")
    heads = _first_set(text_config, "num_attention_heads") or 1
    key_heads = _first_set(text_config, "num_key_value_heads") or heads
    return tokenizer, {
        "shape": shape_of(model),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "context": _first_set(text_config, "max_position_embeddings", "max_seq_len"),
        "layers": text_config.num_hidden_layers,
        "width": text_config.hidden_size,
        "vocabulary": text_config.vocab_size,
        "cache_width": 2 * _attention_width(text_config) * key_heads // heads,
        "end_tokens": end_tokens,
        "has_chat_template": bool(tokenizer.chat_template),
    }


def describe_tokenizer(folder: Path, source: str, base: LockedModel) -> tuple[Any, dict[str, Any]]:
    """Return the tokenizer that was saved with an adapter, and the fields of its base model that this changes."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UserError(
            f"Cannot read the tokenizer of '{source}' ({first_line(error)[:200]}). Save it again."
        ) from error
    if len(tokenizer) > base.vocabulary:
        raise UserError(f"The adapter '{source}' adds tokens to its base model. Merge the two, and use that folder.")
    end_tokens = sorted({*base.end_tokens, *_end_tokens(folder, None, tokenizer)})
    return tokenizer, {"end_tokens": end_tokens, "has_chat_template": bool(tokenizer.chat_template)}


def shape_of(model: Any) -> Shape:
    config = model.config.get_text_config()
    experts = _first_set(config, "num_local_experts", "num_experts", "n_routed_experts") or 1
    active = _first_set(config, "num_experts_per_tok") or experts
    weights = 0
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding) or not is_for_text(name):
            continue
        own = sum(parameter.numel() for parameter in module.parameters(recurse=False) if parameter.ndim > 1)
        weights += own * active // experts if "experts" in name.split(".") else own
    return Shape(matmul_weights=weights, attention_width=_attention_width(config))


def _attention_width(config: Any) -> int:
    heads = _first_set(config, "num_attention_heads")
    if heads is None:
        return 0
    head_size = _first_set(config, "head_dim") or config.hidden_size // heads
    kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
    return int(heads * head_size * sum("attention" in kind and "linear" not in kind for kind in kinds))


def _first_set(config: Any, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _end_tokens(folder: Path, config: Any, tokenizer: Any) -> list[int]:
    """Gather every end token, since chat models often end a turn and a document with different ones."""
    listed = [getattr(config, "eos_token_id", None), tokenizer.eos_token_id]
    generation = folder / "generation_config.json"
    if generation.is_file():
        listed.append(json.loads(generation.read_text()).get("eos_token_id"))
    tokens = (token for item in listed for token in (item if isinstance(item, list) else [item]))
    return sorted({token for token in tokens if token is not None})
