"""Per-problem sample counts from a file."""

from collections import Counter

import numpy as np

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.logs.table import Table, to_numbers


def read_counts(table: Table) -> tuple[Floats, Floats]:
    """Return each problem's number of samples, and its number of correct ones."""
    names = [table.find(name) for name in ("problem_id", "n", "correct")]
    rows = np.unique(np.concatenate([table.columns[name].rows for name in names]))
    for name in names:
        if len(blank := np.setdiff1d(rows, table.columns[name].rows)):
            raise UserError(f"{table.where(blank[0])}: '{name}' is empty. Fill it in, or remove the row.")
    ids = table.columns[names[0]].cells.tolist()
    if str(ids[-1]).casefold() in ("total", "totals", "sum"):
        ids, rows, table = ids[:-1], rows[:-1], table.on(rows[:-1])
    if not ids:
        raise UserError(f"{table.origin} has no problems. Give it one row for each.")
    n, correct = (to_numbers(table, name, whole=True) for name in names[1:])
    are_whole = np.isfinite(n) & (n == n.round()) & (correct == correct.round())
    valid = are_whole & (n >= 1) & (correct >= 0) & (correct <= n)
    if not valid.all():
        bad = int(valid.argmin())
        raise UserError(
            f"{table.where(rows[bad])}: {correct[bad]:g} correct of {n[bad]:g}. "
            "Both must be whole numbers, with n at least 1 and correct between 0 and n."
        )
    problem, count = Counter(ids).most_common(1)[0]
    if count > 1:
        label = f"{problem:g}" if isinstance(problem, float) else problem
        raise UserError(f"{table.origin} has {count} rows for the problem '{label}'. Add them up into one row.")
    return n, correct
