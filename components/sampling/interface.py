"""What the trainer and the evaluator ask of any sampling engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seeds: list[int]
    """One for each sample wanted. A sample's randomness comes from its seed alone."""


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    """The end token is included, so that stopping is trained too."""
    logprobs: list[float]
    """After temperature. Forced tokens have none."""
    finish_reason: Literal["stop", "length"]
    weights_version: int
    forced: tuple[int, int] = (0, 0)
    """The span of tokens that were put in for the model."""

    @property
    def text_tokens(self) -> list[int]:
        return self.tokens[:-1] if self.finish_reason == "stop" else self.tokens


OnSample = Callable[[int, int, Sample], None]
"""Called as soon as a sample ends, with its request's position and its own."""


class Sampler(Protocol):
    def sample(
        self, requests: Sequence[Request], *, max_new_tokens: int, temperature: float, on_sample: OnSample | None = None
    ) -> list[list[Sample]]:
        """One list of samples for each request. Temperature 0 is greedy."""
