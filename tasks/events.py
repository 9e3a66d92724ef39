"""Telling a Prefect server of a study's milestones and a watch's alerts, as events that an automation can act on."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from threading import Lock
from uuid import NAMESPACE_URL, uuid5

from prefect.events import Event as PrefectEvent
from prefect.events import RelatedResource, Resource
from prefect.events.clients import get_events_client
from prefect.runtime import deployment, flow_run
from prefect.utilities.asyncutils import run_coro_as_sync

from rlscale.components.core.arm import Arm
from rlscale.components.drivers.log.watching import Alert
from rlscale.components.results.milestones import milestones_of, parking_events
from rlscale.components.storage.events import Event, mark_sent, unsent
from rlscale.components.study.scheduling.runner import StudyRun
from rlscale.tasks.prefect_client import pointed_at

_SECONDS_TO_SEND, _SECONDS_BEFORE_ANOTHER_TRY = 20, 600
_LONGEST_NAME = 500


class Announcer:
    """Sends each of a study's milestones once. The store remembers which, so one that a crash held up is sent later."""

    def __init__(self, run: StudyRun) -> None:
        self._run, self._lock, self._next_try = run, Lock(), 0.0
        self._background = ThreadPoolExecutor(1)
        related = {"flow-run": flow_run.id, "deployment": deployment.id}
        self._related = [
            RelatedResource({"prefect.resource.id": f"prefect.{role}.{each}", "prefect.resource.role": role})
            for role, each in related.items()
            if each
        ]

    def announce_arm(self, arm: Arm) -> None:
        self._announce(milestones_of(self._run.store, self._run.study, arm))

    def announce_arm_soon(self, arm: Arm) -> None:
        """Do the same in the background, so that no device waits. Whatever fails there is tried again at the end."""
        self._background.submit(copy_context().run, self.announce_arm, arm)

    def announce_parkings(self) -> None:
        self._announce(parking_events(self._run.store, self._run.manifest.arms))

    def _announce(self, milestones: Iterable[Event]) -> None:
        with self._lock:
            if time.monotonic() < self._next_try or not (new := unsent(self._run.store, milestones)):
                return
            try:
                _send([self._event(each) for each in new])
            except Exception as error:
                self._next_try = time.monotonic() + _SECONDS_BEFORE_ANOTHER_TRY
                self._run.display.note(
                    f"Prefect did not take an event ({type(error).__name__}), so no automation has acted on it yet. "
                    "It will be sent again. Check that websockets reach the server."
                )
                return
            mark_sent(self._run.store, new)

    def _event(self, milestone: Event) -> PrefectEvent:
        study = self._run.study.name
        return PrefectEvent(
            id=uuid5(NAMESPACE_URL, f"rlscale:{self._run.store.address}:{milestone.id}"),
            event=f"rlscale.study.{milestone.kind}",
            resource=_resource(f"rlscale.study.{study}", f"{study}: {milestone.message}"),
            related=self._related,
            payload={"study": study, "message": milestone.message, **milestone.details},
        )


def send_alert(address: str, watch: str, source: str, alert: Alert) -> None:
    event = PrefectEvent(
        id=uuid5(NAMESPACE_URL, f"rlscale:{alert.id}"),
        event=f"rlscale.watch.{alert.kind.replace('_', '-')}",
        resource=_resource(f"rlscale.watch.{watch}", f"{source[-200:]}: {alert.message}"),
        payload={"source": source, "message": alert.message, "compute": alert.compute},
    )
    with pointed_at(address):
        _send([event])


def _resource(identifier: str, sentence: str) -> Resource:
    """Name a resource by what has happened to it, since an event's card shows that name and not the payload."""
    return Resource({"prefect.resource.id": identifier, "prefect.resource.name": sentence[:_LONGEST_NAME]})


def _send(events: Sequence[PrefectEvent]) -> None:
    """Send events, or raise. Prefect's own emit_event would drop them in silence if the server were away."""

    async def send() -> None:
        # With a checkpoint after each event, the client waits for the server to confirm it.
        async with get_events_client(reconnection_attempts=0, checkpoint_every=1) as client:
            for event in events:
                await client.emit(event)

    run_coro_as_sync(asyncio.wait_for(send(), _SECONDS_TO_SEND + len(events)))
