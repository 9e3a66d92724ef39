"""A command as a recipe, with the local launcher. tests/service/test_slurm.py has the same on Slurm."""

import shutil
import sys
from pathlib import Path

import psutil
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlscale
from commands import (
    TRAINER,
    RankHere,
    assert_whole_and_paid_once,
    command_study,
    jobs_of,
    new_run,
    notes_of,
    recipe,
    starts_of,
    trained,
)
from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.command import filled
from rlscale.components.core.settings.hardware import slurm_seconds
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.html import render_report
from rlscale.components.runtime.jobs.saves import Saves
from rlscale.components.study.export import export_checkpoint
from rlscale.components.study.planning.plan import plan_study
from support import call_cli, prepare, small_study


def test_a_command_climbs_its_tiers_beside_a_built_in_arm_on_problems_that_are_not_held_out(store, tmp_path):
    ours = {"name": "ours", "max_new_tokens": 1, "lr": 1e-3}
    study = command_study(
        recipe("--text", "{train_file}", "--last", "{last_step}"), ours, settings=["suites.unseen=false"]
    )
    assert plan_study(store, study).arms[0].tiers[-1].steps == 12
    run = trained(store, study)
    theirs, result = run.manifest.arms[0], analyse_study(store)
    assert [(arm.status, arm.curve[-1].step) for arm in result.arms] == [("finished", 12)] * 2
    assert [job.until_step for job in jobs_of(store, theirs)] == [4, 8, 12]
    given_rows = pyarrow.parquet.read_table(starts_of(theirs)[0]["text"][0]).to_pydict()
    held_out = {each.question for each in ProblemTable(store, theirs.suites[0].problems).problems()}
    assert len(given_rows["prompt"]) == theirs.environments[0].problems.count and held_out.isdisjoint(
        given_rows["question"]
    )
    assert "scratch/plain/seed0" in render_report(store, run.manifest, result)
    assert export_checkpoint(store, tmp_path / "out", theirs.name, 8).step == 8
    assert not trained(store, study).has_begun_work


def test_shards_are_merged_and_without_a_merge_the_arm_stops_and_names_one(store):
    copy = ["cp", "{checkpoint}/shard_rank_0.pt", "{checkpoint}/model.safetensors"]
    assert_whole_and_paid_once(trained(store, command_study(recipe("--fault", "shards", merge=copy))))
    trained(store, command_study(recipe("--fault", "shards", name="unmerged")))
    assert "as `merge`" in analyse_study(store).arms[0].fault


@pytest.mark.parametrize(
    ("flags", "cause", "starts"),
    [
        (["--fault", "restarts"], "started again from the beginning", 2),
        (["--every", 1000], "saved no checkpoint in", 1),
        (["--every", 1000, "--last", 2], "ended without saving", 1),
    ],
)
def test_a_fault_of_the_command_is_found_on_one_arm_and_paid_for_once(store, flags, cause, starts):
    minutes = 0.02 if "no checkpoint in" in cause else 30
    study = command_study(recipe(*flags), settings=["seeds=[0, 1]", f"checkpoints.every_minutes={minutes}"])
    run = trained(store, study)
    assert all(cause in arm.fault and arm.ledger.steps < 8 for arm in analyse_study(store).arms)
    assert [len(starts_of(arm)) for arm in run.manifest.arms] == [starts, 0]


def test_a_command_that_saves_too_seldom_is_stopped_at_its_first_checkpoint(store):
    trained(store, command_study(recipe("--every", 11, "--step-seconds", 0.1)))
    assert "the first tier ends at step 8, and it saved at 11" in analyse_study(store).arms[0].fault


def test_a_command_that_keeps_failing_stops_alone_is_paid_for_and_can_be_tried_again(store):
    study = command_study(recipe("--fault", "fails", name="broken"), recipe("--step-seconds", 0.1))
    broken, _ = trained(store, study).manifest.arms
    result = analyse_study(store)
    assert [arm.status for arm in result.arms] == ["stopped", "finished"] and "flash_attn" in result.arms[0].fault
    paid = sum(job.seconds for job in jobs_of(store, broken))
    assert len(starts_of(broken)) == 3 and 3600 * result.spending.device_hours > paid > 0
    assert not trained(store, study).has_begun_work
    (notes_of(broken) / "mended").touch()
    Path(result.arms[0].fault.rpartition("delete ")[2].rstrip(".")).unlink()
    trained(store, study)
    assert analyse_study(store).arms[0].status == "finished"


def test_a_budget_ends_a_job_and_its_last_checkpoint_is_scored(store):
    settings = ["tiers.budgets=[4, 10000]", "prices.gpu_hour=3600", "budget.money=45"]
    run = trained(store, command_study(recipe("--last", 10000), settings=settings))
    result, [arm] = analyse_study(store), run.manifest.arms
    assert result.spending.money <= 45 and result.next_step.startswith("Raise budget.money")
    assert result.arms[0].curve[-1].step == jobs_of(store, arm)[-1].step > 4
    assert not any(psutil.pid_exists(each["pid"]) for each in starts_of(arm))


def test_identity_covers_the_command_its_options_its_files_and_the_last_step_but_not_where_it_runs(store, tmp_path):
    script = Path(shutil.copy(TRAINER, tmp_path))
    (tmp_path / "more.yaml").write_text("a: 1")

    def identity(*settings, text="config=more.yaml"):
        own = recipe("--text", "{text}", "--last", "{last_step}", script=script.name, options={"text": text})
        return prepare(store, command_study(own | {"working_folder": str(tmp_path)}, settings=settings)).arms[0].id

    seen = [identity()]
    assert identity("hardware.ranks=2", f"hardware.work_folder={tmp_path}", "tiers.budgets=[4, 12]") == seen[0]
    seen += [identity(text="other"), identity("tiers.budgets=[8, 16]")]
    for edited in (script, tmp_path / "more.yaml"):
        edited.write_text(edited.read_text() + "\n")
        seen.append(identity())
    assert len(set(seen)) == 5


def test_a_script_that_is_edited_during_a_run_is_not_trained_as_the_old_arm(store, tmp_path):
    script = Path(shutil.copy(TRAINER, tmp_path))
    run = new_run(store, command_study(recipe(script=script)))
    script.write_text("")
    run.train(RankHere)
    assert starts_of(run.manifest.arms[0]) == [] and f"{script} has changed" in run.display.notes[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["recipes.command='python train.py'"], "list of words"),
        (["recipes.lr=1e-4"], "put it in options"),
        (["recipes.options={lr: 1}"], "would change nothing"),
        (["recipes.command=[python, '{foldr}']"], "Did you mean 'folder'"),
        (["recipes.command=[python]"], "where to save"),
        (["recipes.command=[python, absent.py, '{folder}']"], "absent.py, which is not in"),
        (["tiers={unit: flops, budgets: [1e9]}"], "tiers.unit to steps"),
        (["suites.unseen=false"], "may have trained on them"),
        (["hardware.slurm.time=4h"], "as Slurm takes it"),
        (["hardware.slurm.options={job_name: x}"], "decides --job-name itself"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(store, settings, message):
    with pytest.raises(UserError, match=message):
        prepare(store, command_study(recipe(), settings=settings))


def test_settings_are_read_as_they_are_usually_written():
    study = command_study(
        recipe("--text", "{lr}", options={"lr": 1}),
        settings=[
            "grid.recipes.options.lr=[1e-5, 0.5]",
            "hardware.slurm={time: 90, options: {mem: 1, exclusive: true}}",
        ],
    )
    assert [(each.name, each.options) for each in study.recipes] == [
        ("plain-lr_1e-5", {"lr": 1e-5}),
        ("plain-lr_0.5", {"lr": 0.5}),
    ]
    assert (
        study.hardware.slurm.options == ["--mem=1", "--exclusive"] and "command" not in small_study().model_dump_json()
    )
    times = {"90": 5400, "1:30": 90, "04:00:00": 14400, "1-2": 93600, "1-0:30": 88200, "2-00:00:01": 172801}
    assert {text: slurm_seconds(text) for text in times} == times


@given(st.text(), st.text(st.characters(exclude_characters="{}$")))
def test_a_value_is_put_in_as_it_is_and_other_braces_stay(value, around):
    words = filled([f"{around}{{a}}{around}", '{"k": 1} ${a} {{a}}'], {"a": value, "k": "no"})
    assert words == [around + value + around, '{"k": 1} ${a} {a}']


@pytest.mark.parametrize(
    ("files", "last"),
    [
        (["checkpoint-{}/model.safetensors", "checkpoint-{}/optimizer.pt"], "checkpoint-{}/trainer_state.json"),
        (["global_step_{}/actor/model_world_size_1_rank_0.pt"], "latest_checkpointed_iteration.txt"),
        (["_actor/global_step{}/mp_rank_00_model_states.pt", "_actor/latest"], "global_step{}_hf/model.safetensors"),
        (["step_{}/orchestrator/progress.pt", "step_{}/trainer/__0_0.distcp"], "step_{}/trainer/.metadata"),
    ],
)
def test_a_checkpoint_is_whole_only_with_the_last_file_that_its_trainer_writes(tmp_path, files, last):
    def is_whole_with(names, step, sizes):
        for path in (tmp_path / "out" / name.format(step) for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(step))
        saves.look()
        saves.look()
        return saves.is_whole(step, sizes)

    saves = Saves(tmp_path / "out")
    assert not is_whole_with(files, 10, {})
    is_whole_with([last], 10, {})
    sizes = saves.by_step[10].sizes
    assert [is_whole_with(files, 20, sizes), is_whole_with([last], 20, sizes)] == [False, True]


@pytest.mark.parametrize("trainer", ["trl", "verl", "openrlhf", "prime-rl"])
def test_init_writes_a_study_and_every_file_that_its_command_names(tmp_path, trainer):
    done = call_cli("init", tmp_path / "lab/study.yaml", "--trainer", trainer)
    [first, *_] = rlscale.load_study(tmp_path / "lab/study.yaml").recipes
    named = {word.rpartition("=")[2] for word in [*first.command, *first.merge] if word.endswith(".py")}
    assert named == {path.name for path in (tmp_path / "lab").glob("*.py")} != set()
    assert all(name in done.stdout for name in named) and first.command[0] in ("python", sys.executable)
    again = call_cli("init", tmp_path / "lab/other.yaml", "--trainer", trainer)
    assert again.returncode == 2 and "already exists" in again.stderr and not (tmp_path / "lab/other.yaml").exists()
