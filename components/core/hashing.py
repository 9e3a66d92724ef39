"""Content hashes and the random streams keyed by them. Both are the same in every process."""

import hashlib
import json
from io import BufferedReader
from pathlib import Path


def digest(value: object) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def content_id(value: object) -> str:
    return digest(value)[:20]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return open_file_digest(file)


def open_file_digest(file: BufferedReader) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


def seed_for(*key: str | int) -> int:
    """Return a 63-bit seed that depends on nothing but the key."""
    return int(digest(key)[:16], 16) >> 1
