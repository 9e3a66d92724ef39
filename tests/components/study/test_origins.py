"""Two study files with one name."""

import shutil

import pytest

import rlscale
from rlscale.components.storage.store import open_store
from rlscale.components.storage.study_file import sets_name
from rlscale.components.study.preparing.origins import claim_store
from support import climb

STUDY = """
models: {source: scratch, scratch: {layers: %d, width: 32}}
environments: {source: "generator:largest_digit", verifier: last_number, limit: 60, held_out: 4}
recipes: {prompts_per_step: 2, samples_per_prompt: 2, max_new_tokens: 1, kl: 0}
tiers: {unit: steps, budgets: [1]}
"""


@pytest.fixture
def files(tmp_path):
    for folder, layers in (("a", 2), ("b", 1)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "study.yaml").write_text(STUDY % layers)
    return tmp_path / "a/study.yaml", tmp_path / "b/study.yaml"


def run(file, *overrides, claim=True):
    study = rlscale.load_study(file, overrides)
    store = open_store(None, study.name)
    if claim:
        claim_store(store, study, file, is_named=sets_name(file, overrides))
    return climb(store, study).arms[0]


def test_the_second_file_is_refused_until_it_has_a_name(files, tmp_path):
    a, b = files
    first = run(a)
    commands = (
        rlscale.run,
        rlscale.status,
        rlscale.report,
        rlscale.gc,
        rlscale.sync,
        lambda file: rlscale.compare([file]),
    )
    for command in (*commands, lambda file: rlscale.export(file, tmp_path / "out")):
        with pytest.raises(rlscale.UserError, match=f"{a}.*Set `name`"):
            command(b)
    second = run(b, "name=other")
    assert [rlscale.status(a).arms[0].id, rlscale.status(b, ["name=other"]).arms[0].id] == [first.id, second.id]


def test_files_that_share_a_store_on_purpose_still_never_answer_for_each_other(files, tmp_path):
    a, b = files
    first = run(a)
    b.write_text(b.read_text() + "name: study\n")
    run(b)
    with pytest.raises(rlscale.UserError, match=f"last run from {b}"):
        rlscale.export(a, tmp_path / "out")
    assert rlscale.export(a, tmp_path / "out", arm=first.id).step == 1


def test_a_file_that_is_edited_moved_or_copied_keeps_its_store(files, tmp_path, caplog):
    a, _ = files
    first = run(a, "recipes.lr=1e-3")
    assert rlscale.status(a).arms[0].id == first.id and not caplog.records
    moved = shutil.move(a.parent, tmp_path / "moved") / "study.yaml"
    assert rlscale.status(moved).arms[0].id == first.id and "as it was last run" in caplog.text
    second = run(moved)
    copy = shutil.copytree(moved.parent, tmp_path / "copy") / "study.yaml"
    assert run(copy).id == rlscale.status(moved).arms[0].id == second.id != first.id


def test_a_store_that_never_recorded_its_files_exports_no_other_studys_model(files, tmp_path):
    for file in files:
        run(file, claim=False)
    with pytest.raises(rlscale.UserError, match="Set `name`"):
        rlscale.export(files[0], tmp_path / "out")
    assert rlscale.export(files[1], tmp_path / "out").step == 1


def test_a_file_that_was_never_run_exports_no_model_of_a_python_study_with_its_name(files, tmp_path):
    a, b = files
    run(a, claim=False)
    with pytest.raises(rlscale.UserError, match="Set `name`"):
        rlscale.export(b, tmp_path / "out")
