"""The forecast inside transformers' Trainer, and so inside TRL's trainers."""

import logging
from dataclasses import replace
from typing import Any, Self

import torch.distributed
from transformers import TrainerCallback

from rlscale.api.logs import Relatives, as_fraction, fit_series
from rlscale.components.core.errors import UserError
from rlscale.components.scaling.curve import MIN_POINTS
from rlscale.components.scaling.fit import Fit
from rlscale.components.scaling.logs.choosing import score_candidates
from rlscale.components.scaling.logs.series import Selection, Series, select_series
from rlscale.components.scaling.logs.sources import Sources
from rlscale.components.scaling.logs.table import table_of_records

# A fit takes a tenth of a second, which a run of quick steps should not pay at each.
_GROWTH_BETWEEN_FITS = 1.02
_LOG = logging.getLogger("rlscale")


class ForecastCallback(TrainerCallback):  # type: ignore[misc]
    """Adds a forecast to a trainer's logs, and on request stops it when `rlscale watch` would say so.

    Args:
        stop: End the training when the advice is to stop.
        y: The logged metric to forecast. By default it is guessed as `fit` does, and in doubt it is `reward`.
        score_range: The lowest and highest possible value of that metric, if not 0 and 1.
        target: A value that the metric should reach by the trainer's last step.
        related: Logs of runs on the same task that went further.
        task: Learn from the runs that were imported under this name for a task.
        imported: If this run was itself imported, learn from the others of its task.
    """

    def __init__(
        self,
        *,
        stop: bool = False,
        y: str | None = None,
        score_range: tuple[float, float] | None = None,
        target: float | None = None,
        related: Sources = (),
        task: str | None = None,
        imported: bool = True,
    ) -> None:
        self.fit: Fit | None = None
        """The latest forecast and advice."""
        self._stops, self._goal = stop, as_fraction(target, score_range)
        self._selection = Selection("step", y, (), score_range, is_growing=True)
        self._relatives = Relatives(None, related, self._selection, task=task, imported=imported)
        self._has_task = bool(task)
        self._said: set[str] = set()

    def attach(self, trainer: Any) -> Self:
        """Put the callback ahead of a trainer's others, so that W&B, TensorBoard and MLflow get the forecast too."""
        trainer.callback_handler.callbacks.insert(0, self)
        return self

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.fit = None

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        stops = False
        try:
            if state.is_world_process_zero and logs and "train_runtime" not in logs:
                stops = self._add_forecast(state, logs) and self._stops
        except Exception as error:
            self._say_once(type(error).__name__, f"no forecast, and training goes on. {_in_python(error)}")
        if self._stops and torch.distributed.is_available() and torch.distributed.is_initialized():
            # A rank that stopped alone would leave the others waiting for ever.
            torch.distributed.broadcast_object_list(verdict := [stops])
            [stops] = verdict
        if stops:
            control.should_training_stop = True

    def _add_forecast(self, state: Any, logs: dict[str, Any]) -> bool:
        """Add the latest forecast to a line of the logs, and say whether the advice is to stop."""
        if self.fit is None or state.global_step >= _GROWTH_BETWEEN_FITS * self.fit.last.compute:
            if len(state.log_history) < MIN_POINTS:
                return False
            self._refit(self._series(state.log_history), state.max_steps)
        if not (fit := self.fit) or not fit.forecast:
            return False
        stops = fit.advice.action == "stop"
        # No name says "score" or "reward", or a later reader of this log would take it for one.
        added = {"forecast/collapse_risk": fit.collapse_risk, "forecast/stop": float(stops)}
        for name, level in zip(("forecast/at_2x", "forecast/at_end"), fit.in_log_units.forecast, strict=True):
            if level:
                added |= {name: level.score, f"{name}_low": level.low, f"{name}_high": level.high}
        logs.update(added)
        state.log_history[-1].update(added)
        if stops and self._stops:
            self._say_once("stop", f"stopping at step {state.global_step}. {fit.advice.reason}")
        return stops

    def _series(self, history: list[dict[str, Any]]) -> Series:
        table = table_of_records("the trainer's log", "Trainer", ((0, each) for each in history))
        is_in_doubt = not self._selection.y and len(score_candidates(table, "step")) > 1 and "reward" in table.columns
        return select_series(table, replace(self._selection, y="reward") if is_in_doubt else self._selection)

    def _refit(self, series: Series, max_steps: int) -> None:
        [curve] = series.seeds
        if self.fit and (self.fit.y, self.fit.points) == (series.y, len(curve)):
            return
        end = max(max_steps, curve.compute[-1])
        self.fit = fit_series(series, self._relatives, [2 * curve.compute[-1], end], self._goal, horizon=end)
        self._say_once(series.y, f"forecasting '{series.y}'.")
        for note in self._relatives.notes if self._has_task else []:
            self._say_once(note, note)
        for kind, message in self.fit.advice.alerts.items():
            self._say_once(kind, message)

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            _LOG.warning("rlscale: %s", message)


def _in_python(error: Exception) -> str:
    """Describe an error, with the callback's arguments in place of the command line's flags."""
    if not isinstance(error, UserError):
        return f"{type(error).__name__}: {error}"
    return str(error).replace("--range LOWEST HIGHEST", "score_range=(LOWEST, HIGHEST)").replace("--y ", "y=")
