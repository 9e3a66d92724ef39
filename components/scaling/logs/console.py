"""What a trainer prints, read as names and values under a step marker, or by the user's own pattern."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.logs.names import compute_rank, is_amount_of_a_step, is_loss, score_rank
from rlscale.components.scaling.logs.table import NoValuesYet, Table, table_of_records

_DECORATION = re.compile(r"\([^()\n]{0,80} pid=\d+[^()\n]{0,80}\)|\b(?:INFO|DEBUG|WARNING)\b")
_LETTERS = r"""[^\s:=|│┃,;'"{}\[\]•]{0,200}+"""
_NAME = rf"(?<![\w/@.=-])([^\W\d_]{_LETTERS}(?: (?:[\d.]++[/_]?|\()?[^\W\d_]{_LETTERS}){{0,3}})"
_NUMBER = r"[-+]?(?:(?:\d++(?:[.,]\d++)*+\.?|\.\d++)(?:[eE][-+]?\d++)?|(?i:nan|inf)\b)"
_PAIR = re.compile(rf"""{_NAME}['"]?\s*+[:=|│┃]\s*+['"]?(?:np\.\w+\(|tensor\()?({_NUMBER})(?!:)(%|/[1-9]\d*+|m?s\b)?""")
# With only spaces between a name and its number, a word that follows with no number of its own shows it to be prose.
_BARE_PAIR = re.compile(
    rf"{_NAME}[ \t]++({_NUMBER})(%|/[1-9]\d*+| ?m?s\b)?+(?![\w:/-])"
    r"(?! [^\W\d_][^\d|│┃,;\t]*+(?:[|│┃,;\t]|$))"
)
_SETTING = re.compile(r"""(?<![\w/.-])['"]?([A-Za-z][\w.]{0,80}+)(?:=|['"]: )['"]?([\w/.+-]{1,200}+)""")
_COUNT = r"(?P<step>\d{1,3}(?:,\d{3})++(?!\d)|\d{1,15}+)(?!\.\d|\w)"
_MARKERS = (
    re.compile(
        r"(?i)(?<![\w/])(?P<shape>(?:train(?:ing)?[ _/])?(?:global[ _])?(?:step|iter|iteration|update)"
        rf"""['"]? ?[:=#]?) *+\[? *+{_COUNT}(?P<total> ?/ ?\d[\d,]*+)?"""
    ),
    re.compile(rf"^(?:\s*+\[[^\]]*+\])*?\s*+\[? *+(?P<shape>){_COUNT}(?P<total>/\d++)"),
)
# slime and Miles number these lines by the rollout, and their "step" lines by the update.
_ROLLOUT = re.compile(r"(?<![\w/])(?P<shape>rollout|eval|perf|passrate) (?P<step>\d{1,15}+): (?=\{)")
_EVALUATED = re.compile(r"\bEvaluated (?P<suite>[\w./-]{1,80}+) \(")
_EPOCH = re.compile(r"(?i)\bepoch:? \[?(\d++)")
_HELD_OUT = re.compile(r"(?i)\b(eval|evaluated|evaluation|val|valid|validation|test)\b")
_TRAINER_DICTIONARY = re.compile(r"\{'.*'epoch': [^{}]*\}")
_PROGRESS_BAR = re.compile(r"^ *\d+%\|[^|]*\| *(\d+)/(\d+) \[")

Values = dict[str, Any]
Records = list[tuple[int, Values]]


@dataclass(frozen=True)
class _Marker:
    step: int
    start: int
    end: int


def read_console(text: str, origin: str) -> Table:
    """Read a console log. Raises NoValuesYet if no values stand under a step."""
    lines = _DECORATION.sub("", text.replace("\N{NO-BREAK SPACE}", " ")).split("\n")
    if dictionaries := _dictionaries(lines):
        records, axis = _with_steps(dictionaries, lines)
        name = "transformers console log"
    else:
        records, axis = _under_markers(lines), "step"
        name = "verl console log" if re.search(r"(?<![\w/])step:\d+ - ", text) else "console log"
    table = table_of_records(origin, name, records)
    return replace(table, axis=axis, settings=_settings(lines[: records[0][0] - 1]))


def _pairs(line: str, *, may_be_bare: bool = False) -> Values:
    values: Values = {}
    # The pieces are the text before a pair, then the pair's three groups, and so on.
    pieces = _PAIR.split(line)
    bare = _BARE_PAIR.findall(";".join(pieces[::4])) if may_be_bare else []
    for name, number, ending in [*bare, *zip(pieces[1::4], pieces[2::4], pieces[3::4], strict=True)]:
        ending = ending or ""
        if ending.endswith("s") and not (ending.strip() == "s" and is_amount_of_a_step(name)):
            # A duration is no score, even if it is named reward_calculation.
            continue
        if "," in number or ending == "%":
            # As text, to be read by the rules for any other file's numbers.
            values[name] = number + ending.partition("/")[0]
        elif number.count(".") <= 1:
            is_share = ending.startswith("/") and compute_rank(name) is None
            values[name] = float(number) / (float(ending[1:]) if is_share else 1)
    return values


def _dictionaries(lines: list[str]) -> Records:
    """Return what transformers' Trainer printed, without its closing summary."""
    records = []
    for number, line in enumerate(lines, 1):
        if "'epoch'" in line and (match := _TRAINER_DICTIONARY.search(line)):
            values = _pairs(match[0])
            has_figures = any(is_loss(name) or score_rank(name) is not None for name in values)
            if has_figures and "epoch" in values and "train_runtime" not in values:
                records.append((number, values))
    return records


def _with_steps(records: Records, lines: list[str]) -> tuple[Records, str]:
    """Place dictionaries by their own step, or else by the progress bar, their epoch or their order."""
    for name in records[0][1]:
        if re.fullmatch(r"(global_)?step(/max_steps)?", name):
            return records, name
    is_training = [not any(name.startswith("eval_") for name in values) for _, values in records]

    def tells_apart(places: list[int] | list[float]) -> bool:
        own = [place for place, counts in zip(places, is_training, strict=True) if counts]
        return all(earlier != later for earlier, later in pairwise(own))

    bars = _bar_positions(lines)
    steps = [bars[number - 1] for number, _ in records]
    # Buffered output prints many dictionaries after one bar, and then the bar is not their step.
    if all(steps) and tells_apart(steps):
        return [(number, values | {"step": bars[number - 1]}) for number, values in records], "step"
    if tells_apart([values["epoch"] for _, values in records]):
        return records, "epoch"
    placed = zip(records, accumulate(map(int, is_training)), strict=True)
    return [(number, values | {"position": position}) for (number, values), position in placed], "position"


def _bar_positions(lines: list[str]) -> list[int]:
    """Return where the training's progress bar stood at each line."""
    bars = [_PROGRESS_BAR.match(line) for line in lines]
    totals = Counter(total for _, total in {bar.groups() for bar in bars if bar})
    # Training's bar is drawn before any evaluation's, though a short one for loading may come first.
    first = next((bar[2] for bar in bars if bar), None)
    own = first if first and totals[first] > 2 else max(totals, key=totals.__getitem__, default=None)
    step, positions = 0, []
    for bar in bars:
        if bar and bar[2] == own:
            step = int(bar[1])
        positions.append(step)
    return positions


def _find_markers(lines: list[str]) -> list[dict[int, _Marker]]:
    """Return each way in which the log writes a step, as markers by line, with the likeliest first."""
    rollouts = {index: match for index, line in enumerate(lines) if ": {" in line and (match := _ROLLOUT.search(line))}
    if any(match["shape"] == "rollout" for match in rollouts.values()):
        return [{index: _Marker(int(match["step"]), *match.span()) for index, match in rollouts.items()}]
    shapes: dict[tuple[str, bool], dict[int, _Marker]] = defaultdict(dict)
    for index, line in enumerate(lines):
        for match in (each for pattern in _MARKERS for each in pattern.finditer(line)):
            marker = _Marker(int(match["step"].replace(",", "")), match.start("shape"), match.end())
            shapes[match["shape"].strip(), bool(match["total"])].setdefault(index, marker)

    def likelihood(shape: tuple[str, bool]) -> tuple[float, int, int]:
        # A model's own "Step 1:" keeps going back, and AReaL's "Step" starts again at each epoch.
        steps = [marker.step for marker in shapes[shape].values()]
        falls = sum(later < earlier for earlier, later in pairwise(steps))
        return len(set(steps)) / (1 + falls), len(steps), len(shape[0])

    return [shapes[shape] for shape in sorted(shapes, key=likelihood, reverse=True)]


def _under_markers(lines: list[str]) -> Records:
    markers, *others = _find_markers(lines) or [{}]
    found = list(_values_by_step(lines, markers, others))
    beside = {name for index, _, values in found if index in markers for name in values}
    steps_with = Counter(name for name, _ in {(name, step) for _, step, values in found for name in values})
    # A closing report repeats names or brings in new ones, and neither is a value of the last step.
    below = {name for name, count in steps_with.items() if name not in beside and count >= min(2, len(markers) - 1)}
    records: Records = []
    for index, step, values in found:
        values = values if index in markers else {name: each for name, each in values.items() if name in below}
        last = records[-1][1] if records else {}
        if last.get("step") == step and last.keys().isdisjoint(values):
            last.update(values)
        elif values:
            records.append((index + 1, values | {"step": step}))
    return records


def _values_by_step(
    lines: list[str], markers: dict[int, _Marker], others: list[dict[int, _Marker]]
) -> Iterator[tuple[int, int, Values]]:
    """Yield the values of each line from the first marker on, with its step. Those of an evaluation get "eval/"."""
    step = before_epoch = 0
    first_step = next((marker.step for marker in markers.values()), 0)
    epoch, is_new_epoch, is_under_evaluation = -1, False, False
    for index in range(min(markers, default=len(lines)), len(lines)):
        line, marker = lines[index], markers.get(index)
        if match := _EPOCH.search(line):
            epoch, is_new_epoch = int(match[1]), is_new_epoch or int(match[1]) > epoch
        if marker:
            if is_new_epoch and marker.step <= first_step < step - before_epoch:
                before_epoch = step + (marker.step == 0)
            step, is_new_epoch = before_epoch + marker.step, False
        own = marker or next((each[index] for each in others if index in each and _HELD_OUT.search(line)), None)
        line = f"{line[: own.start]};{line[own.end :]}" if own else line
        if marker or not line[:1].isspace() or not line.strip():
            is_under_evaluation = False
        # Elsewhere, words and numbers with only spaces between them are more likely a model's answer.
        may_be_bare = own is not None or line[:1].isspace()
        first = _PAIR.search(line) or (_BARE_PAIR.search(line) if may_be_bare else None)
        if not first:
            is_under_evaluation |= line.rstrip().endswith(":") and bool(_HELD_OUT.search(line))
            continue
        if evaluated := _EVALUATED.search(line, endpos=first.start()):
            prefix = f"eval/{evaluated['suite']}/"
        else:
            prefix = "eval/" if is_under_evaluation or _HELD_OUT.search(line, endpos=first.start()) else ""
        pairs = _pairs(line, may_be_bare=may_be_bare)
        values = {prefix + name: value for name, value in pairs.items() if name != "step"}
        yield index, before_epoch + own.step if own else step, values


def _settings(lines: list[str]) -> dict[str, Any]:
    """Return the settings that were printed before the first step, but for a name that has several values."""
    seen = defaultdict(set)
    for name, value in _SETTING.findall("\n".join(lines)):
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
