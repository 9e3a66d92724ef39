"""The stored record of another trainer's run, the arm that it makes, and the compute that follows from its log."""

from pathlib import Path

import numpy as np

from rlscale.components.core.arm import Arm
from rlscale.components.core.errors import UserError
from rlscale.components.core.ledger import Ledger, Shape, step_cost
from rlscale.components.core.records import Record
from rlscale.components.core.settings.recipe import Lora, Recipe
from rlscale.components.drivers.driver import TrainerLog
from rlscale.components.scaling.health import StoredSignal
from rlscale.components.scaling.logs.choosing import likeliest_compute, with_plain_counts
from rlscale.components.scaling.logs.formats import HowToRead, read_log
from rlscale.components.scaling.logs.names import words_of
from rlscale.components.scaling.logs.signals import column_against, read_signals, read_token_counts, settings_of
from rlscale.components.storage.manifest import Manifest
from rlscale.components.storage.store import Store
from rlscale.components.storage.trainer_folder import split_pattern

_REWARDS = ("reward", "train reward", "critic score mean", "critic rewards mean", "avg reward", "reward mean")
_LEAST_SHARE_LOGGED = 0.8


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


def assumed_batch(arm: Arm) -> AssumedBatch:
    return AssumedBatch(
        prompt_tokens=max(1, round(arm.environments[0].problems.mean_prompt)),
        answer_tokens=arm.recipe.max_new_tokens,
        samples_per_prompt=arm.recipe.samples_per_prompt,
    )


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


def read_trainer_log(path: Path) -> TrainerLog:
    table = with_plain_counts(read_log(path, HowToRead(is_growing=True)), None)
    if not (step := likeliest_compute(table, [name for name in table.columns if "step" in name.casefold()])):
        raise UserError(f"{path} has no column of steps, so it cannot be matched to checkpoints. Name another log.")
    reward = next((column_against(table, step, name) for name in table.columns if words_of(name) in _REWARDS), None)
    tokens = read_token_counts(table, step)
    return TrainerLog(
        signals={name: StoredSignal.of(signal) for name, signal in read_signals(table, step).items()},
        reward=reward and StoredSignal.of(reward),
        tokens=tokens and StoredSignal.of(tokens),
        settings=settings_of(table),
    )


def logged_tokens(log: TrainerLog, step: int) -> int:
    """Return the tokens trained on by a step, or 0 if the log does not come near it."""
    if log.tokens is None or log.tokens.compute[-1] < _LEAST_SHARE_LOGGED * step:
        return 0
    steps, tokens = [0.0, *log.tokens.compute], [0.0, *log.tokens.values]
    return round(float(np.interp(step, steps, tokens)) * max(1, step / steps[-1]))


def estimated_ledger(
    shape: Shape, batch: AssumedBatch, log: TrainerLog, step: int, tokens: int, *, lora: bool
) -> Ledger:
    """Price a trainer's tokens by the formula of our own arms: sampled once, trained on once, and any KL's pass."""
    lengths, kl = (
        log.signals[name].signal().up_to(step).values if name in log.signals else np.empty(0)
        for name in ("length", "kl")
    )
    answer = max(1, round(float(np.mean(lengths)))) if len(lengths) else batch.answer_tokens
    recipe = Recipe(kl=float(np.any(kl)), lora=Lora() if lora else None)
    group = step_cost(shape, recipe, [(batch.prompt_tokens, [answer] * batch.samples_per_prompt)])
    groups = tokens / group.tokens
    return Ledger(
        steps=step,
        prompt_tokens=(prompt := round(groups * group.prompt_tokens)),
        completion_tokens=tokens - prompt,
        flops_by_pass={name: round(groups * flops) for name, flops in group.flops_by_pass.items()},
    )
