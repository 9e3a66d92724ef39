"""Sampling episodes and grading them. Training and evaluation both get their episodes here."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any

from rlscale.components.core.episode import Episode
from rlscale.components.core.hashing import seed_for
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.problem import Grade, Progress, Response
from rlscale.components.rollouts.agents import AgentPlayer
from rlscale.components.rollouts.episodes import Assignment, Conditions, Group, Interruption, Played, Wording
from rlscale.components.sampling.sampler import Request, Sample, Sampler
from rlscale.components.system.preemption import give_way
from rlscale.components.system.ranks import ONE_RANK, Ranks
from rlscale.components.verifiers.markup import open_thinking
from rlscale.components.verifiers.pool import FailureWatch, GradingPool
from rlscale.components.verifiers.weighted import combine

_POLL_SECONDS = 0.25
_SOUND = Grade(0.0)


@dataclass
class RolloutCollector:
    sampler: Sampler
    tokenizer: Any
    pool: GradingPool
    watch: FailureWatch
    ranks: Ranks = ONE_RANK
    agents: AgentPlayer | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    """Where the last call's time went. Grading counts only the wait after sampling ended."""

    @property
    def wording(self) -> Wording:
        return Wording(self.tokenizer)

    def roll_out(
        self,
        assignments: Sequence[Assignment],
        max_new_tokens: int,
        temperature: float,
        interruption: Interruption | None = None,
        step: int = 0,
        epoch: float = 0.0,
    ) -> list[Group]:
        """Return a graded group for each assignment. The ranks share the work, and each gets every group."""
        ranks, progress = self.ranks, Progress(step, epoch)
        if interruption and not 0 < interruption.after < max_new_tokens:
            interruption = None
        conditions = Conditions(max_new_tokens, temperature, interruption, progress)
        shares = ranks.from_each(partial(self._roll_out, assignments[ranks.rank :: ranks.size], conditions))
        groups = [shares[index % ranks.size][index // ranks.size] for index in range(len(assignments))]
        started = time.perf_counter()
        self._grade_in_batches(assignments, groups, progress)
        # The same signal may have ended a grader, whose rewards must not count.
        ranks.give_way()
        self.seconds["grading"] += time.perf_counter() - started
        self._watch(assignments, groups)
        paid: set[int] = set()
        return [_rewarded(assignment, group, paid) for assignment, group in zip(assignments, groups, strict=True)]

    def _roll_out(self, assignments: Sequence[Assignment], conditions: Conditions) -> list[list[Played]]:
        started = time.perf_counter()
        self.pool.forget()
        for name in {name for each in assignments for name in each.source.verifiers}:
            # Before sampling, since loading a reward model changes torch's settings for a moment.
            self.pool.verifier(name)
        # Episodes with no tool to wait for are sampled as one batch, in which equal beginnings are computed once.
        lone = self._sample_one_turn([each for each in assignments if not each.source.agent], conditions)
        played = []
        if with_tools := [each for each in assignments if each.source.agent]:
            assert self.agents
            played = self.agents.play(with_tools, self.sampler, self.wording, self.pool, conditions)
        groups = [played.pop(0) if each.source.agent else lone.pop(0) for each in assignments]
        sampled = time.perf_counter()
        for each in (each for group in groups for each in group):
            each.grades.update({name: _finished(future) for name, future in each.pending.items()})
            each.pending.clear()
        self.seconds = {"sampling": sampled - started, "grading": time.perf_counter() - sampled}
        return groups

    def _sample_one_turn(self, assignments: Sequence[Assignment], conditions: Conditions) -> list[list[Played]]:
        max_new_tokens, temperature = conditions.max_new_tokens, conditions.temperature
        interruption = conditions.interruption
        wording, requests = self.wording, [each.request for each in assignments]
        openings = [
            wording.opening(each.request.prompt[: len(each.request.prompt) - len(each.begun)]) for each in assignments
        ]
        ended: dict[tuple[int, int], Played] = {}
        unfinished: dict[int, dict[tuple[int, int], Episode]] = defaultdict(dict)

        def grade(group: int, number: int, episode: Episode) -> None:
            assignment = assignments[group]
            text = openings[group] + wording.decode([*assignment.begun, *episode.text_tokens])
            names = [name for name in assignment.source.verifiers if not self.pool.verifier(name).takes_batches]
            response = Response(text, episode.finish_reason == "length", tuple(episode.completion))
            if names != assignment.source.verifiers:
                plain = self.tokenizer.decode([*assignment.begun, *episode.completion], skip_special_tokens=True)
                response = replace(response, plain_text=plain)
            futures = {name: self.pool.submit(name, problem=assignment.problem, response=response) for name in names}
            ended[group, number] = Played(episode, response, pending=futures)

        def on_first_part(group: int, number: int, sample: Sample) -> None:
            episode = Episode(requests[group].prompt, weights_version=sample.weights_version)
            episode = episode.with_sampled(sample.tokens, sample.logprobs, sample.finish_reason)
            if interruption is None or sample.finish_reason == "stop":
                grade(group, number, episode)
                return
            if tags := open_thinking(openings[group] + wording.decode(sample.tokens)):
                forced = wording.encode(interruption.text + tags[1])
                episode = episode.with_forced(forced) if len(sample.tokens + forced) < max_new_tokens else episode
            unfinished[len(episode.completion)][group, number] = episode

        # Grading starts as each episode ends, while the others are still being sampled.
        first_part = interruption.after if interruption else max_new_tokens
        self.sampler.sample(requests, max_new_tokens=first_part, temperature=temperature, on_sample=on_first_part)
        for length, episodes in sorted(unfinished.items()):
            further = [
                Request(episode.prompt + episode.completion, [seed_for("go on", requests[group].seeds[number])])
                for (group, number), episode in sorted(episodes.items())
            ]
            parts = self.sampler.sample(further, max_new_tokens=max_new_tokens - length, temperature=temperature)
            for place, [part] in zip(sorted(episodes), parts, strict=True):
                grade(*place, episodes[place].with_sampled(part.tokens, part.logprobs, part.finish_reason))
        return [[ended[index, n] for n in range(len(request.seeds))] for index, request in enumerate(requests)]

    def _grade_in_batches(self, assignments: Sequence[Assignment], groups: list[list[Played]], at: Progress) -> None:
        """Give each verifier that takes batches its whole batch in one call, so that no reward depends on the ranks."""
        for source in {each.source.name: each.source for each in assignments}.values():
            own = [
                (a.problem, each)
                for a, group in zip(assignments, groups, strict=True)
                if a.source.name == source.name
                for each in group
                if not (each.course and each.course.failure)
            ]
            for name in source.verifiers:
                verifier = self.pool.verifier(name)
                if verifier.takes_batches and not (verifier.reads_environment and source.has_state):
                    batch = [(problem, each.response) for problem, each in own]
                    grade = partial(self.pool.grade_all, name, batch, replace(at, max_steps=source.max_steps))
                    for (_, each), given in zip(own, self.ranks.from_leader(grade), strict=True):
                        each.grades[name] = given

    def _watch(self, assignments: Sequence[Assignment], groups: list[list[Played]]) -> None:
        by_environment: dict[str, list[Grade]] = defaultdict(list)
        for assignment, group in zip(assignments, groups, strict=True):
            by_environment[assignment.source.name] += [each.course.failure or _SOUND for each in group if each.course]
        for name, outcomes in by_environment.items():
            self.watch.check(name, outcomes, is_environment=True)
        for name in dict.fromkeys(name for assignment in assignments for name in assignment.source.verifiers):
            self.watch.check(name, [each.grades[name] for group in groups for each in group if name in each.grades])


def _finished(future: Future[Grade]) -> Grade:
    give_way()
    while not (future.done() or wait([future], _POLL_SECONDS).done):
        give_way()
    return future.result()


def _rewarded(assignment: Assignment, played: list[Played], paid: set[int]) -> Group:
    terms = assignment.source.terms
    grades = [(each.course and each.course.failure) or combine(terms, each.grades) for each in played]
    # As in TRL, a sample to which no verifier applies is no better and no worse than its group.
    given = [grade.reward for grade in grades if grade.applies and grade.failure != "left out"] or [0.0]
    neutral = given[0] if len(set(given)) == 1 else fmean(given)
    episodes = [
        replace(each.episode, reward=grade.reward if grade.applies else neutral)
        for each, grade in zip(played, grades, strict=True)
    ]
    courses = [each.course for each in played if each.course]
    return Group(assignment, episodes, [each.response for each in played], grades, courses, _usage(played, paid))


def _usage(played: list[Played], paid: set[int]) -> Ledger:
    """Add up what tools and judges used. Equal samples share one grade, which `paid` lets count only once."""
    resources: Counter[str] = Counter()
    for each in played:
        if each.course:
            resources.update({"tool_seconds": each.course.tool_seconds})
        for grade in each.grades.values():
            if grade.judge_cost and id(grade) not in paid:
                paid.add(id(grade))
                resources.update(grade.judge_cost)
    return Ledger(environment_tokens=sum(each.episode.environment_tokens for each in played), resources=resources)
