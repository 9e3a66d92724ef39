"""A console log, read once as a stream into each line's form and numbers, and of a growing one only what is new."""

import hashlib
import re
import time
from array import array
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4
from zipfile import BadZipFile

import numpy as np
from pydantic import TypeAdapter

from rlscale.components.core.hashing import content_id, file_digest
from rlscale.components.scaling.logs import console_lines
from rlscale.components.scaling.logs.console_lines import Form, ParsedLine
from rlscale.components.system.home import home_folder

# Each begins with a fixed text, which is found many times as fast as a choice between several.
_DECORATIONS = [
    re.compile(r"\x1b\[[0-9;?]*[A-Za-z]"),
    re.compile(r"\([^()\n]{0,80} pid=\d+[^()\n]{0,80}\)"),
    *(re.compile(rf"{level}\b(?<!\w{level})") for level in ("INFO", "DEBUG", "WARNING")),
]
_PARTS_OF_NUMBERS = b"0123456789.,+-e"
# A pattern takes as long to make as some twenty lines take to parse.
_LINES_BEFORE_A_PATTERN = 20
_MOST_PATTERNS_FOR_A_KEY = 16
_MOST_KEYS_COUNTED = 100_000
_BYTES_AT_A_TIME, _BYTES_COMPARED = 2**21, 2**16
_SECONDS_KEPT = 14 * 86_400
_FORMS = TypeAdapter(list[Form])


def undecorated(text: str) -> str:
    """Remove colour codes, Ray's names of processes, and log levels."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    for decoration in _DECORATIONS:
        text = decoration.sub("", text)
    return text


@dataclass(frozen=True)
class _Template:
    match: Callable[[str], re.Match[str] | None]
    groups: list[int]
    """Group 0 comes first, and twice, so that a match always gives a tuple."""
    form_id: int
    texts: tuple[int, ...]


class Scan:
    """Holds the form of each line, and all lines' numbers end to end."""

    def __init__(self) -> None:
        self.forms: dict[Form, int] = {}
        self.form_ids, self.numbers = array("i"), array("d")
        self.texts: list[str] = []
        """A slot that holds text has its place here as its number."""
        self._templates: dict[bytes, list[_Template]] = {}
        self._misses: Counter[int] = Counter()

    def add(self, text: str) -> None:
        """Add some lines. A last line end begins no new line."""
        text = undecorated(text).removesuffix("\n")
        keys = text.encode(errors="replace").translate(None, _PARTS_OF_NUMBERS).split(b"\n")
        for line, key in zip(text.split("\n"), keys, strict=True):
            for template in self._templates.get(key, ()):
                if match := template.match(line):
                    self._note(template.form_id, match.group(*template.groups)[2:], template.texts)
                    break
            else:
                self._parse(line, key)

    def _note(self, form_id: int, numbers: tuple[str, ...] | list[str], texts: tuple[int, ...]) -> None:
        self.form_ids.append(form_id)
        if texts:
            numbers = list(numbers)
            for slot in texts:
                self.texts.append(numbers[slot])
                numbers[slot] = str(len(self.texts) - 1)
        self.numbers.extend(map(float, numbers))

    def _parse(self, line: str, key: bytes) -> None:
        parsed = ParsedLine(line)
        form_id = self.forms.setdefault(parsed.form, len(self.forms))
        self._note(form_id, parsed.numbers, parsed.form.texts)
        if len(self._misses) > _MOST_KEYS_COUNTED:
            self._misses.clear()
        self._misses[hash(key)] += 1
        is_due = self._misses[hash(key)] % _LINES_BEFORE_A_PATTERN == 0
        if is_due and len(self._templates.get(key, ())) < _MOST_PATTERNS_FOR_A_KEY and (pattern := parsed.pattern()):
            template = _Template(pattern.fullmatch, [0, 0, *parsed.places], form_id, parsed.form.texts)
            self._templates.setdefault(key, []).append(template)


def scan_file(path: Path, *, is_growing: bool) -> Scan:
    """Scan a file in UTF-8, or raise UnicodeError. Of a growing one, whole lines count, and are kept for next time."""
    with path.open("rb") as file:
        scan, begun_at = _recalled(path, file) if is_growing else (Scan(), 0)
        file.seek(end := begun_at)
        while data := file.read(_BYTES_AT_A_TIME) + file.readline():
            if is_growing and not (data := data[: data.rfind(b"\n") + 1]):
                break
            if b"\0" in data:
                raise UnicodeError("a NUL byte")
            scan.add(data.decode("utf-8" if end else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n"))
            file.seek(end := end + len(data))
        if is_growing and end > begun_at:
            # It only saves time, so a full disk must not end a watch.
            with suppress(OSError):
                _keep(scan, path, end, _fingerprint(file, end))
    return scan


def _kept_file(path: Path) -> Path:
    """Name the file of a log's scan. Another version of the parser starts anew."""
    parser = [file_digest(Path(each)) for each in (__file__, console_lines.__file__)]
    return home_folder("scans") / f"{content_id([str(path.resolve()), parser])}.npz"


def _fingerprint(file: BinaryIO, end: int) -> str:
    """Hash the start and the end of what was read, which tells a log that has grown from one that was replaced."""
    digest = hashlib.sha256()
    for start in (0, max(end - _BYTES_COMPARED, 0)):
        file.seek(start)
        digest.update(file.read(min(end, _BYTES_COMPARED)))
    return digest.hexdigest()


def _recalled(path: Path, file: BinaryIO) -> tuple[Scan, int]:
    """Return the scan that was kept of a file's beginning, and the byte at which it ends."""
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(_kept_file(path)) as kept:
        if _fingerprint(file, end := int(kept["end"])) == kept["fingerprint"]:
            scan = Scan()
            scan.forms = {form: number for number, form in enumerate(_FORMS.validate_json(kept["forms"].tobytes()))}
            scan.form_ids.frombytes(kept["form_ids"].view(np.uint8))
            scan.numbers.frombytes(kept["numbers"].view(np.uint8))
            scan.texts = kept["texts"].tobytes().decode().split()
            return scan, end
    return Scan(), 0


def _keep(scan: Scan, path: Path, end: int, fingerprint: str) -> None:
    target = _kept_file(path)
    for other in target.parent.iterdir():
        if other.stat().st_mtime < time.time() - _SECONDS_KEPT:
            other.unlink()
    draft = target.with_stem(uuid4().hex)
    forms, texts = _FORMS.dump_json(list(scan.forms)), " ".join(scan.texts).encode()
    try:
        np.savez(
            draft,
            end=end,
            fingerprint=fingerprint,
            forms=np.frombuffer(forms, np.uint8),
            texts=np.frombuffer(texts, np.uint8),
            form_ids=scan.form_ids,
            numbers=scan.numbers,
        )
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
