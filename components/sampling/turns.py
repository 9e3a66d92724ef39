"""The built-in sampler for episodes of many turns, which join and leave its batch as their tools answer.

Which episodes share a pass is then a matter of timing, and must not change a single bit of any. So every pass has
the same shape, an episode always has the same row, and each row attends to its own keys in a call of its own.
"""

import random
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch.nn.functional import scaled_dot_product_attention

from rlscale.components.core.episode import FinishReason
from rlscale.components.core.errors import RlscaleError
from rlscale.components.models.policy import Policy
from rlscale.components.sampling.decoding import Decoder, PlainDecoder, attending_with, draw, truncated
from rlscale.components.sampling.sampler import Request, Sample

_TOKENS_READ_AT_ONCE = 512
_ROOM = 128
_PROMPTS_KEPT = 16
_IDLE_SECONDS = 0.05


class EpisodeDecoder(Protocol):
    rows: int

    def read(self, episode: int, tokens: list[int]) -> None:
        """Take in all but the last of an episode's tokens. Those that it has already seen are not computed again."""

    def step(self, sequences: dict[int, list[int]]) -> torch.Tensor:
        """Feed the last token of some episodes, and return logits for every row. Episode n has row n % rows."""

    def forget(self, episode: int) -> None: ...


@dataclass
class _Cache:
    """One episode's keys and values, as a tensor [2, head, token, size] for each layer."""

    layers: dict[int, torch.Tensor] = field(default_factory=dict)
    length: int = 0

    def copy(self) -> "_Cache":
        return _Cache({layer: each.clone() for layer, each in self.layers.items()}, self.length)

    def append(self, layer: int, new: torch.Tensor) -> torch.Tensor:
        """Store a layer's next keys and values, and return all that it has."""
        kept, end = self.layers.get(layer), self.length + new.shape[2]
        if kept is None or kept.shape[2] < end:
            larger = new.new_empty(*new.shape[:2], (end + end // 4) // _ROOM * _ROOM + _ROOM, new.shape[3])
            if kept is not None:
                larger[:, :, : self.length] = kept[:, :, : self.length]
            kept = self.layers[layer] = larger
        kept[:, :, self.length : end] = new
        return kept[:, :, :end].float()


class RowDecoder:
    """Keeps a cache for each episode, and runs many in one pass. It suits only mask-driven models."""

    def __init__(self, policy: Policy, rows: int) -> None:
        self._policy, self.rows = policy, rows
        self._caches: dict[int, _Cache] = {}
        self._prompts: OrderedDict[tuple[int, ...], _Cache] = OrderedDict()
        self._in_pass: dict[int, _Cache] = {}

    def read(self, episode: int, tokens: list[int]) -> None:
        if episode in self._caches:
            self._read(self._caches[episode], tokens)
            return
        if (prompt := tuple(tokens)) not in self._prompts:
            self._read(self._prompts.setdefault(prompt, _Cache()), tokens)
            if len(self._prompts) > _PROMPTS_KEPT:
                self._prompts.popitem(last=False)
        self._caches[episode] = self._prompts[prompt].copy()

    def step(self, sequences: dict[int, list[int]]) -> torch.Tensor:
        tokens, positions = [[0]] * self.rows, [[0]] * self.rows
        for episode, sequence in sequences.items():
            tokens[episode % self.rows], positions[episode % self.rows] = sequence[-1:], [len(sequence) - 1]
        return self._pass({episode % self.rows: self._caches[episode] for episode in sequences}, tokens, positions)

    def forget(self, episode: int) -> None:
        self._caches.pop(episode, None)

    def attend(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        rows, heads, count, size = query.shape
        new = torch.stack([key.to(value.dtype), value], dim=1)
        # The query heads that share a key head are taken as more queries, so that no key is copied.
        grouped = query.reshape(rows, 1, key.shape[1], -1, size)
        output, visible = torch.zeros_like(grouped), None
        for row, cache in self._in_pass.items():
            kept = cache.append(layer, new[row])
            if count > 1:
                places = torch.arange(kept.shape[2], device=query.device)
                visible = (places <= places[-count:, None]).repeat(heads // key.shape[1], 1)
            output[row] = scaled_dot_product_attention(grouped[row], kept[:1], kept[1:], visible, scale=1.0)
        return output.reshape(rows, heads, count, size).transpose(1, 2).to(value.dtype)

    def _read(self, cache: _Cache, tokens: list[int]) -> None:
        for start in range(cache.length, len(tokens) - 1, _TOKENS_READ_AT_ONCE):
            end = min(start + _TOKENS_READ_AT_ONCE, len(tokens) - 1)
            self._pass({0: cache}, [tokens[start:end]], [list(range(start, end))])

    def _pass(self, caches: dict[int, _Cache], tokens: list[list[int]], positions: list[list[int]]) -> torch.Tensor:
        policy, self._in_pass = self._policy, caches
        # A mask with four dimensions keeps transformers from building one.
        options = {"attention_mask": policy.tensor([[[[0.0]]]]), "use_cache": False, "logits_to_keep": 1}
        with attending_with(policy, self):
            output = policy.forward(policy.tensor(tokens), position_ids=policy.tensor(positions), **options)
        for cache in caches.values():
            cache.length += len(tokens[0])
        logits: torch.Tensor = output.logits[:, -1]
        return logits


class LoneDecoder:
    """Runs one episode at a time, with the model's own cache: slow, but right for any architecture."""

    rows = 1

    def __init__(self, policy: Policy, kind: Callable[[Policy], Decoder]) -> None:
        self._policy, self._kind = policy, kind
        self._begun: dict[int, tuple[Decoder, int]] = {}

    def read(self, episode: int, tokens: list[int]) -> None:
        """Do nothing, since `step` catches up."""

    def step(self, sequences: dict[int, list[int]]) -> torch.Tensor:
        [(episode, tokens)] = sequences.items()
        if episode in self._begun and self._kind is not PlainDecoder:
            decoder, seen = self._begun[episode]
            # A token at a time, since recurrent layers take no more on top of a cache.
            for token in tokens[seen:]:
                logits = decoder.extend([0], [token])
        else:
            logits = (decoder := self._kind(self._policy)).start([tokens])
        self._begun[episode] = decoder, len(tokens)
        return logits

    def forget(self, episode: int) -> None:
        self._begun.pop(episode, None)


@dataclass
class _OpenTurn:
    request: Request
    max_new_tokens: int
    sequence: list[int]
    uniforms: random.Random
    logprobs: list[float] = field(default_factory=list)
    result: Future[Sample] = field(default_factory=Future)


class TorchTurns:
    def __init__(self, decoder: EpisodeDecoder, end_tokens: Collection[int], temperature: float, version: int) -> None:
        self._decoder, self._end_tokens, self._temperature, self._version = decoder, end_tokens, temperature, version
        self._changed = threading.Condition()
        self._open: dict[int, _OpenTurn] = {}
        self._ended: list[int] = []
        self._is_closed = False

    def sample(self, episode: int, request: Request, max_new_tokens: int) -> Sample:
        turn = _OpenTurn(request, max_new_tokens, list(request.prompt), random.Random(request.seeds[0]))
        with self._changed:
            if self._is_closed:
                raise RlscaleError("Sampling was stopped.")
            self._open[episode] = turn
            self._changed.notify()
        return turn.result.result()

    def forget(self, episode: int) -> None:
        with self._changed:
            self._ended.append(episode)
            self._changed.notify()

    def work(self) -> None:
        decoder = self._decoder
        with self._changed:
            self._changed.wait_for(lambda: self._open or self._ended, _IDLE_SECONDS)
            while self._ended:
                decoder.forget(self._ended.pop())
            # Of the episodes that have one row, the first to ask goes first.
            first = {episode % decoder.rows: episode for episode in reversed(self._open)}
            turns = {episode: self._open[episode] for episode in first.values()}
        for episode, turn in turns.items():
            if not turn.logprobs:
                decoder.read(episode, turn.sequence)
        if turns:
            self._extend(turns)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            while self._open:
                self._open.popitem()[1].result.set_exception(RlscaleError("Sampling was stopped."))

    def _extend(self, turns: dict[int, _OpenTurn]) -> None:
        rows, temperature = self._decoder.rows, self._temperature
        logits = self._decoder.step({episode: turn.sequence for episode, turn in turns.items()})
        [(top_p, top_k)] = {(turn.request.top_p, turn.request.top_k) for turn in turns.values()}
        if temperature and (top_p < 1 or top_k):
            logits = truncated(logits, temperature, top_p, top_k)
        uniforms = {episode % rows: turn.uniforms.random() for episode, turn in turns.items()}
        tokens, logprobs = draw(logits, list(range(rows)), [uniforms.get(row, 0.0) for row in range(rows)], temperature)
        for episode, turn in turns.items():
            turn.sequence.append(token := tokens[episode % rows])
            turn.logprobs.append(logprobs[episode % rows])
            if token in self._end_tokens or len(turn.logprobs) == turn.max_new_tokens:
                reason: FinishReason = "stop" if token in self._end_tokens else "length"
                with self._changed:
                    del self._open[episode]
                sampled = turn.sequence[len(turn.request.prompt) :]
                turn.result.set_result(Sample(sampled, turn.logprobs, reason, self._version))
