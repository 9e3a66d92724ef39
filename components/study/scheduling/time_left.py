"""How far a run has come, and how long it has to go."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from rlscale.components.budget.account import Account
from rlscale.components.core.arm import Arm
from rlscale.components.core.units import duration
from rlscale.components.study.decisions import latest_decision, parked_arms
from rlscale.components.study.planning.costs import Costs
from rlscale.components.study.scheduling.runner import StudyRun

_FEWEST_FOR_TWO_RATES = 4


@dataclass(frozen=True)
class Reading:
    time: float
    done: tuple[float, float]
    """The FLOPs and the pieces of work so far."""
    left: tuple[float, float] | None
    """None for tiers in device-hours, until a step has been timed."""


def seconds_left(readings: Sequence[Reading], now: float) -> float | None:
    """Fit the time so far as so much a FLOP and so much a piece of work, and apply that to what is left.

    A large model's time goes on FLOPs, and a tiny one's on saving and starting each piece.
    """
    latest = readings[-1]
    if latest.left is None or latest.done[0] <= readings[0].done[0]:
        return None
    work, seconds = np.diff([each.done for each in readings], axis=0), np.diff([each.time for each in readings])
    totals = work.sum(axis=0)
    shares = nnls(work / totals, seconds)[0] if len(seconds) >= _FEWEST_FOR_TWO_RATES else np.array([1.0, 0.0])
    rates = shares / shares.sum() * seconds.sum() / totals
    return max(0.0, float(rates @ latest.left) - (now - latest.time))


class TimeLeft:
    """Follows a run through the store, which moves on at each checkpoint and each evaluation."""

    def __init__(self, run: StudyRun, max_tiers: int | None) -> None:
        self._run, self._started, self._account = run, time.monotonic(), Account(run.store, run.manifest)
        self._last_tier = len(run.study.tiers.ladder)
        if max_tiers:
            furthest_behind = min(map(Costs(run.store, run.manifest).tiers_finished, self._unparked()), default=0)
            self._last_tier = min(self._last_tier, furthest_behind + max_tiers)
        self._readings: list[Reading] = []
        self._work_done, self._share = 0, 0.0

    def estimate(self) -> tuple[float, str]:
        """Return the share of the run that is done, which never falls, and a sentence about it."""
        if self._work_done != self._run.work_done:
            self._work_done = self._run.work_done
            # The first comes after one piece of work, so that loading the model does not count against the speed.
            self._readings.append(self._read())
        now, left = time.monotonic(), None
        if self._readings and self._run.steps_trained:
            left = seconds_left(self._readings, now)
        if left is None:
            return self._share, "The time left will be known once a checkpoint has been trained."
        hardware, hours = self._run.study.hardware, self._run.device_hours_left
        left = min(left, 3600 * hours / (min(hardware.ranks) + hardware.vllm.gpus))
        self._share = max(self._share, min(0.99, (now - self._started) / (now - self._started + left)))
        if left < 1:
            return self._share, "This is taking longer than estimated. The next checkpoint will give a new estimate."
        # A budget may park arms that are counted here.
        caveat = ", or less if arms are parked" if self._run.study.budget else ""
        return self._share, f"About {duration(left)} left{caveat}."

    def _read(self) -> Reading:
        study, at, costs = self._run.study, time.monotonic(), Costs(self._run.store, self._run.manifest)
        work = costs.work_left(self._unparked(), self._last_tier, with_decay=self._last_tier == len(study.tiers.ladder))
        cost, done = costs.of(work), (self._account.read_store().flops, self._work_done)
        pieces = sum(each.checkpoints * (1 + len(each.arm.suites)) for each in work)
        share = 1.0
        if study.budget and cost.flops:
            affordable = max(0.0, self._account.left)
            share = min(1.0, affordable / cost.in_unit(study.budget.unit))
        return Reading(at, done, (share * cost.flops, share * pieces) if all(each.is_known for each in work) else None)

    def _unparked(self) -> list[Arm]:
        parked = parked_arms(latest_decision(self._run.store)) if self._run.study.budget else set()
        return [arm for arm in self._run.manifest.arms if arm.id not in parked]
