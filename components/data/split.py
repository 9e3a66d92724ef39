"""Cleaning a source and keeping training and suites apart. Each result is locked in the store."""

from collections.abc import Iterable, Sequence

from rlscale.components.config.schema import Source
from rlscale.components.data.sets import DropTally, ProblemSet, ProblemTable, save_problems
from rlscale.components.data.sources import describe_source, read_problems
from rlscale.components.environments.problem import Problem
from rlscale.components.environments.verifiers import find_verifier
from rlscale.components.errors import UserError
from rlscale.components.hashing import content_id
from rlscale.components.storage.store import Record, Store

DATA_VERSION = 1


class Split(Record):
    rows_read: int
    rest: ProblemSet
    held_out: ProblemSet


def split_source(store: Store, source: Source, verifier: str, held_out: int) -> Split:
    """Clean problems in the order of their hashes, so that the order of a file's rows does not matter."""

    def make() -> Split:
        dropped = DropTally()
        problems = clean(read_problems(store, source), verifier, dropped)
        if len(problems) <= held_out:
            fix = "Lower held_out, or use more problems." if problems else "Check its columns and the verifier."
            losses = "".join(f", {drop.count:,} dropped: {drop.reason}" for drop in dropped.summary())
            wanted = f", and held_out takes {held_out:,}" if problems else ""
            raise UserError(f"{source.source} has {len(problems):,} usable problems{wanted}{losses}. {fix}")
        return Split(
            rows_read=len(problems) + sum(drop.count for drop in dropped.summary()),
            rest=save_problems(store, problems[held_out:], dropped),
            held_out=save_problems(store, problems[:held_out], DropTally()),
        )

    inputs = [DATA_VERSION, describe_source(store, source), verifier, find_verifier(verifier).version, held_out]
    return store.get_or_create(f"data/split-{content_id(inputs)}.json", Split, make)


def clean(problems: Iterable[Problem], verifier: str, dropped: DropTally) -> list[Problem]:
    reads_gold = find_verifier(verifier).reads_gold
    copies: dict[str, list[Problem]] = {}
    for problem in problems:
        if not problem.question:
            dropped.add("no question", problem)
        elif not problem.answer:
            dropped.add("no answer", problem)
        elif not reads_gold(problem.answer):
            dropped.add(f"an answer that the {verifier} verifier cannot read", problem)
        else:
            copies.setdefault(problem.id, []).append(problem)
    kept = []
    for _, same in sorted(copies.items()):
        agree = len({problem.answer for problem in same}) == 1
        if agree:
            same.sort(key=lambda problem: (problem.question, problem.history))
            kept.append(same.pop(0))
        for problem in same:
            dropped.add("a duplicate" if agree else "the same question with different answers", problem)
    return kept


def training_problems(store: Store, pool: ProblemSet, suites: Sequence[ProblemSet], name: str) -> ProblemSet:
    """The pool without the suites' problems. Only the first run's suites count, so later ones change no arm."""
    return store.get_or_create(
        f"data/training-{pool.fingerprint}.json",
        ProblemSet,
        lambda: _without(store, pool, suites, "also in a suite", f"Environment '{name}'", None),
    )


def suite_problems(
    store: Store, pool: ProblemSet, training: Sequence[ProblemSet], name: str, limit: int | None
) -> ProblemSet:
    inputs = [pool.fingerprint, sorted(problems.fingerprint for problems in training), limit]
    return store.get_or_create(
        f"data/suite-{content_id(inputs)}.json",
        ProblemSet,
        lambda: _without(store, pool, training, "also in the training data", f"Suite '{name}'", limit),
    )


def _without(
    store: Store, pool: ProblemSet, others: Sequence[ProblemSet], reason: str, owner: str, limit: int | None
) -> ProblemSet:
    taken = {problem_id for other in others for problem_id in ProblemTable(store, other).ids()}
    dropped = DropTally()
    kept = []
    for problem in ProblemTable(store, pool).problems():
        if problem.id in taken:
            dropped.add(reason, problem)
        else:
            kept.append(problem)
    if not kept:
        raise UserError(f"{owner} has no problems left: every one is {reason}. Give the suite other data.")
    return save_problems(store, kept[:limit], dropped)
