"""Scalars from TensorBoard event files. TensorBoard's own loader checks each record in pure Python, too slowly."""

import json
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlscale.components.core.errors import UserError
from rlscale.components.core.text_files import check_file
from rlscale.components.scaling.logs.table import MAX_LOG_BYTES, WALL_TIME, Table, table_of_records

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_PACKED_TYPES = {1: "<f", 2: "<d"}


def event_files(path: Path) -> list[Path]:
    """Return the path if it is an event file, or the event files in it, oldest first, if it is a folder."""
    if path.is_dir():
        return sorted(path.glob("*tfevents*"))
    if not path.is_file():
        return []
    with path.open("rb") as file:
        return [path] if b"brain.Event:" in file.read(64) else []


def read_events(origin: str, files: Sequence[Path]) -> Table:
    settings: dict[str, Any] = {}
    return replace(table_of_records(origin, "TensorBoard events", _records(files, settings)), settings=settings)


def _records(files: Sequence[Path], settings: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield one record for each run of events at the same step, and add any settings that are met to `settings`."""
    from tensorboard.compat.proto.event_pb2 import Event

    record: dict[str, Any] = {}
    for path in files:
        check_file(path, MAX_LOG_BYTES)
        for payload in _payloads(path):
            event = Event.FromString(payload)
            for value in event.summary.value:
                if (number := _scalar(value)) is None:
                    if value.tag.startswith(("args/", "hyperparameters/")) and value.tensor.string_val:
                        settings |= _settings(value.tensor.string_val[0].decode(errors="replace"))
                    continue
                if record and (record["step"] != event.step or value.tag in record):
                    yield 0, record
                    record = {}
                record["step"], record[WALL_TIME] = event.step, event.wall_time or None
                record["metric step" if value.tag == "step" else value.tag] = number
    yield 0, record


def _settings(text: str) -> dict[str, Any]:
    """Read settings as transformers writes them, in JSON, or as open-instruct does, in a Markdown table."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(text))
    return dict(re.findall(r"^\|(\w+)\|(.*)\|$", text, re.MULTILINE)[1:])


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.dtype not in _PACKED_TYPES or tensor.tensor_shape.dim:
        return None
    listed = [*tensor.float_val, *tensor.double_val]
    return float(listed[0] if listed else struct.unpack(_PACKED_TYPES[tensor.dtype], tensor.tensor_content)[0])


def _payloads(path: Path) -> Iterator[bytes]:
    """Yield a file's records, checked against their checksums, without a last one that is still being written."""
    from google_crc32c import value as crc32c

    def verify(content: bytes, stored: int) -> None:
        crc = crc32c(content)
        if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != stored:
            raise UserError(f"{path} is damaged at byte {position:,}. Copy it again, or export the scalar as CSV.")

    data, position = path.read_bytes(), 0
    while position + _HEADER.size <= len(data):
        length, checksum = _HEADER.unpack_from(data, position)
        verify(data[position : position + 8], checksum)
        end = position + _HEADER.size + length
        if end + _CHECKSUM.size > len(data):
            return
        payload = data[position + _HEADER.size : end]
        verify(payload, _CHECKSUM.unpack_from(data, end)[0])
        yield payload
        position = end + _CHECKSUM.size
