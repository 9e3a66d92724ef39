"""A model as the trainer sees it. Sharding and recomputation are applied to it from outside."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from rlscale.components.core.episode import Episode
from rlscale.components.models.logprobs import MicroBatch, completion_logprobs, completion_states, micro_batches
from rlscale.components.models.policy import Policy
from rlscale.components.system.ranks import ONE_RANK, Ranks


class _Root(torch.nn.Module):
    """FSDP gathers the embeddings and the head for a call of its root, so the chunked head runs inside one."""

    def __init__(self, model: torch.nn.Module, value_head: torch.nn.Linear | None) -> None:
        super().__init__()
        self.model = model
        self.value_head = value_head

    def forward(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        return work()


class Network:
    """Gives a number for each scored token: its log-probability, or as a critic the value of the state before it."""

    def __init__(
        self,
        policy: Policy,
        token_budget: int,
        ranks: Ranks = ONE_RANK,
        *,
        recompute: bool = False,
        critic: bool = False,
    ) -> None:
        self.policy = policy
        self.ranks = ranks
        self._token_budget = token_budget
        self.root = _Root(policy.model, _value_head(policy) if critic else None)
        names = policy.model._no_split_modules or ()
        layers = [module for module in policy.model.modules() if type(module).__name__ in names]
        for layer in layers if recompute else ():
            layer.forward = partial(_recomputed, layer.forward)
        if ranks.size > 1:
            _shard(self.root, layers, policy, ranks)
        else:
            self.root.to(ranks.device)
        policy.device = ranks.device

    def share_of(self, episodes: Sequence[Episode]) -> list[MicroBatch]:
        """Return this rank's micro-batches. All ranks get equally many, because each pass is a collective."""
        size = self.ranks.size
        even_share = -(-sum(len(episode.inputs) for episode in episodes) // size)
        batches = micro_batches(self.policy, episodes, self._token_budget, even_share if size > 1 else None)
        batches += [MicroBatch([], [Episode([0], [0])], packed=False, tokens=1)] * (-len(batches) % size)
        return batches[self.ranks.rank :: size]

    def score(self, batch: MicroBatch, temperature: float) -> torch.Tensor:
        """Score a micro-batch's tokens, with its episodes end to end."""

        def work() -> torch.Tensor:
            if self.root.value_head is None:
                return completion_logprobs(self.policy, batch, temperature)
            states, rows = completion_states(self.policy, batch)
            values: torch.Tensor = self.root.value_head(states.float())[rows, 0]
            return values

        scores: torch.Tensor = self.root(work)
        return scores

    @torch.no_grad()
    def score_all(self, episodes: Sequence[Episode], temperature: float) -> list[torch.Tensor]:
        """Score whole episodes without a gradient. Every rank gets a tensor for each, on its CPU."""
        found: dict[int, list[float]] = {}
        for batch in self.share_of(episodes):
            parts = self.score(batch, temperature).cpu().split(batch.lengths)
            found |= {index: part.tolist() for index, part in zip(batch.indices, parts, strict=False)}
        if self.ranks.size > 1:
            self.root.reshard()  # type: ignore[operator]
        everything = {index: scores for share in self.ranks.gather(found) for index, scores in share.items()}
        return [torch.tensor(everything[index]) for index in range(len(episodes))]


def _value_head(policy: Policy) -> torch.nn.Linear:
    if policy.head.weight is not policy.model.get_input_embeddings().weight:
        policy.head.requires_grad_(False)
    head = torch.nn.Linear(policy.head.in_features, 1)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    return head


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)


def _shard(root: _Root, layers: list[torch.nn.Module], policy: Policy, ranks: Ranks) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    # Layers travel in the precision they compute in. The root, with the head, and all gradients stay in float32.
    dtype = torch.bfloat16 if policy.precision == "bfloat16" else None
    mixed = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in layers:
        fully_shard(layer, mesh=mesh, mp_policy=mixed)
    fully_shard(root, mesh=mesh)
