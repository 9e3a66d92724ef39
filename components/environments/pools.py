"""From a study's environments and suites to their clean, separate pools of problems."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from statistics import fmean
from typing import Any

from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.plugins import is_plugin
from rlscale.components.core.problem import Problem
from rlscale.components.core.records import Dropped, ProblemSet, Record
from rlscale.components.core.settings.schema import Environment, Source, Study, Suite
from rlscale.components.data.decontamination import suite_problems, training_problems
from rlscale.components.data.problem_sets import DropTally, ProblemTable, save_problems
from rlscale.components.data.sources import check_problem_count, describe_data_set, read_data_set
from rlscale.components.environments.generators import DEFAULT_DRAWS, GENERATOR_PREFIX, draw_puzzles, find_generator
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.pool import limits_of
from rlscale.components.verifiers.puzzles import PUZZLE_PREFIX
from rlscale.components.verifiers.registry import find_verifier, verifier_identity
from rlscale.components.verifiers.verifier import Verifier

# Raise this when the same source would give other problems.
DATA_VERSION = 1


@dataclass(frozen=True)
class Pool:
    """The problems of an environment or a suite, before any model's template."""

    role: str
    name: str
    environment: Environment
    """For a suite, with the suite's own prompt and verifier in place."""
    source: str
    rows_read: int
    held_out: int
    dropped: list[Dropped]
    flagged: list[Dropped]
    problems: ProblemSet
    chance: float = 0.0


def prepare_pools(store: Store, study: Study) -> list[Pool]:
    """Read, split and decontaminate a study's problems. Returns the environments' pools, then the suites'."""
    named = [name for each in study.environments for name in (each.verifier, each.strict_verifier)]
    for name in set(filter(None, named + [each.verifier for each in study.suites])):
        if (verifier := find_verifier(name)).runs_programs:
            verifier.get_ready(limits_of(study.grading))
    splits = {each.name: split_source(store, each, each.verifier, each.held_out) for each in study.environments}
    candidates = []
    for suite in study.suites:
        environment = _environment_for(study, suite)
        if suite.data:
            own = split_source(store, suite.data, environment.verifier, held_out=0)
            candidates.append((suite.data.source, own.rows_read, own.rest))
        else:
            held_out = splits[environment.name].held_out
            for other in filter(None, (suite.verifier, environment.strict_verifier)):
                _require_gradable(store, held_out, suite, other)
            candidates.append((environment.source, held_out.count, held_out))

    pools, in_suites = [], [problems for *_, problems in candidates]
    for each in study.environments:
        rows, rest = splits[each.name].rows_read, splits[each.name].rest
        kept = training_problems(store, rest, in_suites, each.name, _uses_grams(each))
        dropped = rest.dropped + kept.dropped
        pools.append(Pool("training", each.name, each, each.source, rows, each.held_out, dropped, rest.flagged, kept))
    training = [(pool.problems, _uses_grams(pool.environment)) for pool in pools]
    for suite, (source, rows, problems) in zip(study.suites, candidates, strict=True):
        kept = suite_problems(store, problems, training, suite.name, suite.problems)
        dropped = problems.dropped + kept.dropped
        environment = _environment_for(study, suite)
        chance = fmean(map(find_verifier(environment.verifier).chance, ProblemTable(store, kept).problems()))
        pools.append(Pool("suite", suite.name, environment, source, rows, 0, dropped, problems.flagged, kept, chance))
    return pools


class Split(Record):
    rows_read: int
    rest: ProblemSet
    held_out: ProblemSet


def split_source(store: Store, source: Source, verifier: str, held_out: int) -> Split:
    """Clean a source and hold some problems out. They are ordered by hash, so the order of rows does not matter."""

    def make() -> Split:
        dropped, flagged, checker = DropTally(), DropTally(), find_verifier(verifier)
        problems = clean(read_problems(store, source, checker), checker, dropped)
        for problem in problems:
            if doubt := checker.doubt(problem):
                flagged.add(doubt, Problem(problem.answer, ""))
        if len(problems) <= held_out:
            fix = "Lower held_out, or use more problems." if problems else "Check its columns and the verifier."
            losses = "".join(f", {drop.count:,} dropped: {drop.reason}" for drop in dropped.summary())
            wanted = f", and held_out takes {held_out:,}" if problems else ""
            raise UserError(f"{source.source} has {len(problems):,} usable problems{wanted}{losses}. {fix}")
        return Split(
            rows_read=len(problems) + sum(drop.count for drop in dropped.summary()),
            rest=save_problems(store, problems[held_out:], dropped).model_copy(update={"flagged": flagged.summary()}),
            held_out=save_problems(store, problems[:held_out], DropTally()),
        )

    inputs = [DATA_VERSION, describe_source(store, source), verifier_identity(verifier), held_out]
    return store.get_or_create(f"data/split-{content_id(inputs)}.json", Split, make)


def describe_source(store: Store, source: Source) -> dict[str, Any]:
    """Return everything that decides which problems a source gives, without reading them."""
    draws = source.limit or DEFAULT_DRAWS
    if source.source.startswith(GENERATOR_PREFIX):
        options = find_generator(source.source, source.options).model_dump(exclude_defaults=True)
        return {"generator": source.source, "options": options, "draws": draws}
    if source.source.startswith(PUZZLE_PREFIX):
        return {
            "puzzle": source.source,
            "options": source.options,
            "reasoning_gym": version("reasoning-gym"),
            "draws": draws,
        }
    return describe_data_set(store, source)


def is_generated(source: Source) -> bool:
    return source.source.startswith((GENERATOR_PREFIX, PUZZLE_PREFIX))


def read_problems(store: Store, source: Source, verifier: Verifier) -> Iterator[Problem]:
    """Yield a source's problems, each with what its verifier needs."""
    if not is_generated(source):
        return read_data_set(store, source, verifier)
    check_problem_count(draws := source.limit or DEFAULT_DRAWS, source)
    if source.source.startswith(PUZZLE_PREFIX):
        return draw_puzzles(source.source, source.options, draws)
    return verifier.complete((problem, {}) for problem in find_generator(source.source, source.options).problems(draws))


def _uses_grams(environment: Environment) -> bool:
    """Say whether near copies count as overlap. By default not for generated problems, which share a template."""
    is_templated = is_generated(environment) or is_plugin(environment.source)
    return environment.decontaminate == "n-gram" or (environment.decontaminate == "auto" and not is_templated)


def _require_gradable(store: Store, problems: ProblemSet, suite: Suite, name: str) -> None:
    if fault := next(filter(None, map(find_verifier(name).fault, ProblemTable(store, problems).problems())), None):
        raise UserError(f"Suite '{suite.name}' cannot use the verifier {name}: a problem has {fault}. Choose another.")


def _environment_for(study: Study, suite: Suite) -> Environment:
    return study.environment_of(suite).model_copy(
        update=suite.model_dump(include={"prompt", "verifier"}, exclude_none=True)
    )


def clean(problems: Iterable[Problem], verifier: Verifier, dropped: DropTally) -> list[Problem]:
    """Drop the problems that cannot be graded, and all but one of each duplicate."""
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
