"""Losses, as pure functions of tensors."""

from dataclasses import dataclass

import torch

from rlscale.components.config.schema import Recipe


@dataclass(frozen=True)
class Tokens:
    """Completion tokens end to end; every tensor is [token]."""

    logprobs: torch.Tensor
    old_logprobs: torch.Tensor
    reference_logprobs: torch.Tensor | None
    advantages: torch.Tensor
    weights: torch.Tensor
    """Each token's share of the whole update, so that micro-batches simply add up."""


def grpo_loss(tokens: Tokens, recipe: Recipe) -> tuple[torch.Tensor, dict[str, float]]:
    """The clipped surrogate plus the k3 estimate of KL to the reference. The metrics add up like the loss."""
    ratio = (tokens.logprobs - tokens.old_logprobs).exp()
    plain = ratio * tokens.advantages
    clipped = ratio.clamp(1 - recipe.clip_low, 1 + recipe.clip_high) * tokens.advantages
    loss = -(torch.where(clipped < plain, clipped, plain) * tokens.weights).sum()
    metrics = {"clipped_share": float(((clipped < plain) * tokens.weights).sum())}
    if tokens.reference_logprobs is not None:
        gap = tokens.reference_logprobs - tokens.logprobs
        kl = ((gap.expm1() - gap) * tokens.weights).sum()
        loss = loss + recipe.kl * kl
        metrics["kl"] = kl.item()
    return loss, {**metrics, "loss": loss.item()}
