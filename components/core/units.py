"""Numbers and lists as people read them."""

from collections.abc import Sequence


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def first_few(items: Sequence[str], most: int, between: str = ", ") -> str:
    """Join the first items of a list, and count any others, as in "a, b and 3 more"."""
    listed = between.join(items[:most])
    return f"{listed}{between.removeprefix(',')}and {len(items) - most} more" if len(items) > most else listed


def compact(value: float) -> str:
    """Write a number to three significant digits, with a short exponent if it is large or small, as in 1.2e15."""
    if value == 0 or 1e-3 <= abs(value) < 1e6:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    mantissa, exponent = f"{value:.2e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{compact(size)} TB"


def duration(seconds: float) -> str:
    if 0 < seconds < 1:
        return "under 1 s"
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 360_000 else f"{seconds / 3600:,.0f} h"
