"""Whether cost grows faster than the job: data prep, the analyses, many arms, and memory over a long run.

python benchmarks/growth.py [data] [arms] [memory] [analyses]
"""

import os
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from rlscale.components.runtime.rank import Rank

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ["RLSCALE_HOME"] = (home := tempfile.TemporaryDirectory()).name

from rlscale.components.system.home import quiet_libraries

quiet_libraries()
from rlscale.components.results.reading import analyse_study
from rlscale.components.results.report.html import render_report
from rlscale.components.storage.store import open_store
from support import climb, prepare, small_study, write_jsonl


@contextmanager
def timed(label):
    started = time.process_time()
    yield
    print(f"{label}: {time.process_time() - started:.1f} s of CPU", flush=True)


def data():
    prepare(open_store(None, "warm"), small_study())
    for count in (100_000, 1_000_000):
        story = "A shop has {} pens in {} boxes, and sells {} of them. How many are left?"
        rows = ({"question": story.format(n, n % 97, n % 89), "answer": n - n % 89} for n in range(count))
        file = write_jsonl(Path(home.name, "problems.jsonl"), rows)
        with timed(f"Data prep of {count:,} problems"):
            prepare(open_store(None, f"data{count}"), small_study(f"environments={file}"))


def report(label, name, study):
    manifest = climb(store := open_store(None, name), study)
    with timed(label):
        prepare(store, study)
        render_report(store, manifest, analyse_study(store, manifest))


def arms():
    for count in (10, 100):
        report(
            f"Preparing, analysing and reporting {count} arms",
            f"arms{count}",
            small_study(f"seeds={list(range(count))}"),
        )


def analyses():
    for problems in (300, 3000):
        settings = ["environments.limit=9000", f"environments.held_out={problems}", "probes.samples=32"]
        report(
            f"Analyses and report of {problems} problems",
            f"wide{problems}",
            small_study(*settings, "tiers.budgets=[1, 2, 3, 4]"),
        )


def memory():
    class WatchedRank(Rank):
        def call(self, command, on_progress):
            super().call(command, note)

    def note(progress):
        if progress.step in (200, 1000, 2000):
            print(f"Memory at step {progress.step}: {psutil.Process().memory_info().rss / 1e6:.0f} MB")

    climb(open_store(None, "long"), small_study("recipes.reward=random", "tiers.budgets=[2000]"), worker=WatchedRank())


for job in sys.argv[1:] or ["memory", "data", "arms", "analyses"]:
    {"data": data, "arms": arms, "analyses": analyses, "memory": memory}[job]()
home.cleanup()
