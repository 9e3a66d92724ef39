"""Which arms get the next tier."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from rlscale.components.core.arm import Arm
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.store import Store
from rlscale.components.study.ladder import read_state, tiers_finished
from rlscale.components.study.manifest import Manifest


class TierScheduler(Protocol):
    def rounds(self, store: Store, manifest: Manifest) -> Iterator[tuple[list[Arm], int]]:
        """Yield arms and the tier to take them to. The next round is asked for only once this one is in the store."""


@dataclass(frozen=True)
class EveryArm:
    """Takes all arms to the top tier, or as far as one run's limits allow."""

    max_tiers: int | None = None
    """How many tiers to go past the arm that is furthest behind."""
    tier_by_tier: bool = False
    """Whether all arms finish a tier before any begins the next, so that they stay comparable if time runs out."""

    def rounds(self, store: Store, manifest: Manifest) -> Iterator[tuple[list[Arm], int]]:
        tiers = manifest.study.tiers
        last = len(tiers.ladder)
        if self.max_tiers:
            states = (read_state(ArmHistory(store, arm.id), arm, tiers) for arm in manifest.arms)
            last = min(last, min(tiers_finished(tiers, state) for state in states) + self.max_tiers)
        for tier in range(1, last + 1) if self.tier_by_tier else [last]:
            yield manifest.arms, tier
