"""A loaded model, with the precision that it computes in, and its attention over a tree of tokens."""

import inspect
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rlscale.components.core.settings.schema import Precision
from rlscale.components.models.loading import Unread, open_model, read_into

# Where tests show that attention depends only on the mask and the position ids that we pass.
MASK_DRIVEN_MODELS = ("gemma", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3")

_ATTENTION = "rlscale_sdpa"


class Policy:
    def __init__(self, model: Any, precision: Precision = "float32", *, fp32_head: bool = False) -> None:
        # Dropout stays off in training too, or sampler and trainer would be different policies.
        self.model = model.eval()
        self.precision = precision
        self.device: torch.device = next(model.parameters()).device
        self.unread: Unread = {}
        self._arguments = {*inspect.signature(model.forward).parameters, "paths"}
        # transformers renamed this during version 5.
        self.cache_name = "cache" if "cache" in self._arguments else "past_key_values"
        config = model.config
        self.mask_driven = config.model_type in MASK_DRIVEN_MODELS and not getattr(config, "sliding_window", None)
        self.takes_paths = self.mask_driven and config._attn_implementation in ("sdpa", _ATTENTION)
        if self.takes_paths:
            config._attn_implementation = _ATTENTION
        self.head = model.get_output_embeddings()
        self._soft_cap = getattr(config.get_text_config(), "final_logit_softcapping", None)
        if fp32_head:
            self._keep_head_in_float32()

    @classmethod
    def open(cls, folder: Path, precision: Precision, *, fp32_head: bool = False) -> Self:
        """Open a model whose weights are read only when `to` or a Network places it.

        They are always float32; bfloat16 applies only to the arithmetic.
        """
        model, unread = open_model(folder)
        policy = cls(model, precision, fp32_head=fp32_head)
        policy.unread = unread
        return policy

    def to(self, device: torch.device) -> Self:
        read_into(self.model, self.unread, device)
        self.device = device
        return self

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")

    def forward(self, tokens: torch.Tensor, **options: Any) -> Any:
        """Run the model, leaving out any option that its architecture does not take."""
        return self.model(tokens, **{name: value for name, value in options.items() if name in self._arguments})

    def hidden_states(self, tokens: torch.Tensor, **options: Any) -> torch.Tensor:
        """Return the input of the output head, without computing any logits."""
        captured = []

        def capture(_: Any, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            captured.append(inputs[0])
            return (inputs[0][:, :0],)

        with self.head.register_forward_pre_hook(capture):
            self.forward(tokens, **options)
        return captured[0]

    def logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Apply the output head. The result is the model's logits only if `has_plain_head` is true."""
        logits: torch.Tensor = self.head(hidden_states)
        return torch.tanh(logits / self._soft_cap) * self._soft_cap if self._soft_cap else logits

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, device=self.device)

    def padded(self, sequences: list[list[int]], *, left: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Return padded token ids and their mask, which comes from lengths since the pad id may be an end token."""
        width = max(map(len, sequences))
        fill = [[0] * (width - len(sequence)) for sequence in sequences]
        rows = [pad + row if left else row + pad for row, pad in zip(sequences, fill, strict=True)]
        lengths = self.tensor([len(sequence) for sequence in sequences])
        mask = (torch.arange(width, device=self.device) < lengths[:, None]).long()
        return self.tensor(rows), mask.flip(1) if left else mask

    @cached_property
    def has_plain_head(self) -> bool:
        """Try whether the head alone gives the logits; some architectures scale or mask them afterwards."""
        seen: list[torch.Tensor] = []
        with torch.no_grad(), self.autocast():
            with self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
                expected = self.forward(self.tensor([[5, 6]]), use_cache=False).logits
            return len(seen) == 1 and torch.equal(self.logits(seen[0]).float(), expected.float())

    def _keep_head_in_float32(self) -> None:
        plain = self.head.forward

        def forward(hidden_states: torch.Tensor) -> Any:
            with torch.autocast(hidden_states.device.type, enabled=False):
                return plain(hidden_states.float())

        self.head.forward = forward


def shared_length(first: list[int], second: list[int]) -> int:
    """Count the tokens that two sequences have in common at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass(frozen=True)
class Paths:
    """The sequences that make up a tree of tokens."""

    nodes: torch.Tensor
    """[sequence, position]: the tree's token at each place. Padding comes last, where causal attention never looks."""
    places: torch.Tensor
    """[token]: one place in the flattened `nodes` that holds each of the tree's tokens."""


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    paths: Paths | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Attend along each path if there are any, and otherwise as transformers does.

    Paths need no mask, so the fused kernels apply and memory grows only with length.
    """
    if paths:
        query, key, value = (_along(paths, each.to(value.dtype)) for each in (query, key, value))
        attention_mask = None
    # CUDA's one fused kernel for float32 does not take grouped heads.
    if attention_mask is None and value.is_cuda and value.dtype == torch.float32 and query.shape[2] == key.shape[2]:
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
        module = None
    output, _ = sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return (output.flatten(0, 1).index_select(0, paths.places)[None] if paths else output), None


def _along(paths: Paths, tree: torch.Tensor) -> torch.Tensor:
    """Lay [1, head, token, size] out as [sequence, head, position, size]."""
    by_token = tree[0].transpose(0, 1).index_select(0, paths.nodes.flatten())
    return torch.unflatten(by_token, 0, paths.nodes.shape).transpose(1, 2)


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
