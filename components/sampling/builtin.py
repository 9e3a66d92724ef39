"""The built-in sampler. Samples that are equal so far share one row, so a prompt is computed once."""

import random
from collections.abc import Iterator, Sequence

import torch

from rlscale.components.errors import ArmStopped
from rlscale.components.models.policy import Policy
from rlscale.components.sampling.decoding import CachedDecoder, PlainDecoder, cache_is_faithful
from rlscale.components.sampling.interface import OnSample, Request, Sample


class TorchSampler:
    def __init__(self, policy: Policy, end_tokens: Sequence[int], batch_size: int) -> None:
        self.weights_version = 0
        self._policy = policy
        self._end_tokens = set(end_tokens)
        self._batch_size = batch_size
        self.uses_cache = cache_is_faithful(policy)

    def sample(
        self, requests: Sequence[Request], *, max_new_tokens: int, temperature: float, on_sample: OnSample | None = None
    ) -> list[list[Sample]]:
        # Prompts of like length share a batch, which keeps padding small.
        order = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
        jobs = [(index, number) for index in order for number in range(len(requests[index].seeds))]
        samples: dict[tuple[int, int], Sample] = {}
        with torch.no_grad(), self._policy.autocast():
            for start in range(0, len(jobs), self._batch_size):
                batch = jobs[start : start + self._batch_size]
                prompts = [tuple(requests[index].prompt) for index, _ in batch]
                seeds = [requests[index].seeds[number] for index, number in batch]
                for position, sample in self._decode(prompts, seeds, max_new_tokens, temperature):
                    samples[batch[position]] = sample
                    if on_sample:
                        on_sample(*batch[position], sample)
        return [[samples[index, number] for number in range(len(each.seeds))] for index, each in enumerate(requests)]

    def _decode(
        self, prompts: list[tuple[int, ...]], seeds: list[int], max_new_tokens: int, temperature: float
    ) -> Iterator[tuple[int, Sample]]:
        streams = [random.Random(seed) for seed in seeds]
        tokens: list[list[int]] = [[] for _ in seeds]
        logprobs: list[list[float]] = [[] for _ in seeds]
        prompt_rows = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        row_of = {sample: prompt_rows[prompt] for sample, prompt in enumerate(prompts)}
        decoder = (CachedDecoder if self.uses_cache else PlainDecoder)(self._policy)
        logits = decoder.start([list(prompt) for prompt in prompt_rows])
        for length in range(1, max_new_tokens + 1):
            chosen, chances = draw(logits, list(row_of.values()), [streams[s].random() for s in row_of], temperature)
            branches: dict[tuple[int, int], int] = {}
            unfinished = {}
            for (sample, row), token, logprob in zip(row_of.items(), chosen, chances, strict=True):
                tokens[sample].append(token)
                logprobs[sample].append(logprob)
                if token not in self._end_tokens and length < max_new_tokens:
                    unfinished[sample] = branches.setdefault((row, token), len(branches))
                else:
                    stopped = token in self._end_tokens
                    yield (
                        sample,
                        Sample(tokens[sample], logprobs[sample], "stop" if stopped else "length", self.weights_version),
                    )
            if not (row_of := unfinished):
                break
            logits = decoder.extend([row for row, _ in branches], [token for _, token in branches])


def draw(
    logits: torch.Tensor, rows: list[int], uniforms: list[float], temperature: float
) -> tuple[list[int], list[float]]:
    """For each (row, uniform), the token at that point of the row's distribution, and its log-probability."""
    logprobs = torch.log_softmax(logits.float() / (temperature or 1.0), dim=-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise ArmStopped("the model's output is not finite")
    index = torch.tensor(rows, device=logits.device)
    if temperature == 0:
        return logprobs.argmax(-1)[index].tolist(), [0.0] * len(rows)
    # With row r shifted onto (r, r + 1], one search serves all rows and no row is copied.
    count, vocabulary = logprobs.shape
    cumulative.div_(cumulative[:, -1:].clone()).add_(torch.arange(count, device=logits.device)[:, None])
    # Capped so that rounding cannot carry a point into the next row.
    points = index + torch.tensor(uniforms, dtype=torch.float64, device=logits.device).clamp(max=1 - 1e-10)
    tokens = torch.searchsorted(cumulative.flatten(), points, right=True) - index * vocabulary
    return tokens.tolist(), logprobs[index, tokens].tolist()
