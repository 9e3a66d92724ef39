"""An episode: one attempt at one problem, as tokens with a mask and a reward."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Episode:
    """An episode grows only by appending tokens, so its text is never tokenised a second time."""

    prompt: list[int]
    completion: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    """Whether the model chose each token of the completion. Only those are trained on; by default all are."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's log-probability of each token that the model chose."""
    reward: float = 0.0
    finish_reason: FinishReason = "length"
    weights_version: int = 0
    """The number of steps that the weights had been trained for when the episode began."""

    def __post_init__(self) -> None:
        if not self.mask:
            object.__setattr__(self, "mask", [True] * len(self.completion))

    def with_sampled(self, tokens: list[int], logprobs: list[float], finish_reason: FinishReason) -> Self:
        """Append a turn that the model chose."""
        mask, logprobs = self.mask + [True] * len(tokens), self.logprobs + logprobs
        return replace(
            self, completion=self.completion + tokens, mask=mask, logprobs=logprobs, finish_reason=finish_reason
        )

    def with_forced(self, tokens: list[int]) -> Self:
        """Append tokens that the model reads but did not choose."""
        return replace(self, completion=self.completion + tokens, mask=self.mask + [False] * len(tokens))

    @cached_property
    def inputs(self) -> list[int]:
        """The tokens that a forward pass reads, which are all but the last."""
        return self.prompt + self.completion[:-1]

    @cached_property
    def scored(self) -> list[int]:
        """The positions in the completion that the mask keeps."""
        return [position for position, chosen in enumerate(self.mask) if chosen]

    @property
    def text_tokens(self) -> list[int]:
        """The completion without its end token."""
        return self.completion[:-1] if self.finish_reason == "stop" else self.completion


GroupLengths = tuple[int, Sequence[int]]
"""A prompt's length and the lengths of its completions."""


def lengths_of(group: Sequence[Episode]) -> GroupLengths:
    return len(group[0].prompt), [len(episode.completion) for episode in group]
