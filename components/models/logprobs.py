"""Log-probabilities of completions. Logits exist only for scored tokens, and only a chunk at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from rlscale.components.core.episode import Episode
from rlscale.components.core.settings.hardware import LOGITS_PER_CHUNK
from rlscale.components.models.policy import Policy, shared_length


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


def micro_batches(
    policy: Policy, episodes: Sequence[Episode], budget: int, most_unshared: int | None = None
) -> list[MicroBatch]:
    """Cut episodes into batches of at most `budget` tokens.

    `most_unshared` caps a batch's tokens before equal beginnings are shared, which spreads few episodes over ranks.
    """
    inputs = [episode.inputs for episode in episodes]
    # A pack needs a dense mask, which repays itself only if several sequences fit.
    packed = policy.mask_driven and 2 * max(map(len, inputs), default=0) <= budget
    order = sorted(range(len(inputs)), key=lambda index: inputs[index] if packed else [len(inputs[index])])
    batches: list[MicroBatch] = []
    unshared = 0
    for index in order:
        length = len(inputs[index])
        if batches and (most_unshared is None or unshared < most_unshared):
            last = batches[-1]
            if packed:
                tokens = last.tokens + length - shared_length(inputs[last.indices[-1]], inputs[index])
            else:
                tokens = length * (len(last.indices) + 1)
            if tokens <= budget:
                last.indices.append(index)
                last.episodes.append(episodes[index])
                last.tokens, unshared = tokens, unshared + length
                continue
        batches.append(MicroBatch([index], [episodes[index]], packed, length))
        unshared = length
    return batches


Layout = tuple[torch.Tensor, dict[str, Any], list[int]]
"""The model's input, its other arguments, and the place in the flattened input that predicts each scored token."""


def completion_logprobs(policy: Policy, batch: MicroBatch, temperature: float) -> torch.Tensor:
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
    size = max(1, LOGITS_PER_CHUNK // policy.head.out_features)
    if len(states) <= size:
        return from_states(states, rows, targets)
    logprobs = torch.zeros(len(targets), device=policy.device)
    for number, chunk in enumerate(states.split(size)):
        [within] = (rows // size == number).nonzero(as_tuple=True)
        # Computed again in the backward pass, or every chunk's logits would be kept until then.
        part = checkpoint(from_states, chunk, rows[within] % size, targets[within], use_reentrant=False)
        logprobs = logprobs.index_put((within,), part)
    return logprobs


def completion_states(policy: Policy, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the hidden states [row, width], and for each scored token the row that predicts it."""
    tokens, options, predictors = (_packed if batch.packed else _padded)(policy, batch.episodes)
    with policy.autocast():
        states = policy.hidden_states(tokens, **options).flatten(0, 1)
    needed, rows = policy.tensor(predictors).unique(return_inverse=True)
    return states[needed], rows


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
    node = torch.arange(len(tokens), device=policy.device)
    visible = (node[None, :] <= node[:, None]) & (node[:, None] < policy.tensor(list(ends.values()))[None, :])
    options = {
        "attention_mask": torch.where(visible, 0.0, -torch.inf)[None, None],
        "position_ids": policy.tensor([positions]),
        "use_cache": False,
    }
    return policy.tensor([tokens]), options, predictors
