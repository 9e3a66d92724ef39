"""The ladder alone, on made-up checkpoints: no store and no model."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlscale.components.core.ledger import Ledger
from rlscale.components.core.settings.schema import Tiers
from rlscale.components.drivers.checkpoints import tier_ends
from rlscale.components.storage.history import StepRecord, base_checkpoint
from rlscale.components.storage.store import store_at
from rlscale.components.study.ladder import ArmState
from support import prepare, small_study


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    study = small_study("probes.samples=8", "environments.filter={samples: 2}", "environments.strict_verifier=exact")
    return prepare(store_at(str(tmp_path_factory.mktemp("ladder"))), study).arms[0]


def after(parent, tokens):
    """The checkpoint that follows one, by a step for each count of tokens."""
    steps = [StepRecord(cost=Ledger(steps=1, completion_tokens=count), metrics={}, time=0) for count in tokens]
    ledger = sum((step.cost for step in steps), parent.ledger)
    name = f"step{ledger.steps}"
    return parent.model_copy(update={"id": name, "weights_id": name, "ledger": ledger, "steps": steps})


def walk(state, last_tier):
    """Pretend to do each piece of work, and return them all and the state that they end in."""
    works = []
    while work := state.next_work(last_tier):
        works.append(work)
        line = list(state.checkpoints or [work.checkpoint])
        if work.kind == "advance":
            line.append(after(line[-1], [10]))
        state = replace(state, checkpoints=line, done=state.done | {work.key})
    return works, state


def test_the_order_of_work(arm):
    works, _ = walk(ArmState(arm, Tiers(unit="steps", budgets=[5, 6])), 2)

    def kinds_at(step):
        return [(work.kind, work.tier) for work in works if work.checkpoint.step == step]

    assert kinds_at(0) == [("filter", 1), ("evaluate", 1), ("regrade", 1), ("probe_samples", 1), ("advance", 1)]
    assert kinds_at(4) == [("evaluate", 1), ("regrade", 1), ("advance", 1)]
    assert kinds_at(5) == [("evaluate", 1), ("regrade", 1), ("probe_samples", 1), ("forecast", 1), ("advance", 2)]
    assert kinds_at(6) == [("evaluate", 2), ("regrade", 2), ("probe_samples", 2), ("forecast", 2)]


@given(st.lists(st.integers(1, 90), min_size=1, max_size=4, unique=True), st.data())
def test_stopping_after_any_tier_and_going_on_is_the_work_of_one_run(arm, budgets, data):
    tiers = Tiers(unit="tokens", budgets=sorted(budgets))
    whole, end = walk(ArmState(arm, tiers), len(budgets))
    first, paused = walk(ArmState(arm, tiers), data.draw(st.integers(1, len(budgets))))
    second, _ = walk(paused, len(budgets))
    assert [(work.kind, work.key) for work in first + second] == [(work.kind, work.key) for work in whole]
    assert end.checkpoints[-1].step == -(-max(budgets) // 10) and end.pending == []


@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), max_size=5), st.integers(1, 99))
def test_a_tier_ends_at_the_first_step_that_reaches_its_budget(checkpoints, budget):
    line = [base_checkpoint("base", "base")]
    for tokens in checkpoints:
        line.append(after(line[-1], tokens))
    steps = [count for tokens in checkpoints for count in tokens]
    expected = next((n for n in range(1, len(steps) + 1) if sum(steps[:n]) >= budget), None)
    [end] = tier_ends(Tiers(unit="tokens", budgets=[budget]), line)
    assert (end and end.steps) == expected


def test_an_arm_that_may_not_train_is_only_evaluated(arm):
    tiers, line = Tiers(unit="steps", budgets=[9]), [base_checkpoint("base", arm.start_id)]
    assert ArmState(arm, tiers).next_work(0) is None
    assert ArmState(arm, tiers, line, stopped=True).next_work(1).kind == "filter"
    works, scored = walk(ArmState(arm, tiers, line), last_tier=0)
    assert len(works) == 4 and scored.next_work(1).kind == "advance"
    assert replace(scored, stopped=True).next_work(1) is None
