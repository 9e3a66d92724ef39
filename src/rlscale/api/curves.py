"""The functions that work on any trainer's curves and counts. None imports torch or Prefect."""

import math
from collections.abc import Sequence
from pathlib import Path

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.backtest import Backtest, backtest_runs
from rlscale.components.scaling.compare import DEFAULT_SEED_SPREAD, Comparison, Entry, compare_entries
from rlscale.components.scaling.curve import MIN_POINTS, Curve, mean_of_seeds
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.fit import Fit, sketch, summarise_fit
from rlscale.components.scaling.logs.counts import read_counts
from rlscale.components.scaling.logs.formats import read_log
from rlscale.components.scaling.logs.runs import read_runs, read_series, require_same_axis
from rlscale.components.scaling.logs.series import Selection, Series
from rlscale.components.scaling.logs.table import Table
from rlscale.components.scaling.scores import PassAtKs, estimate_pass_at_k

_FARTHEST_REACH = 1e30
_LARGEST_K = 10**15


def fit(
    file: str | Path,
    *,
    x: str | None = None,
    y: str | None = None,
    where: Sequence[str] = (),
    score_range: tuple[float, float] | None = None,
    at: Sequence[float] = (),
    target: float | None = None,
    plot: str | Path | None = None,
) -> Fit:
    """Fit a log's score against its compute, and forecast it.

    Args:
        file: A log, runs:/ID for an MLflow run, or several seeds' logs in a folder or joined by commas.
        at: A compute to forecast at. By default, twice and ten times the last.
        target: Find the compute that reaches this score, which is a fraction.
    """
    if target is not None and not 0 <= target <= 1:
        raise UserError(f"The target {target:g} is not a fraction. Give a score between 0 and 1, such as 0.6.")
    image = _image_path(plot)
    series = _read_series(str(file), Selection(x, y, where, score_range))
    curve = mean_of_seeds(series.seeds)
    for compute in at:
        if not (math.isfinite(compute) and 0 <= compute <= _FARTHEST_REACH * (curve.compute[-1] or math.inf)):
            raise UserError(
                f"Cannot forecast at {compute:g}. Give a compute of 0 or more, in the unit of '{series.x}'."
            )
    diagnosed = diagnose(curve)
    result = summarise_fit(curve, diagnosed, at, target)
    result.format, result.x, result.y = series.format, series.x, series.y
    result.warnings += series.notes
    result.sketch = sketch(diagnosed.forecaster) if diagnosed.forecaster else ""
    result.plot = _draw(image, [(Path(file).name, curve)], series.x, series.y, max(at, default=0))
    return result


def compare(
    sources: Sequence[str | Path],
    *,
    x: str | None = None,
    y: str | None = None,
    where: Sequence[str] = (),
    score_range: tuple[float, float] | None = None,
    arms: Sequence[str] = (),
    seed_spread: float | None = None,
    plot: str | Path | None = None,
) -> Comparison:
    """Say whether one recipe's ceiling is higher than another's, or it is only faster.

    Args:
        sources: One study, or two or more logs, each given as for `fit`.
        arms: Of a study, compare only the arms whose names contain this.
        seed_spread: The standard deviation between seeds' ceilings. By default it is 0.015.
    """
    spread = DEFAULT_SEED_SPREAD if seed_spread is None else seed_spread
    if not 0 <= spread <= 0.5:
        raise UserError(f"A seed spread of {spread:g} is impossible. Give a standard deviation such as 0.015.")
    image = _image_path(plot)
    names = [str(sources)] if isinstance(sources, str | Path) else [str(source) for source in sources]
    if len(names) == 1:
        return _compare_study(names[0], arms, spread, image)
    if arms or len(set(names)) < max(2, len(names)):
        raise UserError("Give one study, with any --arm, or two or more different logs.")
    everything = [_read_series(name, Selection(x, y, where, score_range)) for name in names]
    require_same_axis(everything, "these logs")
    short = [Path(name).name for name in names]
    labels = short if len(set(short)) == len(names) and not any("," in name for name in names) else names
    entries = [Entry(label, mean_of_seeds(series.seeds)) for label, series in zip(labels, everything, strict=True)]
    comparison = compare_entries(entries, spread)
    comparison.warnings = [
        f"{label}: {n}" for label, series in zip(labels, everything, strict=True) for n in series.notes
    ]
    if len(scores := {series.y.rpartition(" - ")[2] for series in everything}) > 1:
        comparison.warnings.append(f"The logs' scores have different names: {', '.join(sorted(scores))}.")
    comparison.plot = _draw(image, [(entry.name, entry.curve) for entry in entries], everything[0].x, everything[0].y)
    return comparison


def _compare_study(study: str, arms: Sequence[str], spread: float, image: Path | None) -> Comparison:
    from rlscale.api.studies import store_of
    from rlscale.components.results.comparison import arm_entries, compare_arms
    from rlscale.components.study.manifest import load_manifest

    if Path(study).is_file() and Path(study).suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"There is nothing to compare {study} with. Give two or more logs, or one study.")
    store = store_of(study, ())
    manifest = load_manifest(store)
    comparison = compare_arms(store, manifest, arms, spread)
    if comparison is None or not comparison.pairs:
        raise UserError(
            f"'{study}' does not have two recipes or models with {MIN_POINTS} evaluated checkpoints each. "
            "Add one to the study, or train them further."
        )
    curves = [(entry.name, entry.curve) for entry in arm_entries(store, manifest, arms)[0]]
    comparison.plot = _draw(image, curves, "Training compute (nominal FLOPs)", manifest.study.suites[0].name)
    return comparison


def backtest(
    folder: str | Path,
    *,
    x: str | None = None,
    y: str | None = None,
    where: Sequence[str] = (),
    score_range: tuple[float, float] | None = None,
) -> Backtest:
    """Forecast the end of each finished run from its beginning, beside two baselines.

    Args:
        folder: A log for each run, and optionally an INDEX.csv that groups them.
    """
    runs, notes = read_runs(Path(folder).expanduser(), Selection(x, y, where, score_range))
    return backtest_runs(runs).model_copy(update={"warnings": notes})


def passk(file: str | Path, k: Sequence[int]) -> PassAtKs:
    """Estimate pass@k from counts of correct samples.

    Args:
        file: A table with the columns problem_id, n and correct.
        k: One or more numbers of attempts.
    """
    if not k or not all(1 <= each <= _LARGEST_K for each in k):
        raise UserError("Each k must be a whole number from 1 to 1e15, as in --k 1 10 100.")
    return estimate_pass_at_k(*read_counts(read_log(Path(file).expanduser())), k)


def _read_series(source: str, selection: Selection) -> Series:
    """Read a curve from log files, or from MLflow runs given as runs:/ID."""

    def read_table(name: str) -> Table:
        if not name.startswith("runs:/"):
            return read_log(Path(name).expanduser())
        from rlscale.components.results.tracking.metric_log import read_run

        return read_run(name.removeprefix("runs:/").strip("/"), selection)

    return read_series(source, selection, read_table)


def _image_path(plot: str | Path | None) -> Path | None:
    if plot is not None and Path(plot).suffix.lower() not in (".png", ".svg"):
        raise UserError(f"Cannot write a plot as {plot}. End its name in .png or .svg.")
    return None if plot is None else Path(plot).expanduser().resolve()


def _draw(image: Path | None, curves: list[tuple[str, Curve]], x: str, y: str, up_to: float = 0) -> str | None:
    if image is None:
        return None
    from rlscale.components.results.report.plots import write_curve_plot

    write_curve_plot(image, curves, x, y, up_to)
    return str(image)
