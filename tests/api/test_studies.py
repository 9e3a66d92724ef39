"""A study that is written in Python, and how its plan and its results show themselves there."""

from pathlib import Path

import numpy as np
import pytest

import rlscale
from rlscale import UserError
from rlscale.components.storage.store import open_store
from rlscale.components.storage.study_file import as_written
from rlscale.presets import find_study_file
from support import SMALL, climb, small_study


def keys():
    return as_written(find_study_file("smoke"), SMALL)


def test_a_dict_is_the_study_that_its_file_would_be(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = keys() | {"seeds": np.arange(2), "store": Path("kept"), "tiers": {"unit": "steps", "budgets": (2, 5)}}
    overrides = ["recipes.lr=1e-4"]
    assert rlscale.load_study(given, overrides) == small_study("seeds=[0, 1]", "store=kept", *overrides)
    assert given["recipes"] == keys()["recipes"]


def test_a_dict_with_no_name_keeps_its_store_until_its_task_changes():
    unnamed = {key: value for key, value in keys().items() if key != "name"}
    first, longer, other = (
        rlscale.load_study(unnamed, overrides).name
        for overrides in ([], ["seeds=[0, 1]", "tiers.budgets=[9]", "recipes.lr=1"], ["environments.source=gsm8k"])
    )
    assert first == longer != other


@pytest.mark.parametrize(
    ("study", "message"),
    [({}, "models"), (keys() | {"seed": 1}, "Did you mean 'seeds'"), ([keys()], "A list is not a study")],
)
def test_what_is_no_study_is_refused(study, message):
    with pytest.raises(UserError, match=message):
        rlscale.plan(study)


def test_a_plan_and_a_result_show_themselves():
    study = keys()
    plan = rlscale.plan(study)
    assert plan.to_frame().steps.tolist() == [2, 5] and "has 1 arm" in repr(plan)
    assert plan.plot().axes[0].lines[0].get_xdata().tolist() == [2, 5]

    climb(open_store(None, "smoke", writable=True), rlscale.load_study(study))
    result = rlscale.status(study)
    [arm] = result.arms
    frame = result.to_frame()
    assert frame[["step", "score"]].values.tolist() == [[point.step, point.score] for point in arm.curve]
    assert result.answer[:30] in repr(result) and len(repr(result)) < 700
    assert result.plot().axes[0].lines[0].get_ydata().tolist() == frame.score[1:].tolist()

    result.answer = arm.name = "<script>alert(1)</script>/seed-0"
    page = result._repr_html_()
    assert "<script>" not in page and page.count("&lt;script&gt;") > 1 and "<img" in page
