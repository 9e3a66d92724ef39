"""Columns that tell a table's rows apart: as seeds of one recipe, or as series that must not be averaged."""

import re
import shlex
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlscale.components.core.errors import UserError
from rlscale.components.core.rows import column_key
from rlscale.components.core.units import first_few
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.logs.names import is_setting, score_rank, words_of
from rlscale.components.scaling.logs.table import Rows, Table, is_numeric

_SERIES_NAME = re.compile(
    r"run|run_id|run_name|run_uuid|experiment|type|split|mode|phase|kind|model|arm|recipe|suite|dataset|sheet"
)
_PART_OF_A_STEP = re.compile(
    r"(.* )?(samples?|problem|prompt|question|example|task|item|completion|response|generation|rollout|episode|"
    r"attempt|group|(mini|micro)?batch|epoch|(?<!lora )rank|worker|gpu|shard)( (id|idx|index|no|number))?"
    r"|(inner|micro|mini|local|ppo) (step|iter)|id|idx|index|i"
)
_MOST_SERIES = 50
_MOST_LISTED = 12
_FEWEST_STEPS_OF_A_SERIES = 3
_FEWEST_STEPS_THAT_SHOW_AN_ORDER = 12


class SeveralRuns(UserError):
    """A table holds several runs. `runs` has the rows of each, by its name."""

    def __init__(self, message: str, runs: dict[str, Rows]) -> None:
        super().__init__(message)
        self.runs = runs


def label_text(label: object) -> str:
    return f"{label:.15g}" if isinstance(label, float) else str(label)


def choose_one(options: Iterable[str], heading: str = "Choose one:") -> str:
    return f"{heading}\n  " + first_few(list(options), _MOST_LISTED, "\n  ")


def split_seeds(table: Table, rows: Rows) -> list[Rows]:
    """Return, for each seed, all of its rows in the table. It is `rows` that decide whether there are seeds."""
    column = next((each for name, each in table.columns.items() if column_key(name) == "seed"), None)
    if column and len(labels := column.on(rows).cells) == len(rows):
        distinct = np.unique(labels)
        # A seed that changes on nearly every row is a sampling seed, not a repeat of the run.
        if 1 < len(distinct) <= min(_MOST_SERIES, len(rows) // 2):
            return [column.rows[column.cells == seed] for seed in distinct.tolist()]
    return [np.arange(table.length)]


def require_one_series(table: Table, rows: Rows, compute: Floats, score: Floats) -> None:
    """Refuse a table that mixes two runs, or evaluation with training, since neither has the curve of the mix."""
    has_repeats = len(np.unique(compute)) < len(compute)
    has_seeds = len(split_seeds(table, rows)) > 1
    for name, whole in table.columns.items():
        is_telling = bool(_SERIES_NAME.fullmatch(column_key(name)))
        if column_key(name) == "seed" or not (is_telling or has_repeats or is_setting(name)) or whole.is_constant:
            continue
        labels = whole.on(rows).cells
        distinct = list(dict.fromkeys(labels.tolist()))
        if is_telling:
            is_mixed = len(distinct) > 1
        elif len(labels) == len(rows) and 1 < len(distinct) <= min(_MOST_SERIES, len(rows) // 2):
            is_mixed = _tells_series_apart(table, name, rows, compute)
        else:
            is_mixed = False
        if is_mixed:
            names = {f"{name}={label_text(label)}": label for label in distinct}
            options = choose_one(f"--where {shlex.quote(each)}" for each in names)
            message = f"{table.origin} mixes several series, told apart by '{name}'. {options}"
            if is_telling or not (is_setting(name) or is_numeric(whole)):
                raise UserError(message)
            if not is_setting(name):
                message += "\nIf that column numbers the samples of one run, rename it 'sample'."
            raise SeveralRuns(message, {each: whole.rows[whole.cells == label] for each, label in names.items()})
    names_its_rows = has_seeds or any(_PART_OF_A_STEP.fullmatch(words_of(name)) for name in table.columns)
    if has_repeats and not names_its_rows and _keep_their_order(compute, score):
        raise UserError(
            f"{table.origin} has several scores for each step, and they keep their order from step to step as those "
            "of different runs do. Add a column 'run' that names each row's run. If they are samples of one run, "
            "number them in a column 'sample'."
        )


def _tells_series_apart(table: Table, name: str, rows: Rows, compute: Floats) -> bool:
    column = table.columns[name].on(rows)
    labels = np.unique(column.cells).tolist()
    steps = [np.unique(compute[column.cells == label], return_counts=True) for label in labels]
    distinct, pairs = len(np.unique(compute)), sum(len(own) for own, _ in steps)
    if not is_numeric(column) and pairs - distinct > (len(rows) - distinct) / 2:
        return True
    if _PART_OF_A_STEP.fullmatch(words_of(name)) or score_rank(name) is not None:
        return False
    # A setting that changes within one run, or when it is resumed, has values that last briefly or come in late.
    early = max(np.unique(compute)[:2].max(), compute.min() + np.ptp(compute) / 4)
    lasting = [own for own, _ in steps if len(own) >= _FEWEST_STEPS_OF_A_SERIES]
    if sum(own[0] <= early for own in lasting) < 2:
        return False
    if is_setting(name):
        return pairs - distinct >= distinct / 4 or (len(lasting) == len(steps) and _take_turns(column.cells, compute))
    goes_with_the_seed = all(column.on(seed).is_constant for seed in split_seeds(table, rows))
    if goes_with_the_seed:
        return False
    # A run has as many rows at one step as at the next, where the count of an outcome, such as "cut off", wavers.
    return pairs - distinct >= _FEWEST_STEPS_OF_A_SERIES and all((np.diff(counts) <= 0).all() for _, counts in steps)


def _take_turns(labels: NDArray[Any], compute: Floats) -> bool:
    """Say whether a few labels keep alternating along the compute, as those of runs that share no step do."""
    in_order = labels[np.argsort(compute, kind="stable")]
    changes = int(np.sum(in_order[1:] != in_order[:-1]))
    return changes >= max(len(labels) / 3, 4 * len(np.unique(labels)))


def _keep_their_order(compute: Floats, score: Floats) -> bool:
    """Say whether each step's first score is nearly always above its last, or nearly always below it."""
    firsts = np.flatnonzero(np.r_[True, np.diff(compute) != 0])
    lasts = np.r_[firsts[1:], len(compute)] - 1
    gaps = (score[lasts] - score[firsts])[lasts > firsts]
    if len(gaps) < max(_FEWEST_STEPS_THAT_SHOW_AN_ORDER, len(firsts) / 2):
        return False
    return bool(max(np.mean(gaps > 0), np.mean(gaps < 0)) >= 0.9)
