"""What a trainer prints, read as names and values under a step marker, or by the user's own pattern."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.dtypes import StringDType

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.estimate import Floats
from rlscale.components.scaling.logs.console_lines import ROLLOUT_SHAPE, Form, Marker, Value
from rlscale.components.scaling.logs.console_scan import Scan, undecorated
from rlscale.components.scaling.logs.names import compute_rank
from rlscale.components.scaling.logs.table import (
    Column,
    NoValuesYet,
    Rows,
    Table,
    check_row_count,
    table_of_parts,
    table_of_records,
)

_SETTING = re.compile(r"""(?<![\w/.-])['"]?([A-Za-z][\w.]{0,80}+)(?:=|['"]: )['"]?([\w/.+-]{1,200}+)""")

Records = list[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class _Group:
    """Lines, counted from 0, that have the same names in the same slots."""

    form: Form
    lines: Rows
    values: Sequence[Value]

    @property
    def names(self) -> frozenset[str]:
        return frozenset(each.name for each in self.values)


class _Log:
    """A scan as arrays, in which a slot of many lines is looked up at once."""

    def __init__(self, scan: Scan) -> None:
        self._forms, self._form_ids = list(scan.forms), np.frombuffer(scan.form_ids, np.intc)
        self.length = len(self._form_ids)
        widths = self.of_each_line([form.slots for form in self._forms])
        self._starts, self._numbers = widths.cumsum() - widths, np.frombuffer(scan.numbers)
        self._texts = np.array(scan.texts, dtype=StringDType())
        by_form = np.split(np.argsort(self._form_ids, kind="stable"), np.bincount(self._form_ids).cumsum()[:-1])
        self.lines_of: dict[Form, Rows] = dict(zip(self._forms, by_form, strict=True))

    def of_each_line(self, of_each_form: Sequence[Any]) -> Any:
        return np.array(of_each_form)[self._form_ids]

    def cells(self, form: Form, lines: Rows, slot: int) -> Any:
        numbers = self._numbers[self._starts[lines] + slot]
        return self._texts[numbers.astype(np.intp)] if slot in form.texts else numbers

    def counts(self, form: Form, slot: int) -> Floats:
        """Read a slot of all lines of a form as whole numbers."""
        cells = self.cells(form, self.lines_of[form], slot)
        if slot in form.texts:
            cells = np.strings.replace(cells, ",", "").astype(float)
        return np.asarray(np.floor(cells))

    def in_order(self, slots: Sequence[tuple[Form, int]]) -> tuple[Rows, Floats]:
        """Return the lines of some forms, and the whole number in one slot of each."""
        lines = np.concatenate([np.zeros(0, np.intp), *(self.lines_of[form] for form, _ in slots)])
        counts = np.concatenate([np.zeros(0), *(self.counts(form, slot) for form, slot in slots)])
        order = np.argsort(lines, kind="stable")
        return lines[order], counts[order]

    def columns(self, groups: Sequence[_Group], row_of_line: Rows) -> dict[str, list[Column]]:
        parts = defaultdict(list)
        for group in sorted(groups, key=lambda group: group.lines[0]):
            rows = row_of_line[group.lines]
            for value in group.values:
                cells = self.cells(group.form, group.lines, value.slot)
                if value.out_of is not None:
                    cells = cells / np.maximum(self.cells(group.form, group.lines, value.out_of), 1)
                parts[value.name].append(Column(rows, cells))
        return parts


def read_console(text: str, origin: str) -> Table:
    """Read a console log. Raises NoValuesYet if no values stand under a step."""
    scan = Scan()
    scan.add(text)
    return table_of_scan(scan, text, origin)


def table_of_scan(scan: Scan, beginning: str, origin: str) -> Table:
    """Make the table of a scanned log. Its settings are read from the text that it begins with."""
    log = _Log(scan)
    if dictionaries := [
        _Group(form, lines, form.dictionary) for form, lines in log.lines_of.items() if form.dictionary
    ]:
        table = _table_of_dictionaries(log, dictionaries, origin)
    else:
        table = _table_under_markers(log, origin)
    before_first_step = beginning.split("\n", first := int(table.line_of(0)) - 1)[:first]
    return replace(table, settings=_settings(undecorated("\n".join(before_first_step))))


def _table_of_dictionaries(log: _Log, groups: list[_Group], origin: str) -> Table:
    """Place what transformers' Trainer printed by its own step, or else by the progress bar, its epoch or its order."""
    lines = np.sort(np.concatenate([group.lines for group in groups]))
    check_row_count(len(lines), origin)
    parts = log.columns(groups, np.searchsorted(lines, np.arange(log.length)))
    table = table_of_parts(origin, "transformers console log", parts, lines + 1)
    for value in groups[0].values:
        if re.fullmatch(r"(global_)?step(/max_steps)?", value.name):
            return replace(table, axis=value.name)
    of_training = [group.lines for group in groups if not any(name.startswith("eval_") for name in group.names)]
    is_training = np.isin(lines, np.concatenate([np.zeros(0, np.intp), *of_training]))

    def tells_apart(places: Any) -> bool:
        own = places[is_training]
        return bool((own[1:] != own[:-1]).all())

    # Buffered output prints many dictionaries after one bar, and then the bar is not their step.
    if (steps := _bar_positions(log, lines)).all() and tells_apart(steps):
        axis, places = "step", steps
    elif tells_apart(table.columns["epoch"].cells):
        return replace(table, axis="epoch")
    else:
        axis, places = "position", is_training.cumsum().astype(float)
    return replace(table, axis=axis, columns=table.columns | {axis: Column(np.arange(len(lines)), places)})


def _bar_positions(log: _Log, lines: Rows) -> Floats:
    """Return where the training's progress bar stood at some lines."""
    bars = [(form, form.bar) for form in log.lines_of if form.bar]
    drawn_at, positions = log.in_order([(form, bar[0]) for form, bar in bars])
    _, totals = log.in_order([(form, bar[1]) for form, bar in bars])
    if not bars:
        return np.zeros(len(lines))
    seen = Counter(total for _, total in set(zip(positions.tolist(), totals.tolist(), strict=True)))
    # Training's bar is drawn before any evaluation's, though a short one for loading may come first.
    is_own = totals == (totals[0] if seen[totals[0]] > 2 else max(seen, key=seen.__getitem__))
    return np.asarray(np.r_[0, positions[is_own]][np.searchsorted(drawn_at[is_own], lines, side="right")])


def _ways_to_write_a_step(log: _Log) -> dict[str, tuple[Rows, Floats]]:
    """Return the lines and the steps of each shape of marker, with the likeliest first."""
    by_rollout = any(form.is_rollout for form in log.lines_of)
    slots = defaultdict(list)
    for form in log.lines_of:
        for marker in form.markers:
            if (marker.shape == ROLLOUT_SHAPE) == by_rollout:
                slots[marker.shape].append((form, marker.slot))
    shapes = {shape: log.in_order(own) for shape, own in slots.items()}

    def likelihood(shape: str) -> tuple[float, int, int]:
        # A model's own "Step 1:" keeps going back, and AReaL's "Step" starts again at each epoch.
        steps = shapes[shape][1]
        return len(np.unique(steps)) / (1 + np.sum(np.diff(steps) < 0)), len(steps), len(shape.removesuffix("/"))

    return {shape: shapes[shape] for shape in sorted(shapes, key=likelihood, reverse=True)}


def _steps_before_epoch(log: _Log, marked: Rows, steps: Floats) -> Floats:
    """Return, for each marker, the steps of the earlier epochs, if each epoch counts its own."""
    lines, epochs = log.in_order([(form, form.epoch) for form in log.lines_of if form.epoch is not None])
    lines, epochs = lines[lines >= marked[0]], epochs[lines >= marked[0]]
    begins_epoch = np.isin(np.arange(len(marked)), np.searchsorted(marked, lines[np.diff(epochs, prepend=-1) > 0]))
    previous = np.r_[0, steps[:-1]]
    starts_again = begins_epoch & (steps <= steps[0]) & (steps[0] < previous)
    return np.asarray(np.where(starts_again, previous + (steps == 0), 0).cumsum())


def _own_marker(form: Form, shapes: list[str]) -> Marker | None:
    """Return a line's marker of the main shape or, if the line is an evaluation's, that of the next likeliest."""
    by_shape = {marker.shape: marker for marker in form.markers}
    allowed = shapes if form.mentions_held_out else shapes[:1]
    return next((by_shape[shape] for shape in allowed if shape in by_shape), None)


def _groups_by_step(log: _Log) -> tuple[list[_Group], Rows, Floats]:
    """Return the values from the first marker on, the lines with a marker, and each line's step.

    The names of an evaluation's values get "eval/".
    """
    if not (shapes := _ways_to_write_a_step(log)):
        return [], np.zeros(0, np.intp), np.zeros(log.length)
    marked, written = next(iter(shapes.values()))
    every = np.arange(log.length)
    latest = np.maximum(np.searchsorted(marked, every, side="right") - 1, 0)
    before_epoch = _steps_before_epoch(log, marked, written)[latest]
    steps, readings = before_epoch + written[latest], []
    for form, lines in log.lines_of.items():
        if own := _own_marker(form, list(shapes)):
            steps[lines] = before_epoch[lines] + log.counts(form, own.slot)
        readings.append(own.reading if own else form.unmarked)

    opens = log.of_each_line([each.opens_evaluation for each in readings]) & (every >= marked[0])
    closes = ~log.of_each_line([form.is_indented for form in log.lines_of])
    closes[marked] = True
    is_under_evaluation = opens[np.maximum.accumulate(np.where(opens | closes, every, 0))]
    groups = []
    for (form, all_lines), reading in zip(log.lines_of.items(), readings, strict=True):
        lines = all_lines[all_lines >= marked[0]]
        for is_under, prefix in ((False, reading.prefix), (True, reading.prefix or "eval/")) if reading.values else ():
            if len(own_lines := lines[is_under_evaluation[lines] == is_under]):
                values = [each._replace(name=prefix + each.name) for each in reading.values]
                groups.append(_Group(form, own_lines, values))
    return groups, marked, steps


def _without_closing_report(groups: list[_Group], marked: Rows, steps: Floats) -> list[_Group]:
    """Drop what a closing report repeats or brings in, since neither is a value of the last step."""
    is_marked = np.zeros(len(steps), bool)
    is_marked[marked] = True
    beside = {name for group in groups if is_marked[group.lines[0]] for name in group.names}
    steps_with: dict[str, set[float]] = defaultdict(set)
    for group in groups:
        for name in group.names - beside:
            steps_with[name] |= {steps[group.lines].min(), steps[group.lines].max()}
    below = {name for name, own in steps_with.items() if len(own) >= min(2, len(marked) - 1)}
    kept = (
        group if is_marked[group.lines[0]] else replace(group, values=[v for v in group.values if v.name in below])
        for group in groups
    )
    return [group for group in kept if group.values]


def _table_under_markers(log: _Log, origin: str) -> Table:
    """Make a row of each run of lines that have one step and no name twice."""
    groups, marked, steps = _groups_by_step(log)
    groups = _without_closing_report(groups, marked, steps)
    group_of = np.full(log.length, -1)
    for number, group in enumerate(groups):
        group_of[group.lines] = number
    lines = np.flatnonzero(group_of >= 0)
    names, owners = [group.names for group in groups], group_of[lines].tolist()
    begins_row, held = [True] * len(lines), set[str]()
    for place in (np.flatnonzero(np.diff(steps[lines]) == 0) + 1).tolist():
        if begins_row[place - 1]:
            held = set(names[owners[place - 1]])
        if held.isdisjoint(own := names[owners[place]]):
            begins_row[place] = False
            held |= own
    firsts = lines[np.array(begins_row, bool)]
    check_row_count(len(firsts), origin)
    parts = log.columns(groups, np.searchsorted(firsts, np.arange(log.length), side="right") - 1)
    first_names = {value.name: parts[value.name] for value in groups[owners[0]].values} if groups else {}
    parts = first_names | {"step": [Column(np.arange(len(firsts)), steps[firsts])]} | parts
    name = "verl console log" if any(form.is_of_verl for form in log.lines_of) else "console log"
    return replace(table_of_parts(origin, name, parts, firsts + 1), axis="step")


def _settings(text: str) -> dict[str, Any]:
    """Return the settings in some text, but for a name that has several values."""
    seen = defaultdict(set)
    for name, value in _SETTING.findall(text):
        seen[name].add(value)
    return {name: values.pop() for name, values in seen.items() if len(values) == 1}


def read_by_pattern(text: str, origin: str, pattern: str) -> Table:
    """Make a row of each match of a regular expression, and a column of each of its groups."""
    example = r"as in --pattern 'round (?P<step>\d+).*?won (?P<score>[\d.]+)'"
    try:
        compiled = re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise UserError(f"--pattern is not a regular expression ({error}). Write it {example}.") from None
    groups = dict(compiled.groupindex) or {1: {"score": 1}, 2: {"step": 1, "score": 2}}.get(compiled.groups, {})
    if not groups.keys() - {"step"}:
        raise UserError(f"--pattern needs a group for the score, and may have one for the step, {example}.")
    records: Records = []
    line, counted, step = 1, 0, None
    for match in compiled.finditer(text):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        values = {name: match[number] for name, number in groups.items() if match[number]}
        # A match with a step alone sets the step of the matches that follow it.
        step = values.pop("step", step)
        if values:
            records.append((line, values | ({"step": step} if "step" in groups else {"position": len(records) + 1})))
    if not records:
        raise NoValuesYet(f"--pattern matches no score in {origin}. Check it against a line of the file.")
    has_compute = any(compute_rank(name) is not None for name in groups)
    return replace(table_of_records(origin, "pattern", records), axis=None if has_compute else "position")
