"""Losses, as pure functions of tensors."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from rlscale.components.core.errors import UserError, first_line
from rlscale.components.core.plugins import load_plugin
from rlscale.components.core.settings.recipe import Recipe

# Keeps a stale token's ratio finite; every clip and cap acts long before it.
_LARGEST_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Tokens:
    """Scored tokens end to end; every tensor is [token]."""

    logprobs: torch.Tensor
    old_logprobs: torch.Tensor
    advantages: torch.Tensor
    episode: torch.Tensor
    """Which episode each token belongs to, counted from 0."""

    @property
    def log_ratio(self) -> torch.Tensor:
        return (self.logprobs - self.old_logprobs).clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)


Objective = Callable[[Tokens, Recipe], tuple[torch.Tensor, torch.Tensor]]
"""Returns each token's term, which is to be maximised, and whether it was clipped."""


def _surrogate(ratio: torch.Tensor, tokens: Tokens, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    plain = ratio * tokens.advantages
    clipped = ratio.clamp(1 - recipe.clip_low, 1 + recipe.clip_high) * tokens.advantages
    return torch.where(clipped < plain, clipped, plain), clipped < plain


def clip(tokens: Tokens, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    return _surrogate(tokens.log_ratio.exp(), tokens, recipe)


def sequence_clip(tokens: Tokens, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = tokens.episode.bincount()
    mean = tokens.logprobs.new_zeros(len(lengths)).index_add(0, tokens.episode, tokens.log_ratio) / lengths
    return _surrogate(mean.exp()[tokens.episode], tokens, recipe)


def cispo(tokens: Tokens, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    ratio = tokens.log_ratio.detach().exp()
    return ratio.clamp(max=recipe.ratio_cap) * tokens.advantages * tokens.logprobs, ratio > recipe.ratio_cap


def reinforce(tokens: Tokens, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    return tokens.advantages * tokens.logprobs, torch.zeros_like(tokens.episode, dtype=torch.bool)


def find_objective(name: str) -> Objective:
    known: dict[str, Objective] = {each.__name__: each for each in (clip, sequence_clip, cispo, reinforce)}
    if name in known:
        return known[name]
    function = load_plugin(name).function

    def checked(tokens: Tokens, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
        try:
            return function(tokens, recipe).view(tokens.logprobs.shape), reinforce(tokens, recipe)[1]
        except Exception as error:
            raise UserError(
                f"The objective {name} failed ({first_line(error)}). It must map (tokens, recipe) to a term a token."
            ) from error

    return checked


def token_weights(recipe: Recipe, lengths: Sequence[int], groups: Sequence[int]) -> list[float]:
    """Return, for each episode of an update, the share of the loss that one of its tokens has.

    The shares are fixed before the update is cut up, so that micro-batches and ranks simply add.
    """
    episodes, tokens = len(lengths), sum(lengths)
    in_group: Counter[int] = Counter()
    for length, group in zip(lengths, groups, strict=True):
        in_group[group] += length
    match recipe.normaliser:
        case "sample":
            return [1 / (length * episodes) for length in lengths]
        case "prompt":
            return [1 / (in_group[group] * len(in_group)) for group in groups]
    same_for_all = {"token": tokens, "constant": recipe.max_new_tokens * episodes, "sequence": episodes}
    return [1 / same_for_all[recipe.normaliser]] * episodes


def k3(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """Estimate the KL divergence to the reference, in a way that is never negative."""
    gap = (reference_logprobs - logprobs).clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    return gap.expm1() - gap


def value_errors(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, most_change: float
) -> torch.Tensor:
    """Return PPO's clipped value loss for each token."""
    clipped = old_values + (values - old_values).clamp(-most_change, most_change)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2
