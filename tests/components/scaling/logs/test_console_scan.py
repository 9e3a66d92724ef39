"""A console log that is read as a stream, by patterns or a piece at a time gives the table of one read line by line."""

import random

import pytest

from rlscale.components.core.errors import UserError
from rlscale.components.scaling.logs import console_scan, formats
from rlscale.components.scaling.logs.console import read_console
from rlscale.components.scaling.logs.formats import HowToRead, read_log

GROWING = HowToRead(is_growing=True)
STYLES = [
    "(Runner pid=7) step:{step} - critic/score/mean:{a} - val/acc@{k}:{b} - timing_s/step:{c}",
    "\x1b[32mINFO\x1b[0m Epoch {epoch} | Step {step:,}/9,000 | reward {a} | solved {k}/8 | time {c}s",
    "Step {step}\n  loss: {b}\n  Validation:\n    accuracy: {percent}%\nAvg Reward: {a}",
    " {k}%|██| {step}/900 [00:{k}<00:10]\r{{'loss': {b}, 'reward': {a}, 'epoch': {c}}}",
    "rollout {step}: {{'rollout/raw_reward': {a}, 'kl': {b}}}\nstep {k}: {{'train/loss': {c}}}",
]
NOISE = ["[loggers.py:127] Running: {k} reqs, cache usage: {percent}%", "Step {k}: add {a} to {b}.", "", "é done"]


def lines_of(luck, steps):
    def number():
        return luck.choice([repr(luck.random()), f"{luck.gauss(0, 1):.3f}", f"{luck.random():.1e}", "0", "nan"])

    style = luck.choice(STYLES)
    for step in steps:
        numbers = {"a": number(), "b": number(), "c": round(step / 7, 2), "percent": round(100 * luck.random(), 1)}
        for line in (style, *luck.sample(NOISE, 2)):
            yield line.format(step=3 * step, epoch=step // 150, k=luck.choice([1, 8]), **numbers) + "\n"


def contents(table):
    columns = {name: (each.rows.tolist(), list(map(str, each.cells))) for name, each in table.columns.items()}
    return table.format, table.axis, table.lines.tolist(), table.settings, columns


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr(formats, "_BYTES_OF_A_BEGINNING", 4000)
    monkeypatch.setattr(console_scan, "_BYTES_AT_A_TIME", 3000)


@pytest.mark.parametrize("seed", range(20))
def test_a_growing_log_gives_the_table_of_its_whole_lines(small_is_large, monkeypatch, tmp_path, seed):
    luck, path = random.Random(seed), tmp_path / "train.log"
    data = ("lr=3e-4\n" + "".join(lines_of(luck, range(1, 400)))).encode()
    for end in [*sorted(luck.sample(range(6000, len(data)), 2)), len(data)]:
        path.write_bytes(data[:end])
        streamed = read_log(path, GROWING)
        with monkeypatch.context() as patch:
            patch.setattr(console_scan, "_LINES_BEFORE_A_PATTERN", 10**9)
            text = data[: data.rfind(b"\n", 0, end) + 1].decode().replace("\r", "\n")
            assert contents(streamed) == contents(read_console(text, str(path)))
    assert contents(read_log(path)) == contents(streamed) and streamed.settings["lr"] == "3e-4"


def test_only_new_lines_are_read_unless_the_log_or_its_scan_has_changed(small_is_large, monkeypatch, tmp_path, home):
    path, added, add = tmp_path / "train.log", [], console_scan.Scan.add
    monkeypatch.setattr(console_scan.Scan, "add", lambda scan, text: (added.append(text), add(scan, text)))

    def look(steps, score):
        added.clear()
        path.write_text("".join(f"step:{step} - reward:{score}\n" for step in range(1, steps + 1)))
        assert read_log(path, GROWING).columns["reward"].cells.tolist() == [score] * steps
        return "".join(added).count("\n")

    assert [look(500, 0.5), look(510, 0.5), look(510, 0.5), look(510, 0.6), look(400, 0.6)] == [500, 10, 0, 510, 400]
    [kept] = (home / "scans").iterdir()
    kept.write_bytes(kept.read_bytes()[:900])
    assert look(400, 0.6) == 400


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\n")])
def test_a_large_log_reads_alike_however_it_was_saved(small_is_large, tmp_path, encoding, ending):
    text = "".join(f"step {step} reward=0.{step}\n" for step in range(1, 400)) + "Terminé après la dernière étape\n"
    (path := tmp_path / "train.log").write_text(text, encoding, newline=ending)
    assert contents(read_log(path)) == contents(read_console(text, str(path)))


def test_a_large_table_stays_a_table_and_damage_is_named(small_is_large, tmp_path):
    (path := tmp_path / "a.log").write_text("note,step,reward\n" + "".join(f"step 1,{n},0.5\n" for n in range(900)))
    assert read_log(path).format == "CSV"
    path.write_text("".join(f"step {step} reward=0.5\n" for step in range(900)) + "\0\n")
    with pytest.raises(UserError, match="line 901: a NUL byte"):
        read_log(path)
