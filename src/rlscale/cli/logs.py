"""The commands that follow and keep other trainers' logs."""

import shlex
import signal
import sys
from typing import Any

from rlscale.api import importing, watching
from rlscale.api.watching import Watch
from rlscale.cli.command import command
from rlscale.cli.curves import show_fit
from rlscale.cli.output import Output
from rlscale.components.core.units import compact, count_of
from rlscale.components.scaling.logs.names import metric_of

_EXIT_CODE_FOR_STOP = 3


@command(watching.watch)
def watch(out: Output, **options: Any) -> int:
    shown: list[Watch] = []

    def show(update: Watch | str) -> None:
        if isinstance(update, str):
            print(update, file=sys.stderr, flush=True)
            return
        if out.is_terminal and not options["once"]:
            out.clear()
        # A file of output gets a whole page for each event, and otherwise one line.
        if out.is_terminal or not shown or _events(update) != _events(shown[0]):
            _show_watch(update, out)
        elif update.forecast:
            ahead = f"{update.in_log_units.forecast[0]} at {compact(update.forecast[0].compute)}"
            out.line(f"{update.x} {compact(update.last.compute)}: {update.in_log_units.last:.3f}; expect {ahead}.")
        shown[:] = [update]

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    result = watching.watch(**options, on_update=show)
    out.data(result.model_dump(mode="json"))
    return _EXIT_CODE_FOR_STOP if options["exit_code"] and result.advice.action == "stop" else 0


def _events(result: Watch) -> object:
    forecasts = [(each.from_compute, each.score is None) for each in result.forecasts]
    return forecasts, [each.id for each in result.alerts], result.advice.action, len(result.warnings)


def _show_watch(result: Watch, out: Output) -> None:
    show_fit(result, out)
    units, rows = result.score_range, []
    for each in result.forecasts:
        measured = "not due yet" if each.score is None else f"{units.of(each.score):.3f}"
        held = {True: "yes", False: "no", None: ""}[each.forecast_held]
        forecast = str(units.estimate(each.forecast))
        rows.append([compact(each.from_compute), compact(each.compute), forecast, measured, held])
    if rows:
        out.line()
        out.table([f"Stored at {result.x}", "For", "Forecast (90%)", "Measured", "Inside"], rows)
    for alert in result.alerts:
        # A terminal is drawn afresh each time, so an alert would otherwise be gone before it was read.
        if alert.kind in result.new_alerts or out.is_terminal:
            out.line(f"Alert at {result.x} {compact(alert.compute)}: {alert.message}", "bold red")


@command(importing.import_logs)
def import_logs(out: Output, **options: Any) -> int:
    result = importing.import_logs(**options)
    out.data(result.model_dump(mode="json"))
    rows = []
    for run in result.runs:
        up_to = f"{compact(run.last.compute)} ({run.x})"
        rows.append([run.name, metric_of(run.y), f"{run.points:,}", up_to, str(len(run.settings)), run.status])
    out.table(["Run", "Score", "Points", "Up to", "Settings", ""], rows)
    added = sum(run.status == "added" for run in result.runs)
    out.line(f"Added {count_of(added, 'run')}.")
    if task := options["task"]:
        out.line(f"Forecasts with --task {shlex.quote(task)} learn from these runs.")
    elif not all(run.task for run in result.runs):
        out.line("For forecasts to learn from these runs, import them with --task NAME.")
    out.warnings(result.warnings)
    if result.mlflow_url:
        out.line(f"MLflow: {result.mlflow_url} (`rlscale ui imported` opens it)")
    if result.mlflow_overlay_url:
        out.line(f"Beside the arms of your latest study: {result.mlflow_overlay_url}")
    return 0 if result.mlflow_url else 1
