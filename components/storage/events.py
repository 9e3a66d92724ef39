"""Something that happened to a run which someone may want to act on, and whether Prefect has been told of it."""

from collections.abc import Iterable

from pydantic import JsonValue

from rlscale.components.core.records import Record
from rlscale.components.storage.store import Store


class Event(Record):
    id: str
    """It is the same whichever process finds the event, so that it is sent once."""
    kind: str
    message: str
    details: dict[str, JsonValue]


def unsent(store: Store, events: Iterable[Event]) -> list[Event]:
    """Return those of the events that have yet to be sent, each once."""
    sent = set(store.backend.children("events"))
    return list({each.id: each for each in events if f"{each.id}.json" not in sent}.values())


def mark_sent(store: Store, events: Iterable[Event]) -> None:
    for each in events:
        store.create(f"events/{each.id}.json", each)
