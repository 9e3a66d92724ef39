"""The functions that work on any trainer's curves and counts. None imports torch or Prefect."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from rlscale.api.logs import Relatives, amount_and_unit, as_fraction, check_computes, fit_series, names_of, read_table
from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.schema import Unit
from rlscale.components.core.units import compact
from rlscale.components.scaling.chart import COLOURS, Chart, Group, curve_series
from rlscale.components.scaling.compare import Comparison, compare_entries
from rlscale.components.scaling.curve import MIN_POINTS, Curve, mean_of_seeds
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.fit import Fit
from rlscale.components.scaling.logs.choosing import read_counts
from rlscale.components.scaling.logs.formats import HowToRead, read_log
from rlscale.components.scaling.logs.names import metric_of, words_of
from rlscale.components.scaling.logs.runs import read_entries, read_series
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD, Entry
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.scores import PassAtKs, estimate_pass_at_k
from rlscale.components.scaling.sizes import ModelSize, Sizes, across_sizes, untrained_sizes

_LARGEST_K = 10**15
_FEWEST_PARAMETERS = 1000
_UNITS: dict[Unit, str] = {"flops": "FLOPs", "tokens": "tokens", "steps": "steps", "device_hours": "device-hours"}
# A step or a token takes more FLOPs than this, so a bare number that is so far ahead was probably meant as FLOPs.
_FARTHEST_REACH_WITH_NO_UNIT = 1e4


def fit(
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
    plot: str | Path | None = None,
) -> Fit:
    """Fit a log's score against its compute, forecast it, and say whether to go on.

    Args:
        file: A log, runs:/ID for an MLflow run, or several seeds' logs in a folder or joined by commas.
        at: A compute to forecast at. By default, twice and ten times the last.
        target: Find the compute that reaches this score: a fraction, or with a range in the log's own units.
        related: Logs, or folders of logs, of runs on the same task that went further. imported:NAME is one
            that has been imported.
    """
    goal, image = as_fraction(target, score_range), _image_path(plot)
    selection = Selection(x, y, where, score_range, pattern=pattern, encoding=encoding)
    series = read_series(str(file), selection, read_table)
    curve = mean_of_seeds(series.seeds)
    relatives = Relatives(str(file), related, selection, task=task, imported=imported)
    result = fit_series(series, relatives, at, goal)
    entry = Entry(Path(file).name, curve, related=relatives.of(series, [curve]))
    result.plot = _draw(image, [entry], series.x, series.y, max(at, default=0))
    return result


def compare(
    sources: Sequence[str | Path],
    *,
    x: str | None = None,
    y: str | None = None,
    where: Sequence[str] = (),
    score_range: tuple[float, float] | None = None,
    pattern: str | None = None,
    encoding: str | None = None,
    arms: Sequence[str] = (),
    seed_spread: float | None = None,
    at: float | str | None = None,
    target: float | None = None,
    sizes: Sequence[float] = (),
    new_sizes: Sequence[float] = (),
    task: str | None = None,
    imported: bool = True,
    plot: str | Path | None = None,
) -> Comparison:
    """Say whether one recipe's ceiling is higher than another's or it is only faster, and which runs to stop.

    Args:
        sources: One study, one log that holds several runs, or two or more logs, each given as for `fit`.
        arms: Of a study, compare only the arms whose names contain this.
        seed_spread: The usual standard deviation between seeds' ceilings, as a fraction. By default it is 0.05.
        at: Forecast each entry at this compute, and say whether to stop it. It is in the unit of the logs, or
            of a study's tiers. For a study it may name another, as in '1e21 flops', '2e9 tokens' or '40 device-hours'.
        target: Say which entry reaches this score first: a fraction, or with a range in the log's own units.
        sizes: Each log's model size in parameters, in their order, to fit one law across them. A study knows its own.
        new_sizes: Sizes that have not been trained, to forecast from that law.
    """
    if not all(_FEWEST_PARAMETERS <= size < 1e18 for size in (*sizes, *new_sizes)):
        raise UserError("A model's size is its number of parameters, as in --sizes 0.6e9 1.7e9 4e9.")
    spread = DEFAULT_SEED_SPREAD if seed_spread is None else seed_spread
    if not 0 <= spread <= 0.5:
        raise UserError(f"A seed spread of {spread:g} is impossible. Give a standard deviation such as 0.05.")
    image, names = _image_path(plot), names_of(sources)
    amount, unit = (None, None) if at is None else amount_and_unit(at)
    if len(names) == 1 and not _is_log_file(Path(names[0]).expanduser()):
        if sizes:
            raise UserError("A study knows its models' sizes, so leave out --sizes. --new-sizes forecasts others.")
        return _compare_study(names[0], arms, spread, amount, unit, as_fraction(target, None), new_sizes, image)
    if arms or not names or len(set(names)) < len(names):
        raise UserError("Give one study, with any --arm, or two or more different logs.")
    goal = as_fraction(target, score_range)
    selection = Selection(x, y, where, score_range, pattern=pattern, encoding=encoding)
    logs = read_entries(names, selection, read_table)
    if len(logs) < 2:
        raise UserError(
            f"There is nothing to compare {names[0]} with. It holds one run. Give two or more logs, or one study."
        )
    runs = [RelatedRun(name, mean_of_seeds(log.seeds)) for name, log in logs.items()]
    first = next(iter(logs.values()))
    if unit and not re.search(rf"\b{unit.removesuffix('s') or unit}s?\b", words_of(first.x)):
        raise UserError(f"The logs' compute is '{first.x}', not {unit}. Give --at in that, or choose another with --x.")
    check_computes([] if amount is None else [amount], [run.curve for run in runs], first.x)
    relatives = Relatives(None, (), selection, task=task, imported=imported)
    related = [*runs, *relatives.of(first, [run.curve for run in runs])]
    entries = [Entry(run.name, run.curve, related=related) for run in runs]
    comparison = compare_entries(entries, spread, at=amount, target=goal)
    comparison.unit = first.x
    if sizes or new_sizes:
        comparison.sizes = [_sizes_of_logs(runs, sizes, new_sizes, first.x, amount)]
    comparison.warnings = [f"{name}: {note}" for name, log in logs.items() for note in log.notes] + relatives.notes
    if len(scores := {metric_of(log.y) for log in logs.values()}) > 1:
        comparison.warnings.append(f"The logs' scores have different names: {', '.join(sorted(scores))}.")
    comparison.plot = _draw(image, entries, first.x, metric_of(first.y), amount or 0)
    return comparison


def _sizes_of_logs(
    runs: Sequence[RelatedRun], sizes: Sequence[float], new_sizes: Sequence[float], x: str, at: float | None
) -> Sizes:
    if len(sizes) != len(runs):
        names = ", ".join(run.name for run in runs)
        raise UserError(f"--sizes needs a number of parameters for each of the {len(runs)} runs, in order: {names}.")
    # FLOPs grow with a model's size, and the law needs a measure of training that does not.
    in_flops = "flop" in x.lower()
    known = [
        ModelSize(run.name, size, size, replace(run.curve, compute=run.curve.compute / (size if in_flops else 1)))
        for run, size in zip(runs, sizes, strict=True)
    ]
    unit, training, budget = ("FLOPs a parameter", None, at) if in_flops else (f"of {x}", at, None)
    return across_sizes([*known, *untrained_sizes(known, new_sizes)], unit, training, budget)


def _is_log_file(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() not in (".yaml", ".yml")


def _compare_study(
    study: str,
    arms: Sequence[str],
    spread: float,
    at: float | None,
    named_unit: str | None,
    target: float | None,
    new_sizes: Sequence[float],
    image: Path | None,
) -> Comparison:
    from rlscale.api.studies import store_of
    from rlscale.components.drivers.registry import driver_of, with_all_arms
    from rlscale.components.results.report.charts import AXIS_LABELS
    from rlscale.components.storage.history import ArmHistory
    from rlscale.components.storage.manifest import load_manifest
    from rlscale.components.study.forecasting.entries import arm_entries, comparison_unit, next_tier_factor
    from rlscale.components.study.forecasting.model_sizes import size_laws

    store = store_of(study, ())
    manifest = with_all_arms(store, load_manifest(store))
    chosen = [arm for arm in manifest.arms if not arms or any(part in arm.name for part in arms)]
    unit: Unit = comparison_unit(store, chosen)
    if named_unit:
        unit = _unit_named(named_unit)
    elif at is not None and unit != "steps":
        unit = manifest.study.tiers.unit
    for arm in chosen:
        if (spent := ArmHistory(store, arm.id).ledger()).steps and not spent.spent(unit):
            raise UserError(f"{arm.name} has no count of {_UNITS[unit]}. Give --at in steps, as in --at '500 steps'.")
    entries, notes = arm_entries(store, manifest, arms, unit=unit)
    if len(entries) < 2:
        raise UserError(
            f"'{study}' does not have two recipes or models with {MIN_POINTS} evaluated checkpoints each. "
            "Add one to the study, or train them further."
        )
    if at is not None:
        _check_compute_of_a_study(at, [entry.curve for entry in entries], unit, is_named=bool(named_unit))
    comparison = compare_entries(entries, spread, next_tier_factor(store, manifest), at=at, target=target)
    comparison.unit, comparison.warnings = _UNITS[unit], notes
    if new_sizes or len(manifest.study.models) > 1:
        own = [arm for arm in chosen if driver_of(store, manifest.study, arm).knows_recipe]
        comparison.sizes = size_laws(store, own, at if unit == "flops" else None, new_sizes)
    comparison.plot = _draw(image, entries, AXIS_LABELS[unit], manifest.study.suites[0].name, at or 0)
    return comparison


def _unit_named(words: str) -> Unit:
    for unit, name in _UNITS.items():
        if words.removesuffix("s") == words_of(name).removesuffix("s"):
            return unit
    raise UserError(f"A study's compute is not counted in '{words}'. Choose from: {', '.join(_UNITS.values())}.")


def _check_compute_of_a_study(at: float, curves: Sequence[Curve], unit: Unit, *, is_named: bool) -> None:
    try:
        check_computes([at], curves, _UNITS[unit])
    except UserError as error:
        other = "500 steps" if unit == "flops" else "1e21 flops"
        raise UserError(f"{error} Or name another, as in --at '{other}'.") from None
    furthest = max(curve.compute[-1] for curve in curves)
    if not is_named and unit != "flops" and at > _FARTHEST_REACH_WITH_NO_UNIT * furthest:
        raise UserError(
            f"This study counts {_UNITS[unit]}, and has come to {compact(furthest)}, far short of {compact(at)}. "
            f"Name the unit that you mean, as in --at '{at:g} flops'."
        )


def passk(file: str | Path, k: Sequence[int], *, encoding: str | None = None) -> PassAtKs:
    """Estimate pass@k from counts of correct samples.

    Args:
        file: A table with the columns problem_id, n and correct.
        k: One or more numbers of attempts.
    """
    if not k or not all(1 <= each <= _LARGEST_K for each in k):
        raise UserError("Each k must be a whole number from 1 to 1e15, as in --k 1 10 100.")
    table = read_log(file, HowToRead(encoding=encoding))
    return estimate_pass_at_k(*read_counts(table), k)


def _image_path(plot: str | Path | None) -> Path | None:
    if plot is not None and Path(plot).suffix.lower() not in (".png", ".svg"):
        raise UserError(f"Cannot write a plot as {plot}. End its name in .png or .svg.")
    return None if plot is None else Path(plot).expanduser().resolve()


def _draw(image: Path | None, entries: Sequence[Entry], x: str, y: str, up_to: float) -> str | None:
    if image is None:
        return None
    from rlscale.components.scaling.plots import picture

    groups = []
    for entry, colour in zip(entries, cycle(COLOURS)):
        series = curve_series(entry.curve, diagnose(entry.curve, entry.related).forecaster, up_to)
        groups.append(Group(name=entry.name, colour=colour, series=series))
    chart = Chart(x_label=x, y_label=y, groups=groups, from_zero=False)
    image.parent.mkdir(parents=True, exist_ok=True)
    image.write_bytes(picture(chart, "svg" if image.suffix.lower() == ".svg" else "png"))
    return str(image)
