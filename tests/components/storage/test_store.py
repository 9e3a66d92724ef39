import json
import subprocess
import sys
import time

import pytest

from rlscale import UserError
from rlscale.components.core.errors import RlscaleError
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.records import Files, Record
from rlscale.components.storage.history import LEASE_SECONDS, ArmBusy, ArmHistory, LeaseLost
from rlscale.components.storage.retention import prune
from rlscale.components.storage.store import DamagedStore


class Number(Record):
    value: int


def python(code, *arguments):
    imports = "import sys\n" + "".join(f"from rlscale.components.storage.{m} import *\n" for m in ("history", "store"))
    return subprocess.Popen([sys.executable, "-c", imports + code, *arguments])


def test_the_first_writer_wins(store):
    assert [store.create("n.json", Number(value=value)).value for value in (1, 2)] == [1, 1]


def test_compare_and_swap_loses_no_update_between_processes(store):
    code = "for _ in range(40): store_at(sys.argv[1]).update('n', Ledger, lambda n: (n or Ledger()) + Ledger(steps=1))"
    assert [writer.wait() for writer in [python(code, store.address) for _ in range(3)]] == [0, 0, 0]
    assert store.get("n", Ledger).steps == 120


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda text: text.replace('"value": 1', '"value": 2'), DamagedStore, "checksum"),
        (lambda text: text[:30], DamagedStore, "not a readable record"),
        (lambda text: json.dumps({"format": 4}), UserError, "format 4.*Upgrade rlscale"),
    ],
)
def test_damaged_and_newer_records_are_refused(store, change, error, message):
    store.create("n.json", Number(value=1))
    path = store.backend.root / "n.json"
    path.write_text(change(path.read_text()))
    with pytest.raises(error, match=message):
        store.get("n.json", Number)


def test_files_are_checked_and_stay_inside_the_store(store):
    files = store.put_files("blob", lambda folder: (folder / "a").write_text("one"))
    (store.open_files(files) / "a").write_text("two")
    with pytest.raises(DamagedStore, match="does not match its checksum"):
        store.open_files(files)
    with pytest.raises(RlscaleError, match="outside itself"):
        store.open_files(Files(prefix="../other", sha256={}))


def test_a_live_holder_keeps_others_out(store):
    history = ArmHistory(store, "arm")
    token = history.acquire()
    with pytest.raises(ArmBusy):
        history.acquire()
    history.release(token)
    assert history.acquire() != token


def test_a_dead_holders_lease_is_taken_at_once_and_its_work_counted_as_lost(store):
    code = (
        "store = store_at(sys.argv[1]); history = ArmHistory(store, 'arm'); store.backend.staging_folder()\n"
        "history.change(history.acquire(), unsaved=Ledger(steps=3))"
    )
    assert python(code, store.address).wait() == 0
    history = ArmHistory(store, "arm")
    history.acquire()
    assert (history.head().lost.steps, history.head().unsaved.steps) == (3, 0)
    fresh = store.backend.staging_folder()
    assert list(fresh.parent.iterdir()) == [fresh]


def test_a_holder_whose_lease_ran_out_can_neither_commit_nor_prune(store, monkeypatch):
    history = ArmHistory(store, "arm")
    stale = history.acquire()
    later = time.time() + LEASE_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    history.acquire()
    files = store.put_files("arms/arm/files/upload", lambda folder: (folder / "a").write_text("new holder's"))
    with pytest.raises(LeaseLost):
        history.begin(stale, "weights")
    with pytest.raises(LeaseLost):
        prune(history, stale, 2)
    assert history.checkpoints() == [] and store.open_files(files)
