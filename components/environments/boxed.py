"""LaTeX's \\boxed{...}."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<=\s)([^\s${}]+))")


def last_box(text: str) -> str | None:
    """What the last box holds; None if there is none or it never closes."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    if boxes[-1].group(1):
        return boxes[-1].group(1)
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return text[start : start + brace.start()]
    return None
