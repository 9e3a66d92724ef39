"""The form of an analysis's answer, and the resampling over problems and seeds that its intervals come from."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
from pydantic import BaseModel

from rlscale.components.scaling.estimate import TAILS, Estimate, Floats

Cell = str | int | float | None
Verdict = Literal["yes", "no", "cannot tell", "no data"]

_DRAWS = 600
# A verdict needs more than the 90% interval that is shown, since a report makes many.
_SURE = 0.99
_OPENINGS = {"yes": "Yes.", "no": "No.", "cannot tell": f"Cannot tell, since a yes or a no must be {_SURE:.0%} sure."}


class Line(BaseModel):
    name: str
    x: list[float]
    y: list[Estimate]
    dashed: bool = False


class Plot(BaseModel):
    x_label: str
    y_label: str
    lines: list[Line]
    log_x: bool = True
    ordered: bool = False
    """The lines are stages of one run, and are shaded from light to dark."""


class Table(BaseModel):
    name: str
    headings: list[str]
    rows: list[list[Cell]]


class Section(BaseModel):
    answer: str
    verdict: Verdict = "cannot tell"
    """The answer to the section's question, as `TITLES` words it."""
    figures: dict[str, Estimate] = {}
    plot: Plot | None = None
    tables: list[Table] = []
    warnings: list[str] = []
    needs: str | None = None
    """If there is no data, the setting that would provide it."""

    def concluding(self, verdict: Verdict, opening: str | None = None) -> "Section":
        """Return the section with its verdict, which its answer then opens with."""
        return self.model_copy(update={"verdict": verdict, "answer": f"{opening or _OPENINGS[verdict]} {self.answer}"})

    @property
    def finding(self) -> str:
        """The answer, without what it says about data that is lacking."""
        return self.answer.removeprefix(lacking(self.needs).answer).strip() if self.needs else self.answer


class Analyses(BaseModel):
    """The sections of one model and recipe, with its seeds pooled."""

    name: str
    seeds: int
    sections: dict[str, Section]


TITLES = {
    "thinking": "Does thinking longer help?",
    "turns": "Do more turns help?",
    "sampling": "Do more samples help?",
    "split": "Is the gain from RL, beyond thinking longer?",
    "cost": "Does a query cost more?",
    "ability": "Is it new ability, beyond sharpening?",
    "transfer": "Does the gain transfer?",
    "hacking": "Is the reward being hacked?",
    "health": "Is training healthy?",
}


@lru_cache(maxsize=4)
def _problem_weights(problems: int) -> Floats:
    weights = np.random.default_rng(0).dirichlet(np.ones(problems), _DRAWS + 1)
    weights[0] = 1 / problems
    return weights.T


def resample(values: Floats) -> Floats:
    """Resample values [seed, ..., problem] into means [..., draw], of which draw 0 is the plain mean.

    Every array is resampled alike, so the difference of two results is a paired one.
    """
    seeds, problems = len(values), values.shape[-1]
    rng = np.random.default_rng(1)
    # Half a problem's worth of doubt, so that scores of all 0 or all 1 are not taken for certain.
    doubt = rng.normal(0, 0.5 / problems, (*values.shape[1:-1], _DRAWS + 1))
    if seeds > 1:
        rng = np.random.default_rng(2)
        students = rng.standard_normal((seeds, _DRAWS + 1)) / np.sqrt(
            rng.chisquare(seeds - 1, _DRAWS + 1) / (seeds - 1)
        )
        means = values.mean(axis=-1)
        doubt += np.tensordot(means - means.mean(axis=0), students, (0, 0)) / np.sqrt(seeds * (seeds - 1))
    doubt[..., 0] = 0
    return np.asarray(values.mean(axis=0) @ _problem_weights(problems) + doubt)


def estimate(draws: Floats) -> Estimate:
    low, high = np.quantile(draws[1:], TAILS)
    return Estimate(score=draws[0], low=min(low, draws[0]), high=max(high, draws[0]))


def surely_positive(draws: Floats) -> bool:
    return bool(np.mean(draws[1:] > 0) >= _SURE)


def slope(x: Floats, draws: Floats) -> Floats:
    """Return the slope of the least-squares line through each draw of [x, draw]."""
    centred = x - x.mean()
    return np.asarray(centred @ draws / (centred @ centred))


def verdict_on(gain: Floats) -> Verdict:
    """Say whether a resampled change is a gain."""
    if surely_positive(gain):
        return "yes"
    return "no" if surely_positive(-gain) else "cannot tell"


def lacking(setting: str) -> Section:
    return Section(answer=f"No data for this. {setting}", verdict="no data", needs=setting)


def exact(value: float) -> Estimate:
    return Estimate(score=value, low=value, high=value)


def line(name: str, x: Sequence[float] | Floats, draws: Floats, *, dashed: bool = False) -> Line:
    """Make a plot's line from resampled shares [x, draw]."""
    return Line(name=name, x=list(x), y=[estimate(row.clip(0, 1)) for row in draws], dashed=dashed)


def table_of(name: str, plot: Plot) -> Table:
    rows: list[list[Cell]] = [
        [each.name, x, y.score, y.low, y.high] for each in plot.lines for x, y in zip(each.x, each.y, strict=True)
    ]
    return Table(name=name, headings=["", plot.x_label, plot.y_label, "Low", "High"], rows=rows)


def signed(change: Estimate) -> str:
    return f"{change.score:+z.3f} ({change.low:+z.3f} to {change.high:+z.3f})"
