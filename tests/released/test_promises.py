"""A program written against a release keeps working, and what that release stored opens whole.

The files in a release's folder are what that release wrote and printed. Never write them again with later code.
A later release's surface lists only what it added.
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
from fake_judge import fake_judge, verdict
from other_trainers import save_like_trl, score
from rlscale.cli.main import main
from rlscale.components.storage.store import open_store
from support import cli_json, run_of

HERE = Path(__file__).parent
FIRST, SECOND = RELEASES = "0d01b6a", "af64c3d"
SURFACE = {release: json.loads((HERE / release / "surface.json").read_text()) for release in RELEASES}
EXPECTED = {release: json.loads((HERE / release / "expected.json").read_text()) for release in RELEASES}
STUDIES = EXPECTED[SECOND]["studies"]
UPGRADE_STEPS = {
    "agent": ["environments.train_on_held_out=true"],
    "held-out": ["suites.unseen=true"],
    "agents, judges, stages and a budget": ["grading.judges.input_price=0", "grading.judges.output_price=0"],
}
"""The settings that CHANGELOG.md tells the owner of such a study to add."""
NEW_DEFAULTS = {"pool='rlscale'": "pool=None"}
"""As CHANGELOG.md says, deploying again keeps a deployment's pool."""
NO_LONGER_SETTINGS = {"automatic", "host"}
NO_LONGER_FLOWS = {"rlscale-arm"}
"""As CHANGELOG.md says, an arm's work is tasks of the study's own run."""
AWAITING_STRICT_SCORES = {"status", "probe_flops_left", "from_format", "from_correctness"}
"""These follow the strict verifier, with which a stored study has yet to be graded and probed."""
COST_OF_STRICT_SCORES = {"evaluation_flops", "evaluation_device_hours", "from_format", "from_correctness"}
"""The next run does that, which changes these."""

of_first, of_second = (pytest.mark.parametrize("release", [release]) for release in RELEASES)


def for_each(*kinds):
    """Give a test each item of these kinds in each release's surface, as `name` and `released`."""
    return pytest.mark.parametrize(
        ("release", "name", "released"),
        [
            pytest.param(release, name, released, id=f"{release}-{name}")
            for release in RELEASES
            for kind in kinds
            for name, released in SURFACE[release][kind].items()
        ],
    )


@pytest.fixture
def project(release, tmp_path, monkeypatch):
    """Work in a copy of the released user's folder, with their studies, plug-ins and store."""
    with tarfile.open(HERE / release / "store.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copytree(HERE / release / "inputs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLSCALE_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "plugins"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path / "plugins")


@pytest.fixture
def output_of(project, capsys):
    def output_of(line):
        words = shlex.split(line)
        # These set up Prefect or MLflow for the whole process.
        if words[0] in ("run", "sync", "import"):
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


def assert_still_says(now, released, but_for=frozenset()):
    found = dict(leaves(now))
    wanted = {path: value for path, value in leaves(released) if but_for.isdisjoint(path)}
    assert {path: found.get(path, "gone") for path in wanted} == {
        path: pytest.approx(value, rel=1e-6) if isinstance(value, float) else value for path, value in wanted.items()
    }


def as_rewarded(result):
    """Give each suite the scores of the verifier that was trained on, which are those that the releases showed."""
    for arm in result.get("arms", []):
        for suite in (arm, *arm.get("other_suites", [])):
            suite.update(suite.get("rewarded") or {})
    return result


def settings_of(study):
    """Write a study out as the releases did, which gave a value even to a setting that was to be chosen to fit."""
    settings = study.model_dump(mode="json")
    stand_ins = {"micro_batch_tokens": 2048, "activation_checkpointing": False}
    settings["hardware"] |= {name: value for name, value in stand_ins.items() if settings["hardware"][name] is None}
    return settings


def status_of(study, overrides=()):
    return as_rewarded(rlscale.status(study, overrides).model_dump(mode="json"))


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in {f"{prefix}[]", *key_paths(item, f"{prefix}[]")}}
    named = {f"{prefix}.{key}".lstrip("."): inner for key, inner in value.items()} if isinstance(value, dict) else {}
    return {path for name, inner in named.items() for path in {name, *key_paths(inner, name)}}


def weights_of(folder):
    tensors = load_file(Path(folder, "model.safetensors"))
    assert Path(folder, "config.json").is_file() and Path(folder, "tokenizer.json").is_file()
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)]).astype(float)


def assert_released_weights(weights, sums):
    # Sums, since merging an adapter may round differently on another processor.
    assert [abs(weights[start::7]).sum() for start in range(7)] == pytest.approx(sums, rel=1e-6)


@for_each("commands")
def test_a_command_takes_its_flags(release, name, released, capsys):
    for flags in ["", *released]:
        # The unknown flag keeps the command from running, and must be the only complaint.
        assert main(shlex.split(f"{name} {flags} --unknown")) == 2
        assert capsys.readouterr().err.startswith("rlscale: Unknown option: --unknown."), flags


def test_the_top_level_flags_and_names_remain():
    assert [main([flag]) for flag in SURFACE[FIRST]["top_level_flags"]] == [0, 0]
    assert {name for release in RELEASES for name in SURFACE[release]["python_names"]} <= set(rlscale.__all__)
    assert issubclass(rlscale.UserError, rlscale.RlscaleError)


@for_each("python_functions", "flows")
def test_a_function_or_flow_is_found_by_its_path_and_takes_the_same_calls(name, released, project):
    function = pkgutil.resolve_name(name)
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    by_position = [str(each) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    known = [NEW_DEFAULTS.get(each, each) for each in released["positional"] + released["keyword"]]
    assert by_position[: len(released["positional"])] == released["positional"]
    assert set(known) <= set(map(str, parameters))
    assert all(str(each) in known for each in parameters if each.default is each.empty)
    if "flow_name" in released:
        assert function.name == released["flow_name"]
        for stored in released["stored_parameters"]:
            valid = function.validate_parameters(stored)
            assert_still_says(valid | {"study": settings_of(valid["study"])}, stored, NO_LONGER_SETTINGS)


@for_each("study_files")
def test_a_study_file_means_the_same_with_its_defaults_left_out_or_written(name, released, project):
    for form in (released["written"], released["read"]):
        Path("tried.yaml").write_text(json.dumps(form))
        study = rlscale.load_study("tried.yaml", UPGRADE_STEPS.get(name, []))
        assert_still_says(settings_of(study), released["read"], NO_LONGER_SETTINGS)


@of_first
def test_every_released_value_of_a_setting_is_taken(project):
    Path("tried.yaml").write_text(json.dumps(SURFACE[FIRST]["study_files"]["every key"]["written"]))
    for override in SURFACE[FIRST]["study_values"]:
        key, _, value = override.partition("=")
        settings = leaves(rlscale.load_study("tried.yaml", [override]).model_dump(mode="json"))
        found = {str(leaf) for path, leaf in settings if key.rpartition(".")[2] in path}
        assert value in found or not value.replace("-", "_").isidentifier(), override


@for_each("json")
def test_a_commands_json_keeps_its_keys_and_values(release, name, released, output_of):
    output = as_rewarded(output_of(name))
    changed = {"status": AWAITING_STRICT_SCORES, "plan": AWAITING_STRICT_SCORES, "run": COST_OF_STRICT_SCORES}
    assert set(released) - {""} <= key_paths(output)
    assert_still_says(output, EXPECTED[release]["output"].get(name, {}), changed.get(name.split()[0], set()))


@of_first
def test_the_stored_study_opens_by_name_and_gives_its_report(output_of):
    status = status_of("released")
    assert_still_says(status, EXPECTED[FIRST]["output"]["status study.yaml"], AWAITING_STRICT_SCORES)
    Path("store/released/report.html").unlink()
    page = Path(output_of("report study.yaml --csv tables")["report"]).read_text()
    assert [name for name in EXPECTED[FIRST]["report"]["names"] if name not in page] == status["damage"] == []
    tables = {path.name: len(path.read_bytes().splitlines()) for path in Path("tables").iterdir()}
    assert_still_says(tables, EXPECTED[FIRST]["report"]["table_lines"])


@pytest.mark.parametrize(
    ("release", "arguments", "sums"),
    [(FIRST, f"study.yaml out {options}", sums) for options, sums in EXPECTED[FIRST]["exports"].items()]
    + [(SECOND, *export) for export in EXPECTED[SECOND]["exports"].items()],
)
def test_a_stored_checkpoint_exports_the_same_weights(arguments, sums, output_of):
    assert_released_weights(weights_of(output_of(f"export {arguments}")["path"]), sums)


@of_first
def test_the_stored_arms_train_on_into_a_new_tier(output_of, home):
    result = as_rewarded(output_of(EXPECTED[FIRST]["third_tier"]["command"]))
    for arm in result["arms"]:
        for suite in (arm, *arm["other_suites"]):
            suite["new_steps"] = [suite["curve"].pop()["step"]]
    assert_still_says(result, EXPECTED[FIRST]["third_tier"]["output"])
    first, stored, new = (
        weights_of(rlscale.export("study.yaml", f"at{step}", arm="tiny/ppo/seed0", step=step).path)
        for step in (1, 8, 10)
    )
    assert_released_weights(stored, EXPECTED[FIRST]["exports"]["--arm tiny/ppo/seed0 --step 8"])
    assert 0 < np.linalg.norm(new - stored) < np.linalg.norm(new - first)
    with sqlite3.connect(home / "prefect/prefect.db") as database:
        flows = {name for [name] in database.execute("select name from flow")}
    assert set(SURFACE[FIRST]["flows_of_a_run"]) - NO_LONGER_FLOWS <= flows


@of_second
@pytest.mark.parametrize("name", STUDIES)
def test_each_stored_study_opens_whole(name, project):
    assert_still_says(status_of(f"{name}.yaml"), STUDIES[name], AWAITING_STRICT_SCORES if name == "mixture" else set())


@of_second
@pytest.mark.parametrize(
    ("name", "new_steps"),
    [("sweep", [0, 1]), ("mixture", [1]), ("judged", [1]), ("agent", [1]), ("agent-many", [1])],
)
def test_a_stored_study_has_nothing_to_train_until_it_gets_another_tier(name, new_steps, project):
    stored, store = STUDIES[name], open_store(None, name, writable=True)
    budgets = [tier["budget"] for tier in stored["arms"][0]["tiers"]]
    with fake_judge(lambda case, _: verdict(int(case["answer"].isdigit()))) as judge:
        settings = [f"grading.judges.url={judge.url}"] if name == "judged" else UPGRADE_STEPS.get(name, [])
        assert run_of(store, rlscale.load_study(f"{name}.yaml", settings)).steps_trained == 0
        settings = [*settings, f"tiers.budgets={[*budgets, budgets[-1] + 1]}"]
        run = run_of(store, rlscale.load_study(f"{name}.yaml", settings))
    result = status_of(f"{name}.yaml", settings)
    assert run.steps_trained == sum(new_steps) and result["earlier_arms"] == result["damage"] == []
    assert_still_says(result["decisions"][: len(stored["decisions"])], stored["decisions"])
    for now, then, more in zip(result["arms"], stored["arms"], new_steps, strict=True):
        assert (now["id"], now["status"]) == (then["id"], then["status"])
        assert now["ledger"]["steps"] == then["ledger"]["steps"] + more
        kept = ("step", "flops", "tokens") if then["stages"] else ("step", "flops", "tokens", "score")
        assert_still_says(now["curve"][: len(then["curve"])], [{k: p[k] for k in kept} for p in then["curve"]])


@of_second
@pytest.mark.parametrize("name", ["outside", "held-out"])
def test_another_trainers_stored_arm_takes_only_its_new_checkpoint(name, project):
    save_like_trl(Path("base"), Path("trl"), 8)
    study, [stored] = rlscale.load_study(f"{name}.yaml", UPGRADE_STEPS.get(name, [])), STUDIES[name]["arms"]
    result, _, scored = score(open_store(None, name, writable=True), study, Path("trl").resolve())
    [arm] = result.model_dump(mode="json")["arms"]
    assert (arm["id"], scored) == (stored["id"], [8]) and arm["tiers"][1]["forecast_held"] is not None
    assert_still_says(arm["tiers"][1]["forecast"], stored["tiers"][1]["forecast"])
    assert_still_says(arm["curve"][:-1], stored["curve"])


@of_second
def test_a_watched_log_keeps_its_forecasts_and_raises_no_alert_twice(output_of, monkeypatch):
    # A watch is known by its log's address, which is not where this copy is. With no file there, the store answers.
    origin = json.loads(next(Path("store/imported/runs").glob("*/run.json")).read_text())["record"]["source"]
    monkeypatch.setattr("rlscale.api.watching.address_of", lambda _: str(Path(origin).with_name("live.csv")))
    assert_still_says(output_of("watch logs/live.csv --once --no-imported"), EXPECTED[SECOND]["watch"])
