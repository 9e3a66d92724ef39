"""One awkward batch, and the pieces for learning from it."""

import random

import torch

from rlscale.components.core.episode import Episode
from rlscale.components.models.network import Network
from rlscale.components.system.ranks import ONE_RANK
from rlscale.components.training.learner import Learners
from rlscale.components.training.loop import policy_loss
from support import naive_logprobs, tiny_policy

# The first two groups have the same prompt; the second and last have equal rewards.
REWARDS = [[1.0, 0.0, 0.0, 1.0], [1.0] * 4, [0.0, 0.0, 1.0, 0.0], [0.0] * 4]
PROMPTS = [[5, 6, 7, 8], [5, 6, 7, 8], [5, 6], [9, 6, 7, 8, 3, 2, 4]]


def make_groups(sampler=None, temperature=1.0, rewards=REWARDS):
    """Unequal lengths, shared beginnings, and token 0 as both padding and the end."""
    rng, sampler = random.Random(0), sampler or tiny_policy()
    groups = []
    for prompt, earned in zip(PROMPTS, rewards, strict=False):
        completions = [[*rng.choices([7, 8], k=rng.randrange(6)), 0] for _ in earned]
        groups.append(
            [
                Episode(
                    prompt,
                    tokens,
                    logprobs=naive_logprobs(sampler, prompt, tokens, temperature).tolist(),
                    reward=reward,
                )
                for tokens, reward in zip(completions, earned, strict=True)
            ]
        )
    return groups


def make_learners(recipe, architecture="llama", budget=4096, ranks=ONE_RANK, **options):
    def network(seed=0, **more):
        return Network(tiny_policy(architecture, seed=seed), budget, ranks, **options, **more)

    reference = network(seed=1) if recipe.kl else None
    return Learners(recipe, network(), reference, network(critic=True) if recipe.has_critic else None)


def backward(learners, experience):
    return learners.policy.backward(*policy_loss(learners, experience, list(range(len(experience.episodes)))))


def nudged(policy, size=0.03, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in policy.model.parameters():
        parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return policy


def gradient(model):
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return torch.cat([getattr(each, "full_tensor", each.detach)().flatten() for each in gradients])


def assert_same_gradient(ours, theirs, tolerance=1e-4):
    assert gradient(theirs).norm() > 1e-3
    assert (gradient(ours) - gradient(theirs)).norm() < tolerance * gradient(theirs).norm()
