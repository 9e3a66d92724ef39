import pytest

from rlscale.components.core.errors import UserError
from rlscale.components.results.reading import analyse_study
from rlscale.components.storage.history import ArmHistory
from rlscale.components.study.planning.plan import plan_study
from support import climb, small_study


def test_the_plan_stores_nothing_and_matches_the_run(store):
    study = small_study("recipes.max_new_tokens=1", "tiers.budgets=[3, 10]")
    plan = plan_study(store, study)
    assert not store.backend.root.exists()
    [arm] = analyse_study(store, climb(store, study)).arms
    stored = sum(path.stat().st_size for path in store.backend.root.glob("arms/*/files/*/*"))
    assert [tier.flops for tier in plan.arms[0].tiers] == [tier.flops for tier in arm.tiers]
    # A plan cannot foresee the step that changes no weight, and so needs no evaluation of its own.
    evaluations = len({checkpoint.weights_id for checkpoint in ArmHistory(store, arm.id).checkpoints()})
    assert plan.arms[0].evaluation_flops_left / len(arm.curve) == arm.ledger.evaluation_flops / evaluations
    assert plan.arms[0].checkpoints == len(arm.curve)
    assert plan.checkpoint_bytes == pytest.approx(stored, rel=0.02)
    assert plan_study(store, study).flops_left == 0


def test_plan_warns_of_a_run_that_cannot_fit_and_shards_lower_the_estimate(store):
    settings = ["models.scratch={layers: 8, width: 256}", "hardware.ranks=[1, 8]", "hardware.micro_batch_tokens=64"]
    plan = plan_study(store, small_study(*settings, "hardware.device_memory_gb=1.1"))
    one, eight = (tier.memory_bytes for tier in plan.arms[0].tiers)
    assert one - 1e9 > 12 * plan.arms[0].parameters and eight < one
    assert "will probably not fit" in plan.notes[0]
    assert plan_study(store, small_study(*settings, "hardware.device_memory_gb=8")).notes == []


@pytest.mark.parametrize(
    ("key", "figure"),
    [
        ("recipes.samples_per_prompt", "flops_left"),
        ("recipes.prompts_per_step", "flops_left"),
        ("suites.samples", "evaluation_flops_left"),
        ("probes.samples", "probe_flops_left"),
    ],
)
def test_a_huge_count_is_priced_on_the_line_through_small_ones(store, key, figure):
    two, three, huge = (getattr(plan_study(store, small_study(f"{key}={n}")).arms[0], figure) for n in (2, 3, 10**12))
    assert three > two and huge == pytest.approx(two + (three - two) * (10**12 - 2))


def test_many_seeds_are_each_priced_like_one(store):
    one, many = (plan_study(store, small_study(f"seeds={list(range(count))}")) for count in (1, 1000))
    assert many.flops_left == 1000 * one.flops_left and len({arm.id for arm in many.arms}) == 1000


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["recipes.epochs=1e19"], "recipes.0.epochs"),
        (["models.scratch.width=320000"], "models.0.scratch: would have over 1,000,000,000 parameters"),
        ([f"seeds={list(range(1000))}", f"recipes={[{'name': n} for n in range(51)]}"], "51,000 arms, past the limit"),
    ],
)
def test_a_study_past_a_limit_is_refused_by_its_key(overrides, message):
    with pytest.raises(UserError, match=message):
        small_study(*overrides)
