"""Ending a long thought for the model, so that it still gives an answer."""

from collections.abc import Callable, Sequence

from rlscale.components.hashing import seed_for
from rlscale.components.sampling.interface import OnSample, Request, Sample, Sampler


def sample_with_interruption(
    sampler: Sampler,
    requests: Sequence[Request],
    ending_for: Callable[[int, list[int]], list[int]],
    *,
    after: int,
    max_new_tokens: int,
    temperature: float,
    on_sample: OnSample,
) -> None:
    """`ending_for` gives the tokens to force on a request's unfinished sample: none if it is not thinking."""
    unfinished: dict[int, list[tuple[int, int, Sample, list[int]]]] = {}

    def sort(group: int, number: int, sample: Sample) -> None:
        if sample.finish_reason == "stop":
            on_sample(group, number, sample)
            return
        forced = ending_for(group, sample.tokens)
        forced = forced if after + len(forced) < max_new_tokens else []
        unfinished.setdefault(len(forced), []).append((group, number, sample, forced))

    sampler.sample(requests, max_new_tokens=after, temperature=temperature, on_sample=sort)
    for length, started in sorted(unfinished.items()):
        started.sort(key=lambda each: each[:2])
        further = [
            Request(requests[group].prompt + head.tokens + forced, [seed_for("go on", requests[group].seeds[number])])
            for group, number, head, forced in started
        ]
        tails = sampler.sample(further, max_new_tokens=max_new_tokens - after - length, temperature=temperature)
        for (group, number, head, forced), [tail] in zip(started, tails, strict=True):
            tokens, span = head.tokens + forced + tail.tokens, (after, after + length) if length else (0, 0)
            on_sample(
                group,
                number,
                Sample(tokens, head.logprobs + tail.logprobs, tail.finish_reason, head.weights_version, span),
            )
