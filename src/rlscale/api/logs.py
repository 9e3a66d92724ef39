"""What the functions that take logs share: reading them, finding related runs, and fitting one."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from rlscale.components.core.errors import RlscaleError, UserError
from rlscale.components.core.units import compact, count_of
from rlscale.components.drivers.log.driver import LOGS_STORE
from rlscale.components.drivers.log.imported import ImportedRuns
from rlscale.components.scaling.brief import basis_of
from rlscale.components.scaling.chart import COLOURS, Chart, Group, curve_series, sketch
from rlscale.components.scaling.curve import Curve, mean_of_seeds
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.fit import Fit, summarise_fit
from rlscale.components.scaling.health import changes_in, health_warnings
from rlscale.components.scaling.logs.formats import read_log
from rlscale.components.scaling.logs.names import words_of
from rlscale.components.scaling.logs.runs import read_related
from rlscale.components.scaling.logs.series import Selection, Series
from rlscale.components.scaling.logs.sources import Source, Sources, is_address, list_sources
from rlscale.components.scaling.logs.table import Table
from rlscale.components.scaling.measure import MONEY, Cost
from rlscale.components.scaling.related import LEAST_LEAD, RelatedRun
from rlscale.components.storage.store import open_store

_FARTHEST_REACH = 1e30
_IMPORTED = "imported:"


def read_table(name: str, selection: Selection) -> Table:
    """Read a log file, or an MLflow run given as runs:/ID."""
    if not name.startswith("runs:/"):
        return read_log(name, selection)
    from rlscale.components.results.tracking.metric_log import read_run

    return read_run(name.removeprefix("runs:/").strip("/"), selection)


def address_of(source: str | Path) -> str:
    """Name a log in a way that does not depend on the working folder."""
    path, text = Path(source).expanduser(), str(source)
    if is_address(text):
        return text
    parts = [text] if path.exists() else text.split(",")
    # Not resolved, since a link such as latest.log may be moved to the next file.
    return ",".join(str(Path(part).expanduser().absolute()) for part in parts)


class Relatives:
    """Finds a log's related runs: those that the user named, or else the imported runs of its task."""

    def __init__(
        self, source: Source | None, named: Sources, selection: Selection, *, task: str | None, imported: bool
    ) -> None:
        self.named = list_sources(named)
        if task and (self.named or not imported):
            other = "--related takes their place" if self.named else "--no-imported leaves them out"
            raise UserError(f"--task chooses among the imported runs, and {other}. Give only one of the two.")
        self._source, self._selection = source, selection
        self._task, self._may_import = task, imported
        self._read: dict[tuple[str, str], list[RelatedRun]] = {}
        self.notes: list[str] = []
        """These are about the runs that were last asked for."""

    def of(self, series: Series, curves: Sequence[Curve]) -> list[RelatedRun]:
        self.notes = []
        if self.named:
            return self._named_runs(series, curves)
        if not self._may_import:
            return []
        try:
            imported = self._imported
        except (RlscaleError, OSError, ImportError) as error:
            self.notes = [f"No imported run is used, since the store cannot be read: {error}"]
            return []
        related = []
        if task := self._task or imported.task_of(series, curves):
            related = imported.related_to(series, curves, task)
            self.notes += filter(None, [imported.why_none_counts(series, task)])
        elif unknown := imported.related_to(series, curves, None):
            self.notes.append(
                f"Not used, for want of a task: {count_of(len(unknown), 'imported run')} with this log's columns. "
                "To learn from runs of the same task, give one --task NAME both to `rlscale import` and here."
            )
        self.notes += imported.damage
        return related

    def _named_runs(self, series: Series, curves: Sequence[Curve]) -> list[RelatedRun]:
        imported = [each for each in self.named if isinstance(each, str) and each.startswith(_IMPORTED)]
        files = [each for each in self.named if each not in imported]
        if (key := (series.x, series.y)) not in self._read:
            self._read[key] = read_related(self._source, files, series, self._selection, read_table)
        runs = list(self._read[key])
        for name in imported:
            runs += self._imported.named(name.removeprefix(_IMPORTED), series, curves)
            self.notes = self._imported.damage
        return runs

    @cached_property
    def _imported(self) -> ImportedRuns:
        return ImportedRuns(open_store(None, LOGS_STORE))


def fit_series(
    series: Series,
    relatives: Relatives,
    at: Sequence[float],
    goal: float | None,
    horizon: float | None = None,
    cost: Cost | None = None,
) -> Fit:
    """Fit a log once, with its related runs, and add what its other columns and its reading show."""
    curve = mean_of_seeds(series.seeds)
    check_computes(at, [curve], series.x)
    related = relatives.of(series, [curve])
    diagnosed = diagnose(curve, related)
    result = summarise_fit(curve, diagnosed, at, goal, horizon, cost)
    result.name, result.format = series.name, series.format
    result.x, result.y = series.x, series.y
    result.warnings += series.notes + relatives.notes
    if relatives.named:
        result.warnings += _notes_on_related(curve, related, result)
    result.health = [changes_in(signals) for signals in series.signals]
    for number, changes in enumerate(result.health, 1):
        seed = f"In seed {number} of {len(result.health)}: " if len(result.health) > 1 else ""
        result.warnings += [seed + warning for warning in health_warnings(changes)]
    result.sketch = sketch(diagnosed.forecaster) if diagnosed.forecaster else ""
    lines = curve_series(curve, diagnosed.forecaster, max(at, default=math.inf))
    group = Group(name=series.name or series.y, colour=COLOURS[0], series=lines)
    result.drawn = Chart(x_label=series.x, y_label=series.y, groups=[group], from_zero=False)
    result.basis = basis_of([(series.name, cost, diagnosed.forecaster)])
    return result


def _notes_on_related(curve: Curve, related: Sequence[RelatedRun], result: Fit) -> list[str]:
    unused = [run.name for run in related if not run.can_inform(curve)]
    needs = f"start before {compact(curve.compute[-1])} and go past {compact(LEAST_LEAD * curve.compute[-1])}"
    notes = [f"Not used, since a related run must {needs}: {', '.join(unused)}."] if unused else []
    if result.forecast and not result.leaned_on and any(run.can_inform(curve) for run in related):
        notes.append("No related run matches this one so far, so the forecast follows the run's own trend.")
    return notes


def names_of(sources: Sequence[str | Path] | Path) -> list[str]:
    return [str(sources)] if isinstance(sources, str | Path) else [str(source) for source in sources]


def as_fraction(score: float | None, score_range: tuple[float, float] | None, what: str = "target") -> float | None:
    low, high = score_range or (0, 1)
    # An empty range is refused with the log, whose message is the clearer one.
    if score is None or not low < high:
        return None
    if score == low and what == "ceiling":
        raise UserError(f"A ceiling of {score:g} leaves no room for any score. Give a higher one.")
    if low <= score <= high:
        return (score - low) / (high - low)
    if score_range:
        raise UserError(f"The {what} {score:g} is outside the range {low:g}..{high:g}. Give it in the log's units.")
    raise UserError(f"The {what} {score:g} is not a fraction. Give a score between 0 and 1, such as 0.6.")


def amount_and_unit(at: float | str) -> tuple[float, str | None]:
    """Take apart a compute such as 500, "500 steps" or "1e21 FLOPs". The unit comes back in lower-case words."""
    if not isinstance(at, str):
        return at, None
    if money := re.fullmatch(r"\s*\$\s*([\d,.]+)\s*", at):
        at = f"{re.sub(r',(?=[0-9]{3}(?![0-9]))', '', money[1])} {MONEY.unit}"
    if not (match := re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\W\d_].*)?", at)):
        raise UserError(
            f"--at {at} is not an amount of compute. Write it like 500, '500 steps', '1e21 flops' or '$500'."
        )
    return float(match[1]), words_of(match[2]) if match[2] else None


def check_computes(computes: Sequence[float], curves: Sequence[Curve], unit: str) -> None:
    farthest = _FARTHEST_REACH * min(curve.compute[-1] or math.inf for curve in curves)
    # A point at 0 is the model before any training, which is the same in every unit.
    first = max(next((each for each in curve.compute[:2] if each), 0) for curve in curves)
    for compute in computes:
        if not (math.isfinite(compute) and 0 <= compute <= farthest):
            raise UserError(f"Cannot forecast at {compute:g}. Give a compute of 0 or more, in the unit of '{unit}'.")
        if compute < first:
            last = max(curve.compute[-1] for curve in curves)
            raise UserError(
                f"Cannot forecast at {compute:g}, which is below the first trained point. The compute is counted in "
                f"'{unit}', and the points run from {compact(first)} to {compact(last)}. Give --at in that unit."
            )
