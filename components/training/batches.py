"""What goes into a batch: the stream of problems, the batches that wait for their step, and their metrics."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from threading import Thread
from typing import get_args

from rlscale.components.core.arm import Arm
from rlscale.components.core.episode import Ending, Episode, GroupLengths
from rlscale.components.core.errors import ArmStopped
from rlscale.components.core.hashing import seed_for
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.settings.recipe import Recipe, Stage
from rlscale.components.core.stages import mixture_of, stages_begun, start_of
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.rollouts.episodes import Assignment, Course, Group, Interruption
from rlscale.components.sampling.sampler import Engine, Request
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.system.preemption import Preempted
from rlscale.components.system.ranks import Ranks
from rlscale.components.training.schedule import draw_problems


class OutOfProblems(ArmStopped):
    """No more batches can be made. The weights are sound, so the steps so far are worth saving."""


@dataclass
class Batch:
    groups: list[list[Episode]]
    """The episodes to train on, for each prompt. A group lacks those that were left out."""
    sampled: list[GroupLengths]
    """The lengths of every group that was sampled, with those that a filter left out."""
    metrics: dict[str, float]
    usage: Ledger = field(default_factory=Ledger)
    """What its tools and judges used."""


@dataclass
class Position:
    """Where an arm is in its data. It is saved with the optimizer, so that resuming repeats and skips nothing."""

    drawn: list[int]
    """How many problems each environment has given."""
    batches_made: int = 0
    ahead: list[Batch] = field(default_factory=list)
    """The batches that are sampled and wait for their step."""
    tallies: dict[str, tuple[int, int]] = field(default_factory=dict)
    """How many samples of each problem were correct, and how many there were. Only kept if problems retire."""
    dead_end: tuple[str, str] | None = None
    """Why no more batches can be made, and the advice. The arm stops once it has used those ahead."""
    stages_entered: int = 0
    drawn_before_mixture: list[int] = field(default_factory=list)
    """What `drawn` was when a stage last changed the mixture."""

    def enter(self, stage: Stage) -> None:
        self.stages_entered += 1
        if stage.mixture:
            self.drawn_before_mixture = list(self.drawn)
        if stage.mixture or stage.sampling:
            # They were sampled under the old settings.
            self.ahead, self.dead_end = [], None

    def copy(self) -> "Position":
        return replace(self, drawn=list(self.drawn), ahead=list(self.ahead), tallies=dict(self.tallies))


class ProblemStream:
    """Draws an arm's training problems in their seeded order, passing over those that have retired."""

    def __init__(self, store: Store, arm: Arm, rows: list[list[int]], position: Position) -> None:
        """`arm` is as `in_stage` gives it. `rows` lists, for each environment, the problems that its filter keeps."""
        self.position, self._arm, self._rows = position, arm, rows
        self._tables = [ProblemTable(store, environment.problems) for environment in arm.environments]
        self._weights = mixture_of(arm, arm.recipe.stages)
        self._last_drawn: list[tuple[int, int]] = []

    @property
    def epoch(self) -> float:
        return sum(self.position.drawn) / sum(map(len, self._rows))

    def begin_batch(self) -> int:
        """Count a new batch, and return its number."""
        self.position.batches_made += 1
        return self.position.batches_made

    def draw(self, count: int, first_group: int) -> list[Assignment]:
        """Return the next problems, with a seed for each sample that depends only on its place in the run."""
        arm, batch = self._arm, self.position.batches_made
        self._last_drawn = [self._next_problem() for _ in range(count)]
        assignments = []
        for group, (index, row) in enumerate(self._last_drawn, first_group):
            seeds = [seed_for("train", arm.seed, batch, group, n) for n in range(arm.recipe.samples_per_prompt)]
            problem, request = self._tables[index].problem(row), Request(self._tables[index].prompt(row), seeds)
            # Not the first sample's own seed, or the environment's draws would be that sample's too.
            drawn = seed_for("environment", seeds[0])
            assignments.append(Assignment(problem, arm.environments[index], request, environment_seed=drawn))
        return assignments

    def count_solved(self, groups: Sequence[Group]) -> None:
        """Add the results of the last draw to the tallies by which problems retire."""
        if self._arm.recipe.retire_at:
            for (index, row), group in zip(self._last_drawn, groups, strict=True):
                correct, samples = self.position.tallies.get(key := f"{index}/{row}", (0, 0))
                self.position.tallies[key] = correct + group.verdicts.count("correct"), samples + len(group.counted)

    def _next_problem(self) -> tuple[int, int]:
        sizes, weights = [len(rows) for rows in self._rows], self._weights
        position, retire_at = self.position, self._arm.recipe.retire_at or math.inf
        skipped: Counter[int] = Counter()
        # Twice an environment's size covers one whole shuffle of it, wherever that began.
        while any(skipped[index] < 2 * size for index, size in enumerate(sizes) if weights[index]):
            [(index, place)], position.drawn = draw_problems(
                self._arm.seed, sizes, weights, position.drawn, 1, position.drawn_before_mixture
            )
            correct, samples = position.tallies.get(f"{index}/{self._rows[index][place]}", (0, 1))
            if correct / max(samples, 1) < retire_at:
                return index, self._rows[index][place]
            skipped[index] += 1
        raise OutOfProblems(
            f"its problems are used up: all {sum(sizes):,} were solved at least {retire_at:.0%} of the time, "
            "and have retired",
            "Add harder problems, or set retire_at to null",
        )


class BatchQueue:
    """Keeps sampling a fixed number of steps ahead: batch n comes from the weights of step n - 1 - staleness.

    If the engine can sample during an update, the next batch is collected in a thread meanwhile.
    """

    def __init__(
        self, collect: Callable[[], Batch], position: Position, staleness: int, ranks: Ranks, engine: Engine
    ) -> None:
        self._collect, self._position, self._staleness = collect, position, staleness
        self._ranks, self._is_remote = ranks, engine.is_remote
        self._in_thread = engine.samples_during_updates
        self._next: Future[Batch | OutOfProblems] | None = None
        self._before_next = position

    def take(self) -> Batch:
        """Return this step's batch. With staleness, also start the batch that takes its place in the queue."""
        position = self._position
        while len(position.ahead) < max(self._staleness, 1) and not position.dead_end:
            self._start_next()
            self._wait_for_next()
        if position.dead_end and not position.ahead:
            raise OutOfProblems(*position.dead_end)
        batch = position.ahead.pop(0)
        if self._staleness and not position.dead_end:
            self._before_next = position.copy()
            self._start_next()
        return batch

    def settle(self) -> Position:
        """Wait for any batch that is being collected, and return a place to resume from."""
        try:
            self._wait_for_next()
        except Preempted:
            # That batch is drawn again on resuming, from weights one step newer.
            return self._before_next
        return self._position.copy()

    def _wait_for_next(self) -> None:
        if self._next:
            made = self._ranks.from_leader(self._next.result) if self._is_remote else self._next.result()
            self._next = None
            if isinstance(made, Batch):
                self._position.ahead.append(made)
            else:
                self._position.dead_end = (made.cause, made.advice)

    def _start_next(self) -> None:
        made = self._next = Future[Batch | OutOfProblems]()

        def collect() -> None:
            try:
                made.set_result(self._collect())
            except OutOfProblems as dead_end:
                made.set_result(dead_end)
            except Exception as error:
                made.set_exception(error)

        if not self._in_thread:
            collect()
            made.result()
        elif self._ranks.is_leader or not self._is_remote:
            Thread(target=collect, daemon=True).start()


def interruption_of(recipe: Recipe, seed: int, batch: int) -> Interruption | None:
    """Pick the point at which a batch's unfinished thinking is ended, if the recipe ends it."""
    if not (interrupt := recipe.interrupt):
        return None
    share = random.Random(seed_for("interrupt", seed, batch)).uniform(interrupt.earliest, interrupt.latest)
    return Interruption(int(share * recipe.max_new_tokens), interrupt.text)


def with_overlong_penalty(episode: Episode, recipe: Recipe) -> Episode:
    """Apply DAPO's penalty, which grows over the last share of the length limit."""
    if not (ramp := recipe.overlong_share * recipe.max_new_tokens):
        return episode
    excess = max(0.0, len(episode.completion) - (recipe.max_new_tokens - ramp)) / ramp
    return replace(episode, reward=episode.reward - recipe.overlong_penalty * excess)


def endless_refill(groups: Sequence[Group], kept: int) -> OutOfProblems:
    solved = sum(set(group.verdicts) == {"correct"} for group in groups)
    return OutOfProblems(
        f"refilling found only {kept} groups with unequal rewards among {len(groups)}, and {solved} were all correct",
        f"Use {'harder' if 2 * solved > len(groups) else 'easier'} problems, or raise max_refill",
    )


def reference_checkpoint(arm: Arm, line: Sequence[Checkpoint]) -> Checkpoint | None:
    """Return the checkpoint at which the reference model was last reset, or None if it is the starting model."""
    resets = [start_of(stage) for stage in arm.recipe.stages if stage.reset_reference]
    return next(each for each in line if resets[-1].is_reached_by(each.ledger)) if resets else None


def position_after(arm: Arm, line: Sequence[Checkpoint]) -> Position:
    """Work out the place in the data from the steps' records, for a checkpoint that has no stored state."""
    position = Position(drawn=[0] * len(arm.environments))
    # Which environment gives each problem does not depend on their sizes.
    sizes = [1] * len(arm.environments)
    for parent, checkpoint in pairwise(line):
        begun = stages_begun(arm.recipe, parent.ledger)
        for stage in begun[position.stages_entered :]:
            position.enter(stage)
        count = sum(int(step.metrics["groups_sampled"]) for step in checkpoint.steps)
        weights, before = mixture_of(arm, begun), position.drawn_before_mixture
        position.drawn = draw_problems(arm.seed, sizes, weights, position.drawn, count, before)[1]
        position.batches_made = checkpoint.step
    return position


def batch_metrics(groups: Sequence[Group], first_round: int, trained: int) -> dict[str, float]:
    """Measure a batch. Rewards and lengths are those of the first round, which alone is a fair sample of problems."""
    fair = [group for group in groups[:first_round] if group.counted]
    episodes = [episode for group in fair for episode in group.counted]
    apart: dict[str, list[float]] = {}
    for group in fair:
        apart.setdefault(f"reward/{group.assignment.source.name}", []).extend(each.reward for each in group.counted)
        for grade, verdict in zip(group.grades, group.verdicts, strict=True):
            if verdict == "left out":
                continue
            correct = {"correct": float(verdict == "correct")} if group.assignment.source.terms else {}
            for name, value in (grade.metrics | correct).items():
                apart.setdefault(name, []).append(value)
    counts = [Counter(episode.reward for episode in group.counted) for group in fair]
    shares = [[count / each.total() for count in each.values()] for each in counts]
    courses = [course for group in groups for course in group.courses]
    failures = Counter(grade.failure for group in groups for grade in group.grades)
    left_out = {"left_out": failures["left out"]} if failures["left out"] else {}
    failures.subtract(course.failure.failure for course in courses if course.failure)
    return {
        "reward": fmean(episode.reward for episode in episodes),
        **{name: fmean(earned) for name, earned in apart.items()},
        # The entropy of a group's rewards is the most that one of them can tell the model.
        "reward_bits": fmean(-sum(share * math.log2(share) for share in each) for each in shares),
        "silent_groups": fmean(len(each) == 1 for each in shares),
        "length": fmean(episode.length for episode in episodes),
        "truncated": fmean(episode.finish_reason == "length" for episode in episodes),
        "interrupted": fmean(len(episode.scored) < episode.length for episode in episodes),
        # The mean surprise of sampled tokens is an unbiased estimate of the entropy.
        "entropy": -fmean(logprob for episode in episodes for logprob in episode.logprobs),
        "grader_timeouts": failures["timeout"],
        "grader_errors": failures["error"],
        **left_out,
        **(_agent_metrics(courses) if courses else {}),
        "groups_sampled": len(groups),
        "groups_trained": trained,
    }


def _agent_metrics(courses: Sequence[Course]) -> dict[str, float]:
    endings = Counter(course.ending for course in courses)
    return {
        "turns": fmean(course.turns for course in courses),
        "tool_calls": fmean(course.calls for course in courses),
        "failed_tool_calls": fmean(course.failed_calls for course in courses),
        "seconds_slowest_tools": max(course.tool_seconds for course in courses),
        "environment_crashes": endings["crash"],
        **{f"ended/{ending}": endings[ending] / len(courses) for ending in get_args(Ending)},
    }
