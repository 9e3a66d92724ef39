"""Finding problems that two sets share, even if they were retyped or padded."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Literal

Match = Literal["exact", "n-gram"]

GRAM = 8
SHARE = 0.5
_FEWEST_GRAMS = 3
_SAMPLE = 5000
_TOKEN = re.compile(r"\d+(?:\.\d+)?|[\u3040-\u9fff]|[^\W\d_]+|[-+*/=<>^%|!()\[\]]")
_LAYOUT = re.compile(r"\\(?:left|right|text|mathrm|displaystyle)\b|\\[()\[\]!]|(?<=\d),(?=\d{3})|(?<=[a-z])[-!]")


def words_of(question: str) -> list[str]:
    """Without case, spacing, punctuation and LaTeX's layout. Numbers and operators stay."""
    text = unicodedata.normalize("NFKC", question).casefold().replace("\u2212", "-").replace("\\dfrac", "\\frac")
    return _TOKEN.findall(_LAYOUT.sub(lambda match: match[0] if match[0] == "-" else "", text)) or [question]


def _grams(words: list[str]) -> set[int]:
    return set(map(hash, zip(*(words[start:] for start in range(GRAM)), strict=False)))


def _boilerplate(questions: Sequence[str]) -> set[int]:
    """What many problems share, such as instructions, is no sign of a copy."""
    sample = questions[:_SAMPLE]
    counts = Counter(gram for question in sample for gram in _grams(words_of(question)))
    return {gram for gram, count in counts.items() if count > max(5, len(sample) // 100)}


def find_overlap(
    *, suite: Sequence[str], training: Sequence[str], use_grams: bool
) -> tuple[dict[int, Match], dict[int, Match]]:
    """The positions of the shared questions in the suite, and in the training data."""
    common = _boilerplate(suite) | _boilerplate(training) if use_grams else set()
    by_words: dict[tuple[str, ...], list[int]] = {}
    by_gram: dict[int, list[int]] = {}
    sizes = []
    for index, words in enumerate(map(words_of, suite)):
        by_words.setdefault(tuple(words), []).append(index)
        grams = _grams(words) - common if use_grams else set()
        sizes.append(len(grams))
        for gram in grams:
            by_gram.setdefault(gram, []).append(index)
    in_suite: dict[int, Match] = {}
    in_training: dict[int, Match] = {}
    for row, words in enumerate(map(words_of, training)):
        matches: dict[int, Match] = {}
        if by_gram:
            shared = Counter(index for gram in _grams(words) & by_gram.keys() for index in by_gram[gram])
            matches = {i: "n-gram" for i, count in shared.items() if count >= max(_FEWEST_GRAMS, SHARE * sizes[i])}
        for index in by_words.get(tuple(words), ()):
            matches[index] = "exact"
        for index, match in matches.items():
            in_suite[index] = "exact" if "exact" in (match, in_suite.get(index)) else match
            in_training[row] = "exact" if "exact" in matches.values() else match
    return in_suite, in_training
