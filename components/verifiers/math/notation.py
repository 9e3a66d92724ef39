"""Reading what an answer writes: its notation, its value and its unit. A unit may be left out, but never changed."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

from rlscale.components.verifiers.markup import closing_brace
from rlscale.components.verifiers.math.languages import OTHER_LETTERS, UNSPACED_LETTERS, in_english

_SYMBOLS = str.maketrans(
    {
        "\u2212": "-",
        "\u2013": "-",
        "\u00d7": r"\times ",
        "\u00b7": r"\cdot ",
        "\u00f7": "/",
        "\u03c0": r"\pi ",
        "\u221e": r"\infty ",
        "\u222a": r"\cup ",
        "\u2208": r"\in ",
        "\u2264": r"\le ",
        "\u2265": r"\ge ",
        "\u2260": r"\ne ",
        "\u00b1": r"\pm ",
        "\u2248": r"\approx ",
        "\u00b0": r"^\circ ",
        "\u00b2": "^2",
        "\u00b3": "^3",
        "\u00bd": r"\frac{1}{2}",
        "\u00bc": r"\frac{1}{4}",
        "\u00be": r"\frac{3}{4}",
        "\u00a0": " ",
        "\u202f": " ",
        "\u2009": " ",
        "~": " ",
    }
)
_REWRITES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # A comma is decimal after a lone 0, after groups with dots, or in braces where it cannot part thousands.
        (r"(?<![\d.,}])([1-9]\d{0,2}(?:\.\d{3})+)\{,\}(?=\d)", lambda match: match[1].replace(".", "") + "."),
        (r"(?<![\d.,}])(0|\d{4,})\{,\}(?=\d)", r"\1."),
        (r"(?<=\d)\{,\}(?=\d{1,2}(?!\d)|\d{4})(?!\d\d\{,\})", "."),
        (r"^(-?\d),(?=\d+E[-+]\d+$)", r"\1."),
        (r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
        (r"\\\\(?![A-Za-z]{3}|pi\b)(?:\[\w+\])?", "\0"),
        (r"\\\\", r"\\"),
        (r"\\[()\[\]!]|\\(?:left|right)(?![a-z])\.?|\\[bB]igg?[lr]?(?![a-z])|\\(?:display|text)style", ""),
        (r"\\[,;: ]|\\q?quad", " "),
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\\(le|ge|ne)(?:qslant|q)(?![a-z])", r"\\\1 "),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\(?:mbox|textrm|textbf|textit|textnormal|texttt|mathrm|operatorname)\s*\{", r"\\text{"),
        (r"\\text\{\s*([ei])\s*\}", r" \1"),
        (r"\\text\{(sin|cos|tan|log|ln)\}", r"\\\1 "),
        (r"\\text\{([^A-Za-z{}]*)\}", r" \1 "),
        (r"\\frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
        (r"\\frac\s*(\d)\s*\{", r"\\frac{\1}{"),
        (r"(\\frac\{[^{}]*\})\s*(\d|[a-z])", r"\1{\2}"),
        (r"\\sqrt\s*(\d|[a-z]\b)", r"\\sqrt{\1}"),
        (r"(?:\u221a|(?<![\\a-z])sqrt)\s*(?:\(([^()]*)\)|(\d+|[a-z]))", r"\\sqrt{\1\2}"),
        (r"(?<![\\A-Za-z])pi\b", r"\\pi "),
        (r"\*\*", "^"),
        (r"\^\(([^()]*)\)", r"^{\1}"),
        (r"\^(-?\d{2,}|-\d)", r"^{\1}"),
        (r"\^\s*\{\s*\\circ\s*\}|\\degree", r"^\\circ "),
        (r"\\?%", "%"),
        (r"\\langle(.*?)\\rangle", r"(\1)"),
        (r"^\\text\{ ?\([A-E]\) ?\} ?(?=[-\d\\])", ""),
        (r"\+\s*\\infty", r"\\infty"),
        (r"\\(?:varnothing|emptyset)", r"\\{\\}"),
        (r"(?:, ?)?\\text\{ ?for (?:all|every) [a-z ]*\} ?(?:[a-z](?: ?\\in ?\\mathbb\{[A-Z]\}[^ ,]*)?)?", ""),
        (r"(?<=\d)\^\{?(?:\\text\{)?(st|nd|rd|th)\}*", r"\1"),
        (r"\s+", " "),
        ("\0", r"\\\\"),
    )
]
_WRAPPER = re.compile(r"\\(?:boxed|mathbf|boldsymbol|bm|mathit|underline)\s*\{")
_GROUPED = r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)"
_DECIMAL = rf"(?:(?:{_GROUPED}|\d+)(?:\.\d*)?|\.\d+)"
_PLAIN = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<decimal>{_DECIMAL})(?:[eE](?P<power>[-+]?\d{{1,3}}))?"
    rf"|(?:(?P<whole>\d+)(?: |(?=\\)))?(?:\\frac ?\{{(?P<a>-?\d+)\}} ?\{{(?P<b>\d+)\}}|(?P<c>\d+) ?/ ?(?P<d>\d+))"
    r"|(?P<head>\d*\.\d*)\\(?:overline|bar)\{(?P<cycle>\d+)\})",
    re.ASCII,
)
_ALREADY_TIDY = re.compile(r"-?\d+(?:[.,]\d+)*", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[^\d,()\[\]{}]*(?P<number>(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+),\d+)[^\d,()\[\]]*(?:\^\d)?")
_FROM_A_SPREADSHEET = re.compile(r"-?\d[.,](?P<decimals>\d{2,})E\+(?P<power>\d\d)")
_OPENING, _CLOSING = "([{", ")]}"
LONGEST_ANSWER = 2000

_SYNONYMS = (
    "% percent percentage pct",
    "degree deg",
    "radian rad",
    "dollar usd",
    "euro eur",
    "cent",
    "mm millimeter millimetre",
    "cm centimeter centimetre",
    "m meter metre",
    "km kilometer kilometre",
    "inch in inche",
    "foot ft feet",
    "yard yd",
    "mile mi",
    "mg milligram",
    "g gram",
    "kg kilogram",
    "ton tonne",
    "pound lb",
    "ounce oz",
    "ml milliliter millilitre",
    "l liter litre",
    "gallon gal",
    "second s sec",
    "minute min",
    "hour h hr",
    "day",
    "week",
    "month",
    "year yr",
    "am",
    "pm",
    "celsiu c",
    "fahrenheit f",
    "^2 square sq",
    "^3 cubic",
    "/ per",
)
_UNITS = {word: line.split()[0] for line in _SYNONYMS for word in line.split()}
_SPELT_OUT = {"mph": "mile / hour", "kph": "km / hour", "kmh": "km / hour"}
_MULTIPLIERS = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "myriad": 10**4,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|and|not|no|nor|least|most|plus|minus|factorial|half|halves|thirds?|fourths?|fifths?|tenths?|hundredths?"
    r"|maybe|perhaps|possibly|wrong|incorrect|but|if|unless|sqrt|sin|cos|tan|log|ln)\b|^(?:squared|cubed|k|bn)$"
)
_CURRENCIES = {r"\$": "dollar", "\u20ac": "euro", "\u00a3": "pound"}
_CURRENCY = re.compile(r"(-?) ?(\\\$|\u20ac|\u00a3) ?(.+)")
_LETTERS = f"A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f{OTHER_LETTERS}"
_WORDS = rf"(?:[{_LETTERS}][{_LETTERS}.'/ -]*)"
_POWER = r"(?: ?\^ ?\{?[23]\}?)"
_TRAILING = re.compile(
    rf"(?:(?:\^ ?\\circ|%)(?: ?[CF]\b)? ?|\\text\{{[ /]*{_WORDS}{_POWER}?\}}{_POWER}?[ /]*)+{_WORDS}?$"
    rf"|(?<=[\d}}]) (?:(?=[{_LETTERS}]{{3}}|[{OTHER_LETTERS}]|[ap]\.m){_WORDS}"
    rf"|(?:[ckm]m|[km]g|m[lL]|ft|lb|oz|hr|in|[apAP][mM])\b{_WORDS}?"
    rf"|(?<=\d )[mg](?:/s)?){_POWER}?$|(?<=\d)(?:st|nd|rd|th|[ck]m|kg)\b(?: {_WORDS})?{_POWER}?$"
    rf"|(?<=[\d}}])(?=[{UNSPACED_LETTERS}]){_WORDS}$"
)
_BASE = re.compile(r"([0-9A-F]*\d[0-9A-F]*)_ ?\{? ?(\d+) ?\}?")
_LONGEST_UNIT = 80


def tidy(answer: str) -> str:
    """Rewrite an answer's notation in one standard LaTeX form."""
    if _ALREADY_TIDY.fullmatch(answer):
        return answer
    # A writer that forgot to escape its backslashes leaves control characters in \frac and \text.
    text = answer.replace("\frac", r"\frac").replace("\text", r"\text").replace("\times", r"\times")
    text = in_english(text).strip().removesuffix(".").translate(_SYMBOLS)
    # A dollar sign that is escaped or has no partner is money; the others delimit math.
    if text.count("$") == 1 and re.match(r"-?\$ ?[-\d.]", text):
        text = text.replace("$", r"\$")
    text = re.sub(r"(?<!\\)\$", "", text).strip()
    if len(text) > 4 and text.startswith("**") and text.endswith("**"):
        text = text[2:-2]
    while (wrapper := _WRAPPER.search(text)) and (end := closing_brace(text, wrapper.end())) is not None:
        text = f"{text[: wrapper.start()]} {text[wrapper.end() : end]} {text[end + 1 :]}"
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.strip().removesuffix(".").strip()
    while text.startswith("{") and closing_brace(text, 1) == len(text) - 1:
        text = text[1:-1].strip()
    return text


def with_decimal_point(text: str) -> str:
    """Read a text's one bare comma as a decimal comma, unless it could part thousands."""
    if not (match := _DECIMAL_COMMA.fullmatch(text)) or re.fullmatch(_GROUPED, match["number"]):
        return text
    return text.replace(match["number"], match["number"].replace(".", "").replace(",", "."))


def rounded_gold(gold: str) -> str | None:
    """Warn of a gold such as 1.23457E+11, which is what a spreadsheet saves for a long number."""
    match = _FROM_A_SPREADSHEET.fullmatch(gold)
    if match and len(match["decimals"]) < int(match["power"]):
        return "an answer in scientific notation, whose last digits a spreadsheet may have lost"
    return None


def squeezed(text: str) -> str:
    """Remove the spaces that mean nothing."""
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=\d), (?=\d{3})", ";", text))


@lru_cache(maxsize=4096)
def plain_number(text: str) -> Fraction | None:
    """Return the exact value of an integer, a decimal, a fraction or a mixed number."""
    match = _PLAIN.fullmatch(text)
    if not match:
        return None
    if match["decimal"]:
        value = Fraction(re.sub("[, ]", "", match["decimal"])) * Fraction(10) ** int(match["power"] or 0)
    elif match["cycle"]:
        places = len(match["head"].partition(".")[2])
        cycle = Fraction(int(match["cycle"]), (10 ** len(match["cycle"]) - 1) * 10**places)
        value = Fraction(f"0{match['head']}0") + cycle
    elif denominator := int(match["b"] or match["d"]):
        value = int(match["whole"] or 0) + Fraction(int(match["a"] or match["c"]), denominator)
    else:
        return None
    return -value if match["sign"] == "-" else value


def split_outside_brackets(text: str, separator: re.Pattern[str]) -> list[str]:
    parts, start, depth, position = [], 0, 0, 0
    while position < len(text):
        if depth == 0 and (match := separator.match(text, position)):
            parts.append(text[start:position].strip())
            start = position = match.end()
            continue
        depth += (text[position] in _OPENING) - (text[position] in _CLOSING)
        position += 1
    return [*parts, text[start:].strip()]


def bracketed(text: str) -> tuple[str, str] | None:
    """Return the brackets and what is inside them, if one pair holds all of the text."""
    is_set = text.startswith(r"\{") and text.endswith(r"\}")
    if not is_set and not (text[:1] in ("(", "[") and text[-1:] in (")", "]")):
        return None
    inside = text[2:-2] if is_set else text[1:-1]
    depth = 0
    for character in inside:
        if (depth := depth + (character in _OPENING) - (character in _CLOSING)) < 0:
            return None
    return "{}" if is_set else text[0] + text[-1], inside.strip()


@dataclass(frozen=True)
class Quantity:
    value: str
    scale: int = 1
    unit: tuple[str, ...] = ()
    """Known units in standard spelling."""
    nouns: frozenset[str] = frozenset()
    """What is counted, such as apples."""

    def agrees_in_unit(self, other: "Quantity") -> bool:
        if not ((self.unit or self.nouns) and (other.unit or other.nouns)):
            return True
        return self.unit == other.unit and bool(self.unit or self.nouns & other.nouns)


def read_quantity(text: str) -> Quantity:
    if base := _BASE.fullmatch(text):
        return Quantity(base[1], unit=(f"base {base[2]}",))
    value, written = text, ""
    if money := _CURRENCY.fullmatch(value):
        value, written = money[1] + money[3], _CURRENCIES[money[2]]
    if (trailing := _TRAILING.search(value, max(0, len(value) - _LONGEST_UNIT))) and trailing.start() > 0:
        words = re.sub(r"\\text|[{}.]", "", re.sub(r"\^ ?\\circ", " degree ", trailing.group().replace("}", "} ")))
        if _CHANGES_THE_VALUE.search(words.casefold().strip()):
            return Quantity(text)
        value, written = value[: trailing.start()].strip(), f"{written} {words.casefold()}"
    scale, unit, nouns = 1, [], set()
    written = " ".join(_SPELT_OUT.get(word, word) for word in written.split()).replace("squared", "^2")
    for word in re.findall(rf"\^ ?\d|[%/]|[{_LETTERS}]+", re.sub(r"\bin (?=[a-z])|^ ?(?:st|nd|rd|th)\b", "", written)):
        singular = word.replace(" ", "").removesuffix("s") or word
        if singular in _MULTIPLIERS:
            scale *= _MULTIPLIERS[singular]
        elif singular in _UNITS:
            unit.append(_UNITS[singular])
        elif singular != "unit":
            nouns.add(singular)
    # "square cm" is "cm^2", while the order of a rate's units matters.
    ordered = sorted(dict.fromkeys(unit), key=lambda word: word.startswith("^"))
    return Quantity(value, scale, tuple(ordered), frozenset(nouns))
