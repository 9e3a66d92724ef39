"""Something that happened to a run which someone may want to act on, and whether Prefect has been told of it."""

from collections.abc import Iterable
from typing import TypeVar

from pydantic import JsonValue

from rlscale.components.core.records import Record
from rlscale.components.storage.store import Store


class Event(Record):
    id: str
    """It is the same whichever process finds the event, so that it is sent once."""
    kind: str
    message: str
    details: dict[str, JsonValue] = {}
    """What Prefect is told besides the message."""
    is_sent: bool = False


E = TypeVar("E", bound=Event)


def unsent(store: Store, events: Iterable[E]) -> list[E]:
    """Return those of the events that have yet to be sent, each once."""
    sent = set(store.backend.children("events"))
    waiting = (each for each in events if not each.is_sent and f"{each.id}.json" not in sent)
    first_of: dict[str, E] = {}
    for each in waiting:
        first_of.setdefault(each.id, each)
    return list(first_of.values())


def mark_sent(store: Store, events: Iterable[Event]) -> None:
    for each in events:
        store.create(f"events/{each.id}.json", each.model_copy(update={"is_sent": True}))
