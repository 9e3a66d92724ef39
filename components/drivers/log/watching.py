"""What a watch stores: a forecast at each doubling, and each alert once.

Both are named by the points that they were made from. They therefore stay with a run that is resumed later on, and
are left behind by one that starts again.
"""

import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from pydantic import BaseModel

from rlscale.components.core.hashing import content_id
from rlscale.components.core.records import Record
from rlscale.components.scaling.advice import AlertKind
from rlscale.components.scaling.backtest import last_tenth
from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.estimate import Estimate, interpolate
from rlscale.components.scaling.fit import Fit
from rlscale.components.scaling.forecast import METHOD, Forecaster
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.trend import Trend
from rlscale.components.storage.store import Store

_REACHES = 2 ** (np.arange(8 * 10 + 1) / 8)


class ForecastOfALog(Record):
    time: float
    method: str
    related: list[str]
    compute: list[float]
    scores: list[Estimate]


class CheckedForecast(BaseModel):
    from_compute: float
    compute: float
    """Twice `from_compute` until it has come due, and then the mean compute of the points in `score`."""
    forecast: Estimate
    score: float | None
    """Once it has come due, the mean of the last tenth of the run up to there."""
    forecast_held: bool | None


class Alert(Record):
    id: str
    kind: AlertKind
    message: str
    compute: float
    points: int
    run: str
    """This identifies the points that the alert was raised on."""
    target: float | None
    is_sent: bool = False
    """Whether a Prefect server has been told."""


class Watch(Fit):
    forecasts: list[CheckedForecast]
    alerts: list[Alert]
    """All that this run has had."""
    new_alerts: list[AlertKind]


class WatchRecords:
    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def forecasts(self, curve: Curve, related: Sequence[RelatedRun]) -> list[CheckedForecast]:
        """Store the forecast of the latest doubling, and return all that were stored before they came due."""
        ends, checked = list(_doublings(curve)), []
        for end, due in zip(ends, [*ends[1:], None], strict=False):
            key, start = f"{self._prefix}/forecasts/{_name_of(curve, end + 1)}.json", curve.compute[end]
            stored = self._store.find(key, ForecastOfALog)
            if stored is None and due is None:
                stored = self._store.create(key, _forecast(curve.up_to(start), related))
            compute, score = (2 * start, None) if due is None else last_tenth(curve.up_to(curve.compute[due]))
            if stored and (level := interpolate(compute, stored.compute, stored.scores)):
                held = None if score is None else level.low <= score <= level.high
                checked.append(
                    CheckedForecast(
                        from_compute=start, compute=compute, forecast=level, score=score, forecast_held=held
                    )
                )
        return checked

    def alerts(self, curve: Curve) -> list[Alert]:
        folder = f"{self._prefix}/alerts"
        found = filter(None, (self._store.find(f"{folder}/{n}", Alert) for n in self._store.backend.children(folder)))
        own = (each for each in found if each.points <= len(curve) and each.run == _name_of(curve, each.points))
        return sorted(own, key=lambda each: each.points)

    def raise_alerts(self, curve: Curve, holding: Mapping[AlertKind, str], target: float | None) -> list[AlertKind]:
        """Store the alerts that this run has not had before, and return their kinds."""
        had, run, new = {(each.kind, each.target) for each in self.alerts(curve)}, _name_of(curve, len(curve)), []
        for kind, message in holding.items():
            if (kind, own := target if kind.startswith("target") else None) not in had:
                name, where = content_id([self._prefix, run, kind, own]), curve.compute[-1]
                alert = Alert(
                    id=name, kind=kind, message=message, compute=where, points=len(curve), run=run, target=own
                )
                self._store.create(self._key(alert), alert)
                new.append(kind)
        return new

    def mark_sent(self, alert: Alert) -> Alert:
        return self._store.update(self._key(alert), Alert, lambda _: alert.model_copy(update={"is_sent": True}))

    def _key(self, alert: Alert) -> str:
        return f"{self._prefix}/alerts/{alert.id}.json"


def _doublings(curve: Curve) -> Iterator[int]:
    """Yield the first point that allows a forecast, and then each first point with twice the compute of the last."""
    index = MIN_POINTS - 1
    while index < len(curve):
        yield index
        index = int(np.searchsorted(curve.compute, 2 * curve.compute[index]))


def _name_of(curve: Curve, points: int) -> str:
    # The last score is left out, since more rows of the same step may yet be averaged into it.
    return content_id([curve.compute[:points].tolist(), curve.score[: points - 1].tolist()])


def _forecast(curve: Curve, related: Sequence[RelatedRun]) -> ForecastOfALog:
    forecaster, ahead = Forecaster(Trend(curve), related), curve.compute[-1] * _REACHES
    names = [run.name for run in forecaster.related]
    return ForecastOfALog(
        time=time.time(), method=METHOD, related=names, compute=ahead.tolist(), scores=forecaster.predict(ahead)
    )
