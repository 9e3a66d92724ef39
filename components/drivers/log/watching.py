"""What a watch stores: a forecast at each doubling, and each alert once.

Both are named by the points that they were made from. They therefore stay with a run that is resumed later on, and
are left behind by one that starts again.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from rlscale.components.core.hashing import content_id
from rlscale.components.drivers.log.driver import LogDriver
from rlscale.components.scaling.advice import Advice, AlertKind
from rlscale.components.scaling.backtest import last_tenth
from rlscale.components.scaling.curve import MIN_POINTS, Curve
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.stored_forecast import CheckedForecast, StoredForecast, make_forecast
from rlscale.components.storage.events import Event


class Alert(Event):
    """An event of a watch, with the place in the run at which it was raised."""

    compute: float
    points: int
    run: str
    """This identifies the points that the alert was raised on."""
    target: float | None


def check_forecasts(log: LogDriver, related: Sequence[RelatedRun]) -> list[CheckedForecast]:
    """Store the forecast of the latest doubling, and check each that was stored before it came due.

    A forecast is due at the next doubling, and is set beside the mean of the last tenth of the run up to there.
    """
    curve = log.curve()
    checked: list[CheckedForecast | None] = []
    ends = list(_doublings(curve))
    for end, due in zip(ends, [*ends[1:], None], strict=False):
        key, start = f"{log.folder}/forecasts/{_name_of(curve, end + 1)}.json", curve.compute[end]
        stored = log.store.find(key, StoredForecast)
        if due is None:
            stored = stored or log.store.create(key, make_forecast(curve.up_to(start), related, end + 1))
            checked.append(stored.check(2 * start, None))
        elif stored:
            checked.append(stored.check(*last_tenth(curve.up_to(curve.compute[due]))))
    return [each for each in checked if each]


def stored_alerts(log: LogDriver) -> list[Alert]:
    """Return the alerts that were raised on the run's present points, oldest first."""
    curve, folder = log.curve(), f"{log.folder}/alerts"
    found = filter(None, (log.store.find(f"{folder}/{name}", Alert) for name in log.store.backend.children(folder)))
    own = (each for each in found if each.points <= len(curve) and each.run == _name_of(curve, each.points))
    return sorted(own, key=lambda each: each.points)


def raise_alerts(log: LogDriver, advice: Advice, target: float | None) -> list[AlertKind]:
    """Store those of the advice's alerts that this run has not had before, and return their kinds."""
    curve = log.curve()
    new: list[AlertKind] = []
    had = {(each.kind, each.target) for each in stored_alerts(log)}
    run = _name_of(curve, len(curve))
    for kind, message in advice.alerts.items():
        about = target if kind.startswith("target") else None
        if (kind, about) in had:
            continue
        alert = Alert(
            id=content_id([log.folder, run, kind, about]),
            kind=kind,
            message=message,
            details={"compute": log.run.last_compute},
            compute=log.run.last_compute,
            points=len(curve),
            run=run,
            target=about,
        )
        log.store.create(f"{log.folder}/alerts/{alert.id}.json", alert)
        new.append(kind)
    return new


def _doublings(curve: Curve) -> Iterator[int]:
    """Yield the first point that allows a forecast, and then each first point with twice the compute of the last."""
    index = MIN_POINTS - 1
    while index < len(curve):
        yield index
        index = int(np.searchsorted(curve.compute, 2 * curve.compute[index]))


def _name_of(curve: Curve, points: int) -> str:
    # The last score is left out, since more rows of the same step may yet be averaged into it.
    return content_id([curve.compute[:points].tolist(), curve.score[: points - 1].tolist()])
