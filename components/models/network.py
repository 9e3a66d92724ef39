"""A model as the trainer sees it. Sharding and recomputation are applied to it from outside."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from rlscale.components.core.episode import Episode
from rlscale.components.core.errors import OutOfMemory, is_out_of_memory
from rlscale.components.core.settings.hardware import logits_per_chunk
from rlscale.components.models.loading import read_into
from rlscale.components.models.logprobs import MicroBatch, completion_logprobs, completion_states, micro_batches
from rlscale.components.models.policy import Policy
from rlscale.components.system.ranks import ONE_RANK, Ranks

T = TypeVar("T")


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
        reduces_once: bool = False,
    ) -> None:
        """With `reduces_once`, each rank keeps whole gradients until an update's last micro-batch."""
        self.policy = policy
        self.ranks = ranks
        self.token_budget = token_budget
        self.logits_per_chunk = logits_per_chunk(ranks.gpu_bytes)
        self._reduces_once = reduces_once
        self.root = _Root(policy.model, _value_head(policy) if critic else None)
        names = policy.model._no_split_modules or ()
        layers = [module for module in policy.model.modules() if type(module).__name__ in names]
        if recompute:
            for layer in layers:
                layer.forward = partial(_recomputed, layer.forward)
        if ranks.size > 1:
            _shard(self.root, layers, policy, ranks)
        else:
            read_into(self.root, policy.unread, ranks.device)
        policy.device = ranks.device
        # The ranks read at their own pace, and a pass must not begin with a long wait.
        ranks.wait_for_all()
        self._has_tried_head = critic

    def share_of(self, episodes: Sequence[Episode]) -> list[MicroBatch]:
        """Return this rank's micro-batches. All ranks get equally many, because each pass is a collective."""
        size = self.ranks.size
        batches = micro_batches(self.policy, episodes, self.token_budget, size)
        if size == 1:
            return batches
        batches.sort(key=lambda batch: -batch.tokens)
        batches += [MicroBatch([], [Episode([0], [0])], packed=False, tokens=1)] * (-len(batches) % size)
        # Each round is dealt from the other end, so that no rank always gets its largest.
        rounds = [batches[start : start + size] for start in range(0, len(batches), size)]
        return [each[:: (-1) ** number][self.ranks.rank] for number, each in enumerate(rounds)]

    def expect_backward(self, *, is_last: bool) -> None:
        """Say whether the next backward pass ends an update, and so must leave gradients summed over the ranks."""
        if self.ranks.size > 1 and self._reduces_once:
            self.root.set_requires_gradient_sync(is_last)  # type: ignore[operator]

    def score(self, batch: MicroBatch, temperature: float) -> torch.Tensor:
        """Score a micro-batch's tokens, with its episodes end to end."""

        def work() -> torch.Tensor:
            if self.root.value_head is None:
                return completion_logprobs(self.policy, batch, temperature, self.logits_per_chunk)
            states, rows = completion_states(self.policy, batch)
            values: torch.Tensor = self.root.value_head(states.float())[rows, 0]
            return values

        if not self._has_tried_head:
            # This takes a pass of its own, in which all ranks join.
            with torch.no_grad():
                self.root(lambda: torch.tensor(self.policy.has_plain_head))
            self._has_tried_head = True
        scores: torch.Tensor = self.root(work)
        return scores

    def within_memory(self, episodes: Sequence[Episode], run: Callable[[list[MicroBatch]], T]) -> T:
        """Run this rank's micro-batches, and again at half their size whenever memory runs out."""
        while True:
            batches = self.share_of(episodes)
            try:
                return run(batches)
            except RuntimeError as error:
                if not is_out_of_memory(str(error)) or all(len(batch.episodes) == 1 for batch in batches):
                    raise
                half = max(batch.tokens for batch in batches if len(batch.episodes) > 1) // 2
                # The other ranks are left inside a collective, so all must be started again.
                if self.ranks.size > 1:
                    raise OutOfMemory(half) from error
                self.token_budget = half

    @torch.no_grad()
    def score_all(
        self, episodes: Sequence[Episode], temperature: float, *, may_give_way: bool = False
    ) -> list[torch.Tensor]:
        """Score whole episodes without a gradient. Every rank gets a tensor for each, on its CPU."""

        def run(batches: list[MicroBatch]) -> dict[int, list[float]]:
            found: dict[int, list[float]] = {}
            for batch in batches:
                if may_give_way:
                    self.ranks.give_way()
                parts = self.score(batch, temperature).cpu().split(batch.lengths)
                found |= {index: part.tolist() for index, part in zip(batch.indices, parts, strict=False)}
            return found

        try:
            found = self.within_memory(episodes, run)
        finally:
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

    # The model is sharded empty, and each rank then reads its own rows of each parameter.
    values = {name: policy.unread.get(each, each.data) for name, each in root.named_parameters()}
    policy.unread.clear()
    for parameter in root.parameters():
        empty = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(empty, parameter.requires_grad))
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    # Layers travel in the precision they compute in. The root, with the head, and all gradients stay in float32.
    dtype = torch.bfloat16 if policy.precision == "bfloat16" else None
    mixed = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in layers:
        fully_shard(layer, mesh=mesh, mp_policy=mixed)
    fully_shard(root, mesh=mesh)
    # Unlike `to_empty`, this keeps the buffers.
    root._apply(  # type: ignore[no-untyped-call]
        lambda each: torch.zeros_like(each, device=ranks.device) if each.is_meta else each.to(ranks.device)
    )
    with torch.no_grad():
        for name, sharded in root.named_parameters():
            rows = math.ceil(len(sharded) / ranks.size)
            sharded.to_local().copy_(values[name][ranks.rank * rows : (ranks.rank + 1) * rows])  # type: ignore[attr-defined]
