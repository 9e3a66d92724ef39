"""The stored record of what a study with a budget decided, and why. None is ever rewritten."""

import re
from typing import Literal

from rlscale.components.core.records import Record
from rlscale.components.core.settings.schema import Tiers
from rlscale.components.core.settings.spending import StudyBudget
from rlscale.components.scaling.estimate import Estimate
from rlscale.components.storage.store import Store

Ground = Literal["leads", "may win", "too few points", "kept", "budget raised", "unlikely", "unaffordable", "ended"]


class Verdict(Record):
    """What was decided for one model and recipe, with all its seeds."""

    name: str
    arms: list[str]
    stopped_arms: list[str]
    tiers_finished: int
    flops: list[float]
    scores: list[float]
    """The curve that was judged, as a mean over the seeds."""
    forecast: Estimate | None
    """At the top tier. This and the next are None for an entry that was not ranked."""
    probability_best: float | None
    action: Literal["continue", "park", "finished", "stopped"]
    ground: Ground
    reason: str


class Decision(Record):
    number: int
    tier: int
    """The highest tier that any entry had finished."""
    cause: Literal["tier", "study changed", "leader stopped"]
    budget: StudyBudget
    tiers: Tiers
    spent: float
    """In the budget's unit."""
    leader: str | None
    entries: list[Verdict]
    answer: str


def parked_arms(decision: Decision | None) -> dict[str, str]:
    """Return why each arm is parked, by its id."""
    entries = decision.entries if decision else []
    return {arm_id: entry.reason for entry in entries if entry.action == "park" for arm_id in entry.arms}


def _key(number: int) -> str:
    return f"decisions/{number:06d}.json"


def _numbers(store: Store) -> list[int]:
    return sorted(int(name[:6]) for name in store.backend.children("decisions") if re.fullmatch(r"\d{6}\.json", name))


def next_number(store: Store) -> int:
    return max(_numbers(store), default=0) + 1


def stored_decisions(store: Store) -> list[Decision]:
    return [decision for number in _numbers(store) if (decision := store.find(_key(number), Decision))]


def latest_decision(store: Store) -> Decision | None:
    return next(filter(None, (store.find(_key(number), Decision) for number in reversed(_numbers(store)))), None)


def store_decision(store: Store, decision: Decision) -> Decision:
    """Store a decision, and return the one that holds, which is another run's if that came first."""
    return store.create(_key(decision.number), decision)
