"""Pricing a study before it runs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlscale.api.logs import read_table
from rlscale.api.outputs import check_outputs, write_output
from rlscale.api.studies import StudyLike, load_study, store_of
from rlscale.components.core.errors import UserError, suggest
from rlscale.components.core.settings.schema import Study
from rlscale.components.scaling.logs.costs import Spent
from rlscale.components.scaling.logs.runs import read_series
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.measure import Measure
from rlscale.components.storage.manifest import load_manifest
from rlscale.components.storage.store import open_store
from rlscale.components.system.home import quiet_libraries

if TYPE_CHECKING:
    from rlscale.components.budget.speeds import LoggedSpeed
    from rlscale.components.results.analyses.cost import PlanWithTarget

_LATE = 0.75


def plan(
    study: StudyLike,
    overrides: Sequence[str] = (),
    *,
    report: str | Path | None = None,
    log: str | Path | None = None,
    log_devices: int | None = None,
    log_model: str | None = None,
    target: float | None = None,
    queries: float | None = None,
) -> "PlanWithTarget":
    """Check a study and price what is left of it. Nothing is trained or stored.

    Args:
        log: A log of your own trainer on the same kind of GPU. Its speed takes the place of the published ones.
        log_devices: How many devices that run held.
        log_model: Which of the study's models it trained, if there are several.
        target: From the study's results, find the cheapest mix of RL, thinking and voting that reaches this score.
        queries: How many queries the model will serve at that score.
    """
    if (target is None) != (queries is None) or not (0 <= (target or 0) <= 1 and 0 <= (queries or 0) < 1e30):
        raise UserError(
            "Give a score between 0 and 1 and a number of queries together, as in --target 0.6 --queries 1e6."
        )
    if log is None and (log_devices or log_model):
        raise UserError("--log-devices and --log-model describe a log. Give it with --log, or leave them out.")
    check_outputs(None, report)
    loaded, logged = load_study(study, overrides), None
    quiet_libraries()
    from rlscale.components.results.analyses.cost import PlanWithTarget
    from rlscale.components.results.analyses.questions import plan_for_target
    from rlscale.components.study.planning.plan import plan_study

    if log is not None:
        loaded, logged = _with_log(loaded, log, log_devices, log_model)
    store = open_store(loaded.store, loaded.name)
    result = PlanWithTarget(**dict(plan_study(store, loaded, logged)))
    if target is not None and queries is not None:
        result.target = plan_for_target(
            store, load_manifest(store_of(study, overrides)), loaded.prices, target, queries
        )
    if report is not None:
        from rlscale.components.results.report.page import render_page
        from rlscale.components.results.request import request_of

        page = render_page("plan.html", None, {}, plan=result, request=request_of(result))
        result.report = write_output(report, page.encode())
    return result


def _with_log(study: Study, log: str | Path, devices: int | None, model: str | None) -> tuple[Study, "LoggedSpeed"]:
    """Read a run's speed in its last quarter, and the length of its answers there unless the study gives one."""
    from rlscale.components.budget.speeds import LoggedSpeed

    if not devices or not 0 < devices < 1e6:
        raise UserError("--log needs the number of devices that its run held, as in --log-devices 8.")
    names = [each.name for each in study.models]
    if model is None and len(names) > 1:
        raise UserError(f"Say which model the log's run trained, with --log-model. The study has {', '.join(names)}.")
    if model is not None and model not in names:
        raise UserError(f"The study has no model '{model}'. {suggest(model, names)}")
    series = read_series(log, Selection(), read_table)
    seconds = _late_rate(series.seconds[0]) if series.seconds and Measure(series.x).is_steps else None
    if seconds is None:
        raise UserError(f"{log} does not say how long its steps took, so it gives no speed. Leave out --log.")
    tokens = _late_rate(series.tokens[0]) if series.tokens else None
    lengths = series.signals[0].get("length") if series.signals else None
    if lengths and not study.prices.answer_tokens:
        late = float(lengths.values[lengths.compute >= _LATE * lengths.compute[-1]].mean())
        study = study.model_copy(update={"prices": study.prices.model_copy(update={"answer_tokens": max(late, 1)})})
    return study, LoggedSpeed(Path(log).name, model or names[0], devices, seconds, tokens)


def _late_rate(spent: Spent) -> float | None:
    """Return what a step took in the last quarter of a log, if that is known."""
    first, last = spent.compute[0], spent.compute[-1]
    start = first + _LATE * (last - first)
    rate = (spent.totals[-1] - np.interp(start, spent.compute, spent.totals)) / (last - start) if last > first else 0
    return float(rate) if 0 < rate < math.inf else None
