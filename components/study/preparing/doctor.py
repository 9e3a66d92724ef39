"""Trying a study's hardware settings with a tiny model, before anything costly depends on them."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rlscale.components.core.errors import RlscaleError
from rlscale.components.core.settings.schema import Study
from rlscale.components.drivers.command.inputs import work_folder
from rlscale.components.environments.pools import prepare_pools
from rlscale.components.runtime.jobs.job import Job, Order
from rlscale.components.runtime.protocol import FinishStoring, Inspect, Progress, Train
from rlscale.components.runtime.worker import Worker
from rlscale.components.sampling.sampler import uses_vllm
from rlscale.components.storage.history import ArmHistory, hold_lease
from rlscale.components.storage.store import Store, open_store
from rlscale.components.study.preparing.prepare import prepare_arms
from rlscale.components.training.schedule import Limit
from rlscale.components.verifiers.code.sandbox import require_sandbox
from rlscale.components.verifiers.pool import limits_of

_PROBE: dict[str, Any] = {
    "name": "rlscale-doctor",
    "environments": {"source": "generator:largest_digit", "verifier": "last_number", "limit": 200, "held_out": 8},
    "recipes": {"lr": 1e-3, "reward": "random", "max_new_tokens": 8, "temperature": 0.7},
    "tiers": {"unit": "steps", "budgets": [1]},
}


class Check(BaseModel):
    name: str
    passed: bool | None
    """None if it did not apply, or is only advice."""
    detail: str


class Diagnosis(BaseModel):
    healthy: bool
    seconds: float
    checks: list[Check]


def probe_study(study: Study) -> Study:
    """Make a tiny study with this one's hardware, precision and grading, and with its model on given servers."""
    kept = study.model_dump(include={"hardware", "precision", "grading"})
    kept["hardware"]["ranks"] = [max(study.hardware.ranks)]
    # vLLM splits a model's heads, each 32 wide here, over a server's GPUs.
    kept["models"] = {"source": "scratch", "scratch": {"width": 128 * study.hardware.vllm.tensor_parallel}}
    if study.hardware.vllm.urls:
        kept["models"] = study.models[0].model_dump(exclude={"warm_start"})
    return Study.model_validate(_PROBE | kept)


def examine(study: Study, on_check: Callable[[Check], None]) -> Diagnosis:
    """Train the probe study for a step in this study's store, and report on each part that it needed."""
    started, checks, probe = time.monotonic(), [], probe_study(study)
    with tempfile.TemporaryDirectory() as folder, closing(Worker()) as worker:
        # Other nodes can reach only the study's own store.
        store = open_store(
            study.store or (None if study.hardware.launcher == "slurm" else folder), f"{probe.name}-{time.time_ns()}"
        )
        try:
            for check in _checks(store, probe, worker):
                checks.append(check)
                on_check(check)
        except RlscaleError as error:
            checks.append(Check(name="one update" if checks else "devices", passed=False, detail=str(error)))
            on_check(checks[-1])
        finally:
            worker.close()
            store.backend.delete("")
    if any(recipe.command for recipe in study.recipes):
        checks.append(_try_a_job(study))
        on_check(checks[-1])
    try:
        require_sandbox(limits_of(study.grading))
        checks.append(Check(name="code sandbox", passed=study.grading.sandbox or None, detail="a test program ran"))
    except RlscaleError as error:
        checks.append(Check(name="code sandbox", passed=None, detail=str(error)))
    on_check(checks[-1])
    return Diagnosis(
        healthy=all(c.passed is not False for c in checks), seconds=time.monotonic() - started, checks=checks
    )


def _checks(store: Store, study: Study, worker: Worker) -> Iterator[Check]:
    [arm] = prepare_arms(store, study, prepare_pools(store, study)).arms
    fields: dict[str, Any] = {"store": store.address, "arm": arm, "hardware": study.hardware}
    reports: list[Progress] = []
    worker.call(Inspect(**fields), reports.append)
    facts = reports[-1].facts
    ranks = len(facts["devices"])
    yield _unless_warned("devices", f"{', '.join(facts['devices'])}; torch {facts['torch']}", reports)
    reports.clear()
    summed = facts["sum_of_ranks"] == ranks * (ranks + 1) / 2
    yield Check(
        name="collectives",
        passed=summed if ranks > 1 else None,
        detail=f"an all-reduce over {ranks} ranks" if ranks > 1 else "one rank needs none; try --set hardware.ranks=2",
    )
    history = ArmHistory(store, arm.id)
    with hold_lease(history) as lease:
        history.begin(lease, arm.start_id)
        one_step = Limit("steps", 1)
        train = Train(**fields, lease=lease, budget=one_step, limit=one_step, checkpoints=study.checkpoints)
        worker.call(train, reports.append)
        worker.call(FinishStoring(**fields), reports.append)
    metrics = history.checkpoints()[-1].steps[0].metrics
    if uses_vllm(study.hardware):
        yield _unless_warned("vLLM sync", f"log-probabilities agree within {metrics['sync_gap']:.1e}", reports)
    else:
        yield Check(name="vLLM sync", passed=None, detail="not in use; the built-in sampler is")
    detail = f"gradient norm {metrics['grad_norm']:.3g}, sampler within {metrics['sampler_gap']:.1e}, checkpoint stored"
    yield Check(name="one update", passed=metrics["grad_norm"] > 0, detail=detail)


def _try_a_job(study: Study) -> Check:
    """Start a job as a command's would be, which only looks for the commands' programs on its node."""
    programs = sorted({recipe.command[0] for recipe in study.recipes if recipe.command})
    here = next(recipe.working_folder for recipe in study.recipes if recipe.command) or str(Path.cwd())
    look = ["sh", "-c", 'for each; do command -v "$each" || { echo "The node has no $each."; exit 1; }; done', "sh"]
    shared = work_folder(open_store(study.store, study.name), study)
    shared.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=shared) as folder:
        job = Job(Path(folder), f"rlscale-doctor-{time.time_ns()}", study.hardware.launcher)
        order = Order(
            command=[*look, *programs], working_folder=here, folder=folder, until_step=1, seconds=120, quiet_seconds=60
        )
        try:
            job.submit(order, study.hardware.for_tier(1))
            while not job.standing().has_ended:
                time.sleep(1)
        except RlscaleError as error:
            return Check(name="job", passed=False, detail=str(error))
        finally:
            with suppress(RlscaleError):
                job.cancel()
        log = " ".join(job.end_of_log().split())
        if job.journal().detail == "0":
            return Check(name="job", passed=True, detail=f"a job found {log}")
        return Check(name="job", passed=False, detail=log or f"The job left no log, so its node may not see {shared}.")


def _unless_warned(name: str, detail: str, reports: list[Progress]) -> Check:
    """Pass a check, or make it advice if the ranks fell back on something slower."""
    warnings = [each.warning for each in reports if each.warning and not each.is_waiting]
    return Check(name=name, passed=None if warnings else True, detail=". ".join([detail, *dict.fromkeys(warnings)]))
