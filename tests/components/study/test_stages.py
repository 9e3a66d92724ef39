import pytest
from safetensors.torch import load_file

from rlscale.components.core.errors import UserError
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.charts import arm_series
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.retention import collect_garbage
from rlscale.components.storage.store import store_at
from rlscale.components.study.export import export_checkpoint
from rlscale.components.study.planning.plan import plan_study
from support import prepare, run_of, small_study

TWO_ENVIRONMENTS = "environments.1={name: sums, source: 'generator:arithmetic', limit: 200, held_out: 0}"
BASE = ["tiers.budgets=[3, 8]", "recipes.reward=random", "recipes.kl=0.1"]


def with_stages(*stages, extra=()):
    """Make a study with a recipe for each list of stages."""
    return small_study(*BASE, *extra, f"grid.recipes.stages=[{', '.join(stages)}]")


def line_of(run, index=0):
    return ArmHistory(run.store, run.manifest.arms[index].id).checkpoints()


def weights(run, index=0):
    return {each.step: each.weights_id for each in line_of(run, index)}


def steps_of(run, index=0):
    return [step for checkpoint in line_of(run, index) for step in checkpoint.steps]


@pytest.fixture
def other(tmp_path):
    return store_at(str(tmp_path / "other"))


@pytest.mark.parametrize("staged_first", [False, True])
def test_a_staged_arm_is_the_plain_one_up_to_the_change_which_is_trained_once(store, other, staged_first):
    stage = "[{at: 5, lr: 0.01, samples_per_prompt: 4, prompts_per_step: 2, max_new_tokens: 1}]"
    study = with_stages(*[stage, "[]"][:: 1 if staged_first else -1])
    plan, run = plan_study(store, study), run_of(store, study)
    staged, plain = (0, 1) if staged_first else (1, 0)
    assert run.steps_trained == 8 + 3
    assert [step for step, each in weights(run, staged).items() if each == weights(run, plain)[step]] == [*range(6)]
    alone = run_of(other, with_stages(stage))
    assert weights(alone) == weights(run, staged)
    assert weights(run_of(other, with_stages("[]"))).items() <= weights(run, plain).items()
    after = [(step.metrics["lr"], step.cost.samples, step.cost.completion_tokens) for step in steps_of(run, staged)[5:]]
    assert after == [(0.01, 8, 8)] * 3
    result = analyse_study(store)
    assert [(each.step, each.changes["lr"]) for each in result.arms[staged].stages] == [(5, 0.01)]
    assert "staged" in result.arms[staged].diagnoses and "staged" not in result.arms[plain].diagnoses
    [mark] = [each for each in arm_series("a", result.arms[staged], "flops") if each.role == "stage"]
    assert mark.x == pytest.approx([sum(step.cost.flops for step in steps_of(run, staged)[:5])])
    trained = sum(step.cost.flops for step in steps_of(run, plain) + steps_of(run, staged)[5:])
    assert trained <= plan.flops_left < 1.05 * trained


@pytest.mark.parametrize("extra", [[], ["recipes.staleness=2"], ["recipes.lora={rank: 2}"], ["recipes.algorithm=ppo"]])
def test_stages_come_out_the_same_whether_or_not_the_trainer_restarts(store, other, extra):
    stages = "[{at: 2, samples_per_prompt: 4, reset_reference: true}, {at: 5, reset_optimizer: true}]"
    study = with_stages(stages, extra=extra)
    run = run_of(store, study)
    assert weights(run) == weights(run_of(other, study, restart_each_time=True))
    assert [step.cost.samples for step in steps_of(run)] == [32] * 2 + [16] * 6


def test_a_reset_brings_the_reference_to_the_policy_and_it_stays_there(store):
    run = run_of(store, with_stages("[]", "[{at: 5, reset_reference: true}, {at: 7, lr: 1e-3}]"))
    plain, reset = ([step.metrics["kl"] for step in steps_of(run, index)] for index in (0, 1))
    assert reset[5] < 1e-9 < 1e-4 < min(plain[5], reset[7])


def test_a_new_mixture_holds_at_once_and_does_not_make_up_for_the_past(store):
    stages = "[{at: 0, mixture: {sums: 0}}, {at: 5, mixture: {sums: 1}}, {at: 7, mixture: {largest_digit: 0}}]"
    run = run_of(store, with_stages(stages, extra=[TWO_ENVIRONMENTS]))
    drawn = [sorted(key[7:] for key in step.metrics if key.startswith("reward/")) for step in steps_of(run)]
    assert drawn == [["largest_digit"]] * 5 + [["largest_digit", "sums"]] * 2 + [["sums"]]


def test_a_stage_in_flops_begins_after_the_step_that_reaches_it(store):
    run = run_of(store, with_stages("[{at: 4.5e8, unit: flops, lr: 0.01}]"))
    steps = steps_of(run)
    first = [step.metrics["lr"] for step in steps].index(0.01)
    assert sum(each.cost.flops for each in steps[: first - 1]) < 4.5e8 <= sum(each.cost.flops for each in steps[:first])


@pytest.mark.parametrize(
    ("stage", "steps"),
    [("at: 4, lr: 0.01", 4), ("at: 2, reset_optimizer: true", 6), ("at: 2, lr: 0.01", 8)],
    ids=["from a kept state", "from weights alone", "from the start, since the state is gone"],
)
def test_an_arm_that_is_added_later_branches_from_what_is_stored(store, other, stage, steps):
    run_of(store, with_stages("[]", extra=[TWO_ENVIRONMENTS]))
    study = with_stages(f"[{{{stage}}}]", extra=[TWO_ENVIRONMENTS])
    plan, run = plan_study(store, study), run_of(store, study)
    assert run.steps_trained == steps
    assert plan.flops_left == pytest.approx(sum(step.cost.flops for step in steps_of(run)[-steps:]), rel=0.1)
    assert weights(run) == weights(run_of(other, study))


def test_a_shared_state_outlives_its_owner_moving_on_and_a_clean_up(store, other):
    run_of(store, with_stages("[]", "[{at: 5, lr: 0.01}]"), max_tiers=1)
    run_of(store, with_stages("[]"))
    collect_garbage(store, 1, dry_run=False)
    study = with_stages("[{at: 5, lr: 0.01}]")
    assert weights(run_of(store, study)) == weights(run_of(other, study)) and not store.damage


def test_a_longer_limit_must_fit_the_model(store):
    with pytest.raises(UserError, match="longer than the context"):
        prepare(store, with_stages("[{at: 5, max_new_tokens: 999}]"))


def test_a_decay_that_scores_highest_is_the_best_checkpoint_of_the_answer_and_of_the_export(store, tmp_path):
    learns = "recipes={prompts_per_step: 16, max_new_tokens: 1, kl: 0, lr: 1e-3}", "environments.held_out=96"
    result = analyse_study(store, run_of(store, small_study(*learns, "tiers.budgets=[4]", "decay.share=1")).manifest)
    [arm], best = result.arms, result.best_checkpoint
    assert (best.arm, best.step, best.score) == (arm.decays[0].name, 8, pytest.approx(arm.decays[0].score))
    exported = export_checkpoint(store, tmp_path / "best", None, "best")
    assert (exported.arm, exported.step) == (best.arm, 8) and f"step 8 of {best.arm}" in result.answer


def test_decay_is_a_side_branch_that_leaves_the_ladder_as_it_was(store, other, tmp_path):
    study = small_study(*BASE, "decay.share=0.5")
    plan, run = plan_study(store, study), run_of(store, study)
    assert weights(run) == weights(run_of(other, small_study(*BASE)))
    assert run.steps_trained == 8 + 2 + 4 and run_of(store, study).steps_trained == 0
    result = analyse_study(store)
    [arm] = result.arms
    assert [(each.tier, each.from_step, each.step) for each in arm.decays] == [(1, 3, 5), (2, 8, 12)]
    assert arm.curve[-1].step == 8 and not result.earlier_arms
    assert plan.cost.flops == pytest.approx(result.spending.flops, rel=0.1) and plan_study(store, study).flops_left == 0
    lines = [ArmHistory(store, name).checkpoints() for name in store.backend.children("arms")]
    rates = [step.metrics["lr"] for each in max(lines, key=lambda line: line[-1].step) for step in each.steps]
    assert rates == pytest.approx([1e-3] * 8 + [1e-3 * (1 - (k / 5) ** 0.5) for k in (1, 2, 3, 4)])
    assert export_checkpoint(store, tmp_path / "out", arm.decays[1].name, None).step == 12
    assert load_file(tmp_path / "out/model.safetensors")


def test_decay_that_is_set_late_retrains_nothing_for_a_tier_whose_state_is_gone(store):
    run_of(store, small_study(*BASE))
    study = small_study(*BASE, "decay.share=0.5")
    plan, run = plan_study(store, study), run_of(store, study)
    assert run.steps_trained == 4 and "Tier 1 of scratch/grpo/seed0 gets no decay" in run.display.notes[0]
    assert plan.flops_left == pytest.approx(line_of(run)[-1].ledger.flops / 2)
