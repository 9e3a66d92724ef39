"""The contract with vLLM. CI runs it against fake_vllm.py, and `make test-vllm` against the real engine."""

import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import torch

from agents import agent_study, assert_trained_as_sampled, calling_model
from fake_vllm import vllm_python
from learning import nudged
from rlscale.components.core.errors import RlscaleError
from rlscale.components.models.network import Network
from rlscale.components.models.scratch_model import character_tokenizer
from rlscale.components.models.weights import load_policy
from rlscale.components.results.reading import analyse_study
from rlscale.components.runtime.worker import Worker
from rlscale.components.sampling.builtin import TorchSampler
from rlscale.components.sampling.sampler import Request
from rlscale.components.sampling.vllm.engine import VllmEngine
from rlscale.components.sampling.vllm.launch import VllmServers, choose_setup
from rlscale.components.sampling.vllm.weight_transfer import WeightTransfer
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import store_at
from rlscale.components.system.ranks import ONE_RANK
from support import climb, naive_logprobs, prepare, run_of, small_study, tiny_policy

# Longer than a cache block, so that a stale prefix cache would be used.
LONG_PROMPT = [5 + n % 40 for n in range(200)]
SETTINGS = ["recipes.temperature=0.7", "recipes.lr=3e-3", "environments.options={digits: 100}"]


def steps_of(store, arm_id):
    return [step.metrics for checkpoint in ArmHistory(store, arm_id).checkpoints() for step in checkpoint.steps]


def with_vllm(folder):
    return f"hardware.vllm={{python: {vllm_python(folder)}, arguments: [--enforce-eager]}}"


def test_with_lora_only_the_adapter_moves(store, tmp_path, monkeypatch):
    whole, send = [], WeightTransfer.send_by_disk
    monkeypatch.setattr(WeightTransfer, "send_by_disk", lambda *each, **more: whole.append(send(*each, **more)))
    settings = ["recipes={lora: {rank: 4}, reward: random, lr: 1e-2, max_new_tokens: 3}", "precision=bfloat16"]
    run = run_of(store, small_study(with_vllm(tmp_path), *settings, "tiers.budgets=[4]"))
    steps = steps_of(store, run.manifest.arms[0].id)
    assert (len(whole), run.display.notes) == (1, [])
    assert len(steps) == 4 and max(step["sampler_gap"] for step in steps) < 0.02


def test_a_stage_with_a_longer_limit_gets_a_server_that_allows_it(store, tmp_path):
    study = small_study(with_vllm(tmp_path), "recipes.stages=[{at: 1, max_new_tokens: 40}]", "tiers.budgets=[2]")
    first, second = steps_of(store, climb(store, study).arms[0].id)
    assert first["length"] <= 3 < 20 < second["length"]


def test_three_turns_are_trained_on_as_vllm_sampled_them(store, tmp_path):
    study = agent_study(calling_model(tmp_path / "model"), with_vllm(tmp_path), "recipes.max_new_tokens=400")
    [arm] = prepare(store, study).arms
    with closing(VllmServers(choose_setup(arm, study.hardware, ONE_RANK, 0.3), study.hardware, ONE_RANK)) as vllm:
        network = Network(load_policy(store, arm, None), 2048)
        vllm.keep_tokenizer(store.open_files(arm.model.tokenizer))
        engine = VllmEngine(vllm, network, arm, study.hardware, LONG_PROMPT, pytest.fail)
        engine.sync(0)
        assert_trained_as_sampled(store, study, arm, engine.sampler, network.policy)


def test_an_agent_samples_its_next_batch_on_vllm_during_an_update(store, tmp_path):
    study = agent_study(
        calling_model(tmp_path / "model"), with_vllm(tmp_path), "recipes.staleness=1", "tiers.budgets=[3]"
    )
    steps = steps_of(store, climb(store, study).arms[0].id)
    assert [step["staleness"] for step in steps] == [0, 1, 1] and all(step["turns"] > 1 for step in steps)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """A running server for a model with tied embeddings and two end tokens."""
    folder, tokenizer = tmp_path_factory.mktemp("tied"), character_tokenizer()
    sizes = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "vocab_size": len(tokenizer)}
    tiny_policy(**sizes, eos_token_id=[0, 20], initializer_range=0.1).model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    store, study = (
        store_at(str(folder / "store")),
        small_study(with_vllm(folder), *SETTINGS, f"models={folder / 'model'}"),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLSCALE_HOME", str(folder))
        [arm] = prepare(store, study).arms
        setup = choose_setup(arm, study.hardware, ONE_RANK, 0.3)
        with closing(VllmServers(setup, study.hardware, ONE_RANK)) as vllm:
            network = Network(load_policy(store, arm, None), 2048)
            vllm.keep_tokenizer(store.open_files(arm.model.tokenizer))
            engine = VllmEngine(vllm, network, arm, study.hardware, LONG_PROMPT, pytest.fail)
            engine.sync(0)
            yield engine, network.policy, folder / "model"


def gap(engine, policy):
    [samples] = engine.sampler.sample([Request(LONG_PROMPT, [2, 4])], max_new_tokens=8, temperature=0.7)
    with torch.no_grad():
        gaps = [naive_logprobs(policy, LONG_PROMPT, each.tokens, 0.7) - torch.tensor(each.logprobs) for each in samples]
    return torch.cat(gaps).abs().mean()


def test_each_sync_replaces_the_weights_the_tied_head_and_the_cache(tied):
    engine, policy, _ = tied
    for version in (1, 2):
        assert gap(engine, nudged(policy, seed=version)) > 0.01
        if version == 2:
            engine.release_memory()
        assert engine.sync(version) < 1e-4 and gap(engine, policy) < 1e-4


def test_samples_differ_repeat_and_end_on_any_end_token(tied):
    def sample(temperature=2.0):
        return tied[0].sampler.sample([Request([3, 4], list(range(64)))], max_new_tokens=40, temperature=temperature)[0]

    samples = sample()
    assert len({tuple(each.tokens) for each in samples}) > 55
    assert [each.tokens for each in samples] == [each.tokens for each in sample()]
    assert {each.tokens[-1] for each in samples if each.finish_reason == "stop"} == {0, 20}
    assert len({tuple(each.tokens) for each in sample(0)}) == 1


@pytest.mark.parametrize(("top_p", "top_k"), [(1.0, 3), (0.2, 0), (0.5, 8)])
def test_top_p_and_top_k_keep_the_tokens_that_the_built_in_sampler_keeps(tied, top_p, top_k):
    engine, policy, _ = tied
    request = Request([3, 4], list(range(256)), top_p, top_k)

    def first_tokens(sampler):
        [samples] = sampler.sample([request], max_new_tokens=1, temperature=0.7)
        return {each.tokens[0]: each.logprobs[0] for each in samples}

    ours = first_tokens(TorchSampler(policy, [0], 256))
    assert 1 < len(ours) <= 8 and first_tokens(engine.sampler) == pytest.approx(ours, abs=1e-3)


def test_a_reload_that_keeps_the_old_head_stops_the_run(tied, monkeypatch):
    engine, policy, _ = tied
    nudged(policy, seed=3)
    with monkeypatch.context() as patch, pytest.raises(RlscaleError, match="has drifted"):
        patch.setattr(WeightTransfer, "_for_vllm", lambda _, state, scale: state)
        engine.sync(3)
    assert engine.sync(3) < 1e-4


def test_a_refused_cache_reset_stops_the_run(tied, monkeypatch):
    [server] = tied[0].sampler.servers
    call = server.call
    monkeypatch.setattr(server, "call", lambda route, *a: {"success": False} if "reset" in route else call(route, *a))
    with pytest.raises(RlscaleError, match="prefix cache"):
        tied[0].sync(4)
    call("/resume", {})


def test_a_dead_server_comes_back_with_the_current_weights_and_answers_on_no_port(tied):
    engine, policy, _ = tied
    nudged(policy, seed=5)
    engine.sync(5)
    family = psutil.Process(engine.sampler.servers[0].host.child.process.pid).children(recursive=True)
    server = [each for each in family if "--served-model-name=policy" in each.cmdline()][-1]
    assert server.net_connections("unix") and not [c for c in server.net_connections() if c.status == "LISTEN"]
    # Real vLLM's engine, which is the server's child, has Gloo's ports.
    assert {c.laddr.ip for each in family for c in each.net_connections() if c.status == "LISTEN"} <= {
        "127.0.0.1",
        "::ffff:127.0.0.1",
    }
    family[0].kill()
    assert gap(engine, policy) < 1e-4
    assert [each for each in psutil.wait_procs(family, 20)[1] if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.fixture
def url(tied):
    """The address of the running server, as if the user had started it on a port."""
    client = tied[0].sampler.servers[0].host.client

    class PassOn(BaseHTTPRequestHandler):
        def do_POST(self):
            body, headers = self.rfile.read(int(self.headers["Content-Length"] or 0)), dict(self.headers)
            reply = client.request(self.command, self.path, content=body, headers=headers, timeout=None)
            self.send_response_only(reply.status_code)
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), PassOn) as server:
        server.socket.listen(1024)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_two_ranks_learn_ahead_of_a_server_at_a_url(tied, url, store):
    model, hardware = tied[2], f"hardware={{ranks: 2, vllm: {{urls: {url}}}}}"
    recipe = "recipes={algorithm: scalerl, staleness: 2, lora: {}, lr: 3e-3, samples_per_prompt: 16, max_new_tokens: 1}"
    manifest = climb(store, small_study(hardware, recipe, f"models={model}", "tiers.budgets=[16]"), worker=Worker())
    steps = steps_of(store, manifest.arms[0].id)
    assert max(step["staleness"] for step in steps) == 2 and max(step["sync_gap"] for step in steps) < 1e-4
    assert analyse_study(store, manifest).arms[0].gain.score > 0
