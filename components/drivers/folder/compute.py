"""Reading another trainer's own log, and the compute that follows from its token counts."""

from pathlib import Path

import numpy as np

from rlscale.components.core.errors import UserError
from rlscale.components.core.ledger import Ledger, Shape, step_cost
from rlscale.components.core.settings.recipe import Lora, Recipe
from rlscale.components.drivers.driver import TrainerLog
from rlscale.components.drivers.folder.records import AssumedBatch
from rlscale.components.scaling.health import StoredSignal
from rlscale.components.scaling.logs.choosing import likeliest_compute, with_plain_counts
from rlscale.components.scaling.logs.formats import HowToRead, read_log
from rlscale.components.scaling.logs.names import words_of
from rlscale.components.scaling.logs.signals import column_against, read_signals, read_token_counts, settings_of

_REWARDS = ("reward", "train reward", "critic score mean", "critic rewards mean", "avg reward", "reward mean")
_LEAST_SHARE_LOGGED = 0.8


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
