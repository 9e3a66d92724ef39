"""Learning how wide intervals need be from how far forecasts of the user's own runs have missed.

Each lab's runs are taken to miss by their own multiple of the usual amount, of which every miss is evidence.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy.special import stdtr, stdtrit

from rlscale.components.core.units import count_of
from rlscale.components.scaling.estimate import TAILS, Estimate

FREEDOM = 4
"""A miss follows Student's t with this many degrees of freedom."""
T_TAIL = float(stdtrit(FREEDOM, TAILS[1]))
_MULTIPLES = np.geomspace(0.15, 4, 60)
# The chance that a miss stays under each factor, given each multiple.
_CHANCE_UNDER = stdtr(FREEDOM, T_TAIL * _MULTIPLES[:, None] / _MULTIPLES)
_LEAST_SIDE = 1e-3


class LearnedWidth(BaseModel):
    factor: float = 1.0
    """Intervals are this many times as wide as without the cases, but for the noise in the run's present level."""
    cases: int = 0
    """The number of forecasts, of this run and of related ones, whose misses it was learned from."""

    def __str__(self) -> str:
        cases = count_of(self.cases, "checked forecast")
        return f"Judging by {cases} of your own runs, intervals are {self.factor:.2f} times their usual width."


def size_of_miss(forecast: Estimate, score: float) -> float:
    """Measure a miss against the side of the interval that it is on, so that 1 lies at the interval's end."""
    side = forecast.high - forecast.score if score > forecast.score else forecast.score - forecast.low
    return abs(score - forecast.score) / max(side, _LEAST_SIDE)


def factor_for(sizes: Sequence[float], spread: float) -> float:
    """Return the factor on the usual intervals that makes the next one hold nine times in ten, after these misses.

    Before any miss is seen, the logarithm of the lab's multiple has the standard deviation `spread`.
    """
    if not sizes:
        return 1.0
    t = T_TAIL * np.array(sizes)[:, None] / _MULTIPLES
    log_likelihood = np.sum(-(FREEDOM + 1) / 2 * np.log1p(t**2 / FREEDOM) - np.log(_MULTIPLES), axis=0)
    log_posterior = log_likelihood - (np.log(_MULTIPLES) / spread) ** 2 / 2
    posterior = np.exp(log_posterior - log_posterior.max())
    return float(np.interp(TAILS[1], _CHANCE_UNDER @ posterior / posterior.sum(), _MULTIPLES))
