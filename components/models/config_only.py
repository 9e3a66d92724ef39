"""Describing a model whose folder has a config and no weights, which is enough to plan with."""

from pathlib import Path

from rlscale.components.core.arm import LockedModel
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.schema import Model
from rlscale.components.models.locking import store_tokenizer
from rlscale.components.storage.store import Store

CHARACTERS_A_TOKEN = 4
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.*", "*.tiktoken")


def lacks_weights(model: Model) -> bool:
    return model.source.startswith("/") and _has(model, ("config.json",)) and not _has(model, _WEIGHTS)


def has_tokenizer(model: Model) -> bool:
    return _has(model, _TOKENIZERS)


def lock_config(store: Store, model: Model) -> LockedModel:
    """Describe a model that cannot be run. With no tokenizer, prompts are measured by their characters."""
    from rlscale.components.models.loading import describe

    folder = Path(model.source)
    tokenizer, facts = describe(folder, model.source, None if has_tokenizer(model) else _counter_of_characters())
    return LockedModel(
        fingerprint=content_id(["config", model.source]),
        source=model.source,
        revision=None,
        weights=None,
        tokenizer=store_tokenizer(store, tokenizer, folder),
        **facts,
    )


def _has(model: Model, patterns: tuple[str, ...]) -> bool:
    return any(any(Path(model.source).glob(pattern)) for pattern in patterns)


def _counter_of_characters() -> object:
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({"<|end|>": 0, "<|text|>": 1}, "<|text|>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(rf"[\s\S]{{1,{CHARACTERS_A_TOKEN}}}"), "isolated")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
