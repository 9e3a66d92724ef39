"""Sampling answers to problems and grading them: the part that training and evaluation share."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlscale.components.environments.grading import grade
from rlscale.components.environments.problem import Problem, Verdict
from rlscale.components.sampling.interface import Request, Sample, Sampler
from rlscale.components.training.ledger import GroupLengths


@dataclass(frozen=True)
class Assignment:
    problem: Problem
    verifier: str
    request: Request


@dataclass(frozen=True)
class Group:
    problem: Problem
    prompt: list[int]
    samples: list[Sample]
    texts: list[str]
    verdicts: list[Verdict]

    @property
    def lengths(self) -> GroupLengths:
        return len(self.prompt), [len(sample.tokens) for sample in self.samples]


@dataclass
class Roller:
    sampler: Sampler
    tokenizer: Any
    seconds: dict[str, float] = field(default_factory=dict)
    """Where the last call's time went."""

    def roll_out(self, assignments: Sequence[Assignment], max_new_tokens: int, temperature: float) -> list[Group]:
        started = time.perf_counter()
        sampled = self.sampler.sample(
            [assignment.request for assignment in assignments], max_new_tokens=max_new_tokens, temperature=temperature
        )
        finished = time.perf_counter()
        groups = []
        for assignment, samples in zip(assignments, sampled, strict=True):
            texts = [self._text(sample) for sample in samples]
            verdicts = grade(assignment.verifier, [(assignment.problem, text) for text in texts])
            groups.append(Group(assignment.problem, assignment.request.prompt, samples, texts, verdicts))
        self.seconds = {"sampling": finished - started, "grading": time.perf_counter() - finished}
        return groups

    def _text(self, sample: Sample) -> str:
        # Special tokens stay: some models mark the end of their thinking with one.
        return str(self.tokenizer.decode(sample.text_tokens, clean_up_tokenization_spaces=False))
