"""Damage to one file costs only what that file held."""

import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from rlscale.components.core.errors import RlscaleError
from rlscale.components.evaluation.measurements import evaluation_key
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.html import render_report
from rlscale.components.results.tracking.runs import training_metrics
from rlscale.components.storage.history import ArmHistory
from rlscale.components.storage.manifest import load_manifest
from rlscale.components.storage.retention import collect_garbage
from rlscale.components.storage.store import DamagedStore, store_at
from support import climb, last_checkpoint, prepare, run_of, small_study, write_jsonl

SETTINGS = ["checkpoints.per_doubling=8", "recipes.reward=random"]
FURTHER = small_study(*SETTINGS, "tiers.budgets=[2, 6, 7]")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A store at step 6, its arm's id, and the weights that one more step gives."""
    folder = tmp_path_factory.mktemp("sound")
    [arm] = climb(store_at(str(folder / "at6")), small_study(*SETTINGS, "tiers.budgets=[2, 6]")).arms
    further = store_at(str(shutil.copytree(folder / "at6", folder / "at7")))
    climb(further, FURTHER)
    return folder / "at6", arm.id, last_checkpoint(further, arm.id).weights_id


@pytest.fixture
def root(sound, tmp_path):
    return shutil.copytree(sound[0], tmp_path / "copy")


def opened(root):
    return store_at(str(root))


def weights_in(root):
    return set(root.glob("arms/*/files/*-weights"))


def steps_scored(root):
    return [point.step for point in analyse_study(opened(root)).arms[0].curve]


def cut_short(path):
    path.write_bytes(path.read_bytes()[:40])


@pytest.mark.parametrize("damage", [cut_short, Path.unlink])
@pytest.mark.parametrize(
    ("pattern", "hidden_until_a_run", "lost_for_good", "steps_repeated"),
    [
        ("arms/*/head.json", [], [], 0),
        ("arms/*/arm.json", [], [], 0),
        ("arms/*/checkpoints/step0000000*", [], [], 0),
        ("arms/*/checkpoints/step0000002*", [2], [2], 0),
        ("arms/*/checkpoints/step0000006*", [6], [], 1),
        ("arms/*/files/step0000006*optimizer/state.safetensors", [], [], 1),
        ("arms/*/files/step0000006*weights/model.safetensors", [], [], 1),
        ("arms/*/files/step0000003*weights/model.safetensors", [], [], 0),
        ("arms/*/forecasts/*", [], [], 0),
        ("data/training-*.json", [], [], 0),
        ("models/*.json", [], [], 0),
        ("models/files/tokenizer*/tokenizer.json", [], [], 0),
    ],
)
def test_the_rest_is_read_kept_and_trained_on(
    root, sound, damage, pattern, hidden_until_a_run, lost_for_good, steps_repeated
):
    before = weights_in(root)
    [path] = root.glob(pattern)
    damage(path)
    assert steps_scored(root) == [step for step in range(7) if step not in hidden_until_a_run]
    collect_garbage(opened(root), 2, dry_run=False)
    run = run_of(opened(root), FURTHER)
    collect_garbage(opened(root), 2, dry_run=False)
    assert run.steps_trained == 1 + steps_repeated and last_checkpoint(run.store, sound[1]).weights_id == sound[2]
    assert before <= weights_in(root)
    assert steps_scored(root) == [step for step in range(8) if step not in lost_for_good]
    assert not any(re.search("new arm|afresh|new name", note) for note in run.display.notes)


def test_a_lost_record_is_named_and_leaves_the_ledger_and_the_tiers_right(root):
    [whole] = analyse_study(opened(root)).arms
    (path := next(root.glob("arms/*/checkpoints/step0000002*"))).unlink()
    result = analyse_study(opened(root))
    [arm], [sentence] = result.arms, result.damage
    assert sentence.startswith(f"{path} is missing. It held one checkpoint's record")
    assert [(tier.step, tier.flops) for tier in arm.tiers] == [(tier.step, tier.flops) for tier in whole.tiers]
    assert (arm.tiers[0].score, arm.gain, arm.ledger.flops) == (None, whole.gain, whole.ledger.flops)
    flops = {
        m.step: m.value
        for m in training_metrics(ArmHistory(opened(root), arm.id).checkpoints())
        if m.key == "ledger/flops"
    }
    assert flops == {point.step: point.flops for point in whole.curve if point.step not in (0, 2)}


def test_a_finished_arm_gets_its_head_back_without_training(root):
    next(root.glob("arms/*/head.json")).unlink()
    run = run_of(opened(root), small_study(*SETTINGS, "tiers.budgets=[2, 6]"))
    assert run.steps_trained == 0 and "head.json is missing" in run.display.notes[0]
    assert analyse_study(opened(root)).damage == [] and any(root.glob("arms/*/head.json"))


def test_an_arm_that_never_started_is_not_damaged(store):
    prepare(store, FURTHER)
    result = analyse_study(store)
    assert (result.arms[0].status, result.damage, collect_garbage(store, 2, dry_run=False).removed) == (
        "waiting",
        [],
        [],
    )


@pytest.mark.parametrize("also_lost", ["step0000006*", "step000000[34]*", "*"])
def test_no_weights_go_however_many_records_are_lost_with_the_head(root, also_lost):
    before = weights_in(root)
    for path in [*root.glob("arms/*/head.json"), *root.glob(f"arms/*/checkpoints/{also_lost}")]:
        path.unlink()
    for action in (lambda store: run_of(store, FURTHER), lambda store: collect_garbage(store, 1, dry_run=False)):
        with pytest.raises(RlscaleError, match=r"head\.json") if also_lost == "*" else nullcontext():
            action(opened(root))
    assert before <= weights_in(root)


def test_an_older_head_from_a_backup_deletes_nothing_newer(root, sound):
    [head] = root.glob("arms/*/head.json")
    backup = head.read_bytes()
    climb(opened(root), FURTHER)
    head.write_bytes(backup)
    assert collect_garbage(opened(root), 2, dry_run=True).removed == []


def test_a_leftover_upload_goes_once_no_record_is_in_doubt(root, sound):
    leftover = root / f"arms/{sound[1]}/files/step0000007-abcdef12-weights"
    shutil.copytree(min(weights_in(root)), leftover)
    record = next(root.glob("arms/*/checkpoints/step0000003*"))
    kept = record.rename(root / "kept")
    assert collect_garbage(opened(root), 2, dry_run=True).removed == []
    kept.rename(record)
    assert [each.address for each in collect_garbage(opened(root), 2, dry_run=True).removed] == [str(leftover)]


def test_without_the_base_models_score_no_gain_is_given_until_it_is_measured_again(root):
    whole, [arm] = analyse_study(opened(root)), load_manifest(opened(root)).arms
    cut_short(root / evaluation_key(arm, arm.suites[0], arm.start_id))
    [partial] = analyse_study(opened(root)).arms
    assert partial.curve == whole.arms[0].curve[1:] and partial.gain is None and "not known" in partial.answer
    assert run_of(opened(root), small_study(*SETTINGS, "tiers.budgets=[2, 6]")).steps_trained == 0
    assert analyse_study(opened(root)).arms[0].gain == whole.arms[0].gain and any(root.glob("damaged/evaluations/*/*"))


def test_damaged_samples_cost_the_report_only_their_text(root):
    for path in root.glob("evaluations/*/*/samples.parquet"):
        cut_short(path)
    store = opened(root)
    page = render_report(store, load_manifest(store), result := analyse_study(store))
    assert len(result.arms[0].curve) == 7 and "It held the text of one evaluation" in page


def test_damaged_problems_are_made_again_to_the_byte(root, sound):
    [arm] = load_manifest(opened(root)).arms
    cut_short(root / arm.environments[0].problems.files.prefix / "problems.parquet")
    assert last_checkpoint(run_of(opened(root), FURTHER).store, arm.id).weights_id == sound[2]


def test_damaged_settings_are_written_again_by_a_run(root):
    cut_short(root / "study.json")
    with pytest.raises(DamagedStore, match="`rlscale run` writes it again"):
        analyse_study(opened(root))
    assert run_of(opened(root), FURTHER).steps_trained == 1 and steps_scored(root) == list(range(8))


def test_an_arm_with_no_sound_state_is_not_started_again_and_holds_no_other_back(root, sound):
    for path in root.glob("arms/*/files/*optimizer/state.safetensors"):
        cut_short(path)
    run = run_of(opened(root), small_study(*SETTINGS, "tiers.budgets=[2, 6, 7]", "seeds=[0, 1]"))
    assert list(run.blocked_by) == [sound[1]]
    assert [arm.ledger.steps for arm in analyse_study(run.store).arms] == [6, 7]


def test_a_lost_warm_start_is_never_replaced_by_the_base_model(store, tmp_path):
    rows = write_jsonl(tmp_path / "p.jsonl", [{"question": f"q{n}", "answer": "so\n#### 7"} for n in range(40)])
    settings = ["models.warm_start={steps: 2}", f"environments.source={rows}", "recipes.kl=0.1"]
    climb(store, small_study(*settings, "tiers.budgets=[1]"))
    next(store.backend.root.glob("models/warm-*.json")).unlink()
    run = run_of(store, small_study(*settings, "tiers.budgets=[2]"))
    [damage] = run.blocked_by.values()
    assert "It held a warm start" in str(damage) and run.steps_trained == 0
