"""The MLflow view, in MLflow's own local database."""

import json
import math
import shutil
from functools import partial
from pathlib import Path
from statistics import fmean

import mlflow
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.exceptions import MlflowException
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlscale
from other_trainers import base_model, save_like_trl, score, unseen_study
from rlscale.components.core.errors import UserError
from rlscale.components.core.ledger import Ledger
from rlscale.components.results.analyses.section import TITLES
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.html import write_report
from rlscale.components.results.tracking import connection
from rlscale.components.results.tracking.connection import (
    OVERLAY_KEY,
    VIEW_TAG,
    VIEW_TAG_PREFIX,
    experiment_name,
    tracking_uri,
)
from rlscale.components.results.tracking.metric_log import read_run
from rlscale.components.results.tracking.runs import ends_block, training_metrics
from rlscale.components.results.tracking.saved_view import run_colour
from rlscale.components.results.tracking.view import MlflowView
from rlscale.components.scaling.logs.series import Selection
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import load_manifest
from rlscale.components.study.decisions import Parking
from rlscale.components.study.export import export_checkpoint
from rlscale.components.study.standing import Collapse
from servers import mlflow_runs
from support import chat_model, climb, small_study

LEARNS = "recipes={prompts_per_step: 16, max_new_tokens: 1, kl: 0, lr: 3e-3}", "environments.held_out=96"


def synced(store, *overrides):
    manifest = climb(store, small_study(*overrides))
    result = analyse_study(store, manifest)
    MlflowView(store, manifest).sync_study(result, Path(write_report(store, manifest, result)))
    return result


@pytest.fixture
def fluent(monkeypatch):
    """Point mlflow's own functions at the local database, as MLFLOW_TRACKING_URI does for a user."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    yield
    mlflow.set_tracking_uri(None)


def test_a_long_history_is_thinned_to_means_whose_ledger_is_exact(store):
    manifest = climb(store, small_study("tiers.budgets=[1]"))
    start, first = ArmHistory(store, manifest.arms[0].id).checkpoints()
    cost = Ledger(steps=1, flops_by_pass={"update": 7})
    records = [
        first.steps[0].model_copy(update={"metrics": {"reward": step}, "cost": cost}) for step in range(1, 20_001)
    ]
    line = [start] + [
        first.model_copy(update={"steps": records[after:last], "ledger": cost * last})
        for after, last in ((0, 3001), (3001, 20_000))
    ]

    def history(name, checkpoints=line):
        return [(each.step, each.value) for each in training_metrics(checkpoints) if each.key == name]

    rewards = history("train/reward")
    steps = [step for step, _ in rewards]
    assert steps[:256] == list(range(1, 257)) and steps[-1] == 20_000 and len(steps) < 460
    assert [value for _, value in rewards] == [
        fmean(range(a + 1, b + 1)) for a, b in zip([0, *steps], steps, strict=False)
    ]
    assert history("ledger/flops") == [(step, 7 * step) for step in steps]
    assert history("train/reward", line[:2]) == [each for each in rewards if each[0] <= 3001]


@given(st.integers(8, 17))
def test_each_doubling_of_a_long_run_adds_as_many_values(power):
    assert sum(map(ends_block, range(2**power + 1, 2 ** (power + 1) + 1))) == 32


def test_the_view_charts_only_the_latest_forecast_and_lists_only_current_arms(store):
    settings = [*LEARNS, "checkpoints.per_doubling=2"]
    synced(store, *settings, "recipes.lr=1e-9", "tiers.budgets=[1]")
    synced(store, *settings, "tiers.budgets=[16]")
    for _ in range(2):
        result = synced(store, *settings, "tiers.budgets=[16, 24]", "seeds=[0, 1]")

    client, parent, children = mlflow_runs(tracking_uri(), "smoke")
    tags = client.get_experiment(parent.info.experiment_id).tags
    view = json.loads(tags[VIEW_TAG])
    shown = client.search_runs([parent.info.experiment_id], view["searchFilter"])
    assert len(children) == 3 and {run.data.params["arm_id"] for run in shown} == {arm.id for arm in result.arms}
    assert [name for name in view["selectedColumns"] if name.startswith("params")] == ["params.`seed`"]
    gist = tags["mlflow.note.content"].partition("\n")[0]
    assert (
        str(result.best_arm.forecast) in gist
        and result.next_step in gist
        and result.answer in tags["mlflow.note.content"]
    )
    assert len({run.data.tags["mlflow.runColor"] for run in shown}) == 2
    durations = {run.data.params["arm_id"]: (run.info.end_time - run.info.start_time) / 3.6e6 for run in shown}
    assert durations == pytest.approx({arm.id: arm.ledger.device_hours for arm in result.arms}, abs=1e-6)

    [chart], [best] = view["compareRunCharts"], [run for run in shown if run.data.tags["status"] == "best, finished"]
    assert chart["selectedMetricKeys"][:2] == ["scaling/score", "scaling/forecast_v2"]
    forecast = sorted((p.step, p.value) for p in client.get_metric_history(best.info.run_id, "scaling/forecast_v2"))
    now, far = result.best_arm.curve[-1], result.best_arm.outlook[-1]
    assert (forecast[0][0], forecast[-1][0]) == pytest.approx((now.flops / 1e6, far.flops / 1e6), abs=1)
    assert forecast[-1][1] == pytest.approx(far.score) and best.data.metrics["fit/score_at_10x"] == far.score
    assert len(forecast) == len(dict(forecast)) and best.data.tags["forecast at 10x"] == str(far)
    assert len(client.search_logged_models([parent.info.experiment_id])) <= 3
    model = client.get_logged_model(parent.data.tags["rlscale.best_model"].removeprefix("models:/"))
    assert [each.value for each in model.metrics] == [result.best_checkpoint.score]
    assert not [name for name in parent.data.metrics if name.startswith("score/")]
    table = client.load_table(parent.info.experiment_id, "analyses.json", run_ids=[parent.info.run_id])
    assert TITLES["cost"] in set(table["Question"])
    assert table[table["Verdict"] == "no data"]["Question"].is_unique


def write_log(path, scores, x="step", every=1):
    path.write_text(f"{x},reward\n" + "".join(f"{every * at},{level}\n" for at, level in enumerate(scores, 1)))
    return path


def levelling(steps):
    return 0.7 - 0.6 / (1 + (np.arange(1, steps + 1) / 20) ** 2) + np.random.default_rng(0).normal(0, 0.01, steps)


def charts_in(client, experiment_id, key):
    return json.loads(client.get_experiment(experiment_id).tags[VIEW_TAG_PREFIX + key])["compareRunCharts"]


def test_a_log_that_grows_and_collapses_loses_its_ceiling_and_its_old_forecast_in_every_view(store, tmp_path):
    synced(store, "tiers.budgets=[2]")
    client, parent, _ = mlflow_runs(tracking_uri(), "smoke")

    def imported(scores):
        [log] = rlscale.import_logs([write_log(tmp_path / "a.csv", scores)]).runs
        run = client.get_run(log.mlflow_run_id)
        views = (run.info.experiment_id, "rlscale"), (parent.info.experiment_id, OVERLAY_KEY)
        names = [charts_in(client, *view)[0]["selectedMetricKeys"][1] for view in views]
        return run, [run.data.metrics[name] for name in names]

    run, charted = imported(levelling(200))
    assert [run.data.metrics["fit/ceiling"], *charted] == pytest.approx([0.7] * 3, abs=0.05)
    run, charted = imported([*levelling(200), *[0.03] * 60])
    assert math.isnan(run.data.metrics["fit/ceiling"]) and max(charted) < 0.2
    assert (run.info.status, run.data.tags["ceiling"]) == ("FAILED", "not identified")
    for name in ("score", "scaling_by_step/score", "scaling_by_step/log10_steps"):
        steps = [point.step for point in client.get_metric_history(run.info.run_id, name)]
        assert len(steps) == len(set(steps)) and max(steps) > 250


@pytest.mark.parametrize(
    ("x", "every", "axes"),
    [
        ("global_step", 1, ["scaling_by_step/log10_steps"]),
        ("total_flops", 1e20, ["scaling/log10_flops"]),
        ("epoch", 0.01, ["scaling/log10_flops", "scaling_by_epoch/log10_epoch"]),
    ],
)
def test_a_log_shares_a_chart_with_an_arm_only_in_a_unit_that_both_have(store, tmp_path, x, every, axes):
    rlscale.import_logs([write_log(tmp_path / "a.csv", levelling(30), x, every)])
    manifest = climb(store, small_study("tiers.budgets=[1]"))
    [note] = MlflowView(store, manifest).sync_study(analyse_study(store, manifest), tmp_path / "a.csv")
    client, parent, _ = mlflow_runs(tracking_uri(), "smoke")
    charts = charts_in(client, parent.info.experiment_id, OVERLAY_KEY)
    assert [chart["selectedXAxisMetricKey"] for chart in charts] == axes
    assert note.endswith(rlscale.import_logs([tmp_path / "a.csv"]).mlflow_overlay_url)


def test_a_log_that_a_release_put_into_mlflow_is_brought_up_to_date_and_not_doubled(tmp_path):
    [old] = rlscale.import_logs([write_log(tmp_path / "old.csv", levelling(30))]).runs
    client = connection.open_client()
    experiment_id = client.get_run(old.mlflow_run_id).info.experiment_id
    client.delete_run(old.mlflow_run_id)
    released = client.create_run(experiment_id, tags={"rlscale.key": old.id, "rlscale.synced": "30.0"}).info.run_id
    for step, level in enumerate(levelling(30), 1):
        client.log_metric(released, "score", level, step=step)

    [new] = rlscale.import_logs([write_log(tmp_path / "new.csv", levelling(30) / 2)]).runs

    shown = client.search_runs([experiment_id], "tags.`rlscale.current` = 'yes'")
    assert {run.info.run_id for run in shown} == {released, new.mlflow_run_id}
    assert [len(client.get_metric_history(released, name)) for name in ("score", "scaling_by_step/score")] == [30, 30]


def test_neither_a_collapsed_arm_nor_a_parked_one_looks_finished(store):
    manifest = climb(store, small_study("tiers.budgets=[1]"))
    [arm], [result], view = manifest.arms, analyse_study(store, manifest).arms, MlflowView(store, manifest)

    def shown(**fields):
        run_id = view.sync_arm(arm, manifest.study, result.model_copy(update=fields))
        run = connection.open_client().get_run(run_id)
        note = run.data.tags["mlflow.note.content"].partition("\n\n")[2]
        return run.info.status, run.data.tags["status"], note.partition(".")[0]

    assert shown()[:2] == ("FINISHED", "finished")
    parking = Parking(decision=1, tier=1, leader="b", reason="it trails.")
    parked = ("KILLED", "parked", "It was parked once its recipe had finished tier 1, when b led, since it trails")
    assert shown(status="parked", parking=parking) == parked
    assert shown(collapse=Collapse(step=1, peak=0.5, score=0))[:2] == ("FAILED", "finished, collapsed")


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_registered_model_answers_as_the_export_does_and_outlasts_its_store(store, tmp_path, home, fluent, is_chat):
    model = [f"models={chat_model(tmp_path / 'chat', 'qwen2_5')}", "recipes.lora={rank: 2}"] if is_chat else []
    result = synced(store, *LEARNS, *model, "tiers.budgets=[8]", "checkpoints.per_doubling=1")
    _, parent, _ = mlflow_runs(tracking_uri(), "smoke")
    version = mlflow.register_model(parent.data.tags["rlscale.best_model"], "best")
    questions = [f"max {n} 3 {9 - n} 1" for n in range(8)]

    answers = mlflow.pyfunc.load_model(f"models:/best/{version.version}").predict(questions, {"max_new_tokens": 4})

    export = export_checkpoint(store, tmp_path / "export", None, "best")
    tokenizer, exported = AutoTokenizer.from_pretrained(export.path), AutoModelForCausalLM.from_pretrained(export.path)
    for question, answer in zip(questions, answers, strict=True):
        chat = [{"role": "user", "content": question}]
        prompt = (
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            if is_chat
            else tokenizer(f"{question}\n", return_tensors="pt")
        )
        [tokens] = exported.generate(**prompt, do_sample=False, max_new_tokens=4)
        assert answer == tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert any(answers) and export.step == result.best_arm.best_step

    shutil.rmtree(store.address)
    assert (
        mlflow.pyfunc.load_model(f"models:/best/{version.version}").predict(questions, {"max_new_tokens": 4}) == answers
    )
    [address] = (home / "mlflow").rglob("checkpoint.json")
    assert len(list(address.parent.rglob("*.safetensors"))) == 1

    address.with_name("store-is-whole").unlink()
    with pytest.raises(UserError, match="does not hold them"):
        mlflow.pyfunc.load_model(f"models:/best/{version.version}")
    address.write_text(json.dumps({"format": 3}))
    with pytest.raises(UserError, match="Upgrade rlscale"):
        mlflow.pyfunc.load_model(f"models:/best/{version.version}")


def test_another_trainers_best_model_outlasts_its_folder_and_the_store(store, tmp_path, fluent):
    base, folder = base_model(tmp_path / "base"), tmp_path / "run"
    save_like_trl(base, folder, 1)
    result, *_ = score(store, unseen_study(f"models={base}", "recipes.max_new_tokens=1"), folder)
    manifest = load_manifest(store)
    MlflowView(store, manifest).sync_study(result, Path(write_report(store, manifest, result)))
    for gone in (folder, store.address):
        shutil.rmtree(gone)
    model = mlflow.pyfunc.load_model(mlflow_runs(tracking_uri(), "smoke")[1].data.tags["rlscale.best_model"])
    assert len(model.predict(["max 1 2"])) == 1


def test_a_server_without_logged_models_still_gets_the_report_and_the_status(store, monkeypatch):
    def absent(*_, **__):
        raise MlflowException("API request to endpoint /api/2.0/mlflow/logged-models/search failed with error code 404")

    monkeypatch.setattr(mlflow.MlflowClient, "search_logged_models", absent)
    manifest = climb(store, small_study("tiers.budgets=[1]"))
    result = analyse_study(store, manifest)
    [note] = MlflowView(store, manifest).sync_study(result, Path(write_report(store, manifest, result)))
    client, parent, _ = mlflow_runs(tracking_uri(), "smoke")
    assert "report.html" in [each.path for each in client.list_artifacts(parent.info.run_id)]
    assert parent.info.status == "FINISHED" and "logged models" in note


def test_a_held_out_score_that_is_named_after_its_data_set_is_fetched():
    client = connection.open_client()
    run = client.create_run("0").info.run_id
    for name in ("rollout/raw_reward", "eval/aime"):
        client.log_metric(run, name, 0.5, step=1)
    assert "eval/aime" in read_run(run, Selection()).columns


def test_ui_finds_a_study_on_databricks_past_the_first_page_and_links_to_the_workspace(monkeypatch):
    assert experiment_name("sums") == "sums"
    client = connection.open_client()
    sums = client.create_experiment("/Shared/sums")
    client.create_run(sums)
    client.create_experiment("/Shared/later")
    monkeypatch.setattr(client, "search_experiments", partial(client.search_experiments, max_results=1))
    monkeypatch.setattr(connection, "open_client", lambda: client)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    # Nothing is sent there.
    monkeypatch.setenv("DATABRICKS_HOST", "https://127.0.0.1:1")
    monkeypatch.setenv("DATABRICKS_TOKEN", "none")
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
    for study in ("sums", None):
        with connection.serve_ui(study, 5000) as (url, server):
            assert (url, server) == (f"https://127.0.0.1:1/ml/experiments/{sums}", None)
    with pytest.raises(UserError, match="Did you mean 'sums'"), connection.serve_ui("sum", 5000):
        pass


def test_the_runs_of_a_large_sweep_each_have_their_own_colour():
    assert len({run_colour(number)["mlflow.runColor"] for number in range(100)}) == 100
