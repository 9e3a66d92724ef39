"""The built-in calculator. It works through an expression's tree, and runs no code."""

import ast
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Number = Fraction | float
_MOST_BITS = 10_000
_MOST_FACTORIAL = 1000
_CONSTANTS = {"pi": math.pi, "e": math.e}


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction):
        bits = math.log2(max(abs(base.numerator), base.denominator))
        if abs(float(exponent)) * bits > _MOST_BITS:
            raise ValueError("the result is too large")
    is_exact = isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1
    return base**exponent if is_exact else math.pow(base, exponent)


def _of_integers(function: Callable[..., int], largest: float = math.inf) -> Callable[..., int]:
    def call(*numbers: Number) -> int:
        if any(each != int(each) or each > largest for each in numbers):
            limit = f" up to {largest}" if largest < math.inf else ""
            raise ValueError(f"{function.__name__} takes whole numbers{limit}")
        return function(*map(int, numbers))

    return call


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "log2", "log10", "floor", "ceil")},
    **{name: getattr(math, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{"abs": abs, "min": min, "max": max, "gcd": _of_integers(math.gcd), "lcm": _of_integers(math.lcm)},
    **{name: _of_integers(getattr(math, name), _MOST_FACTORIAL) for name in ("factorial", "comb")},
    "round": lambda number, digits=0: round(number, max(-99, min(int(digits), 99))),
}


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and functions such as sqrt, log and comb.
    """
    try:
        value = _value(ast.parse(str(expression).strip().replace("^", "**"), mode="eval").body)
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    return str(value) if isinstance(value, Fraction) and value.denominator == 1 else f"{float(value):.15g}"


def _value(node: ast.expr) -> Number:
    """Work out a node. Decimals are kept as fractions, so that 0.1 + 0.2 is 0.3."""
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return Fraction(repr(number))
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(op=sign) if type(sign) in _OPERATORS:
            result = _OPERATORS[type(sign)](_value(node.operand))
        case ast.BinOp(op=operation) if type(operation) in _OPERATORS:
            result = _OPERATORS[type(operation)](_value(node.left), _value(node.right))
        case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _FUNCTIONS:
            result = _FUNCTIONS[name](*map(_value, node.args))
        case _:
            raise ValueError(f"{ast.unparse(node)[:40]} is not arithmetic")
    return result if isinstance(result, float) else Fraction(result)
