"""The scheduler and the runner, on a driver that follows scripts."""

import math
import random
from contextlib import suppress
from dataclasses import replace

import pytest

from rlscale.components.budget.account import Account
from rlscale.components.core.settings.recipe import Stage
from rlscale.components.evaluation.measurements import evaluation_key
from rlscale.components.results.reading import analyse_study
from rlscale.components.storage.history import ArmHistory, hold_lease
from rlscale.components.study.decisions import stored_decisions
from rlscale.components.study.planning.costs import Costs
from rlscale.components.study.scheduling.scheduler import Bounds, StudyState, next_assignment
from scripted import (
    Killed,
    Script,
    cost_of_a_step,
    following,
    killed_after,
    leases_of_the_dead,
    no_worker,
)

WINNER, LOSER = Script(0.9), Script(0.2)


@pytest.fixture
def step(scripted_sweep):
    return cost_of_a_step(scripted_sweep[1].arms[0]).flops


def trained(run, max_tiers=None):
    run.train(no_worker, max_tiers)
    return run


def steps(run):
    return [ArmHistory(run.store, arm.id).ledger().steps for arm in run.manifest.arms]


def spent(run):
    return Account(run.store, run.manifest).read_store().flops


def actions(decision):
    return [entry.action for entry in decision.entries]


def work_of(run):
    """Train, and list each piece of work."""
    done = []

    def around_work(arm, work, do):
        done.append((arm.name, work.kind, work.checkpoint.step))
        do()

    run.around_work = around_work
    trained(run)
    return done


def test_no_budget_does_the_work_of_an_endless_one(start):
    with following({"a": WINNER, "b": LOSER}):
        without = work_of(start())
        endless = work_of(run := start("budget={flops: 1e30, keep: scratch}", name="endless"))
    assert sorted(without) == sorted(endless) and steps(run) == [45, 45]


def test_the_scheduler_changes_nothing_and_gives_one_answer_for_one_store(start, step, tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.json")}

    def ask(left):
        costs = Costs(run.store, run.manifest)
        return next_assignment(StudyState(costs.states, stored_decisions(run.store)[-1], costs, left), Bounds())

    with following({"a": LOSER, "b": WINNER}):
        run = trained(start("budget.flops=1e30"), max_tiers=1)
        before, ample, scarce = files(), ask(100 * step), ask(10 * step)
        assert ask(100 * step) == ample and ask(0) is None and files() == before
    assert (ample.arm.recipe.name, ample.work.kind, ample.work.tier) == ("b", "advance", 2)
    assert ample.limit.amount - scarce.limit.amount == pytest.approx(90 * step)


def test_what_an_arm_has_trained_is_scored_before_the_leader_can_spend_the_rest(start, step):
    with following({"a": LOSER, "b": WINNER}):
        run = trained(start("budget={flops: 1e30, keep: scratch}"), max_tiers=1)
        costs = Costs(run.store, run.manifest)
        loser = costs.states[run.manifest.arms[0].id]
        last_score = evaluation_key(loser.arm, loser.arm.suites[0], loser.line[-1].weights_id)
        states = costs.states | {loser.arm.id: replace(loser, done=loser.done - {last_score})}
        found = next_assignment(StudyState(states, stored_decisions(run.store)[-1], costs, 3 * step), Bounds())
    assert found.work.key == last_score


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("steps_paid_for", [0.001, 0.7, 14, 31, 60])
def test_a_budget_is_never_passed_by_more_than_a_step_and_the_last_weights_are_scored(
    start, step, steps_paid_for, lanes
):
    settings = f"budget.flops={(flops := steps_paid_for * step)}", f"hardware.parallel_arms={lanes}"
    with following({"a": LOSER, "b": WINNER, "c": Script(0.8)}):
        run = trained(start(*settings))
        assert flops - 2 * step < spent(run) <= flops + step
        assert all(arm.curve[-1].step == arm.ledger.steps for arm in analyse_study(run.store).arms if arm.curve)
        assert run.is_out_of_budget and "Raise it" in run.display.notes[-1]
        assert not trained(start(*settings)).has_begun_work


def test_a_rival_is_parked_if_it_would_keep_the_winner_from_the_top(start):
    with following({"a": WINNER, "b": WINNER}):
        ample = trained(start("budget.flops=1e30", name="ample"), max_tiers=1)
        assert actions(stored_decisions(ample.store)[0]) == ["continue", "continue"]
        costs = Costs(ample.store, ample.manifest)
        one_to_the_top = costs.of(costs.work_left(ample.manifest.arms[:1], 3)).flops
        run = trained(start(f"budget.flops={(budget := spent(ample) + 1.1 * one_to_the_top)}"))
    assert sorted(steps(run)) == [11, 45] and spent(run) <= budget
    assert sorted(entry.ground for entry in stored_decisions(run.store)[0].entries) == ["leads", "unaffordable"]


def test_the_answer_says_why_some_of_the_budget_is_left_once_no_arm_goes_on(start):
    with following({"a": WINNER, "b": LOSER}):
        answers = [analyse_study(trained(start("budget.flops=1e30"), max_tiers=2).store).spending.answer for _ in "12"]
        kept = analyse_study(trained(start("budget={flops: 1e30, keep: scratch}")).store)
    assert "is left" not in answers[0] and "is left, since no parked arm is likely to beat the leader" in answers[1]
    assert "is left, since no arm has more training to do" in kept.spending.answer


def test_a_raised_budget_goes_to_a_new_arm_that_cannot_reach_the_top_and_not_to_a_flat_one_that_can(start, step):
    flat = Script(0.35, midpoint=2)
    with following({"a": flat}):
        before = spent(trained(start("budget.flops=1e30")))
    with following({"a": flat, "b": Script(0.9, midpoint=16)}):
        run = trained(start("tiers.budgets=[11, 23, 45, 91]", f"budget.flops={before + 75 * step}"))
        result = analyse_study(run.store)
    assert steps(run)[0] == 45 and 45 < steps(run)[1] < 91 and result.best == "scratch/b/seed0"


def test_the_leaders_decay_is_paid_for_before_its_rivals(start, step):
    with following({"a": WINNER, "b": WINNER}):
        plain = trained(start("budget.flops=1e30", name="plain"), max_tiers=1)
        costs = Costs(plain.store, plain.manifest)
        prices = [costs.to_reach(plain.manifest.arms[:1], tier).flops for tier in (2, 3)]
        budget = f"budget.flops={spent(plain) + 1.1 * sum(prices)}"
        for decay, expected in (([], ["continue"] * 2), (["decay.tiers=3"], ["continue", "park"])):
            run = trained(start(budget, *decay, name=str(len(decay))), max_tiers=1)
            assert sorted(actions(stored_decisions(run.store)[0])) == expected


def test_a_decision_ranks_at_a_top_tier_past_the_tested_reach_and_gives_no_figure_for_it(start):
    with following({"a": LOSER, "b": WINNER}):
        run = trained(start("budget.flops=1e30", "tiers.budgets=[11, 23, 256]"), max_tiers=1)
    [decision] = stored_decisions(run.store)
    assert decision.answer.endswith("scratch/b led, and the top tier was too far ahead for a forecast.")
    for entry in decision.entries:
        assert entry.forecast is entry.probability_best is None and not any(map(str.isdigit, entry.reason))


def test_when_the_leader_collapses_it_stops_and_a_parked_arm_goes_on(start):
    with following({"a": Script(0.9, collapses_at=12), "b": LOSER}):
        result = analyse_study(trained(start("budget.flops=1e30", "checkpoints.per_doubling=4")).store)
    decisions = [(each.cause, actions(each)) for each in result.decisions]
    assert decisions[:2] == [("tier", ["continue", "park"]), ("leader stopped", ["stopped", "continue"])]
    fallen, slow = result.arms
    assert (fallen.status, fallen.collapsed, slow.status) == ("stopped", True, "finished")
    assert fallen.best_step == 11 < fallen.ledger.steps < 45


def test_without_a_budget_a_collapse_stops_an_arm_only_while_the_study_asks(start):
    with following({"a": Script(0.9, collapses_at=12)}):
        assert steps(trained(start("stop_on_collapse=true"))) < [45]
        assert steps(run := trained(start())) == [45] and stored_decisions(run.store) == []


def test_only_one_run_at_a_time_spends_a_budget(start):
    with following({"a": WINNER}):
        run = start("budget.flops=1e30")
        with hold_lease(ArmHistory(run.store, "lease", folder="budget")):
            trained(run)
    assert steps(run) == [0] and "left alone" in run.display.notes[0]


def test_an_arm_that_another_run_holds_is_left_alone_and_the_rest_go_on(start):
    with following({"a": WINNER, "b": LOSER}):
        run = start()
        with hold_lease(ArmHistory(run.store, run.manifest.arms[0].id)):
            trained(run)
    assert steps(run) == [0, 45] and "scratch/a/seed0 was left alone" in run.display.notes[0]


@pytest.mark.parametrize("budget", [[], ["budget={flops: 1e30, keep: scratch}"]])
def test_a_run_of_one_tier_goes_one_tier_further_each_time(start, budget):
    with following({"a": WINNER, "b": LOSER}):
        assert [steps(trained(start(*budget), max_tiers=1)) for _ in range(3)] == [[11, 11], [23, 23], [45, 45]]


@pytest.mark.parametrize("seed", range(3))
def test_a_run_that_is_killed_at_any_write_decides_the_same(start, step, seed):
    def outcome(run):
        result = analyse_study(run.store)
        curves = [[(point.step, point.flops, point.score) for point in arm.curve] for arm in result.arms]
        return result.decisions, curves, [[tier.forecast for tier in arm.tiers] for arm in result.arms]

    luck, kills = random.Random(seed), 0
    budget = f"budget.flops={luck.uniform(70, 110) * step}"
    with following({"a": LOSER, "b": WINNER, "c": Script(0.85, collapses_at=16)}), leases_of_the_dead():
        while True:
            run = start(budget)
            with suppress(Killed), killed_after(luck.randrange(3, 14), run.store):
                trained(run)
                break
            kills += 1
        assert kills > 10 and outcome(run) == outcome(trained(start(budget, name="calm")))


def test_a_decision_and_the_stored_forecast_of_its_tier_give_one_number(start):
    with following({"a": Script(0.9, midpoint=20), "b": Script(0.9, midpoint=22), "c": Script(0.88, midpoint=18)}):
        result = analyse_study(trained(start("budget={flops: 1e30, keep: scratch}", "tiers.budgets=[16, 45]")).store)
    decided = [entry.forecast.score for entry in result.decisions[0].entries]
    assert [arm.tiers[1].forecast.score for arm in result.arms] == pytest.approx(decided, abs=0.002)


def test_a_decision_gives_a_stopped_arm_its_true_tier_and_score_and_a_parking_keeps_its_first_reason(start):
    with following({"a": Script(0.9, collapses_at=12), "b": WINNER, "c": Script(0.1)}):
        result = analyse_study(trained(start("budget.flops=1e30", "tiers.budgets=[11, 45, 64, 90]")).store)
    fallen, _, parked = result.decisions[-1].entries
    assert (fallen.action, fallen.tiers_finished, fallen.scores[-1], fallen.forecast) == ("stopped", 1, 0, None)
    first_parking = next(each.entries[2] for each in result.decisions if each.entries[2].action == "park")
    assert result.arms[2].reason == first_parking.reason != parked.reason


def test_arms_that_have_not_parted_never_train_side_by_side(scripted_sweep):
    store, manifest = scripted_sweep
    plain, other = manifest.arms[0], manifest.arms[2]
    recipe = plain.recipe.model_copy(update={"stages": [Stage(at=4, lr=1e-3)]})
    staged = plain.model_copy(update={"id": "staged", "recipe": recipe})
    costs = Costs(store, manifest.model_copy(update={"arms": [plain, staged, other]}))
    done = frozenset(work.key for state in costs.states.values() for work in state.pending)
    state = StudyState({name: replace(each, done=done) for name, each in costs.states.items()}, None, costs, math.inf)

    first = next_assignment(state, Bounds())
    second = next_assignment(state, Bounds(), [first])

    assert (first.arm, second.arm, next_assignment(state, Bounds(), [first, second])) == (plain, other, None)
