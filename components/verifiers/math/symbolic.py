"""Expressions, equations and sets, read by math-verify's parser. Any of this may hang, so it runs in a worker."""

import logging
import math
import random
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify
from sympy.core.evalf import PrecisionExhausted

_MOST_DIGITS = 200_000
_LARGEST_FACTORIAL = 20_000
_RANGES = ((0.1, 0.9), (1.1, 4), (-4, -0.1), (-3, 3), (5, 40))
# It warns of having no alarm of its own, which works only on a main thread.
logging.getLogger("math_verify").setLevel(logging.ERROR)
_CONVERSION = ConversionConfig(lowercase_symbols=False)


@lru_cache(maxsize=4096)
def parse(text: str) -> Any:
    """Parse the whole text, or return None, since a fragment that parses proves nothing."""
    # The parser would add "3 4" and "2(3)" as if they were mixed numbers, and round decimals.
    if not text or re.search(r"[\d.] [\d.]|\\text|(?<![A-Za-z_{\d])\d+_", text):
        return None
    text = re.sub(r"(?<![_\d])(?<!_\{)(\d+) ?\(", r"\1 \\cdot (", text)
    text = re.sub(
        r"\d*\.\d+", lambda match: "{{(\\frac{{{}}}{{{}}})}}".format(*Fraction(match[0]).as_integer_ratio()), text
    )
    text = re.sub(r"(\d+|\))\^ ?\\circ", r"{(\1 \\cdot \\frac{\\pi}{180})}", text)
    try:
        parsed = latex2sympy(text, normalization_config=None, conversion_config=_CONVERSION)
        if not isinstance(parsed, sympy.Basic | sympy.MatrixBase) or _too_large(parsed):
            return None
    except Exception:
        # The parser raises plain Exception.
        return None
    return parsed


def _too_large(expression: Any) -> bool:
    for node in sympy.postorder_traversal(expression):
        if isinstance(node, sympy.Pow) and node.exp.is_number:
            base = abs(node.base.evalf(5)) if node.base.is_number else sympy.Float(10)
            if base.is_positive and abs(node.exp.evalf(5) * sympy.log(base)) > _MOST_DIGITS * math.log(10):
                return True
        if isinstance(node, sympy.factorial | sympy.gamma | sympy.binomial) and node.args[-1].is_number:
            return bool(abs(node.args[-1].evalf(5)) > _LARGEST_FACTORIAL)
    return False


def same_expression(*, gold: str, answer: str) -> bool:
    expected, given = parse(gold), parse(answer)
    if expected is None or given is None:
        return False
    if isinstance(expected, sympy.Equality) and isinstance(given, sympy.Equality):
        return _proportional(expected, given)
    if _is_scalar(expected) and _is_scalar(given):
        return _same_function(expected, given)
    if _is_scalar(expected) or _is_scalar(given):
        return False
    return bool(verify(gold=expected, target=given, timeout_seconds=None, float_rounding=30, numeric_precision=30))


def rounds_to(expression: str, decimal: str) -> bool:
    parsed = parse(expression)
    if not _is_scalar(parsed) or parsed.free_symbols:
        return False
    gap = abs((parsed.doit() - sympy.Rational(decimal)).evalf(30))
    return bool(gap.is_finite and gap < sympy.Rational(1, 2 * 10 ** len(decimal.partition(".")[2])))


def same_region(*, gold: Sequence[str], answer: Sequence[str]) -> bool:
    """Compare two unions of intervals, sets and conditions on one variable."""
    regions = [[_region(parse(part)) for part in side] for side in (gold, answer)]
    if any(region is None for side in regions for region in side):
        return False
    expected, given = (sympy.Union(*side) for side in regions)
    return bool(expected == given or expected.symmetric_difference(given) is sympy.EmptySet)


def _region(parsed: Any) -> Any:
    try:
        if isinstance(parsed, sympy.Interval):
            return sympy.Interval(*(sympy.simplify(end) for end in parsed.args[:2]), *parsed.args[2:])
        if isinstance(parsed, sympy.Set) and not parsed.free_symbols:
            return parsed.doit()
        if isinstance(parsed, sympy.And | sympy.Rel) and len(parsed.free_symbols) == 1:
            conditions = parsed.args if isinstance(parsed, sympy.And) else [parsed]
            # Only solved forms: the inequality of the question is not its answer.
            if all(isinstance(each.lhs, sympy.Symbol) or isinstance(each.rhs, sympy.Symbol) for each in conditions):
                return sympy.Intersection(*(each.func(*map(sympy.simplify, each.args)).as_set() for each in conditions))
    except (NotImplementedError, TypeError, ValueError, AttributeError):
        return None
    return None


def _is_scalar(parsed: Any) -> bool:
    return isinstance(parsed, sympy.Expr) and not parsed.is_Matrix


def _is_zero(value: Any) -> bool:
    """Say whether a value is zero: exactly for a rational, and otherwise to a thousand digits."""
    if value.is_Rational or not value.is_number:
        return bool(value == 0)
    try:
        return bool(value.evalf(10, maxn=1000, strict=True) == 0)
    except PrecisionExhausted:
        return bool(abs(value.evalf(10, maxn=1000)) < sympy.Float("1e-100"))


def _values(expressions: Sequence[Any]) -> Iterator[list[Any]]:
    """Evaluate the expressions at fixed points of each sign and size, wherever all of them are defined."""
    names = sorted({symbol.name for each in expressions for symbol in each.free_symbols} - {"i"})
    rng = random.Random(0)
    points: list[dict[str, Any]] = [{}]
    if names:
        points = [{n: sympy.Rational(round(rng.uniform(*span) * 1009), 1009) for n in names} for span in _RANGES * 2]
        if any(each.has(sympy.factorial, sympy.binomial) for each in expressions):
            points = []
        points += [{name: sympy.Integer(rng.randint(2, 12)) for name in names} for _ in range(8)]
    has_i = any(each.has(sympy.I) or "i" in map(str, each.free_symbols) for each in expressions)
    for point in points:
        known = {**point, "i": sympy.I}
        values = [
            each.subs({symbol: known[symbol.name] for symbol in each.free_symbols}).doit() for each in expressions
        ]
        approximate = [value.evalf(15) for value in values]
        if not names or all(each.is_finite and (has_i or each.is_real) for each in approximate):
            yield values


def _same_function(expected: Any, given: Any) -> bool:
    if expected.has(sympy.core.function.AppliedUndef) or given.has(sympy.core.function.AppliedUndef):
        return bool(sympy.simplify(expected - given) == 0)
    compared = 0
    for left, right in _values([expected, given]):
        if left.has(sympy.nan, sympy.zoo) or not (left == right or _is_zero(left - right)):
            return False
        compared += 1
    return compared > 0 or bool(sympy.simplify(expected - given) == 0)


def _proportional(expected: Any, given: Any) -> bool:
    pairs = [pair for pair in _values([each.lhs - each.rhs for each in (expected, given)]) if not _is_zero(pair[0])]
    if len(pairs) < 2 or _is_zero(pairs[0][1]):
        return False
    return all(_is_zero(left * pairs[0][1] - right * pairs[0][0]) for left, right in pairs)
