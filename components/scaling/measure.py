"""What a run's progress is measured in, its own unit or dollars, and how one turns into the other."""

import re
from dataclasses import dataclass

import numpy as np

from rlscale.components.core.units import compact
from rlscale.components.scaling.estimate import Amount, Floats

# Steps grow dearer as answers grow longer, so only this much of a run's end prices what is to come.
_LATEST_SHARE = 0.25
_STEPS = re.compile(r"(.*[\W_])?(steps?|iterations?|iter)", re.IGNORECASE)
_COMPUTE = re.compile(r"compute|.*flops?|(gpu|device)[\W_]hours", re.IGNORECASE)
_SPOKEN_UNITS = ("FLOPs", "tokens", "device-hours")


def dollars(amount: float) -> str:
    if amount == 0 or amount >= 100:
        return f"${amount:,.0f}"
    return f"${amount:.2f}" if amount >= 0.1 else f"${np.format_float_positional(amount, 2, fractional=False)}"


@dataclass(frozen=True)
class Measure:
    """Words amounts of one unit, so that steps are called steps and only compute is called compute."""

    unit: str
    """A log's column, or a study's unit."""
    is_money: bool = False

    @property
    def is_steps(self) -> bool:
        return not self.is_money and bool(_STEPS.fullmatch(self.unit)) and not re.search("per|timing", self.unit)

    @property
    def noun(self) -> str:
        """What "at equal ..." and "twice the ..." end with."""
        if self.is_money:
            return "cost"
        if self.is_steps:
            return "steps"
        if _COMPUTE.fullmatch(self.unit):
            return "compute"
        return self.unit if self.unit in _SPOKEN_UNITS else f"'{self.unit}'"

    @property
    def label(self) -> str:
        """The title of a chart's axis."""
        return "Cost of a run ($)" if self.is_money else self.unit

    def figure(self, amount: float) -> str:
        if self.is_money:
            return dollars(amount)
        return f"{amount:,.0f}" if self.is_steps and 10 <= amount < 1e6 else compact(amount)

    def amount(self, amount: float) -> str:
        """Write how much, as in "120 steps"."""
        if self.is_money:
            return dollars(amount)
        if self.is_steps:
            return f"{self.figure(amount)} steps"
        return f"{compact(amount)} {self.unit}" if self.unit in _SPOKEN_UNITS else f"{compact(amount)} of '{self.unit}'"

    def place(self, amount: float) -> str:
        """Write how far along a run, as in "step 120"."""
        if self.is_steps:
            return f"step {self.figure(amount)}"
        if self.is_money:
            return f"{dollars(amount)} a run"
        return f"a compute of {compact(amount)}" if self.unit == "compute" else self.amount(amount)

    def span(self, amount: Amount) -> str:
        """Write where something should happen, with its interval."""
        assert amount.value is not None and amount.low is not None
        middle = dollars(amount.value) if self.is_money else self.place(amount.value)
        if amount.high is None:
            return f"{middle} (hardly under {self.figure(amount.low)}, with no known upper bound)"
        return f"{middle} (90% interval {self.figure(amount.low)} to {self.figure(amount.high)})"


COMPUTE = Measure("compute")
MONEY = Measure("dollars", is_money=True)


@dataclass(frozen=True)
class Cost:
    """What one seed of a run costs from its start up to any compute, in dollars."""

    compute: Floats
    money: Floats
    """Both begin at 0, and rise."""
    basis: tuple[str, ...] = ()
    """Sentences on where the figures come from."""

    @classmethod
    def per_unit(cls, price: float, *basis: str) -> "Cost":
        return cls(np.array([0.0, 1.0]), np.array([0.0, price]), basis)

    @property
    def latest_rate(self) -> float:
        end = self.compute[-1]
        earlier = np.interp((1 - _LATEST_SHARE) * end, self.compute, self.money)
        return float((self.money[-1] - earlier) / (_LATEST_SHARE * end))

    def of(self, compute: Floats | float) -> Floats:
        beyond = np.maximum(compute - self.compute[-1], 0)
        return np.asarray(np.interp(compute, self.compute, self.money) + self.latest_rate * beyond)

    def buys(self, money: Floats | float) -> Floats:
        """Return the compute at which the run has cost this much."""
        beyond = np.maximum(money - self.money[-1], 0)
        return np.asarray(np.interp(money, self.money, self.compute) + beyond / self.latest_rate)

    def of_amount(self, compute: Amount) -> Amount:
        return Amount(**{name: None if each is None else float(self.of(each)) for name, each in compute})


IN_OWN_UNIT = Cost.per_unit(1)
"""Stands in where there is no price, and costs are counted in the compute itself."""
