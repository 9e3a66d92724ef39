"""What an arm's work should cost in FLOPs: at full length until it has been measured, and stage by stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from statistics import fmean

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.ledger import (
    FORWARD_AND_BACKWARD,
    Budget,
    Ledger,
    Shape,
    answer_length,
    forward_passes,
    sampling_cost,
)
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.schema import Unit
from rlscale.components.core.stages import mean_prompt, stages_begun
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.models.config_only import CHARACTERS_A_TOKEN
from rlscale.components.models.locking import load_tokenizer
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store

_TRACES_MEASURED = 200
_UNITS: tuple[Unit, ...] = ("steps", "tokens", "flops", "device_hours")
_NOTHING = Ledger()


@lru_cache(maxsize=1024)
def _group_flops(shape: Shape, prompt: int, length: int, samples: int) -> int:
    """Price the sampling of one prompt without listing its samples, since each adds the same cost."""
    prompt_alone = shape.generation(prompt, [])
    return prompt_alone + (shape.generation(prompt, [length]) - prompt_alone) * samples


def full_length_step(arm: Arm, recipe: Recipe, answer_tokens: float | None = None) -> tuple[int, int]:
    """Return the tokens and FLOPs of a step of a recipe as it stands in some stage, at most at an expected length."""
    prompt, length = mean_prompt(arm, recipe), answer_length(recipe.max_new_tokens, answer_tokens)
    shape, samples = arm.model.shape, recipe.samples_per_prompt
    training = sum(forward_passes(recipe).values()) * shape.forward(prompt + length) * samples
    flops = _group_flops(shape, prompt, length, samples) + training
    return recipe.prompts_per_step * samples * (prompt + length), recipe.prompts_per_step * flops


def full_length_evaluation(arm: Arm, suite: SuiteProblems, answer_tokens: float | None = None) -> float:
    prompt, length = math.ceil(suite.problems.mean_prompt), answer_length(suite.max_new_tokens, answer_tokens)
    return suite.problems.count * _group_flops(arm.model.shape, prompt, length, suite.samples)


def warm_start_flops(store: Store, arm: Arm) -> float:
    assert arm.warm_start
    tokenizer, forwards = load_tokenizer(store, arm.model), []
    for table in (ProblemTable(store, environment.problems) for environment in arm.environments):
        for row in table.rows_with_traces()[:_TRACES_MEASURED]:
            trace = tokenizer.encode(table.problem(row).trace, add_special_tokens=False)
            forwards.append(arm.model.shape.forward(len(table.prompt(row)) + len(trace) + 1))
    return FORWARD_AND_BACKWARD * fmean(forwards) * arm.warm_start.steps * arm.warm_start.batch


def probe_flops(store: Store, arm: Arm) -> dict[str, float]:
    """Return the FLOPs of each probe of one checkpoint, by its kind of work."""
    probes, shape = arm.probes, arm.model.shape
    flops: dict[str, float] = {}
    if suite := probes.suite:
        prompt = math.ceil(suite.problems.mean_prompt)
        forced = sampling_cost(shape, [(prompt + budget, [probes.answer_tokens]) for budget in probes.budgets])
        flops["probe_samples"] = full_length_evaluation(arm, suite)
        flops["probe_budgets"] = suite.problems.count * probes.budget_samples * forced.flops
    if arm.limited_suites:
        flops["probe_limits"] = sum(full_length_evaluation(arm, suite) for suite in arm.limited_suites)
    if probes.text:
        lengths = (len(each.question + each.trace) for each in ProblemTable(store, probes.text).problems())
        flops["probe_text"] = sum(shape.forward(math.ceil(length / CHARACTERS_A_TOKEN)) for length in lengths)
    return flops


@dataclass(frozen=True)
class Span:
    """Steps still to train, all in one stage."""

    stages_begun: int
    after_step: int
    last_step: int
    step_flops: float

    @property
    def flops(self) -> float:
        return (self.last_step - self.after_step) * self.step_flops


class Pace:
    """A step is priced at full length, times the share of that price which the arm's own steps have cost."""

    def __init__(self, arm: Arm, line: Sequence[Checkpoint], answer_tokens: float | None = None) -> None:
        """The expected length of an answer counts only until the arm has trained."""
        self._recipe, self.done = arm.recipe, line[-1].ledger if line else _NOTHING
        expected = None if self.done.steps else answer_tokens
        full = [full_length_step(arm, recipe, expected) for recipe in arm.recipe.in_each_stage]
        shares, hours_a_flop = [1.0, 1.0], 0.0
        if self.done.steps:
            ledgers = pairwise([_NOTHING, *(checkpoint.ledger for checkpoint in line)])
            taken = [
                (after.steps - before.steps, full[len(stages_begun(arm.recipe, before))]) for before, after in ledgers
            ]
            spent = (self.done.tokens, self.done.flops)
            shares = [spent[unit] / sum(steps * price[unit] for steps, price in taken) for unit in (0, 1)]
            hours_a_flop = self.done.device_hours / self.done.flops
        self._steps = [
            dict(zip(_UNITS, (1, shares[0] * tokens, shares[1] * flops, shares[1] * flops * hours_a_flop), strict=True))
            for tokens, flops in full
        ]

    @property
    def step_flops(self) -> float:
        return self._steps[len(stages_begun(self._recipe, self.done))]["flops"]

    def spans(self, goal: Budget) -> list[Span] | None:
        """Return the training up to a budget, or None for one in device-hours before any step has been timed."""
        if not self._steps[0][goal.unit]:
            return None
        spent, spans = {unit: self.done.spent(unit) for unit in _UNITS}, []
        for begun, step in enumerate(self._steps):
            ends = [(goal.unit, goal.amount), *((each.unit, each.at) for each in self._recipe.stages[begun:][:1])]
            count = min(math.ceil(round((amount - spent[unit]) / step[unit], 6)) for unit, amount in ends)
            if count > 0:
                spans.append(Span(begun, int(spent["steps"]), int(spent["steps"]) + count, step["flops"]))
                spent = {unit: spent[unit] + count * step[unit] for unit in _UNITS}
        return spans

    def reaches(self, goal: Budget) -> tuple[int, float] | None:
        """Return the step and the FLOPs at which the arm should reach a budget that is still ahead of it."""
        if (spans := self.spans(goal)) is None:
            return None
        return spans[-1].last_step if spans else self.done.steps, self.done.flops + sum(span.flops for span in spans)
