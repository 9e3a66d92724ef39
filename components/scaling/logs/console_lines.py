"""What one line of a console log says: its step markers, and its names and values.

A line is read as a form and its numbers. A trainer prints a few forms again and again, so each is worked out once.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from rlscale.components.scaling.logs.names import compute_rank, is_amount_of_a_step, is_loss, score_rank

_LETTERS = r"""[^\s:=|│┃,;'"{}\[\]•]{0,200}+"""
_NAME = rf"(?<![\w/@.=-])([^\W\d_]{_LETTERS}(?: (?:[\d.]++[/_]?|\()?[^\W\d_]{_LETTERS}){{0,3}})"
_NUMBER = r"[-+]?(?:(?:\d++(?:[.,]\d++)*+\.?|\.\d++)(?:[eE][-+]?\d++)?|(?i:nan|inf)\b)"
_PAIR = re.compile(rf"""{_NAME}['"]?\s*+[:=|│┃]\s*+['"]?(?:np\.\w+\(|tensor\()?({_NUMBER})(?!:)(%|/[1-9]\d*+|m?s\b)?""")
# With only spaces between a name and its number, a word that follows with no number of its own shows it to be prose.
_BARE_PAIR = re.compile(
    rf"{_NAME}[ \t]++({_NUMBER})(%|/[1-9]\d*+| ?m?s\b)?+(?![\w:/-])"
    r"(?! [^\W\d_][^\d|│┃,;\t]*+(?:[|│┃,;\t]|$))"
)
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
_EPOCH = re.compile(r"(?i)\bepoch:? \[?(\d++(?:\.\d++)?)")
_HELD_OUT = re.compile(r"(?i)\b(eval|evaluated|evaluation|val|valid|validation|test)\b")
_TRAINER_DICTIONARY = re.compile(r"\{'.*'epoch': [^{}]*\}")
_PROGRESS_BAR = re.compile(r"^ *\d+%\|[^|]*\| *(\d+)/(\d+) \[")
_OF_VERL = re.compile(r"(?<![\w/])step:\d+ - ")
_DIGITS = re.compile(r"\d+")
_MAY_SAY_SOMETHING = re.compile(r"(?i)[\d:]|nan|inf")
_PLAIN_NUMBER = r"-?\d++(?:\.\d++)?(?:e[-+]?\d++)?"

ROLLOUT_SHAPE = "rollout:"
Span = tuple[int, int]


class Value(NamedTuple):
    name: str
    slot: int
    """Which of its line's numbers this is."""
    out_of: int | None = None
    """The slot of the whole, if the value is written as a share such as 3/10."""


@dataclass(frozen=True)
class Reading:
    """What a line holds once its step marker, if it has one, has been taken out."""

    values: tuple[Value, ...] = ()
    prefix: str = ""
    """It is what marks the values as an evaluation's, where the line itself says so."""
    opens_evaluation: bool = False


@dataclass(frozen=True)
class Marker:
    shape: str
    """The words before the step. A last slash means that a total follows it."""
    slot: int
    reading: Reading


@dataclass(frozen=True)
class Form:
    """All that a line says but for its numbers, which it names by their slots."""

    slots: int = 0
    texts: tuple[int, ...] = ()
    """The slots with a comma or a percent sign, which are read by the rules for any other file's numbers."""
    markers: tuple[Marker, ...] = ()
    unmarked: Reading = Reading()
    dictionary: tuple[Value, ...] = ()
    """What transformers' Trainer printed, unless it is the closing summary."""
    epoch: int | None = None
    bar: tuple[int, int] | None = None
    is_indented: bool = False
    mentions_held_out: bool = False
    is_rollout: bool = False
    is_of_verl: bool = False


class ParsedLine:
    def __init__(self, line: str) -> None:
        self._line = line
        self._slots: dict[Span, int] = {}
        self._counts: set[Span] = set()
        self._names: set[Span] = set()
        self.form = self._form() if _MAY_SAY_SOMETHING.search(line) else Form(is_indented=self._is_indented)
        self.numbers = [line[start:end] for start, end in self._slots]

    @property
    def places(self) -> list[int]:
        """For each slot, the group of `pattern` that holds it."""
        in_order = {span: group for group, span in enumerate(sorted(self._slots), 1)}
        return [in_order[span] for span in self._slots]

    def pattern(self) -> re.Pattern[str] | None:
        """Make a pattern for the lines of the same form, unless some digits of this one mean two things."""
        pieces, done = [], 0
        for start, end in sorted(self._slots):
            if start < done or any(first < end and start < last for first, last in self._names):
                return None
            number = self._line[start:end]
            # A full stop after it would be a part of some numbers, and after a word, 1e-3 would be a part of a name.
            is_bare = self._line[start - 1] == " " and self._line[:start].rstrip()[-1:] not in ":=|│┃"
            is_free = not (is_bare or (start, end) in self._counts or self._line[end : end + 1] == ".")
            own = _DIGITS.sub(r"\\d{1,15}+", re.escape(number))
            if is_free and re.fullmatch(_PLAIN_NUMBER, number):
                own = _PLAIN_NUMBER
            pieces += [self._between(done, start), f"({own})"]
            done = end
        return re.compile("".join(pieces) + self._between(done, len(self._line)))

    def _between(self, start: int, end: int) -> str:
        """Match the text between two slots, in which any digits may change but those of a name."""
        pieces = []
        for digits in _DIGITS.finditer(self._line, start, end):
            is_named = any(first <= digits.start() < last for first, last in self._names)
            pieces += [re.escape(self._line[start : digits.start()]), digits[0] if is_named else r"\d++"]
            start = digits.end()
        return "".join(pieces) + re.escape(self._line[start:end])

    def _slot(self, span: Span, *, is_count: bool = False) -> int:
        if is_count:
            self._counts.add(span)
        return self._slots.setdefault(span, len(self._slots))

    @property
    def _is_indented(self) -> bool:
        return self._line[:1].isspace() and not self._line.isspace()

    def _form(self) -> Form:
        line = self._line
        places: dict[str, tuple[Span, Span]] = {}
        if rollout := _ROLLOUT.search(line):
            places[ROLLOUT_SHAPE] = rollout.span(), rollout.span("step")
        for match in (each for pattern in _MARKERS for each in pattern.finditer(line)):
            shape = match["shape"].strip() + ("/" if match["total"] else "")
            places.setdefault(shape, ((match.start("shape"), match.end()), match.span("step")))
        markers = tuple(
            Marker(shape, self._slot(step, is_count=True), self._reading(_blanked(line, [whole]), may_be_bare=True))
            for shape, (whole, step) in places.items()
        )
        unmarked, dictionary = self._reading(line, may_be_bare=line[:1].isspace()), self._dictionary()
        epoch = self._slot(found.span(1), is_count=True) if (found := _EPOCH.search(line)) else None
        bar = None
        if found := _PROGRESS_BAR.match(line):
            bar = self._slot(found.span(1), is_count=True), self._slot(found.span(2), is_count=True)
        texts = (slot for (start, end), slot in self._slots.items() if {",", "%"} & set(line[start:end]))
        return Form(
            slots=len(self._slots),
            texts=tuple(texts),
            markers=markers,
            unmarked=unmarked,
            dictionary=dictionary,
            epoch=epoch,
            bar=bar,
            is_indented=self._is_indented,
            mentions_held_out=bool(markers and _HELD_OUT.search(line)),
            is_rollout=bool(rollout and rollout["shape"] == "rollout"),
            is_of_verl=bool(_OF_VERL.search(line)),
        )

    def _reading(self, line: str, *, may_be_bare: bool) -> Reading:
        """Read a line's values. Without `may_be_bare`, words and numbers side by side pass for a model's answer."""
        pairs = list(_PAIR.finditer(line))
        bare = list(_BARE_PAIR.finditer(_blanked(line, [each.span() for each in pairs]))) if may_be_bare else []
        if not (first := next(iter(pairs or bare), None)):
            return Reading(opens_evaluation=line.rstrip().endswith(":") and bool(_HELD_OUT.search(line)))
        prefix = "eval/" if _HELD_OUT.search(line, endpos=first.start()) else ""
        if evaluated := _EVALUATED.search(line, endpos=first.start()):
            self._names.add(evaluated.span("suite"))
            prefix = f"eval/{evaluated['suite']}/"
        return Reading(tuple(each for each in self._values([*bare, *pairs]) if each.name != "step"), prefix)

    def _dictionary(self) -> tuple[Value, ...]:
        if "'epoch'" not in self._line or not (match := _TRAINER_DICTIONARY.search(self._line)):
            return ()
        values = self._values(list(_PAIR.finditer(self._line, *match.span())))
        names = {each.name for each in values}
        has_figures = any(is_loss(name) or score_rank(name) is not None for name in names)
        return values if has_figures and "epoch" in names and "train_runtime" not in names else ()

    def _values(self, pairs: list[re.Match[str]]) -> tuple[Value, ...]:
        values = {}
        for pair in pairs:
            name, number, ending = pair[1], pair[2], pair[3] or ""
            self._names.add(pair.span(1))
            if ending.endswith("s") and not (ending.strip() == "s" and is_amount_of_a_step(name)):
                # A duration is no score, even if it is named reward_calculation.
                continue
            if ending == "%":
                values[name] = Value(name, self._slot((pair.start(2), pair.end(3))))
            elif "," in number:
                values[name] = Value(name, self._slot(pair.span(2)))
            elif number.count(".") <= 1:
                is_share = ending.startswith("/") and compute_rank(name) is None
                slot = self._slot(pair.span(2))
                out_of = self._slot((pair.start(3) + 1, pair.end(3)), is_count=True) if is_share else None
                values[name] = Value(name, slot, out_of)
        return tuple(values.values())


def _blanked(line: str, spans: list[Span]) -> str:
    """Put separators in place of some parts of a line, which leaves the rest where it was."""
    pieces, done = [], 0
    for start, end in spans:
        pieces += [line[done:start], ";" * (end - start)]
        done = end
    return "".join(pieces) + line[done:]
