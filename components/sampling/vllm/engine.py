"""Getting the trainer's weights into vLLM, and proving that they arrived."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import torch

from rlscale.components.config.hardware import Hardware
from rlscale.components.errors import RlscaleError
from rlscale.components.models.weights import State, merged, save_model, whole_state
from rlscale.components.processes.scratch import new_scratch_folder
from rlscale.components.sampling.interface import Request, Sample
from rlscale.components.sampling.vllm.launch import server_arguments, servers_for
from rlscale.components.sampling.vllm.sampler import VllmSampler
from rlscale.components.study.arm import Arm
from rlscale.components.training.episodes import Episode
from rlscale.components.training.network import Network

# Not 1, so that a server which reports log-probabilities before temperature is caught.
PROBE_TEMPERATURE = 0.7
_PROBE_SAMPLES, _PROBE_TOKENS = 4, 16
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}


class Fleet:
    """The servers. They outlive an arm, so that the next one of the same model does not wait for a start."""

    def __init__(self, arm: Arm, hardware: Hardware, *, leads: bool) -> None:
        self.key = self.key_for(arm, hardware)
        self.servers = servers_for(arm, hardware) if leads else []
        # The launcher removes the worker's scratch folder when it ends the worker.
        place = hardware.vllm.weights_folder or os.environ.get("RLSCALE_WORKER_SCRATCH") or tempfile.gettempdir()
        self.folder = new_scratch_folder(Path(place).resolve())

    @staticmethod
    def key_for(arm: Arm, hardware: Hardware) -> object:
        return arm.model.fingerprint, server_arguments(arm, hardware), hardware.vllm

    def close(self) -> None:
        for server in self.servers:
            server.stop()
        shutil.rmtree(self.folder, ignore_errors=True)


class VllmEngine:
    is_remote = True

    def __init__(
        self, fleet: Fleet, network: Network, arm: Arm, hardware: Hardware, tokenizer: Path, prompt: list[int]
    ) -> None:
        self.sampler = VllmSampler(fleet.servers, arm.model.end_tokens)
        self.own_devices = len(hardware.vllm.urls or ()) * hardware.vllm.tensor_parallel + hardware.vllm.gpus
        self._fleet = fleet
        self._network = network
        self._arm = arm
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._tolerance = hardware.vllm.tolerance or _TOLERANCE[arm.precision]

    def sync(self, version: int) -> float:
        team = self._network.team
        state = whole_state(self._network.policy.model, keep=team.leads)
        probes = team.from_leader(lambda: self._publish(state, version))
        return max(self._gap(url, samples) for url, samples in probes)

    def _publish(self, state: State, version: int) -> list[tuple[str, list[Sample]]]:
        model, servers = self._network.policy.model, self._fleet.servers
        older = list(self._fleet.folder.glob("*"))
        folder = self._fleet.folder / f"{version}-{uuid4().hex[:8]}"
        shutil.copytree(self._tokenizer, folder)
        save_model(model, self._for_vllm(merged(model, state)), folder, self._arm.model.end_tokens)
        with ThreadPoolExecutor(len(servers)) as threads:
            list(threads.map(lambda server: server.load(folder, version), servers))
        for each in older:
            shutil.rmtree(each, ignore_errors=True)
        self.sampler.weights_version = version
        # Always the same prompt, so that a prefix cache which outlived the old weights shows.
        request = Request(self._prompt, [2 * (version * _PROBE_SAMPLES + n) for n in range(_PROBE_SAMPLES)])
        length = min(_PROBE_TOKENS, (self._arm.model.context or 10**9) - len(self._prompt))
        return [(server.url, self.sampler.ask(server, request, length, PROBE_TEMPERATURE)) for server in servers]

    def _for_vllm(self, state: State) -> State:
        """A tied head is written out too: without it, a reload silently keeps the old one."""
        dtype, seen, result = getattr(torch, self._arm.precision), set(), {}
        for name, tensor in state.items():
            result[name] = tensor.to(dtype if tensor.is_floating_point() else None, copy=id(tensor) in seen)
            seen.add(id(tensor))
        return result

    def _gap(self, url: str, samples: list[Sample]) -> float:
        ours = self._network.score_all([Episode(self._prompt, sample.tokens) for sample in samples], PROBE_TEMPERATURE)
        theirs = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
        gap = (torch.cat(ours) - theirs).abs().mean().item()
        if not gap <= self._tolerance:
            raise RlscaleError(
                f"The vLLM server at {url} has drifted from the trainer: their log-probabilities differ by {gap:.2g} "
                f"on average, past {self._tolerance:g}. Nothing was trained on its samples. Check that it serves "
                "this model unquantised with --logprobs-mode processed_logprobs, or raise hardware.vllm.tolerance."
            )
        return gap
