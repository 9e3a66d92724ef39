"""What an arm does next, as a pure function of what the store holds. Runs, `plan` and the results all ask here."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Literal

from rlscale.components.core.arm import Arm, SuiteProblems
from rlscale.components.core.ledger import Budget, Ledger
from rlscale.components.core.records import Record
from rlscale.components.core.settings.schema import Tiers
from rlscale.components.evaluation.measurements import budget_key, evaluation_key, regrade_key, text_key
from rlscale.components.models.locking import warm_start_key
from rlscale.components.scaling.curve import MIN_POINTS
from rlscale.components.storage.history import ArmHistory, Checkpoint, base_checkpoint
from rlscale.components.study.collapse import has_stopped
from rlscale.components.study.forecasting.forecasts import forecast_key

WorkKind = Literal[
    "warm_start",
    "filter",
    "evaluate",
    "probe_samples",
    "probe_limits",
    "probe_budgets",
    "probe_text",
    "regrade",
    "forecast",
    "train",
]


@dataclass(frozen=True)
class Work:
    kind: WorkKind
    key: str
    """Where the store keeps the result, so the work is done once this key exists. Training has none."""
    checkpoint: Checkpoint
    tier: int
    """The tier, counted from 1, whose hardware does the work. For training, it is also the tier to train towards."""
    suite: SuiteProblems | None = None


@dataclass(frozen=True)
class ArmState:
    """All that the ladder knows of the store."""

    checkpoints: Sequence[Checkpoint]
    """The head's ancestry, oldest first. It is empty until the arm has begun."""
    done: frozenset[str] = frozenset()
    """The keys of the work that need not be done."""
    stopped: bool = False


def next_work(arm: Arm, tiers: Tiers, state: ArmState, last_tier: int, may_train: bool = True) -> Work | None:
    """Return the next piece of work on the way to the end of `last_tier`, or None if there is none.

    Training comes last, so each checkpoint is scored, and each tier's forecast is stored, before the arm moves on.
    """
    tier = tiers_finished(tiers, state) + 1
    trains = may_train and tier <= last_tier
    if not (state.checkpoints or trains):
        return None
    for work in remaining_work(arm, tiers, state):
        if work.kind != "forecast" or work.tier <= last_tier:
            return work
    return Work("train", "", _begun(arm, state.checkpoints)[-1], tier) if trains else None


def remaining_work(arm: Arm, tiers: Tiers, state: ArmState) -> list[Work]:
    """Return, in order, all that is still to do for the checkpoints that exist."""
    line = _begun(arm, state.checkpoints)
    # A second warm start need not give the first one's weights, so none is made once anything rests on those.
    is_warm = len(line) > 1 or evaluation_key(arm, arm.suites[0], arm.start_id) in state.done
    return [
        work
        for work in work_called_for(arm, tiers, line)
        if work.key not in state.done and not (work.kind == "warm_start" and is_warm)
    ]


def work_called_for(arm: Arm, tiers: Tiers, line: Sequence[Checkpoint]) -> Iterator[Work]:
    """Yield, in order, all the work that a line of checkpoints calls for, whether it is done or not."""
    if not line:
        return
    ends = [end.steps for end in tier_ends(tiers, line) if end]
    # The newest checkpoint's tier, so that the processes which trained it can stay for the rest.
    tier = 1 + sum(step < line[-1].step for step in ends)
    evaluated, probes = [checkpoint for checkpoint in line if checkpoint.evaluated], arm.probes
    if arm.warm_start:
        yield Work("warm_start", warm_start_key(arm), line[0], tier)
    for screen in filter(None, (environment.screen for environment in arm.environments)):
        yield Work("filter", evaluation_key(arm, screen, arm.start_id), line[0], tier, screen)
    for checkpoint, suite in product(evaluated, arm.suites):
        yield Work("evaluate", evaluation_key(arm, suite, checkpoint.weights_id), checkpoint, tier, suite)
        if suite.strict:
            yield Work("regrade", regrade_key(arm, suite, checkpoint.weights_id), checkpoint, tier, suite)
    for checkpoint in (each for each in evaluated if each.step in (0, *ends)):
        if probes.suite:
            yield Work(
                "probe_samples",
                evaluation_key(arm, probes.suite, checkpoint.weights_id),
                checkpoint,
                tier,
                probes.suite,
            )
        for suite in arm.limited_suites:
            yield Work("probe_limits", evaluation_key(arm, suite, checkpoint.weights_id), checkpoint, tier, suite)
        if probes.budgets:
            yield Work("probe_budgets", budget_key(arm, checkpoint.weights_id), checkpoint, tier)
        if probes.text:
            yield Work("probe_text", text_key(arm, checkpoint.weights_id), checkpoint, tier)
    if line[-1].step in ends and line[-1].evaluated and len(evaluated) >= MIN_POINTS and not arm.branch_tiers:
        yield from (Work("forecast", forecast_key(arm, suite, line[-1]), line[-1], tier, suite) for suite in arm.suites)


def budget_of(tiers: Tiers, tier: int) -> Budget:
    return Budget(tiers.unit, tiers.ladder[tier - 1])


def tier_ends(tiers: Tiers, line: Sequence[Checkpoint]) -> list[Ledger | None]:
    """Return, for each tier, the ledger at the first step that reached its budget, or None if no step has."""

    def end_of(budget: Budget) -> Ledger | None:
        for parent, checkpoint in pairwise(line):
            if budget.is_reached_by(checkpoint.ledger):
                ledgers = accumulate((step.cost for step in checkpoint.steps), initial=parent.ledger)
                return next(filter(budget.is_reached_by, ledgers), checkpoint.ledger)
        return None

    return [end_of(Budget(tiers.unit, amount)) for amount in tiers.ladder]


def tiers_finished(tiers: Tiers, state: ArmState) -> int:
    """Count the tiers that need no more training. A stopped arm needs none, and so holds no other arm back."""
    return sum(state.stopped or end is not None for end in tier_ends(tiers, state.checkpoints))


def read_state(
    history: ArmHistory, arm: Arm, tiers: Tiers, known_done: Container[str] = (), *, stop_on_collapse: bool = False
) -> ArmState:
    """Read an arm's state from the store, which is all that this module ever reads."""
    line = history.checkpoints()
    keys = {work.key for work in work_called_for(arm, tiers, _begun(arm, line))}
    done = frozenset(key for key in keys if key in known_done or history.store.find(key, Record))
    return ArmState(line, done, stopped=has_stopped(history, arm, line, stop_on_collapse=stop_on_collapse))


def _begun(arm: Arm, line: Sequence[Checkpoint]) -> Sequence[Checkpoint]:
    """Give an arm that has not begun the checkpoint that it will begin with."""
    return line or [base_checkpoint("", arm.start_id)]
