"""The automation that has Prefect mark a deployment's run as crashed when its heartbeats stop."""

from typing import Any

from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectNotFound

from rlscale.flows.study_flow import SUSPENDED_EVENT

HEARTBEAT_SECONDS = 30
_MISSED_HEARTBEATS = 10
_STATES_WITHOUT_HEARTBEATS = ("Completed", "Failed", "Cancelled", "Crashed", "Suspended", "AwaitingRetry")
_NAME, _DEPLOYMENT = "rlscale: crashed runs of ", "prefect.deployment."
_DESCRIPTION = (
    "Marks a run as crashed after five minutes without a heartbeat. Prefect keeps an automation when its deployment "
    "is deleted. This one then does nothing, and the next `rlscale deploy` removes it."
)


def watch_for_crashes(client: Any, deployment_id: str, deployment_name: str) -> None:
    """Give a deployment its automation, keeping any changes made to it, and remove those of deleted deployments."""
    states = ("heartbeat", *_STATES_WITHOUT_HEARTBEATS)
    expected = [SUSPENDED_EVENT, *(f"prefect.flow-run.{state}" for state in states)]
    wording = {"name": _NAME + deployment_name, "description": _DESCRIPTION}
    ours = _by_deployment(client)
    if found := ours.pop(deployment_id, None):
        settings = found.model_dump(include=set(AutomationCore.model_fields) - {"owner_resource"})
        settings["trigger"]["expect"].update(expected)
        client.update_automation(found.id, AutomationCore.model_validate(settings | wording))
    else:
        trigger = {
            "type": "event",
            "posture": "Proactive",
            "within": HEARTBEAT_SECONDS * _MISSED_HEARTBEATS,
            "for_each": ["prefect.resource.id"],
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            # Heartbeats carry the deployment's id but not its name.
            "match_related": {"prefect.resource.id": _DEPLOYMENT + deployment_id},
            "after": ["prefect.flow-run.heartbeat"],
            "expect": expected,
        }
        actions = [{"type": "change-flow-run-state", "state": "CRASHED"}]
        client.create_automation(AutomationCore.model_validate(wording | {"trigger": trigger, "actions": actions}))
    for other, automation in ours.items():
        try:
            client.read_deployment(other)
        except ObjectNotFound:
            client.delete_automation(automation.id)


def _by_deployment(client: Any) -> dict[str, Any]:
    found = {}
    for automation in (each for each in client.read_automations() if each.name.startswith(_NAME)):
        related = automation.trigger.model_dump().get("match_related")
        watched = related.get("prefect.resource.id") if isinstance(related, dict) else None
        for resource in [watched] if isinstance(watched, str) else watched or []:
            found[resource.removeprefix(_DEPLOYMENT)] = automation
    return found
