"""Turning FLOPs into time: at speeds that a store or a log has measured, at stated ones, or by the model of time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rlscale.components.budget.prices import OVERHEAD_KEY, Cost, Overhead, Range, money_for
from rlscale.components.budget.step_time import DOUBT, SMALLEST_PUBLISHED_STEP, Batch, Machine
from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError
from rlscale.components.core.ledger import Ledger, answer_length, forward_passes, sampling_cost, step_cost
from rlscale.components.core.settings.gpus import GPUS
from rlscale.components.core.settings.schema import Study
from rlscale.components.core.stages import mean_prompt
from rlscale.components.core.units import compact
from rlscale.components.evaluation.measurements import measurements
from rlscale.components.storage.history import Checkpoint
from rlscale.components.storage.store import Store
from rlscale.components.training.memory import expected_gpu

# A round figure for a laptop.
_CPU_PEAK = 2e11
_LEAST_DOUBT, _DOUBT_FOR_ANOTHER_MODEL = 1.15, 2.0
_ARMS_MEASURED = 16
# Ratios of a log's tokens a step to the study's. Much of a step's time does not grow with its tokens.
_MOST_FOR_LIKE_STEPS, _MOST_UNLIKE_STEPS = 1.25, 3


@dataclass(frozen=True)
class Flops:
    """An arm's work, on the devices of one tier."""

    arm: Arm
    tier: int
    training: float
    sampling: float
    hours_to_start: float = 0.0
    checkpoints: float = 0.0


@dataclass(frozen=True)
class LoggedSpeed:
    """How fast the user's own trainer ran one of the study's models."""

    log: str
    model: str
    devices: int
    seconds_a_step: float
    tokens_a_step: float | None
    """If the log has none, its steps are taken for those of the model's first recipe."""


@dataclass(frozen=True)
class _Speeds:
    """The least and the most device-hours that a FLOP takes."""

    training: tuple[float, float]
    sampling: tuple[float, float]
    basis: str


class Throughput:
    def __init__(
        self,
        store: Store,
        study: Study,
        lines: Mapping[str, Sequence[Checkpoint]],
        arms: list[Arm],
        logged: LoggedSpeed | None = None,
    ) -> None:
        self._store, self._study, self._lines, self._arms, self._logged = store, study, lines, arms, logged
        self._trained = [arm for arm in arms if len(lines[arm.id]) > 1]
        self._gpu = expected_gpu(study.hardware)
        self._from_store: dict[tuple[str, str], _Speeds | None] = {}
        self._beforehand: dict[tuple[str, int], _Speeds] = {}
        # Loading, saving and fitting come with each checkpoint, however many steps lie between two.
        overhead = store.find(OVERHEAD_KEY, Overhead) or Overhead()
        checkpoints = {each.id for arm in self._trained for each in lines[arm.id]}
        self._hours_a_checkpoint = overhead.device_hours / len(checkpoints) if checkpoints else 0.0

    def cost(self, work: Iterable[Flops], fees: float = 0.0) -> Cost:
        flops, hours, hardware = 0.0, np.zeros(2), self._study.hardware
        days_by_arm: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for each in work:
            speeds = self._speeds(each.arm, each.tier)
            # A command's ledger leaves out its starts, which the caller counts one by one.
            overhead = 0.0 if each.arm.recipe.command else each.checkpoints * self._hours_a_checkpoint
            working = each.training * np.array(speeds.training) + each.sampling * np.array(speeds.sampling)
            own = each.hours_to_start + overhead + working
            flops += each.training + each.sampling
            hours += own
            days_by_arm[each.arm.id] += own / hardware.devices_at(each.tier) / 24
        by_arm = np.array([np.zeros(2), *days_by_arm.values()])
        days = np.maximum(by_arm.sum(axis=0) / hardware.parallel_arms, by_arm.max(axis=0))
        least, most = (money_for(self._study.prices, each, fees) for each in hours)
        return Cost(
            flops=flops,
            device_hours=Range(low=hours[0], high=hours[1]),
            days=Range(low=days[0], high=days[1]),
            money=None if least is None or most is None else Range(low=least, high=most),
            judge_money=fees,
        )

    def basis(self, arms: Iterable[Arm]) -> str:
        """Say what the hours of these arms rest on."""
        return f"Hours rest on {', and on '.join(dict.fromkeys(self._speeds(arm, 1).basis for arm in arms))}."

    def _speeds(self, arm: Arm, tier: int) -> _Speeds:
        if (model := (arm.model.fingerprint, arm.driver)) not in self._from_store:
            self._from_store[model] = self._in_store(arm)
        if measured := self._from_store[model]:
            return measured
        devices = self._study.hardware.devices_at(tier)
        if (key := (arm.name_without_seed, devices)) not in self._beforehand:
            self._beforehand[key] = self._from_log(arm, devices) if self._logged else self._stated(arm, devices)
        return self._beforehand[key]

    def _in_store(self, arm: Arm) -> _Speeds | None:
        trained = [each for each in self._trained if each.driver == arm.driver]
        if own := [each for each in trained if each.model.fingerprint == arm.model.fingerprint]:
            return self._measured(own, _LEAST_DOUBT, "the speed that this store has measured")
        if not trained or self._logged:
            return None
        size = min((each.model.parameters for each in trained), key=lambda n: abs(n - arm.model.parameters))
        nearest = [each for each in trained if each.model.parameters == size]
        basis = "another model's measured speed, give or take a factor of 2"
        return self._measured(nearest, _DOUBT_FOR_ANOTHER_MODEL, basis)

    def _measured(self, arms: list[Arm], doubt: float, basis: str) -> _Speeds:
        arms = arms[:: -(-len(arms) // _ARMS_MEASURED)]
        lines = [self._lines[arm.id] for arm in arms]
        # The first steps are the least like those to come.
        steps = [b.ledger - a.ledger for line in lines for a, b in pairwise(line) if 2 * b.step > line[-1].step]
        scored = [
            evaluation.ledger
            for arm in arms
            for _, evaluation in measurements(self._store, arm, arm.suites[0], self._lines[arm.id][-2:])
        ]
        return _Speeds(_hours_a_flop(steps, doubt), _hours_a_flop(scored or steps, doubt), basis)

    def _stated(self, arm: Arm, devices: int) -> _Speeds:
        prices = self._study.prices
        if speed := prices.training_flops_per_second:
            training, sampling = (1 / (3600 * each) for each in (speed, prices.serving_flops_per_second or speed))
            return _Speeds(_around(training, _LEAST_DOUBT), _around(sampling, _LEAST_DOUBT), "the speeds in prices")
        if self._gpu and not prices.has_own_peak:
            return self._modelled(arm, devices)
        peak = prices.peak_flops_per_second or (GPUS[self._gpu].flops_a_second if self._gpu else _CPU_PEAK)
        device = "" if prices.peak_flops_per_second else f", the peak of one {self._gpu or 'CPU'}"
        least, most = min(prices.utilisation), max(prices.utilisation)
        hours = (1 / (3600 * most * peak), 1 / (3600 * least * peak))
        return _Speeds(hours, hours, f"an assumed {least:.0%} to {most:.0%} of {compact(peak)} FLOPs a second{device}")

    def _modelled(self, arm: Arm, devices: int) -> _Speeds:
        """Price an arm's first stage and its main suite by the model of time."""
        assert self._gpu
        recipe, suite, machine = arm.recipe.after([]), arm.suites[0], Machine(arm.model, GPUS[self._gpu], devices)
        batch, flops = self._step_of(arm)
        step = (batch, sum(forward_passes(recipe).values()))
        is_stale = recipe.staleness > 0
        least = machine.least_step_seconds(*step, is_stale=is_stale)
        most = DOUBT * machine.step_seconds(*step, is_stale=is_stale)

        prompt = math.ceil(suite.problems.mean_prompt)
        answer = answer_length(suite.max_new_tokens, self._study.prices.answer_tokens)
        scoring = machine.sampling_seconds(
            Batch(suite.problems.count * suite.samples, prompt, answer, suite.max_new_tokens)
        )
        scoring_flops = (
            suite.problems.count * sampling_cost(arm.model.shape, [(prompt, [answer] * suite.samples)]).flops
        )

        basis = f"published runs of verl and NeMo RL, scaled to the {self._gpu}"
        if batch.tokens < SMALLEST_PUBLISHED_STEP:
            basis += ", with a wider range for steps that are smaller than any of theirs"
        else:
            basis += ", of which four in five fell within such a range"
        hours = devices / 3600
        return _Speeds((hours * least / flops, hours * most / flops), _around(hours * scoring / scoring_flops), basis)

    def _from_log(self, arm: Arm, devices: int) -> _Speeds:
        """Scale what would be assumed by how far that is from the log. Only a run like the log's is sure of it."""
        assert self._logged
        logged = self._logged
        alike = next(each for each in self._arms if each.model_name == logged.model)
        batch, flops = self._step_of(alike)
        steps = (logged.tokens_a_step or batch.tokens) / batch.tokens
        unlikeness = max(steps, 1 / steps)
        if unlikeness > _MOST_UNLIKE_STEPS:
            raise UserError(
                f"A step in {logged.log} has {compact(steps * batch.tokens)} tokens, and one of {alike.name} will have "
                f"about {compact(batch.tokens)}, so its speed says little. Give a log with steps of about that size."
            )
        hours_a_flop = logged.devices * logged.seconds_a_step / 3600 / (steps * flops)
        reference, own = self._stated(alike, logged.devices), self._stated(arm, devices)
        factor = hours_a_flop / _middle(reference.training)
        is_alike = (arm.model_name, self._step_of(arm), devices) == (alike.model_name, (batch, flops), logged.devices)
        if is_alike and unlikeness <= _MOST_FOR_LIKE_STEPS:
            doubt, basis = _LEAST_DOUBT, f"the speed in {logged.log}"
        else:
            doubt, basis = DOUBT, f"the speed in {logged.log}, scaled to other models, batches or numbers of devices"
        return _Speeds(_around(factor * _middle(own.training), doubt), _around(factor * _middle(own.sampling)), basis)

    def _step_of(self, arm: Arm) -> tuple[Batch, float]:
        """Describe a step of an arm's first stage, and count its FLOPs."""
        recipe = arm.recipe.after([])
        prompt, answer = (
            mean_prompt(arm, recipe),
            answer_length(recipe.max_new_tokens, self._study.prices.answer_tokens),
        )
        group = step_cost(arm.model.shape, recipe, [(prompt, [answer] * recipe.samples_per_prompt)])
        batch = Batch(recipe.prompts_per_step * recipe.samples_per_prompt, prompt, answer, recipe.max_new_tokens)
        return batch, recipe.prompts_per_step * group.flops


def _around(middle: float, doubt: float = DOUBT) -> tuple[float, float]:
    return middle / doubt, middle * doubt


def _middle(ends: tuple[float, float]) -> float:
    return math.sqrt(ends[0] * ends[1])


def _hours_a_flop(ledgers: Sequence[Ledger], doubt: float) -> tuple[float, float]:
    """Span the speeds at which most of the work was done, and at least a factor of `doubt` around their mean."""
    flops, hours = np.array([(each.flops, each.device_hours) for each in ledgers], dtype=float).T
    low, high = np.quantile(hours / flops, [0.1, 0.9], weights=flops, method="inverted_cdf")
    mean = hours.sum() / flops.sum()
    return float(min(low, mean / doubt)), float(max(high, mean * doubt))
