"""Each analysis on simulated samples with a planted truth, and on pure noise."""

import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlscale.components.core.settings.spending import Prices
from rlscale.components.results.analyses.cost import Mix, cheapest, cost, forecast_mix, measured_mixes, voting_mixes
from rlscale.components.results.analyses.hacking import TwoVerifiers, format_gain, hacking
from rlscale.components.results.analyses.health import health
from rlscale.components.results.analyses.samples import (
    Samples,
    ability,
    constant_answer,
    ks_up_to,
    majority_votes,
    narrowing,
    sampling,
    vote_against_rl,
)
from rlscale.components.results.analyses.section import estimate, resample
from rlscale.components.results.analyses.thinking import Budgets, split_gain, thinking
from rlscale.components.results.analyses.transfer import transfer
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.estimate import Estimate
from support import simulated_curve

STAGES = ["Base model", "Step 9"]
FLOPS = np.r_[0, np.geomspace(1e10, 1e14, 9)]
TOKENS = np.geomspace(100, 10_000, 5)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def measured(rng, levels, problems=4000, samples=8):
    """[seed, ..., problem]"""
    return rng.binomial(samples, np.asarray(levels)[..., None], (1, *np.shape(levels), problems)) / samples


def budgets_of(rng, base, trained, base_tokens=TOKENS, **options):
    return Budgets(
        STAGES,
        FLOPS[[0, -1]],
        [100, 316, 1000, 3162],
        measured(rng, [base, trained], **options),
        np.array([base_tokens, TOKENS]),
    )


def votes_of(rng, chance, problems=100, n=32):
    """Wrong answers are spread over three."""
    right = rng.random((2, problems, n)) < chance
    wrong = rng.integers(3, size=right.shape).astype(str)
    votes = [
        [majority_votes(list(w), list(r), ks_up_to(n)) for w, r in zip(*stage, strict=True)]
        for stage in zip(wrong, right, strict=True)
    ]
    return Samples(STAGES, n, right.sum(axis=2)[None].astype(float), np.swapaxes(votes, 1, 2)[None])


def test_intervals_cover_nine_in_ten_and_widen_when_seeds_disagree(rng):
    intervals = [estimate(resample(rng.beta(2, 3, (1, 80)))) for _ in range(400)]
    assert 0.86 < np.mean([each.low <= 0.4 <= each.high for each in intervals]) < 0.96
    apart = estimate(resample(np.array([0.3, 0.4, 0.5])[:, None] * np.ones(1000)))
    assert apart.high - apart.low == pytest.approx(2 * 2.92 * 0.1 / 3**0.5, rel=0.2)


def test_ords_slopes_give_ords_figures_and_the_gain_is_split(rng):
    trained = np.linspace(0.2, 0.8, 5)
    budgets = budgets_of(rng, np.full(5, 0.2), trained, base_tokens=np.minimum(TOKENS, 1000))
    section = split_gain(budgets, FLOPS[1:], measured(rng, np.linspace(0.2, 0.8, 9)), None)
    figures = {name: each.score for name, each in section.figures.items()}
    assert figures["inference_20_to_80"] == pytest.approx(100, rel=0.1)
    assert figures["rl_20_to_80"] == pytest.approx(10_000, rel=0.15)
    assert figures["exchange_rate"] == pytest.approx(10**0.5, rel=0.03)
    assert [figures[name] for name in ("from_rl", "from_thinking", "token_multiplier")] == pytest.approx(
        [0.3, 0.3, 10], abs=0.01
    )
    assert thinking(budgets).figures["gain"].score == pytest.approx(0.6, abs=0.01)


def test_a_factor_beyond_the_data_or_the_ceiling_is_labelled(rng):
    budgets, curve = budgets_of(rng, np.full(5, 0.3), np.linspace(0.3, 0.5, 5)), measured(rng, np.linspace(0.3, 0.5, 9))
    assert [row[-1] for row in split_gain(budgets, FLOPS[1:], curve, None).tables[0].rows] == [
        "unknown",
        "unreachable",
    ]
    assert "rl_20_to_80" not in split_gain(budgets, FLOPS[1:], curve, None).figures
    near = split_gain(budgets, FLOPS[1:], measured(rng, np.linspace(0.3, 0.75, 9)), None)
    assert near.tables[0].rows[0][-1] == "extrapolation" and "rl_20_to_80" in near.figures
    capped = split_gain(budgets, FLOPS[1:], curve, Estimate(score=0.55, low=0.5, high=0.6))
    assert "rl_20_to_80" not in capped.figures and capped.tables[0].rows[0][-1] == "unreachable"


@given(st.lists(st.sampled_from(["right", "a", "b", None]), min_size=2, max_size=7))
def test_a_vote_of_one_is_the_mean_and_a_vote_of_all_is_the_majority(answers):
    one, everyone = majority_votes(answers, [each == "right" for each in answers], [1, len(answers)])
    tally = [answers.count(each) for each in ("right", "a", "b")]
    assert one == pytest.approx(tally[0] / len(answers))
    assert everyone == pytest.approx((0 < tally[0] == max(tally)) / tally.count(max(tally)))


def test_votes_of_some_are_close_to_all_subsets():
    answers = ["right"] * 6 + ["a"] * 4 + ["b", "c"]
    exact = np.mean([majority_votes(each, [a == "right" for a in each], [3])[0] for each in combinations(answers, 3)])
    assert majority_votes(answers, [each == "right" for each in answers], [3])[0] == pytest.approx(exact, abs=0.1)


def test_voting_helps_a_model_whose_commonest_answer_is_right(rng):
    section = sampling(votes_of(rng, 0.6))
    assert section.verdict == "yes" and section.figures["vote_gain"].score == pytest.approx(0.4, abs=0.03)


def counts_of(rng, base, trained, n=128):
    return Samples(STAGES, n, rng.binomial(n, np.repeat([base, trained], 200, axis=1))[None].astype(float))


def test_sharpening_new_ability_and_guessing_are_told_apart(rng):
    sharpened = ability(counts_of(rng, [0.2, 0.2, 0.2, 0.2, 0], [0.95, 0.95, 0.95, 0, 0]), 0)
    shares = [sharpened.figures[name].score for name in ("both", "base_only", "rl_only", "neither", "crossover")]
    assert sharpened.answer.startswith("Sharpening") and shares == pytest.approx([0.6, 0.2, 0, 0.2, 8], abs=0.01)
    taught = ability(counts_of(rng, [0.5, 0], [0.5, 0.5]), 0)
    assert taught.answer.startswith("New ability") and taught.figures["rl_only"].score == pytest.approx(0.5)
    lucky = ability(counts_of(rng, [0.008], [0.008]), 0)
    assert lucky.figures["rl_only"].score < 0.02 < 0.3 < lucky.figures["unclear"].score
    guessed = ability(counts_of(rng, [0.25, 0.25], [0.25, 0.9]), 0.25)
    assert "guessing alone" in guessed.answer and guessed.figures["neither"].score == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(("really_solved", "verdict"), [(0, "no"), (40, "yes")])
def test_learning_one_constant_answer_is_no_new_ability(really_solved, verdict):
    golds = [str(number % 5) for number in range(200)]
    said = [gold if number < really_solved else "3" for number, gold in enumerate(golds)]
    right = np.equal(said, golds)
    habit = constant_answer([(np.repeat(said, 16).tolist(), np.repeat(right, 16).tolist())], 16)
    section = ability(Samples(STAGES, 16, np.array([[0.0 * right, 16.0 * right]]), None, habit), 0)
    assert section.verdict == verdict and ("learned to answer '3'" in section.answer) == (verdict == "no")


def test_varied_mistakes_are_no_constant_answer(rng):
    assert constant_answer([(list(map(str, rng.integers(20, size=640))), [False] * 640)], 16) is None


def test_transfer_and_forgetting_are_found(rng):
    rising = np.linspace(0, 1, 10)
    suites = {
        name: measured(rng, 0.4 + gain * rising) for name, gain in (("main", 0.4), ("hard", 0.1), ("other", -0.1))
    }
    section = transfer(FLOPS, suites, ["hard", "other"], rng.normal([[[2.0], [2.3]]], 0.1, (1, 2, 200)))
    assert section.answer.startswith("Yes, to hard.") and len(section.warnings) == 2
    changes = [section.figures[name].score for name in ("gain_hard", "gain_other", "text_loss_change")]
    assert changes == pytest.approx([0.1, -0.1, 0.3], abs=0.02)


def graded(rng, gaps, **options):
    strict, hacked = measured(rng, np.full(10, 0.3), **options), measured(rng, gaps, **options)
    return TwoVerifiers(strict + hacked, strict, hacked)


def test_a_growing_gap_fires_the_alarm_and_a_constant_one_does_not(rng):
    section = hacking(FLOPS, graded(rng, np.linspace(0.05, 0.45, 10)))
    assert section.warnings[0].startswith("Alarm") and section.figures["gap_growth"].score == pytest.approx(
        0.4, abs=0.01
    )
    assert hacking(FLOPS, graded(rng, np.full(10, 0.2))).verdict == "no"


@pytest.mark.parametrize(
    ("readable", "accuracy", "expected"), [([0.2, 1], [0.5, 0.5], [0.4, 0]), ([1, 1], [0.2, 0.6], [0, 0.4])]
)
def test_format_is_told_from_correctness(rng, readable, accuracy, expected):
    answered = measured(rng, readable, samples=1, problems=9000)
    figures = format_gain(answered * measured(rng, accuracy, problems=9000), answered)[1]
    assert [figures["from_format"].score, figures["from_correctness"].score] == pytest.approx(expected, abs=0.02)


def test_costs_are_multiples_of_the_base_models():
    figures = cost(FLOPS, np.linspace(1, 4, 10)[:, None] * np.full(50, 1e9), pretraining=4e14).figures
    assert {name: each.score for name, each in figures.items()} == {
        "deployment_multiple": 4,
        "share_of_pretraining": 0.25,
        "training_multiple": 1.25,
    }


def test_more_rl_wins_from_the_break_even_on(rng):
    budgets = budgets_of(rng, [0.1, 0.2, 0.3, 0.4, 0.7], [0.3, 0.4, 0.7, 0.8, 0.8])
    mixes = measured_mixes("a", budgets, lambda tokens: 1e6 * tokens, 0.6)
    prices = Prices(gpu_hour=2, training_flops_per_second=1e12)
    few, many = (cheapest(mixes, 0.6, queries, prices, []) for queries in (11_000, 11_200))
    assert few.break_even_queries == pytest.approx(1e14 / (1e6 * 9000))
    assert [(plan.best.rl_flops, plan.best.thinking_budget) for plan in (few, many)] == [(0, None), (1e14, 1000)]
    assert many.best.money == pytest.approx(2 * (1e14 + 11_200 * 1e9) / 1e12 / 3600)


def test_a_target_past_the_data_is_an_extrapolation_or_above_the_ceiling(rng):
    assert "above the ceiling" in forecast_mix("a", diagnose(simulated_curve(rng, end=30_000)), 1, 0.9)
    early = diagnose(simulated_curve(rng, end=3000))
    assert "by 30,000 FLOPs" in (far := forecast_mix("a", early, 1, 0.95)) and "unknown" in far
    mix = forecast_mix("a", early, 1, 0.52)
    assert 3000 < mix.rl_flops < 8000 and "extrapolates" in cheapest([mix], 0.52, 1, Prices(), []).warnings[0]


def test_health_warns_of_each_planted_fault():
    fine = {"reward_bits": 0.5, "silent_groups": 0.3, "entropy": 1.0, "truncated": 0.01, "sampler_gap": 1e-5}
    assert (health([[fine] * 40]).verdict, health([[fine] * 40]).warnings) == ("yes", [])
    for name, value, words in [
        ("silent_groups", 0.95, "teach nothing"),
        ("entropy", 0.01, "Entropy has fallen"),
        ("truncated", 0.3, "cut off"),
        ("sampler_gap", 0.2, "sampler"),
    ]:
        # The other seed is sound, which must not hide it.
        section = health([[fine] * 40, [fine] * 20 + [fine | {name: value}] * 20])
        assert words in section.warnings[0] and section.verdict == "no" and section.answer.startswith("No,")
    assert health([[fine] * 3]).verdict == "cannot tell"


def test_a_run_whose_whole_answer_is_one_token_is_not_unhealthy_for_being_cut_off():
    cut = {"reward_bits": 0.5, "entropy": 1.0, "truncated": 1.0}
    assert [health([[cut | {"length": length}] * 40]).verdict for length in (1, 64)] == ["yes", "no"]


def test_a_gain_that_is_all_from_longer_thinking_is_not_called_rls(rng):
    base, tokens = [0.1, 0.2, 0.3, 0.3, 0.3], [[1, 10, 100, 100, 100], [1, 10, 100, 1000, 10_000]]
    curve = measured(rng, np.linspace(0.3, 0.8, 9))
    for trained, verdict in (([0.1, 0.2, 0.3, 0.55, 0.8], "no"), ([0.3, 0.5, 0.8, 0.8, 0.8], "yes")):
        budgets = replace(budgets_of(rng, base, trained), tokens=np.array(tokens, dtype=float))
        assert split_gain(budgets, FLOPS[1:], curve, None).verdict == verdict


def test_on_pure_noise_they_cannot_tell(rng):
    flat, small = np.full(10, 0.3), {"problems": 30, "samples": 2}
    verdicts = []
    for _ in range(20):
        budgets = budgets_of(rng, flat[:5], flat[:5], **small)
        sections = [
            thinking(budgets),
            sampling(votes_of(rng, 0.25, problems=20, n=8)),
            split_gain(budgets, FLOPS[1:], measured(rng, flat[1:], **small), None),
            ability(Samples(STAGES, 8, rng.binomial(8, 0.1, (1, 2, 30)).astype(float)), 0),
            transfer(FLOPS, {name: measured(rng, flat, **small) for name in "ab"}, ["b"], None),
            hacking(FLOPS, graded(rng, flat, **small)),
        ]
        verdicts.append([section.verdict for section in sections])
    assert (np.array(verdicts) == "yes").mean(axis=0).max() <= 0.1
    assert (np.array(verdicts) == "cannot tell").mean(axis=0).min() >= 0.75


def test_the_base_models_vote_is_cheapest_for_few_queries_and_rl_for_many(rng):
    ks = ks_up_to(32)
    votes = measured(rng, [np.linspace(0.5, 0.8, len(ks)), np.full(len(ks), 0.75)])
    samples = Samples(STAGES, 32, 32 * votes[:, :, 0], votes, flops=[0, 1e14], tokens=[100, 200])

    def query_flops(tokens, count=1):
        return 1e6 * tokens * count

    [vote] = voting_mixes("base", samples, query_flops, 0.7)
    assert (vote.rl_flops, vote.votes, vote.flops_per_query) == (0, 16, 1.6e9)
    trained = Mix(name="a", rl_flops=1e14, thinking_budget=None, score=vote.score, flops_per_query=query_flops(200))
    few, many = (cheapest([vote, trained], 0.7, queries, Prices(), []) for queries in (1e3, 1e6))
    assert (few.best.name, many.best.name) == ("base", "a") and "a majority vote of 16 samples" in few.answer
    assert few.break_even_queries == pytest.approx(1e14 / 1.4e9)
    assert re.search(
        "a vote of 32 samples scores as well .* for 16 times the FLOPs", vote_against_rl(samples, query_flops)
    )


def test_a_fall_in_pass_at_k_is_told_only_if_pass_at_1_rose(rng):
    base, sharp = np.full(300, 0.2), np.arange(300) % 2
    told = narrowing(counts_of(rng, base, sharp))
    assert re.match(r"While pass@1 rose from 0.\d+ to 0.500, pass@128 fell from 1.000 to 0.500", told)
    assert narrowing(counts_of(rng, base, base + 0.3)) is None and narrowing(counts_of(rng, base + 0.6, sharp)) is None
