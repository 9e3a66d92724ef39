"""Log-probabilities of completions. Logits exist only for scored tokens, and only a chunk at a time."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from rlscale.components.core.episode import Episode
from rlscale.components.core.settings.hardware import LONGEST_MASKED, MOST_MASKED_TOKENS, MOST_UNFOLDED
from rlscale.components.models.policy import Paths, Policy, shared_length


@dataclass
class MicroBatch:
    indices: list[int]
    """Where its episodes lie in the whole batch. It is empty if the rank only keeps in step with the others."""
    episodes: list[Episode]
    packed: bool
    tokens: int
    """How many tokens the model runs on."""

    @property
    def lengths(self) -> list[int]:
        return [len(episode.scored) for episode in self.episodes]


def micro_batches(policy: Policy, episodes: Sequence[Episode], budget: int, ranks: int = 1) -> list[MicroBatch]:
    """Cut episodes into batches of at most `budget` tokens.

    Ranks wait for each other at every pass, so several get batches of even size, as many as fill whole rounds.
    """
    inputs = [episode.inputs for episode in episodes]
    # Packing repays itself only if several sequences fit.
    packed = policy.mask_driven and 2 * max(map(len, inputs), default=0) <= budget
    order = sorted(range(len(inputs)), key=lambda index: inputs[index] if packed else [len(inputs[index])])
    shared = [shared_length(inputs[a], inputs[b]) for a, b in zip(order[:1] + order, order, strict=False)]

    def cut(most: int) -> list[MicroBatch]:
        batches: list[MicroBatch] = []
        longest = 0
        for index, common in zip(order, shared, strict=True):
            length = len(inputs[index])
            if batches:
                last, longest = batches[-1], max(longest, length)
                unfolded = longest * (len(last.indices) + 1)
                tokens = last.tokens + length - common if packed else unfolded
                if tokens <= most and (unfolded <= MOST_UNFOLDED * budget or _suits_a_mask(tokens, longest, unfolded)):
                    last.indices.append(index)
                    last.episodes.append(episodes[index])
                    last.tokens = tokens
                    continue
            batches.append(MicroBatch([index], [episodes[index]], packed, length))
            longest = length
        return batches

    if ranks == 1:
        return cut(budget)
    count = math.ceil(len(cut(budget)) / ranks) * ranks
    return cut(bisect_left(range(budget), True, key=lambda most: len(cut(most)) <= count))


def _suits_a_mask(tokens: int, longest: int, unfolded: int) -> bool:
    """Say whether a pack is small, and its sequences are short or share so much that a mask is less work."""
    return tokens <= MOST_MASKED_TOKENS and (longest <= LONGEST_MASKED or tokens**2 <= unfolded * longest)


Layout = tuple[torch.Tensor, dict[str, Any], list[int]]
"""The model's input, its other arguments, and the place in the flattened input that predicts each scored token."""


def completion_logprobs(policy: Policy, batch: MicroBatch, temperature: float, logits_per_chunk: int) -> torch.Tensor:
    """Return the log-probability of each scored token, with the batch's episodes end to end."""
    targets = policy.tensor([episode.completion[position] for episode in batch.episodes for position in episode.scored])

    def pick(logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        scaled = logits.float() if temperature == 1 else logits.float() / temperature
        return torch.log_softmax(scaled, dim=-1)[rows, tokens]

    def from_states(states: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        with policy.autocast():
            return pick(policy.logits(states), rows, tokens)

    if not policy.has_plain_head:
        tokens, options, predictors = (_packed if batch.packed else _padded)(policy, batch.episodes)
        with policy.autocast():
            logits = policy.forward(tokens, **options).logits
        return pick(logits.flatten(0, 1), policy.tensor(predictors), targets)
    states, rows = completion_states(policy, batch)
    size = max(1, logits_per_chunk // policy.head.out_features)
    if len(states) <= size:
        return from_states(states, rows.to(policy.device), targets)
    # Sorted out on the host, so that the device is never asked and kept waiting.
    order = (rows // size).argsort(stable=True)
    counts = (rows // size).bincount().tolist()
    within, wanted = (rows[order] % size).to(policy.device), targets[order.to(policy.device)]
    # Computed again in the backward pass, or every chunk's logits would be kept until then.
    parts = [
        checkpoint(from_states, *chunk, use_reentrant=False)
        for chunk in zip(states.split(size), within.split(counts), wanted.split(counts), strict=True)
    ]
    return torch.cat(parts)[order.argsort().to(policy.device)]


def completion_states(policy: Policy, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the hidden states [row, width], and on the host, for each scored token, the row that predicts it."""
    tokens, options, predictors = (_packed if batch.packed else _padded)(policy, batch.episodes)
    needed, rows = torch.tensor(predictors).unique(return_inverse=True)
    needed = needed.to(policy.device)
    with policy.autocast():
        return policy.hidden_states(tokens, **options).flatten(0, 1)[needed], rows


def _padded(policy: Policy, episodes: list[Episode]) -> Layout:
    tokens, mask = policy.padded([episode.inputs for episode in episodes], left=False)
    predictors = [
        number * tokens.shape[1] + len(episode.prompt) - 1 + position
        for number, episode in enumerate(episodes)
        for position in episode.scored
    ]
    # Padding comes last, where causal attention never sees it. With no mask, the fastest kernels apply.
    return tokens, {"attention_mask": None if policy.mask_driven else mask, "use_cache": False}, predictors


def _packed(policy: Policy, episodes: list[Episode]) -> Layout:
    """Lay episodes out as one tree of tokens, in which equal beginnings are computed once.

    Sorted sequences list the tree depth first, so a node's descendants are the nodes up to its entry in `ends`.
    """
    tokens: list[int] = []
    positions: list[int] = []
    ends: dict[int, int] = {}
    path: list[int] = []
    paths: list[list[int]] = []
    previous: list[int] = []
    predictors: list[int] = []
    for episode in episodes:
        inputs = episode.inputs
        shared = shared_length(previous, inputs)
        path = path[:shared] + list(range(len(tokens), len(tokens) + len(inputs) - shared))
        tokens += inputs[shared:]
        positions += range(shared, len(inputs))
        ends.update(dict.fromkeys(path, len(tokens)))
        predictors += [path[len(episode.prompt) - 1 + position] for position in episode.scored]
        previous = inputs
        paths.append(path)
    options: dict[str, Any] = {"position_ids": policy.tensor([positions]), "use_cache": False}
    longest = max(map(len, paths))
    if _suits_a_mask(len(tokens), longest, longest * len(paths)) or not policy.takes_paths:
        node = torch.arange(len(tokens), device=policy.device)
        visible = (node[None, :] <= node[:, None]) & (node[:, None] < policy.tensor(list(ends.values()))[None, :])
        options["attention_mask"] = torch.where(visible, 0.0, -torch.inf)[None, None]
    else:
        places = {node: row * longest + column for row, path in enumerate(paths) for column, node in enumerate(path)}
        options["paths"] = Paths(policy.padded(paths, left=False)[0], policy.tensor(list(places.values())))
        # A mask with four dimensions keeps transformers from building one.
        options["attention_mask"] = policy.tensor([[[[0.0]]]])
    return policy.tensor([tokens]), options, predictors
