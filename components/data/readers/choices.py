"""Readers of multiple-choice rows."""

import re
from collections.abc import Callable, Iterable, Sequence
from string import ascii_uppercase
from typing import Any

from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import digest
from rlscale.components.core.rows import structured, text_of
from rlscale.components.data.readers.columns import Cells, Draft
from rlscale.components.verifiers.markup import final_gold
from rlscale.components.verifiers.matching import LISTED

_DISTRACTOR = re.compile(r"(?:(?:incorrect|wrong)_answer|distractor)(?:s|_?\d+)")


def mmlu(cells: Cells, draft: Draft) -> None:
    """Read choices from a list, a mapping, or columns named A, B and so on, as in MMLU, MMLU-Pro and ARC."""
    names = [name for name in ("choices", "options") if structured(cells.peek(name))]
    listed = structured(cells.take(*names))
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(listed, dict):
        pairs = zip(listed["label"], listed["text"], strict=False) if "label" in listed else listed.items()
    elif isinstance(listed, list) and all(isinstance(each, dict) for each in listed):
        pairs = [pair for each in listed for pair in _labelled(each)]
    else:
        if not isinstance(listed, list):
            listed = [cell for letter in "abcdefghij" if (cell := cells.take(letter)) is not None]
        draft.choices = list(map(str, listed))
        return
    # Parquet gives each row every label that any row has, as null.
    texts = {str(label): str(text) for label, text in pairs if text is not None}
    draft.labels, draft.choices = list(texts), list(texts.values())


def _labelled(option: dict[str, Any]) -> Iterable[tuple[Any, Any]]:
    """Read one choice, as {"label": "A", "text": "oak"} or as NeMo Gym's {"A": "oak"}."""
    for label, text in (("label", "text"), ("key", "value")):
        if label in option and text in option:
            return [(option[label], option[text])]
    return [(label, text) for label, text in option.items() if len(str(label)) == 1]


def gpqa(cells: Cells, draft: Draft) -> None:
    """Read one right answer and several wrong ones, and shuffle them in a way that depends on their text alone."""
    if draft.choices or not (right := text_of(draft.gold)):
        return
    wrong: list[str] = []
    for name in filter(_DISTRACTOR.fullmatch, cells.column_keys()):
        cell = structured(cells.take(name)) if name.endswith("s") else cells.take(name)
        wrong += filter(None, map(text_of, cell if isinstance(cell, list) else [cell]))
    if wrong and right not in wrong and len(wrong) < len(ascii_uppercase):
        draft.choices = sorted([right, *wrong], key=lambda text: digest([draft.question, text]))
        draft.gold = ascii_uppercase[draft.choices.index(right)]


def list_choices(drafts: Sequence[Draft]) -> None:
    """Write each question's choices under it, and turn its gold into a letter. One that cannot be loses its choices."""
    golds = [final_gold(text_of(draft.gold)).strip("()").casefold() for draft in drafts]
    for draft in drafts:
        if not draft.choices:
            # They are written out in the question.
            found = set(LISTED.findall(draft.question))
            draft.choices = [""] * next((n for n, each in enumerate(ascii_uppercase) if each not in found), len(found))
    names_of = _answer_style([(gold, draft) for gold, draft in zip(golds, drafts, strict=True) if gold])
    for gold, draft in zip(golds, drafts, strict=True):
        if not gold or gold not in (names := names_of(draft)) or len(draft.choices) > len(ascii_uppercase):
            draft.choices = []
            continue
        draft.gold = ascii_uppercase[names.index(gold)]
        if draft.question and any(draft.choices) and not _lists_its_choices(draft):
            lines = (f"{letter}. {text}" for letter, text in zip(ascii_uppercase, draft.choices, strict=False))
            draft.question = "\n".join([draft.question, "", *lines])


def _lists_its_choices(draft: Draft) -> bool:
    return all(
        re.search(rf"(?<!\w){letter}[.):]\s*{re.escape(text.strip())}(?!\w)", draft.question)
        for letter, text in zip(ascii_uppercase, draft.choices, strict=False)
    )


def _answer_style(rows: list[tuple[str, Draft]]) -> Callable[[Draft], list[str]]:
    """Decide whether golds are labels, texts or positions. All rows decide together, since one may fit several."""
    styles: list[Callable[[Draft], list[str]]] = [
        lambda draft: [label.casefold() for label in draft.labels or ascii_uppercase[: len(draft.choices)]],
        lambda draft: [text.strip("()").casefold() for text in draft.choices],
        lambda draft: [str(n) for n in range(len(draft.choices))],
        lambda draft: [str(n + 1) for n in range(len(draft.choices))],
    ]
    fits = [sum(gold in style(draft) for gold, draft in rows) for style in styles]
    if fits[2] == fits[3] > max(fits[:2]):
        raise UserError("The answers could count the choices from 0 or from 1. Write them as letters: A, B, ...")
    return styles[fits.index(max(fits))]
