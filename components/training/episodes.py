"""Episodes, and micro-batches of them that fit a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rlscale.components.models.policy import Policy, shared_length


@dataclass(frozen=True)
class Episode:
    prompt: list[int]
    completion: list[int]
    forced: tuple[int, int] = (0, 0)
    """The span of the completion that the model did not choose. It is read, but not scored."""

    @cached_property
    def inputs(self) -> list[int]:
        """The last token is predicted but never read."""
        return self.prompt + self.completion[:-1]

    @cached_property
    def scored(self) -> list[int]:
        """Positions in the completion."""
        return [*range(self.forced[0]), *range(self.forced[1], len(self.completion))]


@dataclass
class MicroBatch:
    indices: list[int]
    """Empty for a batch that only keeps a rank in step with the others."""
    episodes: list[Episode]
    packed: bool
    tokens: int
    """How many tokens the model runs on."""

    @property
    def lengths(self) -> list[int]:
        return [len(episode.scored) for episode in self.episodes]


def padding_batch() -> MicroBatch:
    return MicroBatch([], [Episode([0], [0])], packed=False, tokens=1)


def micro_batches(
    policy: Policy, episodes: Sequence[Episode], budget: int, most_unshared: int | None = None
) -> list[MicroBatch]:
    """`most_unshared` caps a batch's tokens before sharing, to spread a small batch over ranks."""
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
