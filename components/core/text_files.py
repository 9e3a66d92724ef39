"""Text as people save it: any common encoding, any line ending."""

import codecs
from pathlib import Path

from rlscale.components.core.errors import UserError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def check_file(path: Path, max_bytes: int) -> None:
    """Refuse a file that is missing, empty or past the limit, without reading it."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file in it.")
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    size = path.stat().st_size
    if size == 0:
        raise UserError(f"{path} is empty. Check that it was saved or copied whole.")
    if size > max_bytes:
        raise UserError(
            f"{path} is {size / 1e6:,.0f} MB, past the limit of {max_bytes / 1e6:,.0f} MB. "
            "Keep only the rows and columns that you need."
        )


def read_text(path: Path, max_bytes: int) -> str:
    """The file's text, with newlines for line ends and no byte-order mark."""
    check_file(path, max_bytes)
    try:
        text = _decode(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    if not text or text.isspace():
        raise UserError(f"{path} is empty. Check that it was saved or copied whole.")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _decode(data: bytes, path: Path) -> str:
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    if 0 < data.count(0) < len(data) // 4:
        line = data.count(b"\n", 0, data.index(0)) + 1
        raise UserError(f"{path}, line {line}: a NUL byte, so it is damaged or is not text. Remove the byte.")
    raise UserError(f"{path} is not text in an encoding that can be recognised. Save it as UTF-8.")


def _likely_encodings(data: bytes) -> list[str]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return [encoding]
    start = data[:2000]
    if start.count(0) > len(start) // 4:
        return ["utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"]
    # Windows-1252 decodes nearly anything, so it must not hide a damaged UTF-8 file.
    has_utf8_sequences = not data.isascii() and not data.decode("utf-8", "ignore").isascii()
    return ["utf-8-sig"] if has_utf8_sequences else ["utf-8-sig", "cp1252"]
