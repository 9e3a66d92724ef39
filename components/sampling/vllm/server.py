"""One vLLM server: starting it, giving it weights, and asking it for samples."""

import json
import os
import threading
import time
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from rlscale.components.errors import RlscaleError, first_line
from rlscale.components.processes.child import Child

_SECONDS_TO_START = 1800
_SECONDS_TO_COME_BACK = 120
_SECONDS_FOR_A_REPLY = 3600
_MOST_REVIVALS = 3


class ServerDown(RlscaleError):
    pass


class Server:
    def __init__(self, url: str, start: Callable[[Path], Child] | None = None) -> None:
        """Without `start`, someone else runs it."""
        self.url = url
        self.child: Child | None = None
        self._start = start
        self._model = ""
        self._weights: tuple[Path, int] | None = None
        self._lives = 0
        self._lock = threading.RLock()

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
        key = os.environ.get("VLLM_API_KEY")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        request = Request(self.url + route, None if body is None else json.dumps(body).encode(), headers)
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=seconds) as reply:
                return json.loads(reply.read() or "null")
        except HTTPError as error:
            message = f"The vLLM server at {self.url} answered {route} with {error.code}: {error.read(300)!r}."
            if error.code >= 500:
                raise ServerDown(message) from error
            fix = " Start it with VLLM_SERVER_DEV_MODE=1." if error.code == 404 else ""
            raise RlscaleError(message + fix) from error
        except (OSError, HTTPException) as error:
            raise ServerDown(f"The vLLM server at {self.url} does not answer ({first_line(error)}).") from error
