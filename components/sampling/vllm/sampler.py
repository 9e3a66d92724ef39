"""Samples from vLLM servers. Token ids go in and come out."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from rlscale.components.errors import RlscaleError
from rlscale.components.sampling.interface import OnSample, Request, Sample
from rlscale.components.sampling.vllm.server import Server

_REQUESTS_PER_SERVER = 256


class VllmSampler:
    def __init__(self, servers: Sequence[Server], end_tokens: Sequence[int]) -> None:
        self.weights_version = 0
        self.servers = servers
        self._end_tokens = list(end_tokens)

    def sample(
        self, requests: Sequence[Request], *, max_new_tokens: int, temperature: float, on_sample: OnSample | None = None
    ) -> list[list[Sample]]:
        groups: list[list[Sample]] = [[] for _ in requests]
        threads = ThreadPoolExecutor(_REQUESTS_PER_SERVER * len(self.servers))
        try:
            futures = {
                threads.submit(
                    self.ask, self.servers[index % len(self.servers)], request, max_new_tokens, temperature
                ): index
                for index, request in enumerate(requests)
            }
            for future in as_completed(futures):
                groups[index := futures[future]] = future.result()
                for number, sample in enumerate(groups[index]) if on_sample else ():
                    on_sample(index, number, sample)  # type: ignore[misc]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return groups

    def ask(self, server: Server, request: Request, max_new_tokens: int, temperature: float) -> list[Sample]:
        """A group is one request, so that its prompt is computed once. vLLM counts on from the first seed."""
        choices = server.complete(
            {
                "prompt": request.prompt,
                "n": len(request.seeds) if temperature else 1,
                "seed": request.seeds[0] // 2,
                "max_tokens": max_new_tokens,
                "temperature": temperature,
                "top_p": 1.0,
                "top_k": 0,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
                "stop_token_ids": self._end_tokens,
                "logprobs": 0,
                "return_token_ids": True,
            }
        )
        samples = [self._sample(server, request, choice, temperature) for choice in choices]
        return samples if temperature else samples * len(request.seeds)

    def _sample(self, server: Server, request: Request, choice: dict[str, Any], temperature: float) -> Sample:
        tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        if choice["prompt_token_ids"] != request.prompt or choice["finish_reason"] not in ("stop", "length"):
            raise RlscaleError(f"The vLLM server at {server.url} changed a prompt or dropped a request. Restart it.")
        stopped = tokens[-1] in self._end_tokens
        return Sample(
            tokens,
            logprobs if temperature else [0.0] * len(tokens),
            "stop" if stopped else "length",
            self.weights_version,
        )
