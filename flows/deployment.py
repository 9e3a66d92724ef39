"""Registering a flow with a Prefect server, and giving it a new study while all that was set in Prefect stays."""

import json
from contextlib import suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from prefect import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate, WorkPoolCreate
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.schedules import Cron, Interval, Schedule
from prefect.workers.process import ProcessWorker
from pydantic import BaseModel

from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.schema import Study
from rlscale.components.runtime.services import POOL
from rlscale.components.storage.migration import is_unnamed_schedule_of_ours, upgrade_deployment
from rlscale.components.study.preparing.origins import StudyFile, is_another_study, name_is_taken
from rlscale.components.system.home import QUIET_ENVIRONMENT
from rlscale.flows.crash_watch import HEARTBEAT_SECONDS, watch_for_crashes
from rlscale.flows.study import evaluate_checkpoints, evaluate_study, prepare_data, report_study, run_study
from rlscale.flows.study_flow import MOST_PARAMETER_BYTES

FLOWS: dict[str, Any] = {"study": run_study, "data": prepare_data, "evaluate": evaluate_study, "report": report_study}
_LIMITS = ("max_tiers", "max_device_hours")
_STUDY_PARAMETERS = {"study", "origin"}
_SLUG = "rlscale"
_PAGE = 200


class Deployment(BaseModel):
    name: str
    id: str
    url: str
    pool: str
    schedule: str | None
    each_run: dict[str, Any]
    """The limits and overrides that a run has, unless its schedule has others."""
    paused: bool


def make_schedule(cron: str | None, every_seconds: float | None, timezone: str) -> Schedule | None:
    if cron and every_seconds:
        raise UserError("Give --cron or --every, not both.")
    try:
        if every_seconds is not None:
            if not every_seconds >= 10:
                raise ValueError
            return Interval(timedelta(seconds=every_seconds))
        schedule = Cron(cron, timezone=timezone) if cron else None
        ZoneInfo(timezone)
    except (ValueError, KeyError, OverflowError) as error:
        raise UserError(
            "The schedule is not valid. Write it like --cron '0 2 * * *' --timezone Europe/Paris, "
            "or --every 3600 (10 seconds at least)."
        ) from error
    return schedule


def register(
    study: Study,
    written: str | None,
    origin: StudyFile | None,
    kind: str,
    options: dict[str, Any],
    schedule: Schedule | None,
    pool: str | None,
    ui: str,
) -> Deployment:
    """Create a flow's deployment for a study. Deploying again replaces the study and what is given, and no more.

    `written` is the text of the study's file, and `origin` is that file, if it has one.
    """
    flow, name = FLOWS[kind], study.name
    if "folder" in options:
        seed = f"-seed{options['seed']}" if options["seed"] else ""
        flow, name = evaluate_checkpoints, f"{name}-{options['name']}{seed}"
    given = _parameters(flow, study, written, origin, options)
    with get_client(sync_client=True) as client:
        old = _find_or_create(client, flow, name, pool or POOL)
        _require_same_study(flow, old, study, origin)
        # Prefect's form saves a limit that is left empty as None.
        kept = {name: value for name, value in _without_study(old.parameters).items() if value is not None}
        parameters = _usual_parameters(flow, kept | given, schedule) | kept | given
        changes: dict[str, Any] = {
            "parameters": parameters,
            "description": str(flow.description).partition("\n")[0],
            "parameter_openapi_schema": _form(flow),
            "enforce_parameter_schema": True,
            "job_variables": _job_variables(old),
        }
        if not old.work_pool_name or pool not in (None, old.work_pool_name):
            _require_pool(client, pool or POOL)
            changes |= {"work_pool_name": pool or POOL, "work_queue_name": None}
        client.update_deployment(old.id, DeploymentUpdate.model_validate(changes))
        _renew_copies(client, old, given)
        if schedule:
            _set_schedule(client, old, schedule)
        watch_for_crashes(client, str(old.id), f"{flow.name}/{name}")
        deployed = client.read_deployment(old.id)
    return Deployment(
        name=f"{flow.name}/{name}",
        id=str(deployed.id),
        url=f"{ui}/deployments/deployment/{deployed.id}",
        pool=str(deployed.work_pool_name),
        schedule=" and ".join(_describe(each, parameters) for each in deployed.schedules) or None,
        each_run={name: parameters[name] for name in (*_LIMITS, "overrides") if parameters.get(name)},
        paused=deployed.paused,
    )


def _parameters(
    flow: Any, study: Study, written: str | None, origin: StudyFile | None, options: dict[str, Any]
) -> dict[str, Any]:
    parameters = {"study": written or study.model_dump(mode="json"), **options}
    if origin and flow is not report_study:
        parameters["origin"] = origin.model_dump()
    size = len(json.dumps(parameters, separators=(",", ":")))
    if size > MOST_PARAMETER_BYTES:
        raise UserError(
            f"The study takes {size:,} bytes to write out, and a deployment holds {MOST_PARAMETER_BYTES:,}. "
            "Deploy a study file that makes its recipes with `grid`, or use `rlscale run`."
        )
    return parameters


def _usual_parameters(flow: Any, chosen: dict[str, Any], schedule: Schedule | None) -> dict[str, Any]:
    usual: dict[str, Any] = {}
    if flow in (run_study, prepare_data, evaluate_checkpoints):
        usual["stop_if_changed"] = True
    if flow is run_study and schedule and chosen.keys().isdisjoint(_LIMITS):
        usual["max_tiers"] = 1
    return usual


def _job_variables(old: DeploymentResponse) -> dict[str, Any]:
    environment = {name: value for name, value in QUIET_ENVIRONMENT.items() if "CONSOLE" not in name}
    environment["PREFECT_FLOWS_HEARTBEAT_FREQUENCY"] = str(HEARTBEAT_SECONDS)
    variables = old.job_variables or {}
    return variables | {"env": environment | (variables.get("env") or {})}


def _find_or_create(client: Any, flow: Any, name: str, pool: str) -> DeploymentResponse:
    try:
        found: DeploymentResponse = client.read_deployment_by_name(f"{flow.name}/{name}")
    except ObjectNotFound:
        _require_pool(client, pool)
        entrypoint = f"{flow.__module__}.{flow.__name__}"
        flow_id = client.create_flow_from_name(flow.name)
        found = client.read_deployment(
            client.create_deployment(flow_id, name, work_pool_name=pool, entrypoint=entrypoint, pull_steps=[])
        )
    return found


def _require_same_study(flow: Any, old: DeploymentResponse, study: Study, origin: StudyFile | None) -> None:
    """Keep a file that has only its file's name from taking another study's deployment."""
    if not origin or origin.is_named or not old.parameters.get("origin"):
        return
    file, other = Path(origin.path), Path(old.parameters["origin"]["path"])
    if is_another_study(other, flow.validate_parameters(old.parameters)["study"], study, file):
        raise name_is_taken(study, file, other, "a deployment")


def _without_study(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in upgrade_deployment(parameters).items() if name not in _STUDY_PARAMETERS}


def _renew_copies(client: Any, old: DeploymentResponse, given: dict[str, Any]) -> None:
    """Pass new parameters on to the schedules and the waiting runs, which hold their own copies of the old ones."""
    for schedule in old.schedules:
        if (renewed := _renewed(schedule.parameters, old.parameters, given)) != schedule.parameters:
            client.update_deployment_schedule(old.id, schedule.id, parameters=renewed)
    for run in _waiting_runs(client, old):
        # A program may have started a run with a study of its own.
        if run.parameters.get("study") == old.parameters.get("study"):
            client.update_flow_run(run.id, parameters=_renewed(run.parameters, old.parameters, given))


def _renewed(copy: dict[str, Any], old: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Replace the study, and any value that is only the deployment's old one. A limit of the copy's own stays."""
    own = _without_study(copy)
    copied = {name: value for name, value in given.items() if name in own and own[name] == old.get(name)}
    study = {name: given[name] for name in _STUDY_PARAMETERS if name in given and "study" in copy}
    return own | copied | study


def _waiting_runs(client: Any, deployment: DeploymentResponse) -> list[Any]:
    of_deployment = DeploymentFilter.model_validate({"id": {"any_": [deployment.id]}})
    waiting = FlowRunFilter.model_validate({"state": {"type": {"any_": ["SCHEDULED"]}}})
    runs: list[Any] = []
    for offset in count(0, _PAGE):
        runs += client.read_flow_runs(
            deployment_filter=of_deployment, flow_run_filter=waiting, limit=_PAGE, offset=offset
        )
        if len(runs) < offset + _PAGE:
            break
    return runs


def _set_schedule(client: Any, deployment: DeploymentResponse, schedule: Schedule) -> None:
    """Add a schedule, or change the times of the one that `deploy` gave before. One that is switched off stays off."""
    wanted = DeploymentScheduleCreate.from_schedule(schedule).model_copy(update={"slug": _SLUG})
    if any(_in_words(each.schedule) == _in_words(wanted.schedule) for each in deployment.schedules):
        return
    ours = [each for each in deployment.schedules if each.slug == _SLUG]
    ours += [each for each in deployment.schedules if is_unnamed_schedule_of_ours(each.slug, each.parameters)]
    if ours:
        client.update_deployment_schedule(deployment.id, ours[0].id, schedule=wanted.schedule, slug=_SLUG)
    else:
        client.create_deployment_schedules(deployment.id, [wanted])


def _describe(schedule: DeploymentSchedule, parameters: dict[str, Any]) -> str:
    """Describe a schedule's times, and how its runs differ from the deployment's others."""
    own = (name for name in (*_LIMITS, "overrides") if name in schedule.parameters)
    remarks = [
        f"{name} {schedule.parameters[name] or 'unset'}"
        for name in own
        if schedule.parameters[name] != parameters.get(name)
    ]
    if not schedule.active:
        remarks.append("switched off")
    times = _in_words(schedule.schedule)
    return f"{times} ({', '.join(remarks)})" if remarks else times


def _in_words(times: Any) -> str:
    """Describe a cron, interval or recurrence schedule."""
    if interval := getattr(times, "interval", None):
        return f"every {interval}"
    rule = getattr(times, "cron", None) or " ".join(times.rrule.split())
    return rule if times.timezone in (None, "UTC") else f"{rule} in {times.timezone}"


def _form(flow: Any) -> dict[str, Any]:
    """Return Prefect's own form for a flow, with the study last, since its text may fill the screen."""
    form: dict[str, Any] = flow.parameters.model_dump_for_openapi()
    for name in _STUDY_PARAMETERS & form["properties"].keys():
        form["properties"][name]["position"] += len(form["properties"])
    return form


def _require_pool(client: Any, pool: str) -> None:
    try:
        client.read_work_pool(pool)
    except ObjectNotFound:
        if pool != POOL:
            raise UserError(
                f"The server has no work pool '{pool}'. Create it with `prefect work-pool create`."
            ) from None
        template = ProcessWorker.get_default_base_job_template()
        with suppress(ObjectAlreadyExists):
            client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))
