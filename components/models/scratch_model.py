"""A small model made on the spot, for studies that need no download."""

import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from rlscale.components.core.settings.schema import Scratch

_END, _UNKNOWN = "<|end|>", "<|unknown|>"
_HEAD_SIZE = 32
# At the default of 0.02, models this small learn very slowly.
_INITIALIZER_RANGE = 0.1


def character_tokenizer() -> Any:
    symbols = [_END, _UNKNOWN, *string.digits, *string.ascii_letters, *string.punctuation, " ", "\n"]
    tokenizer = Tokenizer(models.WordLevel({symbol: index for index, symbol in enumerate(symbols)}, _UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, unk_token=_UNKNOWN, pad_token=_END)


def write_scratch_model(settings: Scratch, folder: Path) -> None:
    tokenizer = character_tokenizer()
    if settings.thinks:
        tokenizer.add_tokens(["<think>", "</think>"])
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=settings.width,
        intermediate_size=4 * settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.width // _HEAD_SIZE,
        max_position_embeddings=settings.context,
        initializer_range=_INITIALIZER_RANGE,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
