"""A model's warm start, which all of its arms share."""

from rlscale.components.storage.store import Files, Record, Store
from rlscale.components.study.arm import Arm
from rlscale.components.training.ledger import Ledger


class WarmStarted(Record):
    weights: Files
    ledger: Ledger


def warm_start_key(arm: Arm) -> str:
    return f"models/warm-{arm.start_id}.json"


def find_warm_start(store: Store, arm: Arm) -> WarmStarted | None:
    return store.find(warm_start_key(arm), WarmStarted) if arm.warm_start else None
