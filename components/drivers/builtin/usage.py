"""What an arm's tools and judges will use, as rates for each FLOP of its training and of its evaluation."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

from rlscale.components.core.arm import Arm, GradedProblems
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.settings.judges import is_judge
from rlscale.components.core.settings.schema import Grading
from rlscale.components.core.units import compact, duration
from rlscale.components.drivers.builtin.full_length import full_length_evaluation, full_length_step
from rlscale.components.evaluation.measurements import Regrade, measurements, regrade_key
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.judging.messages import request_for
from rlscale.components.verifiers.judging.verdicts import reply_tokens

_CHARACTERS_A_TOKEN = 4
Amounts = dict[str, float]
"""Lines of a ledger, by name."""


class Usage(BaseModel):
    """Tokens, tool time and the judges' cost, each apart. What is None has not been measured yet."""

    model_tokens: float
    environment_tokens: float | None
    tool_seconds: float | None
    judge_calls: float
    judge_input_tokens: float
    judge_output_tokens: float
    judge_money: float

    @classmethod
    def of_ledger(cls, ledger: Ledger) -> "Usage":
        return cls(**_lines(ledger))

    def __str__(self) -> str:
        if self.environment_tokens is None or self.tool_seconds is None:
            parts = [f"at most {compact(self.model_tokens)} tokens from the model and its tools together"]
        else:
            parts = [f"{compact(self.model_tokens)} tokens from the model"]
            if self.environment_tokens or self.tool_seconds:
                time = duration(self.tool_seconds)
                parts.append(f"{compact(self.environment_tokens)} from the environment, and {time} in its tools")
        if self.judge_calls:
            price = f", costing {compact(self.judge_money)}" if self.judge_money else ""
            tokens = f"{compact(self.judge_input_tokens)} tokens in and {compact(self.judge_output_tokens)} out"
            parts.append(f"{compact(self.judge_calls)} calls to a judge, with {tokens}{price}")
        return "; ".join(parts)


def has_tools_or_judges(arm: Arm) -> bool:
    strict = [suite.strict[0] for suite in arm.suites if suite.strict]
    sources = [*arm.environments, *arm.suites]
    return any(each.agent or any(map(is_judge, each.verifiers + strict)) for each in sources)


class UsageRates:
    """Takes each rate from the arm's latest work, or before it has any, from samples of full length."""

    def __init__(self, store: Store, grading: Grading, arm: Arm, line: Sequence[Checkpoint]) -> None:
        recipe, suite = arm.recipe, arm.suites[0]
        self._is_known = len(line) > 1 or not any(each.agent for each in arm.environments)
        if len(line) > 1:
            self._training = _per_flop(line[-1].ledger - line[-2].ledger)
        else:
            each_sample = [_one_sample(store, grading, each, recipe.max_new_tokens) for each in arm.environments]
            weights, samples = (
                [each.weight for each in arm.environments],
                recipe.prompts_per_step * recipe.samples_per_prompt,
            )
            share = samples / full_length_step(arm, recipe)[1]
            self._training = {name: share * fmean([each[name] for each in each_sample], weights) for name in _LINES}
        # Every suite is scored at every checkpoint, so they are priced as one.
        amounts: Counter[str] = Counter()
        flops = 0.0
        for suite in arm.suites:
            strict = [suite.strict[0]] if suite.strict else []
            if measured := measurements(store, arm, suite, line[-2:]):
                ledger = measured[-1][1].ledger
                latest = measured[-1][0].weights_id
                regraded = store.find(regrade_key(arm, suite, latest), Regrade) if strict else None
                amounts.update(_lines(ledger + regraded.ledger if regraded else ledger))
                flops += ledger.flops
            else:
                count = suite.problems.count * suite.samples
                one = _one_sample(store, grading, suite, suite.max_new_tokens, strict)
                amounts.update({name: count * each for name, each in one.items()})
                flops += full_length_evaluation(arm, suite)
        self._evaluation = {name: amounts[name] / flops for name in _LINES}

    def of(self, training_flops: float, evaluation_flops: float) -> Usage:
        totals: dict[str, float | None] = {
            name: training_flops * self._training[name] + evaluation_flops * self._evaluation[name] for name in _LINES
        }
        unknown = {} if self._is_known else {"environment_tokens": None, "tool_seconds": None}
        return Usage.model_validate(totals | unknown)


_LINES = list(Usage.model_fields)


def _lines(ledger: Ledger) -> Amounts:
    return {name: ledger.usage[name] for name in _LINES}


def _per_flop(ledger: Ledger) -> Amounts:
    return {name: amount / max(ledger.flops, 1) for name, amount in _lines(ledger).items()}


def _one_sample(
    store: Store, grading: Grading, source: GradedProblems, length: int, also: Sequence[str] = ()
) -> Amounts:
    """Price a sample of full length, which no judge has seen before and each answers at full length."""
    amounts = dict.fromkeys(_LINES, 0.0) | {"model_tokens": float(length)}
    for judge in map(grading.judge, filter(is_judge, [*source.verifiers, *also])):
        read, written = source.problems.mean_prompt + length, 0.0
        if not judge.reward_model:
            request = request_for(judge)
            read += math.ceil(len(request["messages"][0]["content"]) / _CHARACTERS_A_TOKEN)
            written = reply_tokens(store, judge)
        amounts["judge_calls"] += 1
        amounts["judge_input_tokens"] += read
        amounts["judge_output_tokens"] += written
        amounts["judge_money"] += judge.money(read, written)
    return amounts
