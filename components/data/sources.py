"""Reading problems from a file, a hub data set or a generator."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from rlscale.components.config.schema import Source
from rlscale.components.data.columns import names_a_problem, to_problems
from rlscale.components.environments.generators import DEFAULT_DRAWS, GENERATOR_PREFIX, find_generator
from rlscale.components.environments.problem import Problem
from rlscale.components.environments.puzzles import PUZZLE_PREFIX, describe_puzzle, draw_puzzles
from rlscale.components.environments.verifier import Verifier
from rlscale.components.errors import UserError, first_line
from rlscale.components.hashing import content_id, file_digest
from rlscale.components.plugins import is_plugin, load_plugin
from rlscale.components.storage.store import Record, Store
from rlscale.components.tables.rows import Row, is_parquet, read_rows
from rlscale.components.text_files import check_file

MAX_DATA_BYTES = 2_000_000_000
MAX_PROBLEMS = 5_000_000


class LockedRevision(Record):
    source: str
    revision: str


def describe_source(store: Store, source: Source) -> dict[str, Any]:
    """All that decides which problems the source gives, without reading them."""
    if source.source.startswith(GENERATOR_PREFIX):
        options = find_generator(source.source, source.options).model_dump(exclude_defaults=True)
        return {"generator": source.source, "options": options, "draws": source.limit or DEFAULT_DRAWS}
    if source.source.startswith(PUZZLE_PREFIX):
        return {**describe_puzzle(source.source, source.options), "draws": source.limit or DEFAULT_DRAWS}
    common = {"columns": source.columns.model_dump(exclude_none=True), "limit": source.limit}
    if is_plugin(source.source):
        return {"function": load_plugin(source.source).identity, "options": source.options, **common}
    if source.options:
        raise UserError(f"{source.source} is not a generator, so it takes no options. Set options to {{}}.")
    if source.source.startswith("/"):
        path = Path(source.source)
        check_file(path, MAX_DATA_BYTES)
        return {"file": file_digest(path), "parquet": is_parquet(path), **common}
    place = {"dataset": source.source, "subset": source.subset, "split": source.split}
    return {**place, "revision": _locked_revision(store, source), **common}


def is_generated(source: Source) -> bool:
    return source.source.startswith((GENERATOR_PREFIX, PUZZLE_PREFIX))


def read_problems(store: Store, source: Source, verifier: Verifier) -> Iterator[Problem]:
    if is_generated(source):
        draws = source.limit or DEFAULT_DRAWS
        _check_size(draws, source)
        if source.source.startswith(PUZZLE_PREFIX):
            yield from draw_puzzles(source.source, source.options, draws)
        else:
            drawn = find_generator(source.source, source.options).problems(draws)
            yield from verifier.complete((problem, {}) for problem in drawn)
        return
    if is_plugin(source.source):
        rows = _function_rows(source)
    else:
        rows = _file_rows(source, verifier) if source.source.startswith("/") else _hub_rows(store, source)
    read = to_problems(islice(rows, source.limit), source.columns, source.source, verifier.needs_answer)
    for count, problem in enumerate(verifier.complete(read), 1):
        _check_size(count, source)
        yield problem


def _function_rows(source: Source) -> Iterator[Row]:
    function = load_plugin(source.source).function
    try:
        for row in function(**source.options):
            if not isinstance(row, dict):
                raise TypeError("each problem must be a dict, with a question and an answer")
            yield row
    except Exception as error:
        raise UserError(f"{source.source} failed ({type(error).__name__}: {first_line(error)}). Correct it.") from error


def _check_size(count: int, source: Source) -> None:
    if count > MAX_PROBLEMS:
        raise UserError(f"{source.source} gives over {MAX_PROBLEMS:,} problems. Set limit to that or less.")


def _file_rows(source: Source, verifier: Verifier) -> Iterator[Row]:
    rows = read_rows(
        Path(source.source),
        lambda cells, _: names_a_problem(cells, source.columns, verifier.needs_answer),
        MAX_DATA_BYTES,
    )
    return (row for _, row in rows)


def _locked_revision(store: Store, source: Source) -> str:
    def look_up() -> LockedRevision:
        from huggingface_hub import dataset_info

        try:
            commit = dataset_info(source.source, revision=source.revision, timeout=30).sha
        except Exception as error:
            raise _hub_error(source, error) from error
        return LockedRevision(source=source.source, revision=str(commit))

    key = f"revisions/{content_id([source.source, source.revision])}.json"
    return store.get_or_create(key, LockedRevision, look_up).revision


def _hub_rows(store: Store, source: Source) -> Iterator[Row]:
    from datasets import load_dataset

    revision = _locked_revision(store, source)
    try:
        rows = load_dataset(source.source, source.subset, split=source.split, revision=revision)
    except Exception as error:
        raise _hub_error(source, error) from error
    yield from rows


def _hub_error(source: Source, error: Exception) -> UserError:
    return UserError(
        f"Cannot load the data set '{source.source}' from the Hugging Face Hub ({first_line(error)}). "
        "Check its name, subset and split, set HF_TOKEN if it is private, or set source to a local file."
    )
