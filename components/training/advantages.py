"""How much better each sample did than its baseline."""

import torch

_SPREAD_GUARD = 1e-6


def group_normalised(rewards: torch.Tensor) -> torch.Tensor:
    """GRPO's advantage, [group, sample] in and out: the reward less its group's mean, over its sample deviation."""
    centred = rewards - rewards.mean(dim=1, keepdim=True)
    advantages = centred / (rewards.std(dim=1, keepdim=True) + _SPREAD_GUARD)
    # Rounding must not turn a group of equal rewards into a signal.
    return advantages * (rewards != rewards[:, :1]).any(dim=1, keepdim=True)
