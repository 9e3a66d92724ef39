"""Cleaning a source and keeping training and suites apart. Each result is locked in the store."""

from collections.abc import Iterable, Sequence

from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.problem import Problem
from rlscale.components.core.records import ProblemSet
from rlscale.components.data.overlap import Match, find_overlap
from rlscale.components.data.problem_sets import DropTally, ProblemTable, save_problems
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.verifier import Verifier


def clean(problems: Iterable[Problem], verifier: Verifier, dropped: DropTally) -> list[Problem]:
    copies: dict[str, list[Problem]] = {}
    for problem in problems:
        if not problem.question:
            dropped.add("no question", problem)
        elif fault := verifier.fault(problem):
            dropped.add(fault, problem)
        else:
            copies.setdefault(problem.id, []).append(problem)
    kept = []
    for _, same in sorted(copies.items()):
        agree = len({problem.answer for problem in same}) == 1
        if agree:
            same.sort(key=lambda problem: (problem.question, problem.history, problem.details, problem.trace))
            kept.append(same.pop(0))
        for problem in same:
            dropped.add("a duplicate" if agree else "the same question with different answers", problem)
    return kept


def training_problems(
    store: Store, pool: ProblemSet, suites: Sequence[ProblemSet], name: str, use_grams: bool
) -> ProblemSet:
    """The pool without the suites' problems. Only the first run's suites count, so later ones change no arm."""

    def make() -> ProblemSet:
        table = ProblemTable(store, pool)
        shown = [question for suite in suites for question in ProblemTable(store, suite).questions()]
        _, shared = find_overlap(suite=shown, training=table.questions(), use_grams=use_grams)
        return _without(store, table, shared, "a suite", f"Environment '{name}'", None)

    return store.get_or_create(f"data/training-{content_id([pool.fingerprint, use_grams])}.json", ProblemSet, make)


def suite_problems(
    store: Store, pool: ProblemSet, training: Sequence[tuple[ProblemSet, bool]], name: str, limit: int | None
) -> ProblemSet:
    """Each training set comes with whether n-grams count for it."""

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
