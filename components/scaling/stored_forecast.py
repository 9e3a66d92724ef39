"""A forecast that is stored before what it predicts, and its check once that has come due. None is ever rewritten."""

import time
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.records import Record
from rlscale.components.scaling.curve import Curve, bin_curve
from rlscale.components.scaling.estimate import Estimate, interpolate
from rlscale.components.scaling.forecast import METHOD, Forecaster
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.trend import Trend

# Eight to a doubling, up to a million times the compute.
_REACHES = 2 ** (np.arange(8 * 20 + 1) / 8)
_MOST_POINTS_OF_AN_INPUT = 500


class InputCurve(Record):
    """A curve as a forecast saw it. A long one is averaged in bins."""

    name: str = ""
    compute: list[float] = []
    scores: list[float] = []
    errors: list[float] = []
    """The scores' sampling errors, where they are known."""


class CheckedForecast(BaseModel):
    from_compute: float
    compute: float
    forecast: Estimate
    score: float | None
    """What was measured at `compute`, once it has come due."""
    forecast_held: bool | None


class StoredForecast(Record):
    time: float
    method: str
    from_step: int
    """The step of the last point. A log's points are counted in its place."""
    own: InputCurve
    related: list[InputCurve]
    """These are lined up with the run's own compute."""
    compute: list[float]
    scores: list[Estimate]
    """The score that should be measured at each of `compute`."""

    def at(self, compute: float) -> Estimate | None:
        return interpolate(compute, self.compute, self.scores)

    def check(self, compute: float, score: float | None) -> CheckedForecast | None:
        """Set the forecast at a compute beside the score there, if any. Beyond the forecast's reach there is none."""
        if (level := self.at(compute)) is None:
            return None
        held = None if score is None else level.low <= score <= level.high
        return CheckedForecast(
            from_compute=self.compute[0], compute=compute, forecast=level, score=score, forecast_held=held
        )


def make_forecast(curve: Curve, related: Sequence[RelatedRun], from_step: int) -> StoredForecast:
    """Forecast a curve from its last point on."""
    forecaster = Forecaster(Trend(curve), related)
    ahead = curve.compute[-1] * _REACHES
    return StoredForecast(
        time=time.time(),
        method=METHOD,
        from_step=from_step,
        own=_as_input(curve),
        related=[_as_input(run.curve, run.name) for run in forecaster.related],
        compute=ahead.tolist(),
        scores=forecaster.predict(ahead),
    )


def _as_input(curve: Curve, name: str = "") -> InputCurve:
    bins = bin_curve(curve, _MOST_POINTS_OF_AN_INPUT)
    errors = [] if curve.sampling_error is None else bins.mean(curve.sampling_error).tolist()
    return InputCurve(name=name, compute=bins.mean(curve.compute).tolist(), scores=bins.score.tolist(), errors=errors)
