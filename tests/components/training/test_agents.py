"""Training on episodes of many turns, which a real model samples."""

import json
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from agents import TALLY, agent_study, assert_trained_as_sampled, assignments, calling_model, collecting, own_logprobs
from learning import backward, gradient, make_groups, make_learners
from rlscale.components.core.settings.recipe import ALGORITHMS, Recipe
from rlscale.components.models.weights import load_policy
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.html import render_report
from rlscale.components.sampling.builtin import TorchSampler
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import store_at
from rlscale.components.study.planning.plan import plan_study
from rlscale.components.training.loop import estimate_advantages
from support import chat_model, climb, last_checkpoint, prepare, tiny_policy


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return calling_model(tmp_path_factory.mktemp("model"))


def steps_of(store, arm):
    return [step for checkpoint in ArmHistory(store, arm.id).checkpoints() for step in checkpoint.steps]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2"])
def test_the_trainer_scores_three_turns_as_they_were_sampled(store, tmp_path, architecture):
    study = agent_study(calling_model(tmp_path / "model", architecture=architecture), "recipes.max_new_tokens=400")
    [arm] = prepare(store, study).arms
    policy = load_policy(store, arm, None)
    assert_trained_as_sampled(store, study, arm, TorchSampler(policy, arm.model.end_tokens, 64), policy)


def test_timing_changes_no_bit_and_no_token_is_computed_twice(store, model):
    [arm] = prepare(store, study := agent_study(model)).arms
    policy, read = load_policy(store, arm, None), []
    sampler = TorchSampler(policy, arm.model.end_tokens, 64)
    policy.model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape))
    with collecting(store, study, arm, sampler) as collector:
        runs = [collector.roll_out(assignments(store, arm, 6, 8), 120, 1.0) for _ in range(3)]
    first, *others = ([episode for group in groups for episode in group.episodes] for groups in runs)
    assert others == [first, first] and max(each.environment_tokens for each in first) > 30
    prompts = sum(len(prompt) - 1 for prompt in {tuple(each.prompt) for each in first})
    assert sum(length for rows, length in read if rows == 1) == 3 * (
        prompts + sum(each.environment_tokens for each in first)
    )


def with_result(episode, result, trailing=()):
    """Put a tool's result after an episode's first token."""
    completion, mask = episode.completion, episode.mask
    tokens = [*completion[:1], *result, *completion[1:], *trailing]
    return replace(episode, completion=tokens, mask=[True] + [False] * len(result) + mask[1:] + [False] * len(trailing))


@pytest.mark.parametrize("budget", [4096, 12], ids=["packed", "padded"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_recipe_learns_to_predict_a_tools_tokens(algorithm, budget):
    """Token 40 comes only as a trailing result, so were it scored or counted, the gradient would change."""
    recipe, gradients = Recipe(algorithm=algorithm, samples_per_prompt=4, prompts_per_step=4, kl=0.1), []
    for trailing in ((), (40, 40, 40)):
        groups = [[with_result(each, [30, 31], trailing) for each in group] for group in make_groups()]
        learners = make_learners(recipe, budget=budget)
        backward(learners, estimate_advantages(learners, groups))
        gradients.append(gradient(learners.policy.network.policy.model))
    assert gradients[0].norm() > 1e-4 and torch.allclose(*gradients, atol=1e-5)


def test_a_result_is_attended_to():
    episode = max(make_groups()[0], key=lambda each: len(each.completion))
    network = make_learners(Recipe(kl=0)).policy.network
    one, other = network.score_all([with_result(episode, [30]), with_result(episode, [31])], 1.0)
    assert one[0] == other[0] and (one[1:] - other[1:]).abs().min() > 1e-5
    assert torch.allclose(one, own_logprobs(tiny_policy(), with_result(episode, [30])), atol=1e-5)


def test_at_fixed_values_a_longer_or_trailing_result_changes_no_advantage(monkeypatch):
    learners = make_learners(Recipe(algorithm="ppo", samples_per_prompt=4, kl=0, critic={"gamma": 0.9}))

    def fixed(episodes, *_, **__):
        return [torch.linspace(0.1, 0.6, len(each.scored)) for each in episodes]

    monkeypatch.setattr(learners.critic.network, "score_all", fixed)
    short, long = (
        estimate_advantages(learners, [[with_result(each, *result) for each in group] for group in make_groups()])
        for result in (([30], []), ([30] * 9, [31] * 4))
    )
    assert torch.equal(torch.cat(short.advantages), torch.cat(long.advantages))
    assert [each[-1].item() for each in long.returns] == pytest.approx(
        [each.reward for each in long.episodes], abs=1e-6
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_recipe_teaches_the_model_to_call_its_tool(store, model, algorithm):
    steps = {"dapo": 4, "ppo": 6, "gspo": 6, "scalerl": 14}.get(algorithm, 10)
    settings = [
        f"recipes.algorithm={algorithm}",
        "recipes.lr=3e-3",
        f"tiers.budgets=[{steps}]",
        "environments.held_out=48",
    ]
    settings += ["recipes.staleness=1"] * (algorithm == "scalerl")
    result = analyse_study(store, climb(store, agent_study(model, *settings))).arms[0]
    assert result.gain.low > 0


def test_a_mixture_trains_on_episodes_with_and_without_tools(store, model):
    plain = "environments.1={source: 'generator:largest_digit', verifier: format, limit: 200, held_out: 8}"
    manifest = climb(store, agent_study(model, plain, "suites.max_turns=2", "tiers.budgets=[1]"))
    [arm], [step] = analyse_study(store, manifest).arms, steps_of(store, manifest.arms[0])
    assert {"reward/episodes", "reward/largest_digit"} <= step.metrics.keys() and step.cost.samples == 16
    assert 2 > arm.curve[0].mean_turns > 1 == arm.other_suites[0].curve[0].mean_turns


def test_resuming_with_batches_that_wait_changes_no_bit(store, model, tmp_path):
    settings = ["recipes={algorithm: scalerl, staleness: 2, lr: 1e-3, max_new_tokens: 120, prompts_per_step: 4}"]
    study, other = agent_study(model, *settings, "tiers.budgets=[1, 2, 4]"), store_at(str(tmp_path / "other"))
    [arm] = climb(store, study).arms
    climb(other, study, restart_each_time=True)
    once, resumed = (last_checkpoint(each, arm.id) for each in (store, other))
    assert once.weights_id == resumed.weights_id
    assert (once.ledger.flops, once.ledger.environment_tokens) == (
        resumed.ledger.flops,
        resumed.ledger.environment_tokens,
    )


def test_the_ledger_the_plan_and_the_report_show_the_turns(store, model, page):
    probes = "probes={turns: [1, 2], budgets: [10], budget_samples: 8}"
    study = agent_study(model, probes, "environments.held_out=24", "recipes.lr=3e-3", "tiers.budgets=[8]")
    manifest = climb(store, study)
    result, steps = analyse_study(store, manifest), steps_of(store, manifest.arms[0])
    usage = result.arms[0].ledger.usage
    assert usage.model_tokens == round(sum(16 * step.metrics["length"] for step in steps))
    assert usage.environment_tokens > usage.model_tokens / 3 and usage.tool_seconds > 0
    assert all(step.metrics["sampler_gap"] < 1e-5 and not step.metrics["interrupted"] for step in steps)
    sections = result.analyses[0].sections
    by_turns = [each.score for each in sections["turns"].plot.lines[-1].y]
    assert sections["turns"].verdict == sections["thinking"].verdict == "yes" and by_turns == sorted(by_turns)
    assert sections["split"].verdict == "no data"
    left = plan_study(store, agent_study(model, "environments.held_out=24", "recipes.lr=3e-3", "tiers.budgets=[8, 16]"))
    assert usage.environment_tokens < left.arms[0].usage_left.environment_tokens < 4 * usage.environment_tokens

    page.set_content(render_report(store, manifest, result))
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    text = page.inner_text("body")
    assert "Do more turns help?" in text and "calls add(amount=" in text and "\nTool add: " in text
    assert "from the environment" in text and not page.query_selector("call, result")


def test_one_file_trains_in_trl_and_here(store, tmp_path, monkeypatch):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    import tally

    tokenizer = AutoTokenizer.from_pretrained(folder := chat_model(tmp_path / "model", "qwen3"))
    calls = (json.dumps({"name": "add", "arguments": {"amount": n}}) for n in range(50, 62))
    tokenizer.add_tokens([f"<tool_call>\n{call}\n</tool_call>" for call in calls])
    tokenizer.eos_token = "<|im_end|>"
    policy = tiny_policy(
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=False,
        max_position_embeddings=2048,
    )
    _make_likely(policy.model, tokenizer.eos_token_id)
    policy.model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    rows = [{"prompt": [{"role": "user", "content": "Add 50."}]}] * 64

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    sizes = {"per_device_train_batch_size": 8, "num_generations": 8, "max_completion_length": 150, "max_steps": 8}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "disable_tqdm": True}
    usual = {
        "learning_rate": 4e-3,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "max_tool_calling_iterations": 1,
    }
    config = GRPOConfig(str(tmp_path / "trl"), **sizes, **plain, **usual)
    trl = GRPOTrainer(
        str(folder),
        tally.progress,
        config,
        Dataset.from_list(rows),
        tools=[tally.double],
        environment_factory=tally.Tally,
    )
    trl.train()
    theirs = [line["reward"] for line in trl.state.log_history if "reward" in line]

    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    environment = {
        "source": str(data),
        "tools": f"{TALLY}:double",
        "environment_factory": f"{TALLY}:Tally",
        "held_out": 2,
    }
    environment |= {"verifier": ["environment", f"{TALLY}:progress"], "max_turns": 1}
    recipe = "recipes={lr: 2e-3, kl: 0, prompts_per_step: 4, samples_per_prompt: 8, max_new_tokens: 150}"
    study = agent_study(folder, f"environments={json.dumps(environment)}", recipe, "tiers.budgets=[8]")
    [arm] = climb(store, study).arms
    ours = [step.metrics["reward"] for step in steps_of(store, arm)]
    assert all(fmean(each[-3:]) > fmean(each[:3]) + 0.3 for each in (theirs, ours))
    [[their_prompt, *_], *_] = trl._tokenize_prompts([rows[0]["prompt"]] * 8)
    assert assignments(store, arm, 1, 1)[0].request.prompt == their_prompt


def _make_likely(model, token):
    """Give every position the same push towards one token, through a feature that all embeddings share."""
    model.model.embed_tokens.weight.data[:, 0] = 30.0
    model.lm_head.weight.data[:, 0] = 0.0
    model.lm_head.weight.data[token, 0] = 0.95
