"""Networks with their optimizers, and what they know of each token of a batch before they learn from it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from rlscale.components.core.episode import Episode
from rlscale.components.core.errors import ArmStopped
from rlscale.components.core.plugins import is_plugin
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.models.logprobs import MicroBatch
from rlscale.components.models.network import Network
from rlscale.components.models.weights import State, unsharded
from rlscale.components.training.advantages import Advantage, find_advantage, of_groups
from rlscale.components.training.objectives import find_objective, token_weights, value_errors

Loss = Callable[[torch.Tensor, MicroBatch], tuple[torch.Tensor, dict[str, torch.Tensor]]]
"""Maps a micro-batch's scores to its share of the loss and of the metrics, which stay on the device."""
PerToken = list[torch.Tensor]
"""A tensor for each episode, with a number for each token that its mask keeps."""


class Learner:
    def __init__(self, network: Network, recipe: Recipe) -> None:
        self.network = network
        self._recipe = recipe
        self.parameters = {name: each for name, each in network.root.named_parameters() if each.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self.parameters.values(), recipe.lr, eps=recipe.adam_epsilon, weight_decay=recipe.weight_decay, fused=True
        )

    def backward(self, episodes: Sequence[Episode], loss_of: Loss, *, may_give_way: bool = False) -> dict[str, float]:
        """Leave on the parameters the gradient of the loss over all ranks."""
        ranks = self.network.ranks

        def run(batches: list[MicroBatch]) -> list[dict[str, float]]:
            self._optimizer.zero_grad()
            measured = []
            for batch in batches:
                if may_give_way:
                    ranks.give_way()
                self.network.expect_backward(is_last=batch is batches[-1])
                scores = self.network.score(batch, self._recipe.temperature)
                loss, metrics = loss_of(scores, batch) if batch.indices else (0 * scores.sum(), {})
                # FSDP averages over ranks, while each rank's loss is already its share of the whole.
                (loss * ranks.size).backward()
                measured.append({name: each.detach() for name, each in (metrics | {"loss": loss}).items()})
            return [
                {name: each.item() for name, each in metrics.items()} | {"tokens_run": batch.tokens}
                for metrics, batch in zip(measured, batches, strict=True)
            ]

        mine = self.network.within_memory(episodes, run)
        for parameter in self.parameters.values():
            # Adam moves on a zero gradient but skips a missing one, and skipping work must change nothing.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        totals = defaultdict(float, loss=0.0, tokens_run=0.0)
        for metrics in (each for share in ranks.gather(mine) for each in share):
            for name, value in metrics.items():
                totals[name] += value
        return dict(totals)

    def update(
        self, episodes: Sequence[Episode], loss_of: Loss, lr: float, *, may_give_way: bool = False
    ) -> dict[str, float]:
        """Take one step of the optimizer. With `may_give_way`, preemption ends it early and changes no weight."""
        metrics = self.backward(episodes, loss_of, may_give_way=may_give_way)
        parameters = list(self.parameters.values())
        norm = unsharded(torch.nn.utils.clip_grad_norm_(parameters, self._recipe.max_grad_norm)).item()
        if not (math.isfinite(metrics["loss"]) and math.isfinite(norm)):
            raise ArmStopped("the loss or its gradient is not finite")
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return {**metrics, "grad_norm": norm}

    def state(self, *, with_weights: bool) -> State:
        """Return the optimizer's live tensors, which saving reads and loading writes into."""
        state: State = {}
        for name, parameter in self.parameters.items():
            moments = self._optimizer.state[parameter]
            if not moments:
                moments["step"] = torch.zeros((), device=parameter.device)
                moments |= {kind: torch.zeros_like(parameter) for kind in ("exp_avg", "exp_avg_sq")}
            state |= {f"{name}/{kind}": each.view(1) if kind == "step" else each for kind, each in moments.items()}
            if with_weights:
                state[f"{name}/weight"] = parameter.detach()
        return state


class Learners:
    """The networks that a recipe needs, with its objective and its advantage function."""

    def __init__(self, recipe: Recipe, policy: Network, reference: Network | None, critic: Network | None) -> None:
        self.recipe, self.reference = recipe, reference
        self.policy = Learner(policy, recipe)
        self.critic = Learner(critic, recipe) if critic else None
        self.objective = find_objective(recipe.objective)
        # With the built-in objectives alone, an episode with no advantage has no gradient, and can be skipped.
        self.needs_every_episode = bool(reference and recipe.kl_in == "loss") or is_plugin(recipe.objective)

    def advantages(self, rewards: Sequence[torch.Tensor]) -> torch.Tensor:
        """Map each group's rewards to all the episodes' advantages, for a recipe that has no critic."""
        return of_groups(self._advantage, rewards, self.recipe.samples_per_prompt)

    @cached_property
    def _advantage(self) -> Advantage:
        return find_advantage(self.recipe.advantage)

    def old_logprobs(self, episodes: list[Episode], rewards: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """Return the log-probabilities that ratios are measured from, or None if the current ones will do."""
        old = [torch.tensor(episode.logprobs) for episode in episodes]
        if not self.recipe.scores_old_policy:
            return old if self.recipe.old_policy == "sampler" else None
        needed = list(range(len(episodes)))
        if not (self.critic or self.reference or self.needs_every_episode):
            needed = self.advantages(rewards).nonzero().flatten().tolist()
        scores = self.policy.network.score_all(
            [episodes[index] for index in needed], self.recipe.temperature, may_give_way=True
        )
        for index, logprobs in zip(needed, scores, strict=True):
            old[index] = logprobs
        return old

    def reset_optimizers(self) -> None:
        for learner in filter(None, (self.policy, self.critic)):
            for tensor in learner.state(with_weights=False).values():
                tensor.zero_()

    def state(self) -> State:
        """Return every tensor that resuming needs beside the policy's weights."""
        state = {f"policy/{name}": each for name, each in self.policy.state(with_weights=False).items()}
        critic = self.critic.state(with_weights=True) if self.critic else {}
        return state | {f"critic/{name}": each for name, each in critic.items()}


@dataclass(frozen=True)
class Experience:
    episodes: list[Episode]
    """Group after group."""
    groups: list[int]
    """The number of each episode's group."""
    advantages: PerToken
    old_logprobs: PerToken | None
    """None if the batch has only one update, whose old log-probabilities are its current ones."""
    reference_logprobs: PerToken | None
    values: PerToken = field(default_factory=list)
    returns: PerToken = field(default_factory=list)

    def token_weights(self, recipe: Recipe, chosen: list[int]) -> dict[int, float]:
        """Return, for each episode of an update, the share of the loss that one of its tokens has."""
        lengths = [len(self.episodes[index].scored) for index in chosen]
        weights = token_weights(recipe, lengths, [self.groups[index] for index in chosen])
        return dict(zip(chosen, weights, strict=True))


class TokenLayout:
    """Lays numbers out as a micro-batch's tokens are, given where its episodes lie in the whole batch."""

    def __init__(self, indices: list[int], batch: MicroBatch, device: torch.device) -> None:
        self._indices, self._batch, self._device = indices, batch, device
        self.episode = torch.repeat_interleave(torch.tensor(batch.lengths)).to(device)

    def joined(self, per_token: PerToken) -> torch.Tensor:
        return torch.cat([per_token[index] for index in self._indices]).to(self._device)

    def repeated(self, per_episode: dict[int, float]) -> torch.Tensor:
        return torch.tensor([per_episode[index] for index in self._indices], device=self._device)[self.episode]

    def sampler_logprobs(self) -> torch.Tensor:
        logprobs = [each for episode in self._batch.episodes for each in episode.logprobs]
        return torch.tensor(logprobs, device=self._device)


def value_loss(recipe: Recipe, experience: Experience, chosen: list[int]) -> tuple[list[Episode], Loss]:
    """Return the chosen episodes, and the critic's loss on any micro-batch of them."""
    weights = experience.token_weights(recipe, chosen)

    def loss_of(values: torch.Tensor, batch: MicroBatch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        layout = TokenLayout([chosen[position] for position in batch.indices], batch, values.device)
        old, returns = layout.joined(experience.values), layout.joined(experience.returns)
        return (value_errors(values, old, returns, recipe.critic.clip) * layout.repeated(weights)).sum(), {}

    return [experience.episodes[index] for index in chosen], loss_of
