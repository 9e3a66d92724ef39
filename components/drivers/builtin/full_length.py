"""The prices of work that has not been measured, with every sample taken to be of full length."""

import math
from functools import lru_cache
from statistics import fmean

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.ledger import FORWARD_AND_BACKWARD, Shape, forward_passes, sampling_cost
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.stages import mixture_of
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.models.locking import load_tokenizer
from rlscale.components.storage.store import Store

_CHARACTERS_A_TOKEN = 4
_TRACES_MEASURED = 200


@lru_cache(maxsize=1024)
def _group_flops(shape: Shape, prompt: int, length: int, samples: int) -> int:
    """Price the sampling of one prompt without listing its samples, since each adds the same cost."""
    prompt_alone = shape.generation(prompt, [])
    return prompt_alone + (shape.generation(prompt, [length]) - prompt_alone) * samples


def full_length_step(arm: Arm, recipe: Recipe) -> tuple[int, int]:
    """Return the tokens and FLOPs of one step of a recipe, as it stands in some stage."""
    prompt = math.ceil(fmean([each.problems.mean_prompt for each in arm.environments], mixture_of(arm, recipe.stages)))
    shape, length, samples = arm.model.shape, recipe.max_new_tokens, recipe.samples_per_prompt
    training = sum(forward_passes(recipe).values()) * shape.forward(prompt + length) * samples
    flops = _group_flops(shape, prompt, length, samples) + training
    return recipe.prompts_per_step * samples * (prompt + length), recipe.prompts_per_step * flops


def full_length_evaluation(arm: Arm, suite: SuiteProblems) -> float:
    prompt = math.ceil(suite.problems.mean_prompt)
    return suite.problems.count * _group_flops(arm.model.shape, prompt, suite.max_new_tokens, suite.samples)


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
        flops["probe_text"] = sum(shape.forward(math.ceil(length / _CHARACTERS_A_TOKEN)) for length in lengths)
    return flops
