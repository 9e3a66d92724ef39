import json
import runpy
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlscale
from rlscale.components.budget.prices import OVERHEAD_KEY, Overhead
from rlscale.components.budget.step_time import DOUBT, Batch, Machine, TimeConstants
from rlscale.components.core.settings.gpus import GPUS
from rlscale.components.study.planning.plan import plan_study
from support import call_cli, prepare, run_of, small_study

QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
DENSE = QWEN3 | {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
EXPERTS = QWEN3 | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
}
CONFIGS = {
    "dense": DENSE | {"num_key_value_heads": 8},
    "experts": EXPERTS | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
}


@pytest.fixture(scope="module")
def published():
    return runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/step_time.py"))


@pytest.fixture
def study(tmp_path):
    """An 8B and a 30B-A3B on a cluster, of which this machine has only the configs."""
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    keys = {
        "models": [str(tmp_path / name) for name in CONFIGS],
        "environments": {"source": "generator:digit_sum", "verifier": "last_number", "limit": 300, "held_out": 20},
        "recipes": {"prompts_per_step": 128, "samples_per_prompt": 16, "max_new_tokens": 4096},
        "tiers": {"unit": "steps", "budgets": [100, 400]},
        "precision": "bfloat16",
        "hardware": {"launcher": "slurm", "gpu": "h100", "ranks": [16, 32]},
        "prices": {"gpu_hour": 2.5, "answer_tokens": 1000},
    }
    (file := tmp_path / "request.yaml").write_text(json.dumps(keys))
    return file


def test_the_shipped_constants_are_those_that_the_published_runs_give(published):
    runs = published["nemo_rl"]() + published["verl"]()
    assert astuple(published["fit"](runs)) == pytest.approx(astuple(TimeConstants()), rel=0.03)


@given(st.sampled_from(list(GPUS)), st.integers(1, 512), st.integers(1, 4096), st.integers(1, 4000), st.booleans())
def test_more_work_takes_longer_and_more_gpus_take_less_time_but_more_gpu_hours(
    published, gpu, gpus, samples, answer, has_experts
):
    machine = Machine(published["architecture"]("Qwen3-30B-A3B" if has_experts else "Qwen2-7B"), GPUS[gpu], gpus)
    batch = Batch(samples, 100, answer, 4096)

    def seconds(machine=machine, passes=5, is_stale=False, **changes):
        return machine.step_seconds(replace(batch, **changes), passes, is_stale=is_stale)

    assert 0 < machine.least_step_seconds(batch, 5, is_stale=False) <= seconds() / DOUBT
    assert seconds(is_stale=True) < seconds() < min(seconds(passes=6), seconds(samples=2 * samples))
    assert seconds() < seconds(answer=answer + 90)
    assert seconds() / 2 < seconds(replace(machine, gpus=2 * gpus)) < seconds()


def test_a_cluster_is_planned_from_configs_alone_and_the_parts_add_up(study, store):
    plan = rlscale.plan(study)
    dense, experts = plan.arms
    assert (round(dense.parameters / 1e8), round(experts.parameters / 1e8), plan.gpu) == (82, 305, "H100")
    # NeMo RL takes 41 GPU-hours for the same 100 steps of an 8B on 16 H100s.
    assert dense.tiers[0].cost.device_hours.low < 41 < dense.tiers[0].cost.device_hours.high
    assert plan.cost.money.high / plan.cost.money.low == pytest.approx(2.5, abs=0.01)
    for parts in (plan.arms, plan.tiers, [tier for arm in plan.arms for tier in arm.tiers]):
        assert sum(each.cost.money.low for each in parts) == pytest.approx(plan.cost.money.low)
    first, second = (tier.cost for tier in plan.tiers)
    assert plan.cost.days.low == pytest.approx((first.device_hours.low / 16 + second.device_hours.low / 32) / 24)
    assert plan.cost_with_parking.money.low == pytest.approx(first.money.low + second.money.low / 2)
    assert 0 < plan.evaluation_cost.money.low < 0.1 * plan.cost.money.low
    assert list(dense.epochs.values()) == [pytest.approx(400 * 128 / plan.data[0].kept)]
    assert not plan.previews and sum("can be planned but not run" in note for note in plan.notes) == 2
    with pytest.raises(rlscale.UserError, match="has no safetensors weights"):
        prepare(store, rlscale.load_study(study))

    side_by_side = rlscale.plan(study, ["hardware.parallel_arms=2"]).cost
    assert side_by_side.money == plan.cost.money and side_by_side.days == experts.cost.days
    assert rlscale.plan(study, ["prices.answer_tokens=null"]).cost.money.low > 1.5 * plan.cost.money.low
    assert rlscale.plan(study, ["hardware.gpu=A100"]).cost.days.low > 1.3 * plan.cost.days.low


def test_the_fewest_gpus_fit_and_half_as_many_do_not(study):
    def misfits(ranks, for_vllm):
        settings = [f"hardware.ranks={ranks}", f"hardware.vllm={{gpus: {for_vllm}, tensor_parallel: {for_vllm or 1}}}"]
        return [
            note for note in rlscale.plan(study, settings).notes if note.startswith("experts") and "not fit" in note
        ]

    fewest = rlscale.plan(study).arms[1].fewest_gpus
    assert not misfits(fewest.ranks, fewest.for_vllm) and misfits(fewest.ranks // 4, fewest.for_vllm)
    assert "in a vLLM server" in misfits(fewest.ranks, 0)[0]


@pytest.mark.parametrize("hardware", ["{launcher: slurm, ranks: 16}", "{ranks: 16}", "{sampler: vllm, ranks: 16}"])
def test_with_no_gpu_named_a_laptop_is_not_priced_in_its_place(study, hardware):
    named = rlscale.plan(study, ["hardware.ranks=16"])
    plan = rlscale.plan(study, ["hardware=null", f"hardware={hardware}"])
    assert (plan.cost, plan.arms[0].tiers) == (named.cost, named.arms[0].tiers) and "for an H100" in plan.notes[0]


def test_a_log_of_the_labs_own_trainer_overrules_the_published_speeds(study, tmp_path):
    seconds = [900] * 10 + [300] * 30
    lines = [f"{step},{step / 100},{took},500" for step, took in enumerate(seconds, 1)]
    (log := tmp_path / "ours.csv").write_text("\n".join(["step,accuracy,timing_s/step,response_length/mean", *lines]))
    settings, about = ["prices.answer_tokens=null"], {"log_devices": 16, "log_model": "dense"}
    plan = rlscale.plan(study, settings, log=log, **about)
    own, other = (arm.tiers[0].cost.device_hours for arm in plan.arms)
    assert own.middle == pytest.approx(100 * 300 * 16 / 3600, rel=0.1) and own.high / own.low < 1.4
    assert other.high / other.low == pytest.approx(2.5, abs=0.01) and other.middle > own.middle
    assert plan.answer_tokens == 500 and "the speed in ours.csv" in plan.cost_basis

    def with_tokens(tokens):
        rows = [f"{step},{step / 100},300,{tokens}" for step in range(1, 41)]
        log.write_text("\n".join(["step,accuracy,timing_s/step,perf/total_num_tokens", *rows]))
        return rlscale.plan(study, log=log, **about).arms[0].tiers[0].cost.device_hours

    # The study's steps have about 2,048 x 1,000 tokens.
    half_as_large = with_tokens(1_024_000)
    assert half_as_large.middle == pytest.approx(2 * 100 * 300 * 16 / 3600, rel=0.1)
    assert half_as_large.high / half_as_large.low == pytest.approx(2.5, abs=0.01)
    with pytest.raises(rlscale.UserError, match="has 60,000 tokens"):
        with_tokens(60_000)
    for left_out, advice in [("log_devices", "--log-devices 8"), ("log_model", "--log-model")]:
        with pytest.raises(rlscale.UserError, match=advice):
            rlscale.plan(study, log=log, **about | {left_out: None})
    log.write_text("step,accuracy\n" + "\n".join(f"{step},{score}" for step, score in enumerate(np.linspace(0, 1, 9))))
    with pytest.raises(rlscale.UserError, match="does not say how long its steps took"):
        rlscale.plan(study, log=log, **about)


def test_the_page_has_what_the_terminal_says_and_fits_a_phone(study, tmp_path, page):
    printed = call_cli("plan", study, "--report", file := tmp_path / "request.html").stdout
    page.goto(file.as_uri())
    sentences = page.locator(".fact p").all_inner_texts()
    assert len(sentences) == 6 and all(each in printed for each in sentences)
    assert page.locator("tbody tr").count() == 4 and page.locator(".fact b").first.inner_text().startswith("$")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_time_that_is_in_no_ledger_is_priced_for_each_checkpoint_to_come(store):
    study = small_study("tiers.budgets=[4, 64]", "checkpoints={first_step: 1, per_doubling: 1}")
    run_of(store, study, max_tiers=1)

    def hours_with(overhead):
        store.update(OVERHEAD_KEY, Overhead, lambda _: Overhead(device_hours=overhead))
        return plan_study(store, study).cost.device_hours.low

    # There were steps 0, 1, 2 and 4, and 8, 16, 32 and 64 are to come.
    assert hours_with(2.0) - hours_with(0.0) == pytest.approx(2.0)
