"""The ladder's work as Prefect tasks, which name it in the UI and try it again after a crash."""

from collections.abc import Callable

from prefect import task
from prefect.cache_policies import NO_CACHE

from rlscale.components.drivers.checkpoints import Work, WorkKind
from rlscale.components.runtime.node import WorkerDied
from rlscale.components.system.preemption import Preempted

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


def do_as_task(work: Work, do: Callable[[], None], *, trains: bool) -> None:
    name, run_name = _NAMES[work.kind]
    if work.kind == "advance" and not trains:
        name = run_name = "Look for checkpoints"

    # A closure, since Prefect would walk through every step record in an argument.
    @task(
        name=name,
        task_run_name=run_name.format(step=work.checkpoint.step, tier=work.tier, suite=work.suite and work.suite.name),
        retries=2,
        retry_condition_fn=lambda _task, _run, state: isinstance(state.data, WorkerDied | Preempted),
        cache_policy=NO_CACHE,
    )
    def do_work() -> None:
        do()

    do_work()
