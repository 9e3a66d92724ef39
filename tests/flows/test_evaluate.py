"""Another trainer's folder, through the command line as a user would."""

from other_trainers import base_model, save_like_trl, trained
from rlscale.components.results.tracking.connection import tracking_uri
from servers import mlflow_runs
from support import SMALL, as_flags, call_cli, cli_json


def test_two_trainers_runs_get_curves_a_comparison_a_report_and_mlflow_runs(tmp_path, page, shared_prefect):
    base, trl, verl = base_model(tmp_path / "base"), tmp_path / "trl", tmp_path / "verl"
    probed = ["probes.samples=4", "environments.strict_verifier=contains"]
    flags = as_flags([*SMALL, f"models={base}", "suites.unseen=true", *probed])
    for step in range(1, 7):
        save_like_trl(base, trl, step)
        trained(base, 50 + step).save_pretrained(verl / f"global_step_{step}/actor/huggingface")

    [arm] = (first := cli_json("evaluate", trl, "--study", "smoke", *flags))["arms"]
    second = call_cli("evaluate", verl, "--study", "smoke", *flags)

    assert (arm["name"], arm["external"], first["steps_trained"]) == ("base/external-trl/seed0", str(trl), 0)
    assert [point["tokens"] for point in arm["curve"]] == list(range(0, 3001, 500)) and arm["tiers"][-1]["forecast"]
    assert {first["analyses"][0]["sections"][name]["verdict"] for name in ("sampling", "hacking")}.isdisjoint(
        {"no data"}
    )
    assert second.returncode == 0 and "compared by steps" in second.stdout, second.stderr
    assert "external-trl" not in second.stderr and "step 0:" not in second.stderr
    assert len(cli_json("compare", "smoke", "--at", "12")["entries"]) == 2
    client, _, children = mlflow_runs(tracking_uri(), "smoke")
    runs = {run.info.run_name.split("/")[1]: run for run in children}
    assert len(client.get_metric_history(runs["external-trl"].info.run_id, "train/reward")) == 6
    assert runs["external-trl"].data.params["trainer.max_steps"] == "100"
    assert [("flops" in run.data.metrics, "recipes.lr" in run.data.params) for _, run in sorted(runs.items())] == [
        (True, False),
        (False, False),
    ]
    page.goto(f"file://{cli_json('report', 'smoke', *flags, '--csv', tmp_path / 'tables')['report']}")
    assert page.get_by_text("Another trainer saved its checkpoints").count() == 2
    assert page.locator("th", has_text="At 15 steps").count() == 1
