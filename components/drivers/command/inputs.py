"""What a command is given: its model, its training problems, and the files that it names."""

import os
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError
from rlscale.components.core.hashing import content_id
from rlscale.components.core.settings.command import BATCH, GIVEN, filled, names_in
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.schema import Study
from rlscale.components.data.problem_sets import ProblemTable
from rlscale.components.drivers.folder.start import require_unseen_suites
from rlscale.components.environments.prompts import Prompting
from rlscale.components.evaluation.measurements import rows_to_train_on
from rlscale.components.models.locking import WarmStarted, base_folder, warm_start_key
from rlscale.components.storage.store import Store
from rlscale.components.system.fingerprints import fingerprint_of
from rlscale.components.system.home import home

FILE_PREFIX = "file "
"""An arm's identity lists each file that its command names under this and the name."""
_SCRIPTS = (".py", ".sh")


def work_folder(store: Store, study: Study) -> Path:
    """Return the folder that holds one for each of a study's command arms."""
    if study.hardware.work_folder:
        return Path(study.hardware.work_folder, study.name)
    return home() / "trainers" / study.name if "://" in store.address else Path(store.address, "trainers")


def as_command_arm(study: Study, arm: Arm) -> Arm:
    """Give an arm its driver, and an identity that covers all that its command depends on."""
    recipe = arm.recipe
    assert recipe.command
    if "train_file" not in names_in(recipe.command):
        require_unseen_suites(study)
    files = {FILE_PREFIX + name: fingerprint_of([path]) for name, path in _files_named(recipe).items()}
    if "last_step" in names_in(recipe.command):
        files["last_step"] = str(study.tiers.last_step)
    return arm.model_copy(update={"driver": "command", "plugins": files})


def _files_named(recipe: Recipe) -> dict[str, Path]:
    """Find the files among a command's words, also as key=FILE or FILE:NAME. A compiled program is not one."""
    assert recipe.command
    unknown_yet = dict.fromkeys([*GIVEN, "checkpoint"], "\0")
    words = filled([*recipe.command, *recipe.merge], unknown_yet | recipe.options)
    found = {}
    for place, word in enumerate(words):
        for name in {word, word.partition("=")[2], word.rpartition(":")[0], word.removeprefix("@")} - {""}:
            path = Path(recipe.working_folder or ".", name)
            # Not Path.is_file, which raises for a word that is too long to be a name.
            if os.path.isfile(path) and (place or name.endswith(_SCRIPTS)):  # noqa: PTH113
                found[name] = path.absolute()
    script = next((word for word in words[:2] if word.endswith(_SCRIPTS) and "\0" not in word), None)
    if script and script not in found and (script != words[0] or "/" in script):
        raise UserError(
            f"The command of recipe '{recipe.name}' names {script}, which is not in "
            f"{recipe.working_folder or Path.cwd()}. Correct the name, or set the recipe's working_folder."
        )
    return found


def values_for(store: Store, study: Study, arm: Arm, devices: int) -> dict[str, object]:
    """Return the value of each placeholder that stays the same from start to start, writing any file that it needs."""
    assert arm.folder and arm.recipe.command
    wanted = names_in([*arm.recipe.command, *arm.recipe.merge])
    Path(arm.folder).mkdir(parents=True, exist_ok=True)
    return {
        **arm.recipe.options,
        **arm.recipe.model_dump(include=set(BATCH)),
        "folder": arm.folder,
        "model": _model_folder(store, arm) if "model" in wanted else None,
        "train_file": _train_file(store, study, arm) if "train_file" in wanted else None,
        "seed": arm.seed,
        "devices": devices // study.hardware.nodes,
        "nodes": study.hardware.nodes,
        "last_step": study.tiers.last_step,
    }


def _model_folder(store: Store, arm: Arm) -> Path:
    """Link the weights that the arm starts from and its locked tokenizer into one folder."""
    assert arm.folder
    weights = base_folder(store, arm.model)
    if arm.warm_start:
        weights = store.open_files(store.get(warm_start_key(arm), WarmStarted).weights)
    folder = Path(arm.folder).with_name("model")
    folder.mkdir(exist_ok=True)
    for path in [*weights.iterdir(), *store.open_files(arm.model.tokenizer).iterdir()]:
        (folder / path.name).unlink(missing_ok=True)
        (folder / path.name).symlink_to(path)
    return folder


def _train_file(store: Store, study: Study, arm: Arm) -> Path:
    """Write the problems that the built-in trainer would draw from, under the names that other trainers look for."""
    assert arm.folder
    [model] = (each for each in study.models if each.name == arm.model_name)
    is_chat = arm.model.has_chat_template and model.template != "plain"
    kept = [rows_to_train_on(store, arm, each) for each in arm.environments]
    sources = [[each.name, each.problems.fingerprint] for each in arm.environments]
    path = Path(arm.folder).parents[1] / f"train-{content_id([sources, kept, is_chat])}.parquet"
    if path.is_file():
        return path
    rows = []
    for settings, environment, numbers in zip(study.environments, arm.environments, kept, strict=True):
        prompting = Prompting(None, settings.prompt, settings.system, max_tokens=None)
        problems = ProblemTable(store, environment.problems).problems()
        for problem in map(problems.__getitem__, numbers):
            messages = prompting.messages(problem)
            row: dict[str, Any] = {"prompt": messages if is_chat else prompting.texts(None, [messages])[0]}
            row |= {"question": problem.question, "answer": problem.answer, "details": problem.details}
            row |= {"environment": environment.name, "data_source": environment.name}
            rows.append(row | {"reward_model": {"style": "rule", "ground_truth": problem.answer}})
    partial = path.with_name(f".{arm.id}.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), partial)
    return partial.replace(path)
