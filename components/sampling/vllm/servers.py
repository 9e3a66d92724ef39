"""Talking to one of vLLM's servers, and bringing it back after a crash."""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from rlscale.components.core.errors import RlscaleError, first_line
from rlscale.components.sampling.vllm.hosts import Host, ServerDown, new_client
from rlscale.components.system import preemption

_SECONDS_TO_START = 1800
_SECONDS_TO_COME_BACK = 120
_SECONDS_TO_LOAD = 3600
_SECONDS_FOR_HEALTH = 60
_MOST_REVIVALS = 3
_WORK_DONE = re.compile(r"^vllm:(?:generation|prompt)_tokens_total\S* (\S+)", re.MULTILINE)


class VllmServer:
    def __init__(self, place: str | Host, arguments: list[str]) -> None:
        """`place` is a host on which to start the server, or the address of one that someone else runs."""
        self.url = place if isinstance(place, str) else place.url
        self.host = None if isinstance(place, str) else place
        self.is_asleep = False
        self._arguments = arguments
        self._model = self._adapter = ""
        self._weights_path = self._adapter_path = ""
        self._is_on_disk = True
        """Whether those paths hold its latest weights, so that it can be brought back without the trainer."""
        self._version = self._lives = 0
        self._work_seen: list[str] | None = None
        self._lock = threading.RLock()
        self._client = new_client(place) if isinstance(place, str) else place.client

    def load(self, folder: Path, version: int) -> None:
        """Give the server a whole model from a folder, starting it if need be."""
        self._weights_path, self._version, self._is_on_disk = self._path_of(folder), version, True
        if self._model:
            self._reviving(self._reload)
        else:
            self._bring_up(_SECONDS_TO_START if self.host else 5)

    def load_adapter(self, folder: Path, version: int) -> None:
        self._adapter_path, self._version = self._path_of(folder), version

        def update() -> None:
            self.begin_update()
            self._swap_adapter()
            self.end_update(version)

        self._reviving(update)

    def begin_update(self, *, is_direct: bool = False) -> None:
        """Stop sampling, and make room for new weights."""
        self._is_on_disk &= not is_direct
        self.call("/wake_up?tags=weights" if self.is_asleep else "/pause?mode=wait&clear_cache=true", {})

    def end_update(self, version: int) -> None:
        if self.is_asleep:
            self.call("/wake_up?tags=kv_cache", {})
            self.is_asleep = False
        # A refusal still answers 200.
        if (self.call("/reset_prefix_cache", {}) or {}).get("success") is False:
            raise RlscaleError(
                f"The vLLM server at {self.url} would not clear its prefix cache, which holds the old weights' work. "
                "Let nothing else use it during training."
            )
        self.call("/update_weight_version", {"new_version": str(version)})
        self.call("/resume", {})

    def sleep(self) -> None:
        """Free the server's device. Its weights are dropped, unless only an adapter is going to replace them."""
        if not self.is_asleep:
            self._reviving(lambda: self.call(f"/sleep?level={1 if self._adapter else 2}&mode=wait", {}))
            self.is_asleep = True

    def complete(self, settings: dict[str, Any]) -> list[dict[str, Any]]:
        # With no time limit, since a request may wait its turn for hours. `require_progress` finds a hang.
        reply = self._reviving(
            lambda: self.call("/v1/completions", {"model": self._adapter or self._model, **settings}, seconds=None)
        )
        return sorted(reply["choices"], key=lambda choice: choice["index"])

    def require_progress(self) -> None:
        """End a server that has had requests, and has read and written no token, since the last call of this."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            # A server that keeps no counts gets the benefit of the doubt, and one that does not answer gets none.
            work = ["unreachable"]
            with suppress(httpx.TransportError):
                work = _WORK_DONE.findall(self._client.get("/metrics", timeout=_SECONDS_FOR_HEALTH).text)
            is_hung, self._work_seen = bool(work) and work == self._work_seen, work
            if is_hung and not self.host:
                raise RlscaleError(f"The vLLM server at {self.url} has stopped generating. Restart it, and run again.")
            if is_hung:
                self.stop()
        finally:
            self._lock.release()

    def stop(self) -> None:
        if self.host:
            self.host.stop()

    def call(self, route: str, body: dict[str, Any] | None = None, seconds: float | None = _SECONDS_TO_LOAD) -> Any:
        try:
            reply = self._client.request("GET" if body is None else "POST", route, json=body, timeout=seconds)
        except httpx.TransportError as error:
            if "Too many open files" in str(error):
                raise RlscaleError(
                    "The trainer has run out of open files. Raise `ulimit -n`, and run again."
                ) from error
            raise ServerDown(f"The vLLM server at {self.url} does not answer ({first_line(error)}).") from error
        if reply.is_success:
            return reply.json() if reply.content[:1] == b"{" else None
        message = f"The vLLM server at {self.url} answered {route} with {reply.status_code}: {reply.content[:300]!r}."
        if reply.is_server_error:
            raise ServerDown(message)
        if reply.status_code == 404:
            message += " Start it with VLLM_SERVER_DEV_MODE=1."
        raise RlscaleError(message)

    def _path_of(self, folder: Path) -> str:
        return self.host.receive(folder) if self.host else str(folder)

    def _reviving(self, action: Callable[[], Any]) -> Any:
        for _ in range(_MOST_REVIVALS):
            try:
                with self._lock:
                    life = self._lives
                return action()
            except ServerDown as failure:
                with self._lock:
                    preemption.give_way()
                    # Many requests fail together, and only the first should restart it. Someone else's server
                    # may have been restarted already, with other weights, so that one is loaded again either way.
                    if life == self._lives and not (self.host and self._is_healthy()):
                        self._revive(failure)
        return action()

    def _is_healthy(self) -> bool:
        with suppress(ServerDown):
            self.call("/health", seconds=_SECONDS_FOR_HEALTH)
            return True
        return False

    def _revive(self, failure: ServerDown) -> None:
        if not self._is_on_disk:
            # Only all ranks together can send the weights again, so they store their step and start anew.
            preemption.give_notice(str(failure))
            preemption.give_way()
        self._bring_up(_SECONDS_TO_START if self.host else _SECONDS_TO_COME_BACK)

    def _bring_up(self, seconds: float) -> None:
        if self.host:
            self.host.start([*self._arguments, f"--model={self._weights_path}"])
        self.is_asleep, self._adapter, self._work_seen = False, "", None
        deadline = time.monotonic() + seconds
        while True:
            try:
                self.call("/health", seconds=10)
                self._model = self.call("/v1/models", seconds=10)["data"][0]["id"]
                break
            except ServerDown as error:
                preemption.give_way()
                if time.monotonic() > deadline or (self.host and not self.host.is_alive()):
                    fix = f"Its log is {self.host.log()}." if self.host else "Start it, or correct hardware.vllm.urls."
                    raise RlscaleError(f"The vLLM server at {self.url} did not come up. {fix}") from error
                time.sleep(0.2)
        self._reload()
        self._lives += 1

    def _reload(self) -> None:
        self.begin_update()
        self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": self._weights_path}})
        if self._adapter_path:
            self._swap_adapter()
        self.end_update(self._version)

    def _swap_adapter(self) -> None:
        if self._adapter:
            self.call("/v1/unload_lora_adapter", {"lora_name": self._adapter})
        # A new name each time, so that nothing of the last adapter can be reused.
        self._adapter, name = "", Path(self._adapter_path).name
        self.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": self._adapter_path})
        self._adapter = name
