"""Starting vLLM's servers, talking to them, and bringing them back after a crash."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import RlscaleError, first_line
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.sampling.sampler import vllm_python
from rlscale.components.system.child import LOOPBACK, Child, free_port
from rlscale.components.system.scratch import new_scratch_folder

_SECONDS_TO_START = 1800
_SECONDS_TO_COME_BACK = 120
_SECONDS_FOR_A_REPLY = 3600
_MOST_REVIVALS = 3
# vLLM starts a process group of its own, and must not take torchrun's for it.
_TORCHRUNS = ("TORCHELASTIC_", "MASTER_", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "GROUP_", "ROLE_")


class ServerDown(RlscaleError):
    pass


class VllmServer:
    def __init__(self, url: str, start: Callable[[Path], Child] | None = None) -> None:
        """`start` launches the server on a folder of weights. Without it, someone else runs the server."""
        self.url = url
        self.child: Child | None = None
        self._start = start
        self._model = ""
        self._weights: tuple[Path, int] | None = None
        self._lives = 0
        self._lock = threading.RLock()
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if (key := os.environ.get("VLLM_API_KEY")) else {},
            # No proxy, and no kept connection: one that the server had just closed would look like a crash.
            transport=httpx.HTTPTransport(limits=httpx.Limits(max_connections=None, max_keepalive_connections=0)),
            follow_redirects=True,
        )

    def load(self, folder: Path, version: int) -> None:
        with self._lock:
            self._weights = (folder, version)
            if not self._model:
                self._bring_up(_SECONDS_TO_START if self._start else 5)
                return
        self._reviving(self._reload)

    def complete(self, settings: dict[str, Any]) -> list[dict[str, Any]]:
        reply = self._reviving(lambda: self._call("/v1/completions", {"model": self._model, **settings}))
        return sorted(reply["choices"], key=lambda choice: choice["index"])

    def stop(self) -> None:
        if self.child:
            self.child.stop()
            self.child = None

    def _reviving(self, action: Callable[[], Any]) -> Any:
        for _ in range(_MOST_REVIVALS):
            try:
                with self._lock:
                    life = self._lives
                return action()
            except ServerDown:
                with self._lock:
                    # Many requests fail together, and only the first should restart it.
                    if life == self._lives:
                        self._bring_up(_SECONDS_TO_START if self._start else _SECONDS_TO_COME_BACK)
        return action()

    def _bring_up(self, seconds: float) -> None:
        assert self._weights
        if self._start:
            self.stop()
            self.child = self._start(self._weights[0])
        deadline = time.monotonic() + seconds
        while True:
            try:
                self._call("/health", seconds=10)
                self._model = self._call("/v1/models", seconds=10)["data"][0]["id"]
                break
            except ServerDown as error:
                if time.monotonic() > deadline or (self.child and not self.child.alive):
                    fix = f"Its log is {self.child.log}." if self.child else "Start it, or correct hardware.vllm.urls."
                    raise RlscaleError(f"The vLLM server at {self.url} did not come up. {fix}") from error
                time.sleep(0.5)
        self._reload()
        self._lives += 1

    def _reload(self) -> None:
        assert self._weights
        folder, version = self._weights
        self._call("/pause?mode=wait&clear_cache=true", {})
        self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        # A refusal still answers 200.
        if (self._call("/reset_prefix_cache", {}) or {}).get("success") is False:
            raise RlscaleError(
                f"The vLLM server at {self.url} would not clear its prefix cache, which holds the old weights' work. "
                "Let nothing else use it during training."
            )
        self._call("/update_weight_version", {"new_version": str(version)})
        self._call("/resume", {})

    def _call(self, route: str, body: dict[str, Any] | None = None, seconds: float = _SECONDS_FOR_A_REPLY) -> Any:
        try:
            reply = self._client.request(
                "GET" if body is None else "POST", self.url + route, json=body, timeout=seconds
            )
        except httpx.TransportError as error:
            raise ServerDown(f"The vLLM server at {self.url} does not answer ({first_line(error)}).") from error
        if reply.is_success:
            return reply.json() if reply.content else None
        message = f"The vLLM server at {self.url} answered {route} with {reply.status_code}: {reply.content[:300]!r}."
        if reply.is_server_error:
            raise ServerDown(message)
        raise RlscaleError(message + " Start it with VLLM_SERVER_DEV_MODE=1." * (reply.status_code == 404))


def server_arguments(arm: Arm, hardware: Hardware) -> list[str]:
    vllm, probes = hardware.vllm, arm.probes
    longest = max(
        *(each.problems.longest_prompt + arm.recipe.max_new_tokens for each in arm.environments),
        *(suite.problems.longest_prompt + suite.max_new_tokens for suite in arm.suites),
    )
    if probes.budgets:
        forced = probes.budgets[-1] + len(probes.force) + probes.answer_tokens
        longest = max(longest, arm.suites[0].problems.longest_prompt + forced)
    return [
        f"--dtype={arm.precision}",
        f"--max-model-len={min(longest + 16, arm.model.context or 10**9)}",
        f"--tensor-parallel-size={vllm.tensor_parallel}",
        f"--gpu-memory-utilization={vllm.memory_fraction}",
        # Log-probabilities after temperature, and none of the model's own sampling defaults.
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        *(['--hf-overrides={"head_dtype": "float32"}'] if arm.recipe.fp32_head and arm.precision != "float32" else []),
        *vllm.arguments,
    ]


def servers_for(arm: Arm, hardware: Hardware) -> list[VllmServer]:
    vllm = hardware.vllm
    if vllm.urls:
        return [VllmServer(url) for url in vllm.urls]
    # The launcher lists the trainer's GPUs first, then those set aside for sampling.
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = gpus[-vllm.gpus :] if vllm.gpus else gpus[:1]
    servers = []
    for number in range(vllm.servers):
        port = free_port()
        own = gpus[number * vllm.tensor_parallel : (number + 1) * vllm.tensor_parallel]
        command = [vllm_python(hardware), "-m", "vllm.entrypoints.openai.api_server", "--served-model-name=policy"]
        command += [f"--host={vllm.host}", f"--port={port}", *server_arguments(arm, hardware)]
        host = LOOPBACK if vllm.host == "0.0.0.0" else vllm.host
        servers.append(VllmServer(f"http://{host}:{port}", partial(_start, command, ",".join(own))))
    return servers


def _start(command: list[str], gpus: str, weights: Path) -> Child:
    environment: dict[str, str | None] = {name: None for name in os.environ if name.startswith(_TORCHRUNS)}
    environment |= {
        "CUDA_VISIBLE_DEVICES": gpus,
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return Child("vllm", "--command", [*command, f"--model={weights}"], environment)


class VllmServers:
    """The servers outlive an arm, so that the next arm of the same model need not wait for them to start."""

    def __init__(self, arm: Arm, hardware: Hardware, *, is_leader: bool) -> None:
        self.key = self.key_for(arm, hardware)
        self.servers = servers_for(arm, hardware) if is_leader else []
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
