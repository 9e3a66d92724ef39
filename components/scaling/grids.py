"""Which value of each setting in a grid is best, and how that changes with compute.

Cheng et al. (arXiv 2603.12151) ask the same of rollouts for each prompt. docs/budgets.md has the method.
"""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby

import numpy as np
from pydantic import BaseModel, JsonValue

from rlscale.components.core.units import compact
from rlscale.components.scaling.chart import COLOURS, Chart, Group, Series
from rlscale.components.scaling.curve import SeedError
from rlscale.components.scaling.diagnosis import diagnose
from rlscale.components.scaling.estimate import Estimate, Floats, percent, summarise
from rlscale.components.scaling.forecast import TESTED_REACH
from rlscale.components.scaling.pairs import DEFAULT_SEED_SPREAD, Entry
from rlscale.components.scaling.ranking import (
    DEVIATIONS,
    RankingSettings,
    chance_of_highest,
    draw_luck,
    levels_at,
    quantiles_of,
)

SURE = 0.975
"""A value is called the best only with this chance."""
_MOST_BUDGETS = 6
# A tier ends on a whole step, so arms that went equally far end a little apart.
_ROUNDING_OF_STEPS = 1.05


@dataclass(frozen=True)
class Cell:
    entry: Entry
    values: dict[str, JsonValue]
    blocks: Sequence[Hashable] = ()
    """Whatever else tells cells apart, such as the recipe that the grid was spread over."""


class ValueScore(Estimate):
    """The mean score of the arms that have one value, over the rest of the grid."""

    value: JsonValue
    probability_best: float


class AtCompute(BaseModel):
    compute: float
    """The FLOPs of training for each arm."""
    best: JsonValue
    """None unless one value is surely the best. Where null is itself a value, `is_sure` tells the two apart."""
    is_sure: bool
    values: list[ValueScore]

    @property
    def leader(self) -> ValueScore:
        return max(self.values, key=lambda each: each.probability_best)


class Setting(AtCompute):
    """The inherited fields are for the most compute at which all arms can be judged."""

    key: str
    by_compute: list[AtCompute]
    answer: str = ""

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Give headings and a row for each amount of compute."""
        headings = ["FLOPs an arm", *(_label(each.value) for each in self.values), "Best"]
        return headings, [
            [compact(each.compute), *map(str, each.values), _label(each.best) if each.is_sure else "cannot tell"]
            for each in self.by_compute
        ]

    def chart(self) -> Chart:
        groups, computes = [], [each.compute for each in self.by_compute]
        for (column, own), colour in zip(enumerate(self.values), cycle(COLOURS)):
            levels, name = [each.values[column] for each in self.by_compute], _label(own.value)
            notes = [f"{name}\n{level} at {compact(at)}" for level, at in zip(levels, computes, strict=True)]
            groups.append(Group(name=name, colour=colour, series=[Series.of("solid", computes, levels, notes)]))
        return Chart(x_label="Training FLOPs for each arm", y_label="Mean score", groups=groups)


def compare_settings(cells: Sequence[Cell]) -> list[Setting]:
    """Compare the values of each key at equal compute. A key whose values cannot be told apart yet is left out."""
    if not cells or not len(budgets := _budgets(cells)):
        return []
    design = _Design(cells)
    keys = [key for key in cells[0].values if design.can_compare(key)]
    if not keys:
        return []
    tables = np.array([_levels_by_luck(cell.entry, budgets) for cell in cells])
    luck = draw_luck(len(cells), RankingSettings())
    normal = np.random.default_rng(3).standard_normal(luck.shape)
    found: dict[str, list[AtCompute]] = {key: [] for key in keys}
    for compute, table in zip(budgets, tables.swapaxes(0, 1), strict=True):
        squares, freedom = design.residuals(table[:, len(DEVIATIONS) // 2])
        error = SeedError.pooled([cell.entry.curve for cell in cells], DEFAULT_SEED_SPREAD, squares, freedom)
        draws = levels_at(luck, table) + np.array([error.draws(each) for each in normal])
        for key in keys:
            found[key].append(_at_compute(compute, design.values[key], design.means(key) @ draws))
    settings = [Setting(**dict(ladder[-1]), key=key, by_compute=ladder) for key, ladder in found.items()]
    for setting in settings:
        setting.answer = _answer(setting)
    return settings


def _budgets(cells: Sequence[Cell]) -> Floats:
    """List the computes, a factor of 2 apart, that every arm has reached or can be forecast to."""
    curves = [cell.entry.curve for cell in cells]
    ends = [curve.compute[-1] for curve in curves]
    last = min(ends) if max(ends) <= _ROUNDING_OF_STEPS * min(ends) else min(max(ends), TESTED_REACH * min(ends))
    first = max(curve.compute[curve.compute > 0][0] for curve in curves)
    budgets = last / 2.0 ** np.arange(_MOST_BUDGETS)[::-1]
    return np.asarray(budgets[budgets >= first])


def _levels_by_luck(entry: Entry, budgets: Floats) -> Floats:
    """Tabulate a run's level as [budget, luck]. One that has collapsed is held at its last score."""
    curve = entry.curve
    table = np.repeat(np.interp(budgets, curve.compute, curve.score)[:, None], len(DEVIATIONS), axis=1)
    if (ahead := budgets > _ROUNDING_OF_STEPS * curve.compute[-1]).any():
        diagnosed = diagnose(curve, entry.related)
        if diagnosed.forecaster and not diagnosed.is_down:
            table[ahead] = quantiles_of(diagnosed.forecaster.mixture(budgets[ahead]))
    return table


class _Design:
    """Takes a cell's level for a sum, of one effect for each of its values and blocks, so cells may be missing."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.values = {
            key: list({repr(c.values[key]): c.values[key] for c in cells}.values()) for key in cells[0].values
        }
        factors: dict[str | int, Sequence[Hashable]] = {
            key: [repr(c.values[key]) for c in cells] for key in self.values
        }
        factors |= dict(enumerate(zip(*(cell.blocks for cell in cells), strict=True)))
        self._columns = {
            name: np.array([[label == level for level in dict.fromkeys(labels)] for label in labels], dtype=float)
            for name, labels in factors.items()
        }
        self._matrix = np.hstack(list(self._columns.values()))
        self._inverse = np.linalg.pinv(self._matrix, 1e-9)

    def can_compare(self, key: str) -> bool:
        wanted = self._typical_cells(key)
        return len(wanted) > 1 and np.allclose(wanted @ self._inverse @ self._matrix, wanted)

    def means(self, key: str) -> Floats:
        """Return the weights [value, cell] that give each value's mean over all other factors."""
        return np.asarray(self._typical_cells(key) @ self._inverse)

    def residuals(self, levels: Floats) -> tuple[float, int]:
        """Return the sum of the squares that the effects leave unexplained, and its degrees of freedom."""
        left = levels - self._matrix @ (self._inverse @ levels)
        return float(left @ left), len(levels) - int(np.linalg.matrix_rank(self._matrix))

    def _typical_cells(self, key: str) -> Floats:
        count = len(self.values[key])
        widths = {name: columns.shape[1] for name, columns in self._columns.items()}
        return np.hstack([np.eye(count) if name == key else np.full((count, n), 1 / n) for name, n in widths.items()])


def _at_compute(compute: float, values: Sequence[JsonValue], draws: Floats) -> AtCompute:
    chances = chance_of_highest(draws)
    scores = [
        ValueScore(value=value, probability_best=chance, **dict(summarise(own.clip(0, 1))))
        for value, chance, own in zip(values, chances, draws, strict=True)
    ]
    is_sure = bool(chances.max() >= SURE)
    best = values[int(chances.argmax())] if is_sure else None
    return AtCompute(compute=compute, best=best, is_sure=is_sure, values=scores)


def _answer(setting: Setting) -> str:
    leader, place = setting.leader, f"At {compact(setting.compute)} FLOPs an arm"
    name = _label(leader.value)
    if setting.is_sure:
        answer = f"{place}, the best {setting.key} is {name}, with a mean score of {leader.spelt_out()}."
    else:
        chance = percent(leader.probability_best)
        answer = f"{place}, no value of {setting.key} is surely the best. The likeliest is {name}, at {chance}."
    sure = (each for each in setting.by_compute if each.is_sure)
    spans = [(best, [each.compute for each in span]) for best, span in groupby(sure, lambda each: _label(each.best))]
    if len(spans) > 1:
        return f"{answer} The best changes with compute: {', then '.join(_span(*each) for each in spans)} FLOPs."
    if spans and not setting.is_sure:
        return f"{answer} With less compute the best is {_span(*spans[0])} FLOPs."
    return answer


def _span(best: str, computes: Sequence[float]) -> str:
    first, last = compact(computes[0]), compact(computes[-1])
    return f"{best} at {first}" if first == last else f"{best} from {first} to {last}"


def best_values(settings: Sequence[Setting]) -> str | None:
    """Name the values that are surely the best, in one sentence."""
    if not (sure := [f"{each.key} is {_label(each.best)}" for each in settings if each.is_sure]):
        return None
    return (
        f"On average over the grid, at {compact(settings[0].compute)} FLOPs, the best {', and the best '.join(sure)}."
    )


def _label(value: JsonValue) -> str:
    if isinstance(value, float):
        return f"{value:g}".replace("e-0", "e-")
    return value if isinstance(value, str) else json.dumps(value)
