"""What real vLLM cannot be made to show without a GPU: direct transfers, and servers that are slow, hung or wrong."""

import os
import resource
import shutil
import socket
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest

import fake_vllm
from fake_vllm import FakeVllm
from pretend_gpu import GPU, PretendGpu
from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.runtime.rank import Rank
from rlscale.components.sampling.sampler import Request
from rlscale.components.sampling.vllm import engine, hosts, weight_transfer
from rlscale.components.sampling.vllm.hosts import RELAYS_VARIABLE, Relay
from rlscale.components.storage.history import ArmHistory
from rlscale.components.system import preemption
from rlscale.components.system.ranks import Ranks
from support import last_checkpoint, prepare, run_of, small_study

RECIPE = ["recipes.reward=random", "recipes.lr=3e-3", "recipes.kl=0", "tiers.budgets=[3]", "checkpoints.first_step=9"]


class LeftOpen:
    """A worker that the end of a run does not close, so that its servers can be looked at."""

    holds_devices = True

    def __init__(self, rank):
        self.call, self.clock, self.close = rank.call, rank.clock, lambda: None


@pytest.fixture
def started(monkeypatch):
    """Run servers as threads of this process, and list them."""
    everyone = []

    class Child:
        def __init__(self, name, module, arguments, environment):
            everyone.append(server := FakeVllm(arguments[1:], environment))
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            self.server, self.alive, self.log, server.child = server, True, "nowhere", self

        def stop(self):
            self.alive = False
            self.server.shutdown()
            self.server.server_close()

    monkeypatch.setattr(hosts, "Child", Child)
    return everyone


@pytest.fixture
def as_on_gpus(monkeypatch):
    """Choose the routes of a GPU, and replace only the calls into CUDA and NCCL."""

    class Group:
        id = bytes(128)

        def __init__(self, device):
            fake_vllm.BROADCASTS.clear()

        def join(self, size):
            self.size = size

        def broadcast(self, tensors):
            for rank in range(1, self.size):
                for tensor in tensors:
                    fake_vllm.BROADCASTS[rank].put(tensor.clone())

    monkeypatch.setattr(Ranks, "gpu_bytes", 80e9)
    monkeypatch.setattr(weight_transfer, "NcclGroup", Group)
    monkeypatch.setattr(weight_transfer, "ipc_handles", lambda tensors: [{"this GPU": each} for each in tensors])
    monkeypatch.setattr(weight_transfer, "_BUCKET_BYTES", 10_000)


def study(vllm="", *more):
    return small_study(f"hardware.vllm={{python: {shutil.which('true')}, {vllm}}}", *RECIPE, *more)


def gaps(store, run):
    steps = last_checkpoint(store, run.manifest.arms[0].id).steps
    assert len(steps) == 3 and all(step.metrics["grad_norm"] > 0 for step in steps)
    return max(step.metrics[name] for step in steps for name in ("sync_gap", "sampler_gap"))


@pytest.mark.parametrize(("vllm", "count", "sleeps"), [("", 1, 4), ("gpus: 4, tensor_parallel: 2", 2, 0)])
def test_weights_go_directly_in_buckets_and_a_shared_server_sleeps(store, started, as_on_gpus, vllm, count, sleeps):
    run = run_of(store, study(vllm))
    assert gaps(store, run) < 1e-4 and run.display.notes == [] and len(started) == count
    for server in started:
        assert server.routes.count("/collective_rpc") == 1 and server.routes.count("/sleep") == sleeps
        assert server.routes.count("/update_weights") > 2 * server.routes.count("/finish_weight_update") >= 8
        assert server.settings.enable_sleep_mode == bool(sleeps)
        assert server.environment["TRITON_F32_DEFAULT"] == "ieee"
        assert ("VLLM_ALLOW_INSECURE_SERIALIZATION" in server.environment) == (vllm == "")


@pytest.mark.parametrize("settings", [[""], ["gpus: 1"], ["transfer: disk"], ["", "recipes.lora={rank: 2}"]])
def test_every_route_works_from_a_pretend_gpu_in_bfloat16(store, started, as_on_gpus, monkeypatch, settings):
    monkeypatch.setattr(weight_transfer, "ipc_handles", lambda tensors: [{"this GPU": each.cpu()} for each in tensors])
    with PretendGpu():
        run = run_of(store, study(*settings, "precision=bfloat16", "environments.held_out=2"), worker=Rank(Ranks(GPU)))
    assert gaps(store, run) < 0.02 and run.display.notes == []


def test_with_staleness_a_shared_server_stays_awake(store, started, as_on_gpus):
    run_of(store, study("", "recipes.staleness=1"))
    assert "/sleep" not in started[0].routes and started[0].settings.gpu_memory_utilization == "0.3"


def test_a_server_that_unpickles_listens_only_in_a_private_folder(store, started, as_on_gpus, tmp_path, monkeypatch):
    (deep := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with closing(rank := Rank()):
        run_of(store, study("", "tiers.budgets=[1]"), worker=LeftOpen(rank))
        [server] = started
        assert server.environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] and server.socket.family == socket.AF_UNIX
        folder = Path(server.socket.getsockname()).parent
        assert folder.stat().st_mode & 0o777 == 0o700 and server.environment["VLLM_RPC_BASE_PATH"] == str(folder)
        # vLLM names its own sockets there with a UUID.
        assert len(str(folder / ("u" * 36))) <= 107


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("recipes.temperature=2.5", "recipe 'grpo' is 2.5, but vLLM samples only from 0.01 to 2"),
        ("recipes.temperature=0.005", "recipe 'grpo' is 0.005"),
        ("suites.temperature=3", "suite 'held-out' is 3"),
        ("suites.temperature=0.001", "suite 'held-out' is 0.001"),
    ],
)
def test_a_setting_that_vllm_would_not_follow_is_refused_before_any_arm_exists(store, setting, message):
    with pytest.raises(UserError, match=message):
        prepare(store, study("", setting))
    assert store.backend.children("arms") == []
    assert prepare(store, small_study(setting)).arms
    assert prepare(store, study("", "recipes.temperature=2", "suites.temperature=0")).arms


def test_on_a_gpu_an_adapter_in_float32_goes_by_disk_from_the_start(store, started, as_on_gpus):
    run = run_of(store, study("", "recipes.lora={rank: 2}"))
    [server] = started
    assert not server.settings.enable_lora and gaps(store, run) < 1e-4
    [note] = run.display.notes
    assert "precision: bfloat16" in note


def test_a_server_that_joins_by_nccl_loads_the_trainers_library(store, started, as_on_gpus, tmp_path, monkeypatch):
    (library := tmp_path / "nvidia/nccl/lib/libnccl.so.2").parent.mkdir(parents=True)
    library.touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("VLLM_NCCL_SO_PATH", raising=False)
    run_of(store, study("gpus: 1", "tiers.budgets=[1]"))
    assert started[0].environment.get("VLLM_NCCL_SO_PATH") == str(library)


def lose_the_head(monkeypatch):
    update = FakeVllm.update_weights

    def forgetful(self, update_info):
        head = self.model.lm_head.weight.clone()
        update(self, update_info)
        self.model.lm_head.weight.copy_(head)

    monkeypatch.setattr(FakeVllm, "update_weights", forgetful)


@pytest.mark.parametrize(
    ("settings", "fault", "route"),
    [
        (["gpus: 1"], lose_the_head, "NCCL"),
        (["gpus: 1"], lambda patch: patch.setattr(weight_transfer.NcclGroup, "__init__", None), "NCCL"),
        ([""], lambda patch: patch.setattr(FakeVllm, "update_weights", None), "CUDA IPC"),
        (
            ["", "recipes.lora={rank: 2}", "precision=bfloat16"],
            lambda patch: patch.setattr(
                FakeVllm, "load_lora_adapter", lambda s, lora_name, **_: s.adapters.update({lora_name: {}})
            ),
            "the adapter",
        ),
    ],
)
def test_a_route_that_fails_its_trial_gives_way_to_disk(
    store, started, as_on_gpus, monkeypatch, settings, fault, route
):
    fault(monkeypatch)
    run = run_of(store, study(*settings))
    [note] = run.display.notes
    assert "by disk" in note and route in note
    assert gaps(store, run) < (0.02 if "precision=bfloat16" in settings else 1e-4)
    assert not started[0].child.alive and started[1].routes.count("/collective_rpc") >= 4


def test_in_bfloat16_a_reload_from_disk_that_misses_a_tensor_stops_the_run_at_once(store, started, monkeypatch):
    load = FakeVllm.load_weights

    def all_but_the_head(self, tensors):
        load(self, {name: each for name, each in tensors.items() if name != "lm_head.weight"})

    monkeypatch.setattr(FakeVllm, "load_weights", all_but_the_head)
    with pytest.raises(RlscaleError, match="by disk failed its trial"):
        run_of(store, study("gpus: 1", "precision=bfloat16", "recipes.lr=1e-6"))


def test_a_server_that_dies_with_weights_only_it_had_costs_no_step(store, started, as_on_gpus, monkeypatch):
    sample = engine.VllmSampler.sample

    def dying(self, requests, **options):
        if self.weights_version == 2 and options.get("on_sample") and len(started) == 1:
            started[0].child.stop()
        return sample(self, requests, **options)

    monkeypatch.setattr(engine.VllmSampler, "sample", dying)
    with pytest.raises(preemption.Preempted, match="does not answer"):
        run_of(store, study())
    preemption.notices.clear()
    [arm] = run_of(store, study()).manifest.arms
    assert [each.step for each in ArmHistory(store, arm.id).checkpoints()] == [0, 2, 3]


def test_a_server_on_another_node_is_reached_only_with_its_secret(store, started, tmp_path, monkeypatch):
    (far := tmp_path / "far").mkdir()
    with closing(Relay("127.0.0.1", hosts.LocalHost(study().hardware, ""), far)) as relay:
        monkeypatch.setenv(RELAYS_VARIABLE, f'[["{relay.url}", "{relay.secret}"]]')
        assert gaps(store, run_of(store, study("gpus: 1"))) < 1e-4
        assert started[0].settings.model.startswith(str(far)) and len(list(far.iterdir())) == 1
        assert started[0].socket.family == socket.AF_UNIX
        for route in ("relay/start", "update_weights"):
            assert httpx.post(f"{relay.url}/{route}", json=[], trust_env=False).status_code == 403


@pytest.fixture
def sampler(store, started, monkeypatch):
    monkeypatch.setattr(engine, "_QUIET_SECONDS", 0.05)
    monkeypatch.setattr(engine, "_POLL_SECONDS", 0.025)
    rank = Rank()
    with monkeypatch.context() as patch:
        patch.setattr(engine, "_QUIET_SECONDS", 600)
        run_of(store, study("gpus: 2", "tiers.budgets=[1]"), worker=LeftOpen(rank))
    with closing(rank):
        yield rank._loaded.engine.sampler


def ask(sampler, count=1):
    return sampler.sample([Request([5, 6], [n]) for n in range(count)], max_new_tokens=1, temperature=1.0)


def before_each_reply(monkeypatch, server, action):
    answer = server.answer
    monkeypatch.setattr(
        server, "answer", lambda route, *rest: ("completions" in route and action()) or answer(route, *rest)
    )


def first_of(sampler, started):
    return next(each for each in started if each.settings.uds in sampler.servers[0].url)


def test_a_slow_server_is_left_alone(sampler, started, monkeypatch):
    server, answer = first_of(sampler, started), FakeVllm.answer

    def busy(route, *rest):
        server.tokens += route == "/metrics"
        while "completions" in route and server.routes.count("/metrics") < 5:
            time.sleep(0.01)
        return answer(server, route, *rest)

    monkeypatch.setattr(server, "answer", busy)
    assert len(ask(sampler)) == 1 and len(started) == 2


def test_a_hung_server_is_started_again(sampler, started, monkeypatch):
    server = first_of(sampler, started)

    def hang():
        while server.child.alive:
            time.sleep(0.01)
        monkeypatch.setattr(engine, "_QUIET_SECONDS", 600)
        raise ConnectionError

    before_each_reply(monkeypatch, server, hang)
    assert len(ask(sampler)) == 1 and len(started) == 3


def test_one_dropped_connection_restarts_nothing(sampler, started, monkeypatch):
    monkeypatch.setattr(engine, "_QUIET_SECONDS", 600)
    faults = [ConnectionError()]

    def drop_once():
        if faults:
            raise faults.pop()

    before_each_reply(monkeypatch, first_of(sampler, started), drop_once)
    assert len(ask(sampler)) == 1 and len(started) == 2


def test_a_low_limit_on_open_files_is_raised_and_running_out_blames_no_server(sampler, started, monkeypatch):
    monkeypatch.setattr(engine, "_QUIET_SECONDS", 600)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 8, limits[1]))  # noqa: PTH208
    try:
        assert len(ask(sampler, 100)) == 100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    def exhausted(*_, **__):
        raise OSError(24, "Too many open files")

    with monkeypatch.context() as patch, pytest.raises(RlscaleError, match="ulimit -n"):
        patch.setattr(socket, "socket", exhausted)
        ask(sampler)
    assert len(started) == 2
