"""The stored record of what a study with a budget decided, and why. None is ever rewritten."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from rlscale.components.core.records import Record
from rlscale.components.core.settings.schema import Study, Tiers
from rlscale.components.core.settings.spending import StudyBudget
from rlscale.components.scaling.allocation import LeftOver
from rlscale.components.scaling.estimate import Estimate
from rlscale.components.storage.store import Store

Action = Literal["continue", "park", "finished", "stopped"]
Cause = Literal["tier", "study changed", "leader stopped"]
# Only stored decisions of earlier releases have the ground "budget raised".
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
    """At the top tier. This and the next are None if that is too far ahead, or the entry is unranked or has fallen."""
    probability_best: float | None
    action: Action
    ground: Ground
    reason: str


class Decision(Record):
    number: int
    tier: int
    """The highest tier that any entry had finished."""
    cause: Cause
    budget: StudyBudget
    tiers: Tiers
    spent: float
    """In the budget's unit."""
    leader: str | None
    entries: list[Verdict]
    left_over: LeftOver | None = None
    """Why the plan did not use all that was left of the budget."""
    answer: str


class Parking(BaseModel):
    """The decision that parked an arm."""

    decision: int
    tier: int
    """How many all seeds of its recipe had finished."""
    leader: str | None
    reason: str

    def __str__(self) -> str:
        lead = f", when {self.leader} led" if self.leader else ""
        return f"parked once its recipe had finished tier {self.tier}{lead}, since {self.reason}"


def parked_arms(decision: Decision | None) -> set[str]:
    entries = decision.entries if decision else []
    return {arm_id for entry in entries if entry.action == "park" for arm_id in entry.arms}


def parkings(decisions: Sequence[Decision]) -> dict[str, list[Parking]]:
    """List each time that an arm was parked, by its id. A decision that only leaves it parked does not count."""
    found: dict[str, list[Parking]] = defaultdict(list)
    already: set[str] = set()
    for decision in decisions:
        parked = parked_arms(decision)
        for entry in decision.entries:
            for arm_id in parked.intersection(entry.arms) - already:
                facts = {"decision": decision.number, "tier": entry.tiers_finished, "leader": decision.leader}
                found[arm_id].append(Parking.model_validate({**facts, "reason": entry.reason}))
        already = parked
    return found


def current_parkings(study: Study, decisions: Sequence[Decision]) -> dict[str, Parking]:
    """Return the decision that parked each arm which is parked now. Without a budget, none is."""
    if not (study.budget and decisions):
        return {}
    every = parkings(decisions)
    return {arm_id: every[arm_id][-1] for arm_id in parked_arms(decisions[-1])}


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
