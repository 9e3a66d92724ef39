"""The RL step."""

import time
from collections.abc import Sequence
from statistics import fmean

import torch

from rlscale.components.data.sets import ProblemTable
from rlscale.components.environments.rollouts import Assignment, Group, Roller
from rlscale.components.hashing import seed_for
from rlscale.components.sampling.interface import Request
from rlscale.components.storage.arms import StepRecord
from rlscale.components.study.arm import Arm
from rlscale.components.training.advantages import group_normalised
from rlscale.components.training.ledger import FORWARD_AND_BACKWARD, Ledger, step_cost
from rlscale.components.training.logprobs import Episode
from rlscale.components.training.schedule import draw_problems, learning_rate
from rlscale.components.training.update import Updater


class Trainer:
    def __init__(
        self,
        arm: Arm,
        tables: Sequence[ProblemTable],
        rows: Sequence[Sequence[int]],
        roller: Roller,
        updater: Updater,
        ledger: Ledger,
        problems_drawn: list[int],
    ) -> None:
        self.ledger = ledger
        self.problems_drawn = problems_drawn
        self.updater = updater
        self._arm = arm
        self._tables = tables
        self._rows = rows
        self._roller = roller

    def step(self) -> StepRecord:
        started = time.perf_counter()
        recipe, shape = self._arm.recipe, self._arm.model.shape
        step = self.ledger.steps + 1

        groups = self._roller.roll_out(self._next_assignments(step), recipe.max_new_tokens, recipe.temperature)
        rewards = torch.tensor([[grade.reward for grade in group.grades] for group in groups])
        advantages = group_normalised(rewards)

        update_started = time.perf_counter()
        episodes = [Episode(group.prompt, sample.tokens) for group in groups for sample in group.samples]
        minibatches = self.updater.minibatches(episodes, advantages.flatten().tolist())
        lr = learning_rate(recipe, step)
        updates = [self.updater.update(minibatch, lr) for minibatch in minibatches]
        finished = time.perf_counter()

        nominal = step_cost(shape, recipe, [group.lengths for group in groups])
        executed = sum(part.tokens for minibatch in minibatches for part in minibatch.parts)
        saved = max(0, nominal.tokens - executed) * 2 * shape.matmul_weights * FORWARD_AND_BACKWARD
        cost = nominal + Ledger(flops_saved=saved, device_seconds=finished - started)
        self.ledger += cost
        seconds = {**self._roller.seconds, "update": finished - update_started}
        metrics = {
            "reward": rewards.mean().item(),
            "silent_groups": (advantages == 0).all(dim=1).float().mean().item(),
            "lr": lr,
            **_sample_metrics(groups),
            **{
                f"reward/{name}": fmean(
                    grade.reward for g in groups if g.assignment.source.name == name for grade in g.grades
                )
                for name in {g.assignment.source.name for g in groups}
            },
            **{name: fmean(update[name] for update in updates) for name in updates[0]},
            **{f"seconds_{name}": value for name, value in seconds.items()},
        }
        return StepRecord(cost=cost, metrics=metrics, time=time.time())

    def _next_assignments(self, step: int) -> list[Assignment]:
        arm = self._arm
        picks, self.problems_drawn = draw_problems(
            arm.seed,
            [len(rows) for rows in self._rows],
            [environment.weight for environment in arm.environments],
            self.problems_drawn,
            arm.recipe.prompts_per_step,
        )
        assignments = []
        for group, (index, position) in enumerate(picks):
            seeds = [seed_for("train", arm.seed, step, group, n) for n in range(arm.recipe.samples_per_prompt)]
            table, row = self._tables[index], self._rows[index][position]
            request = Request(table.prompt(row), seeds)
            assignments.append(Assignment(table.problem(row), arm.environments[index], request))
        return assignments


def _sample_metrics(groups: Sequence[Group]) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.samples]
    verdicts = [verdict for group in groups for verdict in group.verdicts]
    return {
        "length": fmean(len(sample.tokens) for sample in samples),
        "truncated": fmean(sample.finish_reason == "length" for sample in samples),
        # The mean surprise of sampled tokens is an unbiased estimate of the entropy.
        "entropy": -fmean(logprob for sample in samples for logprob in sample.logprobs),
        "grader_timeouts": verdicts.count("timeout"),
        "grader_errors": verdicts.count("error"),
    }
