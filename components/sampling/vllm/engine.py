"""Sampling from vLLM's servers, and proving after each update that they hold the trainer's weights."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from queue import Empty, SimpleQueue
from typing import Any

import torch

from rlscale.components.core.arm import Arm
from rlscale.components.core.episode import Episode, FinishReason
from rlscale.components.core.errors import RlscaleError
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.models.network import Network
from rlscale.components.sampling.sampler import OnSample, Request, Sample, Turns
from rlscale.components.sampling.vllm.launch import VllmServers
from rlscale.components.sampling.vllm.servers import VllmServer
from rlscale.components.sampling.vllm.weight_transfer import TransferFailed, WeightTransfer
from rlscale.components.system.devices import raise_open_file_limit
from rlscale.components.system.preemption import give_way

_REQUESTS_PER_SERVER = 256
# A server is asked whether it still works after this many seconds with no reply from any.
_QUIET_SECONDS, _POLL_SECONDS = 600.0, 0.25
_TURN_POLL_SECONDS = 0.01
# Not 1, so that a server which reports log-probabilities before temperature is caught.
PROBE_TEMPERATURE = 0.7
_PROBE_SAMPLES, _PROBE_TOKENS = 4, 16
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}
_ROUTE_NAMES = {"nccl": "NCCL", "ipc": "CUDA IPC", "adapter": "sending the adapter alone"}

Probes = list[tuple[str, list[Sample]]]
"""Each server's address, and a few of its samples."""
Gaps = list[tuple[str, float]]
"""Each server's address, and the mean gap between its log-probabilities and the trainer's."""


class VllmSampler:
    def __init__(self, servers: Sequence[VllmServer], end_tokens: Sequence[int]) -> None:
        self.weights_version = 0
        self.servers = servers
        self._end_tokens = list(end_tokens)

    def sample(
        self, requests: Sequence[Request], *, max_new_tokens: int, temperature: float, on_sample: OnSample | None = None
    ) -> list[list[Sample]]:
        groups: list[list[Sample]] = [[] for _ in requests]
        # Each request holds a socket, and half of the open files are left to everything else.
        threads = ThreadPoolExecutor(min(_REQUESTS_PER_SERVER * len(self.servers), raise_open_file_limit() // 2))
        try:
            owners = [self.servers[index % len(self.servers)] for index in range(len(requests))]
            futures = {
                threads.submit(self.ask, owners[index], request, max_new_tokens, temperature): index
                for index, request in enumerate(requests)
            }
            for future in _as_completed({future: owners[index] for future, index in futures.items()}):
                groups[index := futures[future]] = future.result()
                if on_sample:
                    for number, sample in enumerate(groups[index]):
                        on_sample(index, number, sample)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return groups

    def turns(self, episodes: int, temperature: float) -> AbstractContextManager[Turns]:
        return closing(_VllmTurns(self, episodes, temperature))

    def ask(self, server: VllmServer, request: Request, max_new_tokens: int, temperature: float) -> list[Sample]:
        """Sample a group in one request, so that its prompt is computed once. vLLM counts on from the first seed."""
        choices = server.complete(
            {
                "prompt": request.prompt,
                "n": len(request.seeds) if temperature else 1,
                "seed": request.seeds[0] // 2,
                "max_tokens": max_new_tokens,
                "temperature": temperature,
                "top_p": request.top_p,
                "top_k": request.top_k,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
                "stop_token_ids": self._end_tokens,
                "logprobs": 0,
                "return_token_ids": True,
            }
        )
        samples = [self._sample(server, request, choice, temperature) for choice in choices]
        return samples if temperature else samples * len(request.seeds)

    def _sample(self, server: VllmServer, request: Request, choice: dict[str, Any], temperature: float) -> Sample:
        tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        if choice["prompt_token_ids"] != request.prompt or choice["finish_reason"] not in ("stop", "length"):
            raise RlscaleError(f"The vLLM server at {server.url} changed a prompt or dropped a request. Restart it.")
        reason: FinishReason = "stop" if tokens[-1] in self._end_tokens else "length"
        return Sample(tokens, logprobs if temperature else [0.0] * len(tokens), reason, self.weights_version)


class _VllmTurns:
    """Sends each turn as a request of its own. An episode keeps to one server, whose prefix cache has its past."""

    def __init__(self, sampler: VllmSampler, episodes: int, temperature: float) -> None:
        self._sampler, self._temperature = sampler, temperature
        # Not the episodes' own threads, which must be free to end while a server hangs.
        self._threads = ThreadPoolExecutor(episodes)
        self._closed = threading.Event()

    def sample(self, episode: int, request: Request, max_new_tokens: int) -> Sample:
        server = self._sampler.servers[episode % len(self._sampler.servers)]
        asked = self._threads.submit(self._sampler.ask, server, request, max_new_tokens, self._temperature)
        return next(_as_completed({asked: server}, self._closed)).result()[0]

    def forget(self, episode: int) -> None:
        """Do nothing, since a server drops what it has cached when it needs the room."""

    def work(self) -> None:
        self._closed.wait(_TURN_POLL_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)


def _as_completed(
    pending: dict[Future[list[Sample]], VllmServer], closed: threading.Event | None = None
) -> Iterator[Future[list[Sample]]]:
    """Yield requests as they end, and meanwhile look out for preemption and for servers that hang."""
    ended: SimpleQueue[Future[list[Sample]]] = SimpleQueue()
    for future in pending:
        future.add_done_callback(ended.put)
    quiet = 0.0
    while pending:
        give_way()
        if closed and closed.is_set():
            raise RlscaleError("Sampling was stopped.")
        try:
            future, quiet = ended.get(timeout=_POLL_SECONDS), 0.0
        except Empty:
            if (quiet := (quiet + _POLL_SECONDS) % _QUIET_SECONDS) < _POLL_SECONDS:
                for server in {server for future, server in pending.items() if future.running()}:
                    server.require_progress()
        else:
            del pending[future]
            yield future


class VllmEngine:
    def __init__(
        self,
        vllm: VllmServers,
        network: Network,
        arm: Arm,
        hardware: Hardware,
        prompt: list[int],
        warn: Callable[[str], None],
    ) -> None:
        settings = hardware.vllm
        self.sampler = VllmSampler(vllm.servers, arm.model.end_tokens)
        self.is_remote = not settings.shares_devices
        self._sleeps = settings.sleeps(arm.recipe.staleness)
        self.samples_during_updates = not self._sleeps
        self.own_devices = len(settings.urls or ()) * settings.tensor_parallel + settings.gpus
        self._transfer = WeightTransfer(vllm, network, arm, settings)
        self._vllm, self._network, self._arm, self._prompt, self._warn = vllm, network, arm, prompt, warn
        self._tolerance = settings.tolerance or _TOLERANCE[arm.precision]

    def release_memory(self) -> None:
        if self._sleeps:
            self._transfer.on_all(VllmServer.sleep)

    def sync(self, version: int) -> float:
        if not self.is_remote:
            # What torch keeps for reuse is memory that a waking server cannot have.
            torch.cuda.empty_cache()
        while not self._vllm.is_proven:
            self._prove_route(version)
        self._transfer.send(version)
        self.sampler.weights_version = version
        gaps = self._gaps(self._probe(version))
        for url, gap in gaps:
            if not gap <= self._tolerance:
                raise RlscaleError(
                    f"The vLLM server at {url} has drifted from the trainer: their log-probabilities differ by "
                    f"{gap:.2g} on average, past {self._tolerance:g}. Nothing was trained on its samples. Check that "
                    "it serves this model unquantised with --logprobs-mode processed_logprobs, or raise "
                    "hardware.vllm.tolerance."
                )
        return max(gap for _, gap in gaps)

    def _prove_route(self, version: int) -> None:
        """Start the servers, and show that their route changes their weights to the trainer's, or else go by disk."""
        route = self._vllm.route
        if route == "disk" and self._arm.precision == "float32":
            # With no rounding to hide in, weights that did not arrive fail the check after a step.
            self._vllm.is_proven = True
            return
        try:
            wrong, right = self._try_adapter(version) if route == "adapter" else self._try_whole_model(version)
            for (_, before), (url, after) in zip(wrong, right, strict=True):
                if not after <= min(self._tolerance, before / 2):
                    raise TransferFailed(
                        f"The server at {url} is {after:.2g} from the trainer's log-probabilities, where wrong "
                        f"weights are {before:.2g} from them."
                    )
            self._vllm.is_proven = True
        except TransferFailed as failure:
            if route == "disk":
                raise RlscaleError(
                    f"Sending weights to vLLM by disk failed its trial, so nothing was sampled. {failure} Check that "
                    "vLLM serves this model unquantised with --logprobs-mode processed_logprobs, or set "
                    "hardware.sampler to builtin."
                ) from failure
            self._warn(
                f"Weights go to vLLM by disk, which is slower, since {_ROUTE_NAMES[route]} failed its trial. {failure}"
            )
            self._vllm.fall_back_to_disk()
            self.sampler.servers = self._vllm.servers

    def _try_whole_model(self, version: int) -> tuple[Gaps, Gaps]:
        # The servers start with every tensor wrong, so any that the route misses stays wrong.
        self._transfer.send_by_disk(version, scale=-0.5)
        wrong = self._gaps(self._probe(version))
        self.release_memory()
        self._transfer.send(version)
        return wrong, self._gaps(self._probe(version))

    def _try_adapter(self, version: int) -> tuple[Gaps, Gaps]:
        self._transfer.send_by_disk(version)
        self._transfer.send(version)
        self.release_memory()
        with self._adapter_changed():
            self._transfer.send(version)
            right = self._gaps(probes := self._probe(version))
        return self._gaps(probes), right

    @contextmanager
    def _adapter_changed(self) -> Iterator[None]:
        """Change the adapter for a while, since a new one adds nothing and so could get lost unseen."""
        lora, random = self._arm.recipe.lora, torch.Generator().manual_seed(self._network.ranks.rank)
        assert lora
        factors = [each for name, each in self._network.policy.model.named_parameters() if ".lora_B." in name]
        shards = [getattr(each, "to_local", each.detach)().detach() for each in factors]
        kept = [shard.clone() for shard in shards]
        for shard in shards:
            shard += torch.randn(shard.shape, generator=random).to(shard) * 0.3 * math.sqrt(lora.rank) / lora.alpha
        try:
            yield
        finally:
            for shard, before in zip(shards, kept, strict=True):
                shard.copy_(before)

    def _probe(self, version: int) -> Probes:
        # Always the same prompt, so that a prefix cache which outlived the old weights shows.
        request = Request(self._prompt, [2 * (version * _PROBE_SAMPLES + n) for n in range(_PROBE_SAMPLES)])
        length = min(_PROBE_TOKENS, (self._arm.model.context or 10**9) - len(self._prompt))

        def ask() -> Probes:
            servers = self.sampler.servers
            if not servers:
                return []
            groups = self.sampler.sample([request] * len(servers), max_new_tokens=length, temperature=PROBE_TEMPERATURE)
            return [(server.url, samples) for server, samples in zip(servers, groups, strict=True)]

        return [probe for share in self._transfer.on_every_rank(ask) for probe in share]

    def _gaps(self, probes: Probes) -> Gaps:
        episodes = [Episode(self._prompt, sample.tokens) for _, samples in probes for sample in samples]
        ours = iter(self._network.score_all(episodes, PROBE_TEMPERATURE))
        return [
            (url, torch.cat([next(ours) - torch.tensor(each.logprobs) for each in samples]).abs().mean().item())
            for url, samples in probes
        ]
