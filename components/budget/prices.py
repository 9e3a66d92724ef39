"""What some work costs: in FLOPs, in device-hours, in days and in money."""

from collections.abc import Callable

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.records import Record
from rlscale.components.core.settings.spending import BudgetUnit, Prices
from rlscale.components.core.units import compact, duration
from rlscale.components.scaling.measure import dollars

OVERHEAD_KEY = "overhead.json"


def money_for(prices: Prices, device_hours: float, fees: float = 0.0) -> float | None:
    """Return what some device time and fees come to, or None without a price for a device-hour."""
    return device_hours * prices.gpu_hour + fees if prices.gpu_hour else None


def amount_in(unit: BudgetUnit, prices: Prices, flops: float, device_hours: float, fees: float) -> float:
    """Return what some work takes of a budget."""
    return {"flops": flops, "device_hours": device_hours, "money": money_for(prices, device_hours, fees) or 0.0}[unit]


def in_words(amount: float, unit: BudgetUnit) -> str:
    return dollars(amount) if unit == "money" else f"{compact(amount)} {'FLOPs' if unit == 'flops' else 'device-hours'}"


class Overhead(Record):
    """Device time that is in no ledger, such as loading models, and waiting for a fit or a decision."""

    device_hours: float = 0.0
    beside: float = 0.0
    """The device-hours of ledgers that it came with."""
    to_start: float = 0.0
    """The most that came with one piece of scoring, which is about what it takes to start the ranks."""

    @property
    def factor(self) -> float:
        return 1 + self.device_hours / self.beside if self.beside else 1.0


class Range(BaseModel):
    low: float
    high: float

    @property
    def middle(self) -> float:
        return float(np.sqrt(self.low * self.high))

    def in_words(self, word: Callable[[float], str]) -> str:
        low, high = word(self.low), word(self.high)
        return low if low == high else f"{low} to {high}"


class Cost(BaseModel):
    flops: float
    """Of training and evaluation together."""
    device_hours: Range
    days: Range
    """On the clock, with the study's devices and its arms side by side, and with no time in a queue."""
    money: Range | None
    """None without a price for a device-hour. It includes `judge_money`."""
    judge_money: float = 0.0
    """All fees, of which judges are the only kind so far."""

    def in_unit(self, unit: BudgetUnit) -> float:
        amount: float | Range = getattr(self, unit)
        return amount.middle if isinstance(amount, Range) else amount

    def at_least(self, unit: BudgetUnit) -> float:
        amount: float | Range = getattr(self, unit)
        return amount.low if isinstance(amount, Range) else amount

    @property
    def device_time(self) -> str:
        return self.device_hours.in_words(lambda hours: duration(3600 * hours))

    def __str__(self) -> str:
        money = f", costing {self.money.in_words(dollars)}" if self.money else ""
        if self.judge_money:
            money += f", {'of which' if money else 'and'} {dollars(self.judge_money)} for judges"
        return f"{compact(self.flops)} FLOPs ({self.device_time} of device time{money})"
