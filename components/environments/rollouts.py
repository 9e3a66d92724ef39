"""Sampling answers to problems and grading them: the part that training and evaluation share."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from rlscale.components.environments.grading.failures import FailureWatch
from rlscale.components.environments.grading.pool import GradingPool
from rlscale.components.environments.problem import Grade, Problem, Response, Verdict
from rlscale.components.environments.thinking import open_thinking
from rlscale.components.sampling.interface import Request, Sample, Sampler
from rlscale.components.study.arm import GradedProblems
from rlscale.components.training.ledger import GroupLengths

_TOKENS_TO_SEE_A_TAG = 10


@dataclass(frozen=True)
class Assignment:
    problem: Problem
    source: GradedProblems
    request: Request


@dataclass(frozen=True)
class Group:
    assignment: Assignment
    samples: list[Sample]
    texts: list[str]
    grades: list[Grade]

    @property
    def prompt(self) -> list[int]:
        return self.assignment.request.prompt

    @property
    def verdicts(self) -> list[Verdict]:
        return [grade.verdict(self.assignment.source.correct_from) for grade in self.grades]

    @property
    def lengths(self) -> GroupLengths:
        return len(self.prompt), [len(sample.tokens) for sample in self.samples]


@dataclass
class Roller:
    sampler: Sampler
    tokenizer: Any
    pool: GradingPool
    watch: FailureWatch
    seconds: dict[str, float] = field(default_factory=dict)
    """Where the last call's time went. Grading counts only the wait after sampling ended."""

    def roll_out(self, assignments: Sequence[Assignment], max_new_tokens: int, temperature: float) -> list[Group]:
        started = time.perf_counter()
        self.pool.forget()
        openings = [self.opening(assignment.request.prompt) for assignment in assignments]
        pending: dict[tuple[int, int], tuple[str, Future[Grade]]] = {}

        def grade(group: int, number: int, sample: Sample) -> None:
            assignment, text = assignments[group], openings[group] + self.decode(sample.text_tokens)
            response = Response(text, sample.finish_reason == "length", tuple(sample.tokens))
            future = self.pool.submit(assignment.source.verifier, problem=assignment.problem, response=response)
            pending[group, number] = text, future

        requests = [assignment.request for assignment in assignments]
        sampled = self.sampler.sample(requests, max_new_tokens=max_new_tokens, temperature=temperature, on_sample=grade)
        finished = time.perf_counter()
        groups = []
        for index, (assignment, samples) in enumerate(zip(assignments, sampled, strict=True)):
            texts, futures = zip(*(pending[index, number] for number in range(len(samples))), strict=True)
            groups.append(Group(assignment, samples, list(texts), [future.result() for future in futures]))
        for name in dict.fromkeys(assignment.source.verifier for assignment in assignments):
            self.watch.check(
                name, [g for group in groups if group.assignment.source.verifier == name for g in group.grades]
            )
        self.seconds = {"sampling": finished - started, "grading": time.perf_counter() - finished}
        return groups

    def opening(self, prompt: list[int]) -> str:
        """Some chat templates begin the thinking in the prompt, where a verifier would not see it."""
        ending = self.decode(prompt[-_TOKENS_TO_SEE_A_TAG:]).rstrip()
        return tags[0] if (tags := open_thinking(ending)) and ending.endswith(tags[0]) else ""

    def decode(self, tokens: list[int]) -> str:
        # Special tokens stay: some models mark the end of their thinking with one.
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
