"""Turning a study into its arms. Every check that can be made before training is made here."""

import math
import re
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyarrow

from rlscale.components.core.agent import PLAIN, Agent
from rlscale.components.core.arm import (
    Arm,
    ArmProbes,
    GradedProblems,
    LockedModel,
    SuiteProblems,
    Term,
    TrainingProblems,
)
from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id, file_digest
from rlscale.components.core.plugins import is_plugin, load_plugin
from rlscale.components.core.problem import Problem
from rlscale.components.core.records import ProblemSet, Record
from rlscale.components.core.settings.grading import Grading, is_judge
from rlscale.components.core.settings.recipe import PARTS, Recipe
from rlscale.components.core.settings.schema import Model, Probes, Study
from rlscale.components.core.text_files import read_text
from rlscale.components.data.problem_sets import DropTally, ProblemTable, save_problems
from rlscale.components.drivers.command.inputs import as_command_arm, work_folder
from rlscale.components.environments.calls import Call
from rlscale.components.environments.conversation import Conversation, choose_call_format
from rlscale.components.environments.pools import Pool, prepare_pools
from rlscale.components.environments.prompts import Prompting, prompts_for
from rlscale.components.evaluation.measurements import as_strict
from rlscale.components.evaluation.regrade import count_changed_rewards
from rlscale.components.models.chat_template import ChatSettings, TemplateFacts, chat_settings, template_facts
from rlscale.components.models.config_only import lacks_weights, lock_config
from rlscale.components.models.locking import load_tokenizer, lock_model
from rlscale.components.sampling.sampler import require_vllm, require_vllm_settings, uses_vllm
from rlscale.components.storage.manifest import DataNote, Manifest, arms_to_go_on
from rlscale.components.storage.migration import StoredArms
from rlscale.components.storage.store import DamagedStore, Store, store_at
from rlscale.components.system.scratch import scratch_folder
from rlscale.components.verifiers.judging.verdicts import judge_identity
from rlscale.components.verifiers.markup import COMMON_THINKING_TAGS, THINKING_TAGS
from rlscale.components.verifiers.pool import limits_of
from rlscale.components.verifiers.registry import find_verifier, former_identities, verifier_identity

# verl's cap for truncated importance sampling.
_IMPORTANCE_CAP = 2.0
_ROOM_FOR_A_TAG = 11
_MOST_TEXT_BYTES = 20_000_000
_PASSAGE_CHARACTERS = 2000
_NO_PROBES = ArmProbes(suite=None, budgets=[], budget_samples=0, force="", answer_tokens=0, text=None)


def prepare_arms(store: Store, study: Study, pools: list[Pool], *, only_to_plan: bool = False) -> Manifest:
    """Build each model's prompts, and an arm for each model, recipe and seed. A plan needs no weights and no vLLM."""
    if not only_to_plan:
        require_vllm(study.hardware)
    arms: list[Arm] = []
    notes: list[DataNote] = []
    stored = arms_to_go_on(store)
    identify = cache(partial(_identity_in_store, store, stored, study.grading))
    for model in study.models:
        is_bare = only_to_plan and lacks_weights(model)
        locked = lock_config(store, model) if is_bare else lock_model(store, model)
        if model.warm_start and not any(
            ProblemTable(store, p.problems).rows_with_traces() for p in pools if p.role == "training"
        ):
            raise UserError(
                f"{model.name} has a warm start, but no training problem has a worked trace. "
                "Set columns.trace to the column that holds them."
            )
        facts = template_facts(store, locked)
        chat, prompted = chat_settings(model, locked, facts), []
        locked = _with_quirks(locked, facts, pools, is_chat=bool(chat))
        for pool in pools:
            own, agent = pool.environment, _agent(store, pool, locked, chat)
            tools = (
                (agent.toolbox.schemas, agent.call_format == PLAIN, agent.toolbox.routes) if agent else ((), True, {})
            )
            prompting = Prompting(chat, own.prompt, own.system, own.max_prompt_tokens, *tools)
            prompted.append((pool, problems := prompts_for(store, pool.problems, locked, prompting), agent))
            outcome = {"kept": problems.count, "dropped": pool.dropped + problems.dropped}
            notes.append(DataNote(**vars(pool) | outcome, model=model.name, fingerprint=problems.fingerprint))
        graded = [(pool, _graded(store, study, pool, problems, agent, identify)) for pool, problems, agent in prompted]
        for recipe in map(model.own_version_of, study.recipes):
            template = _arm_without_seed(study, model, locked, recipe, graded)
            template = as_command_arm(study, template) if recipe.command else _with_importance_cap(template, stored)
            template = _with_suites(store, study, template, graded, stored)
            if uses_vllm(study.hardware):
                require_vllm_settings(template, study.hardware)
            identity = template.identity()
            for seed in study.seeds:
                named = {"id": content_id(identity | {"seed": seed}), "name": f"{model.name}/{recipe.name}/seed{seed}"}
                if recipe.command:
                    named["folder"] = str(work_folder(store, study) / named["id"] / "out")
                arms.append(template.model_copy(update=named | {"seed": seed}))
    names_by_id: dict[str, str] = {}
    for arm in arms:
        if (twin := names_by_id.setdefault(arm.id, arm.name)) != arm.name:
            raise UserError(f"The arms {twin} and {arm.name} have the same settings. Change or remove one.")
    for part in study.budget.keep if study.budget else []:
        if not any(part in arm.name for arm in arms):
            raise UserError(f"budget.keep has '{part}', which is in no arm's name. Names are like {arms[0].name}.")
    return Manifest(study=study, arms=arms, data=notes)


def remake_prepared_file(store: Store, study: Study, damage: DamagedStore) -> bool:
    """Make a damaged file of problems or of a tokenizer again, and store it if it is the same to the byte."""
    if not damage.sha256 or not re.match(r"data/|models/files/(?!warm)", damage.key):
        return False
    with scratch_folder() as folder:
        scratch = store_at(str(folder))
        prepare_arms(scratch, study, prepare_pools(scratch, study))
        for path in folder.rglob(Path(damage.key).name):
            if file_digest(path) == damage.sha256:
                with store.staging() as staging:
                    store.backend.move_in(damage.key, Path(shutil.copy(path, staging)))
                store.damage.pop(damage.key, None)
                return True
    return False


def _with_quirks(model: LockedModel, facts: TemplateFacts, pools: list[Pool], *, is_chat: bool) -> LockedModel:
    """Add the template's end of a turn to a model's end tokens, and note any less common tags of thinking."""
    wording = " ".join([*facts.markers, *(f"{pool.environment.system} {pool.environment.prompt}" for pool in pools)])
    rarer = [opening for opening, _ in THINKING_TAGS[len(COMMON_THINKING_TAGS) :]]
    update: dict[str, Any] = {"thinking_tags": [tag for tag in rarer if re.sub(r"(?<=>)\w+$", "", tag) in wording]}
    if is_chat and facts.turn_end is not None and facts.turn_end not in model.end_tokens:
        update |= {"turn_end": facts.turn_end, "end_tokens": sorted([*model.end_tokens, facts.turn_end])}
    return model.model_copy(update=update)


def _agent(store: Store, pool: Pool, model: LockedModel, chat: ChatSettings | None) -> Agent | None:
    """Work out how a model is to use an environment's tools, and try that a reply to it can be written."""
    if pool.toolbox is None:
        return None
    environment, tokenizer = pool.environment, load_tokenizer(store, model)
    is_plain = environment.tool_format == "plain"
    agent = Agent(
        toolbox=pool.toolbox,
        max_turns=environment.max_turns,
        call_format=PLAIN if is_plain else choose_call_format(tokenizer, chat, model.end_tokens),
        prompt=environment.prompt,
        system=environment.system,
        template_arguments=chat.arguments if chat else None,
        template_date=chat.today if chat else None,
        end_tokens=model.end_tokens,
        context=model.context,
    )
    Conversation.of_agent(tokenizer, agent).reply([Call("unknown")], [""])
    return agent


def _current_identity(store: Store, grading: Grading, verifier: str) -> str:
    if is_judge(verifier):
        return judge_identity(store, grading.judge(verifier))
    return verifier_identity(verifier, limits_of(grading))


def _identity_in_store(store: Store, stored: StoredArms, grading: Grading, verifier: str) -> str:
    identities = [_current_identity(store, grading, verifier), *former_identities(verifier, limits_of(grading))]
    limits = grading if find_verifier(verifier).runs_programs else None
    return stored.verifier_identity(identities, limits, partial(count_changed_rewards, store, grading, verifier))


class RunLength(Record):
    steps: int


def _graded(
    store: Store, study: Study, pool: Pool, problems: ProblemSet, agent: Agent | None, identify: Callable[[str], str]
) -> GradedProblems:
    environment, max_steps = pool.environment, None
    named = filter(None, [*environment.verifiers, environment.strict_verifier])
    if any(find_verifier(name).takes_batches for name in named):
        # Locked, so that a tier added later changes no reward.
        length = store.find(key := "data/run-length.json", RunLength)
        if length is None and study.tiers.unit == "steps":
            length = store.create(key, RunLength(steps=math.ceil(study.tiers.ladder[-1])))
        max_steps = length.steps if length else None
    is_plain = len(environment.rewards) == 1 and environment.rewards[0].weight == 1
    return GradedProblems(
        name=pool.name,
        problems=problems,
        verifier=environment.verifier,
        verifier_id=identify(environment.verifier),
        correct_from=environment.correct_from,
        terms=[] if is_plain else [Term(**dict(each), identity=identify(each.name)) for each in environment.rewards],
        max_steps=max_steps,
        agent=agent,
    )


def _arm_without_seed(
    study: Study, model: Model, locked: LockedModel, recipe: Recipe, sources: list[tuple[Pool, GradedProblems]]
) -> Arm:
    """Make an arm with all that its training needs, and nothing yet to score it with."""
    environments: list[TrainingProblems] = []
    for pool, source in (each for each in sources if each[0].role == "training"):
        graded = dict(source)
        training: dict[str, Any] = {"weight": pool.environment.weight}
        if screen := pool.environment.filter:
            sampling = {"samples": screen.samples, **recipe.model_dump(include={"temperature", "max_new_tokens"})}
            training |= {"screen": graded | sampling, "drop": screen.drop}
        environments.append(TrainingProblems.model_validate(graded | training))
        _require_fit(pool.name, source.problems.longest_prompt, recipe.longest_answer, locked)
    return Arm(
        id="",
        name="",
        model_name=model.name,
        model=locked,
        recipe=recipe,
        seed=0,
        precision=study.precision,
        environments=environments,
        suites=[],
        probes=_NO_PROBES,
        warm_start=model.warm_start,
        plugins={part: load_plugin(name).identity for part in PARTS if is_plugin(name := getattr(recipe, part))},
    )


def _with_importance_cap(arm: Arm, stored: StoredArms) -> Arm:
    """Give a cap to a new arm whose sampler differs from its trainer, unless its recipe corrects for that."""
    # The sampler is no part of an arm's identity, so bfloat16 counts whichever it is.
    sampler_differs = arm.recipe.staleness > 0 or arm.precision == "bfloat16"
    lacks_correction = sampler_differs and arm.recipe.importance_cap is None and not arm.recipe.corrects_for_sampler
    if not lacks_correction or stored.has_no_importance_cap(arm):
        return arm
    return arm.model_copy(update={"recipe": arm.recipe.model_copy(update={"importance_cap": _IMPORTANCE_CAP})})


def _with_suites(
    store: Store, study: Study, arm: Arm, sources: list[tuple[Pool, GradedProblems]], stored: StoredArms
) -> Arm:
    suites: list[SuiteProblems] = []
    for pool, source in (each for each in sources if each[0].role != "training"):
        suite = study.suites[len(suites)]
        new_tokens = suite.max_new_tokens or arm.recipe.longest_answer
        # Another limit would put the stored scores and forecasts out of sight, and some cannot be made again.
        if not suite.max_new_tokens and stored.has_first_stages_limit(arm, suite.name):
            new_tokens = arm.recipe.max_new_tokens
        sampling = {"samples": suite.samples, "temperature": suite.temperature, "max_new_tokens": new_tokens}
        strict = pool.environment.strict_verifier if study.grades_as_in_training(suite) else None
        identified = strict and (strict, _current_identity(store, study.grading, strict))
        extras = {
            "chance": suite.chance or pool.chance,
            "strict": identified,
            "top_p": suite.top_p,
            "top_k": suite.top_k,
        }
        suites.append(SuiteProblems.model_validate(dict(source) | sampling | extras))
        _require_fit(pool.name, source.problems.longest_prompt, new_tokens, arm.model)
    arm = arm.model_copy(update={"suites": suites, "probes": prepare_probes(store, study.probes, suites[0])})
    if arm.probes.budgets:
        forced = arm.probes.budgets[-1] + len(arm.probes.force) + _ROOM_FOR_A_TAG + arm.probes.answer_tokens
        _require_fit("probes.budgets", suites[0].problems.longest_prompt, forced, arm.model)
    return arm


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


def prepare_probes(store: Store, settings: Probes, main: SuiteProblems) -> ArmProbes:
    # Probes are read beside the suite's score, so the same verifier must grade both.
    main = as_strict(main)
    suite = None
    budgets = sorted(set(settings.budgets or []))
    if budgets and budgets[-1] >= main.max_new_tokens:
        raise UserError(
            f"A thinking budget of {budgets[-1]} is not below the main suite's max_new_tokens, {main.max_new_tokens}. "
            "Lower it; the sample with no limit is always included."
        )
    if settings.turns and not (main.agent and max(settings.turns) < main.agent.max_turns):
        fix = f"Keep each below max_turns, {main.agent.max_turns}" if main.agent else "It has no tools, so remove them"
        raise UserError(f"probes.turns lists lower limits on the main suite's turns. {fix}.")
    limited: dict[str, list[SuiteProblems]] = {}
    if main.agent and (budgets or settings.turns):
        limited, budgets = _with_lower_limits(store, settings, main), []
    if settings.samples or budgets:
        samples = max(settings.samples or 0, settings.budget_samples * bool(budgets))
        update = {"name": "probe", "samples": samples, "problems": _first(store, main.problems, settings.problems)}
        # Greedy samples would all be the same.
        suite = main.model_copy(update=update | {"temperature": main.temperature or 1.0})
    options = settings.model_dump(include={"budget_samples", "force", "answer_tokens"})
    return ArmProbes(suite=suite, budgets=budgets, text=_text(store, settings.text, main), **options, **limited)


def _with_lower_limits(store: Store, settings: Probes, main: SuiteProblems) -> dict[str, list[SuiteProblems]]:
    """Make an agent's suite again for each limit on turns and on tokens. Each list ends with the suite's own limit."""
    assert main.agent
    if 0 in (settings.budgets or []):
        raise UserError("For an agent, probes.budgets limits the whole episode, so each must be above 0. Remove the 0.")
    problems = _first(store, main.problems, settings.problems)
    whole = main.model_copy(update={"name": "probe", "samples": settings.budget_samples, "problems": problems})
    turns = [main.agent.model_copy(update={"max_turns": each}) for each in sorted(set(settings.turns or []))]
    fewer = {
        "fewer_turns": [whole.model_copy(update={"agent": agent}) for agent in turns],
        "fewer_tokens": [whole.model_copy(update={"max_new_tokens": n}) for n in sorted(set(settings.budgets or []))],
    }
    return {name: [*suites, whole] for name, suites in fewer.items() if suites}


def _first(store: Store, problems: ProblemSet, count: int | None) -> ProblemSet:
    if count is None or count >= problems.count:
        return problems

    def make() -> ProblemSet:
        table = ProblemTable(store, problems)
        prompts = pyarrow.chunked_array([[table.prompt(row) for row in range(count)]], pyarrow.list_(pyarrow.int32()))
        return save_problems(store, table.problems()[:count], DropTally(), prompts)

    return store.get_or_create(f"data/first-{content_id([problems.fingerprint, count])}.json", ProblemSet, make)


def _text(store: Store, source: str | None, main: SuiteProblems) -> ProblemSet | None:
    if source is None:
        return None
    if source == "traces":
        if not ProblemTable(store, main.problems).rows_with_traces():
            raise UserError("probes.text is traces, but the main suite has no worked traces. Name a text file instead.")
        return main.problems
    # Spaces that nobody can see would count as surprising tokens.
    lines = read_text(Path(source), _MOST_TEXT_BYTES).replace("\N{NO-BREAK SPACE}", " ").split("\n")
    paragraphs = (each.strip() for each in re.split(r"\n{2,}", "\n".join(line.rstrip() for line in lines)))
    passages = [
        each[start : start + _PASSAGE_CHARACTERS]
        for each in paragraphs
        for start in range(0, len(each), _PASSAGE_CHARACTERS)
    ]
    if not any(len(passage.split()) > 2 for passage in passages):
        raise UserError(f"{source} has no passage of more than two words. Give probes.text some running text.")
    problems = [Problem("", "", trace=passage) for passage in passages]
    return store.get_or_create(
        f"data/text-{content_id(passages)}.json", ProblemSet, lambda: save_problems(store, problems, DropTally())
    )
