"""Compute accounting in nominal FLOPs. docs/method.md gives the formula and its reasons."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from rlscale.components.core.episode import GroupLengths
from rlscale.components.core.records import Record
from rlscale.components.core.settings.fields import optional
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.schema import Unit

ComputeUnit = Literal["flops", "steps"]
UNIT_NAMES: dict[ComputeUnit, str] = {"flops": "FLOPs", "steps": "steps"}
FLOPS_FORMULA = 1
FORWARD_AND_BACKWARD = 3


class Shape(Record):
    """These two sizes are all that the FLOP formula knows of a model."""

    matmul_weights: int
    """Weights that multiply each token: the output head included, embedding look-ups not."""
    attention_width: int
    """Heads x head size, summed over the attention layers."""

    def forward(self, tokens: int) -> int:
        return 2 * self.matmul_weights * tokens + 4 * self.attention_width * tokens * tokens

    def generation(self, prompt: int, completions: Sequence[int]) -> int:
        """Count the FLOPs of reading a prompt once and then sampling completions of these lengths."""
        attended = sum(length * prompt + length * (length + 1) // 2 for length in completions)
        return self.forward(prompt) + 2 * self.matmul_weights * sum(completions) + 4 * self.attention_width * attended


class Amounts(dict[str, float]):
    """Named amounts, such as those that some work should take. Whatever is not named is 0."""

    def __missing__(self, name: str) -> float:
        return 0.0

    def __add__(self, other: Mapping[str, float]) -> "Amounts":
        return Amounts({name: self[name] + other.get(name, 0) for name in {**self, **other}})

    def __mul__(self, times: float) -> "Amounts":
        return Amounts({name: amount * times for name, amount in self.items()})


class Ledger(Record):
    """A ledger counts the compute that some work took. Ledgers add up."""

    steps: int = 0
    samples: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    """Those of the model's own turns."""
    environment_tokens: int = optional(0)
    flops_by_pass: dict[str, int] = {}
    flops_saved: int = 0
    """Nominal update FLOPs that the implementation did not have to execute."""
    device_seconds: float = 0.0
    resources: dict[str, float] = optional({})
    """Whatever else was used, as its user names it. A name that ends in `_money` is a fee."""

    @property
    def flops(self) -> int:
        return sum(self.flops_by_pass.values())

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens + self.environment_tokens

    @property
    def device_hours(self) -> float:
        return self.device_seconds / 3600

    @property
    def usage(self) -> Amounts:
        """All that was used beside FLOPs and device time."""
        return Amounts(self.resources, model_tokens=self.completion_tokens, environment_tokens=self.environment_tokens)

    @property
    def fees(self) -> float:
        return fees_in(self.resources)

    def spent(self, unit: Unit) -> float:
        return float(getattr(self, unit))

    def with_usage(self, usage: Self) -> Self:
        """Add what tools and judges used. Lengths count the environment's tokens as the model's, so those move."""
        return self + usage + type(self)(completion_tokens=-usage.environment_tokens)

    def __add__(self, other: Self) -> Self:
        passes = self.flops_by_pass | other.flops_by_pass
        return type(self)(
            **{name: getattr(self, name) + getattr(other, name) for name in _TOTALS},
            flops_by_pass={p: self.flops_by_pass.get(p, 0) + other.flops_by_pass.get(p, 0) for p in passes},
            resources=Amounts(self.resources) + other.resources,
        )

    def __mul__(self, times: int) -> Self:
        return type(self)(
            **{name: getattr(self, name) * times for name in _TOTALS},
            flops_by_pass={name: flops * times for name, flops in self.flops_by_pass.items()},
            resources=Amounts(self.resources) * times,
        )

    def __sub__(self, other: Self) -> Self:
        return self + other * -1


_TOTALS = [name for name in Ledger.model_fields if name not in ("flops_by_pass", "resources")]


def fees_in(resources: Mapping[str, float]) -> float:
    return sum(amount for name, amount in resources.items() if name.endswith("_money"))


@dataclass(frozen=True)
class Budget:
    """A tier's total compute. The tier ends at the first step whose ledger reaches it."""

    unit: Unit
    amount: float

    def is_reached_by(self, ledger: Ledger) -> bool:
        return ledger.spent(self.unit) >= self.amount


def shared_unit(ledgers: Iterable[Ledger]) -> ComputeUnit:
    """Return the unit of compute that all of some ledgers have. Another trainer's may have only steps."""
    return "steps" if any(ledger.steps and not ledger.flops for ledger in ledgers) else "flops"


def sampling_cost(shape: Shape, groups: Sequence[GroupLengths]) -> Ledger:
    return Ledger(
        samples=sum(len(lengths) for _, lengths in groups),
        prompt_tokens=sum(prompt * len(lengths) for prompt, lengths in groups),
        completion_tokens=sum(sum(lengths) for _, lengths in groups),
        flops_by_pass={"generation": sum(shape.generation(prompt, lengths) for prompt, lengths in groups)},
    )


def answer_length(limit: int, expected: float | None) -> int:
    """Return the length at which an answer is priced before any has been sampled."""
    return min(limit, math.ceil(expected)) if expected else limit


def update_passes(recipe: Recipe) -> int:
    """Return an update's cost in forward passes. With LoRA, the frozen weights need no gradient."""
    return FORWARD_AND_BACKWARD - bool(recipe.lora)


def forward_passes(recipe: Recipe) -> dict[str, int]:
    """Return the cost of each pass over a batch that a recipe calls for, in forward passes."""
    passes = {"update": update_passes(recipe) * recipe.epochs}
    if recipe.scores_old_policy:
        passes["old_policy"] = 1
    if recipe.kl > 0:
        passes["reference"] = 1
    if recipe.has_critic:
        passes["critic"] = 1 + FORWARD_AND_BACKWARD * recipe.epochs
    return passes


def step_cost(
    shape: Shape, recipe: Recipe, sampled: Sequence[GroupLengths], trained: Sequence[GroupLengths] | None = None
) -> Ledger:
    """Price a step as its recipe calls for, whatever the trainer skipped. Filtered groups cost only their sampling."""
    groups = sampled if trained is None else trained
    forward = sum(shape.forward(prompt + length) for prompt, lengths in groups for length in lengths)
    passes = {name: count * forward for name, count in forward_passes(recipe).items()}
    return sampling_cost(shape, sampled) + Ledger(steps=1, flops_by_pass=passes)
