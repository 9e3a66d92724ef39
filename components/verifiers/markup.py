"""Finding a response's thinking tags and LaTeX boxes."""

import re
from dataclasses import dataclass

THINKING_TAGS = (("<think>", "</think>"), ("<thinking>", "</thinking>"), ("[THINK]", "[/THINK]"))
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*(?:\{|(?<=\s)([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")


def after_thinking(text: str) -> str | None:
    """Return the text after the model's thinking, or None if the thinking never ends."""
    for opening, closing in THINKING_TAGS:
        text = text.rpartition(closing)[2]
        if opening in text:
            return None
    return text


def open_thinking(text: str) -> tuple[str, str] | None:
    """Return the tags of a thought that the text begins and does not end."""
    return next((tags for tags in THINKING_TAGS if text.rfind(tags[0]) > text.rfind(tags[1])), None)


@dataclass(frozen=True)
class Box:
    start: int
    end: int
    content: str | None
    """None if the box never closes."""


def closing_brace(text: str, start: int) -> int | None:
    """Find where the brace group that is open at `start` closes."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return brace.start()
    return None


def last_boxes(text: str, most: int = 40) -> list[Box]:
    """Return the last boxes in order, without those that lie inside others."""
    boxes: list[Box] = []
    for opening in list(_BOX.finditer(text))[-most:]:
        if boxes and opening.start() < boxes[-1].end:
            continue
        if opening.group(1):
            boxes.append(Box(opening.start(), opening.end(), opening.group(1)))
        elif (end := closing_brace(text, opening.end())) is not None:
            boxes.append(Box(opening.start(), end + 1, text[opening.end() : end]))
        else:
            boxes.append(Box(opening.start(), opening.end(), None))
    return boxes


def last_box(text: str) -> str | None:
    boxes = last_boxes(text)
    return boxes[-1].content if boxes else None
