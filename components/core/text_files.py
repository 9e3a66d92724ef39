"""Reading a text file in any of the encodings and line endings that people save it with."""

import math
import re
from pathlib import Path

from charset_normalizer import from_bytes

from rlscale.components.core.errors import UserError

COMPRESSED = (".gz", ".bz2", ".zst")
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a zip archive. Save a workbook as CSV, or unpack an archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. End its name in .gz",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
# Windows-1252 decodes nearly any bytes. Western text has no such runs; other code pages and damaged UTF-8 do.
_MOJIBAKE = re.compile(r"[\xa1-\xff\u201a\u0192]{4}|\b[\xc0-\xff]{3}\b|Ã[\xa0-\xbf]|â€")


class EmptyFile(UserError):
    """There is no file at a path, or nothing has been written to it."""


def check_file(path: Path, max_bytes: int) -> None:
    """Refuse a file that is missing, empty or past the limit, without reading it."""
    if path.is_dir():
        raise EmptyFile(f"{path} is a folder. Name a file in it.")
    if not path.is_file():
        raise EmptyFile(f"There is no file {path}. Check the path.")
    size = path.stat().st_size
    if size == 0:
        raise EmptyFile(f"{path} is empty. Check that it was saved or copied whole.")
    if size > max_bytes:
        raise UserError(
            f"{path} is {size / 1e6:,.0f} MB, past the limit of {max_bytes / 1e6:,.0f} MB. "
            "Keep only the rows and columns that you need."
        )


def _decompressed(path: Path, max_bytes: int) -> bytes:
    import pyarrow

    data = bytearray()
    with pyarrow.input_stream(path, compression="detect") as stream:
        while chunk := stream.read(2**24):
            data += chunk
            if len(data) > max_bytes:
                raise UserError(
                    f"{path} unpacks to over {max_bytes / 1e6:,.0f} MB, which is the limit. "
                    "Keep only the rows and columns that you need."
                )
    return bytes(data)


def inner_suffix(path: Path) -> str:
    """Return the suffix that a file has once it is unpacked, in lower case."""
    return (Path(path.stem) if path.suffix in COMPRESSED else path).suffix.lower()


def read_text(path: Path, max_bytes: int, *, whole_lines: bool = False) -> str:
    """Return a file's text, with newlines for line ends and no byte-order mark.

    With `whole_lines`, leave out a last line that has not been ended, as while another program writes it.
    """
    check_file(path, max_bytes)
    try:
        data = _decompressed(path, max_bytes) if path.suffix in COMPRESSED else path.read_bytes()
    except OSError as error:
        fix = "Check its permissions." if isinstance(error, PermissionError) else "Check that it was copied whole."
        raise UserError(f"Cannot read {path}: {error.strerror or error}. {fix}") from error
    if whole_lines:
        end = data.rfind(b"\n") + 1
        # In UTF-16 a zero follows the newline. A file that was truncated under its writer begins with zeros.
        data = data[: end + (end > 0 and data[end : end + 1] == b"\0")].lstrip(b"\0")
        if not data.strip():
            raise EmptyFile(f"{path} has no whole line yet.")
    if kind := next((kind for start, kind in _NOT_TEXT.items() if data.startswith(start)), None):
        raise UserError(f"{path} is not text, but {kind}.")
    encodings = _WIDE_ENCODINGS if data.count(0) > len(data) // 4 else _ENCODINGS
    readings = from_bytes(data, cp_isolation=encodings, threshold=math.inf)
    # Valid UTF-8 always wins: the library's own ranking takes some symbol-heavy maths for Windows-1252.
    reading = next((each for each in readings if each.encoding == "utf_8"), readings.best())
    text = str(reading)
    if reading is None or (reading.encoding == "cp1252" and _MOJIBAKE.search(text)):
        raise UserError(f"{path} is not text in the UTF-8, UTF-16, UTF-32 or Windows-1252 encoding. Save it as UTF-8.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {line}: a NUL byte, so it is damaged or is not text. Remove the byte.")
    if not text or text.isspace():
        raise UserError(f"{path} is empty. Check that it was saved or copied whole.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
