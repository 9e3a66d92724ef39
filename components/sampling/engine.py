"""Keeping a sampler's weights those of the trainer."""

from collections.abc import Callable
from typing import Protocol

import torch

from rlscale.components.models.policy import Policy
from rlscale.components.models.weights import unsharded
from rlscale.components.sampling.builtin import TorchSampler
from rlscale.components.sampling.interface import Sampler
from rlscale.components.training.network import Network


class Engine(Protocol):
    is_remote: bool
    """If so the leader alone samples, and can do so while the team trains."""
    own_devices: int

    @property
    def sampler(self) -> Sampler: ...

    def sync(self, version: int) -> float | None:
        """Every rank calls this after an update. Returns the measured gap in log-probability, if there can be one."""


class BuiltinEngine:
    """One rank samples from the weights that it trains. Several each keep a whole copy, and share out the prompts."""

    is_remote = False
    own_devices = 0

    def __init__(
        self, network: Network, load_copy: Callable[[], Policy], end_tokens: list[int], batch_size: int
    ) -> None:
        self._trained = network.policy
        self._policy = network.policy if network.team.size == 1 else load_copy().to(network.team.device)
        self.sampler = TorchSampler(self._policy, end_tokens, batch_size)

    @torch.no_grad()
    def sync(self, version: int) -> float | None:
        self.sampler.weights_version = version
        if self._policy is not self._trained:
            for ours, theirs in zip(self._policy.model.parameters(), self._trained.model.parameters(), strict=True):
                if theirs.requires_grad:
                    ours.copy_(unsharded(theirs))
        return None
