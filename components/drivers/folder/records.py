"""Another trainer's run as an arm of a study. It is scored and forecast like the rest, and never trained."""

from collections.abc import Sequence

from rlscale.components.core.arm import Arm
from rlscale.components.core.records import Record
from rlscale.components.core.settings.recipe import Recipe
from rlscale.components.core.settings.schema import MAX_TIERS, Study, Tiers
from rlscale.components.scaling.health import StoredSignal
from rlscale.components.storage.history import ArmHistory, Checkpoint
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


class TrainerLog(Record):
    """What the trainer logged, against its steps."""

    signals: dict[str, StoredSignal] = {}
    reward: StoredSignal | None = None
    tokens: StoredSignal | None = None
    settings: dict[str, str] = {}

    def has_more_steps_than(self, step: int) -> bool:
        return (planned := self.settings.get("max_steps", "")).isdecimal() and int(planned) > step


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
            "external": split_pattern(run.folder)[0],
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


def with_external(store: Store, manifest: Manifest) -> Manifest:
    """Return a study with the arms that its results show. One that has only ever scored others' runs shows those."""
    if not (external := external_arms(store, manifest)):
        return manifest
    has_trained = any(ArmHistory(store, arm.id).head().checkpoint for arm in manifest.arms)
    return manifest.model_copy(update={"arms": [*(manifest.arms if has_trained else []), *external]})


def arms_by_id(store: Store, manifest: Manifest) -> dict[str, Arm]:
    return {arm.id: arm for arm in [*manifest.arms, *external_arms(store, manifest)]}


def tiers_of(study: Study, arm: Arm, line: Sequence[Checkpoint]) -> Tiers:
    """Return an arm's tiers. Another trainer stops where it likes, so its ladder goes on doubling past its end."""
    if not arm.external:
        return arm.branch_tiers or study.tiers
    if len(line) < 2:
        return study.tiers
    unit, ladder, last = study.tiers.unit, list(study.tiers.ladder), line[-1].ledger
    if not last.spent(unit):
        unit, ladder = "steps", [float(line[1].step)]
    while ladder[-1] <= last.spent(unit):
        ladder.append(2 * ladder[-1])
    return Tiers(unit=unit, budgets=ladder[-MAX_TIERS:])
