"""Training and forecasting one arm."""

from threading import Lock

from prefect import task
from prefect.cache_policies import NO_CACHE

from rlscale.components.study.forecasts import store_forecasts
from rlscale.components.units import duration
from rlscale.components.worker.protocol import Progress, Train, WarmUp
from rlscale.tasks.arm_run import ArmRun
from rlscale.tasks.calls import RETRY_A_CRASH, call_with_progress
from rlscale.tasks.session import session


@task(name="Train", task_run_name="Train tier {tier} from step {step}", **RETRY_A_CRASH)
def train_to_checkpoint(arm_id: str, lease: str, tier: int, step: int) -> int:
    """Returns the number of steps trained."""
    run, display = ArmRun(arm_id), session().display
    tiers = run.study.tiers

    def show(progress: Progress) -> None:
        left = duration(progress.seconds_left or 0)
        display.advance(
            progress.done, progress.total, f"step {progress.step}, reward {progress.reward:.2f}, {left} left"
        )

    display.begin(f"Training tier {tier} of {len(tiers.ladder)}")
    run.history.write_off_unsaved(lease)
    command = Train(
        **run.command_fields(tier),
        lease=lease,
        unit=tiers.unit,
        budget=tiers.ladder[tier - 1],
        checkpoints=run.study.checkpoints,
        pause_after=None if (left := session().device_hours_left) is None else left / run.study.hardware.parallel_arms,
    )
    session().call_worker(command, show)
    session().has_trained = True
    return run.history.ledger().steps - step


@task(name="Warm start", task_run_name="Warm start", **RETRY_A_CRASH)
def warm_start(arm_id: str) -> None:
    run = ArmRun(arm_id)
    # Arms that run side by side share it, so one waits for the other.
    with session().warm_start_locks.setdefault(run.arm.start_id, Lock()):
        if run.needs_warm_start():
            call_with_progress(f"Warm start of {run.arm.model_name}", WarmUp(**run.command_fields()), "step")


@task(name="Forecast", task_run_name="Fit and forecast from tier {tier}", cache_policy=NO_CACHE)
def forecast_from(arm_id: str, tier: int) -> None:
    run = ArmRun(arm_id)
    session().display.begin(f"Forecasting from tier {tier}")
    store_forecasts(run.history, run.arm)
