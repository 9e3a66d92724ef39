"""Random sweeps on the scripted driver: the budget holds, and every view says the same of every arm."""

import html
import json
import random
import re
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlscale.components.budget.account import Account
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.html import write_report
from rlscale.components.results.tracking import runs
from rlscale.components.results.tracking.connection import open_client
from rlscale.components.results.tracking.view import MlflowView
from rlscale.components.scaling.estimate import Estimate
from rlscale.components.study.export import export_checkpoint
from rlscale.components.system import sharing
from rlscale.tasks import events
from rlscale.tasks.publishing import markdown_summary
from scripted import (
    FLOPS_A_SECOND,
    NAMES,
    Killed,
    Script,
    cost_of_a_step,
    following,
    killed_after,
    leases_of_the_dead,
    no_worker,
)

A_FLOP = {"flops": 1, "device_hours": 1 / FLOPS_A_SECOND / 3600, "money": 2 / FLOPS_A_SECOND}
FACTS = ("status", "collapsed", "forecast", "best_checkpoint")


def random_script(luck):
    collapses_at = luck.choice([6, 8, 12, 16]) if luck.random() < 0.35 else float("inf")
    return Script(luck.uniform(0.2, 0.95), luck.uniform(3, 14), collapses_at)


def run_with_kills(start, settings, luck):
    """Run a study to its end as the flows do, but kill it up to three times. Returns the last run."""
    for writes in [*(luck.randrange(2, 60) for _ in range(luck.randrange(4))), 10**9]:
        run = start(*settings)
        announcer = events.Announcer(run)

        def around_work(arm, work, do, announcer=announcer):
            do()
            if work.kind == "evaluate":
                announcer.announce_arm(arm)

        run.around_work, run.after_decision = around_work, announcer.announce_parkings
        with suppress(Killed), killed_after(writes, run.store):
            run.train(no_worker)
    announcer.announce_parkings()
    for arm in run.manifest.arms:
        announcer.announce_arm(arm)
    return run


def facts_in_json(arm):
    best, forecast = arm["best_checkpoint"], arm["forecast"]
    return (
        arm["status"],
        "yes" if arm["collapsed"] else "no",
        str(Estimate(**forecast)) if forecast else "none",
        f"{best['arm']} at step {best['step']}" if best else "none",
    )


def without_cause(facts):
    """Where there is no forecast, a view says why."""
    return tuple(fact.partition(":")[0] for fact in facts)


def facts_in_report(page):
    found = {}
    for name, listed in re.findall(r'<dl data-arm="(.*?)">(.*?)</dl>', page, re.DOTALL):
        facts = dict(re.findall(r'data-fact="(\w+)">(.*?)</dd>', listed))
        found[name] = without_cause(html.unescape(facts[fact]) for fact in FACTS)
    return found


def facts_in_mlflow():
    client = open_client()
    shown = client.search_runs([client.get_experiment_by_name("smoke").experiment_id], "tags.`rlscale.current` = 'yes'")
    tags = ("rlscale.status", "rlscale.collapsed", "forecast at 10x", "rlscale.best_checkpoint")
    return {run.info.run_name: without_cause(run.data.tags[tag] for tag in tags) for run in shown}


def check_events(sent, arm):
    own = [event for event in sent.values() if event.payload["arm"] == arm["name"]]

    def payloads(kind):
        return [event.payload for event in own if event.event == f"rlscale.study.{kind}"]

    assert [each["best_checkpoint"] for each in payloads("collapse")] == [arm["best_checkpoint"]] * arm["collapsed"]
    scored = [(tier["step"], tier["score"], tier["forecast"]) for tier in arm["tiers"] if tier["score"] is not None]
    assert [(each["step"], each["score"], each["forecast"]) for each in payloads("tier-finished")] == scored
    assert (len(scored) == len(arm["tiers"])) == (arm["status"] == "finished")
    assert len(payloads("forecast-missed")) == sum(tier["forecast_held"] is False for tier in arm["tiers"])
    if arm["status"] == "parked":
        assert arm["parking"]["tier"] in [each["tier"] for each in payloads("arm-parked")]


@pytest.mark.parametrize("seed", range(9))
def test_the_budget_holds_and_all_views_agree(start, scripted_sweep, monkeypatch, tmp_path, seed):
    luck, sent = random.Random(seed), {}
    monkeypatch.setattr(events, "_send", lambda batch: sent.update({event.id: event for event in batch}))
    monkeypatch.setattr(runs, "picture", lambda chart: b"")
    # The scripts say how long their work takes, so the time that the test itself takes is not charged.
    monkeypatch.setattr(sharing, "time", SimpleNamespace(monotonic=lambda: 0.0))
    scripts = {name: random_script(luck) for name in NAMES[: luck.randint(2, 4)]}
    unit, seeds = list(A_FLOP)[seed % 3], luck.choice([[0], [0], [0, 1]])
    step = cost_of_a_step(scripted_sweep[1].arms[0]).flops * A_FLOP[unit]
    settings = [f"seeds={seeds}", f"hardware.parallel_arms={luck.choice([1, 1, 2])}"]
    budgets = [luck.uniform(*steps) * len(scripts) * len(seeds) * step for steps in ((5, 25), (10, 35), (20, 45))]
    spent = 0.0
    with following(scripts), leases_of_the_dead():
        for budget in budgets:
            run = run_with_kills(start, [*settings, f"budget.{unit}={budget}"], luck)
            before, spent = spent, Account(run.store, run.manifest).read_store().spent(unit)
            assert spent <= max(budget + step, before)

            result = analyse_study(run.store)
            report = Path(write_report(run.store, run.manifest, result))
            assert MlflowView(run.store, run.manifest).sync_study(result, report) == []
            arms = json.loads(result.model_dump_json())["arms"]
            facts = {arm["name"]: facts_in_json(arm) for arm in arms}
            assert facts_in_report(report.read_text()) == facts
            assert facts_in_mlflow() == {arm["name"]: facts[arm["name"]] for arm in arms if arm["curve"]}
            for arm in arms:
                check_events(sent, arm)
                row = f"| {arm['name']} | {arm['status']}{', collapsed' if arm['collapsed'] else ''} |"
                assert row in markdown_summary(result)
                if arm["collapsed"]:
                    assert arm["ledger"]["steps"] >= scripts[arm["name"].split("/")[1]].collapses_at
        exported = export_checkpoint(run.store, tmp_path / "best", None, "best")
    assert (exported.arm, exported.step) == (result.best_checkpoint.arm, result.best_checkpoint.step)
