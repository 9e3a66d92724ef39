"""Real FSDP2 over Gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from agents import agent_study, calling_model
from rlscale.components.runtime.worker import Worker
from rlscale.components.storage.store import store_at
from rlscale.components.study.preparing.doctor import probe_study
from support import cli_json, climb, last_checkpoint, small_study


def test_two_ranks_give_the_gradient_of_one(tmp_path):
    (parts := tmp_path / "parts.py").write_text("def first_only(r):\n    r.view(-1)[1:] = 0\n    return r\n")
    environment = os.environ | {
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), f"file://{tmp_path}/meet", parts]
    with subprocess.Popen(command, env=environment | {"RANK": "1"}) as second:
        first = subprocess.run(command, env=environment | {"RANK": "0"}, capture_output=True, text=True, timeout=900)
        second.kill()
    assert first.stdout == "checked 13\n", first.stderr


def test_a_ladder_over_one_two_and_one_ranks_is_the_ladder_on_one(store, tmp_path):
    # Adam's epsilon is large so that rounding in a gradient near zero is not blown up.
    recipe = ["recipes.algorithm=ppo", "recipes.epochs=1", "recipes.staleness=1", "recipes.adam_epsilon=1e-3"]
    settings = [
        *recipe,
        "recipes.reward=random",
        "recipes.kl=0.05",
        "tiers.budgets=[2, 4, 6]",
        "checkpoints.first_step=9",
    ]
    other = store_at(str(tmp_path / "other"))
    [arm] = climb(store, small_study(*settings)).arms
    climb(other, small_study(*settings, "hardware.ranks=[1, 2, 1]"), worker=Worker())
    alone, mixed = last_checkpoint(store, arm.id), last_checkpoint(other, arm.id)
    assert mixed.ledger.flops == alone.ledger.flops
    assert len(list(other.backend.fetch(f"arms/{arm.id}/files").glob("step0000004*optimizer/shard*"))) == 2
    for kind, file in (("weights", "model.safetensors"), ("optimizer", "state.safetensors")):
        ours, theirs = (load_file(s.open_files(getattr(c, kind)) / file) for s, c in ((other, mixed), (store, alone)))
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


def test_an_agent_on_two_ranks_plays_and_learns_as_on_one(store, tmp_path):
    model, other = calling_model(tmp_path / "model"), store_at(str(tmp_path / "other"))
    settings = ["recipes.adam_epsilon=1e-3", "recipes.staleness=1", "tiers.budgets=[3]"]
    [arm] = climb(store, agent_study(model, *settings)).arms
    climb(other, agent_study(model, *settings, "hardware.ranks=2"), worker=Worker())
    alone, shared = last_checkpoint(store, arm.id), last_checkpoint(other, arm.id)
    assert (shared.ledger.flops, shared.ledger.environment_tokens) == (
        alone.ledger.flops,
        alone.ledger.environment_tokens,
    )
    ours, theirs = (
        load_file(s.open_files(c.weights) / "model.safetensors") for s, c in ((other, shared), (store, alone))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


def test_two_torchrun_nodes_finish_a_tier_with_lora_in_bfloat16(store):
    settings = [
        "hardware={ranks: 2, nodes: 2}",
        "recipes.lora={rank: 2}",
        "recipes.reward=random",
        "precision=bfloat16",
    ]
    [arm] = climb(store, small_study(*settings, "tiers.budgets=[3]"), worker=Worker()).arms
    last = last_checkpoint(store, arm.id)
    assert last.step == 3 and last.steps[-1].metrics["grad_norm"] > 0 and last.steps[-1].metrics["sampler_gap"] < 0.05


def test_doctor_tries_an_update():
    checks = {check["name"]: check["passed"] for check in cli_json("doctor")["checks"]}
    assert checks == {"devices": True, "collectives": None, "vLLM sync": None, "one update": True, "code sandbox": True}


@pytest.mark.parametrize("gpus", [1, 3, 8])
def test_doctors_model_can_be_split_over_a_servers_gpus(gpus):
    [model] = probe_study(small_study(f"hardware.vllm={{gpus: {gpus}, tensor_parallel: {gpus}}}")).models
    assert model.scratch.width // 32 % gpus == 0


def test_the_gpu_checks_pass_their_rehearsal():
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "gpu", "--rehearse"], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.count("\nok ") == 10, done.stdout + done.stderr
