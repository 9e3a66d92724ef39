"""Trying the forecaster and the rule that spends a budget on finished runs. This imports neither torch nor Prefect."""

from collections.abc import Sequence
from pathlib import Path

from rlscale.components.scaling.backtest import Backtest, backtest_runs
from rlscale.components.scaling.logs.runs import read_runs
from rlscale.components.scaling.logs.series import Selection


def backtest(
    folder: str | Path,
    *,
    x: str | None = None,
    y: str | None = None,
    where: Sequence[str] = (),
    score_range: tuple[float, float] | None = None,
    pattern: str | None = None,
    encoding: str | None = None,
    related: bool = False,
    sweeps: bool = False,
) -> Backtest:
    """Forecast the end of each finished run from its beginning, beside simpler methods.

    Args:
        folder: A log for each run, and optionally an INDEX.csv that gives each `file` a `family` and a `group`.
        related: Also forecast each run with the others of its group as related runs.
        sweeps: Also replay each group, stopping the runs that `compare --at` would stop.
    """
    selection = Selection(x, y, where, score_range, pattern=pattern, encoding=encoding)
    runs, notes = read_runs(Path(folder).expanduser(), selection)
    result = backtest_runs(runs, with_related=related, with_sweeps=sweeps)
    result.warnings = notes
    if score_range:
        result.warnings.append("Errors, interval scores and regrets are fractions of the range.")
    return result
