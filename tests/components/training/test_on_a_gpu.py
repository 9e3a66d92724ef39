"""The paths that matter on a GPU, as far as a CPU can show them."""

import random
from types import SimpleNamespace

import pytest
import torch

from agents import agent_study, calling_model
from learning import assert_same_gradient, backward, make_groups, make_learners
from pretend_gpu import GPU, PretendGpu
from rlscale import UserError
from rlscale.components.core.episode import Episode
from rlscale.components.core.errors import OutOfMemory
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.models.loading import describe
from rlscale.components.models.network import Network
from rlscale.components.models.policy import MASK_DRIVEN_MODELS, Policy
from rlscale.components.models.scratch_model import character_tokenizer
from rlscale.components.runtime.protocol import Train
from rlscale.components.runtime.rank import Rank
from rlscale.components.sampling.builtin import TorchSampler
from rlscale.components.sampling.decoding import SharedDecoder
from rlscale.components.sampling.sampler import Request
from rlscale.components.storage.store import store_at
from rlscale.components.study.planning.plan import plan_study
from rlscale.components.system.ranks import Ranks
from rlscale.components.training.learner import TokenLayout
from rlscale.components.training.loop import estimate_advantages
from rlscale.components.training.memory import layer_bytes
from support import climb, last_checkpoint, naive_logprobs, run_of, small_study, tiny_policy

SHORT = ["recipes.reward=random", "tiers.budgets=[1, 2]", "environments.held_out=4", "recipes.prompts_per_step=2"]


def on_pretend_gpu(store, *settings):
    with PretendGpu():
        [arm] = climb(store, small_study(*SHORT, *settings), worker=Rank(Ranks(GPU)), restart_each_time=True).arms
    return last_checkpoint(store, arm.id)


def test_training_saving_resuming_and_evaluating_give_the_hosts_weights(store, tmp_path):
    [arm] = climb(plain := store_at(str(tmp_path / "plain")), small_study(*SHORT)).arms
    assert on_pretend_gpu(store).weights_id == last_checkpoint(plain, arm.id).weights_id


def test_bfloat16_with_an_adapter_a_critic_and_recomputation(store):
    settings = ["recipes.algorithm=ppo", "recipes.epochs=1", "recipes.lora={rank: 2}", "precision=bfloat16"]
    [step] = on_pretend_gpu(store, *settings, "hardware.activation_checkpointing=true").steps
    assert step.metrics["grad_norm"] > 0 and step.metrics["sampler_gap"] < 0.02


def test_an_agents_turns_keep_their_tensors_on_the_device(store, tmp_path):
    study = agent_study(
        calling_model(tmp_path / "model"), "tiers.budgets=[1]", "precision=bfloat16", "suites.samples=1"
    )
    with PretendGpu():
        [arm] = climb(store, study, worker=Rank(Ranks(GPU))).arms
    [step] = last_checkpoint(store, arm.id).steps
    assert step.metrics["turns"] > 1 and step.metrics["sampler_gap"] < 0.02


def test_the_pretend_gpu_catches_a_tensor_left_on_the_host(store, monkeypatch):
    monkeypatch.setattr(TokenLayout, "joined", lambda self, rows: torch.cat([rows[n] for n in self._indices]))
    with pytest.raises(AssertionError, match="both the host and the GPU"):
        on_pretend_gpu(store)


def test_a_cpu_never_stands_in_for_a_gpu_in_silence(store, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(UserError, match="cannot use a GPU here"):
        climb(store, small_study("hardware.device=gpu"))
    [note] = run_of(store, small_study("tiers.budgets=[1]")).display.notes
    assert note.startswith("Training runs on the CPU")


def test_large_attention_scores_keep_their_precision_in_bfloat16():
    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2, "head_dim": 64}
    model = tiny_policy("qwen2", **sizes, initializer_range=0.05).model
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            # The slowest rotary channels, in which Qwen keeps its large biases.
            projection.bias.data.view(2, 2, 32)[..., -2:] = 20
    policy, prompt = Policy(model, "bfloat16"), list(range(5, 25))
    sampler = TorchSampler(policy, [], 8)
    [samples] = sampler.sample([Request(prompt, list(range(8)))], max_new_tokens=32, temperature=1.0)
    scores = Network(policy, 2048).score_all([Episode(prompt, each.tokens) for each in samples], 1.0)
    gap = (torch.stack(scores) - torch.tensor([each.logprobs for each in samples])).abs().mean()
    assert sampler.decoder is SharedDecoder and gap < 0.015


def long_episodes(count=6, length=140):
    rng = random.Random(0)
    prompts = [rng.choices(range(1, 50), k=n) for n in (20, 31)]
    return [Episode(prompts[n % 2], rng.choices(range(1, 50), k=length - n)) for n in range(count)]


@pytest.mark.parametrize("architecture", MASK_DRIVEN_MODELS)
def test_long_packs_need_no_mask_and_give_the_plain_gradient(architecture, monkeypatch):
    masks, attend = [], torch.nn.functional.scaled_dot_product_attention
    plain, episodes = tiny_policy(architecture), long_episodes()
    sum(naive_logprobs(plain, each.prompt, each.completion).sum() for each in episodes).backward()
    network = Network(tiny_policy(architecture), 4096, recompute=True)
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *given, **options: masks.append(options["attn_mask"]) or attend(*given, **options),
    )
    [batch] = network.share_of(episodes)
    network.score(batch, 1.0).sum().backward()
    assert set(masks) == {None} and batch.tokens < sum(len(each.inputs) for each in episodes)
    assert_same_gradient(network.policy.model, plain.model, 1e-5)


def test_long_packs_and_a_chunked_head_stay_on_the_device():
    with PretendGpu():
        network = Network(tiny_policy(), 4096, Ranks(GPU))
        network.logits_per_chunk = 50 * 100
        [scores] = network.score_all(episodes := long_episodes(), 1.0)[-1:]
    torch.testing.assert_close(scores, naive_logprobs(tiny_policy(), episodes[-1].prompt, episodes[-1].completion))


@pytest.mark.parametrize("seed", range(5))
def test_ranks_get_nearly_equal_tokens(seed):
    rng, policy = random.Random(seed), tiny_policy()
    episodes = [Episode([1 + n // 8] * 9, rng.choices(range(50), k=rng.randrange(1, 100))) for n in range(200)]
    network, shares = Network(policy, 2048), []
    for rank in range(4):
        network.ranks = Ranks(policy.device, rank, 4)
        shares.append(network.share_of(episodes))
    tokens = [sum(batch.tokens for batch in share) for share in shares]
    assert sorted(index for share in shares for batch in share for index in batch.indices) == list(range(200))
    assert max(tokens) < 1.15 * min(tokens) and len(set(map(len, shares))) == 1


def test_out_of_memory_halves_the_micro_batch_and_gives_the_same_gradient():
    recipe, groups = Recipe(samples_per_prompt=4, kl=0), make_groups()
    roomy, cramped = make_learners(recipe), make_learners(recipe)
    network, passes = cramped.policy.network, []

    def fill_up(_, inputs, output):
        passes.append(inputs[0].numel())
        if inputs[0].numel() > 14:
            torch.empty(2**50)

    network.policy.model.get_input_embeddings().register_forward_hook(fill_up)
    for learners in (roomy, cramped):
        backward(learners, estimate_advantages(learners, groups))
    assert network.token_budget <= 14 < max(passes)
    assert_same_gradient(network.root, roomy.policy.network.root, 1e-5)


def test_ranks_that_run_out_of_memory_are_started_again_with_less(store):
    class Cramped(Rank):
        def call(self, command, on_progress):
            tokens = command.hardware.micro_batch_tokens or 2048
            if isinstance(command, Train) and tokens > 512:
                self.close()
                raise OutOfMemory(tokens // 2)
            super().call(command, on_progress)

    run = run_of(store, small_study("tiers.budgets=[1]"), worker=Cramped())
    assert last_checkpoint(store, run.manifest.arms[0].id).steps[0].metrics["micro_batch_tokens"] == 512
    assert "micro-batches of 512 tokens" in run.display.notes[-1]


@pytest.mark.parametrize(("mlp", "key_heads"), [(5.83, 1), (3.5, 2)])
@pytest.mark.parametrize(("precision", "length"), [("bfloat16", 40), ("bfloat16", 200), ("float32", 200)])
def test_the_estimate_follows_what_a_layer_keeps(tmp_path, mlp, key_heads, precision, length):
    sizes = {"hidden_size": 128, "intermediate_size": int(128 * mlp), "head_dim": 16, "num_attention_heads": 8}
    episodes = long_episodes(800 // length, length)

    def kept(layers):
        model = tiny_policy("qwen2", **sizes, num_key_value_heads=key_heads, num_hidden_layers=layers).model
        network, storages = Network(Policy(model, precision), 4096), {}
        [batch], weights = network.share_of(episodes), {each.shape for each in model.parameters()}

        def note(tensor):
            if tensor.shape not in weights and tensor.shape[::-1] not in weights:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            network.score(batch, 1.0)
        model.save_pretrained(tmp_path)
        return sum(storages.values()), batch.tokens

    (one, _), (two, tokens) = kept(1), kept(2)
    character_tokenizer().save_pretrained(tmp_path)
    estimate = layer_bytes(SimpleNamespace(**describe(tmp_path, "model")[1]), precision, tokens, length + 31)
    assert 0.97 < estimate / (two - one) < 1.25


def test_plan_chooses_only_what_the_study_leaves_out(store):
    def chosen(memory, more=""):
        hardware = f"hardware={{device: gpu, device_memory_gb: {memory}, sampler: builtin, sampling_batch: 1, {more}}}"
        study = small_study(hardware, "models.scratch={layers: 8, width: 128}")
        # As it is on its way to a worker.
        [arm] = plan_study(store, type(study).model_validate_json(study.model_dump_json())).arms
        return arm.tiers[0].micro_batch_tokens, arm.tiers[0].activation_checkpointing

    assert [chosen(memory) for memory in (80, 2.2, 1.35)] == [(16384, False), (4096, False), (4096, True)]
    assert chosen(80, "micro_batch_tokens: 2048") == (2048, False)
    assert chosen(1.35, "activation_checkpointing: false") == (1024, False)
