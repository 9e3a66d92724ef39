import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import rlscale
from other_trainers import always_saying, base_model, save_like_trl, score, trained, trl_trainer, unseen_study
from rlscale import UserError
from rlscale.components.budget.account import Account
from rlscale.components.drivers.folder.records import external_arms
from rlscale.components.models.weights import load_policy
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.html import render_report
from rlscale.components.runtime.rank import Rank
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import load_manifest
from rlscale.components.storage.retention import collect_garbage
from rlscale.components.study.export import export_checkpoint
from support import chat_model, climb, small_study, write_jsonl


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def study(base):
    return unseen_study(f"models={base}", "recipes.max_new_tokens=1")


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "run").mkdir()
    return path


def steps_of(result):
    return [point.step for point in result.arms[-1].curve]


def scored_weights(store, step):
    [arm] = external_arms(store, load_manifest(store))
    checkpoint = next(each for each in ArmHistory(store, arm.id).checkpoints() if each.step == step)
    return load_policy(store, arm, checkpoint).model.state_dict()


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("lora", [False, True])
def test_a_real_trl_run_is_followed_while_it_trains_and_deletes(store, base, study, folder, lora):
    looks = []

    class Look(TrainerCallback):
        def on_save(self, args, state, control, **_):
            before, grad = contents(folder), torch.is_grad_enabled()
            looks.append(score(store, study, folder))
            assert contents(folder) == before and torch.is_grad_enabled() == grad

    settings = {"max_steps": 16, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    (trainer := trl_trainer(base, folder, lora=lora, callbacks=[Look()], **settings)).train()

    assert [steps for _, _, steps in looks] == [[0, 2], *([step] for step in range(4, 17, 2))]
    assert [result.arms[0].status for result, _, _ in looks] == ["waiting"] * 7 + ["finished"]
    [arm] = looks[-1][0].arms
    assert steps_of(looks[-1][0]) == list(range(0, 17, 2)) and not (folder / "checkpoint-2").exists()
    assert (arm.compute_unit, arm.ledger.tokens) == ("flops", trainer.state.num_input_tokens_seen)
    assert "entropy" in looks[-1][0].analyses[0].sections["health"].figures
    # The study's tiers of 2 and 5 steps go on as 10 and 20, and the sixth point came at step 10.
    assert [(tier.budget, tier.forecast and tier.forecast.from_step) for tier in arm.tiers[2:]] == [
        (10, None),
        (20, 10),
    ]
    theirs = trainer.model.merge_and_unload() if isinstance(trainer.model, PeftModel) else trainer.model
    torch.testing.assert_close(scored_weights(store, 16), theirs.state_dict())
    assert not torch.equal(
        scored_weights(store, 16)["model.layers.0.mlp.up_proj.weight"],
        scored_weights(store, 0)["model.layers.0.mlp.up_proj.weight"],
    )
    assert score(store, study, folder)[2] == []


def test_our_own_checkpoints_read_as_another_trainers_get_our_flops_and_one_comparison(store, base, folder):
    study = unseen_study(
        f"models={base}", "recipes.max_new_tokens=1", "tiers.budgets=[8]", "checkpoints.per_doubling=4"
    )
    manifest = climb(store, study)
    [own], spent = analyse_study(store).arms, Account(store, manifest).read_store().flops
    for point in own.curve[1:]:
        export_checkpoint(store, place := folder / f"checkpoint-{point.step}", None, point.step)
        (place / "trainer_state.json").write_text(
            json.dumps({"log_history": [], "num_input_tokens_seen": point.tokens})
        )

    result, _, steps = score(store, study, folder)

    ours, theirs = result.arms
    assert 0 not in steps and ours.curve == own.curve and theirs.curve[0].score == own.curve[0].score
    assert [point.flops for point in theirs.curve] == pytest.approx([point.flops for point in own.curve], rel=0.02)
    assert [entry.name.partition("/")[2] for entry in result.comparison.entries] == ["grpo", "external-run"]
    # A budget pays for scoring another trainer's checkpoints, and not for training them. Step 0 was paid for.
    scoring = theirs.ledger.evaluation_flops * len(steps) / (len(steps) + 1)
    assert Account(store, manifest).read_store().flops - spent == pytest.approx(scoring)
    assert [arm.name for arm in climb(store, study).arms] == [own.name] and len(analyse_study(store).arms) == 2


def test_with_no_token_counts_the_compute_is_steps_and_never_called_flops(store, base, folder):
    study = unseen_study(f"models={base}", "tiers={unit: flops, budgets: [2e9]}", "checkpoints.per_doubling=4")
    manifest = climb(store, study)
    for step in range(10, 70, 10):
        trained(base, step).save_pretrained(folder / f"global_step_{step}/actor/huggingface")

    result, _, _ = score(store, study, folder)

    own, arm = result.arms
    assert (own.compute_unit, arm.compute_unit, arm.tier_unit, result.compute_unit) == ("flops", *["steps"] * 3)
    assert [(p.compute, p.flops, p.tokens) for p in arm.curve] == [(step, None, None) for step in range(0, 70, 10)]
    assert (arm.tiers[-1].forecast.compute, arm.tiers[-1].forecast.flops, arm.ledger.flops) == (80, None, None)
    assert "FLOPs" not in arm.answer and "compared by steps" in result.comparison.warnings[0]
    assert result.analyses[1].sections["cost"].plot.x_label == "RL compute (steps)"
    assert "Compute is in steps" in render_report(store, manifest, result)

    lines = (f"step:{step} - actor/entropy:0.5 - perf/total_num_tokens:{100 + step}\n" for step in range(1, 61))
    (log := folder.with_name("verl.log")).write_text("".join(lines))
    result, _, steps = score(store, study, folder, log=str(log))
    assert steps == [] and result.compute_unit == "flops" and result.arms[1].curve[1].tokens == 1055
    assert score(store, study, folder)[0].arms[1].curve == result.arms[1].curve


def write_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("not read")


LAYOUTS = {
    "verl": lambda model, run: model.save_pretrained(run / "global_step_3/actor/huggingface"),
    "older verl": lambda model, run: model.save_pretrained(run / "actor/global_step_3"),
    "OpenRLHF": lambda model, run: model.save_pretrained(run / "ckpt/global_step3_hf"),
    "OpenRLHF with its best": lambda model, run: [
        model.save_pretrained(run / name) for name in ("global_step3_hf", "best_global_step2_hf")
    ],
    "NeMo RL, while it saves the next": lambda model, run: [
        model.save_pretrained(run / name / "policy/weights/model/consolidated") for name in ("step_3", "tmp_step_4")
    ],
    "prime-rl, converted": lambda model, run: (
        model.save_pretrained(run / "checkpoints/step_3/weights"),
        write_files(run, "checkpoints/step_3/trainer/__0_0.distcp", "rollouts/step_4/rank_0.bin"),
    ),
    "in two forms": lambda model, run: [model.save_pretrained(run / name) for name in ("step3", "step3-merged")],
    "in a folder named by its length": lambda model, run: model.save_pretrained(run / "grpo-steps500/checkpoint-3"),
    "saved by hand, with no state": lambda model, run: (
        model.save_pretrained(run / "checkpoint-3"),
        (run / "checkpoint-3/training_args.bin").write_text("not read"),
    ),
    "shards": lambda model, run: model.save_pretrained(run / "step-003", max_shard_size="100kB"),
    "one bare file": lambda model, run: save_model(model, str(run / "step_3.safetensors")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_policy_is_found_in_each_layout_and_the_critic_is_not(store, base, study, folder, layout):
    LAYOUTS[layout](model := trained(base, 1), folder)
    for other in ("global_step_3/critic/huggingface", "critic/global_step_3"):
        trained(base, 2).save_pretrained(folder / other)
    (folder / "samples_step_7.jsonl").write_text("{}")
    result, notes, _ = score(store, study, folder)
    assert steps_of(result) == [0, 3] and not notes
    torch.testing.assert_close(scored_weights(store, 3), model.state_dict())


def cut_short(path):
    os.truncate(path, path.stat().st_size - 5)


HALF_WRITTEN = {
    "weights cut short": lambda place: cut_short(place / "model.safetensors"),
    "empty weights": lambda place: os.truncate(place / "model.safetensors", 0),
    "no weights": lambda place: (place / "model.safetensors").unlink(),
    "no state": lambda place: (place / "trainer_state.json").unlink(),
    "state cut short": lambda place: cut_short(place / "trainer_state.json"),
    "a lone shard": lambda place: (place / "model.safetensors").rename(place / "model-00001-of-00002.safetensors"),
    "not yet verl's latest": lambda place: place.with_name("latest_checkpointed_iteration.txt").write_text("1"),
}


@pytest.mark.parametrize("fault", HALF_WRITTEN)
def test_a_half_written_checkpoint_is_left_for_next_time(store, base, study, folder, fault):
    save_like_trl(base, folder, 1)
    HALF_WRITTEN[fault](save_like_trl(base, folder, 2))
    result, notes, _ = score(store, study, folder)
    assert steps_of(result) == [0, 1] and "not finished writing: checkpoint-2" in notes
    save_like_trl(base, folder, 2)
    (folder / "latest_checkpointed_iteration.txt").write_text("2\n")
    assert score(store, study, folder)[2] == [2]


def test_a_pickle_is_never_loaded_and_the_command_in_the_message_converts_it(store, base, study, tmp_path):
    (place := tmp_path / "it's a run/checkpoint-1").mkdir(parents=True)
    torch.save((model := trained(base, 1)).state_dict(), place / "pytorch_model.bin")
    with pytest.raises(UserError, match="a pickle, which can run code") as refusal:
        score(store, study, place.parent)
    for step in range(2, 8):
        trained(base, step).save_pretrained(place.with_name(f"checkpoint-{step}"))
    before, notes, _ = score(store, study, place.parent)
    assert steps_of(before) == [0, *range(2, 8)] and str(refusal.value) in notes

    subprocess.run([sys.executable, *shlex.split(str(refusal.value).splitlines()[1])[1:]], check=True)

    after, _, steps = score(store, study, place.parent)
    assert steps == [1] and steps_of(after) == list(range(8))
    assert after.arms[0].tiers[-1].forecast == before.arms[0].tiers[-1].forecast is not None
    torch.testing.assert_close(scored_weights(store, 1), model.state_dict())


@pytest.mark.parametrize(
    ("file", "command"),
    [
        (
            "global_step_5/actor/model_world_size_8_rank_0.pt",
            r"verl.model_merger merge --backend fsdp --local_dir \S+/actor ",
        ),
        ("global_step_5/actor/dist_ckpt/__0_0.distcp", r"--backend megatron --local_dir \S+/actor "),
        ("_actor/global_step5/mp_rank_00_model_states.pt", r"_actor/zero_to_fp32.py \S+/_actor \S+ --tag global_step5"),
        (
            "checkpoint-5/pytorch_model_fsdp_0/__0_0.distcp",
            r"accelerate merge-weights \S+_fsdp_0 \S+checkpoint-5/merged",
        ),
        ("checkpoint-5/adapter_model.bin", r"\S+/adapter_model.safetensors \S+/adapter_model.bin"),
        (
            "global_step_5/actor/{extra,model,optimizer}/dist_ckpt/__0_0.distcp",
            r"--backend megatron --local_dir \S+/actor ",
        ),
        ("step_5/policy/weights/model/shard-0000{1,2}-model-00001-of-00001.safetensors", "save_consolidated: true"),
        (
            "step_5/policy/weights/iter_0000000/{__0_0.distcp,common.pt}",
            r"convert_megatron_to_hf.py --config \S+/step_5/config.yaml --megatron-ckpt-path \S+/iter_0000000 ",
        ),
        ("step_5/policy/weights/__0_0.distcp", r"convert_dcp_to_hf.py .* --dcp-ckpt-path \S+/weights "),
        (
            "checkpoints/step_5/{trainer/__0_0.distcp,trainer/dataloader/rank_0.pt,orchestrator/progress.pt}",
            r"convert_dcp_to_bf16.py \S+/checkpoints/step_5$",
        ),
        ("notes.txt", "holds no folder such as checkpoint-100"),
    ],
)
def test_what_cannot_be_read_gets_its_command_before_anything_starts(folder, home, file, command):
    before, choices, after = re.fullmatch(r"([^{]*){?([^}]*)}?(.*)", file).groups()
    write_files(folder, *(before + each + after for each in choices.split(",")))
    with pytest.raises(UserError, match=command):
        rlscale.evaluate(folder, "smoke")
    assert not (home / "store").exists()


@pytest.mark.parametrize(
    ("resumed_at", "step", "curve"), [(10, 20, [0, 10, 20]), (10, 25, [0, 10, 25]), (0, 5, [0, 5])]
)
def test_a_trainer_that_goes_back_leaves_no_curve_of_two_runs(store, base, study, folder, resumed_at, step, curve):
    for each in (10, 20, 30):
        save_like_trl(base, folder, each)
    score(store, study, folder)
    place = save_like_trl(base, folder, step, attempt=1, resumed_at=resumed_at)

    result, notes, steps = score(store, study, folder)

    assert (steps_of(result), steps) == (curve, [step]) and "leave the curve" in notes
    assert score(store, study, folder)[0].arms == result.arms
    assert torch.equal(
        scored_weights(store, step)["model.norm.weight"], load_file(place / "model.safetensors")["model.norm.weight"]
    )
    assert steps_of(score(store, study, folder, name="first-look")[0]) == curve


def test_a_suite_that_is_added_scores_what_is_left_and_says_what_is_gone(store, base, study, folder):
    for step, digit in ((1, "x"), (2, "9"), (3, "y")):
        always_saying(base, digit).save_pretrained(folder / f"step_{step}")
    score(store, study, folder)
    for step in (1, 2):
        shutil.rmtree(folder / f"step_{step}")
    extra = "suites.1={name: longer, data: {source: 'generator:largest_digit', limit: 9, options: {digits: 6}}}"
    result, _, steps = score(store, unseen_study(f"models={base}", "recipes.max_new_tokens=1", extra), folder)
    [arm] = result.arms
    assert (
        steps == [0, 2, 3] and steps_of(result) == [0, 1, 2, 3] and "no score: 1." in arm.other_suites[0].warnings[-1]
    )


def test_one_bad_checkpoint_costs_only_its_own_score(store, base, study, folder):
    broken = trained(base, 1)
    broken.save_pretrained(folder / "step_1", state_dict={"model.norm.weight": broken.model.norm.weight})
    with pytest.raises(UserError, match=r"No checkpoint .* could be scored.*would be left random"):
        score(store, study, folder)
    trained(base, 2).save_pretrained(folder / "step_2")
    assert steps_of(score(store, study, folder)[0]) == [0, 2]


def test_another_models_run_or_another_folder_of_one_name_is_refused(store, base, study, folder, tmp_path):
    place = save_like_trl(base, folder, 1)
    with pytest.raises(UserError, match="its width is 64, not 32"):
        score(store, unseen_study("models.scratch.width=32"), folder)
    score(store, study, folder)
    save_like_trl(base, other := tmp_path / "other/run", 1, attempt=1)
    with pytest.raises(UserError, match="already has a run named 'run'"):
        score(store, study, other)
    assert [arm.name[-5:] for arm in score(store, study, other, seed=1)[0].arms] == ["seed0", "seed1"]
    with pytest.raises(UserError, match="checkpoints of several runs"):
        score(store, study, Path(shutil.copytree(place.parent, other.with_name("copy"))).parent)
    assert score(store, study, shutil.move(folder, tmp_path / "moved"), name="run")[2] == []


def test_an_adapter_of_another_model_is_refused_and_a_checkpoint_is_exported_merged(store, base, study, folder):
    trainer = trl_trainer(base, folder, lora=True, max_steps=2, save_strategy="steps", save_steps=2)
    trainer.train()
    config = folder / "checkpoint-2/adapter_config.json"
    config.write_text(config.read_text().replace(str(base), "some/other-model"))
    with pytest.raises(UserError, match="was trained on 'some/other-model'"):
        score(store, study, folder)
    score(store, study, folder, model=base.name)
    export_checkpoint(store, out := folder.with_name("export"), None, "best")
    merged = trainer.model.merge_and_unload().state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out).state_dict(), merged)


@pytest.mark.parametrize(("budget", "curve"), [("{device_hours: 5}", [0, 2, 6]), ("{flops: 1000}", [])])
def test_a_studys_budget_holds_and_its_decay_is_for_its_own_arms(store, base, folder, budget, curve):
    for step in (2, 6):
        save_like_trl(base, folder, step)
    result, notes, _ = score(store, unseen_study(f"models={base}", f"budget={budget}", "decay={}"), folder)
    assert steps_of(result) == curve and ("cannot pay" in notes) == (not curve) and not result.arms[0].decays


def test_held_out_problems_are_refused_until_the_user_says_that_the_trainer_never_saw_them(store, base, folder):
    save_like_trl(base, folder, 1)
    own = "suites.0={name: own, data: {source: 'generator:largest_digit', limit: 9, options: {digits: 6}}}"
    with pytest.raises(UserError, match=r"suite 'split' .* may have trained on them.*`data`.*`unseen: true`"):
        score(store, small_study(f"models={base}", own, "suites.1={name: split}"), folder)
    assert not external_arms(store, load_manifest(store))
    [arm] = score(store, small_study(f"models={base}", own, "suites.1={name: split, unseen: true}"), folder)[0].arms
    assert [len(suite.curve) for suite in arm.suites] == [2, 2]
    assert "held out only" not in " ".join(arm.other_suites[0].warnings)


def test_a_suite_whose_data_is_the_training_file_has_none_of_its_own(store, base, folder, tmp_path):
    save_like_trl(base, folder, 1)
    file = write_jsonl(tmp_path / "train.jsonl", [{"question": f"{n}+1=", "answer": str(n + 1)} for n in range(40)])
    sources = [
        f"environments={{source: {file}, verifier: exact, held_out: 0}}",
        f"suites.data={{source: {file}, limit: 4}}",
    ]
    with pytest.raises(UserError, match=r"held out of \S+train.jsonl only"):
        score(store, small_study(f"models={base}", *sources), folder)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["step10_lr1e-5", "step20_lr1e-5"], ["step10_lr3e-6", "step20_lr3e-6"]),
        (["step10", "step20"], ["step15_b"]),
        (["grpo-step10_loss0.5", "grpo-step20_loss0.25"], ["dapo-step10_loss0.5"]),
        (["step10/a", "step20/a"], ["step10/b"]),
        (["grpo/step10", "grpo/step20"], ["grpo-final/step10"]),
    ],
)
def test_several_runs_are_named_and_each_name_scores_its_own(store, base, study, folder, ours, theirs):
    for names, text in ((ours, "9"), (theirs, "x")):
        for name in names:
            always_saying(base, text).save_pretrained(folder / name)
    with pytest.raises(UserError, match="checkpoints of several runs") as refusal:
        score(store, study, folder)

    for option in (line for line in str(refusal.value).splitlines() if line.startswith("  ")):
        result, _, _ = score(store, study, *shlex.split(option))

    worse, better = sorted(result.arms, key=lambda arm: arm.curve[-1].score)
    assert [(point.step, point.score > 0) for point in better.curve[1:]] == [(10, True), (20, True)]
    assert [point.score for point in worse.curve[1:]] == [0] * len(theirs)


def test_a_pattern_can_say_that_names_which_differ_are_one_run_but_not_at_one_step(store, base, study, folder):
    for step in (1, 2):
        trained(base, step).save_pretrained(folder / f"step{step}_2025010{step}")
    with pytest.raises(UserError, match=r"No checkpoint in \S+ matches step\*,"):
        score(store, study, folder / "step*")
    assert steps_of(score(store, study, folder / "step*_*")[0]) == [0, 1, 2]
    trained(base, 3).save_pretrained(folder / "step2_20250103")
    with pytest.raises(UserError, match="at one step: step2_20250102, step2_20250103"):
        score(store, study, folder / "step*_*")


def exported(store, out, step):
    export_checkpoint(store, out, None, step)
    return AutoModelForCausalLM.from_pretrained(out).state_dict()


def test_the_best_checkpoint_outlasts_the_trainers_own_and_clean_ups(store, base, study, folder, tmp_path):
    for step, text in enumerate("x9y", 1):
        always_saying(base, text).save_pretrained(folder / f"step_{step}")
        result, _, _ = score(store, study, folder)
        shutil.rmtree(folder / f"step_{step}")
        collect_garbage(store, 1, dry_run=False)

    assert result.arms[0].best_step == 2
    torch.testing.assert_close(exported(store, tmp_path / "best", "best"), always_saying(base, "9").state_dict())
    assert len(list(Path(store.address).glob("arms/**/*.safetensors"))) == 1
    with pytest.raises(UserError, match=r"has deleted \S+step_1\. The store has a copy only of step 2"):
        export_checkpoint(store, tmp_path / "first", None, 1)


def test_the_best_checkpoint_is_kept_though_the_trainer_deletes_it_while_it_is_scored(
    store, base, study, folder, tmp_path
):
    class WithRotation(Rank):
        def call(self, command, on_progress):
            super().call(command, on_progress)
            shutil.rmtree(folder / f"step_{int(command.checkpoint[4:11])}", ignore_errors=True)

    for step, text in enumerate("9x", 1):
        always_saying(base, text).save_pretrained(folder / f"step_{step}")
    score(store, study, folder, worker=WithRotation())
    assert not any(folder.iterdir())
    torch.testing.assert_close(exported(store, tmp_path / "best", "best"), always_saying(base, "9").state_dict())


def test_the_former_best_stays_until_the_next_is_whole(store, base, study, folder, tmp_path, monkeypatch):
    always_saying(base, "x").save_pretrained(folder / "step_1")
    score(store, study, folder)
    shutil.rmtree(folder / "step_1")
    always_saying(base, "9").save_pretrained(folder / "step_2")

    def run_out_of_room(key, file, move_in=store.backend.move_in):
        if key.endswith("model.safetensors"):
            raise OSError("No space left on device")
        move_in(key, file)

    with monkeypatch.context() as patch, suppress(OSError):
        patch.setattr(store.backend, "move_in", run_out_of_room)
        score(store, study, folder)
    torch.testing.assert_close(exported(store, tmp_path / "former", 1), always_saying(base, "x").state_dict())
    assert score(store, study, folder)[2] == []
    shutil.rmtree(folder / "step_2")
    torch.testing.assert_close(exported(store, tmp_path / "best", "best"), always_saying(base, "9").state_dict())


def test_a_checkpoint_of_nan_weights_is_named_by_its_step(store, base, study, folder):
    trained(base, 1).save_pretrained(folder / "step_1")
    (broken := trained(base, 2)).model.norm.weight.data.fill_(torch.nan)
    broken.save_pretrained(folder / "step_27")
    result, notes, _ = score(store, study, folder)
    assert steps_of(result) == [0, 1] and re.search(r"(?i)step 27\b.* not finite", notes)
    assert "KV cache" not in notes


def test_verls_unmerged_lora_gets_its_merger_and_is_then_scored(store, base, study, folder):
    lora = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model, actor = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora), folder / "global_step_3/actor"
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(actor / "huggingface", state_dict=model.state_dict())
    with pytest.raises(UserError, match=r"LoRA's tensors unmerged.*save_contents"):
        score(store, study, folder)
    write_files(actor, "model_world_size_1_rank_0.pt")
    with pytest.raises(UserError, match=r"verl.model_merger merge --backend fsdp --local_dir \S+/actor "):
        score(store, study, folder)
    model.save_pretrained(actor / "merged/lora_adapter")
    assert steps_of(score(store, study, folder)[0]) == [0, 3]
    torch.testing.assert_close(scored_weights(store, 3), model.merge_and_unload().state_dict())


def nudged(model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 1e-4 * torch.randn_like(parameter)
    return model


STARTS = {
    "unrelated": lambda base: AutoModelForCausalLM.from_config(trained(base, 1).config),
    "a fine-tune of the study's": lambda base: trained(base, 1),
    "the study's": AutoModelForCausalLM.from_pretrained,
    "the study's, rounded": lambda base: AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("start", STARTS)
def test_whole_weights_from_another_model_of_the_same_size_are_refused(store, base, study, folder, start):
    model, stated = STARTS[start](base), {}
    for step in (1,) if start == "unrelated" else (1, 2):
        nudged(model, step).save_pretrained(folder / f"step_{step}")
    if not start.startswith("the study's"):
        with pytest.raises(UserError, match=rf"too far from those of .* add --model {base.name}"):
            score(store, study, folder)
        stated = {"model": base.name}
    assert steps_of(score(store, study, folder, **stated)[0])[:2] == [0, 1]


def test_a_checkpoint_whose_chat_template_writes_other_prompts_is_refused(store, folder, tmp_path):
    study = unseen_study(f"models={(base := chat_model(tmp_path / 'chat', 'qwen2_5'))}")
    trained(base, 1).save_pretrained(place := folder / "step_1")
    template = AutoTokenizer.from_pretrained(base).chat_template
    (place / "chat_template.jinja").write_text(template.replace("helpful", "thorough"))
    with pytest.raises(UserError, match="another chat template"):
        score(store, study, folder)
    (place / "chat_template.jinja").write_text("{# The same prompts. #}" + template)
    assert steps_of(score(store, study, folder)[0]) == [0, 1]
