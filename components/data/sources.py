"""Reading problems from local files and folders, a hub data set or a function of the user's."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

from rlscale.components.core.errors import UserError, first_line, suggest
from rlscale.components.core.hashing import content_id, file_digest
from rlscale.components.core.plugins import is_plugin, load_plugin
from rlscale.components.core.problem import Problem
from rlscale.components.core.records import Record
from rlscale.components.core.rows import HeaderTest, Row, is_parquet, open_parquet, read_rows
from rlscale.components.core.settings.schema import Source
from rlscale.components.core.text_files import check_file, count_lines
from rlscale.components.data.readers.columns import names_a_problem
from rlscale.components.data.readers.problems import RowReader
from rlscale.components.storage.store import Store

MAX_PROBLEMS = 5_000_000
MAX_DATA_BYTES = 2_000_000_000


class LockedRevision(Record):
    source: str
    revision: str


def describe_data_set(store: Store, source: Source) -> dict[str, Any]:
    """Return everything that decides which problems a data set gives, without reading its rows.

    A local one is known by its content, and is refused if it is missing or too large.
    """
    common: dict[str, Any] = {"columns": source.columns.model_dump(exclude_none=True), "limit": source.limit}
    if source.reader:
        common["reader"] = load_plugin(source.reader).identity
    if is_plugin(source.source):
        return {"function": load_plugin(source.source).identity, "options": source.options, **common}
    if source.options:
        raise UserError(f"{source.source} is not a generator, so it takes no options. Set options to {{}}.")
    if source.source.startswith("/"):
        files = _files(source)
        common |= source.model_dump(include={"encoding"}, exclude_none=True)
        if Path(source.source).is_dir():
            return {"files": [file_digest(file) for file in files], **common}
        return {"file": file_digest(files[0]), "parquet": is_parquet(files[0]), "split": source.split, **common}
    place = {"dataset": source.source, "subset": source.subset, "split": source.split}
    return {**place, "revision": _locked_revision(store, source), **common}


def read_data_set(store: Store, source: Source, reader: RowReader) -> Iterator[Problem]:
    """Yield a problem for each row of local files, a hub data set or a function of the user's."""

    def is_header(cells: list[str], _: list[list[str]]) -> bool:
        return names_a_problem(cells, source.columns, reader.needs_answer)

    # Counting rows is far quicker than making problems of them. A user's reader may skip any number, though.
    is_counted_first = not source.reader and (source.limit is None or source.limit > MAX_PROBLEMS)
    rows: Iterable[Row]
    if is_plugin(source.source):
        rows = _function_rows(source)
    elif source.source.startswith("/"):
        if is_counted_first and _most_local_rows(source) > MAX_PROBLEMS:
            for _ in _within_limit(_local_rows(source, is_header), source):
                pass
        rows = _local_rows(source, is_header)
    else:
        rows = _hub_rows(store, source)
        if is_counted_first:
            check_problem_count(len(rows), source)
    rows = _through(source.reader, rows) if source.reader else rows
    yield from reader.data_set(_within_limit(islice(rows, source.limit), source), source.source)


def _within_limit(rows: Iterable[Row], source: Source) -> Iterator[Row]:
    for count, row in enumerate(rows, 1):
        check_problem_count(count, source)
        yield row


def _through(reference: str, rows: Iterable[Row]) -> Iterator[Row]:
    """Pass each row through the user's reader, which returns it in a built-in shape, or None to skip it."""
    function = load_plugin(reference).function
    for number, row in enumerate(rows, 1):
        try:
            if not isinstance(read := function(row), dict | None):
                raise TypeError("it must return a dict, or None to skip the row")
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UserError(f"The reader {reference} failed on row {number} ({cause}). Correct it.") from error
        if read is not None:
            yield read


def _function_rows(source: Source) -> Iterator[Row]:
    function = load_plugin(source.source).function
    try:
        for row in function(**source.options):
            if not isinstance(row, dict):
                raise TypeError("each problem must be a dict, with a question and an answer")
            yield row
    except Exception as error:
        raise UserError(f"{source.source} failed ({type(error).__name__}: {first_line(error)}). Correct it.") from error


def check_problem_count(count: int, source: Source) -> None:
    if count > MAX_PROBLEMS:
        raise UserError(f"{source.source} gives over {MAX_PROBLEMS:,} problems. Set limit to that or less.")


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


def _hub_rows(store: Store, source: Source) -> Sequence[Row]:
    from datasets import load_dataset

    revision = _locked_revision(store, source)
    try:
        return cast(Sequence[Row], load_dataset(source.source, source.subset, split=source.split, revision=revision))
    except Exception as error:
        raise _hub_error(source, error) from error


def _hub_error(source: Source, error: Exception) -> UserError:
    return UserError(
        f"Cannot load the data set '{source.source}' from the Hugging Face Hub ({first_line(error)}). "
        "Check its name, subset and split, set HF_TOKEN if it is private, or set source to a local file."
    )


def _local_rows(source: Source, is_header: HeaderTest) -> Iterator[Row]:
    for file in _files(source):
        if file.suffix == ".arrow":
            yield from _arrow_rows(file)
        else:
            found = read_rows(file, is_header, MAX_DATA_BYTES, encoding=source.encoding)
            yield from _unwrapped((row for _, row in found), source)


def _most_local_rows(source: Source) -> int:
    """Count a data set's rows without reading them. Text counts as one row a line, which is seldom too few."""
    count = 0
    for file in _files(source):
        if file.suffix == ".arrow":
            count += len(_arrow_rows(file))
        elif is_parquet(file):
            with open_parquet(file) as opened:
                count += opened.metadata.num_rows
        else:
            count += count_lines(file, MAX_DATA_BYTES)
    return count


def _files(source: Source) -> list[Path]:
    path = Path(source.source)
    files = _split_files(path, source) if path.is_dir() else [path]
    for file in files:
        check_file(file, MAX_DATA_BYTES)
    return files


def _split_files(folder: Path, source: Source) -> list[Path]:
    """Let `datasets` say which of a folder's files make up the subset and split, as it does for a hub data set."""
    import datasets

    try:
        if any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(str(folder))
            parts = saved if isinstance(saved, dict) else {source.split: saved}
            splits = {name: [each["filename"] for each in part.cache_files] for name, part in parts.items()}
        else:
            splits = dict(datasets.load_dataset_builder(str(folder), source.subset).config.data_files)
    except Exception as error:
        raise UserError(
            f"Cannot read the folder {folder} as a data set ({first_line(error)}). "
            "Check its subset, or name a file in it."
        ) from error
    if source.split not in splits:
        raise UserError(f"{folder} has no split '{source.split}'. {suggest(source.split, list(map(str, splits)))}")
    return [Path(name) for name in splits[source.split]]


def _arrow_rows(file: Path) -> Sequence[Row]:
    import datasets

    try:
        return cast(Sequence[Row], datasets.Dataset.from_file(str(file)))
    except (OSError, ValueError) as error:
        raise UserError(f"{file} is not readable Arrow ({first_line(error)}). Save the data set again.") from error


def _unwrapped(rows: Iterator[Row], source: Source) -> Iterator[Row]:
    """Reach the rows of a JSON file that keeps them under a key, as BIG-Bench Hard does under `examples`."""
    first = list(islice(rows, 2))
    lists = {
        key: cell
        for key, cell in (first[0].items() if len(first) == 1 else ())
        if isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell)
        if names_a_problem(list(cell[0]), source.columns, needs_answer=False)
    }
    if not lists or first[0].keys() & {"question", "problem", "prompt"}:
        return chain(first, rows)
    if len(lists) > 1 and source.split not in lists:
        raise UserError(f"{source.source} holds several lists of rows. Set split to one of: {', '.join(lists)}.")
    return iter(lists.get(source.split) or next(iter(lists.values())))
