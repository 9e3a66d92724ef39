"""Making a step's batch: drawing problems, sampling, rewarding and filtering."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

from rlscale.components.data.sets import ProblemTable
from rlscale.components.environments.rollouts import Assignment, Group, Roller
from rlscale.components.errors import ArmStopped
from rlscale.components.hashing import seed_for
from rlscale.components.sampling.interface import Request, Sample
from rlscale.components.study.arm import Arm
from rlscale.components.training.ledger import GroupLengths
from rlscale.components.training.schedule import draw_problems


class OutOfProblems(ArmStopped):
    """The weights are sound, so the steps so far are worth saving."""


class Rollout(BaseModel):
    """One prompt's samples."""

    prompt: list[int]
    samples: list[Sample]
    rewards: list[float]

    @property
    def lengths(self) -> GroupLengths:
        return len(self.prompt), [len(sample.tokens) for sample in self.samples]


class Batch(BaseModel):
    rollouts: list[Rollout]
    sampled: list[tuple[int, list[int]]]
    """The lengths of every group, those that were filtered out too."""
    metrics: dict[str, float]


class Position(BaseModel):
    """Where an arm is in its data. Saved with the optimizer, so that resuming repeats nothing and skips nothing."""

    drawn: list[int]
    batches_made: int = 0
    ahead: list[Batch] = []
    """Sampled, and waiting for their step."""
    tallies: dict[str, tuple[int, int]] = {}
    """Correct and all samples so far, for each problem that may retire."""
    dead_end: tuple[str, str] | None = None
    """Why no more batches can be made. The arm stops once those ahead are used."""


class BatchMaker:
    def __init__(
        self,
        arm: Arm,
        tables: Sequence[ProblemTable],
        rows: Sequence[Sequence[int]],
        roller: Roller,
        position: Position,
    ) -> None:
        self.position = position
        self._arm = arm
        self._recipe = arm.recipe
        self._tables = tables
        self._rows = rows
        self._roller = roller

    def make(self) -> Batch:
        recipe, wanted = self._recipe, self._recipe.prompts_per_step
        self.position.batches_made += 1
        groups: list[Group] = []
        rewards: list[list[float]] = []
        kept: list[int] = []
        seconds: Counter[str] = Counter()
        while not groups or (recipe.equal_groups == "refill" and len(kept) < wanted):
            if len(groups) >= wanted * (1 + recipe.max_refill):
                raise _endless_refill(groups, len(kept))
            # Twice what is missing, which saves rounds at little waste.
            for group in self._roll_out(min(wanted, 2 * (wanted - len(kept))), first=len(groups)):
                rewards.append(self._rewards(group, len(groups)))
                if len(kept) < wanted and (recipe.equal_groups == "keep" or len(set(rewards[-1])) > 1):
                    kept.append(len(groups))
                groups.append(group)
            seconds.update(self._roller.seconds)
        return Batch(
            rollouts=[self._with_length_penalty(groups[index], rewards[index]) for index in kept],
            sampled=[(group.lengths[0], list(group.lengths[1])) for group in groups],
            # Of the first round alone, which is a fair sample of the problems.
            metrics=_metrics(groups[:wanted], rewards[:wanted])
            | _grader_metrics(groups)
            | {"groups_sampled": len(groups), "groups_trained": len(kept)}
            | {f"seconds_{name}": value for name, value in seconds.items()},
        )

    def _roll_out(self, count: int, first: int) -> list[Group]:
        arm, recipe, step = self._arm, self._recipe, self.position.batches_made
        picks = [self._next_problem() for _ in range(count)]
        assignments = []
        for group, (index, row) in enumerate(picks, first):
            seeds = [seed_for("train", arm.seed, step, group, n) for n in range(recipe.samples_per_prompt)]
            table = self._tables[index]
            assignments.append(
                Assignment(table.problem(row), arm.environments[index], Request(table.prompt(row), seeds))
            )
        interruption = None
        if interrupt := recipe.interrupt:
            share = random.Random(seed_for("interrupt", arm.seed, step)).uniform(interrupt.earliest, interrupt.latest)
            interruption = (int(share * recipe.max_new_tokens), interrupt.text)
        groups = self._roller.roll_out(assignments, recipe.max_new_tokens, recipe.temperature, interruption)
        for (index, row), rolled in zip(picks, groups, strict=True) if recipe.retire_at else ():
            correct, samples = self.position.tallies.get(f"{index}/{row}", (0, 0))
            self.position.tallies[f"{index}/{row}"] = (
                correct + rolled.verdicts.count("correct"),
                samples + len(rolled.samples),
            )
        return groups

    def _next_problem(self) -> tuple[int, int]:
        sizes, weights = [len(rows) for rows in self._rows], [each.weight for each in self._arm.environments]
        skipped: Counter[int] = Counter()
        while True:
            [(index, place)], self.position.drawn = draw_problems(
                self._arm.seed, sizes, weights, self.position.drawn, 1
            )
            correct, samples = self.position.tallies.get(f"{index}/{self._rows[index][place]}", (0, 1))
            if correct / samples < (self._recipe.retire_at or math.inf):
                return index, self._rows[index][place]
            skipped[index] += 1
            # Twice the pool's size covers one whole shuffle, wherever it began.
            if all(skipped[each] >= 2 * size for each, size in enumerate(sizes)):
                raise OutOfProblems(
                    f"its problems are used up: all {sum(sizes):,} were solved at least {self._recipe.retire_at:.0%} "
                    "of the time, and have retired",
                    "Add harder problems, or set retire_at to null",
                )

    def _rewards(self, group: Group, number: int) -> list[float]:
        if self._recipe.reward == "verifier":
            return [grade.reward for grade in group.grades]
        coin = random.Random(seed_for("reward", self._arm.seed, self.position.batches_made, number))
        return [float(coin.random() < 0.5) for _ in group.grades]

    def _with_length_penalty(self, group: Group, rewards: list[float]) -> Rollout:
        recipe = self._recipe
        if ramp := recipe.overlong_share * recipe.max_new_tokens:
            excess = [max(0.0, len(sample.tokens) - (recipe.max_new_tokens - ramp)) / ramp for sample in group.samples]
            rewards = [reward - recipe.overlong_penalty * each for reward, each in zip(rewards, excess, strict=True)]
        return Rollout.model_construct(prompt=group.prompt, samples=group.samples, rewards=rewards)


def _endless_refill(groups: Sequence[Group], kept: int) -> OutOfProblems:
    solved = sum(set(group.verdicts) == {"correct"} for group in groups)
    return OutOfProblems(
        f"refilling found only {kept} groups with unequal rewards among {len(groups)}, and {solved} were all correct",
        f"Use {'harder' if 2 * solved > len(groups) else 'easier'} problems, or raise max_refill",
    )


def _bits(rewards: list[float]) -> float:
    """The entropy of a group's rewards: the most that one of them can tell."""
    return -sum(count / len(rewards) * math.log2(count / len(rewards)) for count in Counter(rewards).values())


def _metrics(groups: Sequence[Group], rewards: Sequence[list[float]]) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.samples]
    by_environment: dict[str, list[float]] = {}
    for group, earned in zip(groups, rewards, strict=True):
        by_environment.setdefault(f"reward/{group.assignment.source.name}", []).extend(earned)
    return {
        "reward": fmean(reward for earned in rewards for reward in earned),
        **{name: fmean(earned) for name, earned in by_environment.items()},
        "reward_bits": fmean(map(_bits, rewards)),
        "silent_groups": fmean(len(set(earned)) == 1 for earned in rewards),
        "length": fmean(len(sample.tokens) for sample in samples),
        "truncated": fmean(sample.finish_reason == "length" for sample in samples),
        "interrupted": fmean(sample.forced != (0, 0) for sample in samples),
        # The mean surprise of sampled tokens is an unbiased estimate of the entropy.
        "entropy": -fmean(logprob for sample in samples for logprob in sample.logprobs),
    }


def _grader_metrics(groups: Sequence[Group]) -> dict[str, float]:
    failures = Counter(grade.failure for group in groups for grade in group.grades)
    return {"grader_timeouts": failures["timeout"], "grader_errors": failures["error"]}
