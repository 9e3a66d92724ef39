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
from rlscale.components.sampling.interruption import sample_with_interruption
from rlscale.components.study.arm import GradedProblems
from rlscale.components.training.ledger import GroupLengths
from rlscale.components.training.team import ALONE, Team

_TOKENS_TO_SEE_A_TAG = 16

Interruption = tuple[int, str]
"""After how many tokens thinking is ended, and with what words."""


@dataclass(frozen=True)
class Assignment:
    problem: Problem
    source: GradedProblems
    request: Request
    begun: tuple[int, ...] = ()
    """The end of the request's prompt, if it is already part of the response."""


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
    team: Team = ALONE
    seconds: dict[str, float] = field(default_factory=dict)
    """Where the last call's time went. Grading counts only the wait after sampling ended."""

    def roll_out(
        self,
        assignments: Sequence[Assignment],
        max_new_tokens: int,
        temperature: float,
        interruption: Interruption | None = None,
    ) -> list[Group]:
        """Each rank does its share, and all get every group."""
        team = self.team
        shares = team.gather(
            self._roll_out(assignments[team.rank :: team.size], max_new_tokens, temperature, interruption)
        )
        groups = [shares[index % team.size][index // team.size] for index in range(len(assignments))]
        for name in dict.fromkeys(assignment.source.verifier for assignment in assignments):
            self.watch.check(
                name, [g for group in groups if group.assignment.source.verifier == name for g in group.grades]
            )
        return groups

    def _roll_out(
        self,
        assignments: Sequence[Assignment],
        max_new_tokens: int,
        temperature: float,
        interruption: Interruption | None,
    ) -> list[Group]:
        started = time.perf_counter()
        self.pool.forget()
        openings = [
            self.opening(each.request.prompt[: len(each.request.prompt) - len(each.begun)]) for each in assignments
        ]
        pending: dict[tuple[int, int], tuple[Sample, str, Future[Grade]]] = {}

        def grade(group: int, number: int, sample: Sample) -> None:
            assignment = assignments[group]
            text = openings[group] + self.decode([*assignment.begun, *sample.text_tokens])
            response = Response(text, sample.finish_reason == "length", tuple(sample.tokens))
            future = self.pool.submit(assignment.source.verifier, problem=assignment.problem, response=response)
            pending[group, number] = sample, text, future

        def ending_for(group: int, tokens: list[int]) -> list[int]:
            tags = open_thinking(openings[group] + self.decode(tokens))
            return self.encode(interruption[1] + tags[1]) if tags and interruption else []

        requests = [assignment.request for assignment in assignments]
        settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "on_sample": grade}
        if interruption and 0 < interruption[0] < max_new_tokens:
            sample_with_interruption(self.sampler, requests, ending_for, after=interruption[0], **settings)
        else:
            self.sampler.sample(requests, **settings)
        finished = time.perf_counter()
        groups = []
        for index, assignment in enumerate(assignments):
            samples, texts, futures = zip(
                *(pending[index, n] for n in range(len(assignment.request.seeds))), strict=True
            )
            groups.append(Group(assignment, list(samples), list(texts), [future.result() for future in futures]))
        self.seconds = {"sampling": finished - started, "grading": time.perf_counter() - finished}
        return groups

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def opening(self, prompt: list[int]) -> str:
        """Some chat templates begin the thinking in the prompt, where a verifier would not see it."""
        ending = self.decode(prompt[-_TOKENS_TO_SEE_A_TAG:]).rstrip()
        return tags[0] if (tags := open_thinking(ending)) and ending.endswith(tags[0]) else ""

    def decode(self, tokens: list[int]) -> str:
        # Special tokens stay: some models mark the end of their thinking with one.
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
