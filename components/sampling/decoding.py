"""Next-token logits for a batch of sequences that grow, split and end, and drawing tokens from them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from transformers import AttentionInterface

from rlscale.components.core.errors import ArmStopped
from rlscale.components.models.policy import Policy, shared_length

_NAME = "rlscale_shared_prompts"
_FIRST_ROOM = 32
_active: ContextVar["Attending"] = ContextVar("rlscale_decoder")

_BLOCK = 128


class Decoder(Protocol):
    def start(self, prompts: list[list[int]]) -> torch.Tensor:
        """Return the logits [row, vocabulary] of each prompt's next token."""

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
    """Try whether a fast decoder gives the plain one's logits on this model, with padding and with rows that split."""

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


class Attending(Protocol):
    def attend(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Map a layer's scaled queries, and its new keys and values, to its output [row, token, head, size]."""


@contextmanager
def attending_with(policy: Policy, decoder: Attending) -> Iterator[None]:
    """Have a decoder work out the model's attention, from keys and values that it keeps itself."""
    config, token = policy.model.config, _active.set(decoder)
    usual, config._attn_implementation = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation = usual
        _active.reset(token)


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[torch.Tensor, None]:
    with torch.autocast(query.device.type, enabled=False):
        return _active.get().attend(module.layer_idx, query.to(value.dtype).float() * scaling, key, value), None


AttentionInterface.register(_NAME, _attention)


class SharedDecoder:
    """Keeps one copy of each prompt's keys and values, and a slot for each row's own.

    A row keeps its slot as it grows, so nothing is copied until rows split or end. It suits only mask-driven models.
    Attention scores are float32, as in the trainer's kernels: Qwen's reach the hundreds, where bfloat16 steps by one.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def start(self, prompts: list[list[int]]) -> torch.Tensor:
        reader = CachedDecoder(self._policy)
        logits = reader.start(prompts)
        dtype = reader.cache.layers[0].values.dtype
        self._prompts = [(layer.keys.to(dtype).float(), layer.values) for layer in reader.cache.layers]
        self._padding = torch.where(reader.mask.bool(), 0.0, -torch.inf)[:, None, None]
        self._prompt_lengths = reader.mask.sum(1)
        _, heads, _, size = self._prompts[0][1].shape
        self._own = self._padding.new_empty(len(self._prompts), 2, len(prompts), heads, _FIRST_ROOM, size, dtype=dtype)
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
        with attending_with(self._policy, self):
            output = self._policy.forward(column, position_ids=positions, attention_mask=unused, use_cache=False)
        logits: torch.Tensor = output.logits[:, -1]
        return logits if self._slot_of_row == sorted(self._slot_of_row) else logits[slots]

    def attend(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        rows, heads = len(query), key.shape[1]
        own_keys, own_values = self._own[layer, :, :rows, :, : self._length]
        own_keys[:, :, -1:], own_values[:, :, -1:] = key, value
        prompt_keys, prompt_values = self._prompts[layer]
        query = query.reshape(rows, heads, -1, query.shape[-1])
        on_prompt = self._by_row(self._by_prompt(query) @ prompt_keys.mT + self._padding)
        weights = torch.cat([on_prompt, query @ own_keys.float().mT], dim=-1).softmax(-1).to(value.dtype)
        to_prompt, to_own = weights.split([on_prompt.shape[-1], self._length], dim=-1)
        output: torch.Tensor = self._by_row(self._by_prompt(to_prompt) @ prompt_values) + to_own @ own_values
        return output.reshape(rows, 1, -1, query.shape[-1])

    def _by_prompt(self, per_row: torch.Tensor) -> torch.Tensor:
        """Regroup [row, head, query, n] as [prompt, head, seat x query, n]. Empty seats repeat row 0, unread."""
        return per_row[self._seats].transpose(1, 2).flatten(2, 3)

    def _by_row(self, per_prompt: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(per_prompt, 2, (self._seats.shape[1], -1))[self._prompt, :, self._seat]

    def _make_room(self, rows: int) -> None:
        layers, _, slots, heads, room, size = self._own.shape
        if rows > slots or self._length == room:
            more_slots = rows + rows // 4 if rows > slots else slots
            more_room = room + max(_FIRST_ROOM, room // 4) if self._length == room else room
            larger = self._own.new_empty(layers, 2, more_slots, heads, more_room, size)
            larger[:, :, :slots, :, : self._length] = self._own[..., : self._length, :]
            self._own = larger

    def _reseat(self, sources: list[int]) -> None:
        """Move the new rows into the first slots, leaving each in its parent's slot where possible."""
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


def truncated(logits: torch.Tensor, temperature: float, top_p: float, top_k: int) -> torch.Tensor:
    """Keep the `top_k` likeliest tokens of each row, and of those the fewest whose share reaches `top_p`."""
    best, tokens = logits.float().topk(min(top_k or logits.shape[1], logits.shape[1]))
    if top_p < 1:
        chances = torch.softmax(best / temperature, dim=-1)
        best = best.masked_fill(chances.cumsum(-1) - chances >= top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf, dtype=best.dtype).scatter(1, tokens, best)


def draw(
    logits: torch.Tensor, rows: list[int], uniforms: list[float], temperature: float
) -> tuple[list[int], list[float]]:
    """Pick the token at each uniform number's point of its row's distribution. Returns log-probabilities too."""
    chances = torch.softmax(logits.float() if temperature in (0, 1) else logits.float() / temperature, dim=-1)
    # First a block, then a token in it: a running sum over a whole vocabulary costs as much as a layer.
    spare = -chances.shape[1] % _BLOCK
    blocks = (torch.nn.functional.pad(chances, (0, spare)) if spare else chances).unflatten(1, (-1, _BLOCK))
    totals = blocks.sum(-1)
    if not totals.isfinite().all():
        raise ArmStopped("the model's output is not finite")
    index = torch.tensor(rows, device=logits.device)
    if temperature == 0:
        return logits.argmax(-1)[index].tolist(), [0.0] * len(rows)
    block, within = _pick(totals[index], torch.tensor(uniforms, dtype=torch.float64, device=logits.device))
    tokens = block * _BLOCK + _pick(blocks[index, block], within)[0]
    return tokens.tolist(), chances[index, tokens].log().tolist()


def _pick(weights: torch.Tensor, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Find the entry of each row that holds a point of its total weight, and how far into that entry the point lies."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    # Capped so that rounding cannot carry a point past the last entry with any weight.
    target = points.clamp(0, 1 - 1e-12)[:, None] * ends[:, -1:]
    entry = torch.searchsorted(ends, target, right=True)
    return entry[:, 0], (1 - (ends.gather(1, entry) - target) / weights.gather(1, entry))[:, 0]
