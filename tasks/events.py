"""Telling a Prefect server of a watch's alerts, as events that an automation can act on."""

import asyncio
from uuid import NAMESPACE_URL, uuid5

from prefect.events import Event, Resource
from prefect.events.clients import get_events_client
from prefect.settings import PREFECT_API_URL, temporary_settings

from rlscale.components.logged.watching import Alert

_SECONDS_TO_SEND = 20


def send_alert(address: str, watch: str, source: str, alert: Alert) -> None:
    """Send one event, or raise. Prefect's own emit_event would drop it in silence if the server were away."""
    event = Event(
        id=uuid5(NAMESPACE_URL, f"rlscale:{alert.id}"),
        event=f"rlscale.watch.{alert.kind.replace('_', '-')}",
        resource=Resource({"prefect.resource.id": f"rlscale.watch.{watch}", "prefect.resource.name": source[-500:]}),
        payload={"source": source, "message": alert.message, "compute": alert.compute},
    )

    async def send() -> None:
        # With a checkpoint after each event, the client waits for the server to confirm it.
        async with get_events_client(reconnection_attempts=0, checkpoint_every=1) as client:
            await client.emit(event)

    with temporary_settings({PREFECT_API_URL: address}):
        asyncio.run(asyncio.wait_for(send(), _SECONDS_TO_SEND))
