"""What is logged about a step: its episodes, where its time went, and how busy the device was."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from statistics import fmean
from typing import get_args

import torch

from rlscale.components.core.episode import Ending
from rlscale.components.rollouts.episodes import Course, Group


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


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = {}
        self._device = device
        self._started, self._processor = time.perf_counter(), time.process_time()
        self._gpu_readings: list[float] = []

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        if self._device.type == "cuda":
            # It needs nvidia-ml-py, and a driver that allows the query.
            with suppress(Exception):
                self._gpu_readings.append(torch.cuda.utilization() / 100)
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - started

    def metrics(self) -> dict[str, float]:
        metrics = {f"seconds_{name}": value for name, value in self.seconds.items()}
        if self._device.type == "cpu":
            busy = (time.process_time() - self._processor) / (self.elapsed() * torch.get_num_threads())
            return metrics | {"utilisation": min(busy, 1.0)}
        metrics["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
        if self._gpu_readings:
            metrics["utilisation"] = fmean(self._gpu_readings)
        return metrics
