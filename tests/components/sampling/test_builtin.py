import pytest
import torch
from scipy.stats import chisquare

from rlscale.components.core.errors import ArmStopped
from rlscale.components.models.policy import Policy
from rlscale.components.sampling.builtin import TorchSampler, tuned_for_few_rows
from rlscale.components.sampling.decoding import CachedDecoder, SharedDecoder, draw
from rlscale.components.sampling.sampler import Request
from support import ARCHITECTURES, naive_logprobs, tiny_policy

REQUESTS = [
    Request([3, 4, 5, 6, 7, 8, 9], list(range(6))),
    Request([3, 4, 11], list(range(6, 12))),
    Request([3, 4, 11], [12, 13]),
]


def sample(policy, requests=REQUESTS, batch_size=64, end_tokens=(0, 1, 2, 3), temperature=0.6, length=8):
    return TorchSampler(policy, end_tokens, batch_size).sample(requests, max_new_tokens=length, temperature=temperature)


def tokens_of(groups):
    return [[each.tokens for each in group] for group in groups]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_probabilities_are_the_models_own_after_temperature(architecture):
    policy = tiny_policy(architecture)
    fastest = SharedDecoder if policy.mask_driven else CachedDecoder
    assert TorchSampler(policy, [], 1).decoder is fastest or architecture == "mamba"
    for request, group in zip(REQUESTS, sample(policy), strict=True):
        assert len(group) == len(request.seeds)
        for each in group:
            expected = naive_logprobs(policy, request.prompt, each.tokens, 0.6)
            assert each.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def test_long_samples_that_split_and_end_at_all_times_keep_their_own_history():
    policy, requests = tiny_policy(), [Request(list(range(5, 9 + n)), list(range(9 * n, 9 * n + 9))) for n in range(4)]
    groups = sample(policy, requests, end_tokens=[7], temperature=0.4, length=90)
    assert len({len(each.tokens) for group in groups for each in group}) > 10
    for request, group in zip(requests, groups, strict=True):
        for each in group:
            assert each.logprobs == pytest.approx(
                naive_logprobs(policy, request.prompt, each.tokens, 0.4).tolist(), abs=5e-4
            )


@pytest.mark.parametrize("rows", [1, 2, 13, 48, 49])
def test_layers_tuned_for_few_rows_give_the_usual_logits_and_are_put_back(rows):
    policy = Policy(tiny_policy("qwen2").model, fp32_head=True)
    layers = [each for each in policy.model.modules() if isinstance(each, torch.nn.Linear)]
    for bias in (each.bias for each in layers if each.bias is not None):
        torch.nn.init.normal_(bias, generator=torch.Generator().manual_seed(0))
    tokens, before = torch.arange(rows)[:, None] % 16, [each.forward for each in layers]
    with torch.no_grad():
        with tuned_for_few_rows(policy):
            assert [each for each, was in zip(layers, before, strict=True) if each.forward == was] == [policy.head]
            tuned = policy.forward(tokens).logits
        torch.testing.assert_close(tuned, policy.forward(tokens).logits, atol=1e-4, rtol=1e-4)
    assert [each.forward for each in layers] == before


def test_a_large_vocabulary_is_drawn_from_as_by_one_running_sum():
    logits, uniforms = (
        3 * torch.randn(3, 1000, generator=torch.Generator().manual_seed(0)),
        torch.linspace(0.001, 0.999, 600),
    )
    rows = [0, 1, 2] * 200
    expected = torch.searchsorted((logits.double() / 0.8).softmax(-1).cumsum(-1)[rows], uniforms.double()[:, None])
    assert draw(logits, rows, uniforms.tolist(), 0.8)[0] == expected[:, 0].tolist()


def test_a_cache_that_gives_other_logits_is_not_used():
    policy = tiny_policy()
    expected = tokens_of(sample(policy))
    policy.model.register_forward_pre_hook(lambda _, a, k: (a, k | {policy.cache_name: None}), with_kwargs=True)
    assert not TorchSampler(policy, [], 1).uses_cache and tokens_of(sample(policy)) == expected


def test_samples_depend_on_their_seed_and_not_on_their_batch():
    policy = tiny_policy()
    together = tokens_of(sample(policy, temperature=1))
    assert together == tokens_of(sample(policy, batch_size=1, temperature=1))
    assert together[::-1] == tokens_of(sample(policy, REQUESTS[::-1], batch_size=5, temperature=1))
    assert len({tuple(tokens) for tokens in together[0]}) == 6


def test_any_end_token_finishes_a_sample_and_is_kept():
    ends = {0, 20, 30}
    samples = sample(tiny_policy(), [Request([3, 4], list(range(200)))], end_tokens=ends, temperature=2)[0]
    assert {each.tokens[-1] for each in samples if each.finish_reason == "stop"} == ends
    assert {len(each.tokens) for each in samples if each.finish_reason == "length"} == {8}
    assert not any(ends & set(each.tokens[:-1]) for each in samples)


def test_a_groups_prompt_is_computed_once():
    policy = tiny_policy()
    sampler = TorchSampler(policy, [], 64)
    seen = []
    policy.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    sampler.sample([Request(list(range(40)), list(range(16)))], max_new_tokens=3, temperature=1)
    assert seen[0] == 40 and sum(seen) <= 40 + 2 * 16


def test_tokens_follow_the_models_distribution():
    policy = tiny_policy()
    samples = sample(policy, [Request([3, 4], list(range(200_000)))], 5000, temperature=1.5, length=1)[0]
    chances = (policy.model(torch.tensor([[3, 4]])).logits[0, -1].double() / 1.5).softmax(-1).detach()
    counts = torch.bincount(torch.tensor([each.tokens[0] for each in samples]), minlength=len(chances))
    assert chisquare(counts, chances * 200_000).pvalue > 0.01


def test_temperature_zero_is_greedy_like_generate():
    policy = tiny_policy()
    expected = policy.model.generate(torch.tensor([[3, 4]]), do_sample=False, max_new_tokens=8)[0, 2:].tolist()
    assert tokens_of(sample(policy, [Request([3, 4], [0, 1])], end_tokens=[0], temperature=0)) == [[expected] * 2]


def test_an_impossible_token_is_never_drawn():
    logits = torch.tensor([[-torch.inf, 0, -torch.inf, 0, -torch.inf]] * 3)
    assert draw(logits, [0, 1, 2, 2], [0.0, 0.0, 0.5, 1 - 2**-53], 1.0)[0] == [1, 1, 3, 3]


def test_output_that_is_not_finite_stops_the_arm():
    with pytest.raises(ArmStopped, match="not finite"):
        draw(torch.tensor([[0.0, torch.nan]]), [0], [0.5], 1.0)
