"""Keeping training problems and suites apart, even where a problem was retyped or padded."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.records import ProblemSet
from rlscale.components.data.problem_sets import DropTally, ProblemTable, save_problems
from rlscale.components.storage.store import Store

Match = Literal["exact", "n-gram"]

GRAM = 8
SHARE = 0.5
_FEWEST_GRAMS = 3
_SAMPLE = 5000
_TOKEN = re.compile(r"\d+(?:\.\d+)?|[\u3040-\u9fff]|[^\W\d_]+|[-+*/=<>^%|!()\[\]]")
_LAYOUT = re.compile(r"\\(?:left|right|text|mathrm|displaystyle)\b|\\[()\[\]!]|(?<=\d),(?=\d{3})|(?<=[a-z])[-!]")


def training_problems(
    store: Store, pool: ProblemSet, suites: Sequence[ProblemSet], name: str, use_grams: bool
) -> ProblemSet:
    """Remove the suites' problems from a pool. The first run locks the result, so a later suite changes no arm."""

    def make() -> ProblemSet:
        table = ProblemTable(store, pool)
        shown = [question for suite in suites for question in ProblemTable(store, suite).questions()]
        _, shared = find_overlap(suite=shown, training=table.questions(), use_grams=use_grams)
        return _without(store, table, shared, "a suite", f"Environment '{name}'", None)

    return store.get_or_create(f"data/training-{content_id([pool.fingerprint, use_grams])}.json", ProblemSet, make)


def suite_problems(
    store: Store, pool: ProblemSet, training: Sequence[tuple[ProblemSet, bool]], name: str, limit: int | None
) -> ProblemSet:
    """Remove the training problems from a suite. Each training set comes with whether near copies count for it."""

    def make() -> ProblemSet:
        table = ProblemTable(store, pool)
        shared: dict[int, Match] = {}
        for problems, use_grams in training:
            trained = ProblemTable(store, problems).questions()
            shared |= find_overlap(suite=table.questions(), training=trained, use_grams=use_grams)[0]
        return _without(store, table, shared, "the training data", f"Suite '{name}'", limit)

    inputs = [pool.fingerprint, sorted((problems.fingerprint, grams) for problems, grams in training), limit]
    return store.get_or_create(f"data/suite-{content_id(inputs)}.json", ProblemSet, make)


def _without(
    store: Store, table: ProblemTable, shared: dict[int, Match], other: str, owner: str, limit: int | None
) -> ProblemSet:
    reasons = {"exact": f"also in {other}", "n-gram": f"a near copy of a problem in {other}"}
    dropped = DropTally()
    kept = []
    for row, problem in enumerate(table.problems()):
        if row in shared:
            dropped.add(reasons[shared[row]], problem)
        else:
            kept.append(problem)
    if not kept:
        raise UserError(
            f"{owner} has no problems left: every one is also in {other}, or nearly. Give the suite other data, "
            "or set environments.decontaminate to exact if the problems only share a template."
        )
    return save_problems(store, kept[:limit], dropped)


def words_of(question: str) -> list[str]:
    """Split a question into words, numbers and operators, ignoring case, punctuation and LaTeX's layout."""
    text = unicodedata.normalize("NFKC", question).casefold().replace("\u2212", "-").replace("\\dfrac", "\\frac")
    return _TOKEN.findall(_LAYOUT.sub(lambda match: match[0] if match[0] == "-" else "", text)) or [question]


def _grams(words: list[str]) -> set[int]:
    return set(map(hash, zip(*(words[start:] for start in range(GRAM)), strict=False)))


def _boilerplate(questions: Sequence[str]) -> set[int]:
    """Find the n-grams that many questions share, such as instructions, which are no sign of a copy."""
    sample = questions[:_SAMPLE]
    counts = Counter(gram for question in sample for gram in _grams(words_of(question)))
    return {gram for gram, count in counts.items() if count > max(5, len(sample) // 100)}


def find_overlap(
    *, suite: Sequence[str], training: Sequence[str], use_grams: bool
) -> tuple[dict[int, Match], dict[int, Match]]:
    """Return the positions of the shared questions, first in the suite and then in the training data."""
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
