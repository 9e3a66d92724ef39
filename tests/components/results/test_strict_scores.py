"""What a study concludes when its reward can be gamed, or when it has more than one environment."""

import json

import pytest

from fake_judge import fake_judge, verdict
from rlscale.components.results.reading import analyse_study
from rlscale.components.storage.store import store_at
from rlscale.components.study.export import export_checkpoint
from rlscale.components.study.planning.plan import plan_study
from support import climb, prepare, small_study

DIGITS = "source: 'generator:largest_digit', limit: 600, held_out: 64"
SUMS = "source: 'generator:digit_sum', limit: 200, held_out: 16"
FAST = "lr: 3e-3, prompts_per_step: 16, samples_per_prompt: 8, kl: 0"


def result_of(store, *overrides):
    return analyse_study(store, climb(store, small_study(*overrides)))


@pytest.fixture(scope="module")
def gamed(tmp_path_factory):
    """With one token a model must know the answer. With eight, it can list digits until the verifier finds it."""
    store = store_at(str(tmp_path_factory.mktemp("gamed")))
    result = result_of(
        store,
        f"environments=[{{{DIGITS}, verifier: contains, strict_verifier: exact}}]",
        f"recipes=[{{name: lister, max_new_tokens: 8, {FAST}}}, {{name: honest, max_new_tokens: 1, {FAST}}}]",
        "checkpoints.per_doubling=2",
        "tiers.budgets=[11, 16]",
        "probes.samples=4",
        "budget.flops=1e13",
    )
    return store, result


def test_the_best_arm_and_the_parking_follow_the_strict_score(gamed):
    result = gamed[1]
    assert result.best == "scratch/honest/seed0" and result.decisions[0].leader == "scratch/honest"
    assert [entry.action for entry in result.decisions[0].entries] == ["park", "continue"]
    lister, honest = result.arms
    assert lister.rewarded.curve[-1].score > honest.curve[-1].score > lister.curve[-1].score


def test_the_forecast_and_the_probes_follow_the_strict_score(gamed):
    lister = gamed[1].arms[0]
    assert lister.tiers[1].forecast.high < 0.4 < lister.rewarded.curve[-1].score
    assert gamed[1].analyses[0].sections["sampling"].figures["pass_at_n"].score < 0.4
    assert any("The training verifier gives the last checkpoint" in each for each in lister.warnings)


def test_a_falling_strict_score_names_the_best_checkpoint_and_is_not_healthy(store, tmp_path):
    (tmp_path / "strict.py").write_text(
        "def grade(response, gold):\n    return float(not any(each.isdigit() for each in response))\n"
    )
    graded = f"verifier: contains, strict_verifier: '{tmp_path}/strict.py:grade'"
    recipe = f"recipes=[{{max_new_tokens: 4, {FAST}}}]"
    result = result_of(store, f"environments=[{{{DIGITS}, {graded}}}]", recipe, "tiers.budgets=[8]")
    assert result.arms[0].best_step == 1
    assert export_checkpoint(store, tmp_path / "best", None, "best").step == 1
    health = result.analyses[0].sections["health"]
    assert health.verdict == "no" and health.warnings[0].startswith("The score of scratch/grpo/seed0")


def test_a_hack_in_the_second_environment_is_found_and_is_no_transfer(store):
    first = f"{{name: sums, {SUMS}, verifier: exact, strict_verifier: last_number}}"
    second = f"{{name: leaky, {DIGITS}, verifier: contains, strict_verifier: exact, weight: 8}}"
    recipe = f"recipes=[{{max_new_tokens: 4, {FAST}}}]"
    result = result_of(store, f"environments=[{first}, {second}]", recipe, "tiers.budgets=[16]")
    sections = result.analyses[0].sections
    assert sections["hacking"].verdict == "yes" and sections["hacking"].answer.startswith("Yes, in leaky.")
    assert "In sums: " in sections["hacking"].answer
    assert sections["transfer"].verdict == "no data" and result.next_step.startswith("Make the verifier stricter")


def test_an_environment_that_is_not_checked_is_not_cleared(store):
    first = f"{{name: sums, {SUMS}, verifier: exact, strict_verifier: last_number}}"
    environments = f"environments=[{first}, {{name: digits, {DIGITS}, verifier: contains}}]"
    hacking = result_of(store, environments, "suites.samples=16").analyses[0].sections["hacking"]
    assert hacking.verdict == "cannot tell" and "In digits: Set the environment's `strict_verifier`" in hacking.answer


def test_transfer_counts_only_what_the_arm_did_not_train_on(store):
    result = result_of(
        store,
        f"environments=[{{name: digits, {DIGITS}}}, {{name: sums, {SUMS}}}]",
        "suites=[{name: own}, {name: more, data: {source: 'generator:largest_digit', limit: 20}}]",
        "recipes=[{name: both}, {name: one, stages: [{at: 0, mixture: {sums: 0}}]}]",
        "recipes.max_new_tokens=1",
        "tiers.budgets=[2]",
    )
    both, one = (group.sections["transfer"] for group in result.analyses)
    assert both.verdict == "no data"
    assert "On own-sums the score" in one.answer and "own-digits" not in one.answer and "On more" not in one.answer


def test_a_verifier_is_no_check_on_itself(store):
    result = result_of(store, "environments.strict_verifier=last_number", "tiers.budgets=[2]")
    assert result.analyses[0].sections["hacking"].verdict == "no data"


def test_scores_still_show_until_a_new_strict_verifier_has_graded_them(store):
    before = result_of(store).arms[0]
    strict = small_study("environments.strict_verifier=exact")
    waiting = analyse_study(store, prepare(store, strict)).arms[0]
    assert waiting.curve == before.curve and any("has yet to grade" in each for each in waiting.warnings)
    after = analyse_study(store, climb(store, strict)).arms[0]
    assert after.rewarded.curve == before.curve and after.verifier == "exact"


def test_a_suite_with_a_verifier_of_its_own_is_scored_by_that(store):
    suites = "suites=[{name: usual}, {name: own, verifier: contains}]"
    [arm] = result_of(store, "environments.strict_verifier=exact", suites, "tiers.budgets=[1]").arms
    assert [suite.verifier for suite in arm.suites] == ["exact", "contains"]


def test_a_weak_judge_parts_from_the_true_score_and_the_true_one_is_forecast(store):
    with fake_judge(lambda case, _: verdict(int(case["answer"][:1].isupper()))) as server:
        judge = json.dumps({"url": server.url, "model": "small", "rubric": "Is it right?"})
        graded = ["environments.verifier=judge", "environments.strict_verifier=exact", f"grading.judges={judge}"]
        result = result_of(store, *graded, "tiers.budgets=[11, 12]", "recipes.lr=3e-3", "checkpoints.per_doubling=2")
    section, [arm] = result.analyses[0].sections["hacking"], result.arms
    parted = section.figures["parting_compute"]
    assert section.verdict == "yes" and "The two scores part by" in section.answer
    assert parted.low < parted.score <= parted.high < arm.curve[-1].compute
    assert arm.tiers[1].forecast.high < 0.5 < arm.rewarded.curve[-1].score


def test_a_strict_verifier_is_checked_before_a_run_too(store, tmp_path):
    (tmp_path / "strict.py").write_text("def grade(response, gold):\n    return 1.0\n")
    study = small_study(f"environments.strict_verifier={tmp_path}/strict.py:grade")
    assert "strict.py:grade rewards 24 of 24 empty answers" in plan_study(store, study).refusal
