"""Describing and opening a model without reading its weights, and saving one that is wrapped with a vision tower."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from rlscale.components.core.arm import LockedModel
from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.ledger import Shape

Unread = dict[torch.nn.Parameter, torch.Tensor]
"""Maps each parameter that is only a placeholder to its values, which are still in their file."""
_HALF_PRECISIONS = {"BF16": torch.bfloat16, "F16": torch.float16}

_NOT_TEXT = ("vision", "visual", "audio", "multi_modal")
SAFELY: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False}


def open_model(folder: Path) -> tuple[Any, Unread]:
    """Return a float32 model whose parameters take no memory yet, and their values, so a rank reads only its own."""
    try:
        # In the files' own type, transformers maps tensors instead of copying them.
        dtype, config = _stored_dtype(folder), read_config(folder)
        kind = text_class(config)
        model, loading = kind.from_pretrained(folder, config=config, dtype=dtype, output_loading_info=True, **SAFELY)
    except Exception as error:
        raise UserError(
            f"Cannot load the weights in {folder} ({first_line(error)}). Download or save them again."
        ) from error
    if loading["missing_keys"]:
        raise UserError(
            f"The weights in {folder} lack {min(loading['missing_keys'])}, which would be left random. "
            "Use a complete causal language model."
        )
    for name, parameter in model.named_parameters():
        # A vision tower gets no gradient from text, and weight decay would wear it away.
        if not is_for_text(name):
            parameter.requires_grad_(False)
    unread = {parameter: parameter.data for parameter in model.parameters()}
    for parameter in unread:
        parameter.data = torch.zeros((), dtype=_full_precision(parameter)).expand(parameter.shape)
    if dtype != torch.float32:
        _restore_buffers(model)
    return model, unread


def read_into(model: Any, unread: Unread, device: torch.device) -> None:
    """Move a model to a device, reading one parameter at a time."""
    while unread:
        parameter, values = unread.popitem()
        # Always a copy: tensors mapped from a file are unaligned, and alignment changes rounding.
        parameter.data = values.to(device, parameter.dtype, copy=True)
    model.to(device)


def _full_precision(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def _stored_dtype(folder: Path) -> torch.dtype:
    """Return a type that holds every stored number exactly. A model's config does not always name it."""
    kinds = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            kinds |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floats = [kind for kind in kinds if "F" in kind]
    return _HALF_PRECISIONS.get(floats[0], torch.float32) if len(floats) == 1 else torch.float32


def _restore_buffers(model: Any) -> None:
    """Work out again in float32 the constants, such as Gemma's scale, that were rounded to the files' type."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        exact = dict(type(model)._from_config(model.config, dtype=torch.float32).named_buffers(remove_duplicate=False))
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        buffer.data = buffer.to(_full_precision(buffer)) if name in stored else exact[name]
    for module in model.modules():
        if hasattr(module, "config"):
            module.config.dtype = torch.float32


def read_config(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # Ministral 3 is published in FP8, which a GPU would keep, and which cannot be trained.
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "fp8":
        config.quantization_config["dequantize"] = True
    return config


def is_wrapped(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def text_class(config: Any) -> Any:
    """Return the class that runs a model on text. For some, such as Qwen3.5, it leaves the wrapper out."""
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if is_wrapped(config) and not is_causal else AutoModelForCausalLM


def is_for_text(name: str) -> bool:
    """Tell by its name whether a module or a parameter is used on text, which alone is trained and scored."""
    return not any(word in name for word in _NOT_TEXT)


def may_lack_wrapper(config: Any) -> bool:
    """Say whether a config is of a text part that `text_class` loads out of its wrapper."""
    causal, wrapped = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    parted = (CONFIG_MAPPING[kind] for kind in wrapped if causal.get(kind, wrapped[kind]) != wrapped[kind])
    return any(each.sub_configs.get("text_config") is type(config) for each in parted)


def in_wrapper(text: Any, base: Path) -> Any:
    """Return the model in a folder, with other weights for its text part."""
    whole = AutoModelForImageTextToText.from_pretrained(base, config=read_config(base), dtype="auto", **SAFELY)
    inner = next(module for module in whole.modules() if type(module) is type(text.model))
    inner.load_state_dict(text.model.state_dict(), assign=True)
    head = text.get_output_embeddings().weight
    is_tied = head is text.get_input_embeddings().weight
    whole.get_output_embeddings().weight = whole.get_input_embeddings().weight if is_tied else head
    whole.generation_config = text.generation_config
    return whole.to(text.dtype)


def save_whole(model: Any, folder: Path) -> None:
    """Save a model with a config that says truly whether its head is tied."""
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    model.save_pretrained(folder)


def write_in_wrapper(text_folder: Path, base: Path, destination: Path) -> None:
    """Write a text part's folder again with the rest of its base model."""
    shutil.copytree(text_folder, destination, ignore=shutil.ignore_patterns("model*.safetensors*"))
    text = AutoModelForCausalLM.from_pretrained(text_folder, dtype="auto", **SAFELY)
    save_whole(in_wrapper(text, base), destination)


def describe(folder: Path, source: str, stand_in: Any = None) -> tuple[Any, dict[str, Any]]:
    """Return a model's tokenizer, and those fields of a LockedModel that come from its files.

    A `stand_in` takes the place of a tokenizer that the folder lacks.
    """
    try:
        config = read_config(folder)
        with torch.device("meta"):
            model = text_class(config).from_config(config, trust_remote_code=False)
        tokenizer = stand_in or AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        end_tokens = _end_tokens(folder, config.get_text_config(), tokenizer)
    except Exception as error:
        raise UserError(
            f"Cannot use '{source}' as a causal language model ({first_line(error)[:200]}). "
            "Choose one that transformers loads with AutoModelForCausalLM or AutoModelForImageTextToText, without "
            "remote code."
        ) from error
    is_encoder = any(name.endswith(("MaskedLM", "PreTraining")) for name in config.architectures or [])
    if config.is_encoder_decoder or is_encoder:
        raise UserError(f"'{source}' is not a decoder-only model. Choose a causal language model.")
    if model.main_input_name != "input_ids":
        raise UserError(f"'{source}' cannot run on text alone. Choose a causal language model.")
    if not tokenizer.encode("1", add_special_tokens=False):
        raise UserError(f"'{source}' has no tokenizer. Save one beside the weights with save_pretrained.")
    return tokenizer, sizes_of(model) | {"end_tokens": end_tokens, "has_chat_template": bool(tokenizer.chat_template)}


def sizes_of(model: Any) -> dict[str, Any]:
    """Return those fields of a LockedModel that its config alone decides."""
    config = model.config.get_text_config()
    heads = _first_set(config, "num_attention_heads") or 1
    key_heads = _first_set(config, "num_key_value_heads") or heads
    return {
        "shape": shape_of(model),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "context": _first_set(config, "max_position_embeddings", "max_seq_len"),
        "layers": config.num_hidden_layers,
        "width": config.hidden_size,
        "vocabulary": config.vocab_size,
        "cache_width": 2 * _attention_width(config) * key_heads // heads,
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
