"""How many more steps and FLOPs an arm needs to reach a budget, stage by stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from rlscale.components.core.arm import Arm
from rlscale.components.core.ledger import Budget, Ledger
from rlscale.components.core.settings.schema import Unit
from rlscale.components.core.stages import stages_begun
from rlscale.components.drivers.builtin.full_length import full_length_step
from rlscale.components.storage.history import Checkpoint

_UNITS: tuple[Unit, ...] = ("steps", "tokens", "flops", "device_hours")
_NOTHING = Ledger()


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

    def __init__(self, arm: Arm, line: Sequence[Checkpoint]) -> None:
        self._recipe, self.done = arm.recipe, line[-1].ledger if line else _NOTHING
        full = [full_length_step(arm, recipe) for recipe in arm.recipe.in_each_stage]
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
