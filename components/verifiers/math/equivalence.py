"""Whether an answer is the gold: lists, tuples, labels and units here, and the algebra in symbolic.py."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from types import ModuleType
from typing import TypeVar

from rlscale.components.verifiers.math.notation import (
    Quantity,
    bracketed,
    plain_number,
    read_quantity,
    split_outside_brackets,
    squeezed,
)

_COMMA = re.compile(r"[,;]")
_LIST = re.compile(r"(?:[,;] ?)?(?:\\text\{[ ,]*(?:and|or) ?\}|\b(?:and|or)\b)|[,;]")
_UNION = re.compile(r"\\cup(?![a-z])")
_EQUALS = re.compile(r"(?<![<>!])=")
_COLON = re.compile(":")
_NAME = (
    r"(?:\\text\{[A-Za-z ]+\}|[A-Z][A-Za-z ]+|\\?[A-Za-z]+(?:_\{?\\?\w+ ?\}?)?'?|\\(?:angle|overline) ?\{?[A-Z]+\}?)"
)
_LABEL = re.compile(
    rf"(?P<name>{_NAME}|\((?:{_NAME}, ?)+{_NAME}\)|[A-Za-z]\(\d+\))"
    r"(?: ?\((?P<argument>[a-z])\))? ?(?:=|\\in(?![a-z])|(?<=[a-z]{2}):) ?"
)
_CONDITION = re.compile(r"[<>]|\\(?:le|ge|ne)(?![a-z])")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z](?: ?\\in ?\\mathbb ?\{?R\}?)? ?(?:\||:|\\mid) ?(.+)\\\}")
_MATRIX = re.compile(r"\\begin\{([pb]?matrix)\}(.*)\\end\{\1\}")
_TEXT = re.compile(r"\\text\{([^{}]*)\}")
# A gold of three digits or more, such as 6.67, may be a rounded fraction.
_MAY_BE_ROUNDED = re.compile(r"-?(?=(?:0*\.0*)?[1-9](?:\.?\d){2})\d*\.\d{2,}")
# An answer with so many digits comes from a float, not from rounding by hand.
_FULL_PRECISION = re.compile(r"-?(?=(?:0*\.0*)?[1-9](?:\.?\d){14})\d*\.\d{8,}")
_IS_DECIMAL = re.compile(r"[-+]?[\d,. ]+(?:[eE][-+]?\d+)?")

T = TypeVar("T")


@dataclass(frozen=True)
class Item:
    written: str
    value: str
    label: str | None = None
    argument: str | None = None
    """The x of f(x) = ..."""


def _algebra() -> ModuleType:
    # Imported late: it takes a second, and plain numbers never need it.
    from rlscale.components.verifiers.math import symbolic

    return symbolic


def same_number(*, gold: str, answer: str) -> bool | None:
    """Compare two plain numbers, with or without units. Returns None if either is something else."""
    expected, given = read_quantity(gold), read_quantity(answer)
    if plain_number(expected.value) is None or plain_number(given.value) is None:
        return None
    return None if _rounded_side(expected, given) else _same_quantity(expected, given)


def same_answer(*, gold: str, answer: str) -> bool:
    """Say whether an answer equals the gold. Both must have been through `tidy`."""
    if squeezed(gold) == squeezed(answer):
        return True
    expected = _items(gold)
    given = _items(answer, commas_separate=len(expected) > 1)
    if any(_CONDITION.search(side) or _UNION.search(side) for side in (gold, answer)):
        wanted, offered = ([part for item in side for part in _region_parts(item)] for side in (expected, given))
        if _matched(wanted, offered, _same_value) or _algebra().same_region(gold=wanted, answer=offered):
            return True
    if len(expected) == 1 < len(given) and all(_same_item(expected[0], item) for item in given):
        return True
    if len(expected) == 1 < len(given) and all(item.label for item in given):
        # x = 1, y = 2 for the point (1, 2).
        labels = [str(item.label) for item in given]
        ordered = [item.value for item in sorted(given, key=lambda item: str(item.label))]
        return len(set(labels)) == len(labels) and _same_value(expected[0].value, f"({', '.join(ordered)})")
    return _matched(expected, given, _same_item)


def parses(gold: str) -> bool:
    """Say whether a gold answer can be read as maths. If not, only the same text can match it."""
    return all(_value_parses(part) for item in _items(gold) for part in _region_parts(item))


def _value_parses(value: str) -> bool:
    if parts := _parts(value):
        return all(map(_value_parses, parts[1]))
    if (words := _words(value)) is not None:
        return len(words.split()) <= 3
    number = read_quantity(value).value
    return plain_number(number) is not None or _algebra().parse(number) is not None


def _items(text: str, *, commas_separate: bool = False) -> list[Item]:
    if builder := _SET_BUILDER.fullmatch(text):
        text = builder[1]
    whole = _item(text)
    if not commas_separate and plain_number(read_quantity(whole.value).value) is not None:
        return [whole]
    if (inner := bracketed(whole.value)) and inner[0] == "{}":
        text = ", ".join(dict.fromkeys(split_outside_brackets(inner[1], _LIST)))
    return [_item(each) for part in split_outside_brackets(text, _LIST) if part for each in _both_signs(part)]


def _both_signs(text: str) -> list[str]:
    if not re.search(r"\\(?:pm|mp)(?![a-z])", text):
        return [text]
    signs = (("+", "-"), ("-", "+"))
    return [re.sub(r"\\mp(?![a-z])", mp, re.sub(r"\\pm(?![a-z])", pm, text)) for pm, mp in signs]


def _item(text: str) -> Item:
    text = re.sub(r"(?<=[\d})]) ?\\approx ?-?[\d.]+$", "", text)
    if label := _LABEL.match(text):
        name = squeezed(_TEXT.sub(r"\1", label["name"]))
        return Item(text, text[label.end() :], name, label["argument"])
    return Item(text, text)


def _region_parts(item: Item) -> list[str]:
    is_a_set = _UNION.search(item.value) or bracketed(item.value)
    return split_outside_brackets(item.value if is_a_set else item.written, _UNION)


def _matched(expected: Sequence[T], given: Sequence[T], same: Callable[[T, T], bool]) -> bool:
    """Say whether two lists have the same members, in any order."""
    if len(expected) != len(given):
        return False
    left = list(given)
    for wanted in expected:
        match = next((index for index, candidate in enumerate(left) if same(wanted, candidate)), None)
        if match is None:
            return False
        del left[match]
    return True


def _same_item(gold: Item, answer: Item) -> bool:
    if not (gold.label and answer.label) or gold.label == answer.label or gold.argument or answer.argument:
        value = answer.value
        if gold.argument and answer.argument and gold.argument != answer.argument:
            value = re.sub(rf"(?<![A-Za-z\\]){answer.argument}(?![A-Za-z])", gold.argument, value)
        # In 9 + 8 = 17 the working is not the answer. With a variable in it, it is an equation.
        steps = split_outside_brackets(value, _EQUALS)
        is_working = not re.search(r"(?<![\\A-Za-z])[A-Za-z]", "".join(steps[:-1])) and "=" not in gold.value
        if _same_value(gold.value, steps[-1] if is_working else value):
            return True
    both_equations = "=" in gold.written and "=" in answer.written
    return both_equations and bool(_algebra().same_expression(gold=gold.written, answer=answer.written))


def _parts(value: str) -> tuple[str, list[str]] | None:
    """Return the kind and the members of a tuple, an interval, a set, a matrix or a ratio."""
    if matrix := _MATRIX.fullmatch(value):
        rows = [[cell.strip() for cell in row.split("&")] for row in matrix[2].split(r"\\") if row.strip()]
        is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
        return "()" if is_vector else f"{len(rows)} rows", [cell for row in rows for cell in row]
    if inner := bracketed(value):
        members = split_outside_brackets(inner[1], _COMMA)
        if len(members) > 1 or inner[0] == "{}":
            return inner[0], members
    members = split_outside_brackets(read_quantity(value).value, _COLON)
    return (":", members) if len(members) > 1 else None


def _same_value(gold: str, answer: str) -> bool:
    if squeezed(gold) == squeezed(answer):
        return True
    expected, given = _parts(gold), _parts(answer)
    if expected and given:
        if expected[0] != given[0] or len(expected[1]) != len(given[1]):
            return False
        if expected[0] == "{}":
            return _matched(expected[1], given[1], _same_value)
        units_agree = read_quantity(gold).agrees_in_unit(read_quantity(answer))
        return units_agree and all(map(_same_value, expected[1], given[1]))
    if ratio := expected or given:
        if ratio[0] != ":" or len(ratio[1]) != 2:
            return False
        quotient = rf"\frac{{{ratio[1][0]}}}{{{ratio[1][1]}}}"
        return _same_value(quotient, answer) if expected else _same_value(gold, quotient)
    if _words(gold) is not None or _words(answer) is not None:
        return _bare(gold) == _bare(answer)
    unwrapped = (text[1].strip() if (text := _TEXT.fullmatch(side)) else side for side in (gold, answer))
    return _same_quantity(*map(read_quantity, unwrapped))


def _bare(value: str) -> str:
    return " ".join(_TEXT.sub(r" \1 ", value).casefold().strip(" ().").split())


def _words(value: str) -> str | None:
    """Return a value as words if it is not maths, so that "east" does not equal "seat" as a product of letters."""
    is_text = _TEXT.search(value) or re.search(r"[^\W\d_]{3}|^[Nn]o$", value)
    return _bare(value) if is_text and re.fullmatch(r"(?:[^\W\d_]|[ '.-](?! ?-))+", _bare(value)) else None


def _same_quantity(gold: Quantity, answer: Quantity) -> bool:
    def equal(gold_factor: str = "", answer_factor: str = "") -> bool:
        return _same_scalar(gold, answer, gold_factor, answer_factor)

    if {gold.unit, answer.unit} == {("%",), ()} and not (gold.nouns or answer.nouns):
        if equal("1/100", "") if gold.unit else equal("", "1/100"):
            return True
        # A bare gold of 35 may be a percentage, but 0.35 is not 0.35%.
        return equal() and bool(gold.unit or not 0 < abs(plain_number(gold.value) or Fraction(0)) < 1)
    in_degrees = [side.unit == ("degree",) for side in (gold, answer)]
    if sum(in_degrees) == 1 and r"\pi" in (answer if in_degrees[0] else gold).value:
        return equal(*(r"\pi/180" if each else "" for each in in_degrees))
    return gold.agrees_in_unit(answer) and equal()


def _same_scalar(gold: Quantity, answer: Quantity, gold_factor: str, answer_factor: str) -> bool:
    sides = ((gold, gold_factor or "1"), (answer, answer_factor or "1"))
    exact = [_exact(*side) for side in sides]
    if None not in exact and exact[0] == exact[1]:
        return True
    expected, given = (_latex(*side) for side in sides)
    if rounded := _rounded_side(gold, answer):
        other, factor = (given, gold_factor) if rounded is gold else (expected, answer_factor)
        in_its_unit = rf"\frac{{{other}}}{{{rounded.scale} \cdot {factor or 1}}}"
        return bool(_algebra().rounds_to(in_its_unit, rounded.value))
    if None not in exact:
        return False
    return squeezed(expected) == squeezed(given) or bool(_algebra().same_expression(gold=expected, answer=given))


def _rounded_side(gold: Quantity, answer: Quantity) -> Quantity | None:
    """Return the side that may be a rounding of the other. Two decimals are both exact, however long."""
    if _IS_DECIMAL.fullmatch(answer.value):
        return answer if _FULL_PRECISION.fullmatch(answer.value) and not _IS_DECIMAL.fullmatch(gold.value) else None
    rounds_a_fraction = _MAY_BE_ROUNDED.fullmatch(gold.value) and plain_number(answer.value) is not None
    return gold if rounds_a_fraction or _FULL_PRECISION.fullmatch(gold.value) else None


def _exact(quantity: Quantity, factor: str) -> Fraction | None:
    value, multiple = plain_number(quantity.value), plain_number(factor)
    return None if value is None or multiple is None else value * multiple * quantity.scale


def _latex(quantity: Quantity, factor: str) -> str:
    number = plain_number(quantity.value)
    value = quantity.value if number is None else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
    return value if (factor, quantity.scale) == ("1", 1) else rf"({value}) \cdot {quantity.scale} \cdot {factor}"
