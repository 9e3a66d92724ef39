"""The built-in sampler. Samples that are equal so far share one row, so a prompt is computed once."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

import torch

from rlscale.components.core.episode import FinishReason
from rlscale.components.models.network import Network
from rlscale.components.models.policy import Policy
from rlscale.components.models.weights import unsharded
from rlscale.components.sampling.decoding import (
    CachedDecoder,
    Decoder,
    PlainDecoder,
    SharedDecoder,
    draw,
    is_faithful,
    truncated,
)
from rlscale.components.sampling.sampler import OnSample, Request, Sample, Turns
from rlscale.components.sampling.turns import EpisodeDecoder, LoneDecoder, RowDecoder, TorchTurns
from rlscale.components.system.preemption import give_way

# Over most of this range MKL is faster with the weights on the left, on both an EPYC and a Xeon.
_FASTER_ROWS = range(2, 49)
# A pass costs a CPU nearly as much for an empty row as for a full one.
_MOST_ROWS_ON_A_CPU = 32


def _weights_first(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.reshape(-1, layer.in_features)
    if len(rows) not in _FASTER_ROWS:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    product = (layer.weight @ rows.contiguous().T).T.contiguous()
    outputs = product if layer.bias is None else product + layer.bias
    return outputs.view(*inputs.shape[:-1], layer.out_features)


@contextmanager
def tuned_for_few_rows(policy: Policy) -> Iterator[None]:
    applies = policy.device.type == "cpu" and policy.precision == "float32"
    modules = policy.model.modules() if applies else ()
    # A subclass, or a layer with a `forward` of its own, may do more than multiply.
    layers = [each for each in modules if type(each) is torch.nn.Linear and "forward" not in vars(each)]
    for layer in layers:
        layer.forward = partial(_weights_first, layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


class TorchSampler:
    def __init__(self, policy: Policy, end_tokens: Sequence[int], batch_size: int) -> None:
        self.weights_version = 0
        self._policy = policy
        self._end_tokens = set(end_tokens)
        self._batch_size = batch_size
        fast: list[Callable[[Policy], Decoder]] = (
            [SharedDecoder, CachedDecoder] if policy.mask_driven else [CachedDecoder]
        )
        self.decoder = next((kind for kind in fast if is_faithful(kind, policy)), PlainDecoder)
        self.uses_cache = self.decoder is not PlainDecoder

    def sample(
        self, requests: Sequence[Request], *, max_new_tokens: int, temperature: float, on_sample: OnSample | None = None
    ) -> list[list[Sample]]:
        # Prompts of like length share a batch, which keeps padding small.
        order = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
        jobs = [(index, number) for index in order for number in range(len(requests[index].seeds))]
        samples: dict[tuple[int, int], Sample] = {}
        with torch.no_grad(), self._policy.autocast(), tuned_for_few_rows(self._policy):
            for start in range(0, len(jobs), self._batch_size):
                batch = jobs[start : start + self._batch_size]
                asked = [requests[index] for index, _ in batch]
                seeds = [requests[index].seeds[number] for index, number in batch]
                for position, sample in self._decode(asked, seeds, max_new_tokens, temperature):
                    samples[batch[position]] = sample
                    if on_sample:
                        on_sample(*batch[position], sample)
        return [[samples[index, number] for number in range(len(each.seeds))] for index, each in enumerate(requests)]

    @contextmanager
    def turns(self, episodes: int, temperature: float) -> Iterator[Turns]:
        policy = self._policy
        rows = min(episodes, _MOST_ROWS_ON_A_CPU if policy.device.type == "cpu" else self._batch_size)
        decoder: EpisodeDecoder = (
            RowDecoder(policy, rows) if self.decoder is SharedDecoder else LoneDecoder(policy, self.decoder)
        )
        with (
            torch.no_grad(),
            policy.autocast(),
            tuned_for_few_rows(policy),
            closing(TorchTurns(decoder, self._end_tokens, temperature, self.weights_version)) as turns,
        ):
            yield turns

    def _decode(
        self, requests: list[Request], seeds: list[int], max_new_tokens: int, temperature: float
    ) -> Iterator[tuple[int, Sample]]:
        prompts = [tuple(request.prompt) for request in requests]
        [(top_p, top_k)] = {(request.top_p, request.top_k) for request in requests}
        streams = [random.Random(seed) for seed in seeds]
        tokens: list[list[int]] = [[] for _ in seeds]
        logprobs: list[list[float]] = [[] for _ in seeds]
        prompt_rows = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        row_of = {sample: prompt_rows[prompt] for sample, prompt in enumerate(prompts)}
        decoder = self.decoder(self._policy)
        logits = decoder.start([list(prompt) for prompt in prompt_rows])
        for length in range(1, max_new_tokens + 1):
            give_way()
            if temperature and (top_p < 1 or top_k):
                logits = truncated(logits, temperature, top_p, top_k)
            chosen, chances = draw(logits, list(row_of.values()), [streams[s].random() for s in row_of], temperature)
            branches: dict[tuple[int, int], int] = {}
            unfinished = {}
            for (sample, row), token, logprob in zip(row_of.items(), chosen, chances, strict=True):
                tokens[sample].append(token)
                logprobs[sample].append(logprob)
                if token not in self._end_tokens and length < max_new_tokens:
                    unfinished[sample] = branches.setdefault((row, token), len(branches))
                else:
                    reason: FinishReason = "stop" if token in self._end_tokens else "length"
                    yield sample, Sample(tokens[sample], logprobs[sample], reason, self.weights_version)
            if not (row_of := unfinished):
                break
            logits = decoder.extend([row for row, _ in branches], [token for _, token in branches])


class BuiltinEngine:
    """A lone rank samples from the weights that it trains. Several ranks each keep a whole copy to sample from."""

    is_remote = samples_during_updates = False
    own_devices = 0

    def __init__(
        self, network: Network, load_copy: Callable[[], Policy], end_tokens: list[int], batch_size: int
    ) -> None:
        self._trained = network.policy
        self._policy = network.policy if network.ranks.size == 1 else load_copy().to(network.ranks.device)
        self.sampler = TorchSampler(self._policy, end_tokens, batch_size)

    def release_memory(self) -> None:
        """Do nothing, since its cache lasts only while it samples."""

    @torch.no_grad()
    def sync(self, version: int) -> float | None:
        self.sampler.weights_version = version
        if self._policy is not self._trained:
            for ours, theirs in zip(self._policy.model.parameters(), self._trained.model.parameters(), strict=True):
                if theirs.requires_grad:
                    ours.copy_(unsharded(theirs))
        return None
