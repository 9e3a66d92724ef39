"""Registering the flows with a Prefect server."""

from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from textwrap import indent
from typing import Any
from zoneinfo import ZoneInfo

from prefect import get_client
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.schedules import Cron, Interval, Schedule
from prefect.workers.process import ProcessWorker
from pydantic import BaseModel, TypeAdapter

from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.schema import Study
from rlscale.components.runtime.services import POOL
from rlscale.components.study.preparing.origins import StudyFile, is_another_study, name_is_taken
from rlscale.components.system.home import QUIET_ENVIRONMENT
from rlscale.flows.redeployment import STUDY_PARAMETERS, in_words, renew_copies, set_schedule
from rlscale.flows.study import evaluate_checkpoints, evaluate_study, prepare_data, report_study, run_study
from rlscale.flows.study_flow import MOST_PARAMETER_BYTES, SUSPENDED_EVENT, StudyOrText, parameter_bytes

FLOWS: dict[str, Any] = {"study": run_study, "data": prepare_data, "evaluate": evaluate_study, "report": report_study}
_HEARTBEAT_SECONDS = 30
_MISSED_HEARTBEATS = 10
_STATES_WITHOUT_HEARTBEATS = ("Completed", "Failed", "Cancelled", "Crashed", "Suspended", "AwaitingRetry")
_LIMITS = ("max_tiers", "max_device_hours")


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
        _require_same_study(old, study, origin)
        kept = {key: value for key, value in old.parameters.items() if key not in STUDY_PARAMETERS}
        parameters = _usual_parameters(flow, kept | given, schedule) | kept | given
        changes: dict[str, Any] = {
            "parameters": parameters,
            "description": _description(flow, written),
            "parameter_openapi_schema": _form(flow, study, given),
            # The form leaves parameters out, and the flow checks them all.
            "enforce_parameter_schema": False,
            "job_variables": _job_variables(old),
        }
        if not old.work_pool_name or pool not in (None, old.work_pool_name):
            _require_pool(client, pool or POOL)
            changes |= {"work_pool_name": pool or POOL, "work_queue_name": None}
        client.update_deployment(old.id, DeploymentUpdate.model_validate(changes))
        renew_copies(client, old, given)
        if schedule:
            set_schedule(client, old, schedule)
        _mark_silent_runs_crashed(client, str(old.id))
        deployed = client.read_deployment(old.id)
    return Deployment(
        name=f"{flow.name}/{name}",
        id=str(deployed.id),
        url=f"{ui}/deployments/deployment/{deployed.id}",
        pool=str(deployed.work_pool_name),
        schedule=" and ".join(_describe(each, parameters) for each in deployed.schedules) or None,
        each_run=_run_options(parameters),
        paused=deployed.paused,
    )


def _parameters(
    flow: Any, study: Study, written: str | None, origin: StudyFile | None, options: dict[str, Any]
) -> dict[str, Any]:
    parameters = {"study": study.model_dump(mode="json"), **options}
    if written and flow is run_study:
        parameters["study_file"] = written
    if origin and flow is not report_study:
        parameters["origin"] = origin.model_dump()
    if written and parameter_bytes(parameters) > MOST_PARAMETER_BYTES:
        parameters["study"] = written
    if (size := parameter_bytes(parameters)) > MOST_PARAMETER_BYTES:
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
    environment["PREFECT_FLOWS_HEARTBEAT_FREQUENCY"] = str(_HEARTBEAT_SECONDS)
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


def _require_same_study(old: DeploymentResponse, study: Study, origin: StudyFile | None) -> None:
    """Keep a file that has only its file's name from taking another study's deployment."""
    if not origin or origin.is_named or not old.parameters.get("origin"):
        return
    file, other = Path(origin.path), Path(old.parameters["origin"]["path"])
    if is_another_study(other, TypeAdapter(StudyOrText).validate_python(old.parameters["study"]), study, file):
        raise name_is_taken(study, file, other, "a deployment")


def _run_options(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: parameters[name] for name in (*_LIMITS, "overrides") if parameters.get(name)}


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
    return f"{in_words(schedule.schedule)} ({', '.join(remarks)})" if remarks else in_words(schedule.schedule)


def _form(flow: Any, study: Study, options: dict[str, Any]) -> dict[str, Any]:
    """Describe the inputs of the form that starts a run.

    Prefect's form has room for three inputs on one screen, if their titles say all that there is to say.
    """
    inputs = {}
    if "study_file" in options:
        inputs["overrides"] = (
            "string",
            f"changes to the study {study.name} for this run, one a line, as in recipes.lr=1e-5",
        )
    if flow is run_study:
        inputs["max_tiers"] = "integer", "stop after this many more tiers"
        inputs["max_device_hours"] = "number", "pause after about this much device time"
    elif flow is prepare_data:
        inputs["stop_if_changed"] = "boolean", f"fail if a setting or the data of {study.name} has changed"
    elif flow is evaluate_checkpoints:
        inputs["folder"] = "string", "the trainer's output folder, or an s3:// prefix"
        inputs["name"] = "string", f"the run's name in the study {study.name}"
        inputs["seed"] = "integer", "runs with one name and different seeds are repeats"
    properties = {
        name: {"type": kind, "title": f"{name}: {purpose}", "position": position}
        for position, (name, (kind, purpose)) in enumerate(inputs.items())
    }
    return {"title": "Parameters", "type": "object", "properties": properties}


def _description(flow: Any, written: str | None) -> str:
    purpose = str(flow.description).partition("\n")[0]
    return f"{purpose}\n\nThe study is:\n\n{indent(written, '    ')}" if written else purpose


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


def _mark_silent_runs_crashed(client: Any, deployment_id: str) -> None:
    """Have Prefect mark a run as crashed when its heartbeats stop."""
    name = f"rlscale: crashed runs of {deployment_id}"
    states = ("heartbeat", *_STATES_WITHOUT_HEARTBEATS)
    expected = [SUSPENDED_EVENT, *(f"prefect.flow-run.{state}" for state in states)]
    trigger = {
        "type": "event",
        "posture": "Proactive",
        "within": _HEARTBEAT_SECONDS * _MISSED_HEARTBEATS,
        "for_each": ["prefect.resource.id"],
        "match": {"prefect.resource.id": "prefect.flow-run.*"},
        # Heartbeats carry the deployment's id but not its name.
        "match_related": {"prefect.resource.id": f"prefect.deployment.{deployment_id}"},
        "after": ["prefect.flow-run.heartbeat"],
        "expect": expected,
    }
    if found := client.read_automations_by_name(name):
        settings = found[0].model_dump(include=set(AutomationCore.model_fields) - {"owner_resource"})
        if not settings["trigger"]["expect"].issuperset(expected):
            settings["trigger"]["expect"].update(expected)
            client.update_automation(found[0].id, AutomationCore.model_validate(settings))
        return
    actions = [{"type": "change-flow-run-state", "state": "CRASHED"}]
    client.create_automation(AutomationCore.model_validate({"name": name, "trigger": trigger, "actions": actions}))
