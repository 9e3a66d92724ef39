"""Trying the forecaster and the rule that spends a budget on finished runs. This imports neither torch nor Prefect."""

from collections.abc import Sequence
from pathlib import Path

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.backtest import Backtest, backtest_runs
from rlscale.components.scaling.logs.runs import read_runs
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.sweeps import backtest_sweeps, regret_chart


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
    plot: str | Path | None = None,
) -> Backtest:
    """Forecast the end of each finished run from its beginning, beside simpler methods.

    Args:
        folder: A log for each run, and optionally an INDEX.csv that gives each `file` a `family` and a `group`.
        related: Also forecast each run with the others of its group as related runs.
        sweeps: Also replay each group on several budgets, as `compare --budget` advises and by successive halving.
        plot: With sweeps, also draw regret against cost, as .png or .svg.
    """
    if plot is not None and not sweeps:
        raise UserError("The plot is of regret against cost in sweeps. Add --sweeps, or leave out --plot.")
    if plot is not None and Path(plot).suffix.lower() not in (".png", ".svg"):
        raise UserError(f"Cannot write a plot as {plot}. End its name in .png or .svg.")
    selection = Selection(x, y, where, score_range, pattern=pattern, encoding=encoding)
    runs, notes = read_runs(Path(folder).expanduser(), selection)
    replayed = backtest_sweeps(runs) if sweeps else None
    result = backtest_runs(runs, with_related=related)
    result.sweeps, result.warnings = replayed, notes
    if replayed and plot is not None:
        from rlscale.components.scaling.plots import picture

        image = Path(plot).expanduser().resolve()
        image.parent.mkdir(parents=True, exist_ok=True)
        image.write_bytes(picture(regret_chart(replayed), "svg" if image.suffix.lower() == ".svg" else "png"))
        result.plot = str(image)
    if score_range:
        result.warnings.append("Errors, interval scores and regrets are fractions of the range.")
    return result
