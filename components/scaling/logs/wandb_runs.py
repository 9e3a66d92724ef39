"""W&B's runs: from the .wandb file in a run's folder, or from its service through its own client."""

import json
import os
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlscale.components.core.errors import UserError
from rlscale.components.core.rows import with_dotted_keys
from rlscale.components.scaling.logs.table import Table, table_of_records

PREFIX = "wandb:"
_FORMAT = "W&B run"
_RUN_FOLDER = re.compile(r"(?:offline-)?run-(?P<started>\d{8}_\d{6})-(?P<id>.+)")
_BESIDE_THE_RUNS = re.compile(r"latest-run|debug.*\.log|sweep-.*|settings|wandb-resume\.json")
# The file is a LevelDB log with a header of its own. W&B's package defines the records, but has no reader for it.
_FILE_HEADER = b":W&B\xe1\xbe\x00"
_BLOCK_BYTES = 32_768
_CHUNK = struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4


def run_files(path: Path) -> list[Path]:
    """Return the files of the one run that a path stands for, oldest first. Each resume has a folder of its own."""
    if path.is_file():
        with path.open("rb") as file:
            return [path] if path.suffix == ".wandb" or file.read(len(_FILE_HEADER)) == _FILE_HEADER else []
    if not path.is_dir():
        return []
    if own := sorted(path.glob("*.wandb")):
        folder = path.resolve()
        named = _RUN_FOLDER.fullmatch(folder.name)
        return _files_by_run(folder.parent).get(named["id"], own) if named else own if len(own) == 1 else []
    runs = list(_files_by_run(path).values())
    return runs[0] if len(runs) == 1 and len(one_for_each_run(list(path.glob("[!.]*")))) == 1 else []


def _files_by_run(folder: Path) -> dict[str, list[Path]]:
    named = ((match, file) for file in folder.glob("*/*.wandb") if (match := _RUN_FOLDER.fullmatch(file.parent.name)))
    runs: dict[str, list[Path]] = {}
    for match, file in sorted(named, key=lambda each: each[0]["started"]):
        runs.setdefault(match["id"], []).append(file)
    return runs


def one_for_each_run(paths: list[Path]) -> list[Path]:
    """Of a folder's contents, leave out W&B's own files and the later parts of its resumed runs."""
    if not any(_RUN_FOLDER.fullmatch(path.name) for path in paths):
        return paths
    later = {file.parent for files in _files_by_run(paths[0].parent).values() for file in files[1:]}
    return [path for path in paths if path not in later and not _BESIDE_THE_RUNS.fullmatch(path.name)]


def read_run_files(origin: str, files: Sequence[Path]) -> Table:
    _require_wandb(origin)
    from wandb.proto.wandb_internal_pb2 import Record

    config: dict[str, Any] = {}
    names: list[str] = []

    def rows() -> Iterator[dict[str, Any]]:
        for record in (Record.FromString(payload) for file in files for payload in _payloads(file)):
            if record.HasField("history"):
                step = {"_step": record.history.step.num} if record.history.HasField("step") else {}
                yield step | _values(record.history.item)
            elif record.HasField("config"):
                config.update(_values(record.config.update))
            elif record.HasField("run"):
                config.update(_values(record.run.config.update))
                names.extend(filter(None, [record.run.display_name]))

    table = _table(origin, rows())
    return replace(table, settings=_settings(config), name=names[-1] if names else files[0].stem.removeprefix("run-"))


def _values(items: Iterable[Any]) -> dict[str, Any]:
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json or "null") for item in items}


def _table(origin: str, rows: Iterable[dict[str, Any]]) -> Table:
    table = table_of_records(origin, _FORMAT, ((0, row) for row in rows))
    # A table, an image or a histogram is logged as some facts about its file.
    media = tuple(name.removesuffix("_type") for name in table.columns if name.endswith("._type"))
    return replace(table, columns={name: each for name, each in table.columns.items() if not name.startswith(media)})


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in with_dotted_keys(config).items() if not name.startswith("_wandb")}


def _payloads(path: Path) -> Iterator[bytes]:
    """Yield a file's records, checked against their checksums, without a last one that is cut short."""
    pieces: list[bytes] = []
    with path.open("rb") as file:
        for number, block in enumerate(iter(lambda: file.read(_BLOCK_BYTES), b"")):
            if number == 0 and not _FILE_HEADER.startswith(block[: len(_FILE_HEADER)]):
                raise UserError(
                    f"{path} does not begin as the .wandb files known to rlscale do. Export the run as CSV."
                )
            position = 0 if number else len(_FILE_HEADER)
            # Zeros fill the end of a block, and of a file whose machine crashed.
            end = len(block.rstrip(b"\0"))
            while position < end and position + _CHUNK.size <= len(block):
                checksum, length, kind = _CHUNK.unpack_from(block, position)
                start, position = position + _CHUNK.size, position + _CHUNK.size + length
                if position > len(block) or zlib.crc32(block[start - 1 : position]) != checksum:
                    if end < position <= _BLOCK_BYTES and not any(map(any, iter(lambda: file.read(_BLOCK_BYTES), b""))):
                        return
                    raise UserError(
                        f"{path} is damaged at byte {number * _BLOCK_BYTES + start:,}. "
                        "Copy it again, or export the run as CSV."
                    )
                pieces = [block[start:position]] if kind in (_WHOLE, _FIRST) else [*pieces, block[start:position]]
                if kind in (_WHOLE, _LAST):
                    yield b"".join(pieces)
            if len(block) < _BLOCK_BYTES:
                # What is written from now on would not begin at a block's start.
                return


def holds_any_runs(source: str) -> bool:
    """Say whether a source is a project or W&B's own folder, whose runs need not be seeds of one recipe."""
    return _is_project(source) or Path(source).name == "wandb"


def _is_project(source: str) -> bool:
    return source.startswith(PREFIX) and len(_parts(source)) == 2


def runs_named(source: str) -> list[str]:
    """List the addresses of a project's runs. Any other source stands for itself."""
    if not _is_project(source):
        return [source]
    project = "/".join(_parts(source))
    with _client(source) as api:
        runs = [f"{PREFIX}{project}/{run.id}" for run in api.runs(project)]
    if not runs:
        raise UserError(f"{source} has no runs. Check the project's name.")
    return runs


def read_run_by_name(source: str) -> Table:
    """Read wandb:ENTITY/PROJECT/RUN, where RUN is a run's id or the name that W&B shows."""
    if len(parts := _parts(source)) != 3 or not all(parts):
        raise UserError(f"{source} does not name one run. Write it as wandb:ENTITY/PROJECT/RUN.")
    project, name = "/".join(parts[:2]), parts[2]
    with _client(source) as api:
        found = list(api.runs(project, filters={"$or": [{"name": name}, {"display_name": name}]}, lazy=False))
        runs = [run for run in found if run.id == name] or found
        if not runs:
            raise UserError(f"The W&B project {project} has no run with the id or the name '{name}'. Check both.")
        if len(runs) > 1:
            ids = ", ".join(run.id for run in runs[:10])
            raise UserError(f"Several runs of {project} are named '{name}'. Give one's id in its place: {ids}.")
        table = _table(source, runs[0].scan_history())
        return replace(table, settings=_settings(runs[0].config), name=runs[0].name or name)


def _parts(source: str) -> list[str]:
    return source.removeprefix(PREFIX).strip("/").split("/", 2)


@contextmanager
def _client(source: str) -> Iterator[Any]:
    _require_wandb(source)
    import wandb

    try:
        yield wandb.Api()
    except UserError:
        raise
    except Exception as error:
        # Only the type: the text of a connection error can hold a password.
        raise UserError(
            f"Cannot read {source} from W&B ({type(error).__name__}). Check the entity and the project, "
            "that you have run `wandb login`, and WANDB_BASE_URL if you have a server of your own."
        ) from error


def _require_wandb(source: str) -> None:
    # With no such package, a folder named wandb in the working folder would be imported in its place.
    if not ((spec := find_spec("wandb")) and spec.origin):
        raise UserError(f"Reading {source} needs W&B's own package. Install it with `pip install wandb`.")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
