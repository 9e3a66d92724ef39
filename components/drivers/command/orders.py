"""Working out how far an arm's next job is to go, and for how long it may."""

import math
from pathlib import Path

from rlscale.components.core.settings.command import filled, names_in
from rlscale.components.core.settings.schema import Study
from rlscale.components.drivers.checkpoints import CheckpointDriver
from rlscale.components.drivers.command.inputs import FILE_PREFIX, values_for
from rlscale.components.drivers.command.jobs import Jobs
from rlscale.components.runtime.jobs.job import CHECKPOINT, Order
from rlscale.components.training.schedule import Limit

_MOST_OF_THE_ESTIMATE = 3.0
_FEWEST_SHARES = 5


def order_for(driver: CheckpointDriver, record: Jobs, limit: Limit, tier: int) -> Order:
    arm, study, recipe = driver.arm, driver.study, driver.arm.recipe
    assert recipe.command and arm.folder
    hardware = study.hardware.for_tier(tier)
    [devices] = hardware.ranks
    until = _until_step(driver, record, limit, tier)
    seconds = _seconds_allowed(driver, record, limit, devices, until)
    values = values_for(driver.store, study, arm, devices) | {"until_step": until, "checkpoint": CHECKPOINT}
    here = recipe.working_folder or str(Path.cwd())
    named = {name: each for name, each in arm.plugins.items() if name.startswith(FILE_PREFIX)}
    return Order(
        command=filled(recipe.command, values),
        merge=filled(recipe.merge, values),
        working_folder=here,
        folder=arm.folder,
        files={str(Path(here, name.removeprefix(FILE_PREFIX))): each for name, each in named.items()},
        from_step=record.step,
        sizes=record.jobs[-1].sizes if record.jobs else {},
        until_step=until,
        stops_itself="until_step" in names_in(recipe.command),
        seconds=seconds if study.budget else None,
        pause_seconds=None if study.budget else seconds,
        quiet_seconds=_quiet_seconds(study, record, devices, len(driver.commands.manifest.arms)),
        gpus_to_claim=devices if hardware.launcher == "local" and hardware.device != "cpu" else 0,
    )


def _until_step(driver: CheckpointDriver, record: Jobs, limit: Limit, tier: int) -> int:
    arm, line = driver.arm, driver.history.checkpoints()
    until = math.ceil(driver.study.tiers.ladder[tier - 1])
    alike = (each for each in driver.commands.manifest.arms if each.recipe.command == arm.recipe.command)
    # One arm of each command is stopped half way through the first tier, to see that it resumes.
    if not record.step and next(alike, None) == arm:
        until = math.ceil(until / 2)
    if limit.unit == "flops" and (end := driver.pace(line).reaches(limit)):
        until = min(until, max(end[0], record.step + 1))
    return until


def _seconds_allowed(driver: CheckpointDriver, record: Jobs, limit: Limit, devices: int, until: int) -> float | None:
    """Return the job's share of the time. It takes no more than it could well need, so that others can start."""
    if limit.unit != "device_hours":
        return None
    done = driver.history.ledger()
    seconds = (3600 * limit.amount - done.device_seconds) / devices
    if not (driver.study.budget and done.steps):
        return seconds
    estimate = done.device_seconds / devices * (until - done.steps) / done.steps + record.least_seconds
    return min(seconds, max(_MOST_OF_THE_ESTIMATE * estimate, 60.0))


def _quiet_seconds(study: Study, record: Jobs, devices: int, arms: int) -> float:
    """Say how long a job may go with no checkpoint. A command that has never saved gets little of a budget."""
    usual = 2 * 60 * study.checkpoints.every_minutes
    if record.step:
        return max(usual, 2 * record.device_seconds / devices)
    if not study.budget or study.budget.unit == "flops":
        return usual
    price = study.prices.gpu_hour if study.budget.unit == "money" else None
    hours = study.budget.total / (price or 1.0)
    return min(usual, 3600 * hours / devices / max(_FEWEST_SHARES, arms))
