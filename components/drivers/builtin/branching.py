"""Arms that differ only in their stages share their work for as long as those agree. A decay branch is one such."""

import math
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

from rlscale.components.core.arm import Arm
from rlscale.components.core.hashing import content_id
from rlscale.components.core.ledger import Budget, Ledger
from rlscale.components.core.records import Files
from rlscale.components.core.settings.recipe import Stage
from rlscale.components.core.settings.schema import Study, Tiers
from rlscale.components.core.stages import stages_begun, start_of, trunk_id
from rlscale.components.storage.history import ArmHistory, Checkpoint
from rlscale.components.storage.manifest import Manifest, stored_arms
from rlscale.components.storage.store import Store


@dataclass(frozen=True)
class SharedWork:
    """Another arm's checkpoints, which an arm would only repeat. It can resume from the last."""

    source: Arm
    checkpoints: list[Checkpoint]


class Siblings:
    """Knows which arms share a trunk. Arms from earlier settings have work to share too."""

    def __init__(
        self, store: Store, manifest: Manifest, lines: Mapping[str, Sequence[Checkpoint]] | None = None
    ) -> None:
        """`lines` has arms' checkpoints as they were just read, for a caller that does not train."""
        self._lines, self._history = lines or {}, cache(partial(ArmHistory, store))
        self._store, self._current = store, {arm.id for arm in manifest.arms}
        earlier = [entry.manifest.arms[0] for entry in stored_arms(store, but=self._current).values()]
        self._by_trunk: dict[str, list[Arm]] = defaultdict(list)
        for arm in [*manifest.arms, *earlier]:
            self._by_trunk[trunk_id(arm)].append(arm)

    def of(self, arm: Arm) -> list[Arm]:
        return [each for each in self._by_trunk.get(trunk_id(arm), []) if each.id != arm.id]

    def branch_points(self, arm: Arm, ledger: Ledger) -> list[Budget]:
        """Return where the next stage starts, of this arm and of each that has trained like it so far."""
        begun = stages_begun(arm.recipe, ledger)
        others = (each for each in self.of(arm) if each.id in self._current)
        alike = [arm, *(each for each in others if stages_begun(each.recipe, ledger) == begun)]
        return [start_of(stage) for each in alike for stage in each.recipe.stages[len(begun) :][:1]]

    def shared_work(self, arm: Arm, line: Sequence[Checkpoint]) -> SharedWork | None:
        """Find the sibling whose checkpoints take an arm furthest past its own."""
        sources = (each for each in self.of(arm) if self._lines.get(each.id, True))
        offers = (SharedWork(source, self._offer(arm, line, source)) for source in sources)
        return max((each for each in offers if each.checkpoints), key=lambda o: o.checkpoints[-1].step, default=None)

    def can_start(self, branch: Arm) -> bool:
        """Say whether a side branch has begun, or the state that it starts from is still stored."""
        line = ArmHistory(self._store, branch.id).checkpoints()
        shared = self.shared_work(branch, line)
        reached = max((each.step for each in [*line, *(shared.checkpoints if shared else [])]), default=0)
        return reached >= branch.recipe.stages[-1].at

    def _offer(self, arm: Arm, line: Sequence[Checkpoint], source: Arm) -> list[Checkpoint]:
        history = self._history(source.id)
        theirs, start = self._lines.get(source.id) or history.checkpoints(), max(len(line) - 1, 0)
        if len(theirs) <= start + 1 or (start and theirs[start].id != line[-1].id):
            return []
        present = set(history.stored_files())
        agreed: list[Checkpoint] = []
        offer: list[Checkpoint] = []
        for parent, checkpoint in pairwise(theirs[start:]):
            begun = stages_begun(arm.recipe, parent.ledger)
            if not checkpoint.steps or begun != stages_begun(source.recipe, parent.ledger):
                break
            if begun != stages_begun(arm.recipe, checkpoint.ledger - checkpoint.steps[-1].cost):
                break
            starting = stages_begun(arm.recipe, checkpoint.ledger)[len(begun) :]
            if starting and not checkpoint.evaluated:
                break
            if checkpoint.optimizer and (checkpoint.is_branch_point or checkpoint.optimizer.prefix in present):
                offer = [*agreed, checkpoint]
            elif any(stage.reset_optimizer for stage in starting) and _state_is_only_the_optimizer(arm):
                offer = [*agreed, checkpoint.model_copy(update={"optimizer": None})]
            agreed.append(checkpoint)
        return offer


def _state_is_only_the_optimizer(arm: Arm) -> bool:
    return not (arm.recipe.has_critic or arm.recipe.staleness or arm.recipe.retire_at)


def take_over(history: ArmHistory, lease: str, shared: SharedWork) -> None:
    """Add shared checkpoints to an arm's line, with a copy of any files of the last that their owner may delete."""
    store, last = history.store, shared.checkpoints[-1]

    def copy_of(files: Files | None, kind: str) -> Files | None:
        if files is None:
            return None
        write = partial(shutil.copytree, store.open_files(files), dirs_exist_ok=True)
        return store.put_staged(f"{history.prefix}/files/{last.id}-{kind}", store.stage(write), files.sha256)

    copies = {} if last.is_branch_point else {"optimizer": copy_of(last.optimizer, "optimizer")}
    copies |= {} if last.evaluated else {"weights": copy_of(last.weights, "weights")}
    first, *rest = [*shared.checkpoints[:-1], last.model_copy(update=copies)]
    history.commit(lease, first.model_copy(update={"parent": history.head().checkpoint}), *rest)


def decay_steps(study: Study, steps: float) -> int:
    return math.ceil(round(study.decay.share * steps, 6)) if study.decay else 0


def decay_branch(study: Study, parent: Arm, tier_ends: Sequence[int], before_last_step: Ledger) -> Arm:
    """Make the arm that branches from the last of some tiers' ends, with one more stage in which the rate falls."""
    *earlier, start = tier_ends
    steps = decay_steps(study, start)
    stages = [*stages_begun(parent.recipe, before_last_step), Stage(at=start, decay_steps=steps)]
    branch = parent.model_copy(
        update={
            "name": f"{parent.name}/decay{len(tier_ends)}",
            "parent": parent.id,
            # The earlier tiers are listed so that the branch runs on its own tier's hardware.
            "tiers": Tiers.model_construct(unit="steps", budgets=[*earlier, start + steps]),
            "recipe": parent.recipe.model_copy(update={"stages": stages}),
            "probes": parent.probes.model_copy(update={"suite": None, "budgets": [], "text": None}),
        }
    )
    return branch.model_copy(update={"id": content_id(branch.identity())})
