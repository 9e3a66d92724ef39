"""The guides that need no server. tests/service/test_browser.py follows the third."""

import re

from guides import follow, lines_not_printed


def test_the_guide_to_an_existing_run_prints_what_it_shows(tmp_path):
    steps = follow("existing-run.md", tmp_path)
    assert len(steps) >= 4 and lines_not_printed(steps) == []
    # The guide is followed on the light install, which cannot draw.
    assert not any("--plot" in command for command, _, _ in steps)


def test_the_guide_to_your_own_data_ends_in_an_exported_model(tmp_path, shared_prefect):
    def shrink():
        if (study := tmp_path / "larger.yaml").exists():
            text = re.sub(r"models: .*", "models: scratch", study.read_text())
            study.write_text(re.sub(r"budgets: \[.*\]", "budgets: [2]", text))

    printed = {command.split()[1]: output for command, _, output in follow("own-data.md", tmp_path, shrink)}

    assert "Which is larger" in printed["plan"] and "What to do next" in printed["run"]
    assert (tmp_path / "best/model.safetensors").is_file()
