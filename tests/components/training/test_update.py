import random
import statistics

import pytest
import torch

from rlscale.components.config.recipe import Recipe
from rlscale.components.errors import ArmStopped
from rlscale.components.models.policy import MASK_DRIVEN_MODELS
from rlscale.components.training.advantages import group_normalised
from rlscale.components.training.logprobs import Episode, micro_batches
from rlscale.components.training.update import Updater
from support import ARCHITECTURES, naive_logprobs, tiny_policy

# The first two groups have the same prompt; the second and last have equal rewards.
REWARDS = [[1.0, 0.0, 0.0, 1.0], [1.0] * 4, [0.0, 0.0, 1.0, 0.0], [0.0] * 4]
PROMPTS = [[5, 6, 7, 8], [5, 6, 7, 8], [5, 6], [9, 6, 7, 8, 3, 2, 4]]


def make_episodes():
    """Unequal lengths, shared beginnings, and token 0 as both padding and the end."""
    rng = random.Random(0)
    completions = [[*rng.choices([7, 8], k=rng.randrange(6)), 0] for _ in range(16)]
    return [Episode(PROMPTS[index // 4], completion) for index, completion in enumerate(completions)]


def naive_grpo(policy, old, reference, recipe, groups):
    """Equation 3 of DeepSeekMath, one token at a time."""
    episodes, objectives = make_episodes(), []
    for group in groups:
        rewards = REWARDS[group]
        for episode, reward in zip(episodes[4 * group : 4 * group + 4], rewards, strict=True):
            advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            now, before, base = (
                naive_logprobs(each, episode.prompt, episode.completion, recipe.temperature).exp()
                for each in (policy, old, reference)
            )
            terms = []
            for p, p_old, p_base in zip(now, before.detach(), base.detach(), strict=True):
                clipped = torch.clamp(p / p_old, 1 - recipe.clip_low, 1 + recipe.clip_high)
                surrogate = min(p / p_old * advantage, clipped * advantage)
                terms.append(surrogate - recipe.kl * (p_base / p - torch.log(p_base / p) - 1))
            objectives.append(sum(terms) / len(terms))
    return -sum(objectives) / len(objectives)


def gradient(policy):
    return torch.cat([p.grad.flatten() for p in policy.model.parameters() if p.grad is not None])


def assert_same(metrics, policy, loss, twin):
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert gradient(twin).norm() > 0.01
    assert (gradient(policy) - gradient(twin)).norm() < 1e-4 * gradient(twin).norm()


def minibatches(updater):
    return updater.minibatches(make_episodes(), group_normalised(torch.tensor(REWARDS)).flatten().tolist())


@pytest.mark.parametrize("budget", [1, 20, 26, 4096])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradient_match_the_naive_version_for_any_split(architecture, budget):
    recipe = Recipe(kl=0, temperature=0.7)
    policy, twin = tiny_policy(architecture), tiny_policy(architecture)
    updater = Updater(policy, None, recipe, budget)
    [batch] = minibatches(updater)
    assert len(batch.episodes) == 8
    assert_same(updater.backward(batch), policy, naive_grpo(twin, twin, twin, recipe, range(4)), twin)


def test_clipping_and_kl_match_the_naive_version_off_policy():
    recipe = Recipe(kl=0.3, updates_per_batch=2, clip_low=0.1, clip_high=0.25)
    policy, twin, old, reference = tiny_policy(), tiny_policy(), tiny_policy(), tiny_policy(seed=1)
    updater = Updater(policy, reference, recipe, 30)
    first, second = minibatches(updater)
    updater.update(first, lr=3e-3)
    twin.model.load_state_dict(policy.model.state_dict())
    metrics = updater.backward(second)
    assert metrics["clipped_share"] > 0 and metrics["kl"] > 0
    assert_same(metrics, policy, naive_grpo(twin, old, reference, recipe, [2, 3]), twin)


def test_every_architecture_that_is_packed_is_tested_packed():
    for architecture in MASK_DRIVEN_MODELS:
        [batch] = micro_batches(tiny_policy(architecture), make_episodes(), 4096)
        assert batch.packed and batch.tokens < sum(len(each.inputs) for each in make_episodes()) / 2


def test_a_batch_with_no_signal_still_takes_adams_step():
    policy, twin = tiny_policy(), tiny_policy()
    updater = Updater(policy, None, Recipe(kl=0, max_grad_norm=1e9), 4096)
    plain = torch.optim.AdamW(twin.model.parameters(), lr=1e-2, weight_decay=0)
    updater.backward(minibatches(updater)[0])
    for ours, theirs in zip(policy.model.parameters(), twin.model.parameters(), strict=True):
        theirs.grad = ours.grad.clone()
    plain.step()
    plain.zero_grad(set_to_none=False)
    plain.step()
    updater.update(minibatches(updater)[0], 1e-2)
    updater.update(updater.minibatches(make_episodes(), [0.0] * 16)[0], 1e-2)
    torch.testing.assert_close(policy.model.state_dict(), twin.model.state_dict())


def test_a_loss_that_is_not_finite_leaves_the_weights_alone():
    policy = tiny_policy()
    updater = Updater(policy, None, Recipe(kl=0), 4096)
    with pytest.raises(ArmStopped, match="not finite"):
        updater.update(updater.minibatches(make_episodes(), [float("nan")] * 16)[0], 1e-2)
    torch.testing.assert_close(policy.model.state_dict(), tiny_policy().model.state_dict(), rtol=0, atol=0)


def test_advantages_sum_to_zero_in_each_group_and_vanish_for_equal_rewards():
    advantages = group_normalised(torch.tensor([[0.1] * 7, [1.0] * 7, [0.0] * 6 + [1.0]]))
    assert advantages[:2].abs().max() == 0
    assert advantages[2].tolist() == pytest.approx([-(7**-0.5)] * 6 + [6 * 7**-0.5], abs=1e-4)
