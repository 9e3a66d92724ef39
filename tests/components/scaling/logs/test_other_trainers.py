"""Console logs, workbooks, odd steps and restarts."""

import csv
import gzip
import json
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rlscale
from rlscale import UserError
from rlscale.components.scaling.logs.runs import read_series
from rlscale.components.scaling.logs.series import Selection

POINTS = [(500, 0.25), (1000, 0.375), (1500, 0.5), (2000, 0.55), (2500, 0.575), (3000, 0.6)]
SCORES = [score for _, score in POINTS]


def lines(template, points=POINTS):
    return "".join(template.format(x=x, y=y, next=x + 1, k=x / 1000, epoch=x / 1e4) + "\n" for x, y in points)


@pytest.fixture
def read(tmp_path):
    def read(text, name="train.log", **selection):
        if text is not None:
            (tmp_path / name).write_text(text, newline="")
        read.series = read_series(str(tmp_path / name), Selection(**selection))
        return list(
            zip(*(each.tolist() for each in (read.series.seeds[0].compute, read.series.seeds[0].score)), strict=True)
        )

    return read


BAR = " 10%|#         | {x}/5000 [01:00<09:00,  6.00s/it]"
SUMMARY = "{'train_runtime': 60.0, 'reward': 0.9, 'epoch': 1.0}\n"
CONSOLES = {
    "after a bar": "Loading: 100%|##| 2/2 [00:01<00:00]\n"
    + lines(BAR + "\r\r{{'reward': {y}, 'epoch': 0.0}}")
    + SUMMARY,
    "quoted, on the bar's line": lines(BAR + "{{'loss': '1e-05', 'reward': '{y}', 'epoch': '0.1'}}"),
    "ms-swift": lines("{{'reward': {y}, 'epoch': 0.0, 'global_step/max_steps': '{x}/5000'}}"),
    "one line": lines("[run] {x}/5000 | loss=-2.1 | reward={y}") + "Done. reward=0.99, best reward: 1\n",
    "with a clock": lines("2026-03-01 08:00:00,123 INFO iter {x:,}: loss=1.0, mean reward={y}, took 3.2s"),
    "JSON among prose": "Starting\n" + lines('INFO {{"reward": {y}, "step": {x}}}'),
    "a banner": lines("=== Step {x}/5000 ===\nStep 1: add\nStep 2: check\n * Avg Reward: {y}\n * reward_time: 0.5s"),
    "a box": lines("Train step {x}/5000 done.\n│ kl/avg │ 1.0e-03 │ task_reward/avg │ {y:e} │"),
    "training beside evaluation": lines("[train] step {x} acc=0.1\n[eval] step {x} acc={y}"),
    "under a heading": lines("Step {x}\nValidation:\n  Accuracy: {y}\n\nTraining:\n  Accuracy: 0.1"),
    "pasted from a page": lines("\x1b[32mstep\x1b[0m\u00a0{x} reward:\u00a0{y}"),
    "after a dictionary of settings": "{'epoch': 3, 'lr': 0.1}\n" + lines("step:{x} - val/acc:{y}"),
    "an epoch that ends on a step": lines("epoch {x} step {x} acc={y}\nepoch {x} ends\nepoch {next} step {x} loss=1"),
    "decimal commas": lines("step {x}; reward: {y}").replace(".", ","),
    "bare, between bars": lines("step {x} | loss 0.31 | reward {y}"),
    "bare, between tabs": lines("step {x}\tloss 0.31\treward {y}"),
    "bare, between commas": lines("iter {x}: loss 0.31, reward {y}, time 12.3ms"),
    "bare, between spaces": lines("[{x}/5000] loss 0.31 took 3 s mean reward {y} lr 1e-6"),
    "bare, beside others": lines("Step {x} - lr=1e-6 - reward {y} (+0.01) - scoring rewards 64 at a time"),
    "bare, indented": lines("Step {x}\n  loss      0.31\n  reward    {y}\nscore 5"),
    "bare, held out": lines("step {x} | acc 0.1\neval step {x} | acc {y}"),
    "prime-rl": lines(
        "09:01:00 SUCCESS Step {x} |   21.4s | Reward 0.1 | Trainable 60/64 (93.8%) | Error 0.0%\n"
        "09:01:30 SUCCESS Evaluated sums (Step {x}) | Policy v{x} |    9.0s | Reward {y} | Turns 1.0"
    ),
    "slime": lines(
        "(Actor pid=1) data.py:1 - rollout {x}: {{'rollout/raw_reward': {y}, 'rollout/rewards': 1e-10}}\n"
        "(Actor pid=1) model.py:1 - step {x}0: {{'train/loss': 0.1, 'train/step': {x}0}}\n"
        "(Actor pid=1) model.py:1 - step {x}1: {{'train/loss': 0.1, 'train/step': {x}1}}"
    ),
    "slime, held out": lines(
        "rollout {x}: {{'rollout/raw_reward': 0.1}}\nstep 1{x}: {{'train/loss': 0.1}}\n"
        "eval {x}: {{'eval/sums': {y}, 'eval/sums-truncated_ratio': 0.1, 'eval/sums-pass@4': 0.9}}"
    ),
    "OpenRLHF": lines(
        "(PPOTrainer pid=1) INFO Global step {x}: {{'reward': 0.1, 'score': 0.1}}\n(PPOTrainer pid=1) INFO Evaluation "
        "completed in 0:00:40, global_step {x}, eval_metrics: {{'eval_sums_pass4': 0.9, 'eval_sums_pass1': {y}}}"
    ),
    "SkyRL": lines("INFO | Step {x}: \n{{'reward/avg_pass_at_8': '0.9',\n 'reward/avg_raw_reward': '{y}'}}"),
    "a step for each epoch": "".join(
        f"Epoch {1 + (x > 1500)}/2\nStep {(x - 1) % 1500 + 1}/1500 reward: {y}\n" for x, y in POINTS
    ),
}


@pytest.mark.parametrize("name", ["train.log", "output.txt", "nohup"])
@pytest.mark.parametrize("style", CONSOLES)
def test_a_console_log_gives_its_points(read, style, name):
    assert read(CONSOLES[style], name) == POINTS


def test_buffered_dictionaries_do_not_take_the_bars_step(read):
    buffered = lines(BAR) + lines("{{'reward': {y}, 'epoch': {epoch}}}")
    assert read(buffered) == [(x / 1e4, y) for x, y in POINTS] and read.series.x == "epoch"
    assert read(lines("{{'reward': {y}, 'epoch': 0.01}}")) == list(enumerate(SCORES, 1))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(st.integers(0, 10**9), st.floats(0, 1), min_size=2, max_size=12),
    st.sampled_from(["step {}", "Step: {}", "global_step={}", "[{}/1000000000]", "iteration {} / 1000000000"]),
    st.sampled_from(["{}={!r}", "{}: {!r}", "'{}': np.float64({!r})", "{} = {!r}"]),
    st.sampled_from([" ", ", ", " | ", " - ", "\n  "]),
)
def test_any_points_come_back_exactly_from_a_console(read, points, marker, pair, gap):
    rows = ([marker.format(x), pair.format("loss", -y), pair.format("val/acc@1", y)] for x, y in sorted(points.items()))
    assert read("".join(gap.join(row) + "\n" for row in rows)) == sorted(points.items())


@pytest.mark.parametrize("name", ["train.log", "output.txt"])
@pytest.mark.parametrize("line", ["round {x} won {y}", "round {x} | won {y} | lost 0.1", "round {x}, won {y}"])
def test_a_console_that_is_not_understood_advises_a_pattern_once(read, line, name):
    with pytest.raises(UserError) as refusal:
        read(lines(line), name)
    assert str(refusal.value).count("--pattern") == 1


@pytest.mark.parametrize(
    ("header", "chosen"),
    [
        ("score,eval_acc", "eval_acc"),
        ("eval/pass@8,reward", "reward"),
        ("val/acc/maj@4,val/acc/mean@4", "val/acc/mean@4"),
        ("eval/all/pass_at_16,eval/all/pass_at_1", "eval/all/pass_at_1"),
        ("reward/mean,eval/aime/avg@16", "eval/aime/avg@16"),
        ("rollout/raw_reward,eval/sums", "eval/sums"),
        ("rollout/rewards,rollout/raw_reward", "rollout/raw_reward"),
        ("eval/clipfrac,reward", "reward"),
        ("loss,pass@8", "pass@8"),
    ],
)
def test_the_score_of_one_held_out_sample_is_preferred(read, header, chosen):
    assert read(f"step,{header}\n" + lines("{x},{epoch},{y}"), "a.csv") == POINTS and read.series.y == chosen


def test_a_held_out_score_is_never_passed_over_in_silence(read):
    with pytest.raises(UserError, match="--y eval/sums\n  --y reward"):
        read("step,reward,eval/sums\n" + lines("{x},{y},{epoch}"), "a.csv")
    assert read("step,reward,eval_acc\n" + lines("{x},{y},") + "3000,,0.2\n", "a.csv") == POINTS
    assert "The held-out 'eval_acc' has fewer than 6 points" in read.series.notes[0]


@pytest.mark.parametrize(
    ("header", "row", "is_wider"),
    [
        ("critic/score/mean,critic/score/max", "{y},2", True),
        ("val-core/reward/mean@1,critic/score/max", "{y},2", True),
        ("reward,reward_std", "{y},0.9", True),
        ("reward,rewards/right/mean,rewards/format/mean", "{y},{y},0", True),
        ("critic/score/mean,critic/score/max", "{y},1", False),
        ("reward,reward_std", "{y},0.7", False),
        ("reward,rewards/right/mean,rewards/format/mean", "{y},{y},{y}", False),
    ],
)
def test_a_reward_that_the_log_shows_to_go_past_one_needs_its_range(read, header, row, is_wider):
    text, y = f"step,{header}\n" + lines("{x}," + row), header.partition(",")[0]
    assert read(text, "a.csv", y=y, score_range=(0, 1)) == POINTS
    if is_wider:
        with pytest.raises(UserError, match=r"may go past 1.*--range"):
            read(None, "a.csv", y=y)
    else:
        assert read(None, "a.csv", y=y) == POINTS


def test_a_pattern_reads_what_the_general_reader_misses(read):
    text = lines("round {x}\n  won {y} of its games")
    with pytest.raises(UserError, match="--pattern"):
        read(text)
    assert read(text, pattern=r"round (\d+)\n  won (\S+)") == POINTS
    assert read(text, pattern=r"round (?P<step>\d+)|won (?P<wins>\S+)") == POINTS
    assert read(text, pattern=r"won (\S+)") == list(enumerate(SCORES, 1))
    for pattern, message in [("(", "not a regular expression"), ("won", "needs a group"), ("lost (.)", "matches no")]:
        with pytest.raises(UserError, match=message):
            read(text, pattern=pattern)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "step,accuracy\n500,0.25\n" + lines("{k:g}k,{y}", POINTS[1:])),
        ("a.csv", "step;accuracy\n" + lines("{k:g} K;{y}").replace(".", ",")),
        ("a.jsonl", lines('{{"reward": {y}, "epoch": 0.0, "global_step/max_steps": "{x}/5000"}}')),
        ("a.jsonl", lines('{{"total_steps": 5000, "accuracy": {y}, "current_steps": {x}}}')),
        ("a.csv", "step,took,accuracy\n-,min,-\n" + lines("{x},1,{y}")),
        ("a.csv", "length,accuracy\n" + lines("{x},{y}")),
        ("a.json", json.dumps({"log_history": [{"step": x, "reward": y} for x, y in POINTS]}) + "\n}"),
        ("a.csv", "loss,step,accuracy\n" + lines("1,{x},{y}") + "Mean,1750,0.475\n"),
        ("a.json", json.dumps({"step": [str(x) for x, _ in POINTS], "acc": list(map(str, SCORES))})),
        ("a.json", json.dumps({"steps": [x for x, _ in POINTS], "eval": {"acc": SCORES}, "loss": [1, 2], "lr": 1})),
    ],
)
def test_steps_in_any_notation(read, name, text):
    assert read(text, name) == POINTS and read(text, name, where=[f"{read.series.x}>1000"]) == POINTS[2:]


@pytest.mark.parametrize(
    "write", [str, lambda t: t.isoformat() + "Z", datetime.timestamp, lambda t: 1000 * t.timestamp()]
)
def test_clock_times_count_from_the_first_row(read, write):
    rows = "".join(f"{write(datetime(2026, 3, 1, 23, 50) + timedelta(seconds=x))},2,{y}\n" for x, y in POINTS)
    assert read("timestamp,loss,accuracy\n" + rows, "a.csv") == [(x - 500, y) for x, y in POINTS]
    assert "clock times" in read.series.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step,loss\n1,0.9\n2,0.5\n", "has a loss, 'loss', and no score"),
        ("step,train_loss,lr\n1,2.9,0.1\n2,0.5,0.1\n", "has a loss, 'train_loss', and no score"),
        ("date,accuracy\n01/02/2026,0.1\n02/02/2026,0.2\n", "line 2: 'date' holds clock times"),
    ],
)
def test_what_is_no_score_or_no_compute_is_named(read, text, message):
    with pytest.raises(UserError, match=message) as refusal:
        read(text, "a.csv")
    assert "--range" not in str(refusal.value)


@pytest.mark.parametrize("second", [[(500, 0.1), (1000, 0.2), (1500, 0.3)], [(600, 0.1), (1100, 0.2), (1600, 0.3)]])
def test_two_runs_in_one_file_are_never_spliced(read, tmp_path, second):
    with pytest.raises(UserError, match=r"(?s)line 8: the steps start again.*'line>=8'.*'line<8'"):
        read("step,score\n" + lines("{x},{y}", POINTS + second), "a.csv")
    assert read(None, "a.csv", where=["line>=8"]) == second and read(None, "a.csv", where=["line<8"]) == POINTS
    assert [run.points for run in rlscale.import_logs([tmp_path / "a.csv"]).runs] == [6, 3]


def test_a_false_start_is_left_out_but_a_whole_run_is_not(read, tmp_path):
    assert read("step,score\n" + lines("{x},{y}", [(500, 0.1), (1000, 0.1), *POINTS]), "a.csv") == POINTS
    read("step,score\n" + lines("{x},{y}"), "b.csv")
    (tmp_path / "a.csv").write_text("step,score\n" + lines("{x},{epoch}") + lines("{x},{y}"))
    entries = rlscale.compare([tmp_path / "a.csv", tmp_path / "b.csv"]).entries
    assert [entry.name for entry in entries] == ["a.csv: run 1", "a.csv: run 2", "b.csv"]


def test_a_resumed_run_drops_what_it_went_back_on_and_rows_out_of_order_drop_nothing(read):
    again = [(1500, 0.4), (2000, 0.45)]
    assert read("step,score\n" + lines("{x},{y}", POINTS + again), "a.csv") == POINTS[:2] + again
    many = [(step, step / 100) for step in range(1, 60)]
    for rows in (sorted(many, key=str), many[30:] + many[:30], many + many[:9], many[::-1]):
        assert read("step,score\n" + lines("{x},{y}", rows), "a.csv") == many


def test_a_workbook_and_gzip_read_like_the_plain_file(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Only notes", "on this sheet"])
    sheet = book.create_sheet("first")
    for row in [["My run"], [], ["step", "accuracy"], *POINTS]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    (tmp_path / "a.log.gz").write_bytes(gzip.compress(CONSOLES["one line"].encode()))
    assert read(None, "a.xlsx") == read(None, "a.log.gz") == POINTS
    book.copy_worksheet(sheet).title = "second"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="--where sheet=second"):
        read(None, "a.xlsx")
    (tmp_path / "a.xlsx").write_bytes((tmp_path / "a.xlsx").read_bytes()[:900])
    with pytest.raises(UserError, match=r"not a readable \.xlsx"):
        read(None, "a.xlsx")


def test_a_folder_of_results_has_a_point_for_each_checkpoint(read, tmp_path):
    for x, y in POINTS:
        (place := tmp_path / f"evals/checkpoint-{x}/model").mkdir(parents=True)
        (place / "results_1.json").write_text(
            json.dumps({"results": {"gsm8k": {"acc,none": y, "acc_stderr,none": 0.1}}})
        )
    assert read(None, "evals") == POINTS


@pytest.mark.parametrize(
    ("column", "first", "last", "warning"),
    [
        ("actor/entropy", 1, 0.001, "Entropy has fallen"),
        ("kl", 0.001, 50, "KL has risen"),
        ("completions/mean_length", 500, 5, "Answers have shrunk"),
        ("completions/clipped_ratio", 0.01, 0.9, "cut off"),
    ],
)
def test_the_health_checks_use_what_the_log_has(tmp_path, column, first, last, warning):
    def warnings(values):
        rows = "".join(f"{step},0.5,{value}\n" for step, value in enumerate(values))
        (tmp_path / "a.csv").write_text(f"step,reward,{column}\n{rows}")
        return " ".join(rlscale.fit(tmp_path / "a.csv").warnings)

    assert warning in warnings(np.geomspace(first, last, 64)) and warning not in warnings([first] * 64)


def test_every_further_public_log_gives_the_points_of_its_index(public_data):
    with (public_data / "more-logs/INDEX.csv").open() as index:
        rows = list(csv.DictReader(index))
    assert len(rows) == 12
    for row in rows:
        selection = Selection(y=row["score column"], score_range=(0, 2))
        [curve] = read_series(str(public_data / "more-logs" / row["file"]), selection).seeds
        assert (len(curve), 2 * curve.score[-1]) == (int(row["points"]), float(row["last score"])), row["file"]
