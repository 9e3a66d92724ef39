import re
import subprocess
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]


def test_the_page_of_settings_is_what_the_schema_gives():
    written = subprocess.run(
        [sys.executable, ROOT / "docs/write_settings.py"], capture_output=True, text=True, check=True
    )
    assert (ROOT / "docs/settings.md").read_text() == written.stdout, "run `make docs`"


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_notebook_runs_in_a_kernel_and_displays_its_results(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.read(ROOT / "docs/python.ipynb", as_version=4)

    NotebookClient(notebook, startup_timeout=300).execute(cwd=ROOT / "docs")

    *results, frame, figure = (cell.outputs[-1].data for cell in notebook.cells if cell.cell_type == "code")
    assert len(results) == 3 and "3e-3" in frame["text/html"] and "image/png" in figure
    for shown in results:
        assert "<img" in shown["text/html"] and "<table" in shown["text/html"] and len(shown["text/plain"]) < 700
