"""A program written against a release keeps working, and what that release stored opens whole.

The files in the release's folder are what that release wrote and printed. Never write them again with later code.
"""

import inspect
import json
import os
import pkgutil
import shlex
import shutil
import sqlite3
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import rlscale
from rlscale.cli.main import main
from support import cli_json

RELEASE = Path(__file__).with_name("0d01b6a")
SURFACE = json.loads((RELEASE / "surface.json").read_text())
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Work in a copy of the released user's folder, with their study, plug-ins and store."""
    with tarfile.open(RELEASE / "store.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copytree(RELEASE / "inputs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLSCALE_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "plugins"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path / "plugins")


@pytest.fixture
def output_of(capsys):
    def output_of(line):
        words = shlex.split(line)
        # These two set up Prefect or MLflow for the whole process.
        if words[0] in ("run", "sync"):
            return cli_json(*words)
        assert main([*words, "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return output_of


def leaves(value, path=()):
    """Flatten JSON to its leaves. Lists give their length too, while a mapping is free to gain keys."""
    if isinstance(value, list):
        yield (*path, "length"), len(value)
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


def assert_still_says(now, released):
    found, wanted = dict(leaves(now)), dict(leaves(released))
    assert {path: found.get(path, "gone") for path in wanted} == {
        path: pytest.approx(value, rel=1e-6) if isinstance(value, float) else value for path, value in wanted.items()
    }


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in {f"{prefix}[]", *key_paths(item, f"{prefix}[]")}}
    named = {f"{prefix}.{key}".lstrip("."): inner for key, inner in value.items()} if isinstance(value, dict) else {}
    return {path for name, inner in named.items() for path in {name, *key_paths(inner, name)}}


def weights_of(folder):
    tensors = load_file(Path(folder, "model.safetensors"))
    assert Path(folder, "config.json").is_file() and Path(folder, "tokenizer.json").is_file()
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)]).astype(float)


def assert_released_weights(weights, options):
    # Sums, since merging an adapter may round differently on another processor.
    assert [abs(weights[start::7]).sum() for start in range(7)] == pytest.approx(EXPECTED["exports"][options], rel=1e-6)


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_takes_its_flags(command, capsys):
    for flags in ["", *SURFACE["commands"][command]]:
        # The unknown flag keeps the command from running, and must be the only complaint.
        assert main(shlex.split(f"{command} {flags} --unknown")) == 2
        assert capsys.readouterr().err.startswith("rlscale: Unknown option: --unknown."), flags


def test_the_top_level_flags_and_names_remain():
    assert [main([flag]) for flag in SURFACE["top_level_flags"]] == [0, 0]
    assert set(SURFACE["python_names"]) <= set(rlscale.__all__) and issubclass(rlscale.UserError, rlscale.RlscaleError)


@pytest.mark.parametrize("path", SURFACE["python_functions"] | SURFACE["flows"])
def test_a_function_or_flow_is_found_by_its_path_and_takes_the_same_calls(path):
    function, released = pkgutil.resolve_name(path), (SURFACE["python_functions"] | SURFACE["flows"])[path]
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    by_position = [str(each) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    known = released["positional"] + released["keyword"]
    assert by_position[: len(released["positional"])] == released["positional"]
    assert set(known) <= set(map(str, parameters))
    assert all(str(each) in known for each in parameters if each.default is each.empty)
    if path in SURFACE["flows"]:
        assert function.name == released["flow_name"]
        for stored in released["stored_parameters"]:
            valid = function.validate_parameters(stored)
            assert_still_says(valid | {"study": valid["study"].model_dump(mode="json")}, stored)


@pytest.mark.parametrize("name", SURFACE["study_files"])
def test_a_study_file_means_the_same_with_its_defaults_left_out_or_written(name):
    forms = SURFACE["study_files"][name]
    for form in (forms["written"], forms["read"]):
        Path("tried.yaml").write_text(json.dumps(form))
        assert_still_says(rlscale.load_study("tried.yaml").model_dump(mode="json"), forms["read"])


def test_every_released_value_of_a_setting_is_taken():
    Path("tried.yaml").write_text(json.dumps(SURFACE["study_files"]["every key"]["written"]))
    for override in SURFACE["study_values"]:
        key, _, value = override.partition("=")
        settings = leaves(rlscale.load_study("tried.yaml", [override]).model_dump(mode="json"))
        found = {str(leaf) for path, leaf in settings if key.rpartition(".")[2] in path}
        assert value in found or not value.replace("-", "_").isidentifier(), override


@pytest.mark.parametrize("line", SURFACE["json"])
def test_a_commands_json_keeps_its_keys_and_values(line, output_of):
    output = output_of(line)
    assert set(SURFACE["json"][line]) - {""} <= key_paths(output)
    assert_still_says(output, EXPECTED["output"].get(line, {}))


def test_the_stored_study_opens_by_name_and_gives_its_report(output_of):
    status = rlscale.status("released").model_dump(mode="json")
    assert_still_says(status, EXPECTED["output"]["status study.yaml"])
    Path("store/released/report.html").unlink()
    page = Path(output_of("report study.yaml --csv tables")["report"]).read_text()
    assert [name for name in EXPECTED["report"]["names"] if name not in page] == status["damage"] == []
    tables = {path.name: len(path.read_bytes().splitlines()) for path in Path("tables").iterdir()}
    assert_still_says(tables, EXPECTED["report"]["table_lines"])


@pytest.mark.parametrize("options", EXPECTED["exports"])
def test_a_stored_checkpoint_exports_the_same_weights(options, output_of):
    assert_released_weights(weights_of(output_of(f"export study.yaml out {options}")["path"]), options)


def test_the_stored_arms_train_on_into_a_new_tier(output_of, home):
    result = output_of(EXPECTED["third_tier"]["command"])
    for arm in result["arms"]:
        for suite in (arm, *arm["other_suites"]):
            suite["new_steps"] = [suite["curve"].pop()["step"]]
    assert_still_says(result, EXPECTED["third_tier"]["output"])
    first, stored, new = (
        weights_of(rlscale.export("study.yaml", f"at{step}", arm="tiny/ppo/seed0", step=step).path)
        for step in (1, 8, 10)
    )
    assert_released_weights(stored, "--arm tiny/ppo/seed0 --step 8")
    assert 0 < np.linalg.norm(new - stored) < np.linalg.norm(new - first)
    with sqlite3.connect(home / "prefect/prefect.db") as database:
        assert set(SURFACE["flows_of_a_run"]) <= {name for [name] in database.execute("select name from flow")}
