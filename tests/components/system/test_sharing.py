"""Arms on one GPU. Their ranks are real, and compute on the CPU, since the GPU has only a name and a size."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from rlscale.components.runtime.worker import Worker
from rlscale.components.storage.store import store_at
from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.components.system import devices, sharing
from rlscale.components.system.devices import claim_gpus
from rlscale.components.system.display import Display
from rlscale.components.system.sharing import CLOCK_VARIABLE, DeviceClock, claim_place, paid_seconds
from rlscale.components.training.memory import arms_per_gpu
from support import climb, last_checkpoint, prepare, small_study


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    def gpus(names, size=80e9):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(names))
        monkeypatch.setattr(devices, "_gpus", lambda: [(name, name, size) for name in names])

    monkeypatch.setattr(devices, "tempfile", SimpleNamespace(gettempdir=lambda: tmp_path))
    return gpus


def test_arms_fill_empty_gpus_first_then_share_as_far_as_they_fit_and_keep_others_out(gpus, tmp_path):
    gpus("ab")
    with ExitStack() as everyone:
        held = [everyone.enter_context(ExitStack()) for _ in range(6)]

        def claim(number, share):
            return claim_place(share, DeviceClock(), tmp_path / f"clock{number}", held[number])

        places = [claim(number, share) for number, share in enumerate([2, 3, 2, 2, 2, 6])]
        assert places == [["a"], ["b"], ["a"], ["b"], None, ["b"]]
        held[0].close()
        assert claim_gpus(1, everyone) is None
        held[2].close()
        assert claim_gpus(1, everyone) == ["a"]


def test_what_the_arms_pay_adds_up_to_the_time_for_which_the_gpu_was_held(gpus, monkeypatch, tmp_path):
    gpus("a")
    now = 100.0
    monkeypatch.setattr(sharing, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setenv(CLOCK_VARIABLE, str(tmp_path / "first"))
    first, second = DeviceClock(), DeviceClock()
    with ExitStack() as one, ExitStack() as other:
        claim_place(2, first, tmp_path / "first", one)
        now += 10
        claim_place(2, second, tmp_path / "second", other)
        joined = second.now()
        now += 30
        other.close()
        second_paid = second.now() - joined
        now += 5
        assert (first.now() - 100, paid_seconds() - 100, second_paid) == (30, 30, 15)


@pytest.mark.parametrize(
    ("size", "settings", "expected"),
    [
        (80e9, ["hardware.parallel_arms=6"], 3),
        (4e9, ["hardware.parallel_arms=6"], 2),
        (1.5e9, ["hardware.parallel_arms=6"], 1),
        (80e9, ["hardware.parallel_arms=2"], 1),
        (80e9, ["hardware.parallel_arms=6", "hardware.ranks=2"], 1),
        (80e9, ["hardware.parallel_arms=6", "hardware.device=cpu"], 1),
    ],
)
def test_as_many_share_as_fit_and_are_needed(gpus, store, size, settings, expected):
    study = small_study("hardware.device=auto", "hardware.sampler=builtin", *settings)
    [arm] = prepare(store, study).arms
    gpus("ab", size)
    assert arms_per_gpu(arm, study.hardware) == expected


def test_two_arms_train_at_once_on_one_gpu_to_the_same_weights_and_split_its_cost(gpus, store, tmp_path):
    settings = ["seeds=[0, 1]", "tiers.budgets=[96]", "checkpoints={first_step: 96}", "hardware.sampler=builtin"]
    apart = store_at(str(tmp_path / "apart"))
    climb(apart, small_study(*settings))
    gpus("a")
    study = small_study(*settings, "hardware.device=auto", "hardware.parallel_arms=2")
    run = StudyRun(store, prepare(store, study), Display())

    run.train(Worker)

    shares = []
    for arm in run.manifest.arms:
        last = last_checkpoint(store, arm.id)
        assert last.weights_id == last_checkpoint(apart, arm.id).weights_id
        worked = [sum(step.metrics[f"seconds_{each}"] for each in ("sampling", "update")) for step in last.steps]
        shares += [step.cost.device_seconds / seconds for step, seconds in zip(last.steps, worked, strict=True)]
    # Alone, a step is charged at least the time of its parts.
    assert sum(share < 1 for share in shares) >= len(shares) / 4
    with ExitStack() as held:
        assert claim_gpus(1, held) == ["a"]
