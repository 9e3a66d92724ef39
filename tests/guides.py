"""Following a guide in docs/guides as a reader would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs/guides"


def follow(guide, folder, after_each=lambda: None, programs=Path(sys.executable).parent):
    """Write the files that a guide shows, and run its `console` blocks. Returns (command, shown, printed) for each."""
    for name in ("docs/guides/logs", "infra"):
        shutil.copytree(ROOT / name, folder / name)
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    steps = []
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", (GUIDES / guide).read_text(), re.DOTALL | re.MULTILINE):
        if file := re.match(r"# (\w+\.(?:py|yaml))\n", block):
            (folder / file[1]).write_text(block)
            after_each()
        for command, shown in (
            re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE) if kind == "console" else ()
        ):
            done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
            steps.append((command, shown, done.stdout + done.stderr))
            after_each()
    return steps


def lines_not_printed(steps):
    """Return the lines that a guide shows and its commands did not print, whatever their spacing."""
    return [
        line
        for _, shown, printed in steps
        for line in shown.splitlines()
        if " ".join(line.split()) not in " ".join(printed.split()) and line != "..."
    ]
