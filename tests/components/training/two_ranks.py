"""Run as each of two ranks. It fails if the sharded gradient is not that of one rank."""

import sys

from learning import assert_same_gradient, backward, make_rollouts, make_updater
from rlscale.components.config.recipe import Recipe
from rlscale.components.training import logprobs
from rlscale.components.training.team import Team

team = Team.join(sys.argv[1])
logprobs.LOGITS_PER_CHUNK = 4 * 50
ONE_USEFUL_SAMPLE = {"advantage": f"{sys.argv[2]}:first_only", "kl": 0}
CASES = [
    *(({"algorithm": name}, "llama", {}) for name in ("grpo", "dapo", "gspo", "rloo", "ppo", "scalerl")),
    *(({"kl": 0}, name, {"recompute": True}) for name in ("qwen2", "qwen3", "gemma", "gpt_neox", "gpt2")),
    (ONE_USEFUL_SAMPLE, "llama", {}),
]
for settings, architecture, options in CASES:
    recipe = Recipe(samples_per_prompt=4, **settings)
    one, two = make_updater(recipe, architecture, 4096), make_updater(recipe, architecture, 20, team, **options)
    experiences = [updater.experience(make_rollouts()) for updater in (one, two)]
    losses = [
        backward(updater, experience)["loss"] for updater, experience in zip((one, two), experiences, strict=True)
    ]
    assert abs(losses[0] - losses[1]) < 1e-5, (settings, losses)
    assert hasattr(next(two.policy.network.root.parameters()), "full_tensor")
    assert_same_gradient(two.policy.network.root, one.policy.network.root, 1e-5)
    if settings is ONE_USEFUL_SAMPLE:
        [mine] = two.policy.network.share_of(two.policy_loss(experiences[1], list(range(16)))[0])
        assert team.gather(len(mine.indices)) == [1, 0]
    norms = [updater.learn(make_rollouts(), 1e-5)["grad_norm"] for updater in (one, two)]
    assert abs(norms[0] - norms[1]) < 1e-3 * norms[0], (settings, norms)
print(f"checked {len(CASES)}")
