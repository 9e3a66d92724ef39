"""Putting a price on a log: from its seconds and devices, from its tokens, or for each unit of its compute."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlscale.components.core.errors import UserError
from rlscale.components.core.units import count_of, first_few
from rlscale.components.scaling.curve import mean_of_seeds
from rlscale.components.scaling.logs.costs import Spent
from rlscale.components.scaling.logs.names import words_of
from rlscale.components.scaling.logs.series import Series
from rlscale.components.scaling.measure import Cost, Measure, dollars

PerRun = float | Mapping[str, float] | Sequence[str] | None
"""One number for all runs, or numbers by the runs' names. A command line gives them as NUMBER or NAME=NUMBER."""

_LARGEST = 1e15
_MOST_NAMED = 8


@dataclass(frozen=True)
class Rates:
    """What the user has said of prices."""

    gpu_hour: PerRun = None
    devices: PerRun = None
    million_tokens: PerRun = None
    cost_per_unit: PerRun = None

    @property
    def are_given(self) -> bool:
        return any(_by_name(key, given) for key, given in vars(self).items())

    def costs(self, logs: Mapping[str, Series]) -> dict[str, Cost]:
        """Price each log, by its name. With no rates there are no costs."""
        if not self.are_given:
            return {}
        rates = {key: _for_each_run(key, given, list(logs)) for key, given in vars(self).items()}
        if rates["devices"] and not rates["gpu_hour"]:
            raise UserError("--devices needs the price of one for an hour, as in --gpu-hour 2.50.")
        return {
            name: _cost(name, series, {key: each[name] for key, each in rates.items() if name in each})
            for name, series in logs.items()
        }


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _by_name(key: str, given: PerRun) -> dict[str, float]:
    """Return a rate's numbers by the names that they were given for, with "" for all other runs."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        pairs: list[tuple[str, float | str]] = [(str(name), value) for name, value in given.items()]
    else:
        texts = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        pairs = [str(text).rpartition("=")[::2] for text in texts]
    numbers: dict[str, float] = {}
    for name, value in pairs:
        try:
            number = float(str(value).removeprefix("$"))
        except ValueError:
            number = math.nan
        if not 0 < number < _LARGEST:
            raise UserError(f"{_flag(key)} takes a number above 0, such as 2.5, or NAME=2.5 for one run; not {value}.")
        if numbers.setdefault(name, number) != number:
            whose = f"'{name}'" if name else "all runs"
            raise UserError(f"{_flag(key)} has two values for {whose}. Name each run's own, as in NAME={number:g}.")
    return numbers


def _for_each_run(key: str, given: PerRun, runs: Sequence[str]) -> dict[str, float]:
    """Give each run its rate. A name that is no run's own stands for all runs that have it in theirs."""
    numbers = _by_name(key, given)
    for name in numbers:
        if not any(name in run for run in runs):
            raise UserError(f"{_flag(key)} names '{name}', which no run has. They are: {first_few(runs, _MOST_NAMED)}.")
    found = {}
    for run in runs:
        parts = [name for name in numbers if name and name in run and name not in runs]
        matches = [run] if run in numbers else parts or [name for name in numbers if not name]
        if len({numbers[name] for name in matches}) > 1:
            raise UserError(f"{_flag(key)} gives {run} two values, as {' and '.join(matches)}. Name that run in full.")
        if matches:
            found[run] = numbers[matches[0]]
    return found


def _cost(name: str, series: Series, rates: Mapping[str, float]) -> Cost:
    ways = [_flag(key) for key in rates if key != "devices"]
    if not ways:
        raise UserError(f"{name} has no price, though other runs do. Give one for all runs, or {name}=NUMBER.")
    if len(ways) > 1:
        raise UserError(f"{name} is priced by both {ways[0]} and {ways[1]}. Give each run one of them.")
    if price := rates.get("cost_per_unit"):
        one = "A step" if Measure(series.x).is_steps else f"Each unit of '{series.x}'"
        return Cost.per_unit(price, f"{one} costs {dollars(price)}.")
    if price := rates.get("million_tokens"):
        if series.tokens is None:
            raise UserError(f"{name} has no count of tokens. Give the price of a step with --cost-per-unit.")
        basis = f"A million of the tokens in '{series.tokens[0].column}' cost {dollars(price)}."
        return _measured(name, series, series.tokens, price / 1e6, basis)
    price, devices = rates["gpu_hour"], rates.get("devices")
    if re.fullmatch("(gpu|device) hours", words_of(series.x)):
        if devices:
            raise UserError(f"'{series.x}' already counts all devices, so leave out --devices.")
        return Cost.per_unit(price, f"Each of the hours in '{series.x}' costs {dollars(price)}.")
    if series.seconds is None:
        raise UserError(
            f"{name} does not say how long it ran, so --gpu-hour cannot price it. "
            "Give the price of a step with --cost-per-unit: its hours, times the devices, times their price."
        )
    if devices is None:
        raise UserError(f"--gpu-hour needs the number of devices that {name} ran on, as in --devices 8.")
    held = count_of(int(devices), "device") if devices.is_integer() else f"{devices:g} devices"
    basis = f"The time in '{series.seconds[0].column}' is paid for on {held}, each at {dollars(price)} an hour."
    return _measured(name, series, series.seconds, price * devices / 3600, basis)


def _measured(name: str, series: Series, seeds: Sequence[Spent], price: float, basis: str) -> Cost:
    """Price the running totals of a log's seeds, as their mean, and add to its notes what was estimated."""
    compute = mean_of_seeds(series.seeds).compute
    money = price * np.mean([np.interp(compute, seed.compute, seed.totals) for seed in seeds], axis=0)
    estimated = [note for seed in seeds for note in seed.notes]
    trained = compute > 0
    cost = Cost(
        np.append(0, compute[trained]),
        np.append(0, money[trained]),
        (basis, "What is yet to come is priced like the last quarter of the run.", *estimated),
    )
    if not (trained.any() and cost.latest_rate > 0):
        raise UserError(f"{name} shows no use of time or tokens towards its end. Price it with --cost-per-unit.")
    return cost
