"""Turning FLOPs into device-hours and money: at the speeds that a store has measured, or else at stated ones."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.arm import Arm
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.records import Record
from rlscale.components.core.settings.schema import Study
from rlscale.components.core.settings.spending import BudgetUnit, Prices
from rlscale.components.core.units import compact, duration
from rlscale.components.evaluation.measurements import measurements
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.training.memory import Device

OVERHEAD_KEY = "overhead.json"
# NVIDIA's dense bfloat16 figure for an H100 SXM, and a round one for a laptop's CPU.
_GPU_PEAK, _CPU_PEAK = 9.89e14, 2e11
_LEAST_DOUBT, _DOUBT_FOR_ANOTHER_MODEL = 1.15, 2.0
_ARMS_MEASURED = 16


def money_for(prices: Prices, device_hours: float, fees: float = 0.0) -> float | None:
    """Return what some device time and fees come to, or None without a price for a device-hour."""
    return device_hours * prices.gpu_hour + fees if prices.gpu_hour else None


def amount_in(unit: BudgetUnit, prices: Prices, flops: float, device_hours: float, fees: float) -> float:
    """Return what some work takes of a budget."""
    return {"flops": flops, "device_hours": device_hours, "money": money_for(prices, device_hours, fees) or 0.0}[unit]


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


class Cost(BaseModel):
    flops: float
    """Of training and evaluation together."""
    device_hours: Range
    money: Range | None
    """None without a price for a device-hour. It includes `judge_money`."""
    judge_money: float = 0.0
    """All fees, of which judges are the only kind so far."""

    def in_unit(self, unit: BudgetUnit) -> float:
        amount: float | Range = getattr(self, unit)
        return amount.middle if isinstance(amount, Range) else amount

    def __str__(self) -> str:
        time = f"{duration(3600 * self.device_hours.low)} to {duration(3600 * self.device_hours.high)} of device time"
        money = f", costing {compact(self.money.low)} to {compact(self.money.high)}" if self.money else ""
        if self.judge_money:
            money += f", {'of which' if money else 'and'} {compact(self.judge_money)} for judges"
        return f"{compact(self.flops)} FLOPs ({time}{money})"


@dataclass(frozen=True)
class _Speeds:
    """The least and the most device-hours that a FLOP takes."""

    training: tuple[float, float]
    sampling: tuple[float, float]
    basis: str


class Throughput:
    def __init__(self, store: Store, study: Study, lines: Mapping[str, Sequence[Checkpoint]], arms: list[Arm]) -> None:
        self._store, self._study, self._lines = store, study, lines
        self._trained = [arm for arm in arms if len(lines[arm.id]) > 1]
        self._by_model: dict[tuple[str, str], _Speeds] = {}
        # Most overhead does not grow with the work, so only a budget, which must not be passed, is priced as if it did.
        overhead = store.find(OVERHEAD_KEY, Overhead) if study.budget else None
        self._overhead = overhead.factor if overhead else 1.0

    def cost(self, work: Iterable[tuple[Arm, float, float]], fees: float = 0.0, hours: float = 0.0) -> Cost:
        """Price some arms' FLOPs of training and of sampling, with the fees and device-hours that come on top."""
        flops, low, high = 0.0, hours, hours
        for arm, training, sampling in work:
            speeds = self._speeds(arm)
            flops += training + sampling
            # A command's ledger leaves out its starts, which the caller counts one by one.
            overhead = 1.0 if arm.recipe.command else self._overhead
            low += overhead * (training * speeds.training[0] + sampling * speeds.sampling[0])
            high += overhead * (training * speeds.training[1] + sampling * speeds.sampling[1])
        least, most = (money_for(self._study.prices, each, fees) for each in (low, high))
        money = None if least is None or most is None else Range(low=least, high=most)
        return Cost(flops=flops, device_hours=Range(low=low, high=high), money=money, judge_money=fees)

    def basis(self, arms: Iterable[Arm]) -> str:
        """Say what the hours of these arms rest on."""
        return f"Hours rest on {', and on '.join(dict.fromkeys(self._speeds(arm).basis for arm in arms))}."

    def _speeds(self, arm: Arm) -> _Speeds:
        if (model := (arm.model.fingerprint, arm.driver)) not in self._by_model:
            trained = [each for each in self._trained if each.driver == arm.driver]
            if own := [each for each in trained if each.model.fingerprint == arm.model.fingerprint]:
                self._by_model[model] = self._measured(own, _LEAST_DOUBT, "the speed that this store has measured")
            elif trained:
                size = min((each.model.parameters for each in trained), key=lambda n: abs(n - arm.model.parameters))
                nearest = [each for each in trained if each.model.parameters == size]
                basis = "another model's measured speed, give or take a factor of 2"
                self._by_model[model] = self._measured(nearest, _DOUBT_FOR_ANOTHER_MODEL, basis)
            else:
                self._by_model[model] = self._stated
        return self._by_model[model]

    def _measured(self, arms: list[Arm], doubt: float, basis: str) -> _Speeds:
        arms = arms[:: -(-len(arms) // _ARMS_MEASURED)]
        steps = [b.ledger - a.ledger for arm in arms for a, b in pairwise(self._lines[arm.id])]
        scored = [
            evaluation.ledger
            for arm in arms
            for _, evaluation in measurements(self._store, arm, arm.suites[0], self._lines[arm.id][-3:])
        ]
        return _Speeds(_hours_a_flop(steps, doubt), _hours_a_flop(scored or steps, doubt), basis)

    @cached_property
    def _stated(self) -> _Speeds:
        prices = self._study.prices
        if speed := prices.training_flops_per_second:
            training, sampling = (1 / (3600 * each) for each in (speed, prices.serving_flops_per_second or speed))
            ranges = [(each / _LEAST_DOUBT, each * _LEAST_DOUBT) for each in (training, sampling)]
            return _Speeds(ranges[0], ranges[1], "the speeds in prices")
        hardware = self._study.hardware
        # Whoever pays by the hour is planning for GPUs, even on a laptop.
        is_gpu = hardware.device != "cpu" and (
            prices.gpu_hour or hardware.device == "gpu" or Device.expected(hardware).is_gpu
        )
        peak = prices.peak_flops_per_second or (_GPU_PEAK if is_gpu else _CPU_PEAK)
        device = "" if prices.peak_flops_per_second else ", an H100's peak" if is_gpu else ", a CPU's peak"
        least, most = min(prices.utilisation), max(prices.utilisation)
        hours = (1 / (3600 * most * peak), 1 / (3600 * least * peak))
        return _Speeds(hours, hours, f"an assumed {least:.0%} to {most:.0%} of {compact(peak)} FLOPs a second{device}")


def _hours_a_flop(ledgers: Sequence[Ledger], doubt: float) -> tuple[float, float]:
    """Span the speeds at which most of the work was done, and at least a factor of `doubt` around their mean."""
    flops, hours = np.array([(each.flops, each.device_hours) for each in ledgers], dtype=float).T
    low, high = np.quantile(hours / flops, [0.1, 0.9], weights=flops, method="inverted_cdf")
    mean = hours.sum() / flops.sum()
    return float(min(low, mean / doubt)), float(max(high, mean * doubt))
