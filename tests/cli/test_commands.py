import json
import subprocess
import sys

import pytest

import rlscale
from rlscale.cli.main import main

COMMANDS = ["init", "plan", "run", "status", "report", "export", "ui", "fit", "compare", "backtest", "passk"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_json(command, capsys):
    with pytest.raises(SystemExit) as exit_:
        main([command, "--help"])
    assert exit_.value.code == 0 and "--json" in capsys.readouterr().out


def test_help_imports_no_library():
    code = "import sys, rlscale.cli.main as m; m.build_parser().format_help(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded.isdisjoint({"torch", "prefect", "mlflow", "numpy", "pydantic", "rich"})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "quikstart"], "Did you mean 'quickstart'?"),
        (["run", "absent.yaml"], "There is no file"),
        (["run", "smoke", "--set", "seed=1"], "Did you mean 'seeds'?"),
        (["run", "smoke", "--set", "store=ftp://host/x"], "must be a folder or s3://"),
        (["run"], "rlscale run --help"),
        (["status", "smoke"], "No study has been run"),
        (["export", "smoke", "out"], "No study has been run"),
    ],
)
def test_a_mistake_exits_2_with_one_message(words, message, capsys):
    assert main([*words, "--json"]) == 2
    output = capsys.readouterr()
    assert len(output.err.splitlines()) == 1 and message in output.err
    assert message in json.loads(output.out)["error"]


def test_init_writes_a_study_that_plans_and_never_overwrites(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["init"]) == 0
    assert main(["plan", "study.yaml", "--set", "models=scratch", "--set", "seeds=[0,1]"]) == 0
    assert "In all: 2 arms" in capsys.readouterr().out
    (tmp_path / "study.yaml").write_text("mine")
    assert main(["init"]) == 2 and (tmp_path / "study.yaml").read_text() == "mine"


def test_every_public_name_resolves():
    assert all(callable(getattr(rlscale, name)) for name in rlscale.__all__)
