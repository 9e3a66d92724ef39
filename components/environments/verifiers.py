"""Verifiers decide whether a response is right."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Protocol

from rlscale.components.errors import UserError, suggest

# A minus sign after a digit or a word is subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?:(?<![\w)\]])[-\u2212])?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII
)


class Check(Protocol):
    def __call__(self, *, response: str, gold: str) -> bool: ...


@dataclass(frozen=True)
class Verifier:
    version: int
    """Raise it whenever a verdict can change: it is part of every arm's and evaluation's identity."""
    check: Check
    reads_gold: Callable[[str], bool]


def _number(text: str) -> Decimal:
    return Decimal(text.replace(",", "").replace("$", "").replace("\u2212", "-"))


def _last_number(*, response: str, gold: str) -> bool:
    numbers = _NUMBER.findall(response)
    return bool(numbers) and _number(numbers[-1]) == _number(gold)


def _exact(*, response: str, gold: str) -> bool:
    return response.strip() == gold.strip()


def _math(*, response: str, gold: str) -> bool:
    from math_verify import parse, verify

    return bool(verify(gold=parse(f"${gold}$"), target=parse(response), raise_on_error=True))


_VERIFIERS = {
    "exact": Verifier(1, _exact, bool),
    "last_number": Verifier(1, _last_number, lambda gold: bool(_NUMBER.fullmatch(gold))),
    "math": Verifier(1, _math, bool),
}


def find_verifier(name: str) -> Verifier:
    if name not in _VERIFIERS:
        raise UserError(f"There is no verifier '{name}'. {suggest(name, _VERIFIERS)}")
    return _VERIFIERS[name]
