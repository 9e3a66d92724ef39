"""The guide to your own data. tests/test_packaging.py and tests/service/test_browser.py follow others."""

import re

from guides import follow


def test_the_guide_to_your_own_data_ends_in_an_exported_model(tmp_path, shared_prefect):
    def shrink():
        if (study := tmp_path / "larger.yaml").exists():
            text = re.sub(r"models: .*", "models: scratch", study.read_text())
            study.write_text(re.sub(r"budgets: \[.*\]", "budgets: [2]", text))

    printed = {command.split()[1]: output for command, _, output in follow("own-data.md", tmp_path, shrink)}

    assert "Which is larger" in printed["plan"] and "What to do next" in printed["run"]
    assert (tmp_path / "best/model.safetensors").is_file()
