"""Forecasts from refits of the sigmoid to simulated repeats of a curve."""

import numpy as np

from rlscale.components.evaluation.scores import TAILS, Estimate
from rlscale.components.scaling.sigmoid import Floats, fit_sigmoid

METHOD = "sigmoid-bootstrap-1"
MIN_POINTS = 6
_REFITS = 100
_WIDEST_IDENTIFIED_CEILING = 0.1


class Forecaster:
    def __init__(self, compute: Floats, score: Floats, sampling_error: Floats) -> None:
        self.sigmoid = fit_sigmoid(compute, score)
        fitted = self.sigmoid(compute)
        residual = np.sqrt(np.sum((score - fitted) ** 2) / (len(score) - 4))
        self._noise = max(float(residual), float(sampling_error[-1]))
        repeats = fitted + self._noise * np.random.default_rng(0).standard_normal((_REFITS, len(score)))
        self._refits = [fit_sigmoid(compute, repeat) for repeat in repeats]

    def predict(self, compute: Floats, *, measured: bool) -> list[Estimate]:
        """The run's level, or with `measured` the score that one evaluation would give."""
        draws = np.array([refit(compute) for refit in self._refits])
        if measured:
            draws += self._noise * np.random.default_rng(1).standard_normal((_REFITS, 1))
        return [_summary(column) for column in draws.T]

    @property
    def ceiling(self) -> Estimate | None:
        """None while the data do not pin it down."""
        ceiling = _summary(np.array([refit.ceiling for refit in self._refits]))
        return ceiling if ceiling.high - ceiling.low <= _WIDEST_IDENTIFIED_CEILING else None


def _summary(draws: Floats) -> Estimate:
    score, low, high = np.quantile(np.clip(draws, 0, 1), [0.5, *TAILS])
    return Estimate(score=score, low=low, high=high)
