"""One arm's climb: train to a checkpoint, evaluate it, and forecast at the end of each tier."""

from contextlib import suppress

from prefect import flow

from rlscale.components.errors import ArmStopped
from rlscale.components.storage.arms import ArmBusy, LeaseLost
from rlscale.components.storage.store import DamagedStore
from rlscale.tasks.arm_run import ArmRun
from rlscale.tasks.evaluation import evaluate_checkpoint, probe_checkpoint, regrade_checkpoints, screen_problems
from rlscale.tasks.publishing import track_arm, track_interruption
from rlscale.tasks.session import session
from rlscale.tasks.training import forecast_from, train_to_checkpoint, warm_start


def advance_arm(arm_id: str, tiers: int) -> int:
    """Up to the end of that many tiers. Returns the number of steps trained. A finished arm starts no subflow."""
    run = ArmRun(arm_id)
    try:
        try:
            return climb_tiers(arm_id, run.arm.name, tiers) if run.has_work(tiers) else 0
        except DamagedStore:
            if not run.repair():
                raise
            return climb_tiers(arm_id, run.arm.name, tiers)
    except (ArmBusy, LeaseLost) as other_run:
        session().note(f"{run.arm.name} was left alone: {other_run}.")
        return 0
    except BaseException:
        session().worker.close()
        track_interruption(arm_id)
        raise


@flow(name="rlscale-arm", flow_run_name="{name}")
def climb_tiers(arm_id: str, name: str, tiers: int) -> int:
    run = ArmRun(arm_id)
    steps = 0
    try:
        with run.lease() as lease:
            if run.needs_warm_start():
                warm_start(arm_id)
            for environment in run.unscreened():
                screen_problems(arm_id, environment)
            evaluate_new(run)
            for tier, budget in enumerate(run.study.tiers.ladder[:tiers], 1):
                while run.can_train_to(budget):
                    steps += train_to_checkpoint(arm_id, lease, tier, run.history.ledger().steps)
                    evaluate_new(run)
                if run.stands_at_end_of(budget):
                    forecast_from(arm_id, tier)
    except (ArmBusy, LeaseLost) as other_run:
        session().note(f"{name} was left alone: {other_run}.")
        return steps
    if run.history.head().stopped:
        # The model itself may be why it stopped.
        with suppress(ArmStopped):
            evaluate_new(run)
    return steps


def evaluate_new(run: ArmRun) -> None:
    for step, checkpoint_id, suite_name in run.unevaluated():
        evaluate_checkpoint(run.arm.id, step, checkpoint_id, suite_name)
    for probe in run.unprobed():
        probe_checkpoint(run.arm.id, *probe)
    if checkpoint_ids := run.unregraded():
        regrade_checkpoints(run.arm.id, checkpoint_ids)
    track_arm(run.arm.id)
