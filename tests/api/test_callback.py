import json
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import TrainerCallback, TrainerControl, TrainerState

import rlscale
from other_trainers import base_model, trl_trainer
from rlscale.api import callback
from rlscale.components.system.child import free_port

BROKEN_AT = 40


class Wreck(TrainerCallback):
    """Has the optimizer climb the loss from some step on, so that the policy itself unlearns."""

    def on_step_end(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups if state.global_step == BROKEN_AT else ():
            group["maximize"] = True


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_model(tmp_path_factory.mktemp("base"))


def test_it_stops_a_real_run_that_collapses_and_not_before(base, tmp_path):
    forecast = rlscale.ForecastCallback(stop=True)
    (trainer := trl_trainer(base, tmp_path, callbacks=[Wreck(), forecast], max_steps=200)).train()
    assert BROKEN_AT < trainer.state.global_step < 2 * BROKEN_AT and "collapsed" in forecast.fit.advice.reason
    assert [line.get("forecast/stop") for line in trainer.state.log_history[-3:]] == [0, 1, None]


def test_the_forecast_reaches_every_logger_and_is_no_score_to_a_later_reader(base, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "events"))
    trainer = trl_trainer(base, tmp_path, max_steps=12, report_to=["tensorboard"], disable_tqdm=False)
    rlscale.ForecastCallback().attach(trainer)
    trainer.train()
    trainer.save_state()
    (console := tmp_path / "train.log").write_text(capsys.readouterr().out)

    fit = rlscale.fit(tmp_path / "trainer_state.json")
    assert (fit.y, fit.points) == ("rewards/accuracy/mean", 12)
    assert trainer.state.log_history[-2]["forecast/at_2x"] == fit.forecast[0].score
    for log, name in ((tmp_path / "events", "train/forecast/at_2x"), (console, "forecast/at_2x")):
        assert rlscale.fit(log, y=name).last.score == pytest.approx(fit.forecast[0].score, rel=1e-3)
    assert "max_steps" in rlscale.import_logs([tmp_path / "events"]).runs[0].settings


@pytest.mark.parametrize("options", [{"y": "absent"}, {"score_range": (0.9, 1)}, {"related": ["absent.csv"]}, {}])
def test_a_failure_inside_it_is_said_once_and_never_ends_the_training(base, tmp_path, monkeypatch, caplog, options):
    if not options:
        monkeypatch.setattr(callback, "fit_series", lambda *_, **__: 1 / 0)
    trainer = trl_trainer(base, tmp_path, callbacks=[rlscale.ForecastCallback(stop=True, **options)], max_steps=9)
    trainer.train()
    assert trainer.state.global_step == 9 and caplog.text.count("no forecast, and training goes on") == 1


def test_it_learns_only_from_imported_runs_of_its_task(tmp_path):
    history = [{"step": step, "reward": step / (step + 30)} for step in range(1, 101)]
    (tmp_path / "old.csv").write_text("step,reward\n" + "".join(f"{n},{n / (n + 31)}\n" for n in range(1, 401)))

    def leaned_on(**options):
        state = TrainerState(log_history=[dict(line) for line in history], global_step=100, max_steps=300)
        (forecast := rlscale.ForecastCallback(**options)).on_log(None, state, TrainerControl(), logs={"reward": 0.7})
        return [each.name for each in forecast.fit.leaned_on]

    rlscale.import_logs([tmp_path / "old.csv"])
    assert leaned_on() == []
    rlscale.import_logs([tmp_path / "old.csv"], task="sums")
    assert (leaned_on(), leaned_on(task="sums")) == ([], ["imported old.csv"])


def test_two_ranks_stop_at_the_same_step(base, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("two_trainer_ranks.py")
    subprocess.run(
        [sys.executable, *launch, f"--master-port={free_port()}", script, base, tmp_path], check=True, timeout=600
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second < 200
