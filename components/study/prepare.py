"""From a study to its arms. Every check that can be made before training is made here."""

from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any

from rlscale.components.config.recipe import PARTS, Recipe
from rlscale.components.config.schema import Environment, Model, Study, Suite
from rlscale.components.data.prompts import Prompting, prompts_for
from rlscale.components.data.sets import Dropped, ProblemSet, ProblemTable
from rlscale.components.data.sources import is_generated
from rlscale.components.data.split import split_source, suite_problems, training_problems
from rlscale.components.environments.grading.pool import limits_of
from rlscale.components.environments.verifiers import find_verifier, verifier_identity
from rlscale.components.errors import UserError
from rlscale.components.hashing import content_id
from rlscale.components.models.locking import LockedModel, lock_model
from rlscale.components.plugins import is_plugin, load_plugin
from rlscale.components.sampling.choice import uses_vllm, vllm_python
from rlscale.components.storage.store import Store
from rlscale.components.study.arm import Arm, SuiteProblems, TrainingProblems
from rlscale.components.study.manifest import DataNote, Manifest
from rlscale.components.study.probing import prepare_probes

_ROOM_FOR_A_TAG = 11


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
    """The environments' pools, then the suites'."""
    if uses_vllm(study.hardware) and not study.hardware.vllm.urls and study.hardware.launcher == "local":
        vllm_python(study.hardware)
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

    pools = []
    for each in study.environments:
        split = splits[each.name]
        kept = training_problems(
            store, split.rest, [problems for *_, problems in candidates], each.name, _uses_grams(each)
        )
        dropped = split.rest.dropped + kept.dropped
        pools.append(
            Pool(
                "training",
                each.name,
                each,
                each.source,
                split.rows_read,
                each.held_out,
                dropped,
                split.rest.flagged,
                kept,
            )
        )
    training = [(pool.problems, _uses_grams(pool.environment)) for pool in pools]
    for suite, (source, rows, problems) in zip(study.suites, candidates, strict=True):
        kept = suite_problems(store, problems, training, suite.name, suite.problems)
        dropped = problems.dropped + kept.dropped
        environment = _environment_for(study, suite)
        chance = fmean(map(find_verifier(environment.verifier).chance, ProblemTable(store, kept).problems()))
        pools.append(Pool("suite", suite.name, environment, source, rows, 0, dropped, problems.flagged, kept, chance))
    return pools


def prepare_arms(store: Store, study: Study, pools: list[Pool]) -> Manifest:
    arms: list[Arm] = []
    notes: list[DataNote] = []
    for model in study.models:
        locked = lock_model(store, model)
        if model.warm_start and not any(
            ProblemTable(store, p.problems).rows_with_traces() for p in pools if p.role == "training"
        ):
            raise UserError(
                f"{model.name} has a warm start, but no training problem has a worked trace. "
                "Set columns.trace to the column that holds them."
            )
        prompted = [
            (pool, prompts_for(store, pool.problems, locked, _prompting(model, locked, pool))) for pool in pools
        ]
        notes += [_note(pool, model, problems) for pool, problems in prompted]
        arms += [
            _arm(store, study, model, locked, recipe, seed, prompted)
            for recipe, seed in product(study.recipes, study.seeds)
        ]
    names_by_id: dict[str, str] = {}
    for arm in arms:
        if (twin := names_by_id.setdefault(arm.id, arm.name)) != arm.name:
            raise UserError(f"The arms {twin} and {arm.name} have the same settings. Change or remove one.")
    return Manifest(study=study, arms=arms, data=notes)


def _uses_grams(environment: Environment) -> bool:
    """Generated problems share a template by design."""
    is_templated = is_generated(environment) or is_plugin(environment.source)
    return environment.decontaminate == "n-gram" or (environment.decontaminate == "auto" and not is_templated)


def _require_gradable(store: Store, problems: ProblemSet, suite: Suite, name: str) -> None:
    if fault := next(filter(None, map(find_verifier(name).fault, ProblemTable(store, problems).problems())), None):
        raise UserError(f"Suite '{suite.name}' cannot use the verifier {name}: a problem has {fault}. Choose another.")


def _environment_for(study: Study, suite: Suite) -> Environment:
    return study.environment_of(suite).model_copy(
        update=suite.model_dump(include={"prompt", "verifier"}, exclude_none=True)
    )


def _prompting(model: Model, locked: LockedModel, pool: Pool) -> Prompting:
    if model.template == "chat" and not locked.has_chat_template:
        raise UserError(f"{model.source} has no chat template. Set its template to plain or auto.")
    chat = locked.has_chat_template and model.template != "plain"
    return Prompting(chat, pool.environment.prompt, pool.environment.system, pool.environment.max_prompt_tokens)


def _note(pool: Pool, model: Model, problems: ProblemSet) -> DataNote:
    return DataNote(
        role=pool.role,
        name=pool.name,
        model=model.name,
        source=pool.source,
        rows_read=pool.rows_read,
        held_out=pool.held_out,
        kept=problems.count,
        dropped=pool.dropped + problems.dropped,
        flagged=pool.flagged,
        fingerprint=problems.fingerprint,
    )


def _arm(
    store: Store,
    study: Study,
    model: Model,
    locked: LockedModel,
    recipe: Recipe,
    seed: int,
    prompted: list[tuple[Pool, ProblemSet]],
) -> Arm:
    environments: list[TrainingProblems] = []
    suites: list[SuiteProblems] = []
    for pool, problems in prompted:
        verifier = pool.environment.verifier
        graded = {
            "name": pool.name,
            "problems": problems,
            "verifier": verifier,
            "verifier_id": verifier_identity(verifier),
            "correct_from": pool.environment.correct_from,
        }
        new_tokens = recipe.max_new_tokens
        if pool.role == "training":
            training: dict[str, Any] = {"weight": pool.environment.weight}
            if screen := pool.environment.filter:
                sampling = {"samples": screen.samples, "temperature": recipe.temperature, "max_new_tokens": new_tokens}
                training |= {"screen": graded | sampling, "drop": screen.drop}
            environments.append(TrainingProblems.model_validate(graded | training))
        else:
            suite = study.suites[len(suites)]
            new_tokens = suite.max_new_tokens or new_tokens
            sampling = {"samples": suite.samples, "temperature": suite.temperature, "max_new_tokens": new_tokens}
            strict = pool.environment.strict_verifier
            extras = {"chance": suite.chance or pool.chance, "strict": strict and (strict, verifier_identity(strict))}
            suites.append(SuiteProblems.model_validate(graded | sampling | extras))
        _require_fit(pool.name, problems.longest_prompt, new_tokens, locked)
    arm = Arm(
        id="",
        name=f"{model.name}/{recipe.name}/seed{seed}",
        model_name=model.name,
        model=locked,
        recipe=recipe,
        seed=seed,
        precision=study.precision,
        environments=environments,
        suites=suites,
        probes=prepare_probes(store, study.probes, suites[0]),
        warm_start=model.warm_start,
        plugins={part: load_plugin(name).identity for part in PARTS if is_plugin(name := getattr(recipe, part))},
    )
    if arm.probes.budgets:
        forced = arm.probes.budgets[-1] + len(arm.probes.force) + _ROOM_FOR_A_TAG + arm.probes.answer_tokens
        _require_fit("probes.budgets", suites[0].problems.longest_prompt, forced, locked)
    return arm.model_copy(update={"id": content_id(arm.identity())})


def _require_fit(name: str, longest_prompt: int, new_tokens: int, model: LockedModel) -> None:
    if model.context is None or longest_prompt + new_tokens <= model.context:
        return
    fixes = []
    if new_tokens < model.context:
        fixes.append(f"set environments.max_prompt_tokens to {model.context - new_tokens} to drop long prompts")
    if longest_prompt < model.context:
        fixes.append(f"lower max_new_tokens to {model.context - longest_prompt}")
    raise UserError(
        f"The longest prompt of '{name}' has {longest_prompt:,} tokens, and with {new_tokens:,} new ones that is "
        f"longer than the context of {model.source} ({model.context:,}). "
        f"To fit, {', or '.join(fixes) or 'lower max_new_tokens and set environments.max_prompt_tokens'}."
    )
