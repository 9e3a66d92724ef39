"""Logs in JSON: rows, a trainer's state, a list for each metric, and a file of results for each checkpoint."""

import re
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rlscale.components.core.rows import json_rows, with_dotted_keys
from rlscale.components.core.step_names import step_in_path
from rlscale.components.core.text_files import read_text
from rlscale.components.scaling.logs.names import compute_rank
from rlscale.components.scaling.logs.table import MAX_LOG_BYTES, Table, looks_numeric, table_of_records

TRAINER_STATE = "trainer_state.json"
_STATE_THAT_CHANGES = re.compile(r"epoch|global_step|total_flos|num_input_tokens_seen|(best|is)_.*")
_DEEPEST_RESULTS = 4


def read_json(text: str, path: Path) -> Table:
    rows = json_rows(text, path)
    first = list(islice(rows, 1))
    document = first[0][1] if first else {}
    if isinstance(history := document.get("log_history"), list):
        records = ((0, record) for record in history if isinstance(record, dict))
        settings = {name: value for name, value in document.items() if not _STATE_THAT_CHANGES.fullmatch(name)}
        return replace(table_of_records(str(path), f"TRL {TRAINER_STATE}", records), settings=settings)
    first += islice(rows, 1)
    if len(first) == 1 and (table := _read_lists(document, path)):
        return table
    is_array = text[:10_000].lstrip().startswith("[")
    every = chain(first, rows)
    return table_of_records(str(path), "JSON", ((0 if is_array else line, row) for line, row in every))


def _read_lists(document: dict[str, Any], path: Path) -> Table | None:
    """Read an object that has a list for each metric. Only lists of one length are taken to share their rows."""
    values = with_dotted_keys(document)
    lists = {name: each for name, each in values.items() if isinstance(each, list) and len(each) > 1}
    lists = {name: each for name, each in lists.items() if any(map(_is_number, each))}
    if not lists or isinstance(values.get("step"), int):
        return None
    records = (
        (0, {"position": index + 1} | {name: each[index] for name, each in lists.items() if len(each) == length})
        for length in dict.fromkeys(map(len, lists.values()))
        for index in range(length)
    )
    table = table_of_records(str(path), "JSON of lists", records)
    has_compute = any(compute_rank(name) is not None for name in lists)
    return replace(table, axis=None if has_compute else "position", settings=values)


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or (isinstance(value, str) and looks_numeric(value))


def trainer_state_in(folder: Path, *, is_growing: bool = False) -> Path | None:
    """Return the trainer_state.json of a folder, or that of the latest checkpoint in it if that one is newer."""
    if not folder.is_dir():
        return None
    by_step = sorted(folder.glob(f"checkpoint-[0-9]*/{TRAINER_STATE}"), key=lambda path: (len(str(path)), path))
    # A live run that was resumed is behind the checkpoints that it left. In a copied folder, times say nothing.
    states = [path for path in [*(by_step if is_growing else by_step[-1:]), folder / TRAINER_STATE] if path.is_file()]
    return max(reversed(states), key=lambda path: path.stat().st_mtime, default=None)


def result_files(folder: Path) -> list[Path]:
    """List the files of results in a folder whose paths name a step, as lighteval and lm-eval leave them."""
    patterns = ("*/" * depth + "*results*.json" for depth in range(_DEEPEST_RESULTS))
    paths = (path for pattern in patterns for path in folder.glob(pattern)) if folder.is_dir() else ()
    named = (path for path in paths if step_in_path(path.relative_to(folder).as_posix()))
    # Results beside a trainer's state sum up a whole run, whatever its folder is called.
    return sorted(path for path in named if not path.with_name(TRAINER_STATE).exists())


def read_results(folder: Path, files: list[Path], encoding: str | None) -> Table:
    records: list[dict[str, Any]] = []
    steps = {path: named for path in files if (named := step_in_path(path.relative_to(folder).as_posix()))}
    runs = {named.run for named in steps.values()}
    # What follows the step may name a run, unless it is new in every path, as a date is.
    differ_after = len({named.before for named in steps.values()}) < len(runs) < len(steps)
    for path, named in steps.items():
        run = named.run if differ_after else named.before.strip("_-/") or folder.name
        for _, document in json_rows(read_text(path, MAX_LOG_BYTES, encoding=encoding), path):
            results = {"results": document["results"]} if isinstance(document.get("results"), dict) else document
            # The mean over tasks comes first, so that it is the one chosen where it equals the only task's.
            values = sorted(with_dotted_keys(results).items(), key=lambda item: not item[0].startswith("results.all."))
            records.append(dict(values) | {"step": named.step, "run": run})
    by_step = ((0, record) for record in sorted(records, key=lambda record: record["step"]))
    return replace(table_of_records(str(folder), "results of checkpoints", by_step), axis="step")
