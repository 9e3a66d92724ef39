"""Commands and the built-in trainer on a real Slurm of two nodes."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from commands import (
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
from guides import GUIDES, follow
from rlscale.components.core.errors import UserError
from rlscale.components.results.reading import analyse_study
from rlscale.components.runtime.jobs.job import Job
from rlscale.components.runtime.worker import Worker
from rlscale.components.storage.manifest import load_manifest
from rlscale.components.storage.store import open_store, store_at
from rlscale.components.storage.study_file import as_yaml, parse_yaml
from slurm_cluster import slurm_cluster
from support import RLSCALE, SMALL, as_flags, call_cli, last_checkpoint, run_of, small_study, wait_for

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("slurmctld"), reason="these need root, and Slurm's daemons on PATH"
)
ON_SLURM = ["hardware.launcher=slurm"]


@pytest.fixture(scope="session")
def running_slurm():
    with slurm_cluster() as variables:
        yield variables


@pytest.fixture(autouse=True)
def slurm(running_slurm, monkeypatch):
    for name, value in running_slurm.items():
        monkeypatch.setenv(name, value)
    yield
    wait_for(lambda: queued() == [], 20, pause=0.3)


def call(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout.split()


def queued(column="%i", *filters):
    return call("squeue", "--noheader", f"--format={column}", *filters)


def names_ever(arm):
    return [
        name
        for name in queued("%j", "--states=all")
        if name in {path.name.split(".")[0] for path in jobs_folder(arm).iterdir()}
    ]


def jobs_folder(arm):
    return Path(arm.folder).with_name("jobs")


def killed_at_a_submit(store, study, number, *, is_submitted):
    """Run a study in a process that is killed just before, or just after, its submit of that number."""

    def run():
        submit, count = Job.submit, iter(range(1, 100))

        def submit_or_die(*arguments):
            is_fatal = next(count) == number
            if is_submitted or not is_fatal:
                submit(*arguments)
            if is_fatal:
                os.kill(os.getpid(), signal.SIGKILL)

        Job.submit = submit_or_die
        trained(store, study)

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("when", ["before", "after", "long before the next run"])
def test_a_run_that_is_killed_at_a_submit_is_taken_up_and_no_job_is_submitted_twice(store, when):
    study = command_study(recipe("--step-seconds", 0.8), settings=ON_SLURM)
    killed_at_a_submit(store, study, 2, is_submitted=when != "before")
    if when == "long before the next run":
        wait_for(lambda: queued() == [], pause=0.3)
    run = trained(store, study)
    assert_whole_and_paid_once(run)
    [arm] = run.manifest.arms
    assert [each["step"] for each in starts_of(arm)] == [0, 4, 8] and len(names_ever(arm)) == 3


def test_a_job_whose_run_is_dead_keeps_to_its_share_and_is_charged_even_once_its_arm_has_left_the_study(store):
    settings = [*ON_SLURM, "tiers.budgets=[4, 10000]", "budget.device_hours=0.015"]
    killed_at_a_submit(store, command_study(recipe(), settings=settings), 3, is_submitted=True)
    assert queued("%l") == ["1:00"]
    before = analyse_study(store).spending.device_hours
    wait_for(lambda: queued() == [], pause=0.3)
    trained(
        store, command_study(recipe("--fault", "fails", name="other"), settings=[*settings, "budget.device_hours=1e-9"])
    )
    assert before < analyse_study(store).spending.device_hours <= 0.015


def requeue(job):
    call("scontrol", "requeue", job)
    wait_for(lambda: queued("%T") == ["PENDING"], pause=0.3)
    call("scontrol", "update", f"JobId={job}", "StartTime=now")


@pytest.mark.parametrize(
    ("flags", "sign", "act"),
    [
        (["--hang-at", 7], "hung", lambda job: call("scancel", job)),
        (["--hang-at", 7], "hung", requeue),
        (["--hang-at", 7], "hung", lambda job: call("scontrol", "update", f"JobId={job}", "EndTime=now+1")),
        (["--tear-at", 8], "torn", lambda job: call("scancel", "--signal=KILL", job)),
    ],
    ids=["scancel", "requeue", "time limit", "half-written checkpoint"],
)
def test_a_job_that_is_ended_from_outside_goes_on_from_its_last_whole_checkpoint(store, flags, sign, act):
    run = new_run(
        store, command_study(recipe(*flags, "--step-seconds", 0.8), settings=[*ON_SLURM, "hardware.slurm.time=600"])
    )
    [arm] = run.manifest.arms

    def interfere():
        wait_for((notes_of(arm) / sign).exists)
        # A job that asked for more than its partition allows would never start.
        assert queued("%l") == ["2:00:00"]
        act(*queued())

    with ThreadPoolExecutor(1) as threads:
        interfering = threads.submit(interfere)
        run.train(RankHere)
    interfering.result()
    assert_whole_and_paid_once(run)
    assert [each["step"] for each in starts_of(arm)] == [0, 4, 6, 8]
    # Slurm now and then reports a job that it is requeueing as failed, and then the arm gets another.
    assert len(jobs_of(store, arm)) in ((3, 4) if act is requeue else (4,))


def test_a_script_that_ignores_sigterm_is_ended_and_its_options_reach_it_as_they_are(store, tmp_path):
    texts = {
        "a": "two  words",
        "b": 'it\'s "quoted" \\',
        "c": f"$(touch {tmp_path}/ran) `x`; $HOME %j {{seed}}\n#SBATCH",
    }
    flags = [word for name in texts for word in ("--text", f"{{{name}}}")]
    settings = [*ON_SLURM, f"hardware.work_folder={tmp_path}/a b%j'$(c)", "hardware.slurm.setup=['echo set up']"]
    run = trained(
        store, command_study(recipe("--fault", "deaf", "--step-seconds", 0.8, *flags, options=texts), settings=settings)
    )
    assert_whole_and_paid_once(run)
    [arm] = run.manifest.arms
    assert starts_of(arm)[0]["text"] == list(texts.values()) and not (tmp_path / "ran").exists()
    assert all("set up" in log.read_text() for log in jobs_folder(arm).glob("*.log"))


def test_a_refused_submit_costs_nothing_and_the_mended_study_goes_on(store):
    with pytest.raises(UserError, match=r"Slurm refused the job.*partition"):
        trained(store, command_study(recipe(), settings=[*ON_SLURM, "hardware.slurm.partition=absent"]))
    assert analyse_study(store).arms[0].ledger.device_hours == 0
    assert_whole_and_paid_once(trained(store, command_study(recipe(), settings=ON_SLURM)))


def test_ctrl_c_ends_our_jobs_and_no_other_and_the_queue_is_shown_and_free(tmp_path, shared_prefect, store):
    study = command_study(recipe("--hang-at", 3), settings=[*ON_SLURM, f"store={tmp_path}", "name=store"])
    (tmp_path / "study.yaml").write_text(study.model_dump_json())
    scored = new_run(store, study)
    scored.around_work = lambda arm, work, do: work.kind == "advance" or do()
    scored.train(RankHere)
    [blocker] = call("sbatch", "--parsable", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 600")
    with subprocess.Popen([*RLSCALE, "run", tmp_path / "study.yaml"], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "is in the queue" in line and "costs nothing" in line)
        assert analyse_study(store).arms[0].ledger.device_hours == 0
        [other] = call("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 600")
        call("scancel", blocker)
        wait_for((notes_of(scored.manifest.arms[0]) / "hung").exists)
        process.send_signal(signal.SIGINT)
        process.communicate()
    wait_for(lambda: queued() == [other], 20, pause=0.3)
    call("scancel", other)
    assert process.returncode == 130 and all(job.ending for job in jobs_of(store, scored.manifest.arms[0]))


def test_the_built_in_trainer_on_two_nodes_gives_the_weights_of_two_local_ranks(tmp_path):
    def weights(name, *settings):
        store = store_at(str(tmp_path / name))
        study = small_study("hardware.ranks=2", "tiers.budgets=[3]", "recipes.lr=1e-3", *settings)
        [arm] = run_of(store, study, worker=Worker()).manifest.arms
        return last_checkpoint(store, arm.id).weights.sha256["model.safetensors"]

    assert weights("slurm", *ON_SLURM, "hardware.nodes=2") == weights("local")
    assert "node[1-2]" in queued("%N", "--states=all")


def test_the_ranks_job_ends_when_its_run_is_killed(shared_prefect):
    flags = as_flags([*SMALL, *ON_SLURM, "tiers.budgets=[100000]"])
    with subprocess.Popen([*RLSCALE, "run", "smoke", *flags], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "step 1:" in line)
        assert len(queued()) == 1
        process.kill()


def test_doctor_tries_a_job_and_says_what_the_node_lacks(tmp_path):
    study = command_study(recipe() | {"command": ["absent-trainer", "{folder}"]}, settings=ON_SLURM)
    (tmp_path / "study.yaml").write_text(study.model_dump_json())
    checks = {
        each["name"]: each
        for each in json.loads(call_cli("doctor", tmp_path / "study.yaml", "--json").stdout)["checks"]
    }
    assert (
        checks["one update"]["passed"]
        and checks["job"]["passed"] is False
        and "absent-trainer" in checks["job"]["detail"]
    )


def test_in_the_guide_trl_that_is_stopped_at_each_tier_ends_where_an_unbroken_run_does(tmp_path, shared_prefect):
    [on_slurm] = re.findall(r"```yaml\n(.*?)```", (GUIDES / "my-trainer.md").read_text(), re.DOTALL)
    one = {"recipes.options.lr": [3e-3], "recipes.options.beta": [0.05]}
    small = {"grid": one, "budget": None, "tiers": {"unit": "steps", "budgets": [8, 48]}}

    def edit():
        study = tmp_path / "study.yaml"
        study.write_text(as_yaml(parse_yaml(study.read_text(), "") | parse_yaml(on_slurm, "") | small))

    printed = {command.split()[1]: output for command, _, output in follow("my-trainer.md", tmp_path, edit)}

    assert "a job found" in printed["doctor"] and (tmp_path / "best/model.safetensors").is_file()
    store = open_store(None, "study")
    [arm], [result] = load_manifest(store).arms, analyse_study(store).arms
    _, *words = Job(jobs_folder(arm), jobs_of(store, arm)[0].name, "slurm").order().command
    unbroken = [word.replace(arm.folder, str(tmp_path / "unbroken")) for word in words]
    subprocess.run([sys.executable, *unbroken], cwd=tmp_path, check=True)
    ours, theirs = (
        load_file(Path(each, "checkpoint-48/model.safetensors")) for each in (arm.folder, tmp_path / "unbroken")
    )
    assert all((ours[name] == theirs[name]).all() for name in theirs) and len(jobs_of(store, arm)) == 3
    assert result.gain.low > 0 and result.curve[-1].tokens == 48 * 128 * (arm.environments[0].problems.mean_prompt + 1)
