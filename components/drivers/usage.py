"""What an arm's tools and judges will use, as rates for each FLOP of its training and of its evaluation."""

import math
from collections.abc import Sequence

from pydantic import BaseModel

from rlscale.components.core.arm import Arm, GradedProblems
from rlscale.components.core.ledger import Amounts, Ledger
from rlscale.components.core.settings.grading import Grading, is_judge
from rlscale.components.core.units import compact, duration
from rlscale.components.drivers.pace import full_length_evaluation, full_length_step
from rlscale.components.evaluation.measurements import Regrade, measurements, regrade_key
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.judging.messages import request_for
from rlscale.components.verifiers.judging.verdicts import reply_tokens

_CHARACTERS_A_TOKEN = 4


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
        return cls.model_validate({name: ledger.usage[name] for name in cls.model_fields})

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
        recipe = arm.recipe
        self._is_known = len(line) > 1 or not any(each.agent for each in arm.environments)
        if len(line) > 1:
            latest = line[-1].ledger - line[-2].ledger
            self._training = latest.usage * (1 / max(latest.flops, 1))
        else:
            weighted = (
                _one_sample(store, grading, each, recipe.max_new_tokens) * each.weight for each in arm.environments
            )
            samples_a_flop = recipe.prompts_per_step * recipe.samples_per_prompt / full_length_step(arm, recipe)[1]
            self._training = sum(weighted, Amounts()) * (samples_a_flop / sum(each.weight for each in arm.environments))
        # Every suite is scored at every checkpoint, so they are priced as one.
        amounts, flops = Amounts(), 0.0
        for suite in arm.suites:
            strict = [suite.strict[0]] if suite.strict else []
            if measured := measurements(store, arm, suite, line[-2:]):
                checkpoint, evaluation = measured[-1]
                amounts += evaluation.ledger.usage
                flops += evaluation.ledger.flops
                if strict:
                    amounts += store.get(regrade_key(arm, suite, checkpoint.weights_id), Regrade).ledger.usage
            else:
                one = _one_sample(store, grading, suite, suite.max_new_tokens, strict)
                amounts += one * (suite.problems.count * suite.samples)
                flops += full_length_evaluation(arm, suite)
        self._evaluation = amounts * (1 / flops)

    def of(self, training_flops: float, evaluation_flops: float) -> Usage:
        totals = self._training * training_flops + self._evaluation * evaluation_flops
        unknown = {} if self._is_known else {"environment_tokens": None, "tool_seconds": None}
        return Usage.model_validate({name: totals[name] for name in Usage.model_fields} | unknown)


def _one_sample(
    store: Store, grading: Grading, source: GradedProblems, length: int, also: Sequence[str] = ()
) -> Amounts:
    """Price a sample of full length, which no judge has seen before and each answers at full length."""
    amounts = Amounts(model_tokens=length)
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
