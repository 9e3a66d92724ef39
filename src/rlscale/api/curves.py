"""The functions that work on any trainer's curves and counts. None imports torch or Prefect."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlscale.api.logs import Relatives, amount_and_unit, as_fraction, check_computes, fit_series, read_table
from rlscale.api.outputs import check_outputs, write_output
from rlscale.api.pricing import PerRun, Rates
from rlscale.components.core.errors import UserError
from rlscale.components.scaling.brief import once_each
from rlscale.components.scaling.compare import compare_entries, usual_horizon
from rlscale.components.scaling.comparison import Comparison
from rlscale.components.scaling.curve import mean_of_seeds
from rlscale.components.scaling.fit import Fit
from rlscale.components.scaling.logs.choosing import read_counts
from rlscale.components.scaling.logs.formats import HowToRead, read_log
from rlscale.components.scaling.logs.names import metric_of, words_of
from rlscale.components.scaling.logs.runs import read_entries, read_series
from rlscale.components.scaling.logs.series import Selection, Series
from rlscale.components.scaling.logs.sources import Source, Sources, holds_logs
from rlscale.components.scaling.measure import MONEY, Measure, dollars
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD, Entry
from rlscale.components.scaling.related import RelatedRun
from rlscale.components.scaling.scores import PassAtKs, estimate_pass_at_k
from rlscale.components.scaling.sizes import ModelSize, Sizes, across_sizes, untrained_sizes
from rlscale.components.storage.store import stored_study_names

_LARGEST_K = 10**15
_FEWEST_PARAMETERS = 1000
_LARGEST_BUDGET = 1e40


def fit(
    file: Source,
    *,
    x: str | None = None,
    y: str | None = None,
    where: Sequence[str] = (),
    score_range: tuple[float, float] | None = None,
    pattern: str | None = None,
    encoding: str | None = None,
    at: Sequence[float] = (),
    target: float | None = None,
    ceiling: float | None = None,
    gpu_hour: float | None = None,
    devices: float | None = None,
    million_tokens: float | None = None,
    cost_per_unit: float | None = None,
    related: Sources = (),
    task: str | None = None,
    imported: bool = True,
    plot: str | Path | None = None,
    report: str | Path | None = None,
) -> Fit:
    """Fit a log's score against its compute, forecast it, and say whether to go on.

    Args:
        file: A log, runs:/ID for an MLflow run, wandb:ENTITY/PROJECT/RUN, or several seeds' logs in a folder or joined
            by commas. Python may give a data frame or arrays.
        at: A compute to forecast at. By default, twice and ten times the last.
        target: Find the compute that reaches this score: a fraction, or with a range in the log's own units.
        related: Logs, or folders of logs, of runs on the same task that went further. imported:NAME is one
            that has been imported.
    """
    check_outputs(plot, report)
    selection = Selection(x, y, where, score_range, pattern=pattern, encoding=encoding)
    series = _with_ceiling(read_series(file, selection, read_table), ceiling)
    cost = Rates(gpu_hour, devices, million_tokens, cost_per_unit).costs({series.name: series}).get(series.name)
    relatives = Relatives(file, related, selection, task=task, imported=imported)
    result = fit_series(series, relatives, at, _in_range_of(series, target, "target"), cost=cost)
    _write_outputs(result, plot, report)
    return result


def compare(
    sources: Sources,
    *,
    x: str | None = None,
    y: str | None = None,
    where: Sequence[str] = (),
    score_range: tuple[float, float] | None = None,
    pattern: str | None = None,
    encoding: str | None = None,
    overrides: Sequence[str] = (),
    arms: Sequence[str] = (),
    seed_spread: float | None = None,
    at: float | str | None = None,
    budget: float | None = None,
    target: float | None = None,
    ceiling: float | None = None,
    gpu_hour: PerRun = None,
    devices: PerRun = None,
    million_tokens: PerRun = None,
    cost_per_unit: PerRun = None,
    sizes: Sequence[float] = (),
    new_sizes: Sequence[float] = (),
    task: str | None = None,
    imported: bool = True,
    plot: str | Path | None = None,
    report: str | Path | None = None,
) -> Comparison:
    """Say which runs to stop and which to keep, what that costs, and what to expect.

    Each price may be given again as NAME=NUMBER, for the runs that have NAME in theirs.

    Args:
        sources: A folder of runs, a log that holds several, two or more logs as for `fit`, or one study.
        arms: Of a study, compare only the arms whose names contain this.
        seed_spread: The usual standard deviation between seeds' ceilings, as a fraction. By default it is 0.05.
        at: Where to compare the runs, in the unit of the logs or of a study's tiers. By default, at twice the furthest.
            With a price it may be the cost of a run, as in '$500'. For a study it may name another unit, as in
            '1e21 flops', '2e9 tokens' or '40 device-hours'.
        budget: What is left to spend, in dollars if there is a price and otherwise in the unit of the logs. The answer
            says how far to take each run.
        target: Say which entry reaches this score first: a fraction, or with a range in the log's own units.
        sizes: Each log's model size in parameters, in their order, to fit one law across them. A study knows its own.
        new_sizes: Sizes that have not been trained, to forecast from that law.
    """
    if not all(_FEWEST_PARAMETERS <= size < 1e18 for size in (*sizes, *new_sizes)):
        raise UserError("A model's size is its number of parameters, as in --sizes 0.6e9 1.7e9 4e9.")
    spread = DEFAULT_SEED_SPREAD if seed_spread is None else seed_spread
    if not 0 <= spread <= 0.5:
        raise UserError(f"A seed spread of {spread:g} is impossible. Give a standard deviation such as 0.05.")
    if budget is not None and not 0 < budget < _LARGEST_BUDGET:
        raise UserError(f"A budget of {budget:g} buys nothing. Give what is left to spend, as in --budget 3000.")
    check_outputs(plot, report)
    rates = Rates(gpu_hour, devices, million_tokens, cost_per_unit)
    if _is_a_study(sources):
        from rlscale.api.comparing_arms import compare_arms

        if sizes:
            raise UserError("A study knows its models' sizes, so leave out --sizes. --new-sizes forecasts others.")
        if rates.are_given or budget is not None:
            raise UserError("A study has its own price and budget. Set `prices.gpu_hour` and `budget` in its file.")
        study: Any = sources[0] if isinstance(sources, list | tuple) else sources
        goal, top = as_fraction(target, None), as_fraction(ceiling, None, "ceiling")
        comparison = compare_arms(study, overrides, arms, spread, at, goal, top, new_sizes)
    elif arms or overrides:
        raise UserError("--arm and --set are for a study. Leave them out, or give one study in place of the logs.")
    else:
        selection, notes = Selection(x, y, where, score_range, pattern=pattern, encoding=encoding), list[str]()
        read = read_entries(sources, selection, read_table, notes)
        logs = {name: _with_ceiling(log, ceiling) for name, log in read.items()}
        relatives = Relatives(None, (), selection, task=task, imported=imported)
        comparison = _compare_logs(logs, relatives, rates, spread, at, budget, target)
        comparison.warnings += notes
        if sizes or new_sizes:
            runs = [RelatedRun(name, mean_of_seeds(log.seeds)) for name, log in logs.items()]
            amount = None if at is None or comparison.at_equal_cost else comparison.at
            comparison.sizes = [_sizes_of_logs(runs, sizes, new_sizes, comparison.unit, amount)]
    _write_outputs(comparison, plot, report)
    return comparison


def _is_a_study(sources: Sources) -> bool:
    if isinstance(sources, list | tuple) and not sources:
        raise UserError("Give a folder of runs, two or more logs, or one study.")
    only = sources[0] if isinstance(sources, list | tuple) and len(sources) == 1 else sources
    # A stored study comes before a folder of its name, which ./NAME still reaches.
    is_stored = isinstance(only, str) and not Path(only).is_file() and only in stored_study_names()
    return is_stored or not holds_logs(sources)


def _compare_logs(
    logs: dict[str, Series],
    relatives: Relatives,
    rates: Rates,
    spread: float,
    at: float | str | None,
    budget: float | None,
    target: float | None,
) -> Comparison:
    if len(logs) < 2:
        raise UserError(
            f"There is nothing to compare {next(iter(logs), 'an empty folder')} with. It holds one run at most. "
            "Give two or more logs, or one study."
        )
    first, costs = next(iter(logs.values())), rates.costs(logs)
    if len({log.seeds[0].units for log in logs.values()}) > 1:
        raise UserError("The logs were read with different ranges of score. Read them all with one `score_range`.")
    runs = [RelatedRun(name, mean_of_seeds(log.seeds)) for name, log in logs.items()]
    related = [*runs, *relatives.of(first, [run.curve for run in runs])]
    entries = [Entry(run.name, run.curve, related=related, cost=costs.get(run.name)) for run in runs]
    amount, unit = (None, None) if at is None else amount_and_unit(at)
    at_equal_cost = unit == MONEY.unit or (amount is None and bool(costs))
    if amount is not None:
        _check_horizon(amount, unit, entries, first.x)
    elif budget is not None or target is None:
        amount = usual_horizon(entries, MONEY if at_equal_cost else Measure(first.x), budget)
    comparison = compare_entries(
        entries,
        spread,
        at=amount,
        target=_in_range_of(first, target, "target"),
        budget=budget,
        unit=first.x,
        score_name=metric_of(first.y),
        at_equal_cost=at_equal_cost,
    )
    comparison.warnings = once_each({name: log.notes for name, log in logs.items()}) + relatives.notes
    if len(scores := {metric_of(log.y) for log in logs.values()}) > 1:
        comparison.warnings.append(f"The logs' scores have different names: {', '.join(sorted(scores))}.")
    return comparison


def _check_horizon(amount: float, unit: str | None, entries: Sequence[Entry], x: str) -> None:
    if unit != MONEY.unit:
        if unit and not re.search(rf"\b{unit.removesuffix('s') or unit}s?\b", words_of(x)):
            raise UserError(f"The logs' compute is '{x}', not {unit}. Give --at in that, or choose another with --x.")
        check_computes([amount], [entry.curve for entry in entries], x)
        return
    for entry in entries:
        if entry.cost is None:
            raise UserError("--at is in dollars, so the runs need a price, as in --cost-per-unit 1.5 for a step.")
        least = float(entry.cost.of(next((each for each in entry.curve.compute[:2] if each), 0)))
        if not least <= amount < math.inf:
            raise UserError(f"{entry.name} had cost {dollars(least)} by its first score. Give --at that much or more.")


def _in_range_of(series: Series, score: float | None, what: str) -> float | None:
    units = series.seeds[0].units
    return as_fraction(score, None if (units.low, units.high) == (0, 1) else (units.low, units.high), what)


def _with_ceiling(series: Series, ceiling: float | None) -> Series:
    if (top := _in_range_of(series, ceiling, "ceiling")) is None:
        return series
    return replace(series, seeds=[replace(seed, ceiling=top) for seed in series.seeds])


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


def _write_outputs(result: Fit | Comparison, plot: str | Path | None, report: str | Path | None) -> None:
    if plot is not None:
        result.plot_file = write_output(
            plot, result.plot().as_bytes("svg" if Path(plot).suffix.lower() == ".svg" else "png")
        )
    if report is not None:
        from rlscale.components.results.report.page import render_brief

        result.report = write_output(report, render_brief(result.brief, result.warnings).encode())
