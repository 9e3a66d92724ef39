"""The function that follows a run's log while it is written."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from rlscale.api.logs import Relatives, address_of, as_fraction, fit_series, read_table
from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.text_files import EmptyFile
from rlscale.components.drivers.log.driver import LOGS_STORE, LogDriver
from rlscale.components.drivers.log.watching import (
    Alert,
    GrowingLog,
    check_forecasts,
    raise_alerts,
    stored_alerts,
    with_misses,
)
from rlscale.components.scaling.advice import Advice, AlertKind
from rlscale.components.scaling.fit import Fit
from rlscale.components.scaling.forecast import CheckedForecast
from rlscale.components.scaling.logs.series import Selection, Series
from rlscale.components.scaling.logs.table import NoValuesYet
from rlscale.components.storage.events import mark_sent, unsent
from rlscale.components.storage.store import open_store
from rlscale.components.system.home import prefect_address, prepare_for_prefect

# A large log or a remote one is read less often.
_PAUSE_FOR_A_SECOND_OF_READING = 5


class Watch(Fit):
    forecasts: list[CheckedForecast]
    alerts: list[Alert]
    """All that this run has had."""
    new_alerts: list[AlertKind]


def watch(
    file: str | Path,
    *,
    x: str | None = None,
    y: str | None = None,
    where: Sequence[str] = (),
    score_range: tuple[float, float] | None = None,
    pattern: str | None = None,
    encoding: str | None = None,
    at: Sequence[float] = (),
    target: float | None = None,
    related: Sequence[str | Path] = (),
    task: str | None = None,
    imported: bool = True,
    once: bool = False,
    exit_code: bool = False,
    every_seconds: float = 2.0,
    on_update: Callable[[Watch | str], object] | None = None,
) -> Watch:
    """Follow a growing log until Ctrl-C: forecast it, check the forecasts, and report a collapse or a plateau.

    Args:
        file: A log, a run's folder, runs:/ID for an MLflow run, or wandb:ENTITY/PROJECT/RUN.
        at: A compute to forecast at. A target must be reached by the largest.
        target: The score that the run should reach: a fraction, or with a range in the log's own units.
        related: Logs, or folders of logs, of runs on the same task that went further. imported:NAME is one
            that has been imported.
        once: Look once and end, as cron needs.
        exit_code: End as soon as the advice is to stop. The command then exits with 3.
        every_seconds: The pause between two looks.
        on_update: This is called with each new result, and with the reason while there is nothing to read.
    """
    if not 0 < every_seconds <= 86_400:
        raise UserError("--every is the pause between two looks, from above 0 to 86400 seconds.")
    if not isinstance(file, str | PathLike):
        raise UserError("Only a path or an address can be watched. For values that are in memory, use `fit`.")
    selection = Selection(x, y, where, score_range, pattern=pattern, encoding=encoding)
    source = address_of(file)
    relatives = Relatives(source, related, selection, task=task, imported=imported)
    watcher = _Watcher(source, selection, relatives, at, as_fraction(target, score_range))
    result: Watch | None = None
    shown: Watch | str | None = None
    try:
        while True:
            update = watcher.look(may_wait=not once)
            if isinstance(update, Watch):
                result = update
            if on_update and update != shown:
                shown = update
                on_update(update)
            if result and (once or (exit_code and result.advice.action == "stop")):
                return result
            time.sleep(max(every_seconds, min(60, _PAUSE_FOR_A_SECOND_OF_READING * watcher.seconds_reading)))
    except KeyboardInterrupt:
        if result is None:
            raise
        return result


class _Watcher:
    def __init__(
        self, source: str, selection: Selection, relatives: Relatives, at: Sequence[float], goal: float | None
    ) -> None:
        self._source, self._units = source, selection.units
        self._relatives, self._at, self._goal = relatives, at, goal
        chosen = [selection.x, selection.y, list(selection.where), selection.pattern]
        watch_id = content_id([source, chosen, [float(each) for each in selection.score_range or (0, 1)]])
        self._file = GrowingLog(source, selection, read_table)
        self._log = LogDriver(open_store(None, LOGS_STORE, writable=True), f"watches/{watch_id}", self._file.read)
        self.seconds_reading = 0.0
        self._last: tuple[object, Watch] | None = None

    def look(self, *, may_wait: bool) -> Watch | str:
        """Return the run's present state, or why there is none yet."""
        started, fault = time.monotonic(), None
        try:
            self._log.advance()
        except (UserError, OSError) as error:
            fault = error
        self.seconds_reading = time.monotonic() - started
        curve = self._log.curve()
        if fault and len(curve) == 0:
            if may_wait and isinstance(fault, EmptyFile | NoValuesYet | FileNotFoundError):
                return f"Waiting for the first values. {fault}"
            raise fault
        state = self._log.run.y, curve.compute.tobytes(), curve.score.tobytes(), fault is None
        if self._last is None or self._last[0] != state:
            self._last = state, self._judge(fault)
        return self._with_alerts_sent(self._last[1])

    def _judge(self, fault: Exception | None) -> Watch:
        log, series = self._log, self._file.series
        if fault or series is None:
            curve, note = replace(log.curve(), units=self._units), f"This is the run as it was last read. {fault}"
            series = Series(log.run.format, log.run.x, log.run.y, [curve], [note])
        series = replace(series, seeds=[with_misses(log, each) for each in series.seeds])
        fit = fit_series(series, self._relatives, self._at, self._goal)
        if fault:
            # The file may be empty because a new run has just begun, and that one must not be stopped.
            fit.advice = Advice(action="continue", reason="There is no advice until the log can be read again.")
        forecasts = check_forecasts(log, self._relatives.of(series, series.seeds))
        new_alerts = raise_alerts(log, fit.advice, self._goal)
        alerts = stored_alerts(log)
        fit.warnings += map(str, log.store.damage.values())
        return Watch(**dict(fit), forecasts=forecasts, new_alerts=new_alerts, alerts=alerts)

    def _with_alerts_sent(self, result: Watch) -> Watch:
        address, warnings = prefect_address(), result.warnings
        waiting = unsent(self._log.store, result.alerts) if result.alerts else []
        if address and waiting:
            try:
                self._send(address, waiting)
                waiting = []
            except Exception as error:
                # Only the type: the text of a connection error can hold a password.
                note = f"Prefect was not told of an alert ({type(error).__name__}). The next look tries again."
                warnings = [*warnings, note]
        alerts = [each.model_copy(update={"is_sent": each not in waiting}) for each in result.alerts]
        return result.model_copy(update={"alerts": alerts, "warnings": warnings})

    def _send(self, address: str, alerts: Sequence[Alert]) -> None:
        prepare_for_prefect()
        from rlscale.tasks.events import send_alert

        for alert in alerts:
            send_alert(address, self._log.id, self._source, alert)
            mark_sent(self._log.store, [alert])
