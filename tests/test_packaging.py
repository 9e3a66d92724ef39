import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from guides import follow, lines_not_printed
from support import SMALL, as_flags, cli_json, run_cli

ROOT = Path(__file__).parents[1]
SKIPPED = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
FOLDERS = {"src/rlscale": "rlscale", **{name: f"rlscale/{name}" for name in ("flows", "tasks", "components")}}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=SKIPPED)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    subprocess.run(build, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file(wheel):
    expected = {
        f"{package}/{path.relative_to(ROOT / folder)}"
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == expected


def test_the_wheel_runs_in_a_folder_whose_own_modules_have_our_names(wheel, tmp_path):
    site, project = tmp_path / "site", tmp_path / "project"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, wheel], check=True)
    (project / "flows").mkdir(parents=True)
    for name in ("flows/__init__.py", "tasks.py", "components.py", "torch.py", "uvicorn.py"):
        (project / name).write_text("raise SystemExit('the user\\'s own module was imported')")
    before = sorted(project.rglob("*"))
    options = {"cwd": project, "PYTHONPATH": str(site)}

    where = run_cli(command=[sys.executable, "-c", "import rlscale.flows as f; print(f.__file__)"], **options)
    done = run_cli("run", "smoke", "--json", *as_flags(SMALL), command=[str(site / "bin/rlscale")], **options)

    assert where.stdout.startswith(str(site))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps_trained"] == 5 and sorted(project.rglob("*")) == before


def test_the_image_has_a_compiler_before_pip_needs_one():
    steps = (Path(__file__).parents[1] / "infra" / "Dockerfile").read_text()
    assert "gcc libc6-dev" in steps[: steps.index("RUN pip install")]


def test_the_vllm_extra_ends_at_the_last_release_that_was_read():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    [versions] = (Requirement(each).specifier for each in project["optional-dependencies"]["vllm"])
    assert "0.32.0" in versions and "0.37.0" not in versions


IN_PYTHON = """
import pandas, rlscale
frame = pandas.read_csv("docs/guides/logs/lr-3e-4.csv")
fit = rlscale.fit(frame, plot="fit.png", report="fit.html")
both = rlscale.compare({"a": frame, "b": "docs/guides/logs/lr-3e-3.csv"}, at=512, report="both.html")
assert len(both.to_frame()) == 2 and both.plot().axes and "<table" in fit._repr_html_()
"""


def test_the_light_install_follows_the_first_guide_and_names_what_it_lacks(tmp_path):
    whole, light = (tomllib.loads((ROOT / name / "pyproject.toml").read_text())["project"] for name in (".", "light"))
    assert set(light.pop("dependencies")) < set(whole["dependencies"])
    assert light.pop("optional-dependencies") == {"wandb": whole["optional-dependencies"]["wandb"]}
    assert all(value == whole[key] for key, value in light.items())
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=SKIPPED)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    install = [sys.executable, "-m", "pip", "--python", tmp_path / "venv", "install", "-q", "--no-compile"]
    subprocess.run([*install, "-c", source / "constraints.txt", source / "light"], check=True, capture_output=True)
    programs = tmp_path / "venv/bin"

    steps = follow("existing-run.md", tmp_path, programs=programs)
    subprocess.run([programs / "python", "-c", IN_PYTHON], cwd=tmp_path, check=True)

    assert len(steps) >= 4 and lines_not_printed(steps) == []
    assert all((tmp_path / name).stat().st_size > 10_000 for name in ("fit.png", "fit.html", "both.html"))
    for words, fix in {("run", "smoke"): "`pip install .`", ("fit", "wandb:a/b/c"): "`pip install wandb`"}.items():
        refused = run_cli(*words, command=[str(programs / "rlscale")])
        assert refused.returncode == 2 and fix in refused.stderr and "Traceback" not in refused.stderr


def test_what_make_run_installs_needs_no_compiler_and_is_enough_for_a_run(tmp_path):
    listed = [line for line in (ROOT / "requirements-quickstart.txt").read_text().splitlines() if line[0] != "#"]
    whole = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set(listed) < {Requirement(each).name for each in whole}
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=SKIPPED)
    no_compiler = os.environ | {"CC": "false", "CXX": "false"}
    subprocess.run(["make", ".venv/.quickstart", f"PYTHON={sys.executable}"], cwd=source, env=no_compiler, check=True)

    result = cli_json("run", "smoke", *as_flags(SMALL), command=[str(source / ".venv/bin/rlscale")])

    assert result["mlflow_url"] and not result["notes"] and not list(source.glob(".venv/lib/*/site-packages/pytest"))
