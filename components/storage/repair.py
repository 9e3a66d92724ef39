"""Going back from a damaged newest checkpoint."""

from contextlib import suppress

from rlscale.components.storage.arms import ArmHistory, Checkpoint
from rlscale.components.storage.store import DamagedStore
from rlscale.components.training.ledger import Ledger


def roll_back(history: ArmHistory, token: str, keep_states: int) -> Checkpoint | None:
    """Move the head to the newest sound state. None if that is the head itself, or there is none to go back to."""
    head = history.head()
    for distance, name in enumerate([head.checkpoint or "", *head.earlier][: max(keep_states, 2)]):
        try:
            checkpoint = history.checkpoint(name)
            for files in filter(None, (checkpoint.weights, checkpoint.optimizer)):
                history.store.open_files(files)
        except DamagedStore:
            continue
        if distance == 0:
            return None
        lost = Ledger()
        for later in [head.checkpoint or "", *head.earlier][:distance]:
            with suppress(DamagedStore):
                lost = sum((step.cost for step in history.checkpoint(later).steps), lost)
        history.move_back(token, distance, lost)
        return checkpoint
    return None
