"""From a study to its arms. Every check that can be made before training is made here."""

import re
import shutil
from pathlib import Path
from typing import Any

from rlscale.components.core.arm import Arm, LockedModel, SuiteProblems, TrainingProblems
from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id, file_digest
from rlscale.components.core.plugins import is_plugin, load_plugin
from rlscale.components.core.records import ProblemSet
from rlscale.components.core.settings.recipe import PARTS, Recipe
from rlscale.components.core.settings.schema import Model, Study
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.environments.pools import Pool, prepare_pools
from rlscale.components.environments.prompts import Prompting, prompts_for
from rlscale.components.models.locking import lock_model
from rlscale.components.sampling.sampler import uses_vllm, vllm_python
from rlscale.components.storage.damage import DamagedStore
from rlscale.components.storage.store import Store, store_at
from rlscale.components.study.manifest import DataNote, Manifest
from rlscale.components.study.probing import prepare_probes
from rlscale.components.system.scratch import scratch_folder
from rlscale.components.verifiers.registry import verifier_identity

_ROOM_FOR_A_TAG = 11


def prepare_arms(store: Store, study: Study, pools: list[Pool]) -> Manifest:
    if uses_vllm(study.hardware) and not study.hardware.vllm.urls and study.hardware.launcher == "local":
        vllm_python(study.hardware)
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
        for recipe in study.recipes:
            template = _arm_without_seed(store, study, model, locked, recipe, prompted)
            identity = template.identity()
            for seed in study.seeds:
                named = {"id": content_id(identity | {"seed": seed}), "name": f"{model.name}/{recipe.name}/seed{seed}"}
                arms.append(template.model_copy(update=named | {"seed": seed}))
    names_by_id: dict[str, str] = {}
    for arm in arms:
        if (twin := names_by_id.setdefault(arm.id, arm.name)) != arm.name:
            raise UserError(f"The arms {twin} and {arm.name} have the same settings. Change or remove one.")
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


def _arm_without_seed(
    store: Store,
    study: Study,
    model: Model,
    locked: LockedModel,
    recipe: Recipe,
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
        name="",
        model_name=model.name,
        model=locked,
        recipe=recipe,
        seed=0,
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
