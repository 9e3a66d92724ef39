"""The ladder's work as Prefect tasks, which name it in the UI and try it again after a crash."""

from collections.abc import Callable

from prefect import task
from prefect.cache_policies import NO_CACHE

from rlscale.components.core.arm import Arm
from rlscale.components.drivers.checkpoints import Work, WorkKind
from rlscale.components.runtime.node import WorkerDied
from rlscale.components.system.preemption import Preempted
from rlscale.tasks.run_log import log_to_prefect

_NAMES: dict[WorkKind, tuple[str, str]] = {
    "warm_start": ("Warm start", "Warm start"),
    "filter": ("Filter problems", "Filter {suite} by difficulty"),
    "evaluate": ("Evaluate", "Evaluate step {step} on {suite}"),
    "probe_samples": ("Probe", "Probe step {step}: samples"),
    "probe_limits": ("Probe", "Probe step {step}: limits"),
    "probe_budgets": ("Probe", "Probe step {step}: budgets"),
    "probe_text": ("Probe", "Probe step {step}: text"),
    "regrade": ("Regrade", "Regrade step {step} on {suite}"),
    "forecast": ("Forecast", "Fit and forecast from tier {tier}"),
    "advance": ("Train", "Train tier {tier} from step {step}"),
}


def do_as_task(arm: Arm, work: Work, do: Callable[[], None], *, trains: bool) -> None:
    name, activity = _NAMES[work.kind]
    if work.kind == "advance" and not trains:
        name = activity = "Look for checkpoints"
    activity = activity.format(step=work.checkpoint.step, tier=work.tier, suite=work.suite and work.suite.name)

    # A closure, since Prefect would walk through every step record in an argument.
    @task(
        name=name,
        task_run_name=lambda: f"{arm.name}: {activity}",
        retries=2,
        retry_condition_fn=lambda _task, _run, state: isinstance(state.data, WorkerDied | Preempted),
        cache_policy=NO_CACHE,
    )
    def do_work() -> None:
        if work.kind == "advance" and trains:
            log_to_prefect(f"{arm.name} goes on from step {work.checkpoint.step}, in tier {work.tier}.")
        do()

    do_work()
