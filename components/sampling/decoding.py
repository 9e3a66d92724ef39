"""Next-token logits for a batch of sequences that grow, split and end."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from rlscale.components.models.policy import Policy, shared_length


class Decoder(Protocol):
    def start(self, prompts: list[list[int]]) -> torch.Tensor:
        """Logits [row, vocabulary] for each prompt's next token."""

    def extend(self, parents: list[int], tokens: list[int]) -> torch.Tensor:
        """Replace the rows: new row i is old row parents[i] followed by tokens[i]."""


class CachedDecoder:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def start(self, prompts: list[list[int]]) -> torch.Tensor:
        self.cache: Any = None
        self.mask = self._policy.tensor([[]]).long()
        common = 0
        if self._policy.mask_driven and len(prompts) > 1:
            common = min(shared_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
        if common:
            self._feed(*self._policy.padded([prompts[0][:common]], left=True))
        self._select([0] * len(prompts))
        return self._feed(*self._policy.padded([prompt[common:] for prompt in prompts], left=True))

    def extend(self, parents: list[int], tokens: list[int]) -> torch.Tensor:
        if parents != list(range(len(self.mask))):
            self._select(parents)
        column = self._policy.tensor(tokens)[:, None]
        return self._feed(column, torch.ones_like(column))

    def _select(self, rows: list[int]) -> None:
        index = self._policy.tensor(rows)
        self.mask = self.mask[index]
        if self.cache is not None:
            self.cache.reorder_cache(index)

    def _feed(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        self.mask = torch.cat([self.mask, mask], dim=1)
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._policy.forward(
            tokens,
            attention_mask=self.mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._policy.cache_name: self.cache},
        )
        self.cache = output[self._policy.cache_name]
        logits: torch.Tensor = output.logits[:, -1]
        return logits


class PlainDecoder:
    """Runs whole sequences again for each token: slow, but right for any architecture."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def start(self, prompts: list[list[int]]) -> torch.Tensor:
        self._rows = prompts
        tokens, mask = self._policy.padded(prompts, left=False)
        logits: torch.Tensor = self._policy.forward(tokens, attention_mask=mask, use_cache=False).logits
        return logits[torch.arange(len(prompts)), mask.sum(1) - 1]

    def extend(self, parents: list[int], tokens: list[int]) -> torch.Tensor:
        return self.start([[*self._rows[row], token] for row, token in zip(parents, tokens, strict=True)])


@torch.no_grad()
def is_faithful(kind: Callable[[Policy], Decoder], policy: Policy) -> bool:
    """Whether a fast path gives the plain path's logits on this model, padding and splits included."""

    def logits(decoder: Decoder) -> torch.Tensor:
        first = decoder.start([[5, 6, 7, 8, 9, 10], [5, 11]])
        return torch.cat([first, decoder.extend([1, 0, 1], [12, 13, 14]), decoder.extend([2, 1], [15, 16])])

    plain = logits(PlainDecoder(policy))
    try:
        cached = logits(kind(policy))
    except Exception:
        # Some architectures keep their state in other ways, and each fails here differently.
        return False
    return bool((cached - plain).abs().max() <= 1e-3 * plain.std(dim=1).mean())
