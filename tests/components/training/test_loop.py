"""Each paper's loss, written out again one token at a time."""

import statistics
from dataclasses import replace

import pytest
import torch

from learning import REWARDS, assert_same_gradient, backward, gradient, make_groups, make_learners, nudged
from rlscale.components.core.episode import Episode
from rlscale.components.core.errors import ArmStopped, UserError
from rlscale.components.core.settings.recipe import Critic, Recipe
from rlscale.components.models.logprobs import micro_batches
from rlscale.components.models.policy import MASK_DRIVEN_MODELS
from rlscale.components.training.advantages import generalised_advantages, group_std
from rlscale.components.training.learner import value_loss
from rlscale.components.training.loop import estimate_advantages, learn
from rlscale.components.training.objectives import value_errors
from support import ARCHITECTURES, naive_logprobs, tiny_policy


def recipe_for(algorithm="grpo", **changes):
    return Recipe(**{"algorithm": algorithm, "samples_per_prompt": 4, "max_new_tokens": 9, **changes})


def surrogate(ratio, advantage, low, high):
    return min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def naive_loss(recipe, groups, policy, old, sampler=None):
    def probabilities(model):
        return [[naive_logprobs(model, e.prompt, e.completion, recipe.temperature) for e in group] for group in groups]

    now = probabilities(policy)
    with torch.no_grad():
        before, base = probabilities(old), probabilities(tiny_policy(policy.model.config.model_type, seed=1))
        sampled = probabilities(sampler or old)
    rewards = [[episode.reward for episode in group] for group in groups]
    centred = [[reward - statistics.mean(earned) for reward in earned] for earned in rewards]
    episodes, tokens = 4 * len(groups), sum(len(each) for group in now for each in group)
    total = 0
    for g, earned in enumerate(rewards):
        for i in range(4):
            new, ratios, length = now[g][i], (now[g][i] - before[g][i]).exp(), len(now[g][i])
            advantage = centred[g][i] / (statistics.stdev(earned) + 1e-6)
            if recipe.algorithm == "grpo":
                caps = (before[g][i] - sampled[g][i]).exp().clamp(max=recipe.importance_cap or 1)
                odds = (base[g][i] - new).exp()
                terms = [cap * surrogate(ratio, advantage, 0.2, 0.2) for cap, ratio in zip(caps, ratios, strict=True)]
                total += (sum(terms) - recipe.kl * (odds - odds.log() - 1).sum()) / length / episodes
            elif recipe.algorithm == "dr_grpo":
                total += sum(surrogate(ratio, centred[g][i], 0.2, 0.2) for ratio in ratios) / (episodes * 9)
            elif recipe.algorithm == "dapo":
                total += sum(surrogate(ratio, advantage, 0.2, 0.28) for ratio in ratios) / tokens
            elif recipe.algorithm == "gspo":
                total += surrogate(ratios.prod() ** (1 / length), advantage, 3e-4, 4e-4) / episodes
            elif recipe.algorithm == "rloo":
                shaped = [r - 0.03 * (before[g][j] - base[g][j]).sum() for j, r in enumerate(earned)]
                total += (shaped[i] - (sum(shaped) - shaped[i]) / 3) * new.sum() / episodes
            elif recipe.algorithm == "scalerl":
                advantage = centred[g][i] / (statistics.stdev(sum(centred, [])) + 1e-6)  # noqa: RUF017
                weights = (new - sampled[g][i]).exp().detach().clamp(max=recipe.ratio_cap)
                total += (weights * advantage * new).sum() / sum(map(len, now[g])) / len(groups)
    return -total


def assert_same(metrics, learners, loss, twin):
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=2e-5)
    assert_same_gradient(learners.policy.network.policy.model, twin.model)


@pytest.mark.parametrize("budget", [1, 20, 26, 4096])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradient_match_the_naive_version_for_any_split(architecture, budget):
    recipe, twin = recipe_for(kl=0, temperature=0.6), tiny_policy(architecture)
    learners, groups = make_learners(recipe, architecture, budget), make_groups(twin, 0.6)
    metrics = backward(learners, estimate_advantages(learners, groups))
    assert metrics["sampler_gap"] / metrics["tokens_compared"] < 1e-4
    assert_same(metrics, learners, naive_loss(recipe, groups, twin, twin), twin)


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        *((name, {}) for name in ("grpo", "dr_grpo", "dapo", "gspo", "rloo")),
        ("grpo", {"importance_cap": 1.1}),
        ("scalerl", {"ratio_cap": 1.2}),
    ],
)
def test_each_recipe_matches_its_paper_off_policy(algorithm, changes):
    recipe = recipe_for(algorithm, updates_per_batch=2, **changes)
    sampler = nudged(tiny_policy(), seed=5) if changes else tiny_policy()
    learners, groups = make_learners(recipe, budget=20), make_groups(sampler)
    experience = estimate_advantages(learners, groups)
    nudged(learners.policy.network.policy)
    twin, metrics = nudged(tiny_policy()), backward(learners, experience)
    assert metrics["clipped_share"] > 0 or algorithm == "rloo"
    assert_same(metrics, learners, naive_loss(recipe, groups, twin, tiny_policy(), sampler), twin)


def test_ppo_matches_its_paper():
    recipe, groups = recipe_for("ppo"), make_groups()
    learners, twin, base = make_learners(recipe, budget=20), nudged(tiny_policy()), tiny_policy(seed=1)
    head = learners.critic.network.root.value_head
    torch.nn.init.normal_(head.weight, std=0.05)
    experience = estimate_advantages(learners, groups)
    nudged(learners.policy.network.policy)
    ratios, advantages = [], []
    for group in groups:
        for episode in group:
            old = torch.tensor(episode.logprobs)
            ratios += (naive_logprobs(twin, episode.prompt, episode.completion) - old).exp()
            states = tiny_policy().model.model(torch.tensor([episode.prompt + episode.completion[:-1]]))[0][0]
            values = [*head(states)[len(episode.prompt) - 1 :, 0].tolist(), 0]
            rewards = (-0.05 * (old - naive_logprobs(base, episode.prompt, episode.completion))).tolist()
            rewards[-1] += episode.reward
            deltas = [each + values[t + 1] - values[t] for t, each in enumerate(rewards)]
            advantages += [sum(0.95**n * delta for n, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
    mean, spread = statistics.mean(advantages), statistics.stdev(advantages)
    terms = [surrogate(ratio, (each - mean) / spread, 0.2, 0.2) for ratio, each in zip(ratios, advantages, strict=True)]
    assert_same(backward(learners, experience), learners, -sum(terms) / len(terms), twin)
    critic_loss = learners.critic.backward(*value_loss(recipe, experience, list(range(16))))["loss"]
    assert critic_loss == pytest.approx(statistics.mean(each**2 for each in advantages) / 2, rel=1e-4)


def test_gae_and_the_value_clip_worked_out_by_hand():
    _, [returns] = generalised_advantages(
        [torch.tensor([0.0, 1])], [torch.tensor([0.5, 0.25])], Critic(gamma=0.5, gae_lambda=0.5)
    )
    assert returns.tolist() == [0.5 + (0.125 - 0.5) + 0.25 * 0.75, 1]
    assert value_errors(torch.tensor([1.0, -1]), torch.zeros(2), torch.ones(2), 0.5).tolist() == [0.125, 2]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_neox"])
def test_chunked_logits_and_recomputed_activations_change_nothing(architecture):
    recipe, groups = recipe_for(kl=0), make_groups()
    plain, lean = make_learners(recipe, architecture), make_learners(recipe, architecture, recompute=True)
    backward(plain, estimate_advantages(plain, groups))
    lean.policy.network.logits_per_chunk = 3 * 50
    sizes = []
    lean.policy.network.policy.head.register_forward_hook(lambda _, __, output: sizes.append(output.numel()))
    backward(lean, estimate_advantages(lean, groups))
    assert max(sizes) == 3 * 50
    assert_same_gradient(lean.policy.network.root, plain.policy.network.root, 1e-5)


def test_a_head_whose_logits_are_rescaled_takes_the_plain_path():
    policy = tiny_policy("cohere")
    assert not policy.has_plain_head and tiny_policy("gemma2").has_plain_head


def test_forced_tokens_are_read_but_not_scored():
    network = make_learners(recipe_for(kl=0)).policy.network
    [scores] = network.score_all([Episode([5, 6], [7, 8, 9, 3, 0], mask=[True, False, False, True, True])], 1.0)
    torch.testing.assert_close(scores, naive_logprobs(network.policy, [5, 6], [7, 8, 9, 3, 0])[[0, 3, 4]].detach())


def test_small_sampler_noise_on_long_samples_caps_no_token():
    learners, groups = make_learners(recipe_for(kl=0, importance_cap=2)), make_groups(rewards=REWARDS[:1])
    tokens = [7, 8, 9] * 200
    exact = naive_logprobs(tiny_policy(), groups[0][0].prompt, tokens)
    groups[0] = [replace(each, completion=tokens, mask=[], logprobs=(exact - 0.012).tolist()) for each in groups[0]]
    metrics = learn(learners, groups, 1e-6)
    assert (metrics["importance_capped_share"], metrics["sampler_gap"]) == (0, pytest.approx(0.012, abs=1e-4))


def test_every_architecture_that_is_packed_is_tested_packed():
    episodes = [episode for group in make_groups() for episode in group]
    for architecture in MASK_DRIVEN_MODELS:
        [batch] = micro_batches(tiny_policy(architecture), episodes, 4096)
        assert batch.packed and batch.tokens < sum(len(each.inputs) for each in episodes) / 2


def test_a_batch_with_no_signal_still_takes_adams_step():
    learners, twin = make_learners(recipe_for(kl=0, max_grad_norm=1e9)), tiny_policy()
    model, plain = (
        learners.policy.network.policy.model,
        torch.optim.AdamW(twin.model.parameters(), 1e-2, weight_decay=0),
    )
    backward(learners, estimate_advantages(learners, make_groups()))
    for ours, theirs in zip(model.parameters(), twin.model.parameters(), strict=True):
        theirs.grad = ours.grad.clone()
    plain.step()
    plain.zero_grad(set_to_none=False)
    plain.step()
    learn(learners, make_groups(), 1e-2)
    assert learn(learners, make_groups(rewards=[[0.0] * 4, [1.0] * 4]), 1e-2)["tokens_run"] == 0
    torch.testing.assert_close(model.state_dict(), twin.model.state_dict())


def test_a_loss_that_is_not_finite_leaves_the_weights_alone():
    learners = make_learners(recipe_for(kl=0))
    with pytest.raises(ArmStopped, match="not finite"):
        learn(learners, make_groups(rewards=[[float("nan")] * 4]), 1e-2)
    torch.testing.assert_close(
        learners.policy.network.policy.model.state_dict(), tiny_policy().model.state_dict(), rtol=0, atol=0
    )


def test_advantages_sum_to_zero_in_each_group_and_a_wrong_group_size_raises():
    advantages = group_std(torch.tensor([[0.1] * 7, [1.0] * 7, [0.0] * 6 + [1.0]]))
    assert advantages[:2].abs().max() == 0
    assert advantages[2].tolist() == pytest.approx([-(7**-0.5)] * 6 + [6 * 7**-0.5], abs=1e-4)
    with pytest.raises(ValueError, match="1 samples, not 4"):
        estimate_advantages(make_learners(recipe_for()), make_groups(rewards=[[1.0], [0.0]]))


def test_a_users_advantage_and_objective_plug_in(tmp_path):
    (parts := tmp_path / "parts.py").write_text(
        "def doubled(rewards):\n    return 2 * (rewards - rewards.mean(1, keepdim=True))\n"
        "def plain(tokens, recipe):\n    return tokens.advantages * tokens.logprobs\n"
    )
    ours = make_learners(recipe_for("dr_grpo", advantage=f"{parts}:doubled", objective=f"{parts}:plain"))
    usual = make_learners(recipe_for("dr_grpo"))
    for learners in (ours, usual):
        backward(learners, estimate_advantages(learners, make_groups()))
    torch.testing.assert_close(gradient(ours.policy.network.root), 2 * gradient(usual.policy.network.root))
    with pytest.raises(UserError, match="must map rewards"):
        estimate_advantages(make_learners(recipe_for(advantage=f"{parts}:plain")), make_groups())
