"""Log-probabilities of completions, in micro-batches that fit a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rlscale.components.models.policy import Policy, shared_length


@dataclass(frozen=True)
class Episode:
    prompt: list[int]
    completion: list[int]

    @property
    def inputs(self) -> list[int]:
        """The last token is predicted but never read."""
        return self.prompt + self.completion[:-1]


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]
    packed: bool
    tokens: int
    """How many tokens the model runs on."""


def micro_batches(policy: Policy, episodes: Sequence[Episode], budget: int) -> list[MicroBatch]:
    inputs = [episode.inputs for episode in episodes]
    # A pack needs a dense mask, which repays itself only if several sequences fit.
    packed = policy.mask_driven and 2 * max(map(len, inputs), default=0) <= budget
    order = sorted(range(len(inputs)), key=lambda index: inputs[index] if packed else [len(inputs[index])])
    batches: list[MicroBatch] = []
    for index in order:
        length = len(inputs[index])
        if batches:
            last = batches[-1]
            if packed:
                tokens = last.tokens + length - shared_length(inputs[last.indices[-1]], inputs[index])
            else:
                tokens = length * (len(last.indices) + 1)
            if tokens <= budget:
                batches[-1] = MicroBatch([*last.indices, index], packed, tokens)
                continue
        batches.append(MicroBatch([index], packed, length))
    return batches


def completion_logprobs(
    policy: Policy, episodes: Sequence[Episode], batch: MicroBatch, temperature: float
) -> torch.Tensor:
    """[token]: the batch's completions end to end, in the order of its indices."""
    chosen = [episodes[index] for index in batch.indices]
    with policy.autocast():
        logits, rows = (_packed_logits if batch.packed else _padded_logits)(policy, chosen)
    targets = policy.tensor([token for episode in chosen for token in episode.completion])
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    return torch.log_softmax(scaled, dim=-1)[rows, targets]


def _padded_logits(policy: Policy, episodes: list[Episode]) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits [row, vocabulary], and the row that predicts each completion token."""
    tokens, mask = policy.padded([episode.inputs for episode in episodes], left=False)
    width = tokens.shape[1]
    needed = width - min(len(episode.prompt) for episode in episodes) + 1
    logits = policy.forward(tokens, attention_mask=mask, use_cache=False, logits_to_keep=needed).logits
    kept = logits.shape[1]
    rows = [
        number * kept + position - (width - kept)
        for number, episode in enumerate(episodes)
        for position in range(len(episode.prompt) - 1, len(episode.inputs))
    ]
    return logits.flatten(0, 1), policy.tensor(rows)


def _packed_logits(policy: Policy, episodes: list[Episode]) -> tuple[torch.Tensor, torch.Tensor]:
    """The same from one tree of tokens, in which equal beginnings are computed once.

    Sorted sequences list the tree depth first, so a node's descendants are the nodes up to its `end`.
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
        predictors += path[len(episode.prompt) - 1 :]
        previous = inputs
    node = torch.arange(len(tokens), device=policy.device)
    visible = (node[None, :] <= node[:, None]) & (node[:, None] < policy.tensor(list(ends.values()))[None, :])
    scored, rows = policy.tensor(predictors).unique(return_inverse=True)
    output = policy.forward(
        policy.tensor([tokens]),
        attention_mask=torch.where(visible, 0.0, -torch.inf)[None, None],
        position_ids=policy.tensor([positions]),
        use_cache=False,
        logits_to_keep=scored,
    )
    return output.logits[0], rows
