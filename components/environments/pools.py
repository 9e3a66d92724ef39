"""From a study's environments and suites to their clean, separate pools of problems."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from statistics import fmean
from typing import Any

from rlscale.components.core.agent import ROUTE, Toolbox, route_of
from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.plugins import is_plugin
from rlscale.components.core.problem import Problem
from rlscale.components.core.records import Dropped, ProblemSet, Reading, Record
from rlscale.components.core.settings.grading import is_judge
from rlscale.components.core.settings.schema import Environment, Source, Study, Suite
from rlscale.components.core.settings.template import placeholders
from rlscale.components.core.settings.tools import OWN_REWARD
from rlscale.components.data.decontamination import suite_problems, training_problems
from rlscale.components.data.problem_sets import DropTally, ProblemTable, save_problems
from rlscale.components.data.readers.problems import RowReader
from rlscale.components.data.sources import check_problem_count, describe_data_set, read_data_set
from rlscale.components.environments.generators import DEFAULT_DRAWS, GENERATOR_PREFIX, draw_puzzles, find_generator
from rlscale.components.environments.held_out import keep_apart
from rlscale.components.environments.tools.host import describe_tools
from rlscale.components.storage.migration import former_split_keys
from rlscale.components.storage.store import Store
from rlscale.components.verifiers.pool import limits_of
from rlscale.components.verifiers.puzzles import PUZZLE_PREFIX
from rlscale.components.verifiers.registry import find_verifier, former_identities, verifier_identity
from rlscale.components.verifiers.verifier import Need, Verifier

# Raise this when the same source would give other problems.
DATA_VERSION = 3
CHECKED_ROWS = 100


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
    reading: Reading | None = None
    solutions: dict[str, list[str]] = field(default_factory=dict)
    toolbox: Toolbox | None = None


def prepare_pools(store: Store, study: Study) -> list[Pool]:
    """Read, split and decontaminate a study's problems. Returns the environments' pools, then the suites'."""
    named = [name for each in study.environments for name in (*each.verifiers, each.strict_verifier)]
    for name in set(filter(None, named + [each.verifier for each in study.suites])):
        if is_judge(name):
            study.grading.judge(name)
        elif (verifier := find_verifier(name)).runs_programs:
            verifier.get_ready(limits_of(study.grading))
    toolboxes = {each.name: describe_tools(each, study.grading) for each in study.environments if each.has_tools}
    for each in [*study.environments, *(_environment_for(study, suite) for suite in study.suites)]:
        _require_readable_state(each, toolboxes.get(each.name))
    splits = {
        each.name: _split(store, each, each.held_out, each, toolboxes.get(each.name)) for each in study.environments
    }
    candidates = []
    for suite in study.suites:
        environment = _environment_for(study, suite)
        split = trained = splits[environment.name]
        if suite.data:
            split = _split(store, suite.data, 0, environment, toolboxes.get(environment.name))
            candidates.append((suite.data.source, split.rows_read, split, split.rest))
        else:
            candidates.append((environment.source, split.held_out.count, split, split.held_out))
        if other := (environment.strict_verifier if study.grades_as_in_training(suite) else suite.verifier):
            _require_gradable(store, split.rest if suite.data else split.held_out, suite, other)
        _require_prompt_columns(suite, environment.prompt, split, trained)

    pools, in_suites = [], [problems for *_, problems in candidates]
    for each in study.environments:
        rows, rest = splits[each.name].rows_read, splits[each.name].rest
        kept = training_problems(store, rest, in_suites, each.name, _uses_grams(each))
        dropped = rest.dropped + kept.dropped
        pool = Pool("training", each.name, each, each.source, rows, each.held_out, dropped, rest.flagged, kept)
        pools.append(replace(pool, reading=splits[each.name].reading, solutions=splits[each.name].solutions))
    training = [(pool.problems, _uses_grams(pool.environment)) for pool in pools]
    for suite, (source, rows, split, problems) in zip(study.suites, candidates, strict=True):
        kept = suite_problems(store, problems, training, suite.name, suite.problems)
        dropped = problems.dropped + kept.dropped
        environment = _environment_for(study, suite)
        chance = fmean(map(find_verifier(environment.verifier).chance, ProblemTable(store, kept).problems()))
        pool = Pool("suite", suite.name, environment, source, rows, 0, dropped, problems.flagged, kept, chance)
        pools.append(replace(pool, reading=split.reading if suite.data else None, solutions=split.solutions))
    pools = [replace(pool, toolbox=toolboxes.get(pool.environment.name)) for pool in pools]
    scored = [(toolboxes[each.name], splits[each.name].held_out) for each in study.environments if each.has_state]
    for suite, pool in zip(study.suites, pools[len(study.environments) :], strict=True):
        if suite.data and pool.environment.has_state:
            scored.append((toolboxes[pool.environment.name], pool.problems))
    return [_off_held_out(store, study, pool, scored) for pool in pools]


def _off_held_out(store: Store, study: Study, pool: Pool, scored: Sequence[tuple[Toolbox, ProblemSet]]) -> Pool:
    """Give a training pool whose resets may draw the scored problems what keeps it off them."""
    environment = pool.environment
    if pool.role != "training" or not (pool.toolbox and environment.has_state) or environment.train_on_held_out:
        return pool
    apart = keep_apart(store, pool.name, pool.toolbox, pool.problems, scored, study.grading)
    return replace(
        pool,
        problems=apart.problems,
        dropped=pool.dropped + apart.problems.dropped,
        flagged=pool.flagged + apart.flagged,
        toolbox=pool.toolbox.model_copy(update={"held_out": apart.held_out}),
    )


def _require_readable_state(environment: Environment, toolbox: Toolbox | None) -> None:
    """Refuse a verifier that reads an episode's environment where there is none to read."""
    name, strict = environment.name, environment.strict_verifier
    if strict == OWN_REWARD or (strict and environment.has_state and find_verifier(strict).reads_environment):
        raise UserError(
            f"The strict_verifier of '{name}' grades stored samples, whose environments are gone, so it cannot be "
            f"{strict}. Give that verifier a suite of its own."
        )
    if OWN_REWARD in environment.verifiers and not (toolbox and toolbox.has_reward):
        raise UserError(
            f"'{name}' has no environment_factory with a method `get_reward`. Add one, or name another verifier."
        )
    scoring = [each.name for each in environment.rewards if each.score] or [environment.verifier]
    if toolbox and toolbox.unrewarded and scoring == [OWN_REWARD]:
        raise UserError(
            f"The environment '{toolbox.unrewarded[0]}' of '{name}' has no method `get_reward`, so nothing would "
            "score its episodes. Add one, or list both `environment` and another verifier with `score: true`."
        )


class Split(Record):
    rows_read: int
    rest: ProblemSet
    held_out: ProblemSet
    reading: Reading | None = None
    solutions: dict[str, list[str]] = {}
    """The rows' own solutions, by problem id, for the problems on which the verifier is checked."""


def _split(store: Store, source: Source, held_out: int, environment: Environment, toolbox: Toolbox | None) -> Split:
    """Clean a source and hold some problems out. They are ordered by hash, so the order of rows does not matter."""
    verifiers, prompt = environment.verifiers, environment.prompt
    if is_generated(source) and "{question}" not in prompt:
        raise UserError(f"{source.source} has no columns. Put {{question}} in its prompt.")
    routes = list(toolbox.routes) if toolbox else []
    needs: list[Need] = ["conversation"] if environment.has_tools else []
    if environment.has_state:
        needs += ["row", "state"]
    identities = [verifier_identity(name) for name in verifiers]
    described = describe_source(store, source)

    def make() -> Split:
        dropped, flagged, checkers = DropTally(), DropTally(), [find_verifier(name) for name in verifiers]
        reader = RowReader(checkers, source.columns, prompt, needs)
        if is_generated(source) or is_plugin(source.source):
            # If it cannot give the same problems twice, the split that an earlier release locked stands.
            known_as = [[verifier_identity(name), *former_identities(name)] for name in verifiers]
            keys = former_split_keys(described, known_as, placeholders(prompt), held_out, needs, is_generated(source))
            earlier = next(filter(None, (store.find(key, Split) for key in keys)), None)
            if earlier and _is_unrepeatable(store, source, reader):
                return earlier
        read = read_problems(store, source, reader)
        problems = clean(_apart_by_state(list(read), source, routes) if "state" in needs else read, checkers, dropped)
        for problem in problems:
            if doubt := checkers[0].doubt(problem):
                flagged.add(doubt, Problem(problem.answer, ""))
        # Twice as many as are checked, since decontamination may drop some.
        checked = problems[: min(held_out, 2 * CHECKED_ROWS)] + problems[held_out : held_out + 2 * CHECKED_ROWS]
        if len(problems) <= held_out:
            fix = "Lower held_out, or use more problems." if problems else "Check its columns and the verifier."
            losses = "".join(f", {drop.count:,} dropped: {drop.reason}" for drop in dropped.summary())
            wanted = f", and held_out takes {held_out:,}" if problems else ""
            raise UserError(f"{source.source} has {len(problems):,} usable problems{wanted}{losses}. {fix}")
        return Split(
            rows_read=len(problems) + sum(drop.count for drop in dropped.summary()),
            rest=save_problems(store, problems[held_out:], dropped).model_copy(update={"flagged": flagged.summary()}),
            held_out=save_problems(store, problems[:held_out], DropTally()),
            reading=None if is_generated(source) else reader.reading(),
            solutions={problem.id: list(problem.solutions) for problem in checked if problem.solutions},
        )

    inputs = [DATA_VERSION, described, identities, placeholders(prompt), held_out, *needs, *routes]
    return store.get_or_create(f"data/split-{content_id(inputs)}.json", Split, make)


def _is_unrepeatable(store: Store, source: Source, reader: RowReader) -> bool:
    """Say whether a source may give other problems at every call."""
    # Some puzzles differ from one process to the next, so drawing them twice here would not show it.
    if is_generated(source):
        return True
    once, again = (set(read_problems(store, source, reader)) for _ in range(2))
    return once != again


def _require_prompt_columns(suite: Suite, prompt: str, split: Split, trained: Split) -> None:
    """Refuse a suite whose prompt would show a column's name in braces, where its text is meant."""
    if not (split.reading and trained.reading):
        return
    meant = {*trained.reading.in_prompt, *(set(trained.reading.columns) - {"question", trained.reading.answer})}
    for name in placeholders(prompt):
        if (name in meant or name.startswith("row.")) and name not in split.reading.in_prompt:
            if suite.data is None and suite.prompt is None:
                continue
            fix = "Give the suite a prompt of its own" if suite.data else "Put it in the environment's prompt too"
            raise UserError(f"The prompt of suite '{suite.name}' has {{{name}}}, which its problems lack. {fix}.")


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


def read_problems(store: Store, source: Source, reader: RowReader) -> Iterator[Problem]:
    """Yield a source's problems, each with what its verifiers need."""
    if not is_generated(source):
        return read_data_set(store, source, reader)
    check_problem_count(draws := source.limit or DEFAULT_DRAWS, source)
    if source.source.startswith(PUZZLE_PREFIX):
        return draw_puzzles(source.source, source.options, draws)
    return reader.generated(find_generator(source.source, source.options).problems(draws))


def _uses_grams(environment: Environment) -> bool:
    """Say whether near copies count as overlap. By default not for generated problems, which share a template."""
    is_templated = is_generated(environment) or is_plugin(environment.source)
    return environment.decontaminate == "n-gram" or (environment.decontaminate == "auto" and not is_templated)


def _require_gradable(store: Store, problems: ProblemSet, suite: Suite, name: str) -> None:
    if fault := next(filter(None, map(find_verifier(name).fault, ProblemTable(store, problems).problems())), None):
        raise UserError(f"Suite '{suite.name}' cannot use the verifier {name}: a problem has {fault}. Choose another.")


def _environment_for(study: Study, suite: Suite) -> Environment:
    """Return a suite's environment, with its own prompt and verifier. Of a list, only those that score stay."""
    environment = study.environment_of(suite)
    scoring = [each.model_copy(update={"weight": 1.0}) for each in environment.rewards if each.score]
    own = suite.model_dump(include={"prompt", "verifier", "max_turns"}, exclude_none=True)
    return environment.model_copy(update=own | {"rewards": scoring if len(scoring) > 1 and not suite.verifier else []})


def clean(problems: Iterable[Problem], verifiers: Sequence[Verifier], dropped: DropTally) -> list[Problem]:
    """Drop the problems that cannot be graded, and all but one of each duplicate."""
    chats: dict[str, dict[str, list[Problem]]] = {}
    for problem in problems:
        if not (problem.question or "state" in json.loads(problem.context or "{}")):
            dropped.add("no question", problem)
        elif fault := next(filter(None, (verifier.fault(problem) for verifier in verifiers)), None):
            dropped.add(fault, problem)
        else:
            chats.setdefault(problem.id, {}).setdefault(problem.history, []).append(problem)
    kept = []
    for by_history in chats.values():
        for same in by_history.values():
            agree = len({problem.answer for problem in same}) == 1
            if agree:
                same.sort(key=lambda problem: (problem.question, problem.details, problem.trace))
                first = same.pop(0)
                kept.append(_told_apart(first, chat=content_id(first.history)) if len(by_history) > 1 else first)
            for problem in same:
                dropped.add("a duplicate" if agree else "the same question with different answers", problem)
    return sorted(kept, key=lambda problem: problem.id)


def _apart_by_state(problems: list[Problem], source: Source, routes: Sequence[str]) -> Iterator[Problem]:
    """Tell apart the rows that share a question, since a reset is given the whole row.

    If all of an environment's rows are equal, as TRL's examples have them, it draws the problems, and each row stands
    for one.
    """
    chosen = [route_of(each) if routes else "" for each in problems]
    if routes and (unknown := sorted(set(chosen) - set(routes))):
        raise UserError(
            f"environment_factory is a dict, so each row's column `{ROUTE}` must be one of: {', '.join(routes)}. "
            f"In {source.source} it is {unknown[0]} in some row. Give a source that has that column, or correct it."
        )
    counts = Counter(each.id for each in problems)
    distinct = Counter(route for route, _ in set(zip(chosen, problems, strict=True)))
    for number, (route, each) in enumerate(zip(chosen, problems, strict=True)):
        is_told = "state" in json.loads(each.context or "{}") or (each.question and counts[each.id] == 1)
        content = content_id([each.answer, json.dumps(each.facts, sort_keys=True)])
        yield each if is_told else _told_apart(each, state=str(number) if distinct[route] == 1 else content)


def _told_apart(problem: Problem, **marks: str) -> Problem:
    """Give its own id to a problem that shares its question with another."""
    return replace(problem, context=json.dumps(json.loads(problem.context or "{}") | marks))
