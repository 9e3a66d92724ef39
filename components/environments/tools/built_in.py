"""The built-in tools, a calculator and Python, and the built-in game."""

import ast
import math
import operator
import random
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from rlscale.components.verifiers.code.sandbox import run_program
from rlscale.components.verifiers.verifier import Limits

Number = Fraction | float
_MOST_BITS = 10_000
_MOST_FACTORIAL = 1000
_CONSTANTS = {"pi": math.pi, "e": math.e}

# As in a notebook, a last expression is shown. An error is shown without the frames of this script.
_PYTHON_SCRIPT = """
import ast, random, sys, traceback
random.seed({seed})
sys.stderr, names = sys.stdout, {{"__name__": "__main__"}}
try:
    tree = ast.parse({code!r}, "<code>")
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<code>", "exec"), names)
    if last and (value := eval(compile(ast.Expression(last.value), "<code>", "eval"), names)) is not None:
        print(repr(value))
except Exception as error:
    lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == "<code>"]
    print(*(f"Line {{line}}:" for line in lines[-1:]), "".join(traceback.format_exception_only(error)))
"""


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
    """Work out a node of the expression's tree, and run no code. Decimals are fractions, so that 0.1 + 0.2 is 0.3."""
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


class OutOfTime(BaseException):
    """A tool was stopped at its time limit. It is no `Exception`, since those are shown to the model."""


def python_tool(limits: Limits) -> Callable[[str], str]:
    """Make the tool that runs the model's code, in the sandbox that grades programs."""

    def python(code: str) -> str:
        """Runs a Python program, and returns what it prints. Nothing is kept between calls, and there is no network.

        Args:
            code: The whole program. It may import the standard library and numpy.
        """
        script = _PYTHON_SCRIPT.format(code=str(code), seed=random.getrandbits(32))
        outcome = run_program([script], "", limits, as_script=True)
        if outcome.timed_out:
            raise OutOfTime
        return outcome.output.decode(errors="replace").rstrip() or ("" if outcome.clean_exit else "The program died.")

    return python


class TreasureHunt:
    """A game for tiny models: each box holds the letter of the next, and the last holds the answer, a digit.

    It is written as an environment for TRL is. The digit is in no prompt, so only `open` can give it.
    """

    def reset(self, boxes: dict[str, str], **row: Any) -> None:
        self._boxes = boxes

    def open(self, box: str) -> str:
        """Opens a box.

        Args:
            box: Its letter.
        """
        return self._boxes.get(str(box), "empty")
