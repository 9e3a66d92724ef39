import json
import signal
import subprocess

import psutil

from agents import agent_study, calling_model
from rlscale.components.results.reading import analyse_study
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import open_store
from rlscale.components.system.child import free_port
from support import RLSCALE, SMALL, all_gone, as_flags, cli_json, climb, last_checkpoint, run_cli, small_study, wait_for

# Long and finely checkpointed, so that even a fast machine is interrupted four times before the end.
LONG = ["tiers.budgets=[700]", "checkpoints={first_step: 20, per_doubling: 4}"]


def test_a_run_survives_ctrl_c_a_shutdown_kill_9_and_a_killed_trainer(store):
    stored = open_store(None, "smoke")
    undisturbed = climb(store, small_study(*LONG)).arms[0]
    history = ArmHistory(stored, undisturbed.id)

    def start_and_train_past(step):
        words = [*RLSCALE, "run", "smoke", "--json", *as_flags(SMALL + LONG)]
        run = psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        wait_for(lambda: run.poll() is not None or (history.ledger().steps > step and history.head().unsaved.steps))
        assert run.poll() is None, run.communicate()
        return run, run.children(recursive=True)

    for stop, code in ((signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)):
        run, children = start_and_train_past(history.ledger().steps)
        listening = [c.laddr.ip for child in children for c in child.net_connections() if c.status == "LISTEN"]
        # A machine's shutdown signals every process.
        for process in [run, *children * (stop == signal.SIGTERM)]:
            process.send_signal(stop)
        assert "Traceback" not in run.communicate()[1] and run.returncode == code
        assert len(children) == 4 and set(listening) == {"127.0.0.1"}
        wait_for(lambda children=children: all_gone(children), 60)
        assert stop == signal.SIGKILL or history.head().lost.steps + history.head().unsaved.steps == 0

    resumed_from = history.ledger().steps
    run, children = start_and_train_past(resumed_from)
    next(child for child in children if "rlscale.components.runtime.rank" in child.cmdline()).children()[0].kill()
    output, errors = run.communicate()
    assert run.returncode == 0, errors
    assert json.loads(output)["steps_trained"] == 700 - resumed_from
    assert json.loads(output)["arms"][0]["ledger"]["flops_lost"] > 0
    ours, theirs = (last_checkpoint(each, undisturbed.id) for each in (stored, store))
    assert (ours.weights_id, ours.ledger.flops) == (theirs.weights_id, theirs.ledger.flops)


def test_a_study_of_many_turns_that_is_killed_ends_bit_for_bit_as_an_undisturbed_one(store, tmp_path):
    # ScaleRL's loss has the sampler's log-probabilities in it, so their last bits count.
    recipe = "recipes={algorithm: scalerl, staleness: 1, lr: 1e-3, max_new_tokens: 120, prompts_per_step: 4}"
    settings = [recipe, "tiers.budgets=[2, 9]", "probes={turns: 1, budget_samples: 1}"]
    study = agent_study(calling_model(tmp_path / "model"), *settings)
    (file := tmp_path / "study.json").write_text(study.model_dump_json())
    [arm] = climb(store, study).arms
    history = ArmHistory(killed := open_store(None, study.name), arm.id)
    run = subprocess.Popen([*RLSCALE, "run", file], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_for(lambda: run.poll() is not None or (history.ledger().steps == 2 and history.head().unsaved.steps))
    family = psutil.Process(run.pid).children(recursive=True)
    run.kill()
    assert run.wait() == -9 and len(family) > 10
    wait_for(lambda: all_gone(family))
    assert history.ledger().steps == 2
    result = cli_json("run", file)
    assert last_checkpoint(killed, arm.id).weights_id == last_checkpoint(store, arm.id).weights_id
    calm = analyse_study(store).arms[0]
    assert [each["score"] for each in result["arms"][0]["curve"]] == [each.score for each in calm.curve]


def test_a_diverged_arm_a_busy_arm_and_a_dead_mlflow_do_not_stop_the_others(shared_prefect):
    recipes = "recipes=[{name: wild, lr: 1e30}, {name: busy, lr: 1e-4}, {name: calm, lr: 1e-3}]"
    settings = [recipes, *SMALL]
    stored = open_store(None, "smoke")
    busy = climb(stored, small_study("recipes={name: busy, lr: 1e-4}", *SMALL, "tiers.budgets=[1]")).arms[0]
    ArmHistory(stored, busy.id).acquire()
    tracking = f"http://user:secret@127.0.0.1:{free_port()}"

    done = run_cli("run", "smoke", "--json", *as_flags(settings), MLFLOW_TRACKING_URI=tracking)

    result = json.loads(done.stdout)
    wild, busy, calm = result["arms"]
    assert done.returncode == 1 and "Traceback" not in done.stderr and "secret" not in done.stderr + done.stdout
    assert wild["status"] == "stopped" and "not finite" in wild["reason"]
    assert f"at step {wild['curve'][-1]['step']}, is kept" in wild["reason"]
    assert (busy["status"], busy["ledger"]["steps"]) == ("running", 1)
    assert (calm["status"], calm["ledger"]["steps"]) == ("finished", 5)
    assert result["mlflow_url"] is None and any("MLflow could not be updated" in note for note in result["notes"])


def test_bad_data_inside_the_flow_is_one_message(tmp_path, shared_prefect):
    (tmp_path / "p.csv").write_text("words,label\na,1\n")
    done = run_cli("run", "smoke", "--set", f"environments.source={tmp_path / 'p.csv'}")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert "Set columns.question to one of its columns: words, label" in done.stderr
