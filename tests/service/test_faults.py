"""Each fault must end with an undisturbed run's weights and curve, no orphan, and nothing done by hand."""

import json
import os
import re
import shlex
import signal
import subprocess
import time

import boto3
import psutil
import pytest

import rlscale
from rlscale.components.results.reading import analyse_study
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import load_manifest
from rlscale.components.storage.retention import unneeded_files
from rlscale.components.storage.store import open_store, store_at
from servers import Prefect, family, mlflow_runs
from support import RLSCALE, SMALL, all_gone, as_flags, cli_json, climb, last_checkpoint, wait_for

SETTINGS = [*SMALL, "tiers.budgets=[100, 300]", "checkpoints={first_step: 25, per_doubling: 1}"]
ROOT = "s3://rlscale/faults"


def outcome(store):
    manifest = load_manifest(store)
    [arm] = analyse_study(store, manifest).arms
    curve = [(point.step, point.flops, point.score) for point in arm.curve]
    return last_checkpoint(store, arm.id).weights_id, curve, arm.status


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    store = store_at(str(tmp_path_factory.mktemp("undisturbed")))
    return climb(store, rlscale.load_study("smoke", SETTINGS)).arms[0].id, outcome(store)


class Trial:
    def __init__(self, name, stack, arm_id):
        self.name, self.stack = name, stack
        self.flags = as_flags([*SETTINGS, f"name={name}", f"store={ROOT}"])
        self.store = open_store(ROOT, name)
        self.history = ArmHistory(self.store, arm_id)
        self.prefect = Prefect(stack.environment["PREFECT_API_URL"])
        self.seen = []

    def trigger(self):
        return self.prefect.trigger(cli_json("deploy", "smoke", *self.flags)["id"])

    def start(self, *more):
        return psutil.Popen([*RLSCALE, "run", "smoke", "--json", *self.flags, *more], stdout=subprocess.PIPE, text=True)

    def finish(self, run=None):
        run = run or self.start()
        output = run.communicate()[0]
        assert run.returncode == 0, output
        return json.loads(output)

    def in_mid_training(self, past_step=1):
        """Returns the flow's process and its descendants."""

        # The head is read second, or its unsaved steps could be those that the checkpoint has just stored.
        def head_with_unsaved_steps():
            return self.history.ledger().steps >= past_step and (head := self.history.head()).unsaved.steps and head

        head = wait_for(head_with_unsaved_steps, pause=0.2)
        self.seen = family(int(head.lease.process.split("_")[1]))
        return self.seen

    def restart(self, name, seconds=0):
        service = self.stack.services[name]
        service.stop(grace_seconds=0)
        time.sleep(seconds)
        service.start()
        service.wait()


@pytest.fixture
def trial(stack, undisturbed, request):
    trial = Trial(re.sub(r"\W", "-", request.node.name)[5:60], stack, undisturbed[0])
    yield trial
    assert outcome(open_store(ROOT, trial.name)) == undisturbed[1]
    wait_for(lambda: all_gone(trial.seen), 90)
    assert trial.history.head().lease is None
    assert unneeded_files(trial.history, trial.history.stored_files(), 2) == []
    client, parent, [child] = mlflow_runs(stack.environment["MLFLOW_TRACKING_URI"], trial.name)
    steps = [point.step for point in client.get_metric_history(child.info.run_id, "train/reward")]
    kept = {*range(1, 257), *range(264, 301, 8), *(each.step for each in trial.history.checkpoints()[1:])}
    assert (parent.info.status, child.info.status, sorted(steps)) == ("FINISHED", "FINISHED", sorted(kept))


def rank_among(processes):
    """The first with the rank's command line is its tether."""
    return next(each for each in processes if "rlscale.components.runtime.rank" in each.cmdline()).children()[0]


def test_the_trainer_is_killed(trial):
    run = trial.trigger()
    # The next checkpoint is then far enough off for the kill to come first.
    rank_among(trial.in_mid_training(past_step=100)).kill()
    assert trial.prefect.outcome(run)["type"] == "COMPLETED"
    assert trial.history.head().lost.steps > 0


def test_the_worker_and_the_flow_are_killed(trial):
    trial.trigger()
    flow = trial.in_mid_training()[0]
    trial.stack.services["worker"].child.process.kill()
    flow.kill()
    wait_for(lambda: all_gone(trial.seen), 60)
    trial.restart("worker")
    assert trial.prefect.outcome(trial.trigger())["type"] == "COMPLETED"


def test_the_run_is_cancelled(trial):
    run = trial.trigger()
    processes = trial.in_mid_training()
    # Held still, so that it cannot finish before the worker acts.
    rank_among(processes).suspend()
    trial.prefect("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING", "name": "Cancelling"}})
    assert trial.prefect.outcome(run)["type"] == "CANCELLED"
    wait_for(lambda: all_gone(processes), 90)
    assert 0 < trial.finish()["steps_trained"] < 300


def test_the_prefect_server_restarts(trial):
    run = trial.trigger()
    trial.in_mid_training()
    trial.restart("prefect")
    assert trial.prefect.outcome(run)["type"] == "COMPLETED"


def test_mlflow_is_down(trial):
    run = trial.start()
    trial.in_mid_training()
    trial.stack.services["mlflow"].stop(grace_seconds=0)
    try:
        assert trial.finish(run)["mlflow_url"] is None
    finally:
        trial.restart("mlflow")
    cli_json("sync", "smoke", *trial.flags)


def test_s3_is_down_for_30_seconds(trial):
    run = trial.start()
    trial.in_mid_training()
    trial.restart("s3", seconds=30)
    assert trial.finish(run)["arms"][0]["ledger"]["flops_lost"] == 0


def test_a_kill_in_the_middle_of_an_upload(trial, tmp_path, monkeypatch):
    # The trainer kills itself and its flow after the first file of a checkpoint, with a multipart upload begun.
    (tmp_path / "sitecustomize.py").write_text(
        """
import os, sys
if "rlscale.components.runtime.rank" in sys.orig_argv:
    import psutil
    from rlscale.components.storage import s3
    whole = s3.S3Backend.move_in
    def torn(self, key, file):
        if "step0000050" in key and key.endswith("model.safetensors"):
            s3._client(quick=False).create_multipart_upload(**self._at(key))
            psutil.Process().parents()[1].kill()
            os.kill(os.getpid(), 9)
        whole(self, key, file)
    s3.S3Backend.move_in = torn
"""
    )
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
        assert trial.start().wait() == -signal.SIGKILL
    assert any("step0000050" in each for each in trial.history.stored_files())
    assert trial.finish()["steps_trained"] == 275
    assert not boto3.client("s3").list_multipart_uploads(Bucket="rlscale", Prefix="faults/").get("Uploads")


def test_the_newest_checkpoint_is_corrupt(trial):
    assert trial.finish(trial.start("--max-tiers=1"))["steps_trained"] == 100
    prefix = trial.history.checkpoints()[-1].weights.prefix
    # As on another worker, since this one has a sound copy from logging the model.
    trial.store.backend.forget(prefix)
    address = trial.store.backend.address(prefix)
    boto3.client("s3").put_object(
        Bucket="rlscale", Key=f"{address.removeprefix('s3://rlscale/')}/model.safetensors", Body=b"x"
    )
    assert "goes on from step 50" in " ".join(trial.finish()["notes"])


def test_two_runs_start_at_once(trial):
    runs = [trial.start(), trial.start()]
    assert sum(trial.finish(run)["steps_trained"] for run in runs) == 300
    assert trial.history.head().lost.steps == 0


def test_the_disk_is_full(undisturbed, tmp_path):
    disk, run = tmp_path / "disk", shlex.join([*RLSCALE, "run", "smoke", *as_flags(SETTINGS)])
    disk.mkdir()
    script = f"""
        mount -t tmpfs -o size=5m none {disk}
        {run} --set store={disk}; echo "first: $?"
        mount -o remount,size=100m {disk}
        {run} --set store={disk} && cp -r {disk} {tmp_path}/kept
    """
    done = subprocess.run(
        ["unshare", "--map-root-user", "--mount", "bash", "-fc", script], capture_output=True, text=True
    )
    assert "first: 1" in done.stdout and "the disk is full" in done.stderr and "Traceback" not in done.stderr
    assert outcome(store_at(f"{tmp_path}/kept/smoke")) == undisturbed[1]
