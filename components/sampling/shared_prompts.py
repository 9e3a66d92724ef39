"""Decoding with one copy of each prompt's keys and values, and room set aside for each row's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface

from rlscale.components.models.policy import Policy
from rlscale.components.sampling.decoding import CachedDecoder

_NAME = "rlscale_shared_prompts"
_FIRST_ROOM = 32
_active: ContextVar["SharedDecoder"] = ContextVar("rlscale_decoder")


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[torch.Tensor, None]:
    return _active.get().attend(module.layer_idx, query * scaling, key, value), None


AttentionInterface.register(_NAME, _attention)


class SharedDecoder:
    """For mask-driven models. A row keeps its slot as it grows, so nothing is copied until rows split or end."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def start(self, prompts: list[list[int]]) -> torch.Tensor:
        reader = CachedDecoder(self._policy)
        logits = reader.start(prompts)
        dtype = reader.cache.layers[0].values.dtype
        self._prompts = [(layer.keys.to(dtype), layer.values) for layer in reader.cache.layers]
        self._padding = torch.where(reader.mask.bool(), 0.0, -torch.inf).to(dtype)[:, None, None]
        self._prompt_lengths = reader.mask.sum(1)
        _, heads, _, size = self._prompts[0][1].shape
        self._own = self._padding.new_empty(len(self._prompts), 2, len(prompts), heads, _FIRST_ROOM, size)
        self._length = 0
        self._slot_of_row = list(range(len(prompts)))
        self._prompt_of_slot = list(range(len(prompts)))
        self._arrange()
        return logits

    def extend(self, parents: list[int], tokens: list[int]) -> torch.Tensor:
        self._make_room(len(parents))
        self._reseat([self._slot_of_row[parent] for parent in parents])
        slots = self._policy.tensor(self._slot_of_row)
        column = torch.empty_like(slots).index_put_((slots,), self._policy.tensor(tokens))[:, None]
        positions = (self._prompt_lengths[self._prompt] + self._length)[:, None]
        self._length += 1
        # A mask with four dimensions keeps transformers from building one.
        unused = self._padding[:1, :, :, :1]
        with self._as_attention():
            output = self._policy.forward(column, position_ids=positions, attention_mask=unused, use_cache=False)
        logits: torch.Tensor = output.logits[:, -1]
        return logits if self._slot_of_row == sorted(self._slot_of_row) else logits[slots]

    def attend(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        rows, heads = len(query), key.shape[1]
        own_keys, own_values = self._own[layer, :, :rows, :, : self._length]
        own_keys[:, :, -1:], own_values[:, :, -1:] = key, value
        prompt_keys, prompt_values = self._prompts[layer]
        query = query.to(own_keys.dtype).reshape(rows, heads, -1, query.shape[-1])
        on_prompt = self._by_row(self._by_prompt(query) @ prompt_keys.mT + self._padding)
        weights = torch.cat([on_prompt, query @ own_keys.mT], dim=-1).float().softmax(-1).to(query.dtype)
        to_prompt, to_own = weights.split([on_prompt.shape[-1], self._length], dim=-1)
        output: torch.Tensor = self._by_row(self._by_prompt(to_prompt) @ prompt_values) + to_own @ own_values
        return output.reshape(rows, 1, -1, query.shape[-1])

    def _by_prompt(self, per_row: torch.Tensor) -> torch.Tensor:
        """[row, head, query, n] to [prompt, head, seat x query, n]. Empty seats repeat row 0, and are never read."""
        return per_row[self._seats].transpose(1, 2).flatten(2, 3)

    def _by_row(self, per_prompt: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(per_prompt, 2, (self._seats.shape[1], -1))[self._prompt, :, self._seat]

    def _make_room(self, rows: int) -> None:
        layers, _, slots, heads, room, size = self._own.shape
        if rows > slots or self._length == room:
            shape = (
                max(slots, rows + rows // 4 * (rows > slots)),
                heads,
                room + max(_FIRST_ROOM, room // 4) * (self._length == room),
                size,
            )
            larger = self._own.new_empty(layers, 2, *shape)
            larger[:, :, :slots, :, : self._length] = self._own[..., : self._length, :]
            self._own = larger

    def _reseat(self, sources: list[int]) -> None:
        """The rows take the first slots, each staying in its parent's where it can."""
        stays = {source: row for row, source in reversed(list(enumerate(sources))) if source < len(sources)}
        free = iter(sorted(set(range(len(sources))) - stays.keys()))
        self._slot_of_row = [source if stays.get(source) == row else next(free) for row, source in enumerate(sources)]
        moves = [(slot, source) for slot, source in zip(self._slot_of_row, sources, strict=True) if slot != source]
        if moves and self._length:
            to, origin = self._policy.tensor(moves).T
            self._own[:, :, to, :, : self._length] = self._own[:, :, origin, :, : self._length]
        if moves or len(sources) != len(self._prompt_of_slot):
            self._prompt_of_slot = [
                self._prompt_of_slot[source] for _, source in sorted(zip(self._slot_of_row, sources, strict=True))
            ]
            self._arrange()

    def _arrange(self) -> None:
        seats: list[list[int]] = [[] for _ in self._prompt_lengths]
        places = []
        for slot, prompt in enumerate(self._prompt_of_slot):
            places.append(len(seats[prompt]))
            seats[prompt].append(slot)
        self._seats = self._policy.padded(seats, left=False)[0]
        self._prompt, self._seat = self._policy.tensor(self._prompt_of_slot), self._policy.tensor(places)

    @contextmanager
    def _as_attention(self) -> Iterator[None]:
        config, token = self._policy.model.config, _active.set(self)
        usual, config._attn_implementation = config._attn_implementation, _NAME
        try:
            yield
        finally:
            config._attn_implementation = usual
            _active.reset(token)
