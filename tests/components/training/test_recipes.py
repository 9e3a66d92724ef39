"""Recipes in whole runs."""

import re
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

import rlscale
from rlscale.components.core.episode import Episode
from rlscale.components.core.errors import UserError
from rlscale.components.core.problem import Problem
from rlscale.components.core.settings.recipe import ALGORITHMS
from rlscale.components.models.network import Network
from rlscale.components.models.policy import Policy
from rlscale.components.models.scratch_model import character_tokenizer
from rlscale.components.models.weights import load_policy
from rlscale.components.results.reading import analyse_study
from rlscale.components.rollouts.collector import RolloutCollector
from rlscale.components.rollouts.episodes import Assignment, Interruption
from rlscale.components.sampling.builtin import TorchSampler
from rlscale.components.sampling.sampler import Request
from rlscale.components.storage.history import ArmHistory
from rlscale.components.study.export import export_checkpoint
from rlscale.components.study.planning.plan import plan_study
from rlscale.components.verifiers.pool import FailureWatch, GradingPool
from rlscale.components.verifiers.verifier import Limits
from support import climb, last_checkpoint, naive_logprobs, prepare, small_study, tiny_policy, write_jsonl


def steps_of(store, arm):
    return [step for checkpoint in ArmHistory(store, arm.id).checkpoints() for step in checkpoint.steps]


@pytest.mark.parametrize("setting", [*(f"algorithm={name}" for name in ALGORITHMS), "lora={rank: 8}"])
def test_every_recipe_raises_held_out_reward(store, setting):
    steps = {"algorithm=dapo": 8, "algorithm=ppo": 12, "algorithm=gspo": 12}.get(setting, 32)
    study = rlscale.load_study("smoke", [f"recipes.{setting}", f"tiers.budgets=[{steps}]", "checkpoints.first_step=99"])
    assert analyse_study(store, climb(store, study)).arms[0].gain.low > 0.03


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gemma", "gpt_neox"])
def test_each_architecture_learns(store, tmp_path, architecture):
    tokenizer = character_tokenizer()
    tiny_policy(architecture, vocab_size=len(tokenizer) + 1, eos_token_id=[0, 97]).model.save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    settings = [f"models={tmp_path / 'm'}", "recipes.lr=1e-2", "tiers.budgets=[12]", "checkpoints.first_step=99"]
    manifest = climb(store, rlscale.load_study("smoke", settings))
    assert {0, 97} <= set(manifest.arms[0].model.end_tokens)
    assert analyse_study(store, manifest).arms[0].gain.low > 0


def test_one_part_can_be_overridden_alone(store):
    whole, ablated = small_study("recipes=[scalerl, {algorithm: scalerl, name: b, objective: clip}]").recipes
    assert [name for name, value in ablated if value != getattr(whole, name)] == ["name", "objective"]
    for override, message in [("recipes.top_p=0.9", "Unknown key"), ("recipes.objective=cisp", "Did you mean 'cispo'")]:
        with pytest.raises(UserError, match=message):
            small_study(override)


def test_refilled_groups_are_all_trained_and_the_discarded_are_paid_for(store):
    [arm] = climb(store, small_study("recipes.algorithm=dapo")).arms
    for step in steps_of(store, arm):
        assert step.metrics["groups_trained"] == 4 and step.cost.samples == 8 * step.metrics["groups_sampled"]
    assert sum(step.metrics["groups_sampled"] for step in steps_of(store, arm)) > 4 * 5


def test_the_overlong_penalty_alone_shortens_samples(store):
    settings = [
        "recipes.overlong_share=1",
        "recipes.overlong_penalty=9",
        "recipes.lr=1e-2",
        "recipes.max_new_tokens=16",
    ]
    [arm] = climb(store, small_study(*settings, "tiers.budgets=[10]")).arms
    lengths = [step.metrics["length"] for step in steps_of(store, arm)]
    assert lengths[-1] < lengths[0] / 2


@pytest.mark.parametrize(
    ("recipe", "reward", "diagnosis", "steps"),
    [("retire_at=0.9", 1, "all 16 were solved", 4), ("equal_groups=refill", 0, "only 0 groups .* among 84", 0)],
)
def test_running_out_of_problems_stops_the_arm_and_keeps_its_steps(store, tmp_path, recipe, reward, diagnosis, steps):
    (tmp_path / "same.py").write_text(f"def reward(response):\n    return {reward}\n")
    settings = [f"recipes.{recipe}", f"environments.verifier={tmp_path}/same.py:reward", "environments.limit=40"]
    study = small_study(*settings, "tiers.budgets=[9]", "checkpoints.first_step=3")
    [arm] = analyse_study(store, climb(store, study)).arms
    last = last_checkpoint(store, arm.id)
    assert arm.status == "stopped" and re.search(diagnosis, arm.reason) and arm.curve[-1].step == steps
    assert (last.step, last.evaluated) == (steps, True)


def test_generation_runs_ahead_by_exactly_the_bound(store):
    [arm] = climb(store, small_study("recipes.staleness=2")).arms
    assert [step.metrics["staleness"] for step in steps_of(store, arm)] == [0, 1, 2, 2, 2]


def test_long_thinking_is_interrupted_and_the_forced_words_get_no_log_probability(store):
    tokenizer = character_tokenizer()
    policy, [arm] = tiny_policy(vocab_size=len(tokenizer)), prepare(store, small_study()).arms
    with GradingPool(Limits()) as pool:
        collector = RolloutCollector(TorchSampler(policy, [], 64), tokenizer, pool, FailureWatch(0))
        requests = [Request(collector.wording.encode(text), [1, 2]) for text in ("1+1 <think>", "1+1")]
        assignments = [Assignment(Problem("q", "2"), arm.environments[0], request) for request in requests]
        thinking, plain = collector.roll_out(assignments, 20, 1.0, Interruption(5, "Stop"))
    assert [each.text[12:24] for each in thinking.responses] == ["Stop</think>"] * 2
    for group, scored in ((thinking, [*range(5), *range(17, 20)]), (plain, list(range(20)))):
        for episode in group.episodes:
            assert (len(episode.completion), episode.scored) == (20, scored)
            expected = naive_logprobs(policy, episode.prompt, episode.completion)[scored]
            assert episode.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_float32_head_serves_trainer_and_sampler():
    heads = []
    policy = Policy(tiny_policy().model, "bfloat16", fp32_head=True)
    sampler = TorchSampler(policy, [], 8)
    policy.head.register_forward_hook(lambda _, __, output: heads.append(output.dtype))
    sampler.sample([Request([3, 4], [0])], max_new_tokens=2, temperature=1)
    Network(policy, 64).score_all([Episode([3, 4], [5])], 1.0)
    assert set(heads) == {torch.float32}


def test_lora_stores_only_its_adapter_and_exports_a_plain_model(store, tmp_path):
    [arm] = climb(store, small_study("recipes.lora={rank: 4}", "recipes.reward=random", "recipes.lr=1e-2")).arms
    last = last_checkpoint(store, arm.id)
    assert list(last.weights.sha256) == ["adapter.safetensors"]
    export_checkpoint(store, tmp_path / "out", None, None)
    tokens = torch.tensor([[3, 4, 5]])
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits
    torch.testing.assert_close(exported, load_policy(store, arm, last).model(tokens).logits, atol=1e-4, rtol=0)
    assert (exported - load_policy(store, arm, None).model(tokens).logits).abs().max() > 0.1


def test_a_warm_start_is_shared_priced_and_kept_off_the_compute_axis(store, tmp_path):
    rows = [{"question": f"q{n}", "answer": "so\n#### 7"} for n in range(60)]
    settings = ["models.warm_start={steps: 40, batch: 8, lr: 5e-3}", "seeds=[0, 1]", "recipes.max_new_tokens=12"]
    study = small_study(*settings, f"environments.source={write_jsonl(tmp_path / 'p.jsonl', rows)}")
    planned = [arm.warm_start_flops_left for arm in plan_study(store, study).arms]
    first, second = analyse_study(store, climb(store, study)).arms
    assert first.curve[0] == second.curve[0] and first.curve[0].score > 0.5 and first.curve[0].flops == 0
    assert planned == [pytest.approx(first.ledger.warm_start_flops, rel=0.02), 0]
    with pytest.raises(UserError, match="no training problem has a worked trace"):
        prepare(store, small_study(*settings))


def test_a_random_reward_ignores_the_verifier(store):
    [arm] = climb(store, small_study("recipes.reward=random")).arms
    assert 0.35 < fmean(step.metrics["reward"] for step in steps_of(store, arm)) < 0.65
