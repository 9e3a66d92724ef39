"""Turning what a job has saved into the arm's checkpoints, each with its ledger."""

import math
from collections.abc import Sequence

from rlscale.components.core.errors import ArmStopped
from rlscale.components.core.settings.schema import Study
from rlscale.components.drivers.checkpoints import CheckpointDriver
from rlscale.components.drivers.command.jobs import StoredJob
from rlscale.components.drivers.folder.history import ExternalHistory
from rlscale.components.drivers.folder.records import assumed_batch, estimated_ledger, logged_tokens
from rlscale.components.drivers.pace import full_length_step
from rlscale.components.models.external.finding import find_checkpoints
from rlscale.components.runtime.jobs.job import Save
from rlscale.components.storage.trainer_folder import open_folder
from rlscale.components.training.schedule import next_grid_step


def next_to_score(study: Study, step: int) -> float:
    tier_end = next((each for each in study.tiers.ladder if each > step), math.inf)
    return min(next_grid_step(study.checkpoints, step), tier_end)


def seconds_a_step(saves: Sequence[Save]) -> float | None:
    """Time a job's steps from its first checkpoint on, which leaves out its start."""
    if len(saves) < 2:
        return None
    return (saves[-1].seconds - saves[0].seconds) / (saves[-1].step - saves[0].step)


def _worth_scoring(study: Study, job: StoredJob, saves: Sequence[Save], step: int) -> list[Save]:
    """Pick the first checkpoint at or past each step of the grid and each tier's end, and a budget's last."""
    wanted = []
    for save in saves:
        is_last = save is saves[-1] and job.ending in ("limit", "reached") and study.budget is not None
        if save.step >= next_to_score(study, step) or (is_last and save.step > step):
            wanted.append(save)
            step = save.step
    return wanted


def take_in(driver: CheckpointDriver, job: StoredJob, saves: Sequence[Save], earlier_seconds: float) -> None:
    """Commit a job's new checkpoints. A ledger has only the time of the steps, so that it prices those to come."""
    arm, note, parent = driver.arm, driver.commands.display.note, driver.history.checkpoints()[-1]
    assert arm.folder
    wanted = _worth_scoring(driver.study, job, saves, parent.step)
    if not wanted or (len(saves) == 1 and not parent.step and not job.ending):
        return
    folder = open_folder(arm.folder)
    findings = find_checkpoints(folder)
    reader = ExternalHistory(driver.history, arm, folder, note)
    whole = {found.step: found for found in findings.whole}
    if findings.unreadable and whole.keys().isdisjoint(save.step for save in wanted):
        advice = "Have it save safetensors too, or give the recipe that command as `merge`, with {checkpoint}"
        raise ArmStopped(f"its checkpoints cannot be scored: {findings.unreadable[-1]}", advice)
    for save in wanted:
        try:
            saved = reader.read(whole[save.step])
        except (KeyError, FileNotFoundError):
            if save.step >= job.until_step:
                advice = "Have it save the model as safetensors, as save_pretrained does"
                raise ArmStopped(f"its checkpoint at step {save.step} holds no whole model", advice) from None
            note(f"{arm.name} deleted step {save.step} before it was scored.")
            continue
        log, before = reader.stored_log([saved], findings, None), parent.ledger
        steps = save.step - before.steps
        tokens = (saved.weights.tokens or logged_tokens(log, save.step)) - before.tokens
        if tokens <= 0 and before.steps:
            tokens = round(steps * before.tokens / before.steps)
        elif tokens <= 0:
            tokens = steps * full_length_step(arm, arm.recipe)[0]
        seconds = earlier_seconds + save.seconds * job.devices
        if pace := seconds_a_step(saves):
            seconds = min(seconds, before.device_seconds + steps * pace * job.devices)
        elif before.steps:
            seconds = min(seconds, before.device_seconds * save.step / before.steps)
        is_lora = whole[save.step].is_adapter
        cost = estimated_ledger(arm.model.shape, assumed_batch(arm), log, save.step, tokens, lora=is_lora)
        ledger = (before + cost).model_copy(update={"steps": save.step, "device_seconds": seconds})
        parent = reader.checkpoint(saved, ledger, parent)
        driver.history.commit(driver.lease, parent)
        driver.commands.lane.steps_trained += steps
