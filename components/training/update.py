"""Turning a batch of rewarded episodes into new weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from rlscale.components.config.recipe import Recipe
from rlscale.components.models.weights import State
from rlscale.components.plugins import is_plugin
from rlscale.components.training.advantages import find_advantage, generalised_advantages
from rlscale.components.training.batches import Rollout
from rlscale.components.training.episodes import Episode, MicroBatch
from rlscale.components.training.learner import Learner, Loss
from rlscale.components.training.network import Network
from rlscale.components.training.objectives import Tokens, find_objective, k3, token_weights, value_errors

PerToken = list[torch.Tensor]


@dataclass(frozen=True)
class Experience:
    """A batch as it stood before the first update. Each list has an entry for each episode."""

    episodes: list[Episode]
    groups: list[int]
    advantages: PerToken
    sampler_logprobs: PerToken
    old_logprobs: PerToken | None
    """None if the batch has one update, whose old log-probabilities are its current ones."""
    reference_logprobs: PerToken | None
    values: PerToken
    returns: PerToken


class Updater:
    def __init__(self, recipe: Recipe, policy: Network, reference: Network | None, critic: Network | None) -> None:
        self._recipe = recipe
        self._reference = reference
        self._objective = find_objective(recipe.objective)
        self._advantage = None if critic else find_advantage(recipe.advantage)
        self.policy = Learner(policy, recipe)
        self.critic = Learner(critic, recipe) if critic else None

    def learn(self, rollouts: Sequence[Rollout], lr: float) -> dict[str, float]:
        """`tokens_run` is a total; the other metrics are means over the updates."""
        if not rollouts:
            return {"tokens_run": 0}
        recipe, experience = self._recipe, self.experience(rollouts)
        splits = np.array_split(np.arange(len(rollouts)), min(recipe.updates_per_batch, len(rollouts)))
        size = recipe.samples_per_prompt
        updates = []
        for groups in splits * recipe.epochs:
            chosen = list(range(groups[0] * size, (groups[-1] + 1) * size))
            updates.append(self.policy.update(*self.policy_loss(experience, chosen), lr))
            if self.critic:
                critic_lr = lr * (recipe.critic.lr or recipe.lr) / recipe.lr
                updates[-1]["value_loss"] = self.critic.update(*self.value_loss(experience, chosen), critic_lr)["loss"]
        names = {name for update in updates for name in update}
        metrics = {name: fmean(update.get(name, 0.0) for update in updates) for name in sorted(names)}
        if compared := metrics.pop("tokens_compared", 0):
            metrics["sampler_gap"] /= compared
        return metrics | {"tokens_run": sum(update["tokens_run"] for update in updates)}

    def experience(self, rollouts: Sequence[Rollout]) -> Experience:
        recipe = self._recipe
        samples = [(rollout.prompt, sample) for rollout in rollouts for sample in rollout.samples]
        episodes = [Episode(prompt, sample.tokens, sample.forced) for prompt, sample in samples]
        sampled = [torch.tensor(sample.logprobs) for _, sample in samples]
        rewards = torch.tensor([rollout.rewards for rollout in rollouts])
        if rewards.shape[1] != recipe.samples_per_prompt:
            raise ValueError(f"a group has {rewards.shape[1]} samples, not {recipe.samples_per_prompt}")
        reference = self._reference.score_all(episodes, recipe.temperature) if self._reference else None
        old = sampled if recipe.old_policy == "sampler" else None
        if recipe.scores_old_policy:
            # An episode that teaches nothing needs no old log-probabilities either.
            silent = self._silent(self._advantage(rewards).flatten()) if self._advantage and not reference else set()
            needed = [index for index in range(len(episodes)) if index not in silent]
            scores = self.policy.network.score_all([episodes[index] for index in needed], recipe.temperature)
            found = dict(zip(needed, scores, strict=True))
            old = [found.get(index, each) for index, each in enumerate(sampled)]
        penalties = [torch.zeros_like(each) for each in sampled]
        if reference and old and recipe.kl_in == "reward":
            penalties = [recipe.kl * (ours - theirs) for ours, theirs in zip(old, reference, strict=True)]
        values: PerToken = []
        returns: PerToken = []
        if self._advantage:
            totals = self._advantage(rewards - torch.stack([each.sum() for each in penalties]).view_as(rewards))
            advantages = [total.expand(len(each)) for total, each in zip(totals.flatten(), sampled, strict=True)]
        else:
            assert self.critic
            values = self.critic.network.score_all(episodes, recipe.temperature)
            by_token = [
                torch.cat([-p[:-1], reward - p[-1:]]) for reward, p in zip(rewards.flatten(), penalties, strict=True)
            ]
            advantages, returns = generalised_advantages(by_token, values, recipe.critic)
        groups = [number for number, rollout in enumerate(rollouts) for _ in rollout.samples]
        return Experience(episodes, groups, advantages, sampled, old, reference, values, returns)

    def policy_loss(self, experience: Experience, chosen: list[int]) -> tuple[list[Episode], Loss]:
        recipe, weights = self._recipe, self._weights(experience, chosen)
        silent = self._silent(torch.stack([experience.advantages[index].abs().max() for index in chosen]))
        useful = [index for position, index in enumerate(chosen) if position not in silent]

        def loss_of(logprobs: torch.Tensor, batch: MicroBatch) -> tuple[torch.Tensor, dict[str, float]]:
            members = _Members([useful[position] for position in batch.indices], batch, logprobs.device)
            old = members.joined(experience.old_logprobs) if experience.old_logprobs else logprobs.detach()
            sampled, weight = members.joined(experience.sampler_logprobs), members.repeated(weights)
            terms, clipped = self._objective(
                Tokens(logprobs, old, members.joined(experience.advantages), members.episode), recipe
            )
            trainers = old if recipe.old_policy == "trainer" else logprobs.detach()
            metrics = {
                "clipped_share": (clipped * weight).sum().item(),
                "sampler_gap": (trainers - sampled).abs().sum().item(),
                "tokens_compared": len(logprobs),
            }
            if recipe.importance_cap:
                # For each token: over a whole sequence, small gaps would compound past any cap.
                importance = (old - sampled).exp()
                terms = terms * importance.clamp(max=recipe.importance_cap)
                metrics["importance_capped_share"] = ((importance > recipe.importance_cap) * weight).sum().item()
            if experience.reference_logprobs:
                divergence = k3(logprobs, members.joined(experience.reference_logprobs))
                terms = terms - recipe.kl * divergence if recipe.kl_in == "loss" else terms
                metrics["kl"] = (divergence * weight).sum().item()
            return -(terms * weight).sum(), metrics

        return [experience.episodes[index] for index in useful], loss_of

    def value_loss(self, experience: Experience, chosen: list[int]) -> tuple[list[Episode], Loss]:
        weights = self._weights(experience, chosen)

        def loss_of(values: torch.Tensor, batch: MicroBatch) -> tuple[torch.Tensor, dict[str, float]]:
            members = _Members([chosen[position] for position in batch.indices], batch, values.device)
            old, returns = members.joined(experience.values), members.joined(experience.returns)
            return (value_errors(values, old, returns, self._recipe.critic.clip) * members.repeated(weights)).sum(), {}

        return [experience.episodes[index] for index in chosen], loss_of

    def state(self) -> State:
        """All that resuming needs beside the policy's weights."""
        state = {f"policy/{name}": each for name, each in self.policy.state(with_weights=False).items()}
        critic = self.critic.state(with_weights=True) if self.critic else {}
        return state | {f"critic/{name}": each for name, each in critic.items()}

    def _weights(self, experience: Experience, chosen: list[int]) -> dict[int, float]:
        lengths = [len(experience.episodes[index].scored) for index in chosen]
        weights = token_weights(self._recipe, lengths, [experience.groups[index] for index in chosen])
        return dict(zip(chosen, weights, strict=True))

    def _silent(self, advantages: torch.Tensor) -> set[int]:
        """The positions that give no gradient, and so can skip their passes."""
        if (self._reference and self._recipe.kl_in == "loss") or is_plugin(self._recipe.objective):
            return set()
        return set((advantages == 0).nonzero().flatten().tolist())


class _Members:
    """Lays what is known of each episode out like one micro-batch's tokens."""

    def __init__(self, indices: list[int], batch: MicroBatch, device: torch.device) -> None:
        self._indices = indices
        self._device = device
        self.episode = torch.repeat_interleave(torch.tensor(batch.lengths)).to(device)

    def joined(self, per_token: PerToken) -> torch.Tensor:
        return torch.cat([per_token[index] for index in self._indices]).to(self._device)

    def repeated(self, per_episode: dict[int, float]) -> torch.Tensor:
        return torch.tensor([per_episode[index] for index in self._indices], device=self._device)[self.episode]
