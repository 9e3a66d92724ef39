"""Going back from a newest checkpoint that is damaged."""

from rlscale.components.storage.damage import DamagedStore
from rlscale.components.storage.history import ArmHistory, Checkpoint


def roll_back(history: ArmHistory, token: str, keep_states: int) -> Checkpoint | None:
    """Move the head to the newest checkpoint that training can resume from, and return that.

    Returns None, and changes nothing, if the head itself is sound or no sound state is kept.
    """
    head = history.head()
    names = [name for name in (head.checkpoint, *head.earlier) if name]
    lost, doubtful = head.lost, list(head.doubtful)
    for distance, name in enumerate(names[: max(keep_states, 2)]):
        try:
            checkpoint = history.checkpoint(name)
        except DamagedStore:
            doubtful.append(name)
            continue
        try:
            for files in filter(None, (checkpoint.weights, checkpoint.optimizer)):
                history.store.open_files(files)
        except DamagedStore:
            lost = sum((step.cost for step in checkpoint.steps), lost)
            continue
        if distance == 0:
            return None
        history.change(token, checkpoint=name, earlier=names[distance + 1 :], lost=lost, doubtful=doubtful)
        return checkpoint
    return None
