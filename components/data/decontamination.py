"""Keeping training problems and suites apart, even where a problem was retyped or padded."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.problem import Problem
from rlscale.components.core.records import ProblemSet
from rlscale.components.data.problem_sets import DropTally, ProblemTable, save_problems
from rlscale.components.storage.store import Store

Match = Literal["exact", "n-gram"]

GRAM = 8
SHARE = 0.5
_FEWEST_GRAMS = 3
_SAMPLE = 5000
_FEWEST_TO_SHOW_AN_INSTRUCTION = 20
_TOKEN = re.compile(r"\d+(?:\.\d+)?|[\u3040-\u9fff]|[^\W\d_]+|[-+*/=<>^%|!()\[\]]")
# Each choice opens with a literal, which lets the search skip all other characters.
_LAYOUT = re.compile(r"\\(?:left|right|text|mathrm|displaystyle)\b|\\[()\[\]!]|,(?<=\d,)(?=\d{3})|!(?<=[a-z]!)")


class Posed(NamedTuple):
    """A question, and what else the model is shown with it."""

    question: str
    system: str = ""
    setting: str = ""
    """The earlier turns, and the columns in the prompt."""

    def may_be(self, other: "Posed") -> bool:
        """Say whether the two are posed alike. A question posed bare is like itself in any setting."""
        return all(not (a and b) or a == b for a, b in zip(self[1:], other[1:], strict=True))


def _posed(table: ProblemTable) -> list[Posed]:
    def plain(texts: list[str]) -> str:
        return " ".join(words_of(" ".join(texts)))

    def pose(problem: Problem) -> Posed:
        if not (problem.history or problem.context):
            return Posed(problem.question)
        history = json.loads(problem.history or "[]")
        system = [message["content"] for message in history if message["role"] == "system"]
        turns = [message["content"] for message in history if message["role"] != "system"]
        columns = [text for text in problem.prompt_columns.values() if text not in problem.question]
        # One question may stand for many problems, which differ in the state that their environment starts from.
        columns += filter(None, [json.loads(problem.context or "{}").get("state")])
        return Posed(problem.question, plain(system), plain(turns + columns))

    posed = [pose(problem) for problem in table.problems()]
    # What a whole data set says before every question is an instruction, and makes no problem new.
    for part in ("system", "setting"):
        seen = {getattr(each, part) for each in posed}
        if len(posed) >= _FEWEST_TO_SHOW_AN_INSTRUCTION and len(seen) == 1 and any(seen):
            posed = [each._replace(**{part: ""}) for each in posed]
    return posed


def training_problems(
    store: Store, pool: ProblemSet, suites: Sequence[ProblemSet], name: str, use_grams: bool
) -> ProblemSet:
    """Remove the suites' problems from a pool. The first run locks the result, so a later suite changes no arm."""

    def make() -> ProblemSet:
        table = ProblemTable(store, pool)
        shown = [each for suite in suites for each in _posed(ProblemTable(store, suite))]
        _, shared = find_overlap(suite=shown, training=_posed(table), use_grams=use_grams)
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
            trained = _posed(ProblemTable(store, problems))
            shared |= find_overlap(suite=_posed(table), training=trained, use_grams=use_grams)[0]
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
    return _TOKEN.findall(_LAYOUT.sub("", text)) or [question]


def _grams(words: list[str]) -> set[int]:
    return set(map(hash, zip(*(words[start:] for start in range(GRAM)), strict=False)))


def _boilerplate(problems: Sequence[Posed]) -> set[int]:
    """Find the n-grams that many questions share, such as instructions, which are no sign of a copy."""
    sample = [each.question for each in problems[:_SAMPLE]]
    counts = Counter(gram for question in sample for gram in _grams(words_of(question)))
    return {gram for gram, count in counts.items() if count > max(5, len(sample) // 100)}


def find_overlap(
    *, suite: Sequence[Posed], training: Sequence[Posed], use_grams: bool
) -> tuple[dict[int, Match], dict[int, Match]]:
    """Return the positions of the shared questions, first in the suite and then in the training data."""
    common = _boilerplate(suite) | _boilerplate(training) if use_grams else set()
    by_words: dict[tuple[str, ...], list[int]] = {}
    by_gram: dict[int, list[int]] = {}
    sizes = []
    for index, words in enumerate(words_of(each.question) for each in suite):
        by_words.setdefault(tuple(words), []).append(index)
        grams = _grams(words) - common if use_grams else set()
        sizes.append(len(grams))
        for gram in grams:
            by_gram.setdefault(gram, []).append(index)
    in_suite: dict[int, Match] = {}
    in_training: dict[int, Match] = {}
    for row, words in enumerate(words_of(each.question) for each in training):
        matches: dict[int, Match] = {}
        if by_gram and (found := by_gram.keys() & _grams(words)):
            shared = Counter(index for gram in found for index in by_gram[gram])
            matches = {i: "n-gram" for i, count in shared.items() if count >= max(_FEWEST_GRAMS, SHARE * sizes[i])}
        for index in by_words.get(tuple(words), ()):
            matches[index] = "exact"
        matches = {index: match for index, match in matches.items() if suite[index].may_be(training[row])}
        for index, match in matches.items():
            in_suite[index] = "exact" if "exact" in (match, in_suite.get(index)) else match
            in_training[row] = "exact" if "exact" in matches.values() else match
    return in_suite, in_training
