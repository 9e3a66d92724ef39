"""How long sampling and an update take on GPUs, before any has been timed. docs/planning.md explains the model."""

import math
from dataclasses import dataclass
from typing import Protocol

from rlscale.components.core.ledger import Shape
from rlscale.components.core.settings.gpus import Gpu

DOUBT = 1.58
"""A price goes from this many times less than the model says to this many times more."""
SMALLEST_PUBLISHED_STEP = 120_000
"""In tokens."""
_BYTES_A_NUMBER = 2
_SHARE_OF_THE_PEAK = 0.8
"""Of arithmetic and of bandwidth alike."""
# A server spans enough GPUs for its weights to take the first share of their memory, and with its cache the second.
_SHARE_FOR_WEIGHTS, _SHARE_FOR_A_SERVER = 0.5, 0.75


class Architecture(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def parameters(self) -> int: ...

    @property
    def layers(self) -> int: ...

    @property
    def cache_width(self) -> int: ...


@dataclass(frozen=True)
class Batch:
    samples: int
    prompt: float
    answer: float
    """This and `prompt` are mean lengths, in tokens."""
    longest_answer: int

    @property
    def tokens(self) -> float:
        return self.samples * (self.prompt + self.answer)


@dataclass(frozen=True)
class TimeConstants:
    """benchmarks/step_time.py fits these to published runs."""

    bytes_a_flop: float = 0.0021
    """The memory traffic that comes with a FLOP, which is why a faster GPU reaches less of its peak."""
    expert_power: float = 0.83
    """With experts, a FLOP takes longer by this power of all the weights over those that one token uses."""
    seconds_a_step: float = 35
    """Every step takes this long to grade its samples, to pass them on, and to change from sampling to training."""
    seconds_a_layer: float = 2.1e-4
    """Each layer adds this to each token, however few samples are left."""
    seconds_a_gigabyte: float = 0.019
    """Every device waits this long for each gigabyte of new weights to reach the samplers."""
    wait_when_stale: float = 0.44
    """Where training overlaps sampling, this share of the wait for each token is still paid for."""


@dataclass(frozen=True)
class Machine:
    """One model on some GPUs. Every time is in seconds for which all of them are held."""

    model: Architecture
    gpu: Gpu
    gpus: int
    constants: TimeConstants = TimeConstants()

    def step_seconds(self, batch: Batch, forward_passes: float, *, is_stale: bool) -> float:
        flops = forward_passes * batch.samples * self.model.shape.forward(round(batch.prompt + batch.answer))
        between = self.constants.seconds_a_step + self.constants.seconds_a_gigabyte * self._weight_bytes / 1e9
        return self.sampling_seconds(batch, is_stale=is_stale) + self._seconds_for(flops) + between

    def least_step_seconds(self, batch: Batch, forward_passes: float, *, is_stale: bool) -> float:
        """Return the low end of a step's range. No published run shows that a smaller step takes the fixed time too."""
        unsure = self.constants.seconds_a_step * max(1 - batch.tokens / SMALLEST_PUBLISHED_STEP, 0)
        return (self.step_seconds(batch, forward_passes, is_stale=is_stale) - unsure) / DOUBT

    def sampling_seconds(self, batch: Batch, *, is_stale: bool = False) -> float:
        """Add up the arithmetic, the reading of the cache, and the wait for one token after another."""
        flops = batch.samples * self.model.shape.generation(round(batch.prompt), [round(batch.answer)])
        tokens_read = batch.samples * batch.answer * (batch.prompt + batch.answer / 2)
        cache = tokens_read * self._cache_bytes_a_token / (self.gpus * self._bandwidth)
        wait = self._seconds_a_token(batch) * self._tokens_in_turn(batch)
        if is_stale:
            wait *= self.constants.wait_when_stale
        return self._seconds_for(flops) + cache + wait

    @property
    def gpus_a_server(self) -> int:
        needed = self._weight_bytes / (_SHARE_FOR_WEIGHTS * self.gpu.memory_bytes)
        return int(2 ** max(math.ceil(math.log2(needed)), 0))

    def _seconds_for(self, flops: float) -> float:
        arithmetic = 1 / (_SHARE_OF_THE_PEAK * self.gpu.flops_a_second)
        traffic = self.constants.bytes_a_flop / self.gpu.bytes_a_second
        experts: float = self._share_for_a_token**-self.constants.expert_power
        return flops * (arithmetic + traffic) * experts / self.gpus

    def _seconds_a_token(self, batch: Batch) -> float:
        """Read the weights that any of a server's unfinished samples uses, which without experts is all of them."""
        unfinished = batch.samples * self.gpus_a_server / self.gpus * batch.answer / batch.longest_answer
        used: float = 1 - (1 - self._share_for_a_token) ** max(unfinished, 1)
        weights = used * self._weight_bytes / (self.gpus_a_server * self._bandwidth)
        return weights + self.model.layers * self.constants.seconds_a_layer

    def _tokens_in_turn(self, batch: Batch) -> float:
        """Count the tokens that cannot be made side by side: the longest answer's, and more if the cache fills up."""
        room = self.gpus * (_SHARE_FOR_A_SERVER * self.gpu.memory_bytes - self._weight_bytes / self.gpus_a_server)
        waves = batch.tokens * self._cache_bytes_a_token / room
        return batch.longest_answer + max(waves - 1, 0) * batch.answer

    @property
    def _share_for_a_token(self) -> float:
        return min(self.model.shape.matmul_weights / self.model.parameters, 1)

    @property
    def _weight_bytes(self) -> float:
        return _BYTES_A_NUMBER * self.model.parameters

    @property
    def _cache_bytes_a_token(self) -> float:
        return _BYTES_A_NUMBER * self.model.cache_width

    @property
    def _bandwidth(self) -> float:
        return _SHARE_OF_THE_PEAK * self.gpu.bytes_a_second
