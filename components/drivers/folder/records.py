"""The stored record of another trainer's run, and the arm that it makes in a study."""

from rlscale.components.core.arm import Arm
from rlscale.components.core.records import Record
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.drivers.driver import TrainerLog
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store
from rlscale.components.storage.trainer_folder import split_pattern


class AssumedBatch(Record):
    """What turning tokens into FLOPs takes from the study. It is locked, so that a later edit moves no curve."""

    prompt_tokens: int
    answer_tokens: int
    """Only for a log that has no lengths."""
    samples_per_prompt: int


class ExternalRun(Record):
    id: str
    name: str
    seed: int
    model: str
    """The fingerprint of the model that it started from."""
    folder: str
    """With the pattern that picks this run, if the folder holds several."""
    batch: AssumedBatch
    abandoned: list[str] = []
    """The checkpoints that the trainer has gone back on, which may still lie in its folder."""


def run_key(arm_id: str) -> str:
    return f"external/{arm_id}.json"


def log_key(arm_id: str) -> str:
    return f"arms/{arm_id}/trainer-log.json"


def external_runs(store: Store) -> list[ExternalRun]:
    found = (store.find(f"external/{name}", ExternalRun) for name in store.backend.children("external"))
    return list(filter(None, found))


def trainer_log(store: Store, arm: Arm) -> TrainerLog:
    return store.find(log_key(arm.id), TrainerLog) or TrainerLog()


def external_arm(run: ExternalRun, like: Arm) -> Arm:
    """Give a run the model and the suites of one of the study's own arms, so that their scores can be compared."""
    recipe = Recipe(name="external", kl=0, fp32_head=like.recipe.fp32_head, max_new_tokens=like.recipe.max_new_tokens)
    return like.model_copy(
        update={
            "id": run.id,
            "name": f"{like.model_name}/external-{run.name}/seed{run.seed}",
            "seed": run.seed,
            "driver": "folder",
            "folder": split_pattern(run.folder)[0],
            "recipe": recipe,
            "warm_start": None,
            "plugins": {},
            "environments": [each.model_copy(update={"screen": None}) for each in like.environments],
        }
    )


def external_arms(store: Store, manifest: Manifest) -> list[Arm]:
    """Return the stored runs of other trainers that started from one of the study's models."""
    first_of = {arm.model.fingerprint: arm for arm in reversed(manifest.arms)}
    arms = [external_arm(run, first_of[run.model]) for run in external_runs(store) if run.model in first_of]
    return sorted(arms, key=lambda arm: (arm.name_without_seed, arm.seed))
