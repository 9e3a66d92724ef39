import json

import pytest

from rlscale.components.core.hashing import digest
from rlscale.components.core.ledger import Ledger
from rlscale.components.core.records import Record
from rlscale.components.core.settings.hardware import Hardware
from rlscale.components.storage import migration
from rlscale.components.storage.history import Head
from rlscale.components.storage.migration import STORE_FORMAT, upgrade_deployment


def write_old(store, key, record, written_in=2):
    content = json.dumps({"format": written_in, "sha256": digest(record), "record": record}).encode()
    assert store.backend.swap(key, None, content)
    return content


class Length(Record):
    metres: float


class Lengths(Record):
    one: Length | None
    nested: list[list[Length]]
    named: dict[str, Length]


@pytest.fixture
def lengths_were_in_centimetres(monkeypatch):
    monkeypatch.setitem(migration._UPGRADES, 3, {"Length": lambda old: {"metres": old["centimetres"] / 100}})


@pytest.mark.parametrize("written_in", [1, 2])
def test_a_record_is_upgraded_wherever_it_lies_and_reading_rewrites_nothing(
    store, lengths_were_in_centimetres, written_in
):
    old, new = {"centimetres": 50}, Length(metres=0.5)
    content = write_old(store, "lengths", {"one": old, "nested": [[old]], "named": {"a": old}}, written_in)
    assert store.get("lengths", Lengths) == Lengths(one=new, nested=[[new]], named={"a": new})
    assert store.backend.read("lengths") == content and not store.damage


def test_an_old_record_that_changes_is_written_in_todays_format_and_not_upgraded_twice(
    store, lengths_were_in_centimetres
):
    write_old(store, "length", {"centimetres": 50})
    for _ in range(2):
        store.update("length", Length, lambda length: Length(metres=2 * length.metres))
    assert store.get("length", Length).metres == 2
    assert json.loads(store.backend.read("length"))["format"] == STORE_FORMAT


def test_an_old_ledgers_lines_for_tools_and_judges_become_its_resources(store):
    used = {"tool_seconds": 0.1, "judge_calls": 3, "judge_money": 0.0363}
    write_old(store, "head", {"lost": {"steps": 2, "environment_tokens": 7, **used}, "unsaved": {"steps": 1}})
    head = store.get("head", Head)
    assert (head.lost, head.unsaved) == (Ledger(steps=2, environment_tokens=7, resources=used), Ledger(steps=1))
    # An optimizer's state has no format, so its ledgers are upgraded whenever they were written.
    assert Ledger(**migration.upgrade(head.lost.model_dump(), Ledger, written_in=2)) == head.lost


@pytest.mark.parametrize(
    ("tokens", "automatic", "expected"),
    [
        (2048, {}, (2048, False)),
        (2048, {"automatic": ["micro_batch_tokens", "activation_checkpointing"]}, (None, None)),
        (2048, {"automatic": ["activation_checkpointing"]}, (2048, None)),
        (64, {"automatic": ["micro_batch_tokens"]}, (64, False)),
    ],
)
def test_what_was_to_be_chosen_to_fit_still_is_in_a_store_and_in_a_deployment(store, tokens, automatic, expected):
    old = {"micro_batch_tokens": tokens, "activation_checkpointing": False, "vllm": {"host": "127.0.0.1"}} | automatic
    write_old(store, "hardware", old)
    stored = store.get("hardware", Hardware)
    assert (stored.micro_batch_tokens, stored.activation_checkpointing) == expected
    deployed = upgrade_deployment({"study": {"hardware": old}, "study_file": "name: a", "max_tiers": 1})
    assert Hardware(**deployed["study"]["hardware"]) == stored and list(deployed) == ["study", "max_tiers"]
    assert upgrade_deployment(deployed) == deployed
