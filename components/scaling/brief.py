"""What `fit` and `compare` tell a person. The terminal, the page and a notebook only lay it out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from rlscale.components.core.units import count_of, first_few
from rlscale.components.scaling.advice import Target
from rlscale.components.scaling.chart import Chart
from rlscale.components.scaling.estimate import Estimate, ScoreRange, percent
from rlscale.components.scaling.forecast import Forecaster
from rlscale.components.scaling.measure import Cost, Measure, dollars

_MOST_NAMED = 4


class Fact(BaseModel):
    label: str
    figure: str
    sentence: str
    """It holds the figure too, so that the sentences alone make a paragraph."""


class Panel(BaseModel):
    """One run in detail."""

    name: str
    advice: str
    is_stopped: bool
    sentences: list[str]
    chart: Chart


class Brief(BaseModel):
    title: str = ""
    """The decision, in a few words."""
    scope: str = ""
    """What was read, and how it is compared."""
    verdict: str = ""
    """The decision, in sentences."""
    facts: list[Fact] = []
    chart: Chart | None = None
    headings: list[str] = []
    rows: list[list[str]] = []
    panels: list[Panel] = []
    basis: list[str] = []
    """Where the costs and the intervals come from."""
    details: list[str] = []
    hint: str = ""
    """Which flag would give a better answer. It is of no use to somebody who is sent the page."""

    @property
    def paragraph(self) -> str:
        return " ".join(filter(None, [self.verdict, *(fact.sentence for fact in self.facts)]))


def table_of(cells: list[dict[str, str]]) -> tuple[list[str], list[list[str]]]:
    """Turn rows of cells by their headings into headings and rows, leaving out the columns that are empty."""
    headings = [heading for heading in (cells[0] if cells else ()) if any(row[heading] for row in cells)]
    return headings, [[row[heading] for heading in headings] for row in cells]


def expected_score(forecast: Estimate | None, place: str) -> Fact:
    if forecast is None:
        return Fact(label=f"Expected score at {place}", figure="unknown", sentence=f"Its score at {place} is unknown.")
    sentence = (
        f"At {place} it should score {forecast.score:.3f}, "
        f"and nine times in ten between {forecast.low:.3f} and {forecast.high:.3f}."
    )
    return Fact(label=f"Expected score at {place}", figure=f"{forecast.score:.3f}", sentence=sentence)


def way_to_target(target: Target, units: ScoreRange, measure: Measure) -> Fact:
    goal, reach = f"{units.of(target.score):g}", measure.place(target.within)
    if not target.has_ground:
        return Fact(label=f"To reach {goal}", figure="unknown", sentence=f"Its chance of reaching {goal} is unknown.")
    missed = f"The chance that it falls short of {goal} by {reach} is {percent(1 - target.probability)}"
    if target.compute.value is None:
        sentence = f"{missed}, and what comes after that is unknown."
        return Fact(label=f"Chance of {goal} by {reach}", figure=percent(target.probability), sentence=sentence)

    def where(name: str) -> str:
        place = measure.place(getattr(target.compute, name))
        return f"{place} ({dollars(getattr(target.money, name))} in all)" if target.money else place

    sentence = f"It should reach {goal} at {where('value')}"
    if target.compute.high is None:
        sentence += f", and hardly before {where('low')}. {missed}."
    else:
        sentence += f", and nine times in ten between {where('low')} and {where('high')}."
    figure = dollars(target.money.value or 0) if target.money else measure.amount(target.compute.value)
    return Fact(label=f"To reach {goal}", figure=figure, sentence=sentence)


def basis_of(runs: Sequence[tuple[str, Cost | None, Forecaster | None]]) -> list[str]:
    """Say how runs were priced, and what their intervals rest on."""
    prices = once_each({name: cost.basis if cost else () for name, cost, _ in runs})
    widths = [each.width for _, _, each in runs if each and each.width.cases]
    if len(widths) == len(runs) == 1:
        return [*prices, str(widths[0])]
    if not widths:
        return prices
    least, most = (f"{pick(each.factor for each in widths):.2f}" for pick in (min, max))
    factors = least if least == most else f"{least} to {most}"
    whose = count_of(len(widths), "run")
    learned = f"the intervals of {whose} are {factors} times their usual width"
    return [*prices, f"Judging by checked forecasts of your own runs, {learned}."]


def once_each(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Give each of some runs' notes once, after the names of the runs that have it unless all do."""
    owners: dict[str, list[str]] = defaultdict(list)
    for name, own in notes.items():
        for note in dict.fromkeys(own):
            owners[note].append(name)
    return [
        note if len(names) == len(notes) else f"{first_few(names, _MOST_NAMED)}: {note}"
        for note, names in owners.items()
    ]
